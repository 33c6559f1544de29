"""Moving arrays over the link in pieces, through fixed rings of pinned slots.

Only pinned memory copies at the link's speed, and one thread cannot fill it that fast. So helper
threads copy pieces into and out of the slots, several at a time, while the issuing thread starts
every copy over the link. A piece that already lies in pinned memory skips the ring. Staging
memory is the same whatever the size of an array or a chunk.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from residency.core.pieces import chunk_of, pieces
from residency.core.spec import HostArray, Spec
from residency.devices.protocol import DeviceArray, Event, Tally
from residency.planner.schedule import Transfer
from residency.runtime.station import Station
from residency.runtime.store import Store
from residency.runtime.threads import Gate, Job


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

    def __init__(self, transfer: Transfer, host: HostArray, station: Station, store: Store) -> None:
        self.access = transfer.access
        self.host = host
        self._piece_bytes = station.tuning.piece_bytes
        self._tally = store.meter.tally(transfer.crossing.value, transfer.crossing.reason)
        self._pinned = host.size > 0 and host.dtype.isnative and station.device.is_pinned(host)

    def pieces(self, chunk: range, device: DeviceArray) -> Iterator[Piece]:
        """The pieces of one chunk, whose place on the device is the contiguous array `device`."""
        host, flat, start = chunk_of(self.host, self.access.axis, chunk), device.reshape(-1), 0
        for index in pieces(Spec.of(host), self._piece_bytes):
            part = host[index]
            direct = self._pinned and part.flags.c_contiguous
            yield Piece(part, flat[start : start + part.size], self._tally, direct)
            start += part.size


@dataclass(frozen=True, slots=True)
class _Queued:
    chunk: int
    piece: Piece
    slot: int
    source: HostArray
    fill: Job | None


class Uploader:
    """Sends a stage's pieces in order, with helpers filling slots ahead of the link."""

    def __init__(self, station: Station, gate: Gate, source: Iterator[tuple[int, Piece]]) -> None:
        """`source` gives each piece with the index of the first chunk that needs it."""
        self._station, self._gate, self._source = station, gate, source
        self._queue: deque[_Queued] = deque()
        self._turns = itertools.cycle(range(station.tuning.slots))
        self._sent: dict[int, Event] = {}

    @property
    def jobs(self) -> list[Job]:
        return [queued.fill for queued in self._queue if queued.fill is not None]

    def send_through(self, chunk: int) -> Event:
        """Start the copies that chunks up to this one need. The event follows them."""
        device = self._station.device
        while self._top_up() and self._queue[0].chunk <= chunk:
            self._gate.check()
            queued = self._queue[0]
            if queued.fill is not None:
                queued.fill.join()
            device.upload(queued.piece.device, queued.source, queued.piece.tally)
            if queued.fill is not None:
                self._sent[queued.slot] = device.uploads.record()
            self._queue.popleft()
        return device.uploads.record()

    def _top_up(self) -> bool:
        """Queue pieces until there is one for each slot. False if none are left at all."""
        station = self._station
        for chunk, piece in itertools.islice(self._source, station.tuning.slots - len(self._queue)):
            slot, source, fill = next(self._turns), piece.host, None
            if not piece.direct:
                source = station.slot("up", slot, like=piece.host)
                work = (self._sent.get(slot), source, piece.host)
                fill = Job(station.fillers, station.device, self._fill, *work)
            self._queue.append(_Queued(chunk, piece, slot, source, fill))
        return bool(self._queue)

    def _fill(self, sent: Event | None, slot: HostArray, host: HostArray) -> None:
        if sent is not None:
            sent.synchronize()
        self._station.device.copy_on_host(slot, host)


class Downloader:
    """Receives pieces in order, with helpers draining slots behind the link."""

    def __init__(self, station: Station, gate: Gate) -> None:
        self._station, self._gate = station, gate
        self._turns = itertools.cycle(range(station.tuning.slots))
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
        slot = next(self._turns)
        if slot in self._drains:
            self._drains[slot].join()
        target = station.slot("down", slot, like=piece.host)
        device.download(target, piece.device, piece.tally)
        work = (device.downloads.record(), piece.host, target)
        self._drains[slot] = Job(station.drainers, device, self._drain, *work)

    def _drain(self, landed: Event, host: HostArray, slot: HostArray) -> None:
        landed.synchronize()
        self._station.device.copy_on_host(host, slot)
