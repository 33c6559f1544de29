"""A backend that keeps account of what has been written to it, for the error after a failure."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence

from residency.core.spec import HostArray
from residency.io.boxes import Box, size_of
from residency.io.regions import Backend

_MOST_RANGES = 6


class Sink(Backend):
    activity = None

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, backend.spec)
        self.backend, self._lock = backend, threading.Lock()
        self.stored_like(backend)
        self.origin = backend.origin
        self.is_touched = False
        self.start(0)

    def start(self, axis: int) -> None:
        """Begin to write all of it, along this axis."""
        self._axis = axis
        self._partial: Counter[range] = Counter()
        self._stops: dict[int, int] = {}
        """The ranges along the axis that are complete: the stop of each, by its start."""
        self._starts: dict[int, int] = {}

    def view(self, box: Box) -> HostArray | None:
        return self.backend.view(box)

    def touch(self) -> None:
        self.is_touched = True

    def wrote(self, box: Box) -> None:
        side = box[self._axis] if box else range(1)
        with self._lock:
            self.is_touched = True
            self._partial[side] += size_of(box)
            if self._partial[side] * self._length == self.spec.size * len(side):
                del self._partial[side]
                start = self._starts.pop(side.start, side.start)
                stop = self._stops.pop(side.stop, side.stop)
                self._stops[start], self._starts[stop] = stop, start

    def account(self) -> str:
        done = sorted(self._stops.items())
        if not self.is_touched:
            return f"Nothing was written to {self.name}."
        if done == [(0, self._length)]:
            return f"All of {self.name} was written."
        if not done:
            return f"Writing to {self.name} had begun, and no part of it is known to be complete."
        ranges = [f"{start}:{stop}" for start, stop in done[:_MOST_RANGES]]
        ranges += [f"{len(done) - _MOST_RANGES} more ranges"] * (len(done) > _MOST_RANGES)
        return (
            f"{self.name} was written in {', '.join(ranges)} along axis {self._axis}, of "
            f"{self._length}. The rest is unwritten, or written in part."
        )

    @property
    def _length(self) -> int:
        return self.shape[self._axis] if self.shape else 1

    def _write(self, box: Box, source: HostArray) -> None:
        self.is_touched = True
        self.backend.write(box, source)
        self.wrote(box)

    def _write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        self.is_touched = True
        self.backend.write_frames(box, frames)
        self.wrote(box)
