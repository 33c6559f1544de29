"""Device memory: what stays between stages, the limit, and running out of it."""

import gc
import logging

import numpy as np
import pytest

import residency as rs
from residency.core.units import GIB, KIB, MIB
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext
from tests.helpers import add_one, along_columns, along_rows, assert_same, check, moved, numbers

X = numbers(512, 512)


@pytest.fixture
def streamed(device):
    return {"strategy": "streamed", "device": device}


def text(plan):
    return " ".join(str(plan).split())


def wasteful(x):
    return rs.xp(x).repeat(x[None], 10, axis=0).sum(axis=0)


@pytest.mark.parametrize("chunk_bytes", [None, "1MiB"])
def test_a_stream_keeps_to_the_limit(chunk_bytes, streamed):
    run = check(
        lambda x: add_one(x) * 2, X, memory_limit="64KiB", chunk_bytes=chunk_bytes, **streamed
    )
    assert 16 * KIB < run.peak_device_bytes <= 64 * KIB and run.crossings.count == 2
    assert "of a memory_limit of 64.0 KiB" in text(run.plan)


def test_measured_scratch_shortens_the_chunks_beforehand(streamed, caplog):
    caplog.set_level(logging.INFO, "residency")
    run = check(rs.kernel(wasteful, split=0), X, memory_limit=MIB, **streamed)
    assert run.peak_device_bytes <= MIB and "ran out" not in caplog.text
    assert 0.9 <= run.plan.peak_device_bytes / run.peak_device_bytes <= 1.3


@pytest.mark.parametrize("limit", [3 * MIB, 8 * MIB])
def test_running_out_halves_the_chunks_and_retries(limit, streamed, caplog):
    caplog.set_level(logging.INFO, "residency")
    unmeasured = rs.kernel(wasteful, split=0, returns=lambda x: x)
    run = rs.pipeline(unmeasured, memory_limit=limit, **streamed).run(X)
    assert_same(run.result, wasteful(X))
    assert "wasteful ran out of device memory" in caplog.text and run.peak_device_bytes <= limit
    assert run.crossings.count == 2 and run.crossings.bytes_up > X.nbytes


def test_a_retry_does_not_repeat_earlier_stages(streamed):
    calls = []
    once = rs.kernel(lambda x: calls.append(1) or x + 1, pure=False, returns=lambda x: x)
    unmeasured = rs.kernel(wasteful, split=1, returns=lambda x: x)
    run = rs.pipeline(lambda x: unmeasured(once(x)), memory_limit=3 * MIB, **streamed).run(X)
    assert_same(run.result, wasteful(X + 1))
    assert calls == [1] and run.crossings.bytes_up == X.nbytes


def test_a_retry_recomputes_what_was_not_kept(streamed):
    unmeasured = rs.kernel(lambda x, top: wasteful(x - top), split=0, returns=lambda x: x)

    def work(x):
        wide = x.astype(np.float64) * 2
        return unmeasured(wide, wide.max())

    x = X.astype(np.uint8)
    assert_same(rs.pipeline(work, memory_limit=MIB, **streamed)(x), work(x))


def test_a_card_that_fills_up_is_like_a_limit():
    small = DeviceContext(SimulatedDevice(capacity=MIB))
    unmeasured = rs.kernel(wasteful, split=0, returns=lambda x: x)
    assert_same(rs.pipeline(unmeasured, strategy="streamed", device=small)(X), wasteful(X))
    assert small.device.memory.used == 0


def test_the_default_limit_is_what_is_free():
    context = DeviceContext(SimulatedDevice(capacity=8 * MIB))
    taken = context.device.empty(rs.Spec(8 * MIB - 200 * KIB, "u1"))
    context.device.compute.synchronize()
    context.device.memory.settle()
    run = check(add_one, X, strategy="streamed", device=context)
    assert run.peak_device_bytes <= 200 * KIB and taken.size


def test_what_still_runs_out_names_the_kernel_and_the_way_out(device):
    uncut = rs.pipeline(rs.kernel(wasteful, split=False), device=device, memory_limit=3 * MIB)
    with pytest.raises(rs.OutOfMemoryError, match=r"(?s)wasteful ran out.*3.0 MiB.*split=0"):
        uncut.options(strategy="streamed")(X)
    assert_same(uncut.options(strategy="streamed", memory_limit=None)(X), wasteful(X))


def test_auto_moves_what_runs_out_to_the_cpu(device):
    on_gpu = rs.kernel(lambda x: x + 1, split=True, where="gpu")
    uncut = rs.kernel(wasteful, returns=lambda x: x)
    run = rs.pipeline(lambda x: on_gpu(uncut(on_gpu(x))), device=device, memory_limit=3 * MIB).run(
        X
    )
    assert_same(run.result, wasteful(X + 1) + 1)
    assert run.plan.placement["wasteful"] == "cpu" and "ran out" in text(run.plan)


