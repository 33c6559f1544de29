"""chain5 from tiny to huge: `auto` beside the best fixed choice, and beside its own prediction.

Contenders take turns at blocks of warm calls. From 16 MiB, one that is 5× behind sits out the
larger sizes.
"""

import functools

import numpy as np

from bench.checking import in_blocks, judged
from bench.workloads import WORKLOADS, plain_chain5
from residency.core.units import MIB

SLACK = 200e-6
#: A contender so far behind, on an input that is not small, sits out the larger ones.
HOPELESS = 5


def measure(nbytes):
    import cupy as cp

    workload = WORKLOADS["chain5"]
    (whole,) = workload.arguments(nbytes)
    auto = workload.pipeline()
    contenders = {
        "auto": auto,
        "NumPy": plain_chain5,
        "CuPy": lambda x: plain_chain5(cp.asarray(x)).get(),
        **{s: auto.options(strategy=s) for s in ("cpu", "naive", "resident", "streamed")},
    }
    rows = [["µs", "side", "first", "predicted", *contenders]]
    racing, slowest, errors = dict(contenders), 0.0, {"first": [], "settled": []}
    for power in range(8, len(whole).bit_length()):
        x = whole[: 2**power]
        step = max(len(x) // 4096, 1)
        check = functools.partial(close, plain_chain5(x[::step]), step)
        first = auto.plan(x).seconds
        times = in_blocks({name: functools.partial(f, x) for name, f in racing.items()}, check)
        plan, best = auto.plan(x), min(t for name, t in times.items() if name != "auto")
        slowest = max(slowest, (times["auto"] - SLACK) / best)
        if x.nbytes >= 16 * MIB:
            errors["first"].append(abs(first / times["auto"] - 1))
            errors["settled"].append(abs(plan.seconds / times["auto"] - 1))
            racing = {n: f for n, f in racing.items() if n == "auto" or times[n] < HOPELESS * best}
        shown = [first, plan.seconds, *map(times.get, contenders)]
        side = "/".join(sorted(set(plan.placement.values())))
        rows.append([f"2^{power}", side, *(f"{1e6 * t:,.0f}" if t else "-" for t in shown)])
    print("\nchain5 by size\n")
    targets = [("auto within 1.25× the best, plus 200 µs", slowest, slowest <= 1.25)]
    for name, each in errors.items():
        targets.append((f"{name} prediction within 30% from 16 MiB", max(each), max(each) <= 0.3))
    return judged(rows, targets)


def close(expected, step, result):
    np.testing.assert_allclose(result[::step], expected, atol=1e-5)
