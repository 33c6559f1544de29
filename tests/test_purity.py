"""Whatever way a function has to read state, fusing it never misses a change."""

import abc
import argparse
import dataclasses
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest

import residency as rs
from residency.introspection.purity import is_pure, pipeline_state
from tests.helpers import assert_same, numbers


class Shared:
    def __get__(self, instance, owner):
        return Holder.gain


class Holder:
    gain = 2
    described = Shared()

    @classmethod
    def by_class(cls):
        return cls.gain

    def times(self, factor):
        return self.gain * factor

    by_partial = functools.partialmethod(times, 1)


class Number:
    def __float__(self):
        return float(self.gain)

    def __bool__(self):
        return self.gain > 3


@dataclasses.dataclass
class Settings:
    gain: int = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 2


class Derived(Slotted):
    pass


def helper():
    return


def scaled(x):
    return x * SETTINGS.gain


KERNEL = rs.kernel(lambda x: x)
HOLDER, NUMBER, SETTINGS, DEFAULTS = Holder(), Number(), Settings(), Settings()
PARSED, UNCHANGED = argparse.Namespace(gain=2), argparse.Namespace(gain=2)
DERIVED, REPLACED = Derived(), Holder()
LISTED, USUAL = Settings([2]), Settings([2])
KERNEL.settings = {"gain": 2}
BY_FUNCTION, BY_OBJECT = {scaled: 1}, {HOLDER: 1}
ROW = np.zeros(1, [("gain", "f8")])[0]
LAZY = types.ModuleType("lazy")
LAZY.__getattr__ = functools.partial(getattr, Holder)
WRAPPED = np.frompyfunc(lambda _: Holder.gain, 1, 1)

READERS = {
    "class method": lambda x: x * HOLDER.by_class(),
    "partial method": lambda x: x * HOLDER.by_partial(),
    "descriptor": lambda x: x * HOLDER.described,
    "function attribute": lambda x: x * helper.gain,
    "kernel attribute": lambda x: x * KERNEL.gain,
    "conversion": lambda x: x * float(NUMBER),
    "truth": lambda x: x * (2 if NUMBER else 3),
    "dataclass": lambda x: x * (2 if SETTINGS == DEFAULTS else 3),
    "namespace": lambda x: x * (2 if PARSED == UNCHANGED else 3),
    "kernel's settings": lambda x: x * KERNEL.settings["gain"],
    "inherited slot": lambda x: x * DERIVED.gain,
    "replaced attributes": lambda x: x * REPLACED.gain,
    "compared field": lambda x: x * (2 if LISTED == USUAL else 3),
    "function as a key": lambda x: sum(f(x) * weight for f, weight in BY_FUNCTION.items()),
    "object as a key": lambda x: sum(x * each.gain for each in BY_OBJECT),
    "library's list": lambda x: x * float(sys.argv[-1]),
    "record": lambda x: x * ROW["gain"],
    "lazy module": lambda x: x * LAZY.gain,
    "ufunc around Python": lambda x: x * WRAPPED(0),
}


def set_gain(gain):
    for each in (Holder, NUMBER, SETTINGS, PARSED, helper, KERNEL, DERIVED):
        each.gain = gain
    ROW["gain"] = KERNEL.settings["gain"] = LISTED.gain[0] = gain
    if REPLACED.gain != gain or not vars(REPLACED):
        REPLACED.__dict__ = {"gain": gain}
    sys.argv[-1] = sys.intern(str(gain))


@pytest.mark.parametrize("as_kernel", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_change_is_seen(name, as_kernel, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "2"])
    function, x = READERS[name], numbers(4)
    body = rs.kernel(function, split=True) if as_kernel else function
    pipeline = rs.pipeline(body, strategy="resident", device="simulated")
    for gain in (2, 2, 2, 2, 5):
        set_gain(gain)
        assert_same(pipeline(x), function(x))


def test_settings_are_pure_and_the_clock_is_not():
    def passes(function):
        return is_pure(pipeline_state([function], lambda _: False), lambda _: False)

    assert passes(lambda x: np.sin(x) * SETTINGS.gain * PARSED.gain * HOLDER.times(2))
    assert not passes(lambda x: np.datetime64("now") - x)


def on_a_device(function):
    return rs.pipeline(function, strategy="resident", device="simulated")


def is_fused(function):
    plan = on_a_device(rs.kernel(function, split=True)).plan(numbers(4))
    return all(each.members for stage in plan._schedule.stages for each in stage.instructions)


def test_effects_are_never_fused_away_and_ordinary_settings_are_no_effects():
    @dataclasses.dataclass(order=True)
    class Ordered(abc.ABC):  # noqa: B024
        gain: int = 2

    KERNEL.calls, logging_steps = [], {lambda x: KERNEL.calls.append(1) or x: 1}
    stats, ordered = {"mean": 1.0, "std": 2.0, "count": [3]}, Ordered()
    assert not is_fused(lambda x: KERNEL.calls.append(1) or x + 1)
    assert not is_fused(lambda x: sum(step(x) for step in logging_steps))
    assert is_fused(lambda x: np.abs(x) * stats["std"] + stats["mean"] * stats["count"][0])
    assert is_fused(lambda x: x * ordered.gain * DERIVED.gain)
    assert is_fused(lambda ROW: sum(ROW**power for power in (1, 2)))


def test_calls_that_look_alike_are_told_apart():
    offset, x = 0, numbers(4)

    @rs.kernel(split=True)
    def shifted(x, pair=None, gain=1.0):
        return x * gain + offset

    for work in (
        lambda x: shifted(x, gain=10.0),
        lambda x: shifted(x, ("gain", 10.0)),
        lambda x: np.copysign(x, np.nan),
        lambda x: np.copysign(x, -np.nan),
        shifted,
    ):
        assert_same(on_a_device(work)(x), work(x))
    shifted.__wrapped__.__defaults__ = (None, 3.0)
    assert_same(on_a_device(shifted)(x), 3 * x)


def test_an_attribute_that_no_kernel_reads_is_not_kept_alive():
    holder = Holder()
    pipeline = on_a_device(rs.kernel(lambda x: x * holder.gain, split=True))
    holder.frame = numbers(4)
    pipeline(holder.frame)
    alive = weakref.ref(vars(holder).pop("frame"))
    gc.collect()
    assert alive() is None


def sweep(x):
    for gain in (1, 2, 3):
        SETTINGS.gain = gain
        yield x


@pytest.mark.parametrize("wrapped", [iter, lambda items: (x for _, x in enumerate(items))])
def test_an_iterator_may_change_what_a_kernel_reads(wrapped):
    pipeline, x = on_a_device(rs.kernel(scaled, split=True)), numbers(4)
    assert_same(list(pipeline.map(wrapped(sweep(x)))), [x, 2 * x, 3 * x])
    SETTINGS.gain = 1
    assert_same(pipeline(x), x)
