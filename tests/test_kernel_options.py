"""Options that contradict each other, and kernels that overwrite or keep state."""

import functools
import re
import types

import numpy as np
import pytest
import scipy.signal

import residency as rs
from tests.helpers import STRATEGIES, add_one, assert_same, check, double, numbers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"halo": 1}, "no split"),
        ({"stride": 2}, "no split"),
        ({"reduce": np.add}, "no split"),
        ({"split": 0, "hallo": 1}, "Did you mean 'halo'"),
        ({"split": 0, "halo": (1, 2)}, "could mean"),
        ({"split": 0, "halo": -1}, "whole number from 0"),
        ({"split": 0, "halo": 1.5}, "whole number from 0"),
        ({"split": 0, "halo": True}, "whole number from 0"),
        ({"split": 0, "halo": {"x": 1}}, "dict from axis"),
        ({"split": (0, 1), "halo": {0: 1}}, "Add 1: 0"),
        ({"split": 0, "halo": lambda size: size}, "not one of its parameters"),
        ({"split": 0, "stride": 0}, "whole number from 1"),
        ({"split": 0, "stride": (1, 2, 3)}, "inputs, outputs"),
        ({"split": 0, "periodic": True}, "no halo"),
        ({"split": 0, "halo": 1, "periodic": "yes"}, "Give True"),
        ({"split": 0, "halo": 1, "periodic": True, "trim": False}, "drops nothing"),
        ({"split": 0, "trim": False}, "no halo"),
        ({"split": 0, "halo": 1, "trim": "no"}, "True or False"),
        ({"split": 0, "reduce": "sum"}, "function of two"),
        ({"split": 0, "along": {"z": 0}}, "not one of its parameters"),
        ({"split": 0, "along": {"y": (0, 0)}}, "Name an axis once"),
        ({"split": 0, "along": "y"}, "dict from parameter"),
        ({"split": 0, "along": {"y": 0}, "whole": "y"}, "both whole and along"),
        ({"mutates": "z"}, "not one of its parameters"),
        ({"pure": 0}, "True or False"),
    ],
)
def test_a_bad_option_fails_when_it_is_declared(options, message):
    with pytest.raises(rs.OptionError, match=message):
        rs.kernel(lambda x, y: x, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": True, "halo": {0: 1}}, "Add 1: 0"),
        ({"split": 0, "halo": lambda y: (1, 1)}, "could mean"),
        ({"split": 0, "halo": 1, "periodic": 2}, "Axes count from 0"),
        ({"split": 0, "along": {"y": 0}}, "one entry for each"),
        ({"split": 0, "along": {"y": (0, 2)}}, "names an axis that"),
        ({"split": 0, "along": {"y": (1, 0)}}, "equal lengths"),
    ],
)
def test_what_only_a_call_can_show_fails_at_planning(options, message):
    with pytest.raises(rs.ResidencyError, match=message):
        rs.pipeline(rs.kernel(lambda x, y: x, **options)).plan(numbers(6, 4), numbers(6, 4))


def test_options_as_functions_follow_each_call(chunked):
    @rs.kernel(split=0, halo=lambda lag: {0: (lag, 0)}, stride=lambda step: step, trim=False)
    def change(x, lag, step=1):
        return (x[lag:] - x[:-lag])[::step]

    check(lambda x: (change(x, 1), change(x, 5, step=3)), numbers(50), chunk_bytes=28, **chunked)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_declared_mutation_reaches_no_other_branch(strategy, split, device):
    @rs.kernel(split=split, mutates="x")
    def bump(x):
        x += 1
        return x

    x = np.array([1.0, 2.0])
    pipeline = rs.pipeline(lambda x: (bump(x), double(x)), strategy=strategy, device=device)
    assert [part.tolist() for part in pipeline.options(chunk_bytes=8)(x)] == [[2, 3], [2, 4]]
    assert x.tolist() == [1, 2]
    with pytest.raises(rs.TraceError, match=r"discarded.*\n.*x = bump\(x\)"):
        rs.pipeline(lambda x: (bump(x), double(x))[1])(x)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_impure_kernel_runs_once_per_call_uncut_and_in_order(strategy, device):
    calls = []

    @rs.kernel(split=True, pure=False)
    def note(x, tag):
        calls.append((tag, x.shape))
        return x + len(calls)

    logged = rs.kernel(lambda x: calls.append(("log", x.shape)), where="cpu", pure=False)

    @rs.pipeline(strategy=strategy, device=device, chunk_bytes=8)
    def work(x):
        first = note(add_one(x), "first")
        logged(x)
        return first, note(x, "second")

    x = numbers(9)
    work.plan(x)
    for _ in range(2):
        assert_same(work(x), (x + 2, x + 3))
        assert calls == [("first", (9,)), ("log", (9,)), ("second", (9,))]
        calls.clear()


def test_a_stale_sample_does_not_run_an_impure_kernel_again():
    calls, wanted = [], {}
    count = rs.kernel(lambda x: calls.append(1) or x + 0, pure=False, returns=lambda x: x)
    convert = rs.kernel(lambda x: x.astype(wanted["dtype"]), split=True)
    for wanted["dtype"] in (np.int8, np.float64):
        assert rs.pipeline(lambda x: convert(count(x)))(numbers(9)).dtype == wanted["dtype"]
    assert len(calls) == 2


def test_compare_does_not_hold_a_random_kernel_to_one_result():
    rng = np.random.default_rng(0)
    noisy = rs.kernel(lambda x: x + rng.random(), pure=False)
    assert "not compared" in str(rs.pipeline(noisy, device="simulated").compare(numbers(9)))


