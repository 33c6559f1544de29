"""The simulated device: its streams, events and copies."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.costs import Costs, Gpu
from residency.core.crossings import Direction
from residency.core.errors import DeviceError
from residency.core.spec import HostArray, Spec, storage_of
from residency.core.units import GIB
from residency.devices.protocol import CopyTimes, Meter, Tally
from residency.devices.simulated.arrays import SimulatedArray, data_of
from residency.devices.simulated.managed import SimulatedManaged
from residency.devices.simulated.memory import Memory, poison
from residency.devices.simulated.races import Actor, Clock, Span
from residency.io.regions import Hosted, copy_into

_UNFIT = "A copy over the link needs contiguous arrays and pinned memory."


class _Event:
    def __init__(self, memory: Memory, actor: Actor) -> None:
        self._memory = memory
        with memory.lock:
            self.clock = actor.clock.copy()

    def synchronize(self) -> None:
        with self._memory.lock:
            self._memory.thread.clock.merge(self.clock)


class _Stamp(NamedTuple):
    seconds: float

    def has_passed(self) -> bool:
        return True

    def since(self, earlier: _Stamp) -> float:
        return self.seconds - earlier.seconds


class _Stream:
    def __init__(self, memory: Memory, actor: Actor) -> None:
        self._memory = memory
        self.actor = actor

    def record(self) -> _Event:
        return _Event(self._memory, self.actor)

    def stamp(self) -> _Stamp:
        return _Stamp(max(self.actor.clock.seconds, self._memory.thread.clock.seconds))

    def wait(self, event: _Event) -> None:
        with self._memory.lock:
            self.actor.clock.merge(event.clock)

    def synchronize(self) -> None:
        self.record().synchronize()


class _RelayJob(NamedTuple):
    arrived: _Event
    seconds: float

    def wait(self) -> None:
        self.arrived.synchronize()

    def check(self) -> None:
        return

    def copy_times(self, origin: _Stamp) -> CopyTimes:
        stop = self.arrived.clock.seconds - origin.seconds
        return CopyTimes(stop - self.seconds, stop, self.seconds)


class _Relay:
    """A stream that no other can wait for, and that takes ordinary memory."""

    def __init__(self, memory: Memory, direction: Direction) -> None:
        self._memory, self._direction = memory, direction
        self._stream = _Stream(memory, Actor(f"the relay {direction}"))

    def start(
        self, device: SimulatedArray, host: HostArray, tally: Tally, after: _Event, *, timed: bool
    ) -> _RelayJob:
        memory, stream = self._memory, self._stream
        stream.wait(after)
        _link(memory, stream.actor, data_of(device), host, up=self._direction == "up")
        tally.count(self._direction, host.nbytes)
        return _RelayJob(stream.record(), memory.costs.link_seconds(host.nbytes))


class _Session:
    def __init__(self, memory: Memory, meter: Meter, idle: Clock, is_managed: bool) -> None:
        self._memory, self._meter, self._idle, self._is_managed = memory, meter, idle, is_managed

    @contextlib.contextmanager
    def issuing(self, work: object = None) -> Iterator[None]:
        memory = self._memory
        clock = memory.thread.clock
        clock.merge(self._idle)
        clock.merge(memory.compute.clock)  # The caller may have worked on arrays of its own.
        memory.meter, memory.issuer, start = self._meter, memory.thread, clock.seconds
        memory.is_managed = self._is_managed
        try:
            yield
        finally:
            self._meter.modelled_seconds += clock.seconds - start
            self._idle.merge(clock)
            memory.meter, memory.issuer, memory.is_managed = Meter(), None, False
            memory.settle()

    visiting = issuing


class _Encoder:
    def __init__(self, memory: Memory) -> None:
        self._memory, self._stream = memory, _Stream(memory, Actor("an encoder's stream"))

    def encode(
        self, rows: SimulatedArray, after: _Event, into: HostArray, tally: Tally
    ) -> list[HostArray]:
        memory, data = self._memory, data_of(rows)
        self._stream.wait(after)
        with memory.lock:
            memory.issue(self._stream.actor, data.nbytes / memory.costs.gpu_encoding_rate)
            memory.device_history.access(self._stream.actor, byte_bounds(data), writes=False)
            codec = importlib.import_module("numcodecs").Zstd()
            encoded = [np.frombuffer(codec.encode(row), np.uint8) for row in data]
            frames = np.split(into, np.cumsum([each.size for each in encoded]))[:-1]
            for each, frame in zip(encoded, frames, strict=True):
                frame[...] = each
                tally.count("down", frame.nbytes)
        self._stream.synchronize()
        return frames


class SimulatedDevice:
    index = 0

    def __init__(self, capacity: int = 16 * GIB, *, encodes: bool = False) -> None:
        self.gpu = Gpu("the simulated device", capacity, modelled=True, granule=1, encodes=encodes)
        self.memory = memory = Memory(capacity, Costs())
        self.uploads = _Stream(memory, Actor("the upload stream"))
        self.compute = _Stream(memory, memory.compute)
        self.downloads = _Stream(memory, Actor("the download stream"))
        self.managed = SimulatedManaged(memory)
        self._pinned: set[Span] = set()
        self._idle = Clock()
        self._relays = {way: _Relay(memory, way) for way in get_args(Direction)}

    def session(self, meter: Meter, *, managed: bool = False) -> _Session:
        return _Session(self.memory, meter, self._idle, managed)

    def spare_bytes(self, wanted: int) -> int:
        return self.memory.capacity - self.memory.used

    def make_room(self, wanted: int) -> int:
        return self.spare_bytes(wanted)

    def bind_thread(self) -> None:
        return

    def mark(self) -> _Event:
        return _Event(self.memory, self.memory.thread)

    def named(self, name: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def empty(self, spec: Spec) -> SimulatedArray:
        memory, data = self.memory, np.empty(spec.shape, spec.dtype)
        memory.adopt(data)
        with memory.lock:  # The block may be one that the compute stream has yet to finish with.
            memory.issue(memory.compute, 0.0)
            memory.device_history.access(memory.compute, byte_bounds(data), writes=True)
        return SimulatedArray(memory, poison(data))

    def owns(self, array: object) -> bool:
        return isinstance(array, SimulatedArray) and self.memory.holds(data_of(array))

    def storage(self, array: SimulatedArray) -> object:
        return id(storage_of(data_of(array)))

    def contiguous(self, array: SimulatedArray) -> SimulatedArray:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def guarded(self, array: SimulatedArray, *, at_risk: bool) -> SimulatedArray:
        view = data_of(array.copy() if at_risk else array).view()
        view.flags.writeable = False
        return SimulatedArray(self.memory, view)

    def upload(
        self, target: SimulatedArray, source: HostArray, tally: Tally, on: _Stream | None = None
    ) -> None:
        self._link((on or self.uploads).actor, data_of(target), source, up=True)
        tally.count("up", source.nbytes)

    def download(
        self, target: HostArray, source: SimulatedArray, tally: Tally, on: _Stream | None = None
    ) -> None:
        self._link((on or self.downloads).actor, data_of(source), target, up=False)
        tally.count("down", target.nbytes)

    def relay(
        self, direction: Direction, threads: int, burst: int, pinned: Callable[[int], HostArray]
    ) -> _Relay:
        pinned(threads * burst)  # It uses no slots, but fails for want of them as a real one does.
        return self._relays[direction]

    def encoder(self) -> _Encoder:
        return _Encoder(self.memory)

    def copy_on_host(self, target: Hosted, source: Hosted) -> None:
        memory = self.memory
        with memory.lock:
            for array, writes in ((source, False), (target, True)):
                # The bounds of strided views interleave, so they would seem to overlap.
                if isinstance(array, np.ndarray) and array.flags.c_contiguous:
                    memory.host_history.access(memory.thread, byte_bounds(array), writes=writes)
        copy_into(target, source)

    def pin(self, memory: HostArray) -> bool:
        self._pinned.add(byte_bounds(memory))
        return True

    def unpin(self, memory: HostArray) -> None:
        self._pinned.remove(byte_bounds(memory))

    def is_pinned(self, array: HostArray) -> bool:
        low, high = byte_bounds(array)
        return any(start <= low and high <= stop for start, stop in self._pinned.copy())

    def _link(self, stream: Actor, device: HostArray, host: HostArray, *, up: bool) -> None:
        if not self.is_pinned(host):
            raise DeviceError(_UNFIT)
        _link(self.memory, stream, device, host, up=up)


def _link(memory: Memory, stream: Actor, device: HostArray, host: HostArray, *, up: bool) -> None:
    """Copy raw bytes, as the hardware does: it knows nothing of strides or byte order."""
    if not (device.flags.c_contiguous and host.flags.c_contiguous):
        raise DeviceError(_UNFIT)
    if device.nbytes != host.nbytes:
        raise DeviceError(f"A copy between {host.nbytes} and {device.nbytes} bytes overruns.")
    with memory.lock:
        memory.issue(stream, memory.costs.link_seconds(host.nbytes))
        memory.device_history.access(stream, byte_bounds(device), writes=up)
        memory.host_history.access(stream, byte_bounds(host), writes=not up)
    memory.note_copy("up" if up else "down", host.nbytes, pinned=True)
    target, source = (device, host) if up else (host, device)
    np.copyto(target.reshape(-1).view(np.uint8), source.reshape(-1).view(np.uint8))
