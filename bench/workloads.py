"""The workloads. Residency and the peers with NumPy or CuPy run the same kernel functions."""

import functools
import importlib
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import scipy.ndimage

import residency as rs
from examples import deconvolution as deblurring
from residency.cli import demo
from residency.core.namespaces import is_cupy

ROW = 4096
ANGLES, WIDTH = 90, 256
LINK_BOUND = ("chain5", "spectra", "volume", "standardize")


@dataclass(frozen=True)
class Workload:
    name: str
    body: Callable
    """Takes `apply(kernel, *arrays)`, through which it makes every call, then the arguments."""
    arguments: Callable[[int], tuple[np.ndarray, ...]]
    """From the bytes of the input or the result, whichever is larger. The input comes first."""
    reference: Callable
    """The right result, from CuPy arrays. It holds itself to NumPy or SciPy on a sample."""
    tolerance: float = 1e-5
    overlaps: bool = True
    """False if no result can come down until all of the input is up."""
    halo: int = 0
    """The rows on each side that a row of the result depends on."""
    declared: rs.Pipeline | None = None
    """An example's own pipeline."""

    def plain(self, *arrays):
        return self.body(lambda kernel, *inputs: kernel(*inputs), *arrays)

    def pipeline(self, **options):
        return (self.declared or rs.pipeline(self.plain)).options(**{"device": "cuda", **options})


def by_rows(body):
    """The reference where rows are independent: the kernels on whole arrays."""

    def reference(*arrays):
        plain = functools.partial(body, operator.call)
        expected, rows = plain(*arrays), slice(None, None, 257)
        on_host = plain(*(each.get() for each in (arrays[0][rows], *arrays[1:])))
        np.testing.assert_allclose(expected[rows].get(), on_host, rtol=1e-4, atol=1e-5)
        return expected

    return reference


def random_floats(shape):
    x = np.empty(shape, np.float32)
    parts = np.array_split(x.reshape(-1), 16)
    generators = np.random.default_rng(0).spawn(len(parts))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda g, part: g.standard_normal(out=part, dtype="f4"), generators, parts))
    return x


def chain5(apply, x):
    for kernel in (demo.scale, demo.root, demo.compress, demo.squash, demo.center):
        x = apply(kernel, x)
    return x


def plain_chain5(x):
    """The kernels' own functions, with nothing of Residency's around them."""
    return chain5(lambda kernel, x: kernel.__wrapped__(x), x)


@rs.kernel(split=0)
def remove_mean(x):
    return x - x.mean(axis=1, keepdims=True)


@rs.kernel(split=0)
def multiply(x, weights):
    return x * weights


@rs.kernel(split=0)
def rfft(x):
    return np.fft.rfft(x, axis=1)


@rs.kernel(split=0)
def irfft(x):
    return np.fft.irfft(x, axis=1)


def spectra(apply, x, window, response):
    windowed = apply(multiply, apply(remove_mean, x), window)
    return apply(irfft, apply(multiply, apply(rfft, windowed), response))


