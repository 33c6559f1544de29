"""Residency beside the link's floor and hand-written CuPy, all in one run."""

import argparse
import importlib
import statistics
import subprocess
import sys
import time

import numpy as np

import residency as rs
from bench.workloads import WORKLOADS
from residency.core.units import MIB, format_bytes, parse_bytes
from residency.devices.discovery import find_gpu
from residency.report.text import table
from residency.runtime.registry import open_station
from residency.runtime.threads import CORES

FLOOR = "floor: the link alone, both ways at once"
STAGING = "the link, and a copy of the input to pinned memory"
BY_HAND = "CuPy, resident by hand"
ORDINARY = "Residency, from an ordinary array"
PINNED = "Residency, from a pinned array"


def timed(function, repeats, check=None, keep=None):
    """The seconds of each call. A result is checked, and then dropped, off the clock."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
        if check is not None:
            check(result)
        if keep is not None:
            keep.append(result)
        del result
    return times


def checker(workload, arguments):
    """Compares all of a result with CuPy's, which is first held to NumPy's on a sample of rows."""
    import cupy as cp

    expected = workload.plain(*map(cp.asarray, arguments))
    rows = slice(None, None, 257)
    on_host = workload.plain(arguments[0][rows], *arguments[1:])
    np.testing.assert_allclose(expected[rows].get(), on_host, rtol=1e-4, atol=1e-5)

    def check(result):
        if not (
            result.dtype == expected.dtype and cp.allclose(cp.asarray(result), expected, atol=1e-5)
        ):
            raise SystemExit(f"{workload.name}: wrong result")
        result.reshape(-1)[::1009] = np.nan  # Recycled memory must not pass for the next result.

    return check


def first_call(workload, contender, nbytes):
    command = [sys.executable, "-m", "bench.first_call", workload.name, contender, str(nbytes)]
    return [float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)]


def measure(workload, nbytes, repeats):
    from bench import baselines

    x, *small = arguments = workload.arguments(nbytes)
    check = checker(workload, arguments)
    pipeline = workload.pipeline()
    source, target = baselines.pinned_like(x), baselines.pinned_like(x)

    def warm(function, count):
        return timed(function, 1 + count, check)[1:]

    # These take turns, so that a change in the host's load reaches them all alike.
    racing = {parts: baselines.link_alone(source, target, parts) for parts in (1, 64)}
    racing[STAGING] = baselines.link_and_staging(racing[64], x)
    racing |= {ORDINARY: lambda: pipeline(*arguments), PINNED: lambda: pipeline(source, *small)}
    laps = {name: [] for name in racing}
    for _ in range(1 + repeats):
        for name, function in racing.items():
            laps[name] += timed(function, 1, check if name in (ORDINARY, PINNED) else None)
    times = {
        FLOOR: min(laps[1][1:], laps[64][1:], key=statistics.median),
        **{name: laps[name][1:] for name in (STAGING, ORDINARY, PINNED)},
    }
    run = pipeline.run(*arguments)
    facts = (
        f"{run.crossings.count} crossings (naive {run.plan.naive_crossings.count}), "
        f"{format_bytes(run.peak_device_bytes)} on the device at most"
    )
    del run
    rs.release_memory()
    pipeline(x[: len(x) // 8], *small)  # Staging is back, and no block can hold a full result.
    times["Residency, every result kept"] = timed(lambda: pipeline(*arguments), 6, check, keep=[])
    staging = format_bytes(open_station("cuda:0").staging_bytes)
    rs.release_memory()
    times[BY_HAND] = warm(lambda: baselines.resident(workload, arguments), 3)
    times[f"{BY_HAND}, into a reused pinned result"] = warm(
        lambda: baselines.resident(workload, arguments, out=target), 3
    )
    times["CuPy, naive round trips"] = timed(lambda: baselines.naive(workload, arguments), 1, check)
    times["first call in a process: Residency"] = first_call(workload, "residency", nbytes)
    times[f"first call in a process: {BY_HAND}"] = first_call(workload, "cupy", nbytes)
    print(f"\n{workload.name}, {rs.Spec.of(x)}: {facts}, {staging} of staging\n")
    return times


def report(times):
    """Print the table and the targets. True if every target is met."""
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [["", "median ms", "min", "max", "runs", "× floor"]]
    for name, each in times.items():
        shown = [f"{1e3 * seconds:.1f}" for seconds in (medians[name], min(each), max(each))]
        rows.append([name, *shown, str(len(each)), f"{medians[name] / medians[FLOOR]:.2f}"])
    ordinary, pinned = medians[ORDINARY] / medians[FLOOR], medians[PINNED] / medians[FLOOR]
    speed_up = medians[BY_HAND] / medians[ORDINARY]
    targets = [
        ("ordinary array within 1.5× the floor", ordinary, ordinary <= 1.5),
        ("pinned array within 1.1× the floor", pinned, pinned <= 1.1),
        (f"at least 10× faster than {BY_HAND}", speed_up, speed_up >= 10),
    ]
    verdicts = [[name, f"{ratio:.3f}×", "met" if met else "MISSED"] for name, ratio, met in targets]
    print(table(rows, right=range(1, 6)), table(verdicts, right=[1]), sep="\n\n", flush=True)
    return all(met for _, _, met in targets)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="run one workload")
    parser.add_argument("--size", default="2GiB", help="the input's size, in whole MiB")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    gpu = find_gpu(0)
    if isinstance(gpu, str):
        raise SystemExit(f"The benchmarks need a GPU. {gpu}")
    nbytes = max(parse_bytes(options.size, "--size") // MIB, 1) * MIB
    cupy = importlib.import_module("cupy")
    print(f"{gpu.name}, {CORES} cores, CuPy {cupy.__version__}, NumPy {np.__version__}")
    names = [options.only] if options.only else WORKLOADS
    met = [report(measure(WORKLOADS[name], nbytes, options.repeats)) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
