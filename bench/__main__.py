"""Residency beside the link's floor and hand-written CuPy, all in one run."""

import argparse
import functools
import importlib
import statistics
import subprocess
import sys

import numpy as np

import residency as rs
from bench import batches, cluster, files, fusion, host, limit, placements, profiles, sizes
from bench.checking import WrongResultError, checker, in_turns, judged, timed
from bench.workloads import WORKLOADS
from residency.core.units import MIB, format_bytes, parse_bytes
from residency.devices.discovery import find_gpu
from residency.runtime.registry import open_station
from residency.runtime.threads import CORES

FLOOR = "floor: the link alone"
STAGING = "the link, and a copy of the input to pinned memory"
BY_HAND = "CuPy, resident by hand"
ORDINARY = "Residency, from an ordinary array"
PINNED = "Residency, from a pinned array"


def first_call(workload, contender, nbytes):
    command = [sys.executable, "-m", "bench.first_call", workload.name, contender, str(nbytes)]
    return [float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)]


def measure(workload, nbytes, repeats, brief):
    from bench import baselines

    x, *small = arguments = workload.arguments(nbytes)
    check, returned = checker(workload, arguments)
    pipeline = workload.pipeline()
    source, target = (
        baselines.pinned_like(x),
        baselines.pinned_empty(returned.shape, returned.dtype),
    )

    def baseline(name, function, repeats, warm_ups=1):
        """A peer's wrong result is reported. Residency's ends the benchmark."""
        wrong = []

        def noting(result):
            try:
                check(result)
            except WrongResultError:
                wrong.append(name)

        times[name] = timed(function, warm_ups + repeats, noting)[warm_ups:]
        if wrong:
            print(f"  {name}: its result is outside the tolerance.\n")

    moves = {n: baselines.link_alone(source, target, n, workload.overlaps) for n in (1, 64)}
    racing = {
        **{parts: (move, None) for parts, move in moves.items()},
        STAGING: (baselines.link_and_staging(moves[64], x), None),
        ORDINARY: (lambda: pipeline(*arguments), check),
        PINNED: (lambda: pipeline(source, *small), check),
    }
    laps = in_turns(racing, repeats)
    times = {FLOOR: min(laps.pop(1), laps.pop(64), key=statistics.median), **laps}
    run = pipeline.run(*arguments)
    uploaded = run.crossings.bytes_up / x.nbytes
    print(
        f"\n{workload.name}, {rs.Spec.of(x)}: {run.crossings.count} crossings (naive "
        f"{run.plan.naive_crossings.count}), {format_bytes(run.peak_device_bytes)} on the device "
        f"(estimated {format_bytes(run.plan.peak_device_bytes)}), "
        f"{format_bytes(open_station('cuda:0').staging_bytes)} of staging\n"
    )
    del run
    by_hand = functools.partial(baselines.resident, workload, arguments)
    baseline(BY_HAND, by_hand, 1 if brief else 3)
    if not brief:
        baseline(f"{BY_HAND}, into a reused pinned result", lambda: by_hand(out=target), 3)
        baseline("CuPy, naive round trips", lambda: baselines.naive(workload, arguments), 1, 0)
        rs.release_memory()
        pipeline(x[: len(x) // 8], *small)  # Staging is back, and no block can hold a full result.
        times["Residency, every result kept"] = timed(
            lambda: pipeline(*arguments), 6, check, keep=[]
        )
        times["first call in a process: Residency"] = first_call(workload, "residency", nbytes)
        times[f"first call in a process: {BY_HAND}"] = first_call(workload, "cupy", nbytes)
    rs.release_memory()
    return times, uploaded


def report(workload, times, uploaded):
    """Print the table and the targets. True if every target is met."""
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [["", "median ms", "min", "max", "runs", "× floor"]]
    for name, each in times.items():
        shown = [f"{1e3 * seconds:.1f}" for seconds in (medians[name], min(each), max(each))]
        rows.append([name, *shown, str(len(each)), f"{medians[name] / medians[FLOOR]:.2f}"])
    ordinary, pinned = medians[ORDINARY] / medians[FLOOR], medians[PINNED] / medians[FLOOR]
    speed_up = medians[BY_HAND] / medians[ORDINARY]
    targets = [
        (
            f"ordinary array within {workload.target}× the floor",
            ordinary,
            ordinary <= workload.target,
        ),
        ("uploads at most 1.05× the input", uploaded, uploaded <= 1.05),
    ]
    if workload.name in ("chain5", "spectra"):
        targets += [
            ("pinned array within 1.1× the floor", pinned, pinned <= 1.1),
            (f"at least 10× faster than {BY_HAND}", speed_up, speed_up >= 10),
        ]
    return judged(rows, targets)


WITHOUT_A_GPU = {
    "cpu": host.measure_cpu,
    "planning": host.measure_planning,
    "growth": files.measure_growth,
    "slabs": cluster.measure_slabs,
}
OTHERS = {
    "sizes": sizes.measure,
    "placements": placements.measure,
    "fusion": fusion.measure,
    "batches": batches.measure,
    "profile": profiles.measure,
    "files": files.measure_pace,
    "cluster": cluster.measure_pace,
    **WITHOUT_A_GPU,
}


def main():
    names = [*WORKLOADS, "limit", *OTHERS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=names, nargs="+", default=names, help="run just these")
    parser.add_argument("--size", default="2GiB", help="the input's size, in multiples of 256 MiB")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--brief", action="store_true", help="only the rows that targets need")
    options = parser.parse_args()
    nbytes = max(parse_bytes(options.size, "--size") // (256 * MIB), 1) * 256 * MIB
    machine = f"{CORES} cores, NumPy {np.__version__}"
    if set(options.only) - set(WITHOUT_A_GPU):
        if isinstance(gpu := find_gpu(0), str):
            raise SystemExit(f"All but {', '.join(WITHOUT_A_GPU)} need a GPU. {gpu}")
        machine = f"{gpu.name}, {machine}, CuPy {importlib.import_module('cupy').__version__}"
    print(machine)
    met = []
    for name in options.only:
        if name == "limit":
            met.append(limit.measure(8 * nbytes, max(options.repeats // 3, 3)))
        elif name in OTHERS:
            met.append(OTHERS[name](nbytes))
        else:
            workload = WORKLOADS[name]
            met.append(report(workload, *measure(workload, nbytes, options.repeats, options.brief)))
        rs.release_memory()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
