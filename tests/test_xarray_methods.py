"""xarray's own methods, on symbolic data."""

import numpy as np
import pytest
import xarray as xr

import residency as rs

#: These need no graph break.
TRACED = """
    a.groupby("time.month").mean()
    a.groupby("time.month") - a.groupby("time.month").mean("time")
    a.groupby("time.season").std()
    a.resample(time="1MS").max()
    a.rolling(time=5).mean()
    a.rolling(time=5,center=True,min_periods=1).std()
    a.rolling(time=3,lat=2).sum()
    a.weighted(np.cos(np.deg2rad(a.lat))).mean(("lat","lon"))
    a.weighted(np.cos(np.deg2rad(a.lat))).std("lat")
    a.quantile([.1,.9],"time")
    a.quantile(.5,"time",skipna=False)
    a.median("time")
    a.coarsen(time=4,lon=2).mean()
    a.coarsen(time=7,boundary="pad").max()
    ds.groupby("time.month").mean()
    ds-ds.mean("time")
    ds.rolling(time=3).mean()
    a.cumsum("time")
    a.diff("time")
    a.shift(time=2)
    a.roll(lon=3)
    a.where(a>0,0)
    a.fillna(0).clip(0,1).round(2)
    a.sel(lat=slice(0,70)).isel(time=[5,1,9])
    xr.concat([a,a*2],"k")
    a.stack(p=("lat","lon"))
    a.stack(p=("lat","lon")).unstack()
    xr.corr(a,a*a,"time")
    xr.dot(a.fillna(0),a.fillna(1),dim="time")
    a.differentiate("lat")
    a.integrate("lat")
    a.count("time")
    a.argmax("time")
    a.sortby("lat",ascending=False)
    a.where(a.lat>0,drop=True)
    np.sqrt(abs(a))
    a.pad(time=2)
    a.reindex(lon=[1,2,99])
    ds.to_dataarray()
    a.astype("f8").var("time",ddof=1)
""".strip().splitlines()
BREAKING = [
    "a.interp(lat=[0.0, 5.0])",
    'a.polyfit("time", 1)',
    'a.dropna("time")',
    'a.idxmax("time")',
]


def record():
    values = np.random.default_rng(0).normal(size=(120, 6, 8)).astype("f4")
    values[3, 2, 1] = np.nan
    time = xr.date_range("2000", periods=120, freq="5D")
    a = xr.DataArray(values, {"time": time, "lat": np.linspace(-60, 60, 6), "lon": np.arange(8)})
    return xr.Dataset({"t": a, "u": a.isel(lon=0, drop=True) * 2})


def run_as_xarray(source, ds, **options):
    function = eval(f"lambda a, ds: {source}")
    run = rs.pipeline(function, chunk_bytes=4000, **options).run(ds.t, ds)
    expected = function(record().t, record())
    xr.testing.assert_allclose(run.result, expected, atol=1e-4, rtol=1e-4)
    assert getattr(run.result, "dtype", None) == getattr(expected, "dtype", None)
    return run


@pytest.mark.parametrize("source", list(map(str.strip, TRACED)))
def test_without_a_break(source, chunked):
    run_as_xarray(source, record(), strict=True, **chunked)


@pytest.mark.parametrize("source", BREAKING)
def test_the_rest(source, chunked):
    run_as_xarray(source, record(), **chunked)


@pytest.mark.parametrize("chunks", [None, {"time": 50}], ids=["lazy", "dask"])
def test_on_a_file(chunks, tmp_path, chunked):
    record().to_netcdf(tmp_path / "record.nc")
    methods = "groupby", "rolling", "weighted", "quantile", "coarsen"
    with xr.open_dataset(tmp_path / "record.nc", chunks=chunks) as ds:
        for source in (each for each in TRACED if any(name in each for name in methods)):
            run_as_xarray(source, ds, strict=True, **chunked)
        assert not ds.t.variable._in_memory
