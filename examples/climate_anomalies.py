"""Subtract each month's climatology from a temperature record, and find the global trend.

The climatology needs the whole record before any anomaly can be made. The record waits on the
device if it fits, and otherwise goes up a second time.

    python examples/climate_anomalies.py

The record is simulated: 40 years of monthly means, with seasons, warming, weather and gaps.
"""

import residency as rs
import residency.numpy as np

WARMING = 0.02  # kelvin a year


@rs.pipeline
def anomalies(temperature, month, latitude):
    known = ~np.isnan(temperature)
    members = (month == np.arange(12)[:, None]).astype(np.float64)
    totals = np.tensordot(members, np.where(known, temperature, 0), 1)
    climatology = (totals / np.tensordot(members, known, 1)).astype(np.float32)
    anomaly = temperature - climatology[month]
    area = np.cos(np.radians(latitude))
    return {"anomaly": anomaly, "global": np.nanmean(anomaly, axis=2) @ area / area.sum()}


def inputs(years=40):
    rng, step = np.random.default_rng(0), np.arange(12 * years)
    latitude = np.linspace(-88, 88, 45)
    north = np.sin(np.radians(latitude))[:, None]
    time = step[:, None, None] / 12
    temperature = 300 - 45 * north**2 - 12 * north * np.cos(2 * np.pi * time) + WARMING * time
    temperature = temperature + rng.normal(0, 1.5, (len(step), len(latitude), 90))
    temperature[rng.random(temperature.shape) < 0.05] = np.nan
    return temperature.astype(np.float32), step % 12, latitude


def check(result, temperature, month, latitude):
    """Against plain NumPy in double precision, and against the warming that was put in."""
    by_year = temperature.astype(float).reshape(-1, 12, *temperature.shape[1:])
    expected = (by_year - np.nanmean(by_year, axis=0)).reshape(temperature.shape)
    np.testing.assert_allclose(result["anomaly"], expected, atol=1e-4)
    series = np.average(np.nanmean(expected, axis=2), 1, np.cos(np.radians(latitude)))
    np.testing.assert_allclose(result["global"], series, atol=1e-4)
    trend = np.polyfit(np.arange(len(month)) / 12, result["global"], 1)[0]
    assert abs(trend - WARMING) < 1e-3
    return f"The anomalies match NumPy's. The trend is {10 * trend:.3f} K a decade."


if __name__ == "__main__":
    record = inputs()
    print(check(anomalies(*record), *record), anomalies.compare(*record), sep="\n\n")
