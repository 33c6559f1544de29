"""Sets of times, each as sorted intervals that do not touch."""

from collections.abc import Iterable

Intervals = list[tuple[float, float]]


def union(intervals: Iterable[tuple[float, float]]) -> Intervals:
    joined: Intervals = []
    for start, stop in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def length(intervals: Intervals) -> float:
    return sum((stop - start for start, stop in intervals), 0.0)


def overlap(first: Intervals, second: Intervals) -> float:
    """The length of what both hold."""
    return max(length(first) + length(second) - length(union(first + second)), 0.0)
