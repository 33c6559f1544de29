"""The small interface that the runtime needs of a device.

It keeps CUDA's rules. Work on one stream runs in order, and nothing else is ordered without an
event. Copies return before they have happened. Device memory is allocated and reused in the order
of the compute stream, so another stream must wait for that one before it touches a new array, and
an array must stay referenced until other streams are done with it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from residency.core.copies import Advice
from residency.core.costs import Gpu, Side
from residency.core.crossings import Crossing, Crossings, Direction
from residency.core.errors import OutOfMemoryError
from residency.core.spec import HostArray, Spec
from residency.core.units import format_bytes
from residency.io.regions import Hosted

DeviceArray = Any


@dataclass(slots=True)
class Tally:
    """The copies that a device has made for one crossing."""

    value: str
    reason: str
    direction: Direction = "up"
    nbytes: int = 0
    copies: int = 0

    def count(self, direction: Direction, nbytes: int) -> None:
        self.direction = direction
        self.nbytes += nbytes
        self.copies += 1


@dataclass(slots=True)
class Meter:
    """One run's counters. Only a device adds to them."""

    tallies: list[Tally] = field(default_factory=list)
    held_bytes: int = 0
    peak_bytes: int = 0
    modelled_seconds: float = 0.0
    limit: int | None = None
    _attempted: list[Tally] = field(default_factory=list)
    _interrupted: list[Tally] = field(default_factory=list)

    def tally_for(self, planned: Crossing) -> Tally:
        key = (planned.value, planned.direction)
        earlier = (tally for tally in self._interrupted if (tally.value, tally.direction) == key)
        if (tally := next(earlier, None)) is None:
            self.tallies.append(tally := Tally(planned.value, planned.reason, planned.direction))
        else:
            self._interrupted.remove(tally)
        self._attempted.append(tally)
        return tally

    def begin_stage(self) -> None:
        self._attempted.clear()

    def interrupt_stage(self) -> None:
        """Let the next attempt at this stage's crossings add to their counts."""
        self._interrupted += self._attempted

    def check(self, nbytes: int) -> None:
        """Raise if so many more bytes would pass the limit."""
        if self.limit is not None and self.held_bytes + nbytes > self.limit:
            raise OutOfMemoryError(
                f"There is no room for {format_bytes(nbytes)}: the run holds "
                f"{format_bytes(self.held_bytes)} of its {format_bytes(self.limit)}."
            )

    def hold(self, nbytes: int) -> None:
        """Note an allocation, or with a negative size, its release."""
        self.held_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    @property
    def crossings(self) -> Crossings:
        made = [
            Crossing(t.value, t.direction, t.reason, t.nbytes, t.copies)
            for t in self.tallies
            if t.copies
        ]
        return Crossings(tuple(made))


class Event(Protocol):
    def synchronize(self) -> None:
        """Block this thread until the work before the event is done."""


class Stamp(Protocol):
    """The time at which a stream has done all that was issued to it before."""

    def has_passed(self) -> bool: ...

    def since(self, earlier: Any) -> float:
        """The seconds from another stamp of the device. Both must have passed."""


class Stream(Protocol):
    def stamp(self) -> Stamp: ...

    def record(self) -> Event:
        """An event that follows all work issued to this stream so far."""

    def wait(self, event: Any) -> None:
        """Hold this stream's later work back until `event`. The calling thread goes on."""

    def synchronize(self) -> None:
        """Block this thread until the stream is idle."""


class CopyTimes(NamedTuple):
    """In seconds."""

    start: float
    stop: float
    on_link: float
    """For how much of that time the link was moving the piece."""


class RelayJob(Protocol):
    """A piece on its way through a relay. It must be waited for, and its arrays kept till then."""

    def wait(self) -> None:
        """Block this thread until all of the piece has arrived, or has failed to."""

    def check(self) -> None:
        """Raise if it failed."""

    def copy_times(self, origin: Any) -> CopyTimes:
        """Its times, from a stamp of a stream that was idle."""


class Relay(Protocol):
    """Threads that copy ordinary host memory over the link in one direction, outside any stream.

    They pass each piece through pinned slots in bursts, so small that they stay in the CPU's cache.
    """

    def start(
        self, device: DeviceArray, host: HostArray, tally: Tally, after: Any, *, timed: bool
    ) -> RelayJob:
        """Copy between contiguous arrays that are not empty, once the event `after` has passed."""


