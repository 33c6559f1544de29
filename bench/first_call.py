"""A script that calls once. Each contender gets a new process, with the disk caches warm.

The time includes all that it needs beyond `import residency`: CuPy's import and CUDA's start.
"""

import subprocess
import sys
import time

import numpy as np

import residency as rs
from bench.checking import judged
from bench.workloads import plain_chain5, random_floats
from residency.cli.demo import chain5
from residency.core.units import MIB, format_bytes

CONTENDERS = {"auto": "Residency", "cpu": 'strategy="cpu"', "streamed": 'strategy="streamed"'}
CONTENDERS |= {"cupy": "CuPy", "numpy": "NumPy"}
#: Beyond this NumPy is far behind, and only slows the benchmark.
LARGEST_FOR_NUMPY = 256 * MIB


def once(contender, nbytes):
    x = random_floats(nbytes // 4)
    started = time.perf_counter()
    if contender == "numpy":
        result = plain_chain5(x)
    elif contender == "cupy":
        import cupy

        result = plain_chain5(cupy.asarray(x)).get()
    else:
        result = rs.pipeline(chain5.__wrapped__, strategy=contender)(x)
    seconds = time.perf_counter() - started
    np.testing.assert_allclose(result[::1009], plain_chain5(x[::1009]), atol=1e-5)
    return seconds


def in_a_process(contender, nbytes):
    command = [sys.executable, "-m", "bench.first_call", contender, str(nbytes)]
    return float(subprocess.check_output(command))


def measure(nbytes):
    sizes, targets = [nbytes // 128, nbytes // 8, nbytes], []
    for contender in ("streamed", "cupy"):
        in_a_process(contender, sizes[0])
    times = {
        (who, n): in_a_process(who, n)
        for n in sizes
        for who in CONTENDERS
        if who != "numpy" or n <= LARGEST_FOR_NUMPY
    }
    for n in sizes:
        best = min(t for (who, size), t in times.items() if size == n and who != "auto")
        ratio = times["auto", n] / best
        targets.append((f"{format_bytes(n)}: 1.25× the fastest", ratio, ratio <= 1.25))
    rows = [["ms", *map(format_bytes, sizes)]]
    for who, label in CONTENDERS.items():
        rows.append(
            [label, *(f"{1e3 * times[who, n]:,.0f}" if (who, n) in times else "" for n in sizes)]
        )
    print("\nOne call of chain5 in a new process\n")
    return judged(rows, targets)


if __name__ == "__main__":
    print(once(sys.argv[1], int(sys.argv[2])))
