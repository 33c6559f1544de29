"""Residency beside the link's floor and its peers, all in one run."""

import argparse
import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

import residency as rs
from bench import (
    any_size,
    batches,
    checking,
    cluster,
    compressed,
    files,
    first_call,
    fusion,
    host,
    kernel_bound,
    limit,
    placements,
    profiles,
    scale,
    sizes,
    soak,
)
from bench.standings import Standings, raced
from bench.workloads import LINK_BOUND, WORKLOADS
from residency.core.units import MIB, parse_bytes
from residency.devices.discovery import find_gpu
from residency.runtime.threads import CORES

USUAL = [*LINK_BOUND, "first-call", "kernels", "stores"]
WITH_BASELINES = {
    "kernels": kernel_bound.measure,
    "stores": compressed.measure,
    "any-size": any_size.measure,
}
WITHOUT_A_GPU = {
    "cpu": host.measure_cpu,
    "planning": host.measure_planning,
    "overhead": host.measure_overhead,
    "growth": files.measure_growth,
    "stack": files.measure_stack,
    "slabs": cluster.measure_slabs,
}
OTHERS = {
    "first-call": first_call.measure,
    **WITH_BASELINES,
    "scale": scale.measure,
    "sizes": sizes.measure,
    "placements": placements.measure,
    "fusion": fusion.measure,
    "batches": batches.measure,
    "profile": profiles.measure,
    "files": files.measure_pace,
    "cluster": cluster.measure_pace,
    **WITHOUT_A_GPU,
    "soak": soak.measure,  # It changes malloc's settings for good, so it comes last.
}
NAMES = [*WORKLOADS, "limit", *OTHERS]


def parsed():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--only", choices=NAMES, nargs="+", default=USUAL, help="run these")
    add("--all", dest="only", action="store_const", const=NAMES, help="run them all")
    add("--baselines", action="store_true", help="add the slow peers, such as the compilers")
    add("--size", default="2GiB", help="the input's size, in multiples of 256 MiB")
    add("--repeats", type=int, default=7)
    add("--json", type=Path, help="save the tables in this file, for python -m bench.publish")
    return parser.parse_args()


def measure(name, nbytes, options):
    """Print its figures. True if its targets are met."""
    if name in WORKLOADS:
        return Standings.of(name, raced(name, nbytes, options.repeats, options.baselines)).report()
    if name == "limit":
        return limit.measure(8 * nbytes, max(options.repeats // 3, 3))
    return OTHERS[name](nbytes, *[options.baselines] * (name in WITH_BASELINES))


def main():
    options = parsed()
    nbytes = max(parse_bytes(options.size, "--size") // (256 * MIB), 1) * 256 * MIB
    machine = f"{CORES} cores, NumPy {np.__version__}"
    if set(options.only) - set(WITHOUT_A_GPU):
        if isinstance(gpu := find_gpu(0), str):
            raise SystemExit(f"All but {', '.join(WITHOUT_A_GPU)} need a GPU. {gpu}")
        machine = f"{gpu.name}, {machine}, CuPy {importlib.import_module('cupy').__version__}"
    print(machine, flush=True)
    met, tables, started = [], {}, time.perf_counter()
    for name in sorted(options.only, key=NAMES.index):
        met.append(measure(name, nbytes, options))
        tables |= {f"{name}-{n}" if n else name: rows for n, rows in enumerate(checking.printed)}
        checking.printed.clear()
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "tables": tables}))
        rs.release_memory()
        print(f"\n{time.perf_counter() - started:.0f} s so far", flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
