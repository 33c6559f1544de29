"""Halos, strides and merged results at the borders between chunks, and at the array's edges."""

import numpy as np
import pytest

import residency as rs
from tests.helpers import STRATEGIES, assert_same, check, moved, numbers


def summing(taps, mode, **options):
    def total(x):
        return rs.scipy(x).ndimage.correlate1d(x, rs.xp(x).ones(taps), mode=mode)

    return rs.kernel(total, **{"split": 0, "halo": taps // 2, **options})


def in_chunks_of(length, fn, x, *others, **options):
    x = np.asarray(x, float)
    return rs.pipeline(fn, chunk_bytes=length * x[0].nbytes, **options)(x, *others).tolist()


def test_a_periodic_halo_wraps_around_the_array_not_the_chunk(chunked):
    result = in_chunks_of(5, summing(3, "wrap", periodic=True), range(1, 10), **chunked)
    assert result == [12, 6, 9, 12, 15, 18, 21, 24, 18]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_each_of_two_chained_kernels_meets_the_edge_itself(length, chunked):
    total = summing(3, "constant")
    assert in_chunks_of(length, lambda x: total(total(x)), [1] * 5, **chunked) == [5, 8, 9, 8, 5]


def test_a_halo_may_be_longer_than_the_last_chunk(chunked):
    assert in_chunks_of(5, summing(5, "reflect"), range(6), **chunked) == [4, 6, 10, 15, 19, 21]


def test_a_halo_may_be_longer_than_the_array(chunked):
    assert in_chunks_of(1, summing(7, "reflect"), [1, 2], **chunked) == [11, 10]


@pytest.mark.parametrize("length", [6, 5, 1])
def test_a_halo_does_not_shift_a_strides_phase(length, chunked):
    total = summing(3, "constant")
    decimate = rs.kernel(lambda x: total(x)[::3], split=0, halo=1, stride=3)
    assert in_chunks_of(length, decimate, range(12), **chunked) == [1, 9, 18, 27]


@pytest.mark.parametrize("length", [1, 2, 5, 10])
def test_no_chunk_is_shorter_than_the_taps(length, chunked):
    valid = rs.kernel(
        lambda x, taps: np.convolve(x, taps, "valid"),
        split=0,
        whole="taps",
        halo=lambda taps: taps.shape[0] // 2,
        trim=False,
    )
    result = in_chunks_of(length, valid, range(11), np.ones(3), **chunked)
    assert result == pytest.approx(range(3, 28, 3))  # CuPy convolves by FFT.


def test_labels_are_cut_with_their_rows(chunked):
    @rs.kernel(split=0, along={"labels": 0}, reduce=np.add)
    def by_group(rows, labels):
        return (labels == rs.xp(rows).arange(2)[:, None]).astype(rows.dtype) @ rows[:, 0]

    labels = np.array([0, 0, 1, 1])
    assert in_chunks_of(2, by_group, [[1], [2], [3], [4]], labels, **chunked) == [3, 7]


def test_along_may_skip_axes(chunked):
    @rs.kernel(split=(1, 2), along={"darks": (None, 1, 2), "gain": 1})
    def correct(frames, darks, gain):
        return (frames - darks.sum(axis=0)) * gain[:, None]

    check(correct, numbers(5, 8, 6), numbers(3, 8, 6), numbers(8), chunk_bytes=300, **chunked)


def test_a_halo_with_reduce_is_refused_unless_the_kernel_drops_it(chunked):
    with pytest.raises(rs.OptionError, match="counted twice"):
        rs.kernel(lambda x: x.sum(), split=0, halo=1, reduce=np.add)
    variation = rs.kernel(
        lambda x: abs(np.diff(x)).sum(), split=0, halo={0: (1, 0)}, trim=False, reduce=np.add
    )
    for chunk_bytes in (4, 12, 36):
        check(variation, numbers(10), chunk_bytes=chunk_bytes, **chunked)


def test_windows_start_on_a_stride_and_are_never_too_short():
    seen = []

    @rs.kernel(split=0, halo=2, stride=(4, 3), returns=rs.Spec(17, "i8"))
    def resample(x):
        seen.append((int(x[0]), len(x)))
        return np.repeat(x, 3)[::4]

    check(resample, np.arange(22), strategy="cpu", chunk_bytes=8)
    assert len(seen) > 5 and all(start % 4 == 0 and length >= 8 for start, length in seen)


@pytest.mark.parametrize("count", [30, 31, 32])
def test_binning_may_drop_an_incomplete_stride(count, chunked):
    binned = rs.kernel(lambda x: x[: len(x) // 3 * 3].reshape(-1, 3).sum(1), split=0, stride=3)
    check(binned, numbers(count), chunk_bytes=28, **chunked)


def test_chained_halos_share_a_stage_and_upload_each_row_once(device):
    first, second, x = summing(3, "nearest"), summing(5, "reflect"), numbers(400, dtype=float)
    options = {"strategy": "streamed", "device": device, "chunk_bytes": 320}
    run = check(lambda x: second(first(x) + 1) - x, x, **options)
    assert len(run.plan._schedule.stages) == 1 and "10 × axis 0, halos" in str(run.plan)
    assert (run.crossings.count, run.crossings.bytes_up) == (2, x.nbytes)


def test_the_rows_that_a_periodic_halo_sends_again_are_counted(device):
    wrapping, x = summing(5, "wrap", periodic=0), numbers(40, dtype=float)
    run = check(wrapping, x, strategy="streamed", device=device, chunk_bytes=80)
    assert run.crossings.bytes_up == x.nbytes + 4 * 8


def test_a_periodic_kernel_after_a_bounded_one_stays_on_the_device(device):
    bounded, wrapping = summing(3, "constant"), summing(3, "wrap", periodic=True)
    options = {"strategy": "streamed", "device": device, "chunk_bytes": 40}
    run = check(lambda x: wrapping(bounded(x)), numbers(23, dtype=float), **options)
    assert run.crossings.count == 2 and len(run.plan._schedule.stages) == 2


def test_a_thousand_steps_with_halos_stay_resident(device):
    @rs.kernel(split=0, halo=1, periodic=True)
    def step(x):
        return (np.roll(x, 1) + 2 * x + np.roll(x, -1)) % 1009

    def loop(x):
        for _ in range(1000):
            x = step(x)
        return x

    x = numbers(4096, dtype=np.int64)
    run = check(loop, x, strategy="streamed", device=device, chunk_bytes=x.nbytes // 2)
    assert (run.crossings.count, run.plan.naive_crossings.count) == (2, 2000)


def test_halos_that_add_up_to_too_much_are_broken_by_barriers():
    blur = rs.kernel(lambda x: x, split=0, halo=8)

    def loop(x):
        for _ in range(200):
            x = blur(x)
        return x

    options = {"strategy": "streamed", "device": "simulated", "memory_limit": "512MiB"}
    plan = rs.pipeline(loop, **options).plan(rs.Spec((2**12, 2**16), "f4"))
    assert 1 < len(plan._schedule.stages) < 200 and plan.peak_device_bytes <= 2**29


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_reduce_merges_tuples_in_chunk_order(strategy, device):
    @rs.kernel(split=0, reduce=lambda a, b: (a[0], b[1], a[2] + b[2]))
    def ends_and_total(x):
        return x[0], x[-1], x.sum(axis=0)

    def work(x):
        first, last, total = ends_and_total(x)
        return x * first - last, total

    check(work, numbers(23, 3), strategy=strategy, device=device, chunk_bytes=24)


def test_reduce_may_merge_python_objects(chunked):
    count = rs.kernel(lambda x: int((x > 4).sum()), split=True, reduce=lambda a, b: a + b)
    table = rs.kernel(
        lambda x: {"low": x.min(), "rows": len(x)},
        split=0,
        reduce=lambda a, b: {"low": np.minimum(a["low"], b["low"]), "rows": a["rows"] + b["rows"]},
    )
    work = rs.pipeline(lambda x: (x * count(x), table(x)["low"]), chunk_bytes=16, **chunked)
    x = numbers(30)
    assert_same(work(x), (x * int((x > 4).sum()), x.min()))


def test_a_merged_result_may_have_a_length_that_no_sample_shows(chunked):
    distinct = rs.kernel(np.unique, split=0, reduce=lambda a, b: np.unique(np.concatenate([a, b])))
    x = numbers(40, dtype=np.int32)
    assert_same(
        rs.pipeline(lambda x: distinct(x) + 1, chunk_bytes=24, **chunked)(x), np.unique(x) + 1
    )
    with pytest.raises(rs.KernelError, match="read the shape"):
        rs.pipeline(lambda x: (u := distinct(x)) + len(u), chunk_bytes=24, **chunked)(x)


def ragged(*shape, dtype="f4"):
    return rs.Spec(shape, dtype)


@pytest.mark.parametrize("threshold", [0, 4, 9])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pieces_of_any_length_are_joined(strategy, threshold, device):
    select = rs.kernel(lambda x: x[x > threshold], split=True, returns=ragged(None))

    def work(x):
        chosen = select(x + 0)
        assert (chosen.dtype, chosen.ndim) == (np.float32, 1)
        return chosen, chosen.sum() + x

    x = numbers(13, 5)
    assert_same(rs.pipeline(work, strategy=strategy, device=device, chunk_bytes=40)(x), work(x))


def test_a_piece_may_be_longer_than_its_chunk(chunked):
    @rs.kernel(split=0, returns=(ragged(None, 2), ragged(None)))
    def expand(x):
        return np.repeat(x, 40, axis=0), x[x[:, 0] > 4, 1]

    x = numbers(9, 2)
    assert_same(rs.pipeline(expand, chunk_bytes=16, **chunked)(x), expand(x))


def test_a_ragged_result_streams_out_without_being_stored(device):
    select = rs.kernel(lambda x: x[x > 2], split=0, returns=ragged(None))
    x = numbers(2**16)
    run = rs.pipeline(select, strategy="streamed", device=device, memory_limit=x.nbytes // 2).run(x)
    assert_same(run.result, select(x))
    assert moved(run.crossings) == [("up", "x"), ("down", "lambda")]


def test_a_ragged_result_is_held_to_what_is_declared(chunked):
    wrong = rs.kernel(lambda x: x[x > 4].astype("f8"), split=0, returns=ragged(None))
    with pytest.raises(rs.KernelError, match=r"expects float32\[None\]"):
        rs.pipeline(wrong, chunk_bytes=16, **chunked)(numbers(20))
    with pytest.raises(rs.TraceError, match="not known until"):
        rs.pipeline(lambda x: wrong(x).shape, strict=True).plan(numbers(20))


@pytest.mark.parametrize(
    ("fn", "options", "advice"),
    [
        (lambda x: x[::2], {"stride": 3}, "declare stride="),
        (lambda x: x[2:], {"halo": 1}, "trim=False"),
        (lambda x: x, {"halo": 1, "trim": False}, "remove trim=False"),
        (lambda x: x[3:], {"halo": 1, "trim": False}, "Make halo add up"),
    ],
)
def test_a_length_that_contradicts_the_options_fails_at_planning(fn, options, advice):
    with pytest.raises(rs.KernelError, match=advice):
        rs.pipeline(rs.kernel(fn, split=0, **options)).plan(rs.Spec(1000, "f4"))
