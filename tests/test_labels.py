"""xarray's objects keep their meaning in a pipeline. pandas objects are refused."""

import numpy as np
import pandas
import pytest
import xarray
from scipy import ndimage

import residency as rs
from tests.helpers import add_one, along_rows, assert_same, numbers

LATITUDES = np.linspace(-75, 75, 6)


def grid(dtype=float, holes=True):
    values = numbers(5, 6, 6, dtype=dtype)
    if holes and values.dtype.kind == "f":
        values[1, 2, 3] = values[:, 0, 0] = np.nan
    coords = {"time": np.arange(5), "lat": LATITUDES, "lon": np.arange(6) * 60.0}
    return xarray.DataArray(values, coords, name="t", attrs={"units": "K"})


def weights(a):
    return np.cos(np.deg2rad(a.lat))


PROGRAMS = {
    "transposed": lambda a: a[0] - a[0].T,
    "reversed": lambda a: a - a[::-1],
    "shifted": lambda a: a[1:] - a[:-1],
    "latitude weights": lambda a: a * weights(a),
    "weights first": lambda a: weights(a) * a,
    "weighted mean": lambda a: a.weighted(weights(a)).mean(("lat", "lon")),
    "mean": lambda a: a.mean(),
    "NumPy's mean": lambda a: np.mean(a),
    "anomaly": lambda a: (a - a.mean("time")) / a.std("time", ddof=1),
    "sum": lambda a: a.sum("lat"),
    "least count": lambda a: a.sum("time", min_count=1),
    "count": lambda a: a.count("time"),
    "extremes": lambda a: (a.max("lon"), a.min(), a.var(("time", "lon"))),
    "ufuncs": lambda a: np.maximum(np.sqrt(a), a[0].T),
    "where": lambda a: (a.where(a > 3), xarray.where(a > 3, a, -1), a.fillna(0), a.isnull()),
    "selected": lambda a: a.sel(lat=slice(-50, 50), time=2).isel(lon=[1, 3, 5]),
    "cast": lambda a: a.clip(2, 5).fillna(0).astype("i2").transpose("lon", ...),
    "difference": lambda a: a.diff("time"),
    "any": lambda a: (a > 7).any("time"),
    "nested": lambda a: {"both": xarray.Dataset({"a": a, "b": a.mean("lat") * 2})},
    "kernel": lambda a: add_one(a) - a.T,
    "kernel with xarray's rules": rs.kernel(lambda a: a - a.T + a.mean(), split=True),
}


