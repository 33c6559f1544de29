"""Whatever way a function has to read state, fusing it never misses a change."""

import argparse
import dataclasses
import functools
import types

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


def helper():
    return


KERNEL = rs.kernel(lambda x: x)
HOLDER, NUMBER, SETTINGS, DEFAULTS = Holder(), Number(), Settings(), Settings()
PARSED, UNCHANGED = argparse.Namespace(gain=2), argparse.Namespace(gain=2)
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
    "record": lambda x: x * ROW["gain"],
    "lazy module": lambda x: x * LAZY.gain,
    "ufunc around Python": lambda x: x * WRAPPED(0),
}


def set_gain(gain):
    for each in (Holder, NUMBER, SETTINGS, PARSED, helper, KERNEL):
        each.gain = gain
    ROW["gain"] = gain


@pytest.mark.parametrize("as_kernel", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_change_is_seen(name, as_kernel):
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
