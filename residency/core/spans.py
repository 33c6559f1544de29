"""What a run was doing and when, as spans of time."""

from __future__ import annotations

import math
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Literal, NamedTuple

Activity = Literal[
    "copy-in", "kernel", "copy-out", "launching", "staging", "file I/O", "CPU kernel"
]

UPLOADS, COMPUTE, DOWNLOADS = STREAMS = ("upload stream", "compute stream", "download stream")
#: About 40 MB. A longer run is recorded only as far as that.
MOST_SPANS = 250_000

_UNTIMED = nullcontext()


class Span(NamedTuple):
    """Times are in seconds from the start of the run."""

    activity: Activity
    lane: str
    """A stream of the device, or a thread of the host."""
    name: str
    start: float
    stop: float
    nbytes: int = 0

    @property
    def seconds(self) -> float:
        return self.stop - self.start


class Recorder:
    """One run's spans, which any thread may add to."""

    def __init__(self, started: float, *, modelled: bool) -> None:
        self._started, self.modelled = started, modelled
        self.spans: list[Span] = []
        self.until = math.inf
        """From this time on, spans are missing."""

    def now(self) -> float:
        return time.perf_counter() - self._started

    def add(self, span: Span) -> None:
        if len(self.spans) < MOST_SPANS:
            self.spans.append(span)
        else:
            self.until = min(self.until, span.start)


#: Set for the work of a run whose times come from a clock.
recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def timed(activity: Activity | None, name: str, nbytes: int = 0) -> AbstractContextManager[None]:
    """Record a block of this thread's work, if it is part of a run that is profiled."""
    if activity is None or (into := recorder.get()) is None:
        return _UNTIMED
    return _Timed(into, activity, name, nbytes)


class _Timed:
    __slots__ = ("_activity", "_into", "_name", "_nbytes", "_start")

    def __init__(self, into: Recorder, activity: Activity, name: str, nbytes: int) -> None:
        self._into, self._name, self._nbytes = into, name, nbytes
        self._activity: Activity = activity

    def __enter__(self) -> None:
        self._start = self._into.now()

    def __exit__(self, *failure: object) -> None:
        stop, lane = self._into.now(), threading.current_thread().name
        self._into.add(Span(self._activity, lane, self._name, self._start, stop, self._nbytes))
