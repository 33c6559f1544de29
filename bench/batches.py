"""`map` beside loops: on many small inputs, and on larger ones that cannot be cut."""

import numpy as np

import residency as rs
from bench.checking import in_blocks, judged
from bench.workloads import WORKLOADS, plain_chain5, random_floats


def measure(nbytes):
    import cupy as cp

    def race(function, pipeline, items):
        picked = range(0, len(items), len(items) // 7)
        expected = [function(items[at]) for at in picked]
        streamed = pipeline.options(strategy="streamed")

        def check(results):
            assert len(results) == len(items)
            np.testing.assert_allclose([results[at] for at in picked], expected, atol=1e-4)

        contenders = {
            "map": lambda: list(pipeline.map(items)),
            "map, from a generator": lambda: list(pipeline.map(x for x in items)),
            "map, streamed": lambda: list(streamed.map(items)),
            "a loop of calls": lambda: [pipeline(x) for x in items],
            "a CuPy loop": lambda: [function(cp.asarray(x)).get() for x in items],
        }
        if items[0].nbytes < 2**20:
            contenders["a NumPy loop"] = lambda: [function(x) for x in items]
        return in_blocks(contenders, check, rounds=2, warm_ups=1 if items[0].nbytes < 2**20 else 3)

    def spectrum(x):
        return np.abs(np.fft.fft2(x, norm="ortho"))

    small = race(plain_chain5, WORKLOADS["chain5"].pipeline(), list(random_floats((10_000, 4096))))
    uncut = rs.pipeline(rs.kernel(spectrum), device="cuda")
    large = race(spectrum, uncut, list(random_floats((32, 2048, 2048))))
    rows = [["ms", "chain5, 10,000 × 16 KiB", "2-D FFT, 32 × 16 MiB"]]
    for name in small:
        rows.append([name, *(f"{1e3 * t[name]:.0f}" if name in t else "-" for t in (small, large))])
    gain = small["a CuPy loop"] / max(small["map"], small["map, from a generator"])
    print("\nMany inputs\n")
    return judged(rows, [("5× faster than a CuPy loop", gain, gain >= 5)])
