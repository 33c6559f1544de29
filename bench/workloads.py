"""The workloads. Residency and every baseline run the very same kernel functions."""

import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import scipy.ndimage

import residency as rs
from residency.cli import demo

ROW = 4096


@dataclass(frozen=True)
class Workload:
    name: str
    body: Callable
    """Takes `apply(kernel, *arrays)`, through which it makes every call, then the arguments."""
    arguments: Callable[[int], tuple[np.ndarray, ...]]
    """From the input's size in bytes. The first is the input, and the rest are small."""
    target: float = 1.5
    """The most time from an ordinary array, as a multiple of the floor."""
    reference: Callable | None = None
    """The right result, from CuPy arrays, if it is not to be the kernels' own on whole arrays."""
    overlaps: bool = True
    """False if no result can come down until all of the input is up."""

    def plain(self, *arrays):
        return self.body(lambda kernel, *inputs: kernel(*inputs), *arrays)

    def pipeline(self, **options):
        return rs.pipeline(self.plain, device="cuda", **options)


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
    return apply(to_bytes, apply(lambda y: (y - y.mean()) / y.std(), apply(absorbance, x)))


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


WORKLOADS = {
    "chain5": Workload("chain5", chain5, lambda nbytes: (random_floats(nbytes // 4),)),
    "spectra": Workload("spectra", spectra, spectra_arguments),
    "volume": Workload("volume", volume, stack, 1.8, volume_reference),
    "standardize": Workload("standardize", standardize, counts, 1.5, standardize_reference, False),
}