class Encoder(Protocol):
    """It compresses on the device, beside the three streams. One thread uses it at a time."""

    def encode(
        self, rows: DeviceArray, after: Any, into: HostArray, tally: Tally
    ) -> list[HostArray]:
        """One zstd frame for each row of bytes, once the event `after` has passed.

        The frames are views of `into`, which should be pinned.
        """


class Session(Protocol):
    """One run's use of a device."""

    def issuing(self, work: object = None) -> AbstractContextManager[None]:
        """Send this thread's array operations to the compute stream, and meter their memory.

        All streams must be idle when the block ends. Caches of device memory last only while
        the same `work` repeats.
        """

    def visiting(self) -> AbstractContextManager[None]:
        """Like `issuing`, on any thread, for work that uses none of the issuing thread's caches."""


class Managed(Protocol):
    """Memory that both sides address, and whose pages move to the one that touches them.

    All but `free_bytes` is for the issuing thread of a session with managed memory.
    """

    def free_bytes(self) -> int:
        """Most of what the card has free. Asking for more managed memory can hang it."""

    def filled(self, source: Hosted, tally: Tally) -> DeviceArray:
        """A new array that the host has written."""

    def read(self, target: HostArray, source: DeviceArray, tally: Tally) -> None:
        """Read an array that was `adopted` on the host. The compute stream must be idle."""

    def adopted(self, array: DeviceArray) -> DeviceArray:
        """`array` in managed memory and in C order, copied only if it is not."""

    def advise(self, array: DeviceArray, advice: Advice) -> None: ...

    def prefetch(self, array: DeviceArray, side: Side) -> None:
        """Start moving its pages, on the compute stream."""

    def prefetching_new(self) -> AbstractContextManager[None]:
        """Give the arrays that are made in the block their pages on the GPU at once."""


class Device(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    @property
    def index(self) -> int:
        """CUDA's number for it."""

    @property
    def uploads(self) -> Stream: ...

    @property
    def compute(self) -> Stream: ...

    @property
    def downloads(self) -> Stream: ...

    @property
    def managed(self) -> Managed: ...

    def session(self, meter: Meter, *, managed: bool = False) -> Session:
        """Start a run. Called on the caller's thread, whose pending work the run will follow.

        With `managed`, all that it allocates is managed memory.
        """

    def spare_bytes(self, wanted: int) -> int:
        """Most of the memory that is free, or any figure from `wanted` up if there is so much.

        Called on the caller's thread, or in a session. Finding out may allocate up to `wanted`.
        """

    def make_room(self, wanted: int) -> int:
        """What the driver itself has free. If that is too little, a pool first frees its cache.

        Called in a session.
        """

    def bind_thread(self) -> None:
        """Prepare a new thread to use this device."""

    def mark(self) -> Event:
        """An event that follows this thread's work so far, for handing work to another thread."""

    def named(self, name: str) -> AbstractContextManager[None]:
        """Give profilers a name for what this thread does in the block."""

    def empty(self, spec: Spec) -> DeviceArray: ...

    def owns(self, array: object) -> bool: ...

    def storage(self, array: DeviceArray) -> object:
        """Equal for an array and the views that are made from it."""

    def contiguous(self, array: DeviceArray) -> DeviceArray:
        """`array` in C order, copied only if it is not."""

    def guarded(self, array: DeviceArray, *, at_risk: bool) -> DeviceArray:
        """`array` as a kernel's input. If `at_risk`, no write to it may reach the original."""

    def upload(self, target: DeviceArray, source: HostArray, tally: Tally, on: Any = None) -> None:
        """Start a contiguous copy from pinned memory, `on` a stream or else the upload stream."""

    def download(
        self, target: HostArray, source: DeviceArray, tally: Tally, on: Any = None
    ) -> None:
        """Start a contiguous copy to pinned memory, `on` a stream or else the download stream."""

    def relay(
        self, direction: Direction, threads: int, burst: int, pinned: Callable[[int], HostArray]
    ) -> Relay | None:
        """A new relay, if this machine can have one. `pinned` gives memory that will outlast it."""

    def encoder(self) -> Encoder:
        """A new one, if its `gpu` encodes."""

    def copy_on_host(self, target: Hosted, source: Hosted) -> None:
        """Copy, read or write into or out of pinned memory, on this thread."""

    def pin(self, memory: HostArray) -> bool:
        """Page-lock contiguous host memory. False if the system refuses."""

    def unpin(self, memory: HostArray) -> None: ...

    def is_pinned(self, array: HostArray) -> bool: ...
