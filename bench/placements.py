"""A CPU-only step in the middle: `auto` beside every placement, each forced.

All placements are forced and timed, and then the best three again, beside `auto`. Real runs correct
only the placement in use, so `auto` can settle on the second best of two that are close.
"""

import functools
import itertools

import numpy as np

import residency as rs
from bench.checking import in_blocks, judged
from bench.workloads import random_floats
from residency.core.units import MIB, format_bytes

ROW = 1024
#: Every placement is timed, and then so many of the fastest again, beside `auto`.
FINALISTS = 3


def scale(x):
    return 1.5 * x + 0.25


def low_pass(x):
    return np.fft.irfft(np.fft.rfft(x, axis=1)[:, : ROW // 8], ROW, axis=1)


def running_peak(x):
    return np.maximum.accumulate(x, axis=1)


def compress(x):
    return np.tanh(np.log1p(np.abs(x)))


def shift(x):
    return x - 0.5


FREE = (scale, low_pass, compress, shift)


def placed(sides):
    """With None for a side, the step may run on either."""
    a, b, c, d = (rs.kernel(f, split=0, where=s) for f, s in zip(FREE, sides, strict=True))
    middle = rs.kernel(running_peak, split=0, where="cpu")
    return rs.pipeline(lambda x: d(c(middle(b(a(x))))), device="cuda")


def measure(nbytes):
    rows = [["input", "auto", "ms", "best", "ms", "worst", "ms", "× best"]]
    ratios = []
    for size in (MIB // 4, 16 * MIB, nbytes // 16):
        x = random_floats((size // (4 * ROW), ROW))
        expected = shift(compress(running_peak(low_pass(scale(x[::61])))))
        every = {letters(s): placed(s) for s in itertools.product(("cpu", "gpu"), repeat=len(FREE))}
        auto = placed([None] * len(FREE))
        calls = {name: functools.partial(p, x) for name, p in every.items()}
        check = functools.partial(close, expected)
        heats = in_blocks(calls, check, rounds=1)
        *leaders, worst = sorted(heats, key=heats.get)
        finalists = {name: calls[name] for name in leaders[:FINALISTS]}
        times = in_blocks({**finalists, "auto": functools.partial(auto, x)}, check, warm_ups=6)
        ours, placement = times.pop("auto"), auto.plan(x).placement
        chosen, best = letters(placement[f.__name__] for f in FREE), min(times, key=times.get)
        ratios.append(ours / times[best])
        pairs = ((chosen, ours), (best, times[best]), (worst, heats[worst]))
        cells = [cell for name, seconds in pairs for cell in (name, f"{1e3 * seconds:.2f}")]
        rows.append([format_bytes(size), *cells, f"{ratios[-1]:.2f}"])
    print("\nA CPU-only step (c) among four free ones, on the CPU (C) or the GPU (G)\n")
    return judged(rows, [("auto within 1.15× the best", max(ratios), max(ratios) <= 1.15)])


def close(expected, result):
    np.testing.assert_allclose(result[::61], expected, atol=1e-4)


def letters(sides):
    a, b, c, d = (side[0].upper() for side in sides)
    return f"{a}{b}c{c}{d}"
