"""What needs no GPU: the CPU strategy, planning, and the time of a call itself."""

import functools
import importlib.util
import itertools
import os
import subprocess
import sys

import numpy as np

import residency as rs
from bench.checking import in_blocks, judged, timed
from bench.workloads import WORKLOADS, plain_chain5
from residency.core.units import MIB
from residency.runtime.threads import CORES


def cpu_times():
    (x,) = WORKLOADS["chain5"].arguments(256 * MIB)
    pipeline, expected = WORKLOADS["chain5"].pipeline(strategy="cpu"), plain_chain5(x[::257])
    contenders = {"NumPy": lambda: plain_chain5(x), "Residency": lambda: pipeline(x)}
    if importlib.util.find_spec("numexpr"):
        import numexpr

        numexpr.set_num_threads(CORES)
        # As literals they would be doubles, and widen the whole expression.
        names = {"x": x, "a": np.float32(1.5), "b": np.float32(0.25), "c": np.float32(0.5)}
        graph = "tanh(log1p(sqrt(abs(a * x + b)))) ** 2 - c"
        contenders["numexpr"] = lambda: numexpr.evaluate(graph, names)

    def check(result):
        np.testing.assert_allclose(result[::257], expected, atol=1e-5, strict=True)

    return in_blocks(contenders, check, rounds=2, warm_ups=1)


def measure_cpu(nbytes):
    """Each number of cores gets a process of its own, held to them."""
    cores, rows, gains = sorted(os.sched_getaffinity(0)), [], {}
    for count in sorted({min(2, CORES), CORES}):
        printed = subprocess.run(
            [sys.executable, "-m", "bench.host"],
            preexec_fn=lambda count=count: os.sched_setaffinity(
                0, cores[:: len(cores) // count][:count]
            ),
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout.split()
        times = dict(zip(printed[::2], map(float, printed[1::2]), strict=True))
        rows.append([f"{count} cores", *(f"{1e3 * each:.0f}" for each in times.values())])
        gains[count] = times["NumPy"] / times["Residency"]
    print('\nchain5 on 256 MiB with strategy="cpu"\n')
    gain = gains[min(gains)]
    return judged([["ms", *times], *rows], [("1.5× NumPy on 2 cores", gain, gain >= 1.5)])


def measure_planning(nbytes):
    rows = rs.kernel(lambda x: np.cumsum(x, axis=1), split=0)
    columns = rs.kernel(lambda x: np.cumsum(x, axis=0), split=1)
    on_cpu = rs.kernel(lambda x: -x, split=True, where="cpu")
    add = rs.kernel(lambda x, y: x + y, split=True)
    loops = {
        "one stage": [lambda x, y: add(x, y)],
        "a stage a step": [lambda x, y: rows(x), lambda x, y: columns(x)],
        "both sides": [add, lambda x, y: rows(x), lambda x, y: on_cpu(x), add, lambda x, y: x * y],
    }
    table, growth = [["s", "500 steps", "5,000 steps", "ratio"]], []
    slowest = 0.0
    for name, turn in loops.items():

        def loop(x, steps, turn=turn):
            y = x
            for step in range(steps):
                x = turn[step % len(turn)](x, y)
            return x

        # Each plan is for another shape, so that none is remembered.
        pipeline, shapes = rs.pipeline(loop, device="cuda"), iter(range(4096, 8192))

        def plan(steps, pipeline=pipeline, shapes=shapes):
            return min(timed(lambda: pipeline.plan(rs.Spec((next(shapes), 4096), "f4"), steps), 2))

        few, many = plan(500), plan(5000)
        growth.append(many / few)
        slowest = max(slowest, many)
        table.append([name, f"{few:.2f}", f"{many:.2f}", f"{growth[-1]:.1f}"])
    print("\nPlanning\n")
    targets = [("5,000 steps within 15× of 500", max(growth), max(growth) <= 15)]
    return judged(table, [*targets, ("5,000 steps in 1 s", slowest, slowest <= 1)])


def measure_overhead(nbytes):
    """Warm calls on 1 KiB, where all the time is the library's own."""
    x, calls = np.ones((16, 16), np.float32), itertools.count()
    scaled_sums = rs.kernel(lambda x: np.cumsum(x, axis=1) / 16, split=0)

    def expressions(x):
        next(calls)  # With an effect, the function must run each time.
        for _ in range(100):
            x = np.tanh(x * 0.5) + 1
        return x

    def kernels(x):
        next(calls)
        for _ in range(300):
            x = scaled_sums(x)
        return x

    rows, micros = [["µs", "a call", "an operation"]], {}
    for name, pipeline, plain, count in (
        ("five kernels", WORKLOADS["chain5"].pipeline(device="auto"), plain_chain5, 5),
        ("300 operations", rs.pipeline(expressions), expressions, 300),
        ("300 opaque kernels", rs.pipeline(kernels), kernels, 300),
    ):
        check = functools.partial(np.testing.assert_allclose, plain(x), rtol=1e-5)
        micros[name] = 1e6 * in_blocks({name: functools.partial(pipeline, x)}, check, 15)[name]
        rows.append([name, f"{micros[name]:,.0f}", f"{micros[name] / count:.1f}"])
    print("\nThe library's own time\n")
    each, tiny = micros["300 operations"] / 300 / 25, micros["five kernels"] / 300
    return judged(rows, [("25 µs an operation", each, each < 1), ("300 µs a call", tiny, tiny < 1)])


if __name__ == "__main__":
    for contender, seconds in cpu_times().items():
        print(contender, seconds)