def test_what_cannot_fit_is_refused_before_any_work(streamed):
    calls = []
    first = rs.kernel(lambda x: calls.append(1) or x + 1, split=True, returns=lambda x: x)
    ordered = rs.kernel(np.sort, split=False)
    message = r"(?s)^sort needs 2.0 MiB on the device, and memory_limit is 1.5 MiB.*add split=0"
    with pytest.raises(rs.PlanError, match=message):
        rs.pipeline(lambda x: ordered(first(x)), memory_limit="1.5MiB", **streamed)(X)
    with pytest.raises(rs.PlanError, match="smallest tiles"):
        rs.pipeline(along_rows, memory_limit="3KiB", **streamed)(X)
    assert not calls


def test_auto_leaves_on_the_gpu_what_fits_there():
    on_gpu, ordered = rs.kernel(np.negative, split=True, where="gpu"), rs.kernel(np.sort)
    work = rs.pipeline(lambda x: ordered(on_gpu(x)), device="simulated", memory_limit=GIB)
    assert work.plan(rs.Spec(2**30, "f4")).placement == {"negative": "gpu", "sort": "cpu"}


def widen_and_centre(x):
    wide = x.astype(np.float64) * 2 + 1
    return wide - wide.max()


@pytest.mark.parametrize(
    ("limit", "uploads", "remark"),
    [
        (None, 1, "Kept on the device for a later stage: wide"),
        ("1MiB", 1, "so it is computed again"),
        ("200KiB", 2, "no room to keep x (256.0 KiB), so it goes up again"),
    ],
)
def test_reuse_after_a_reduction_keeps_or_recomputes(limit, uploads, remark, streamed):
    x = X.astype(np.uint8)
    run = check(widen_and_centre, x, memory_limit=limit, chunk_bytes="8KiB", **streamed)
    assert (-(-run.crossings.bytes_up // x.nbytes), run.crossings.downloads) == (uploads, 1)
    assert remark in text(run.plan)


def test_what_is_dearer_to_recompute_is_spilled(streamed):
    def work(x):
        narrow = (x * 2).astype(np.uint8)
        return narrow - narrow.min()

    run = check(work, X.astype(np.float64), memory_limit="200KiB", **streamed)
    assert [direction for direction, _ in moved(run.crossings)] == ["up", "down", "up", "down"]
    assert "it is spilled to the host (estimated" in text(run.plan)


@pytest.mark.parametrize(("limit", "count"), [("4MiB", 2), ("512KiB", 4)])
def test_a_change_of_axis_stays_if_it_fits_and_spills_if_not(limit, count, streamed):
    run = check(lambda x: along_columns(along_rows(x)), X, memory_limit=limit, **streamed)
    assert run.crossings.count == count


def test_a_value_read_along_two_axes_is_streamed_twice_if_it_must(streamed):
    run = check(lambda x: x + x.T, X, memory_limit="256KiB", **streamed)
    assert run.crossings.bytes_up == 2 * X.nbytes


def test_another_axis_is_cut_when_one_slice_is_too_large(streamed):
    run = check(add_one, X.reshape(2, -1), memory_limit="64KiB", **streamed)
    assert "axis 1" in text(run.plan)


def test_a_kernel_that_synchronizes_is_only_slower(context):
    @rs.kernel(split=0)
    def waits(x):
        return x + (float(x.max()) > 0) + 0 * len(np.nonzero(x)[0])

    check(waits, numbers(40, 16), strategy="streamed", device=context, chunk_bytes=128)


def test_ffts_on_many_equal_chunks_under_a_limit(streamed):
    transform = rs.kernel(lambda x: np.fft.irfft(np.fft.rfft(x, axis=1), 509, axis=1), split=0)
    x = np.tile(numbers(8, 509), (256, 1))
    work = rs.pipeline(transform, memory_limit="2MiB", **streamed)
    runs = [work.run(x) for _ in range(3)]
    for run in runs:
        np.testing.assert_allclose(run.result, x, atol=1e-4)
        assert_same(run.result, runs[0].result)
        assert run.peak_device_bytes <= 2 * MIB


def device_bytes(context):
    if context.device.gpu.modelled:
        return context.device.memory.used
    return pytest.importorskip("cupy").get_default_memory_pool().used_bytes()


def test_memory_stays_flat_over_many_runs_and_shapes(hardware):
    context = DeviceContext(hardware)
    blur = rs.kernel(lambda x: x + np.roll(x, 1, 0), split=0, halo=1, periodic=True)
    work = rs.pipeline(lambda x: blur(x) - x.max(), strategy="streamed", device=context)
    work = work.options(chunk_bytes="16KiB", memory_limit="256KiB")
    work(numbers(2000, 64))
    gc.collect()
    before = device_bytes(context), context.staging_bytes, context.results.nbytes
    for run in range(100):
        work(numbers(200 + run % 50 * 7, 64))
    assert device_bytes(context) <= before[0] and context.staging_bytes <= 2 * before[1]
    assert context.results.nbytes == before[2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["own pool", "no pool", "async pool"])
def test_the_callers_allocator_is_used_and_limited(kind):
    import cupy

    pools = {"own pool": cupy.cuda.MemoryPool, "async pool": cupy.cuda.MemoryAsyncPool}
    pool = pools[kind]() if kind in pools else None
    sizes = []

    def plain(size):
        sizes.append(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    unmeasured = rs.kernel(wasteful, split=0, returns=lambda x: x)
    work = rs.pipeline(unmeasured, strategy="streamed", device="cuda", memory_limit=MIB)
    with cupy.cuda.using_allocator(pool.malloc if pool else plain):
        run = work.run(X)
        greedy = rs.kernel(lambda x: x + cupy.empty(2**40, np.uint8)[0])
        if kind == "no pool":
            with pytest.raises(rs.OutOfMemoryError, match="driver has no room"):
                rs.pipeline(greedy, strategy="resident", device="cuda")(X)
    assert_same(run.result, wasteful(X))
    assert MIB // 4 < run.peak_device_bytes <= MIB
    if kind == "own pool":
        assert 0 < pool.total_bytes() <= 1.25 * MIB and pool.used_bytes() == 0
    assert bool(sizes) == (pool is None)


def plan_of(fn, spec, limit):
    return rs.pipeline(fn, strategy="streamed", device="simulated", memory_limit=limit).plan(spec)


def test_halos_are_spilled_between_when_recomputing_would_not_fit():
    step = rs.kernel(lambda x: x + np.roll(x, 1, 0), split=0, halo=1)
    plan = plan_of(lambda x: step(step(x)), rs.Spec((2048,) * 3, "f4"), "256MiB")
    assert plan.peak_device_bytes <= 256 * MIB and plan.crossings.count == 4


def test_a_reduction_is_cut_across_if_that_spares_an_upload(streamed):
    run = check(lambda x: (x - x.min(axis=0)) * x.max(axis=0), X, memory_limit="256KiB", **streamed)
    assert run.crossings.bytes_up == X.nbytes and "axis 1" in text(run.plan)


@pytest.mark.parametrize("returns", [None, lambda x: x], ids=["measured", "unmeasured"])
def test_another_axis_is_cut_when_one_slices_scratch_is_too_large(returns, streamed):
    heavy = rs.kernel(lambda x: wasteful(np.stack([x, x]))[0], split=True, returns=returns)
    x = X.reshape(16, -1)
    assert_same(rs.pipeline(heavy, memory_limit=MIB, **streamed)(x), wasteful(x))


def test_what_follows_a_right_guess_is_still_refused_before_it_runs(streamed):
    calls, same = [], rs.kernel(lambda x: x + 0, split=False)
    tripled = rs.kernel(
        lambda x: calls.append(1) or np.concatenate([x, x, x]),
        pure=False,
        returns=rs.Spec((1536, 512), "f4"),
    )
    with pytest.raises(rs.PlanError, match=r"needs 5\.0 MiB"):
        rs.pipeline(lambda x: tripled(same(x)), memory_limit=3 * MIB, **streamed)(X)
    assert not calls


def test_a_ragged_value_that_cannot_stay_is_spilled_without_retries(streamed):
    select = rs.kernel(lambda x: x[x > 0], split=0, returns=rs.Spec(None, "f4"))
    run = rs.pipeline(
        lambda x: select(x) * 2, memory_limit=2 * MIB, chunk_bytes="64KiB", **streamed
    ).run(X.ravel())
    assert_same(run.result, X.ravel() * 2)
    assert run.crossings.bytes_up == 2 * X.nbytes


def test_a_loop_runs_out_on_its_first_turn_only(streamed, caplog):
    caplog.set_level(logging.INFO, "residency")
    unmeasured = rs.kernel(wasteful, split=0, returns=lambda x: x)

    def loop(x):
        for _ in range(10):
            x = unmeasured(x) % 7
            x = x - x.min()
        return x

    assert_same(rs.pipeline(loop, memory_limit=6 * MIB, **streamed)(X), loop(X))
    assert 0 < caplog.text.count("ran out") < 8


def test_a_full_host_is_not_blamed_on_the_device(monkeypatch):
    monkeypatch.setattr("residency.runtime.host_budget.free_memory", lambda **_: 2**62)
    huge = np.broadcast_to(np.float32(1), (2**28, 2**21))
    with pytest.raises(MemoryError, match="Unable to allocate") as caught:
        rs.pipeline(add_one, strategy="streamed", device="simulated")(huge)
    assert not isinstance(caught.value, rs.OutOfMemoryError)


@pytest.mark.parametrize("limit", [None, "512KiB"])
def test_an_array_that_is_read_backward_and_forward(limit, streamed):
    run = check(lambda x: x[::-1] * 2 + x, X, memory_limit=limit, chunk_bytes="16KiB", **streamed)
    assert run.peak_device_bytes < 2.5 * X.nbytes
