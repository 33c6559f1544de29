"""Sharpen a microscope's volume by Richardson-Lucy deconvolution, until it stops changing.

The test of convergence is a graph break: one number comes down for it, and the volumes stay on the
device from one iteration to the next.

    python examples/deconvolution_3d.py

The volume is simulated: fluorescent beads, blurred and counted with noise.
"""

import residency as rs
import residency.numpy as np
from residency import signal


@rs.pipeline
def deconvolve(volume, psf, tolerance=0.05):
    image = volume.astype(np.float32)
    estimate = np.full(image.shape, image.mean())
    for _ in range(50):
        ratio = image / (signal.fftconvolve(estimate, psf, "same") + 1e-6)
        update = signal.fftconvolve(ratio, np.flip(psf), "same")
        estimate *= update
        if abs(update - 1).mean() < tolerance:
            break
    return estimate


def inputs(shape=(24, 48, 48)):
    rng, (z, y, x) = np.random.default_rng(0), np.ogrid[-4:5, -3:4, -3:4]
    psf = np.exp(-(z**2) / 6 - (y**2 + x**2) / 3).astype(np.float32)
    psf /= psf.sum()
    beads = 200 + 50_000 * (rng.random(shape) < 5e-4)
    return rng.poisson(signal.fftconvolve(beads, psf, "same")).astype(np.uint16), psf


def check(estimate, volume, psf):
    """Against the plain function."""
    expected = deconvolve.__wrapped__(volume, psf)
    np.testing.assert_allclose(estimate, expected, rtol=1e-3, strict=True)
    gain = estimate.max() / volume.max()
    return f"The estimate matches SciPy's. The brightest bead is {gain:.1f} times as bright."


if __name__ == "__main__":
    scan = inputs()
    print(check(deconvolve(*scan), *scan), deconvolve.compare(*scan), sep="\n\n")