def assert_identical(found, expected):
    if isinstance(expected, tuple | dict):
        assert type(found) is type(expected) and len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_identical(found[key], expected[key])
        return
    xarray.testing.assert_allclose(found, expected, rtol=1e-6)
    assert found.attrs == expected.attrs
    if isinstance(expected, xarray.DataArray):
        assert (found.name, found.dtype) == (expected.name, expected.dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f8", "i4"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_are_xarrays(program, dtype, chunked):
    work, a = PROGRAMS[program], grid(dtype)
    assert_identical(rs.pipeline(work, chunk_bytes=512, **chunked)(a), work(a))
    xarray.testing.assert_identical(a, grid(dtype))


def test_labels_do_not_go_stale_and_come_from_constants_too():
    across = xarray.DataArray(np.arange(6.0), dims="lat")
    pipeline, square = rs.pipeline(lambda a, b: a * across - b), grid()[0]
    for b in [square] * 4 + [square.T, square[::-1]]:
        assert_identical(pipeline(square, b=b), square * across - b)
    for _ in range(4):
        assert_identical(rs.pipeline(lambda x: x * across)(np.ones(6)), across)


def test_a_dataset_stays_one():
    data = xarray.Dataset({"t": grid(), "u": grid()[0].T, "site": ("time", list("abcde"))})
    work = lambda d: ((d[["t", "u"]] * 2).mean("lat"), d.t - d.u, d)  # noqa: E731
    found = rs.pipeline(work)(data)
    assert_identical(found[:2], work(data)[:2])
    xarray.testing.assert_identical(found[2], data)


def test_one_in_a_file_is_read_in_chunks_and_a_chunked_one_stays_lazy(tmp_path, client):
    grid().to_netcdf(tmp_path / "a.nc")
    work = PROGRAMS["latitude weights"]
    with xarray.open_dataarray(tmp_path / "a.nc") as a:
        for on in (None, client):
            assert_identical(rs.pipeline(work, chunk_bytes=512, client=on)(a), work(grid()))
        assert not a.variable._in_memory
        lazy = rs.pipeline(work)(a.chunk(time=2))
        assert lazy.chunks is not None
        assert_identical(lazy.compute(), work(grid()))


def test_every_method_takes_them():
    work, a = PROGRAMS["latitude weights"], grid()
    pipeline, out = rs.pipeline(work, device="simulated"), np.empty(a.shape)
    assert_identical(tuple(pipeline.map([a, a.T, a])), (work(a), work(a.T), work(a)))
    assert pipeline.run(a, out=out).result is out
    assert_same(out, work(a).values)
    assert "a float64[5,6,6]" in str(pipeline.plan(a)) and "agree" in str(pipeline.compare(a))
    rs.pipeline(lambda a: along_rows(a.fillna(0))).verify(a)


def test_a_change_in_place_needs_mutates():
    def work(a):
        a += weights(a)

    with pytest.raises(rs.TraceError, match="mutates"):
        rs.pipeline(work)(a := grid())
    rs.pipeline(work, mutates="a")(a)
    assert_same(a.values, (grid() + weights(a)).values)


@pytest.mark.parametrize("options", [{}, {"split": 0}, {"returns": lambda a: a}, {"where": "cpu"}])
@pytest.mark.parametrize(
    "body",
    [
        lambda a: a.round(1),
        lambda a: np.cumsum(a, axis=1),
        lambda a: (a - a.mean(axis=1)).round(1),
        lambda a: a[:, ::-1].round(1),
        lambda a: ndimage.gaussian_filter1d(a, 1),
        lambda a: a - ndimage.gaussian_filter1d(a, 1),
    ],
)
def test_a_kernel_that_cannot_be_traced_follows_xarray_or_is_refused(body, options, chunked):
    def work(a):
        return rs.kernel(body, **options)(a).mean(axis=0)

    try:
        found = rs.pipeline(work, chunk_bytes=512, **chunked)(grid())
    except rs.KernelError as error:
        assert "(a.data)" in str(error)
        assert "split" not in options or body(grid()).lat[0] > 0
    else:
        assert type(found) is type(work(grid()))
        np.testing.assert_allclose(found, work(grid()))


def test_filters_take_the_bare_data_and_kernels_need_aligned_arguments():
    a = grid(holes=False)
    smooth = rs.pipeline(lambda a: rs.ndimage.gaussian_filter(a, 1))
    np.testing.assert_allclose(smooth(a), ndimage.gaussian_filter(a, 1))
    mixed = rs.pipeline(rs.kernel(lambda a, b: a - b if a.any() else a, split=True))
    for other, cause in [(a[0].T, "dimensions differ"), (a[0, ::-1], "coordinates along 'lat'")]:
        with pytest.raises(rs.TraceError, match=cause):
            mixed(a[0], other)


@pytest.mark.parametrize(
    "work", [np.nanmean, lambda a: a.isel(lon=[0, 1, 5]), lambda a: a.median()]
)
def test_what_xarray_or_numpy_converts_is_right_too(work):
    np.testing.assert_allclose(rs.pipeline(work)(grid()), work(grid()))


def test_open_gives_the_bare_values_and_reads_nothing(tmp_path):
    grid().to_netcdf(tmp_path / "a.nc")
    work, values = lambda x: x[0] - x[0].T, grid().values
    with xarray.open_dataset(tmp_path / "a.nc") as opened:
        for bare in (
            rs.open(opened.t),
            rs.open(opened)["t"],
            rs.open(grid().chunk()),
            rs.open(grid()),
        ):
            assert_same(rs.pipeline(work)(bare), work(values))
            assert_same(
                (bare[1, 2], np.asarray(bare[:2]), len(bare)), (values[1, 2], values[:2], 5)
            )
        assert not opened.t.variable._in_memory


@pytest.mark.parametrize("make", [pandas.Series, pandas.Index, pandas.array])
def test_pandas_objects_are_refused_with_the_way_out(make):
    values = make([1.0, 2, 3])
    with pytest.raises(rs.InputError, match=r"(?s)is a pandas.* rs\.open"):
        rs.pipeline(np.std)(values)
    product = rs.pipeline(lambda x: x * values)(np.ones(3))
    assert type(product) is type(values) and list(product) == [1, 2, 3]
    assert rs.pipeline(np.std)(rs.open(values)) == pytest.approx(np.std([1, 2, 3]))


def test_a_data_frame_is_plain_python():
    frame = pandas.DataFrame({"a": [1.0, 2, 3]})
    assert rs.pipeline(lambda x, f: x * f["a"].std())(np.ones(1), frame) == 1
    assert rs.open(frame).shape == (3, 1)
