"""Repeating a measurement for as long as that is cheap."""

import time
from collections.abc import Callable


def clocked(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def laps(lap: Callable[[], float], most: int, seconds: float, least: int = 1) -> list[float]:
    """The times that `lap` gives: `least` of them, and up to `most` while they sum to less."""
    times: list[float] = []
    while len(times) < least or (len(times) < most and sum(times) < seconds):
        times.append(lap())
    return times
