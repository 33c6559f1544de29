"""Naming the work of a stage on the device for Nsight, and timing it with the device's events.

Nothing here waits for the device until the stage is over, so timing does not change the order or
the overlap of work.
"""

from __future__ import annotations

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from residency.core.crossings import Direction
from residency.core.spans import COMPUTE, DOWNLOADS, UPLOADS, Activity, Recorder, Span, timed
from residency.core.spec import HostArray
from residency.devices.protocol import Device, DeviceArray, RelayJob, Stamp, Stream, Tally
from residency.io.regions import Hosted, Region

#: About as many as can be in flight. Older ones are read while the stage goes on.
_UNREAD = 24
_UNTIMED = nullcontext()
_COPIES: dict[Direction, tuple[Activity, str]] = {
    "up": ("copy-in", UPLOADS),
    "down": ("copy-out", DOWNLOADS),
}


@dataclass(slots=True)
class _Lap:
    """A block that issues work to one stream."""

    watch: Stopwatch
    stream: Stream
    activity: Activity
    name: str
    nbytes: int
    on_host: AbstractContextManager[None]
    start: Stamp = field(init=False)
    stop: Stamp = field(init=False)

    def __enter__(self) -> None:
        self.start = self.stream.stamp()
        self.on_host.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self.on_host.__exit__(*failure)
        if failure[0] is None:
            self.stop = self.stream.stamp()
            self.watch._unread.append(self)
            self.watch.read(leaving=_UNREAD)


class Stopwatch:
    """For one stage. Only `stage_on_host` may be called on other threads than the issuing one."""

    def __init__(self, device: Device, recorder: Recorder | None, modelled_start: float) -> None:
        self._device, self._recorder = device, recorder
        self._unread: deque[_Lap] = deque()
        if recorder is not None:
            self._lanes = {device.uploads: UPLOADS, device.downloads: DOWNLOADS}
            # That stream is idle, so its stamp is taken at once, and ties the two clocks together.
            origin = device.downloads.stamp()
            start = modelled_start if recorder.modelled else recorder.now()
            # Each is read against the last of its lane, since CUDA gives differences in float32.
            self._latest = dict.fromkeys((UPLOADS, COMPUTE, DOWNLOADS), (origin, start))
            self._origin, self._relayed_until = (origin, start), dict[Direction, float]()

    @property
    def is_timing(self) -> bool:
        return self._recorder is not None

    def relayed(self, job: RelayJob, direction: Direction, name: str, nbytes: int) -> None:
        """Its bursts are drawn together at its end, as one copy."""
        if (recorder := self._recorder) is None:
            return
        origin, then = self._origin
        start, stop, on_link = job.copy_times(origin)
        start = max(then + start, self._relayed_until.get(direction, 0.0))
        stop = self._relayed_until[direction] = max(then + stop, start)
        activity, lane = _COPIES[direction]
        recorder.add(Span(activity, lane, name, max(stop - on_link, start), stop, nbytes))
        if not recorder.modelled:
            recorder.add(Span("staging", f"residency-relay-{direction}", name, start, stop, nbytes))

    def upload(self, target: DeviceArray, source: HostArray, tally: Tally, on: Stream) -> None:
        with self.timing(on, "copy-in", tally.value, source.nbytes):
            self._device.upload(target, source, tally, on)

    def download(self, target: HostArray, source: DeviceArray, tally: Tally, on: Stream) -> None:
        with self.timing(on, "copy-out", tally.value, target.nbytes):
            self._device.download(target, source, tally, on)

    def stage_on_host(self, target: Hosted, source: Hosted, name: str) -> None:
        """Copy into or out of pinned memory. Stored data is timed as it is read or written."""
        is_stored = isinstance(target, Region) or isinstance(source, Region)
        activity: Activity | None = None if is_stored else "staging"
        with self._device.named(f"staging {name}"), timed(activity, name, source.nbytes):
            self._device.copy_on_host(target, source)

    def computing(self, name: str) -> AbstractContextManager[None]:
        if self._recorder is None:
            return _UNTIMED
        return _Lap(self, self._device.compute, "kernel", name, 0, timed("launching", name))

    def timing(
        self, stream: Stream, activity: Activity, name: str, nbytes: int
    ) -> AbstractContextManager[None]:
        named = self._device.named(f"{activity} {name}")
        return _Lap(self, stream, activity, name, nbytes, named) if self._recorder else named

    def read(self, leaving: int = 0) -> None:
        """Record the oldest laps that are over."""
        unread = self._unread
        # On a GPU that others use, even an idle stream may reach its stamp late.
        if len(unread) > leaving and not self._origin[0].has_passed():
            if leaving:
                return
            self._device.downloads.synchronize()
        while len(unread) > leaving and unread[0].stop.has_passed():
            lap = unread.popleft()
            lane = self._lanes.get(lap.stream, COMPUTE)
            before, then = self._latest[lane]
            start = then + lap.start.since(before)
            stop = start + lap.stop.since(lap.start)
            self._latest[lane] = lap.stop, stop
            assert self._recorder is not None
            self._recorder.add(Span(lap.activity, lane, lap.name, start, stop, lap.nbytes))
