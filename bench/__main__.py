"""Residency beside the link's floor and its peers, all in one run."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import numpy as np

import residency as rs
from bench import (
    any_size,
    batches,
    cluster,
    compressed,
    files,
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
from bench.workloads import WORKLOADS
from residency.core.units import MIB, parse_bytes
from residency.devices.discovery import find_gpu
from residency.runtime.threads import CORES

WITHOUT_A_GPU = {
    "cpu": host.measure_cpu,
    "planning": host.measure_planning,
    "overhead": host.measure_overhead,
    "growth": files.measure_growth,
    "stack": files.measure_stack,
    "slabs": cluster.measure_slabs,
}
OTHERS = {
    "scale": scale.measure,
    "sizes": sizes.measure,
    "placements": placements.measure,
    "fusion": fusion.measure,
    "kernels": kernel_bound.measure,
    "any-size": any_size.measure,
    "stores": compressed.measure,
    "batches": batches.measure,
    "profile": profiles.measure,
    "files": files.measure_pace,
    "cluster": cluster.measure_pace,
    **WITHOUT_A_GPU,
    "soak": soak.measure,  # It changes malloc's settings for good, so it comes last.
}


def main():
    names = [*WORKLOADS, "limit", *OTHERS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    about = "run these, in the place of the six workloads"
    parser.add_argument("--only", choices=names, nargs="+", default=list(WORKLOADS), help=about)
    parser.add_argument(
        "--all", dest="only", action="store_const", const=names, help="run them all"
    )
    parser.add_argument("--size", default="2GiB", help="the input's size, in multiples of 256 MiB")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--brief", action="store_true", help="with resident CuPy as the only peer")
    parser.add_argument("--json", type=Path, help="save the workloads' figures in this file")
    options = parser.parse_args()
    nbytes = max(parse_bytes(options.size, "--size") // (256 * MIB), 1) * 256 * MIB
    machine = f"{CORES} cores, NumPy {np.__version__}"
    if set(options.only) - set(WITHOUT_A_GPU):
        if isinstance(gpu := find_gpu(0), str):
            raise SystemExit(f"All but {', '.join(WITHOUT_A_GPU)} need a GPU. {gpu}")
        machine = f"{gpu.name}, {machine}, CuPy {importlib.import_module('cupy').__version__}"
    print(machine, flush=True)
    met, races = [], {}
    for name in sorted(options.only, key=names.index):
        if name == "limit":
            met.append(limit.measure(8 * nbytes, max(options.repeats // 3, 3)))
        elif name in OTHERS:
            met.append(OTHERS[name](nbytes))
        else:
            races[name] = raced(name, nbytes, options.repeats, options.brief)
            met.append(Standings.of(name, races[name]).report())
            if options.json:
                options.json.write_text(json.dumps({"machine": machine, "races": races}))
        rs.release_memory()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
