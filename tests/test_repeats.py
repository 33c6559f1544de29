"""A call that shares an earlier one's program is never stale, and keeps no array alive."""

import contextlib
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import residency as rs
from residency.runtime import blas, host
from residency.trace.declaration import Declaration
from tests.helpers import add_one, assert_same, double, numbers

WIDTH = 1


def test_a_repeated_call_is_not_described_again(monkeypatch):
    pipeline, x = rs.pipeline(lambda x: double(add_one(x)) + 1), numbers(4)
    pipeline(x)
    monkeypatch.setattr(Declaration, "describe", None)
    assert_same(pipeline(x + 1), 2 * x + 5)


def test_every_call_traces_and_a_repeated_one_builds_no_graph(monkeypatch):
    calls = []

    def counted(x, by):
        calls.append(1)
        return double(x).sum() * by

    pipeline, x = rs.pipeline(counted), numbers(4)
    pipeline(x, by=3)
    monkeypatch.setattr("residency.trace.trace.build_graph", None)
    for shift in range(4):
        assert_same(pipeline(x + shift, by=3), (2 * (x + shift)).sum() * 3)
    assert len(calls) == 5


def test_what_changes_behind_a_function_is_seen(chunked, monkeypatch):
    gain, offset, extra, flags = 1, 0, [], np.zeros(1)
    settings = types.SimpleNamespace(power=1)
    fused = rs.kernel(lambda x: x + offset + WIDTH, split=True)
    opaque = first = rs.kernel(lambda x: np.roll(x, 0) - offset * 3, split=True)

    def work(x, by):
        return opaque(fused(x)) ** settings.power * gain + len(extra) + by * WIDTH

    def flagged(x, by):
        return x + by if flags[0] else x - by

    pipelines = {fn: rs.pipeline(fn, **chunked) for fn in (work, flagged)}

    def check(x=None, by=1):
        for turn in range(4):
            given = numbers(6, dtype="i4") + turn if x is None else x
            for fn, pipeline in pipelines.items():
                assert_same(pipeline(given, by), fn(given, by))

    check()
    check(by=1.0)
    check(numbers(6, dtype="f8"))
    check(numbers(2, 3, dtype="i4"))
    gain = 1.0
    check()
    offset = 2
    check()
    extra.append(0)
    check()
    flags[0] = settings.power = 2
    check()
    monkeypatch.setitem(globals(), "WIDTH", 5)
    check()
    opaque = double
    check()
    opaque = first
    check()
    first.gpu(lambda x: x * 0)
    is_all_zero = (pipelines[work](numbers(6, dtype="i4"), 0) == len(extra)).all()
    assert is_all_zero == (chunked["strategy"] != "cpu")


def test_a_program_keeps_no_argument_alive(device):
    pipeline = rs.pipeline(add_one, device=device)
    for _ in range(4):
        pipeline(x := numbers(4))
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert alive() is None


def test_whatever_changes_between_calls_is_seen(chunked):
    state, offset = {}, 0
    moved = rs.kernel(lambda x, by: np.roll(x, 0) * by + offset, split=True)

    def work(x):
        y = state["first"](x)
        y = moved(y, state["by"]) if state["moves"] else y
        return [y, y / state["over"], x * state["constant"]][state["pick"]]

    pipeline, x = rs.pipeline(work, **chunked), numbers(5, dtype="i2")
    state = {"first": add_one, "by": 1, "moves": True, "over": 0.0, "pick": 0}
    state["constant"] = np.ones(5)
    changes = [{}, {"by": 1.0}, {"by": True}, {"by": np.float32(1)}, {"first": double}, {}]
    changes += [{"moves": False}, {"moves": True, "pick": 1}, {"over": -0.0}, {"pick": 2}, {}]
    for turn, change in enumerate(changes):
        state.update(change)
        state["constant"] += 1
        offset = turn // 5
        with np.errstate(all="ignore"):
            for given in (x, x, x.astype("f4"), x):
                assert_same(pipeline(given), work(given))


def test_an_option_that_is_a_function_is_asked_every_time(monkeypatch):
    def spread(x):
        return np.convolve(x, np.ones(2 * WIDTH + 1), "same")

    pipeline = rs.pipeline(rs.kernel(spread, split=0, halo=lambda: WIDTH), chunk_bytes=64)
    for width in (1, 1, 3):
        monkeypatch.setitem(globals(), "WIDTH", width)
        assert_same(pipeline(numbers(64, dtype="f8")), spread(numbers(64, dtype="f8")))


def test_no_argument_or_constant_outlives_its_call(device):
    def work(x, holder):
        local = rs.kernel(lambda y: y + len(holder), split=True)
        return local(add_one(x)) * holder[0]

    pipeline = rs.pipeline(work, device=device)
    for _ in range(2):
        x, constant = numbers(4), numbers(4)
        pipeline(x, type("Holder", (list,), {})([constant]))
    alive = weakref.ref(x), weakref.ref(constant)
    del x, constant
    gc.collect()
    assert [each() for each in alive] == [None, None]


def threads():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


def test_blas_gets_its_threads_back_from_another_thread_than_took_them():
    if max(before := threads(), default=1) == 1:
        pytest.skip("NumPy's BLAS has no threads to set.")
    with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as stage:
        other.submit(stage.enter_context, blas.blas_threads(1)).result()
        assert threads() == {1}
        stage.close()
        assert threads() == before


@pytest.mark.parametrize("fails", [False, True])
def test_blas_gets_one_thread_a_chunk_and_its_own_back(fails, monkeypatch):
    @rs.kernel(split=0, returns=lambda x: x)
    def product(x):
        seen.update(threads())
        return x @ np.eye(2 + fails)

    monkeypatch.setattr(host, "CORES", 2)
    seen, pipeline = set(), rs.pipeline(product, strategy="cpu", chunk_bytes=32)
    with threadpoolctl.threadpool_limits(2, "blas"):
        if threads() != {2}:
            pytest.skip("NumPy's BLAS has no threads to set.")
        with pytest.raises(ValueError) if fails else np.errstate():
            pipeline(np.ones((4, 2)))
        assert seen == {1} and threads() == {2}


def test_equal_numbers_that_carry_more_are_told_apart(chunked):
    class Gain(float):
        pass

    scaled = rs.kernel(lambda x, gain: x * gain.factor, split=True)
    pipeline, gain = rs.pipeline(scaled, **chunked), Gain(1)
    for given, factor in ((gain, 2), (gain, 3), (Gain(1), 4)):
        given.factor = factor
        assert_same(pipeline(numbers(3), given), numbers(3) * factor)
