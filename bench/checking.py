"""Timing calls, checking each result off the clock, and judging targets."""

import statistics
import time

import residency as rs
from residency.report.text import table

#: The tables of figures so far.
printed = []


class WrongResultError(Exception):
    """A contender's result differs from the reference."""


def timed(function, repeats, check=None, keep=None):
    """The seconds of each call. A result is checked, and then dropped."""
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


def in_turns(contenders, repeats):
    """The seconds of each (function, check), by name, after a warm-up.

    They take turns, so that a change in the host's load reaches them all alike.
    """
    laps = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, (function, check) in contenders.items():
            laps[name] += timed(function, 1, check)
    return {name: times[1:] for name, times in laps.items()}


def in_blocks(contenders, check, rounds=3, warm_ups=4):
    """The median seconds of each function, by name, when it is called again and again.

    In each round every contender has a block of calls: two at least, and 30 ms. The first call of a
    block is not counted, and its result is checked.
    """
    laps = {name: [] for name in contenders}
    for function in contenders.values():
        timed(function, warm_ups - 1)
    for _ in range(rounds):
        for name, function in contenders.items():
            timed(function, 1, check)
            block = []
            while len(block) < 2 or sum(block) < 0.03:
                block += timed(function, 1)
            laps[name] += block
    return {name: statistics.median(times) for name, times in laps.items()}


def judged(rows, targets):
    """Print a table of figures, and each (target, ratio, met). True if all are met."""
    verdicts = [[name, f"{ratio:.3f}×", "met" if met else "MISSED"] for name, ratio, met in targets]
    printed.append(rows)
    figures = table(rows, right=range(1, len(rows[0])))
    print(figures, table(verdicts, right=[1]), sep="\n\n", flush=True)
    return all(met for _, _, met in targets)


def checker(workload, arguments):
    """A function that compares all of a result with the reference, and the result's spec."""
    import cupy as cp

    expected = workload.reference(*map(cp.asarray, arguments))

    def is_right(found):
        if expected.dtype.kind == "f":
            return cp.allclose(found, expected, atol=workload.tolerance)
        # Rounding may tip a value over the edge of a cast.
        steps = cp.maximum(found, expected) - cp.minimum(found, expected)
        return steps.max() <= 1 and cp.count_nonzero(steps) < 1e-3 * steps.size

    def uploaded(result):
        """`cp.asarray` would keep a pinned result alive, and so out of the pool, for a while."""
        found = cp.empty_like(expected)
        found.set(result)
        return found

    def check(result):
        if not (rs.Spec.of(result) == rs.Spec.of(expected) and is_right(uploaded(result))):
            raise WrongResultError(workload.name)
        if result.flags.writeable:  # Recycled memory must not pass for the next result.
            result.reshape(-1)[::1009] = 127

    return check, rs.Spec.of(expected)
