"""Sharpen a blurred photograph by Richardson-Lucy deconvolution.

The loop is unrolled into one graph. Each iteration convolves twice, so the naive plan crosses the
link hundreds of times. Here the image goes up once, and the estimate comes down once.

    python examples/deconvolution.py

The photograph is scikit-image's "camera" (CC0).
"""

import numpy as np
import scipy.ndimage
from skimage import data

import residency as rs
from residency import ndimage

ITERATIONS = 20


@rs.pipeline
def richardson_lucy(image, psf, iterations=ITERATIONS):
    estimate = image
    for _ in range(iterations):
        ratio = image / (ndimage.convolve(estimate, psf) + 1e-6)
        estimate = estimate * ndimage.correlate(ratio, psf)
    return estimate


def sharp():
    return data.camera().astype(np.float32) / 255


def inputs():
    rows, columns = np.ogrid[-3:4, -3:4]
    psf = np.exp(-(rows**2 + (columns - 0.3 * rows) ** 2) / 4).astype(np.float32)
    psf /= psf.sum()
    return scipy.ndimage.convolve(sharp(), psf), psf


def check(estimate, image, psf):
    """Against the same iteration in SciPy, in double precision."""
    expected = image.astype(float)
    for _ in range(ITERATIONS):
        ratio = image / (scipy.ndimage.convolve(expected, psf) + 1e-6)
        expected *= scipy.ndimage.correlate(ratio, psf)
    np.testing.assert_allclose(estimate, expected, atol=1e-4)
    before, after = (np.sqrt(np.mean((each - sharp()) ** 2)) for each in (image, estimate))
    assert after < before
    return f"The estimate matches SciPy's. The RMS error fell from {before:.4f} to {after:.4f}."


if __name__ == "__main__":
    blurred = inputs()
    print(check(richardson_lucy(*blurred), *blurred), richardson_lucy.compare(*blurred), sep="\n\n")
