"""Moving arrays over the link in pieces, through fixed rings of pinned slots.

Only pinned memory copies at the link's speed, and one thread cannot fill it that fast. On the way
up, each helper copies a small piece into a slot of its own and at once sends it on, so that the
link reads it from the CPU's cache. Large slots would go through main memory twice more, and its
bandwidth would set the pace. On the way down, helpers drain slots behind the link.

Host memory that is already pinned skips the slots. Staging memory is the same whatever the size of
an array or a chunk.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from residency.core.crossings import Direction
from residency.core.pieces import pieces
from residency.core.spec import HostArray, Spec
from residency.core.units import rounded_up
from residency.devices.protocol import DeviceArray, Event, Tally
from residency.planner.schedule import Stage, Transfer
from residency.runtime.station import Station
from residency.runtime.store import Store
from residency.runtime.threads import Gate, Job

_CACHE_LINE = 64
#: Enough that the chunks in flight keep every helper busy.
_JOBS_IN_A_CHUNK = 4


@dataclass(frozen=True, slots=True)
class Piece:
    """What one copy moves."""

    host: HostArray
    device: DeviceArray
    tally: Tally
    direct: bool
    """Whether the link can reach `host` itself."""


class Lane:
    """The host end of one crossing."""

    def __init__(self, transfer: Transfer, station: Station, store: Store) -> None:
        self.access = transfer.access
        self._station = station
        self._piece_bytes = _piece_bytes(transfer, station)
        crossing = transfer.crossing
        self.tally = store.meter.tally(crossing.value, crossing.reason, crossing.direction)

    def pieces(self, host: HostArray, device: DeviceArray) -> Iterator[Piece]:
        """The pieces of a host array whose place on the device is the contiguous array `device`."""
        flat, start, limit = device.reshape(-1), 0, self._piece_bytes
        pinned = host.size > 0 and host.dtype.isnative and self._station.device.is_pinned(host)
        if pinned and host.flags.c_contiguous and self.access.value.id[0] < 0:
            limit = self._station.tuning.piece_bytes  # No plan can know that an input is pinned.
        for index in pieces(Spec.of(host), limit):
            part = host[index]
            direct = pinned and part.flags.c_contiguous
            yield Piece(part, flat[start : start + part.size], self.tally, direct)
            start += part.size


def _piece_bytes(transfer: Transfer, station: Station) -> int:
    """A ragged chunk that is larger than its guess moves in more pieces."""
    most = station.machine.piece_bytes(transfer.crossing.direction)
    return min(max(transfer.largest, _CACHE_LINE), most)


class Slots:
    """The staging slots of one direction in one stage, each the size of its largest piece."""

    def __init__(self, station: Station, direction: Direction, stage: Stage, most: int) -> None:
        transfers = stage.uploads if direction == "up" else stage.downloads
        largest = max((_piece_bytes(transfer, station) for transfer in transfers), default=0)
        self._slot_bytes = rounded_up(largest, _CACHE_LINE) + _CACHE_LINE
        self.count = min(rounded_up(sum(t.crossing.copies for t in transfers) or 1, 2), most)
        self._station, self._direction = station, direction
        self._memory: HostArray | None = None

    def reserve(self) -> None:
        """Get the pinned memory, on the issuing thread, before the first `view`."""
        if self._memory is None:
            self._memory = self._station.staging(self._direction, self.count * self._slot_bytes)

    def view(self, slot: int, like: HostArray) -> HostArray:
        """A slot as an array of this shape and dtype, in native byte order."""
        # Copies run faster between addresses that lie alike within a cache line.
        start = slot * self._slot_bytes + like.ctypes.data % _CACHE_LINE
        return np.ndarray(like.shape, like.dtype.newbyteorder("="), self._memory, start)


class Uploader:
    """Sends each chunk's pieces, several helpers at a time."""

    def __init__(self, station: Station, stage: Stage, gate: Gate) -> None:
        self._station, self._gate = station, gate
        self._slots = Slots(station, "up", stage, 2 * station.tuning.fillers)
        #: A job takes a pair of slots, and fills one while the link reads the other.
        self._idle: SimpleQueue[deque[int]] = SimpleQueue()
        for first in range(0, self._slots.count, 2):
            self._idle.put(deque([first, first + 1]))
        self._sent: dict[int, Event] = {}
        self._started: deque[tuple[Event, list[Job]]] = deque()

    @property
    def jobs(self) -> list[Job]:
        return [job for _, jobs in self._started for job in jobs]

    def start(self, chunk: Iterable[Piece]) -> None:
        """Begin a chunk's copies. Its place on the device must be free."""
        station, device, staged = self._station, self._station.device, []
        for piece in chunk:
            if piece.direct:
                device.upload(piece.device, piece.host, piece.tally)
            else:
                staged.append(piece)
        jobs: list[Job] = []
        self._started.append((device.uploads.record(), jobs))
        step = max(min(station.tuning.job_pieces, len(staged) // _JOBS_IN_A_CHUNK), 1)
        for first in range(0, len(staged), step):
            self._slots.reserve()
            jobs.append(Job(station.fillers, device, self._send, staged[first : first + step]))

    def arrivals(self) -> list[Event]:
        """Events that together follow the oldest chunk's copies, once all have been started."""
        direct, jobs = self._started[0]
        events = [direct, *(job.join() for job in jobs)]
        self._started.popleft()
        return events

    def _send(self, staged: list[Piece]) -> Event:
        device, pair = self._station.device, self._idle.get()
        try:
            for piece in staged:
                self._gate.check()
                pair.rotate()
                if (sent := self._sent.get(pair[0])) is not None:
                    sent.synchronize()
                slot = self._slots.view(pair[0], like=piece.host)
                device.copy_on_host(slot, piece.host)
                device.upload(piece.device, slot, piece.tally)
                self._sent[pair[0]] = device.uploads.record(sent)
            return device.uploads.record()
        finally:
            self._idle.put(pair)


class Downloader:
    """Receives pieces in order, with helpers draining slots behind the link."""

    def __init__(self, station: Station, stage: Stage, gate: Gate) -> None:
        self._station, self._gate = station, gate
        self._slots = Slots(station, "down", stage, station.tuning.slots)
        self._turns = itertools.cycle(range(self._slots.count))
        self._drains: dict[int, Job] = {}

    @property
    def jobs(self) -> list[Job]:
        return list(self._drains.values())

    def receive(self, piece: Piece) -> None:
        self._gate.check()
        station, device = self._station, self._station.device
        if piece.direct:
            device.download(piece.host, piece.device, piece.tally)
            return
        self._slots.reserve()
        slot = next(self._turns)
        if slot in self._drains:
            self._drains[slot].join()
        target = self._slots.view(slot, like=piece.host)
        device.download(target, piece.device, piece.tally)
        work = (device.downloads.record(), piece.host, target)
        self._drains[slot] = Job(station.drainers, device, self._drain, *work)

    def _drain(self, landed: Event, host: HostArray, slot: HostArray) -> None:
        landed.synchronize()
        self._station.device.copy_on_host(host, slot)
