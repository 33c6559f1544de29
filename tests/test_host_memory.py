"""Staging and the result pool."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import residency as rs
from residency.core.units import GIB
from residency.runtime.device_context import DeviceContext, Tuning
from residency.runtime.registry import open_context
from tests.helpers import TINY, add_one, assert_same, check, numbers


def streamed(context):
    return rs.pipeline(add_one, strategy="streamed", device=context, chunk_bytes=2048)


def test_a_dropped_result_is_recycled(context):
    first = streamed(context)(numbers(2000))
    address = first.ctypes.data
    assert context.device.is_pinned(first)
    del first
    assert streamed(context)(numbers(2000)).ctypes.data == address


@pytest.mark.parametrize("hold", [lambda y: y[5:9], lambda y: y.view("u4")[::2], memoryview])
def test_a_view_keeps_its_block(hold, context):
    view = hold(streamed(context)(numbers(2000)))
    expected = np.array(view)
    for seed in range(1, 4):
        streamed(context)(numbers(2000, seed=seed))
    assert_same(np.array(view), expected)


def test_kept_results_stay_right_and_are_not_all_pinned(context):
    kept = [streamed(context)(numbers(2000, seed=seed)) for seed in range(6)]
    assert_same(kept, [numbers(2000, seed=seed) + 1 for seed in range(6)])
    assert [context.device.is_pinned(result) for result in kept] == [True] * 2 + [False] * 4
    del kept
    assert all(map(context.device.is_pinned, [streamed(context)(numbers(2000)) for _ in range(6)]))


def test_past_the_cap_results_are_ordinary_memory(hardware):
    context = DeviceContext(hardware, replace(TINY, pool_bytes=10_000))
    kept = [streamed(context)(numbers(2000, seed=seed)) for seed in range(3)]
    assert_same(kept, [numbers(2000, seed=seed) + 1 for seed in range(3)])
    assert [result.flags.owndata for result in kept] == [False, True, True]


def test_a_result_that_cannot_be_pinned_is_staged(context, monkeypatch):
    context.staging("up", 1024)
    context.staging("down", 1024)
    monkeypatch.setattr(context.device, "pin", lambda memory: False)
    assert_same(streamed(context)(numbers(2000)), numbers(2000) + 1)


def test_a_pinned_input_skips_staging(context):
    pinned = streamed(context)(numbers(2000))
    context.release()
    assert_same(streamed(context)(pinned), numbers(2000) + 2)
    assert context.staging_bytes == 0
    for view in (pinned[::-1], pinned.view(">i4")):
        check(add_one, view, strategy="streamed", device=context, chunk_bytes=2048)


def test_memory_stays_flat_over_many_runs_and_shapes(context):
    sizes = np.random.default_rng(0).integers(300, 20_000, 50).tolist()
    pipeline = streamed(context).options(chunk_bytes=None)
    for size in sizes * 2:
        assert_same(pipeline(numbers(size)), numbers(size) + 1)
        assert context.results.nbytes <= 2 * 4 * max(sizes) + 8192
    assert context.staging_bytes <= 2 * 4096


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
def test_staging_does_not_grow_with_a_slice(strategy, context):
    rows = rs.kernel(lambda x: x + 1, split=0)
    run = check(rows, numbers(2, 20_000), strategy=strategy, device=context)
    assert run.crossings.copies > 1000 and context.staging_bytes <= 2 * 4096


def test_default_staging_is_under_a_gibibyte():
    assert 2 * Tuning().slots * Tuning().piece_bytes < GIB


def test_release_memory_spares_results_in_use(device):
    pipeline = rs.pipeline(add_one, strategy="streamed", device=device)
    context = open_context(pipeline._options.device)
    rs.release_memory()
    before = context.results.nbytes
    kept = pipeline(numbers(2**21))
    pipeline(numbers(2**21))
    rs.release_memory()
    assert (context.staging_bytes, context.results.nbytes) == (0, before + kept.nbytes)
    assert_same(kept, numbers(2**21) + 1)


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1MiB"}, {"strategy": "naive"}])
def test_a_dropped_result_is_free_without_the_collector(options, device):
    pipeline = rs.pipeline(lambda x: add_one(x) - x.max(), device=device, strategy="streamed")
    gc.disable()
    try:
        for _ in range(4):
            result = weakref.ref(pipeline.options(**options)(numbers(2**19)).base)
            assert result() is None
    finally:
        gc.enable()
