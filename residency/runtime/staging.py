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

import numpy as np

from residency.core.crossings import Direction
from residency.core.pieces import pieces
from residency.core.spec import HostArray, Spec
from residency.core.units import rounded_up
from residency.devices.protocol import DeviceArray, Event, Tally
from residency.planner.schedule import Stage, Transfer
from residency.runtime.station import Station
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.threads import Gate, Job
from residency.storage.regions import Hosted, Region

CACHE_LINE = 64


@dataclass(frozen=True, slots=True)
class Piece:
    """What one copy moves."""

    host: Hosted
    device: DeviceArray
    tally: Tally
    direct: HostArray | None
    """The memory of `host`, if the link can reach it."""


class Lane:
    """The host end of one crossing."""

    def __init__(self, transfer: Transfer, station: Station, store: Store) -> None:
        self.access = transfer.access
        self._device = station.device
        self._piece_bytes = _piece_bytes(transfer, station)
        self.tally = store.meter.tally_for(transfer.crossing)

    def pieces(self, host: Hosted, device: DeviceArray) -> Iterator[Piece]:
        """The pieces of a host array whose place on the device is the contiguous array `device`."""
        flat, start = device.reshape(-1), 0
        memory = host.view() if isinstance(host, Region) else host
        is_plain = memory is not None and memory.size and memory.dtype.isnative
        if memory is not None and not (is_plain and self._device.is_pinned(memory)):
            memory = None
        for index in pieces(Spec.of(host), self._piece_bytes):
            part = host[index]
            direct = (
                memory[index] if memory is not None and memory[index].flags.c_contiguous else None
            )
            yield Piece(part, flat[start : start + part.size], self.tally, direct)
            start += part.size


def _piece_bytes(transfer: Transfer, station: Station) -> int:
    """A ragged chunk that is larger than its guess moves in more pieces."""
    return min(max(transfer.largest, CACHE_LINE), station.tuning.piece_bytes)


class Ring:
    """The staging slots of one direction in one stage, each the size of its largest piece."""

    def __init__(self, station: Station, direction: Direction, stage: Stage) -> None:
        transfers = stage.uploads if direction == "up" else stage.downloads
        largest = max((_piece_bytes(transfer, station) for transfer in transfers), default=0)
        self._slot_bytes = rounded_up(largest, CACHE_LINE) + CACHE_LINE
        self.slots = min(max(sum(t.crossing.copies for t in transfers), 1), station.tuning.slots)
        self.turns = itertools.cycle(range(self.slots))
        self._station, self._direction = station, direction

    def view(self, slot: int, like: Hosted) -> HostArray:
        """A slot as an array of this shape and dtype, in native byte order."""
        memory = self._station.staging(self._direction, self.slots * self._slot_bytes)
        # Copies run faster between addresses that lie alike within a cache line.
        start = slot * self._slot_bytes
        start += 0 if isinstance(like, Region) else like.ctypes.data % CACHE_LINE
        return np.ndarray(like.shape, like.dtype.newbyteorder("="), memory, start)


@dataclass(frozen=True, slots=True)
class _Queued:
    chunk: int
    piece: Piece
    slot: int
    source: HostArray
    fills: list[Job]


class Uploader:
    """Sends a stage's pieces in order, with helpers filling slots ahead of the link."""

    def __init__(
        self,
        station: Station,
        stage: Stage,
        gate: Gate,
        watch: Stopwatch,
        source: Iterator[tuple[int, Piece]],
    ) -> None:
        """`source` gives each piece with the index of the first chunk that needs it."""
        self._station, self._gate, self._watch, self._source = station, gate, watch, source
        self._ring = Ring(station, "up", stage)
        tuning = station.tuning
        share = max(stage.moved["up"] // tuning.helpers, tuning.smallest_job)
        self._job_bytes = min(share, tuning.job_bytes)
        self._queue: deque[_Queued] = deque()
        self._sent: dict[int, Event] = {}
        self.has_stopped = False
        """Once it is set, no more reads begin."""

    @property
    def jobs(self) -> list[Job]:
        return [fill for queued in self._queue for fill in queued.fills]

    def send_through(self, chunk: int) -> Event:
        """Start the copies that chunks up to this one need. The event follows them."""
        device, sent = self._station.device, None
        while self._top_up() and self._queue[0].chunk <= chunk:
            self._gate.check()
            queued = self._queue[0]
            for fill in queued.fills:
                fill.join()
            piece = queued.piece
            self._watch.upload(piece.device, queued.source, piece.tally, device.uploads)
            sent = self._sent[queued.slot] = device.uploads.record()
            self._queue.popleft()
        return sent or device.uploads.record()

    def _top_up(self) -> bool:
        """Queue pieces until there is one for each slot. False if none are left at all."""
        ring = self._ring
        for chunk, piece in itertools.islice(self._source, ring.slots - len(self._queue)):
            slot = next(ring.turns)
            source = ring.view(slot, like=piece.host) if piece.direct is None else piece.direct
            queued = _Queued(chunk, piece, slot, source, fills=[])
            self._queue.append(queued)
            if piece.direct is None:
                self._start_filling(queued)
        return bool(self._queue)

    def _start_filling(self, queued: _Queued) -> None:
        station, sent, slot = self._station, self._sent.get(queued.slot), queued.source
        for part in pieces(Spec.of(slot), self._job_bytes):
            work = (sent, slot[part], queued.piece.host[part], queued.piece.tally.value)
            queued.fills.append(Job(station.fillers, station.device, self._fill, *work))

    def _fill(self, sent: Event | None, slot: HostArray, host: Hosted, name: str) -> None:
        if sent is not None:
            sent.synchronize()
        if not self.has_stopped:
            self._gate.unless_ended(self._watch.stage_on_host, slot, host, name)


class Downloader:
    """Receives pieces in order, with helpers draining slots behind the link."""

    def __init__(self, station: Station, stage: Stage, gate: Gate, watch: Stopwatch) -> None:
        self._station, self._gate, self._watch = station, gate, watch
        self._ring = Ring(station, "down", stage)
        self._drains: dict[int, Job] = {}

    @property
    def jobs(self) -> list[Job]:
        return list(self._drains.values())

    def receive(self, piece: Piece) -> None:
        self._gate.check()
        station, device = self._station, self._station.device
        if piece.direct is not None:
            self._watch.download(piece.direct, piece.device, piece.tally, device.downloads)
            if isinstance(piece.host, Region):  # However the stage ends, it waits for this copy.
                piece.host.backend.wrote(piece.host.box)
            return
        slot = next(self._ring.turns)
        if slot in self._drains:
            self._drains[slot].join()
        target = self._ring.view(slot, like=piece.host)
        self._watch.download(target, piece.device, piece.tally, device.downloads)
        work = (device.downloads.record(), piece.host, target, piece.tally.value)
        self._drains[slot] = Job(station.drainers, device, self._drain, *work)

    def _drain(self, landed: Event, host: Hosted, slot: HostArray, name: str) -> None:
        landed.synchronize()
        self._gate.unless_ended(self._watch.stage_on_host, host, slot, name)
