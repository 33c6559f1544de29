"""Five fast kernels in a slow CuPy program. To see why it is slow:

    residency audit examples/round_trips.py

The audit finds 10 crossings, and the 8 that are round trips. round_trips_mended.py follows its
advice. This script needs a GPU.
"""

import numpy as np


def scale(x):
    return 1.5 * x + 0.25


def root(x):
    return np.sqrt(np.abs(x))


def compress(x):
    return np.log1p(x)


def squash(x):
    return np.tanh(x)


def center(x):
    return x * x - 0.5


def process(x):
    """Each line is reasonable by itself: NumPy in, the GPU, and NumPy out."""
    import cupy as cp

    x = scale(cp.asarray(x)).get()
    x = root(cp.asarray(x)).get()
    x = compress(cp.asarray(x)).get()
    x = squash(cp.asarray(x)).get()
    return center(cp.asarray(x)).get()


def signal(length=2**24):
    return np.random.default_rng(0).standard_normal(length, np.float32)


if __name__ == "__main__":
    print(f"The mean is {process(signal()).mean():.5f}.")
