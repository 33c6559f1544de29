"""A false `split`, `halo`, `stride` or `reduce` is refused by default, and a true one never is."""

import collections

import dask.array
import numpy as np
import pytest
import scipy.signal

import residency as rs
from tests.helpers import assert_close, assert_same

RNG = np.random.default_rng(16)
NOISE = RNG.normal(size=(256, 64)).astype(np.float32)
ROWS = np.arange(256, dtype=np.float32)[:, None]
DATA = {
    "noise": NOISE,
    "trend": NOISE + ROWS / 8,
    "blank at first": NOISE * (ROWS >= 200),
    "NaN at first": np.where(ROWS >= 200, NOISE, np.nan),
    "camera": (1000 + 30 * NOISE).astype(np.uint16),
    "line": RNG.normal(size=2**14),
}


def blur(x, sigma=2, **more):
    return rs.scipy(x).ndimage.gaussian_filter1d(x.astype(np.float32), sigma, axis=0, **more)


def above_its_mean(x):
    return x > rs.xp(x).nanmean(x)


def lagged(x):
    y = x.astype(np.float32)
    y[20:] -= x[:-20]
    return y


def seeded_noise(x):
    return x + rs.xp(x).asarray(np.random.default_rng(42).normal(size=x.shape))


def median(x):
    return rs.scipy(x).ndimage.median_filter(np.nan_to_num(x), (9, 1)[: x.ndim])


def by_fft(x):
    taps = rs.xp(x).ones((9, 1)[: x.ndim], x.dtype if x.dtype.kind == "f" else float) / 9
    size = len(x) + 8
    spectrum = np.fft.rfft(np.nan_to_num(x), size, axis=0) * np.fft.rfft(taps, size, axis=0)
    return np.fft.irfft(spectrum, size, axis=0)[4:-4]


def projected(x):
    rows = np.nan_to_num(x).reshape(len(x), -1).astype(np.float32)
    return rows @ np.sin(rs.xp(x).arange(rows.shape[1] * 16, dtype="f4")).reshape(-1, 16)


