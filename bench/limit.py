"""chain5 on a large input, with and without a memory limit."""

import statistics
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from bench.checking import checker, in_turns, judged
from bench.workloads import WORKLOADS
from residency.core.units import GIB, MIB

LIMIT = GIB
PARTS = 8


def driver_peak(function):
    """The most that the driver shows in use during a call, above what it showed before."""
    import cupy as cp

    cp.get_default_memory_pool().free_all_blocks()
    before = least = cp.cuda.runtime.memGetInfo()[0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        while not wait([running], timeout=0.001).done:
            least = min(least, cp.cuda.runtime.memGetInfo()[0])
        running.result()
    return before - min(least, cp.cuda.runtime.memGetInfo()[0])


def measure(nbytes, repeats):
    """Print the table and the targets. True if both are met."""
    workload = WORKLOADS["chain5"]
    (part,) = workload.arguments(nbytes // PARTS)
    check_part, _ = checker(workload, [part])
    x = np.empty((PARTS, len(part)), part.dtype)
    with ThreadPoolExecutor(PARTS) as pool:
        list(pool.map(lambda row: np.copyto(row, part), x))
    x = x.reshape(-1)

    def check(result):
        for each in result.reshape(PARTS, -1):
            check_part(each)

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
