"""Symbolic reductions and histograms, against NumPy in float64."""

import warnings

import numpy as np
import pytest

import residency as rs
from residency.ops.reductions import NAMES
from tests.helpers import STRATEGIES, assert_close, assert_same, check, moved, numbers

AXES = [None, 0, 1, -1, (0, 2), (1, 2), ()]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_every_axis(name):
    axes = [axis for axis in AXES if "arg" not in name or not isinstance(axis, tuple)]
    function = getattr(np, name)
    return lambda x: [function(x, axis=a, keepdims=bool(at % 2)) for at, a in enumerate(axes)]


def oracle(fn, x):
    """NumPy's dtypes, with its values from double precision."""
    wide = x.astype(np.promote_types(x.dtype, "f8")) if x.dtype.kind in "fc" else x
    return [np.asarray(a).astype(b.dtype) for a, b in zip(fn(wide), fn(x), strict=True)]


def data(dtype, shape=(7, 4, 5)):
    rng = np.random.default_rng(1)
    if np.dtype(dtype).kind in "biu":
        return rng.integers(0, 3, shape).astype(dtype)
    x = rng.choice([0.5, -1, 1, 1.25, 2], shape) + (1j * rng.integers(0, 2, shape))
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_each_reduction_along_each_axis(name, dtype, chunked):
    fn, x = by_every_axis(name), data(dtype)
    assert_close(rs.pipeline(fn, chunk_bytes=x.nbytes // 3, **chunked)(x), oracle(fn, x), 1e-6)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "u8", "f2", "f8", "c8", "g", "m8[s]"])
def test_other_dtypes(dtype, chunked):
    names = ["sum", "mean", "max", "argmin", "any"] + ["std", "nansum"] * (dtype != "m8[s]")
    x = data("i8" if dtype == "m8[s]" else dtype).astype(dtype)

    def fn(x):
        return [getattr(np, name)(x, axis=axis) for name in names for axis in (None, 1)]

    rtol = 2e-3 if dtype == "f2" else 1e-6
    assert_close(rs.pipeline(fn, chunk_bytes=x.nbytes // 3, **chunked)(x), oracle(fn, x), rtol)


@pytest.mark.parametrize("name", NAMES)
def test_nans_and_infinities(name, chunked):
    x = data("f4")
    x[2:6, 1, :3], x[3, 0, 0], x[5, 3, 4] = np.nan, np.inf, -np.inf
    if "arg" not in name:
        x[:, 2, 2] = x[0] = np.nan
    fn = by_every_axis(name)
    assert_close(rs.pipeline(fn, chunk_bytes=x[0].nbytes, **chunked)(x), oracle(fn, x), 1e-6)


@pytest.mark.parametrize("shape", [(300_000,), (70_000, 3), (3, 70_000), (90, 70, 50)])
def test_long_axes(shape, chunked):
    def fn(x):
        names = ["sum", "var", "max", "argmin"]
        return [getattr(np, name)(x, axis=axis) for name in names for axis in (None, 0, -1)]

    x = np.random.default_rng(0).integers(0, 5000, shape).astype("f4")
    assert_close(rs.pipeline(fn, chunk_bytes="400KB", **chunked)(x), oracle(fn, x), 1e-6)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "c8"])
def test_every_element_counts_however_threads_share_a_row(dtype, device):
    def work(x):
        return x.sum(1, dtype="c16" if dtype == "c8" else None), abs(x).argmax(1), x.any(1)

    pipeline = rs.pipeline(work, strategy="resident", device=device)
    for rows, n in [
        (1, 1023),
        (3, 1024),
        (5, 2100),
        (3, 8191),
        (2, 8192),
        (7, 9999),
        (1, 2**21 + 5),
    ]:
        x = np.zeros((rows, n), dtype)
        x[:, np.linspace(n // 3, n - 1, 600).astype(int)] = 1
        assert_same(pipeline(x), work(x))


def test_the_first_extreme_is_found_when_an_inner_axis_is_cut(chunked):
    by_columns = rs.kernel(lambda x: np.cumsum(x, axis=0) % 5, split=1)
    check(lambda x: [by_columns(x).argmax()], numbers(6, 12), chunk_bytes=48, **chunked)


def test_methods_options_and_ufunc_forms(chunked):
    def fn(x):
        return [
            x.sum(0, np.float32),
            x.sum(dtype=np.uint8),
            x.std(1, ddof=1),
            np.var(x, correction=2),
            np.amax(x, 1, None, True),
            np.add.reduce(x),
            np.maximum.reduce(x, axis=None),
            x.mean(dtype=np.int32),
            x.sum().max(),
            x.all(),
        ]

    x = numbers(40, 9, dtype=np.int16)
    assert_close(rs.pipeline(fn, chunk_bytes=100, **chunked)(x), fn(x))


def test_empty_arrays_and_mistakes_are_as_in_numpy(chunked):
    check(lambda x: (x.sum(), x.max(axis=1), x.prod(axis=0)), numbers(0, 3), **chunked)
    with pytest.raises(ValueError, match="zero-size"):
        rs.pipeline(lambda x: x.min()).plan(numbers(0))
    with pytest.raises(np.exceptions.AxisError):
        rs.pipeline(lambda x: x.sum(axis=2)).plan(numbers(3, 3))
    with pytest.raises(ValueError, match="All-NaN"):
        rs.pipeline(np.nanargmax, chunk_bytes=16, **chunked)(np.full(9, np.nan))


@pytest.mark.parametrize("chunk_bytes", [None, "3MB", "1GiB"])
def test_the_mean_of_many_ones_is_one(chunk_bytes, chunked):
    ones = np.broadcast_to(np.float32(1), (2**25, 2))
    mean = rs.pipeline(lambda x: x.mean(axis=0), chunk_bytes=chunk_bytes, **chunked)(ones)
    assert_same(mean, np.ones(2, np.float32))


def test_a_large_mean_does_not_cancel_a_small_spread(chunked):
    x = 1e9 + np.random.default_rng(0).standard_normal(10_000)
    found = rs.pipeline(lambda x: x.var(), chunk_bytes=800, **chunked)(x)
    assert found == pytest.approx((x - 1e9).var(), rel=1e-7)


@pytest.mark.parametrize("name", ["std", "nanstd"])
@pytest.mark.parametrize("unit", [1, 1 + 2j])
def test_nor_does_the_rounding_of_each_chunks_mean(name, unit, chunked):
    times = (1.7e9 + np.arange(10_000) * 1e-6) * unit
    times[: 300 * (name == "nanstd")] = np.nan
    found = rs.pipeline(getattr(np, name), chunk_bytes=800, **chunked)(times)
    assert found == pytest.approx(getattr(np, name)(times - times[-1]), rel=1e-11)


def test_the_variance_of_unix_seconds_and_one_that_overflows(chunked):
    variance = rs.pipeline(np.var, chunk_bytes=400, **chunked)
    seconds = (1_700_000_000 + np.arange(10_000) // 500).astype("i4")
    assert variance(seconds) == pytest.approx(33.25, rel=1e-12)
    assert variance(np.array([1e200, 1, 2])) == np.inf


def test_the_same_call_gives_the_same_bits(chunked):
    total = rs.kernel(lambda x: x.sum(axis=0), split=0, reduce=np.add)
    work = rs.pipeline(lambda x: (total(x), x.std(), x.T @ x), chunk_bytes="8KiB", **chunked)
    x = np.random.default_rng(0).standard_normal((20_000, 3), np.float32)
    first = work(x)
    for _ in range(3):
        assert_same(work(x), first)


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
def test_reduce_then_reuse_stays_on_the_device(strategy, device):
    x = numbers(64, 16)
    work = rs.pipeline(lambda x: (x - x.mean()) / x.std(), strategy=strategy, device=device)
    run = work.options(chunk_bytes=512).run(x)
    assert_close(run.result, (x - x.mean()) / x.std())
    assert [direction for direction, _ in moved(run.crossings)] == ["up", "down"]
    assert run.crossings.bytes_up == x.nbytes


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_histograms_are_numpys(strategy, dtype, device):
    def fn(x):
        return [
            np.histogram(x),
            np.histogram(x, 256),
            np.histogram(x, bins=7, range=(10.1, 90.3)),
            np.histogram(x, 4, (0, x.max())),
            np.histogram(x, [0, 1, 5.5, 50, 99]),
            np.histogram(x * 0, 3),
        ]

    x = (np.random.default_rng(0).integers(0, 1000, (300, 7)) / 10).astype(dtype)
    check(fn, x, strategy=strategy, device=device, chunk_bytes=x.nbytes // 4)


def test_histograms_with_weights_and_density(chunked):
    def fn(x, w):
        return np.histogram(x, 5, density=True), np.histogram(x, 5, (0, 9), weights=w)

    x, w = numbers(50, 3), numbers(50, 3, seed=1)
    assert_close(rs.pipeline(fn, chunk_bytes=100, **chunked)(x, w), fn(x, w))


def test_a_histogram_leaves_out_nans_or_refuses_them_as_numpy_does(chunked):
    x = np.array([1, np.nan, 3, 2, np.inf, 2])
    check(lambda x: np.histogram(x, 2, (0, 4)), x, chunk_bytes=16, **chunked)
    with pytest.raises(ValueError, match="not finite"), warnings.catch_warnings(action="ignore"):
        rs.pipeline(np.histogram, chunk_bytes=16, **chunked)(x)


def test_a_histogram_of_nothing_has_numpys_range(chunked):
    nothing = rs.kernel(lambda x: x[x < 0], split=0, returns=rs.Spec(None, "f4"))
    work = lambda x: np.histogram(nothing(x), np.array(4))  # noqa: E731
    assert_same(rs.pipeline(work, chunk_bytes=16, **chunked)(numbers(9)), work(numbers(9)))
    with pytest.raises(rs.PlanError, match="plain whole number"):
        rs.pipeline(lambda x: np.histogram(x, x.argmax())).plan(numbers(9))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("length", [2**15 - 1, 2**15, 3 * 2**15 + 5])
def test_long_sums_of_narrow_integers_are_exact(dtype, length):
    ends = np.iinfo(dtype)
    x = np.tile(np.array([ends.min, ends.max], dtype), (length, 1))

    def work(x):
        return x.sum(0), x.sum(), x.mean(0), x.T.copy().sum(1)

    assert_same(rs.pipeline(work, strategy="cpu")(x), work(x))