def test_an_options_function_sees_what_goes_into_kwargs(chunked):
    @rs.kernel(split=0, halo=lambda shift=1: shift, periodic=True)
    def rolled(x, **given):
        return np.roll(x, given.get("shift", 1), axis=0)

    check(lambda x: (rolled(x), rolled(x, shift=5)), numbers(40), chunk_bytes=32, **chunked)


def test_a_declared_axis_that_could_be_either_of_two_is_found(chunked):
    pair = rs.kernel(
        lambda x: np.stack([x, -x]), split=0, returns=lambda x: rs.Spec((2, *x.shape), x.dtype)
    )
    check(pair, numbers(2, 9), chunk_bytes=4, **chunked)


def test_samples_suit_kernels_that_check_their_small_arguments():
    sections = scipy.signal.butter(2, 0.3, output="sos")
    filtered = rs.kernel(lambda x, sos: scipy.signal.sosfilt(sos, x), split=0, whole="sos")
    binned = rs.kernel(lambda x, edges: np.digitize(x, edges), split=True, whole="edges")
    work = lambda x: binned(filtered(x, sections), np.linspace(0, 9, 30))  # noqa: E731
    check(work, numbers(9, 20), strategy="cpu", chunk_bytes=160)


def test_changing_what_a_kernel_reads_after_its_call_is_refused():
    settings = types.SimpleNamespace(gain=1, calls=0)

    def amplify(x, given):
        given.calls += 1
        return x * given.gain

    def sweep(x, gains):
        results = []
        for settings.gain in gains:
            results.append(rs.kernel(amplify, split=True)(x, settings))
        return results

    check(sweep, numbers(9), [3, 3])
    with pytest.raises(rs.TraceError, match="changes gain after calling amplify"):
        rs.pipeline(sweep)(numbers(9), [2, 3])


GAIN = 1


class Gain:
    gain = 1

    def __call__(self, x):
        return x * self.gain


class SlottedGain:
    __slots__ = ("gain",)


def decorated(function):
    return lambda *args: function(*args)


def set_global(gain):
    globals()["GAIN"] = gain


def reading_an_attribute(holder, *, passed=True):
    if not passed:
        return rs.kernel(holder), functools.partial(setattr, holder, "gain")
    amplify = rs.kernel(lambda x, given: x * given.gain)
    return lambda x: amplify(x, holder), functools.partial(setattr, holder, "gain")


def reading_a_variable(as_kernel):
    def set_gain(value):
        nonlocal gain
        gain = value

    gain = 1
    return as_kernel(lambda x: x * gain), set_gain


def as_callback(function):
    apply = rs.kernel(lambda x, given: given(x))
    return lambda x: apply(x, function)


def as_reduce(function):
    def merge(a, b):
        return a + b + 0 * function(b)

    total = rs.kernel(lambda x: x.sum(), split=0, reduce=merge)
    return lambda x: total(x) + x


def with_gpu_body(body):
    return rs.kernel(lambda x: x * globals()["GAIN"]).gpu(body)


#: Each makes a kernel's call, and a way to set what it reads.
READERS = {
    "generator": lambda: (rs.kernel(lambda x: sum(x * GAIN for _ in "ab")), set_global),
    "partial": lambda: (rs.kernel(functools.partial(lambda x, n: x * GAIN + n, n=1)), set_global),
    "decorated": lambda: (rs.kernel(decorated(lambda x: x * GAIN)), set_global),
    "GPU body": lambda: (with_gpu_body(lambda x: x * GAIN), set_global),
    "callable object": lambda: reading_an_attribute(Gain(), passed=False),
    "slot": lambda: reading_an_attribute(SlottedGain()),
    "class": lambda: reading_an_attribute(type("Settings", (Gain,), {})),
    "partial's closure": lambda: reading_a_variable(lambda f: rs.kernel(functools.partial(f))),
    "helper's closure": lambda: reading_a_variable(lambda f: rs.kernel(decorated(f))),
    "callback's closure": lambda: reading_a_variable(as_callback),
    "reduce's closure": lambda: reading_a_variable(as_reduce),
}


@pytest.mark.parametrize("reader", READERS)
def test_all_of_a_kernels_own_code_is_watched(reader, chunked):
    amplify, set_gain = READERS[reader]()

    def sweep(x, gains):
        for gain in gains:
            set_gain(gain / 2)
            x = amplify(x)
        return x

    for gain in (4, 6):
        check(sweep, numbers(9), [gain, gain], chunk_bytes=8, **chunked)
    try:
        check(sweep, numbers(9), [4, 6], **chunked)  # A body that is inlined runs at once.
    except rs.TraceError as error:
        assert re.search("changes (gain|GAIN) after calling", str(error))


def test_hiding_a_class_attribute_after_a_kernels_call_is_refused():
    def work(x, settings):
        x = rs.kernel(settings, split=False)(x)
        settings.gain = 2
        return x

    with pytest.raises(rs.TraceError, match="changes gain after calling Gain"):
        rs.pipeline(work)(numbers(9), Gain())


def test_a_cached_property_and_a_helper_made_again_are_no_changes():
    class Settings:
        @functools.cached_property
        def gain(self):
            return 3

    def work(x):
        settings = Settings()
        for _ in range(2):

            def twice(x):
                return x * 2

            x = as_callback(lambda x: twice(x) * settings.gain)(x)
        return x + settings.gain

    assert rs.pipeline(work)(np.ones(2)).tolist() == [39, 39]
