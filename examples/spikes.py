"""Find the spikes in a recording of many electrodes: band-pass, median reference, whiten, detect.

The filter needs the whole of each channel, and the reference needs every channel. The data stays on
the device across that change of axis, and only the events come down.

    python examples/spikes.py

The recording is simulated: noise, a hum that all channels share, and spikes.
"""

import residency as rs
import residency.numpy as np
from residency import signal

RATE, SPIKES = 30_000, 40


@rs.pipeline
def detect(recording, threshold=6):
    band = signal.butter(3, (300, 6000), "bandpass", fs=RATE, output="sos")
    x = signal.sosfiltfilt(band, recording, axis=0)
    x -= np.median(x, axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(np.cov(x, rowvar=False))
    x = x @ (directions / np.sqrt(variances) @ directions.T)
    is_trough = (x[1:-1] < -threshold) & (x[1:-1] < x[:-2]) & (x[1:-1] <= x[2:])
    samples, channels = np.nonzero(is_trough)
    return (samples + 1) / RATE, channels


def inputs(samples=15_000, channels=16):
    rng, time = np.random.default_rng(0), np.arange(samples) / RATE
    recording = rng.normal(0, 20, (samples, channels)) + 80 * np.sin(2e3 * np.pi * time)[:, None]
    for number, start in enumerate(np.linspace(500, samples - 500, SPIKES).astype(int)):
        recording[start : start + 9, number % channels] -= 300 * np.hanning(9)
    return (recording.astype(np.int16),)


def check(events, recording):
    """Against the plain function, and against the spikes that were put in."""
    for found, expected in zip(events, detect.__wrapped__(recording), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert len(events[0]) == SPIKES
    return f"The {SPIKES} events match SciPy's. The first is at {1000 * events[0][0]:.2f} ms."


if __name__ == "__main__":
    data = inputs()
    print(check(detect(*data), *data), detect.compare(*data), sep="\n\n")
