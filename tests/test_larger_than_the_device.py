"""What is read again stays in part, and medians and transforms take a few passes."""

import numpy as np
import pytest
import scipy.fft

import residency as rs
import residency.fft
from bench import any_size
from tests.helpers import assert_close, assert_same

RNG = np.random.default_rng(21)
X = RNG.normal(size=(2048, 64)).astype(np.float32)


def within(function, limit, device, *args, **options):
    options |= {"strategy": "streamed", "device": device, "memory_limit": int(limit)}
    run = rs.pipeline(function, **options).run(*args)
    assert run.peak_device_bytes <= limit
    assert not any("failed" in placed.reason for placed in run.plan._schedule.placement)
    assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    return run


def settling(x, has_breaks):
    level = np.float32(0)
    for _ in range(10):
        level = np.tanh(x - level).mean() + level
        if has_breaks and abs(level) > 9:
            break
    return level


@pytest.mark.parametrize("has_breaks", [False, True])
def test_a_loop_keeps_what_fits_and_streams_the_rest(has_breaks, device):
    run = within(settling, X.nbytes * 0.75, device, X, has_breaks, chunk_bytes=4096)
    assert_close(run.result, settling(X, has_breaks), 1e-4)
    assert 3.25 * X.nbytes < run.crossings.bytes_up < 4.5 * X.nbytes
    assert "of x stays on the device" in " ".join(str(run.plan).split())


@pytest.mark.parametrize("has_breaks", [False, True])
def test_part_of_a_spilled_value_stays_too(has_breaks, device):
    def work(x):
        y = np.cumsum(x, axis=0)[:, ::-1] / 99
        return settling(y[1:] - y[:-1], has_breaks)

    run = within(work, X.nbytes * 0.9, device, X, chunk_bytes=4096)
    assert_close(run.result, work(X), 1e-3)
    assert run.crossings.bytes_up < 7 * X.nbytes


@pytest.mark.parametrize("has_breaks", [False, True])
@pytest.mark.parametrize("widen", [lambda x: x.astype("f4"), lambda x: x * 0.0 + x / 3])
def test_the_narrowest_form_is_kept(widen, has_breaks, device):
    def work(x):
        return settling(widen(x), has_breaks)

    x = (X > 0).astype(np.uint16)
    run = within(work, x.nbytes * 1.5, device, x, chunk_bytes=4096)
    assert_close(run.result, work(x), 1e-4)
    assert run.crossings.bytes_up < x.nbytes + 99 and run.crossings.bytes_down < 999


def test_a_write_to_a_value_that_stays_in_part_is_seen(device):
    def work(x):
        y = x + 1
        for turn in range(4):
            y[turn] = float(y.max())
            y[turn + 9] = float(y.min())
        return y

    assert_same(within(work, X.nbytes * 0.8, device, X, chunk_bytes=8192).result, work(X))


ORDERED = {
    "median": np.median,
    "quantiles": lambda x: np.quantile(x, [0, 0.013, 1]),
    "percentile": lambda x: np.percentile(x, 99.5, keepdims=True),
    "lines": lambda x: np.median(x.reshape(-1, 2), axis=0),
    "skipping": lambda x: np.nanmedian(np.where(x > 1, np.nan, x)),
    "with NaN": lambda x: np.median(np.where(x > 3, np.nan, x)),
}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "f4") for case in ORDERED), *(("median", x) for x in ["f8", "f2", "i2", "u1", "i8"])],
)
def test_order_statistics_of_more_than_fits_are_exact(case, dtype, device):
    x = (X * 30 if dtype != "u1" else abs(X * 30)).astype(dtype)
    x = np.tile(x, 4 // min(x.itemsize, 4))[: 2047 if case != "lines" else None, 1:]
    run = within(ORDERED[case], x.nbytes * 0.9, device, x)
    check = assert_close if case in ("quantiles", "percentile") else assert_same
    check(run.result, ORDERED[case](x))
    assert run.crossings.bytes_down < 99


@pytest.mark.parametrize("limit", [200_000, 10**8])
def test_a_quantile_of_an_integer_is_an_element(limit, device):
    for x in (np.arange(30_000) + 2**60 + 1, np.append(np.arange(3e4), np.inf)):
        run = within(lambda x: np.quantile(x, [0, 1]), limit, device, x)
        assert_same(run.result, x[[0, -1]])


def test_an_input_that_only_just_fits_makes_way_for_chunks():
    pipeline = rs.pipeline(np.median, strategy="streamed", device="simulated", memory_limit=100_000)
    assert max(x.count for x in pipeline.plan(rs.Spec(20_000, "f4"))._schedule.stages) < 100


def test_a_median_takes_two_passes_over_float32():
    pipeline = rs.pipeline(np.median, strategy="streamed", device="simulated", memory_limit="1GiB")
    crossings = pipeline.plan(rs.Spec((2**16, 2**16), "f4")).crossings
    assert crossings.bytes_up <= 2 * 2**34 and crossings.bytes_down == 4


def test_a_median_of_more_than_the_host_holds_stays_on_the_cpu():
    x = np.concatenate([X.ravel(), [np.inf, -np.inf, -0.0, 1e-45]], dtype="f4")
    assert_same(rs.pipeline(np.median, strategy="cpu", host_limit=2**20)(x), np.median(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda fft, x: fft.fftn(x),
        lambda fft, x: fft.ifft2(x.reshape(2, 1024, 64), norm="ortho"),
        lambda fft, x: fft.rfftn(x, (2000, 70), (0, 1)),
        lambda fft, x: fft.irfftn(fft.rfft2(x), x.shape, (0, 1), "forward"),
        lambda fft, x: fft.irfft2(x + 1j),
    ],
)
@pytest.mark.parametrize("fft", [np.fft, residency.fft], ids=["NumPy", "SciPy"])
def test_a_transform_of_more_than_fits_goes_axis_by_axis(call, fft, device):
    run = within(lambda x: call(fft, x), X.nbytes, device, X)
    expected = call(scipy.fft if fft is residency.fft else fft, X)
    assert_close(run.result / abs(expected).max(), expected / abs(expected).max(), 1e-5)


def test_a_loops_temporaries_are_not_spilled_at_its_breaks(device):
    def kmeans(x, centres):
        for _ in range(3):
            distances = ((x[:, None] - centres) ** 2).sum(axis=2)
            members = (distances.argmin(axis=1) == np.arange(16)[:, None]).astype(x.dtype)
            centres, previous = members @ x / members.sum(axis=1, keepdims=True), centres
            if abs(centres - previous).max() < 0:
                break
        return centres, distances[-1]

    x = np.tile(X[:16, :32] * 9, (512, 1)) + np.tile(X.reshape(-1, 32), (2, 1))
    run = within(kmeans, x.nbytes * 0.75, device, x, x[:16], chunk_bytes=2**15)
    assert_close(run.result, kmeans(x, x[:16]), 1e-4)
    assert run.crossings.bytes_down < 9000 and run.crossings.bytes_up < 3.8 * x.nbytes


def test_a_loop_that_spills_in_each_turn_says_so_once():
    pipeline = rs.pipeline(any_size.deconvolve, strategy="streamed", device="cuda")
    _, spec, limit, rest = any_size.WORKLOADS["deconvolve"]
    text = str(pipeline.options(memory_limit=limit).plan(spec, *rest))
    assert text.count("no room to keep estimate") == 1 and len(text.splitlines()) < 50