def spectra_arguments(nbytes):
    response = 1 / (1 + 8j * np.fft.rfftfreq(ROW))
    response[-1] = 0  # cuFFT and NumPy treat an imaginary part at this frequency differently.
    x = random_floats((nbytes // (4 * ROW), ROW))
    return x, np.hanning(ROW).astype(np.float32), response.astype(np.complex64)


def volume(apply, x):
    x = apply(lambda x: rs.ndimage.uniform_filter(x, 3), x)
    x = apply(lambda x: rs.ndimage.gaussian_filter(x, 1.5), x)
    return apply(lambda x: np.log1p(abs(x)), apply(rs.ndimage.laplace, x))


def volume_reference(x):
    """By CuPy's own filters, which are first held to SciPy's in one corner."""

    def filtered(ndimage, x):
        smooth = ndimage.gaussian_filter(ndimage.uniform_filter(x, 3), 1.5)
        return np.log1p(abs(ndimage.laplace(smooth)))

    expected = filtered(importlib.import_module("cupyx.scipy.ndimage"), x)
    corner = filtered(scipy.ndimage, x[:48, :48, :48].get())[:40, :40, :40]
    np.testing.assert_allclose(expected[:40, :40, :40].get(), corner, atol=1e-5)
    return expected


def absorbance(x):
    return -np.log((x.astype(np.float32) + 1) / 65536)


def to_bytes(z):
    return ((np.clip(z, -3, 3) + 3) * (255 / 6)).astype(np.uint8)


def standardize(apply, x):
    return apply(to_bytes, apply(scores, apply(absorbance, x)))


def scores(y):
    if not is_cupy(y):
        return (y - y.mean()) / y.std()
    centred = y - y.mean()  # CuPy's own std is far slower, and outside the tolerance.
    return centred / np.sqrt((centred * centred).mean())


def standardize_reference(x):
    """With the mean and the spread in double precision."""
    y = absorbance(x)
    mean = float(y.sum(axis=0, dtype=np.float64).sum()) / y.size
    spread = (float(((y - mean) ** 2).sum(axis=0, dtype=np.float64).sum()) / y.size) ** 0.5
    return to_bytes((y - mean) / spread)


def counts(nbytes):
    x = np.empty((nbytes // 2**21, 1024, 1024), np.uint16)

    def fill(generator, frame):
        frame[...] = generator.integers(0, 2**16, frame.shape, np.uint16)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, np.random.default_rng(0).spawn(len(x)), x))
    return (x,)


def stack(nbytes):
    return (random_floats((nbytes // 2**22, 1024, 1024)),)


@rs.kernel(split=0, whole=("darks", "flats"))
def flat_field(frames, darks, flats):
    dark, flat = darks.mean(axis=0, dtype=np.float32), flats.mean(axis=0, dtype=np.float32)
    return -np.log(np.maximum((frames - dark) / (flat - dark), 1e-6))


@rs.kernel(split=(0, 1))
def ramp_filter(sinograms):
    width = sinograms.shape[-1]
    ramp = rs.xp(sinograms).fft.rfftfreq(2 * width).astype(np.float32)
    return np.fft.irfft(np.fft.rfft(sinograms, 2 * width) * ramp)[..., :width]


@rs.kernel(split={1: 0}, whole="angles")  # detector rows become slices
def back_project(sinograms, angles):
    xp = rs.xp(sinograms)
    _, rows, width = sinograms.shape
    offsets = xp.arange(width, dtype=np.float32) - width // 2
    slices = xp.zeros((rows, width, width), np.float32)
    for projection, angle in zip(sinograms, angles, strict=True):
        across = offsets * np.cos(angle) - offsets[:, None] * np.sin(angle) + width // 2
        across = np.clip(across, 0, width - 1)
        left = np.minimum(np.floor(across), width - 2)
        share, left = across - left, left.astype(np.int32)
        slices += projection[:, left] * (1 - share) + projection[:, left + 1] * share
    return slices * (np.pi / len(angles))


def tomography(apply, frames, darks, flats, angles):
    sinograms = apply(ramp_filter, apply(flat_field, frames, darks, flats))
    return apply(back_project, sinograms, angles)


def scan(nbytes):
    rng, frame = np.random.default_rng(0), (nbytes // (4 * WIDTH**2), WIDTH)
    levels = [(ANGLES, 15_000, 30_000), (8, 80, 120), (8, 34_000, 36_000)]
    stacks = [rng.integers(low, high, (count, *frame), np.uint16) for count, low, high in levels]
    return *stacks, np.linspace(0, np.pi, ANGLES, endpoint=False, dtype=np.float32)


def tomography_reference(*arrays):
    """The kernels on whole arrays, held to NumPy on the first slices."""
    plain, (*stacks, angles) = WORKLOADS["tomography"].plain, arrays
    expected = plain(*arrays)
    on_host = plain(*(stack[:, :2].get() for stack in stacks), angles.get())
    np.testing.assert_allclose(expected[:2].get(), on_host, atol=1e-5)
    return expected


def richardson_lucy(ndimage, apply, image, psf):
    estimate = image
    for _ in range(deblurring.ITERATIONS):
        blurred = apply(ndimage.convolve, estimate, psf)
        ratio = apply(lambda image, blurred: image / (blurred + 1e-6), image, blurred)
        estimate = apply(np.multiply, estimate, apply(ndimage.correlate, ratio, psf))
    return estimate


def deconvolution_reference(image, psf):
    """By CuPy's own filters, which are first held to SciPy's in one corner."""

    def sharpened(ndimage, *arrays):
        return richardson_lucy(ndimage, operator.call, *arrays)

    expected = sharpened(importlib.import_module("cupyx.scipy.ndimage"), image, psf)
    corner = sharpened(scipy.ndimage, image[:160, :160].get(), psf.get())[:40, :40]
    np.testing.assert_allclose(expected[:40, :40].get(), corner, atol=1e-4)
    return expected


def photograph(nbytes):
    """The example's blurred photograph in tiles, with noise so that no two are alike."""
    tile, psf = deblurring.inputs()
    image = random_floats((nbytes // (16 * ROW), 4 * ROW))
    band = np.tile(tile + np.float32(0.1), 4 * ROW // len(tile))

    def fill(start):
        rows = image[start : start + len(band)]
        rows *= 0.005
        rows += band[: len(rows)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, len(image), len(band))))
    return image, psf


WORKLOADS = {
    each.name: each
    for each in [
        Workload("chain5", chain5, lambda nbytes: (random_floats(nbytes // 4),), by_rows(chain5)),
        Workload("spectra", spectra, spectra_arguments, by_rows(spectra)),
        Workload("volume", volume, stack, volume_reference, halo=8),
        Workload("standardize", standardize, counts, standardize_reference, overlaps=False),
        Workload("tomography", tomography, scan, tomography_reference),
        Workload(
            "deconvolution",
            functools.partial(richardson_lucy, rs.ndimage),
            photograph,
            deconvolution_reference,
            tolerance=1e-4,
            halo=6 * deblurring.ITERATIONS,
            declared=deblurring.richardson_lucy,
        ),
    ]
}