FALSE = {
    "standardized": (lambda x: (x - x.mean()) / x.std(), {"split": True}),
    "centred": (lambda x: x - rs.xp(x).nanmean(x), {"split": 0}),
    "threshold at the mean": (above_its_mean, {"split": 0}),
    "no halo": (blur, {"split": 0}),
    "short halo": (blur, {"split": 0, "halo": 5}),
    "one side": (blur, {"split": 0, "halo": {0: (8, 2)}}),
    "declared result": (blur, {"split": 0, "returns": lambda x: rs.Spec(x.shape, "f4")}),
    "median": (median, {"split": 0, "halo": 2}),
    "mask": (lambda x: median(x) > np.nanmedian(NOISE) + 1000 * (x > 500), {"split": 0}),
    "cumsum": (lambda x: np.cumsum(np.nan_to_num(x), axis=0), {"split": 0}),
    "lag": (lagged, {"split": 0, "halo": 1}),
    "seeded": (seeded_noise, {"split": True}),
    "wraps": (lambda x: np.roll(x, 1, axis=0), {"split": 0, "halo": 1}),
    "does not wrap": (blur, {"split": 0, "halo": 8, "periodic": True}),
    "stride": (lambda x: blur(x)[::4], {"split": 0, "stride": 4}),
    "mean by add": (lambda x: np.nan_to_num(x).mean(axis=0), {"split": 0, "reduce": np.add}),
    "max by minimum": (lambda x: np.nan_to_num(x).max(), {"split": 0, "reduce": np.minimum}),
    "mean of means": (
        lambda x: np.nan_to_num(x).mean(axis=0),
        {"split": 0, "reduce": lambda a, b: (a + b) / 2},
    ),
    "local places": (
        lambda x: np.flatnonzero(np.nan_to_num(x) % 2 > 0.9),
        {"split": 0, "returns": rs.Spec(None, "i8")},
    ),
}
TRUE = {
    "blur": (blur, {"split": 0, "halo": 8}),
    "wrapped": (lambda x: blur(x, mode="wrap"), {"split": 0, "halo": 8, "periodic": True}),
    "decimated": (lambda x: blur(x)[::4], {"split": 0, "halo": 8, "stride": 4}),
    "repeated": (lambda x: np.repeat(x, 3, axis=0), {"split": 0, "stride": (1, 3)}),
    "difference": (lambda x: np.diff(x, axis=0), {"split": 0, "halo": {0: (1, 0)}, "trim": False}),
    "gradient": (lambda x: np.gradient(x.astype("f4"), axis=0), {"split": 0, "halo": 1}),
    "FFT": (by_fft, {"split": 0, "halo": 4}),
    "high pass": (lambda x: x + 500 - by_fft(x + 500), {"split": 0, "halo": 4}),
    "threshold": (lambda x: by_fft(x) > 0.1, {"split": 0, "halo": 4}),
    "ties": (lambda x: by_fft(np.round(x % 4).astype("f8")) > 2, {"split": 0, "halo": 4}),
    "truncated": (lambda x: by_fft(9.0 * np.round(x)).astype("i4"), {"split": 0, "halo": 4}),
    "signs": (lambda x: np.sign(by_fft(np.round(x).astype("f8"))), {"split": 0, "halo": 4}),
    "product": (projected, {"split": 0}),
    "grey": (
        lambda x: (
            np.stack([np.nan_to_num(x)] * 3, -1).round() @ rs.xp(x).array([0.299, 0.587, 0.114])
        ).astype("i4"),
        {"split": 0},
    ),
    "labels": (lambda x: projected(x).argmax(axis=1), {"split": 0}),
    "sum": (lambda x: x.sum(axis=0), {"split": 0, "reduce": np.add}),
    "cancelling sum": (lambda x: (x - 1000.0 * (x > 500)).sum(), {"split": 0, "reduce": np.add}),
    "selection": (lambda x: x[x > 0.5], {"split": 0, "returns": lambda x: rs.Spec(None, x.dtype)}),
}


