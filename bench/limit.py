"""chain5 on a large input, with and without a memory limit.

The memory is the most that `cudaMemGetInfo` shows in use during a further call, above what was
before.
"""

import statistics

from bench.checking import in_turns, judged
from bench.footprint import Footprint
from bench.scale import tiled
from bench.workloads import WORKLOADS
from residency.core.units import GIB, MIB

LIMIT = GIB
PARTS = 8


def driver_peak(function):
    with Footprint() as footprint:
        function()
    return footprint.device


def measure(nbytes, repeats):
    """Print the table and the targets. True if both are met."""
    workload = WORKLOADS["chain5"]
    x, check = tiled(workload, nbytes // PARTS, PARTS)
    pipelines = {"no limit": workload.pipeline(), "1 GiB": workload.pipeline(memory_limit=LIMIT)}
    calls = {name: lambda p=pipeline: p(x) for name, pipeline in pipelines.items()}
    laps = in_turns({name: (call, check) for name, call in calls.items()}, repeats)
    seconds = {name: statistics.median(times) for name, times in laps.items()}
    peaks = {name: driver_peak(call) for name, call in calls.items()}

    rows = [["memory_limit", "median ms", "min", "max", "runs", "MiB, by the driver"]]
    for name, times in laps.items():
        shown = [f"{1e3 * each:.1f}" for each in (seconds[name], min(times), max(times))]
        rows.append([name, *shown, str(repeats), str(peaks[name] // MIB)])
    used, pace = peaks["1 GiB"] / LIMIT, seconds["no limit"] / seconds["1 GiB"]
    targets = [
        ("keeps to the limit", used, used <= 1),
        ("80% of the throughput", pace, pace >= 0.8),
    ]
    print(f"\nchain5 on {nbytes / GIB:g} GiB\n")
    return judged(rows, targets)
