"""The workloads. Residency and every baseline run the very same kernel functions."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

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

    def plain(self, *arrays):
        return self.body(lambda kernel, *inputs: kernel(*inputs), *arrays)

    def pipeline(self):
        return rs.pipeline(self.plain, device="cuda")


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


WORKLOADS = {
    "chain5": Workload("chain5", chain5, lambda nbytes: (random_floats(nbytes // 4),)),
    "spectra": Workload("spectra", spectra, spectra_arguments),
}
