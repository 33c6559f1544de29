"""The anomalies of climate_anomalies.py by xarray's `groupby`, with their labels.

The function is xarray's usual code. The same call takes a file from `xarray.open_dataarray`.

    python examples/xarray_anomalies.py

It needs xarray. The record is simulated: 10 years of monthly means, with seasons and gaps.
"""

import numpy as np
import xarray

import residency as rs


@rs.pipeline
def anomalies(temperature):
    by_month = temperature.groupby("time.month")
    anomaly = by_month - by_month.mean()
    area = np.cos(np.radians(temperature.lat))
    series = anomaly.weighted(area).mean(("lat", "lon")).rolling(time=12).mean()
    return xarray.Dataset({"anomaly": anomaly, "yearly": series})


def inputs(years=10):
    rng, time = np.random.default_rng(0), xarray.date_range("2000", periods=12 * years, freq="MS")
    coords = {"time": time, "lat": np.linspace(-88, 88, 45), "lon": np.arange(0, 360, 4)}
    weather = xarray.DataArray(rng.normal(288, 1.5, (len(time), 45, 90)), coords)
    seasons = np.sin(np.radians(weather.lat)) * np.cos(np.pi / 6 * weather.time.dt.month)
    return ((weather - 12 * seasons).where(rng.random(weather.shape) > 0.05).astype(np.float32),)


def check(result, temperature):
    """Against the plain function."""
    xarray.testing.assert_allclose(result, anomalies.__wrapped__(temperature), atol=1e-3)
    return f"The anomalies match xarray's. Their spread is {result.anomaly.std():.2f} K."


if __name__ == "__main__":
    record = inputs()
    print(check(anomalies(*record), *record), anomalies.compare(*record), sep="\n\n")