def in_chunks(kernel, x, rows, options):
    return rs.pipeline(kernel, chunk_bytes=rows * x.nbytes // 256, **options)


def is_close(found, expected):
    return found.shape == expected.shape and np.allclose(found, expected, 1e-5, 1e-5, True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", FALSE)
def test_a_false_declaration_is_refused_by_the_kernels_name(case, chunked):
    fn, options = FALSE[case]
    refused = 0
    for name, x in DATA.items():
        kernel = rs.kernel(lambda x: fn(x), **options)
        try:
            found = in_chunks(kernel, x, 32, chunked)(x)
        except rs.KernelError as error:
            assert str(error).startswith("lambda (test_declarations.py:"), name
            refused += 1
        else:
            assert is_close(found, fn(x)), name
    assert refused >= 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [1, 5, 64])
@pytest.mark.parametrize("case", TRUE)
def test_a_true_declaration_is_never_refused(case, rows, chunked):
    fn, options = TRUE[case]
    for name, x in {**DATA, "constant": np.full_like(NOISE, 0.1)}.items():
        if case == "truncated" and name == "NaN at first":
            continue
        x = x[: len(x) // 4] if rows == 1 and "first" not in name else x[len(x) * (rows < 9) // 2 :]
        pipeline = rs.pipeline(rs.kernel(fn, **options), **chunked)
        found = pipeline.options(chunk_bytes=rows * 64 * x.itemsize)(x)
        assert (found.shape, found.dtype) == (np.shape(fn(x)), fn(x).dtype), name


def test_the_default_call_that_a_small_trial_would_pass():
    @rs.kernel(split=True)
    def standardize(x):
        return (x - x.mean()) / x.std()

    x = np.random.default_rng(0).normal(size=(2048, 1024)) + np.arange(2048)[:, None] / 100
    pipeline = rs.pipeline(standardize, device="simulated", strategy="cpu")
    assert_close(pipeline(x[:64]), standardize(x[:64]))
    for _ in range(2):
        with pytest.raises(rs.KernelError, match=r"(?s)^standardize .* leave axis 0 out of split"):
            pipeline(x)


@pytest.mark.parametrize("rows", [1, 3, 64])
@pytest.mark.parametrize(
    ("fn", "options", "advice"),
    [
        (blur, {}, r"halo=\{0: 8\}"),
        (blur, {"halo": 6}, r"halo=\{0: 8\}"),
        (lambda x: blur(x, 5), {"halo": 2}, r"halo=\{0: 20\}"),
        (lambda x: blur(x, 1)[::2], {"stride": 2}, r"halo=\{0: 4\}|halo=\{0: \(4, [34]\)\}"),
        (lambda x: x - rs.xp(x).concatenate([x[:1], x[:-1]]), {}, r"halo=\{0: \(1, 0\)\}"),
        (lambda x: np.roll(x, 1, 0) + np.roll(x, -1, 0), {"halo": 1}, r"1\} and periodic=True"),
        (blur, {"halo": 8, "periodic": True}, "Remove periodic"),
        (lambda x: np.cumsum(x, axis=0), {"halo": 3}, "no halo was found"),
        (lambda x: x - x.mean(), {}, "no halo was found"),
    ],
)
def test_the_error_gives_the_halo_that_would_match(fn, options, advice, rows, chunked):
    with pytest.raises(rs.KernelError, match=advice):
        in_chunks(rs.kernel(fn, split=0, **options), NOISE, rows, chunked)(NOISE)


@pytest.mark.parametrize("place", [3, 31, 32, 100, 159, 160, 250])
@pytest.mark.parametrize("shape", ["step", "spot"])
def test_one_feature_in_blank_data_is_enough(shape, place, chunked):
    x = np.zeros_like(NOISE)
    x[(slice(place, None),) if shape == "step" else (place, 7)] = 1
    kernel = rs.kernel(lambda x: blur(x, mode="nearest"), split=0)
    try:
        assert is_close(in_chunks(kernel, x, 32, chunked)(x), kernel(x))
    except rs.KernelError as error:
        assert "gives another result in chunks" in str(error)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("case", ["cumsum", "centred", "median"])
def test_the_first_slice_after_blank_ones_is_no_pass(case, rows, chunked):
    kernel, x = rs.kernel(lambda x: FALSE[case][0](x), **FALSE[case][1]), DATA["NaN at first"]
    with pytest.raises(rs.KernelError, match="another result"), np.errstate(all="ignore"):
        in_chunks(kernel, x, rows, chunked)(np.nan_to_num(x[190:]))


def test_blank_data_is_no_pass_for_later_calls(chunked):
    pipeline = in_chunks(rs.kernel(blur, split=0), NOISE, 32, chunked)
    assert_same(pipeline(0 * ROWS + np.zeros_like(NOISE)), np.zeros_like(NOISE))
    with pytest.raises(rs.KernelError, match="halo of 8"):
        pipeline(NOISE)
    shares = in_chunks(rs.kernel(lambda x: x / x.sum(), split=0), NOISE, 32, chunked)
    with pytest.raises(rs.KernelError, match="another result"):
        shares(np.ones_like(NOISE))


@pytest.mark.parametrize("apart", [False, True])
def test_every_input_must_vary_for_a_pass(apart, chunked):
    def work(x, y):
        return (np.sort(x, axis=1), np.cumsum(y, axis=0)) if apart else x + np.cumsum(y, axis=0)

    pipeline = in_chunks(rs.kernel(work, split=0), NOISE, 32, chunked)
    pipeline(NOISE, np.zeros_like(NOISE))
    with pytest.raises(rs.KernelError, match="another result"):
        pipeline(NOISE, DATA["blank at first"])


def test_a_constant_input_or_result_costs_later_calls_no_kernel_work(chunked):
    seen = []

    @rs.kernel(split=0, returns=lambda x: rs.Spec(x.shape, bool))
    def bright(x, weights):
        seen.append(len(x))
        return np.sort(x * weights, axis=1) > 99

    for _ in range(2):
        seen.clear()
        in_chunks(bright, NOISE, 32, chunked)(NOISE, np.ones_like(NOISE))
    assert seen == [32] * 8


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernels_that_need_more_than_a_few_slices_are_not_refused(chunked):
    def long_only(x):
        assert len(x) >= 16
        return np.sort(x, axis=1)

    kernel = rs.kernel(long_only, split=0, returns=lambda x: x)
    assert_same(in_chunks(kernel, NOISE, 64, chunked)(NOISE), long_only(NOISE))
    holes = np.where(NOISE > 1.6, np.nan, NOISE)
    largest = rs.kernel(lambda x: np.nanmax(x, axis=0), split=0, reduce=np.maximum, where="cpu")
    assert_same(in_chunks(largest, NOISE, 64, chunked)(holes), largest(holes))


def test_a_pass_holds_only_for_its_arguments_and_state(chunked):
    settings = {"sigma": 1}
    by_argument = in_chunks(rs.kernel(blur, split=0, halo=4), NOISE, 32, chunked)
    reading = rs.kernel(lambda x: blur(x, settings["sigma"]), split=0, halo=4)
    by_state = in_chunks(reading, NOISE, 32, chunked)
    for _ in range(3):
        assert_close((by_argument(NOISE, 1), by_state(NOISE)), (blur(NOISE, 1),) * 2)
    settings["sigma"] = 3
    for call in (lambda: by_argument(NOISE, 3), lambda: by_state(NOISE)):
        with pytest.raises(rs.KernelError, match="halo of 12"):
            call()


def test_a_gpu_body_is_checked_by_itself(device):
    kernel = rs.kernel(lambda x: blur(x, 1), split=0, halo=4).gpu(blur)
    assert_close(in_chunks(kernel, NOISE, 32, {"strategy": "cpu"})(NOISE), blur(NOISE, 1))
    with pytest.raises(rs.KernelError, match="on the GPU"):
        in_chunks(kernel, NOISE, 32, {"strategy": "streamed", "device": device})(NOISE)


@pytest.mark.parametrize("data", ["noise", "blank at first"])
@pytest.mark.parametrize(("rows", "halo"), [(1, 0), (8, 0), (64, 0), (2, 8), (32, 8), (128, 8)])
def test_the_first_call_pays_two_chunks_at_most_and_later_ones_nothing(rows, halo, data, chunked):
    seen = []

    @rs.kernel(split=0, halo=halo, returns=lambda x: x)
    def counted(x):
        seen.append(len(x))
        return blur(x) if halo else np.sort(x, axis=1)

    pipeline, totals = in_chunks(counted, NOISE, rows, chunked), []
    for _ in range(3):
        seen.clear()
        run = pipeline.options(audit=chunked.get("device") == "simulated").run(DATA[data])
        assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
        assert not (run.audit and run.audit.hidden)
        totals.append(sum(seen))
    assert totals[1] == totals[2] and len(seen) == 256 // rows
    assert 0 < totals[0] - totals[1] <= 2 * max(seen)


def test_tolerance_declares_a_halo_that_is_approximate(chunked):
    def smooth(x):
        return scipy.signal.sosfiltfilt(scipy.signal.butter(2, 0.2, output="sos"), x, axis=0)

    def declared(**more):
        kernel = rs.kernel(smooth, split=0, halo=12, where="cpu", **more)
        return in_chunks(kernel, NOISE, 64, chunked)

    for too_strict in ({}, {"tolerance": 1e-5}):
        with pytest.raises(rs.KernelError, match="tolerance="):
            declared(**too_strict)(NOISE)
    assert_close(declared(tolerance=1e-2)(NOISE), smooth(NOISE), 2e-2)
    declared(tolerance=1e-2).verify(NOISE)


@pytest.mark.parametrize("tolerance", [-1, "1e-3", True, float("nan"), float("inf"), [0.1]])
def test_a_malformed_tolerance_is_refused(tolerance):
    with pytest.raises(rs.OptionError, match="has tolerance="):
        rs.kernel(blur, split=0, tolerance=tolerance)


def test_results_that_are_python_objects_are_compared(chunked):
    def counts(x):
        return collections.Counter(x.ravel().tolist())

    x = DATA["camera"]
    true = rs.kernel(counts, split=0, reduce=lambda a, b: a + b, where="cpu")
    assert in_chunks(true, x, 32, chunked)(x) == counts(x)
    false = rs.kernel(counts, split=0, reduce=lambda a, b: a | b, where="cpu")
    with pytest.raises(rs.KernelError, match="Its reduce"):
        in_chunks(false, x, 32, chunked)(x)


@pytest.mark.parametrize("fn", [FALSE["standardized"][0], lambda x: np.cumsum(x, axis=0), blur])
def test_map_does_not_mix_its_items(fn, chunked):
    items = [np.zeros((8, 8), "f4")] * (fn is blur) * 40 + list(DATA["trend"].reshape(-1, 8, 8))
    found = list(rs.pipeline(rs.kernel(fn, split=True), **chunked).map(items))
    assert_close(found, list(map(fn, items)))


def test_a_check_that_has_no_room_on_the_device_runs_on_the_host(device):
    x = np.tile(NOISE, 64)
    options = {"device": device, "strategy": "streamed", "memory_limit": 5 * x[0].nbytes}
    run = rs.pipeline(rs.kernel(lambda x: x[:, ::-1] + 0, split=0), **options).run(x)
    assert_same(run.result, x[:, ::-1])
    assert run.peak_device_bytes <= 5 * x[0].nbytes
    with pytest.raises(rs.KernelError, match="another result"):
        rs.pipeline(rs.kernel(lambda x: x - x[0], split=0), **options)(x)


@pytest.mark.parametrize("case", ["standardized", "short halo", "mean by add", "wraps"])
def test_a_cluster_checks_its_slabs(case, client):
    fn, options = FALSE[case]
    on_cluster = {"client": client, "device": "simulated", "strategy": "streamed"}
    with pytest.raises(rs.KernelError, match="another result"):
        in_chunks(rs.kernel(fn, **options), NOISE, 86, on_cluster)(DATA["trend"])
    fn, options = TRUE["wrapped"]
    assert_close(in_chunks(rs.kernel(fn, **options), NOISE, 86, on_cluster)(NOISE), fn(NOISE))


@pytest.mark.parametrize("rows", [1, 16])
def test_dask_arrays_are_checked_even_in_blocks_of_one_slice(rows):
    lazy = dask.array.from_array(DATA["trend"][:32], chunks=(rows, -1))
    result = rs.pipeline(rs.kernel(FALSE["centred"][0], split=0), strategy="cpu")(lazy)
    with pytest.raises(rs.KernelError, match="another result"):
        result.compute()


def test_a_loop_has_its_kernel_checked_once():
    calls = []

    @rs.kernel(split=0, halo=1, returns=lambda x: x)
    def step(x):
        calls.append(len(x))
        return x + np.pad(x[1:], (0, 1))

    def loop(x):
        for _ in range(30):
            x = step(x)
        return x

    x = np.random.default_rng(0).random(4096)
    rs.pipeline(loop, strategy="streamed", device="simulated", chunk_bytes=x.nbytes // 2)(x)
    assert sum(calls) < 34 * len(x)
