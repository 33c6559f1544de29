"""CUDA's streams and events, and NVTX's ranges."""

from __future__ import annotations

import time
from typing import Any

from residency.core.words import printable
from residency.devices.protocol import Event


class CompletedEvent:
    """An event that has already happened. Python's own hand-offs between threads order memory."""

    def synchronize(self) -> None:
        return


class CudaStream:
    def __init__(self, cuda: Any) -> None:
        self.native, self._cuda = cuda.Stream(non_blocking=True), cuda
        self._spare: list[Any] = []
        """Timed events. Making one takes longer than recording it."""
        self._made: list[Any] = []
        """All of them. The collector would destroy one that only a stamp in a cycle held."""

    def record(self) -> Event:
        # A thread that waits for a blocking event yields its core instead of spinning.
        event: Event = self.native.record(self._cuda.Event(block=True, disable_timing=True))
        return event

    def stamp(self) -> _Stamp:
        if self._spare:
            event = self._spare.pop()
        else:
            self._made.append(event := self._cuda.Event())
        return _Stamp(self.native.record(event), self)

    def wait(self, event: Any) -> None:
        self.native.wait_event(event)

    def synchronize(self) -> None:
        self.native.synchronize()


class _Stamp:
    __slots__ = ("_event", "_stream", "issued")

    def __init__(self, event: Any, stream: CudaStream) -> None:
        self._event, self._stream, self.issued = event, stream, time.monotonic()

    def __del__(self) -> None:
        self._stream._spare.append(self._event)

    def has_passed(self) -> bool:
        return bool(self._event.done)

    def since(self, earlier: _Stamp) -> float:
        return float(self._stream._cuda.get_elapsed_time(earlier._event, self._event)) / 1e3


class NvtxRange:
    __slots__ = ("_name", "_nvtx")

    def __init__(self, nvtx: Any, name: str) -> None:
        self._nvtx, self._name = nvtx, printable(name)

    def __enter__(self) -> None:
        self._nvtx.RangePush(self._name)

    def __exit__(self, *failure: object) -> None:
        self._nvtx.RangePop()
