"""Moving arrays over the link in pieces, each by the fastest way that is open to it.

Only pinned memory copies at the link's speed, and one thread cannot fill it that fast. A piece that
lies in pinned memory goes directly. One that is contiguous in ordinary memory goes by the device's
relay, if it has one. The rest are read, gathered or swapped by helper threads, several at a time,
through a fixed ring of pinned slots, while the issuing thread starts each copy over the link.
Staging memory is the same whatever the size of an array or a chunk.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from residency.core.crossings import Direction
from residency.core.errors import DeviceError
from residency.core.pieces import pieces
from residency.core.spec import HostArray, Spec
from residency.core.units import rounded_up
from residency.devices.protocol import DeviceArray, Event, Tally
from residency.io.regions import Hosted, Region
from residency.planner.schedule import Stage, Transfer
from residency.runtime.device_context import DeviceContext
from residency.runtime.relaying import Relaying
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.threads import CancelScope, Job

CACHE_LINE = 64


@dataclass(frozen=True, slots=True)
class Piece:
    """What one copy moves."""

    host: Hosted
    device: DeviceArray
    tally: Tally
    memory: HostArray | None
    """That of `host`, if it is laid out as on the device."""
    is_pinned: bool

    def way(self, relaying: Relaying) -> Literal["direct", "relayed", "staged"]:
        if self.memory is None:
            return "staged"
        return "direct" if self.is_pinned else "relayed" if relaying.relay else "staged"


class Fence(NamedTuple):
    """What must be over before a chunk's pieces have all crossed."""

    event: Event
    relayed: int
    """How many of the stage's relayed pieces."""


class Lane:
    """The host end of one crossing."""

    def __init__(self, transfer: Transfer, context: DeviceContext, store: Store) -> None:
        self.access = transfer.access
        self._device = context.device
        self._piece_bytes = _piece_bytes(transfer, context)
        self._tally = store.meter.tally_for(transfer.crossing)

    def pieces(self, host: Hosted, device: DeviceArray) -> Iterator[Piece]:
        """The pieces of a host array whose place on the device is the contiguous array `device`."""
        flat, start = device.reshape(-1), 0
        memory = host.view() if isinstance(host, Region) else host
        if memory is not None and not (memory.size and memory.dtype.isnative):
            memory = None
        is_pinned = memory is not None and self._device.is_pinned(memory)
        for index in pieces(Spec.of(host), self._piece_bytes):
            part, own = host[index], None if memory is None else memory[index]
            own = own if own is not None and own.flags.c_contiguous else None
            yield Piece(part, flat[start : start + part.size], self._tally, own, is_pinned)
            start += part.size


def _piece_bytes(transfer: Transfer, context: DeviceContext) -> int:
    """A ragged chunk that is larger than its guess moves in more pieces."""
    return min(max(transfer.largest, CACHE_LINE), context.tuning.piece_bytes)


class Ring:
    """The staging slots of one direction in one stage, each the size of its largest piece."""

    def __init__(self, context: DeviceContext, direction: Direction, stage: Stage) -> None:
        transfers = stage.transfers(direction)
        largest = max((_piece_bytes(transfer, context) for transfer in transfers), default=0)
        self._slot_bytes = rounded_up(largest, CACHE_LINE) + CACHE_LINE
        self.slots = min(max(sum(t.crossing.copies for t in transfers), 1), context.tuning.slots)
        self.turns = itertools.cycle(range(self.slots))
        self._context, self._direction = context, direction

    def view(self, slot: int, like: Hosted) -> HostArray:
        """A slot as an array of this shape and dtype, in native byte order."""
        memory = self._context.staging(self._direction, self.slots * self._slot_bytes)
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
        context: DeviceContext,
        stage: Stage,
        scope: CancelScope,
        watch: Stopwatch,
        source: Iterator[tuple[int, Piece]],
    ) -> None:
        """`source` gives each piece with the index of the first chunk that needs it."""
        self._context, self._scope, self._watch, self._source = context, scope, watch, source
        self._ring = Ring(context, "up", stage)
        tuning = context.tuning
        share = max(stage.moved["up"] // tuning.helpers, tuning.smallest_job)
        self._job_bytes = min(share, tuning.job_bytes)
        self._queue: deque[_Queued] = deque()
        self._sent: dict[int, Event] = {}
        self._begun: Event | None = None
        self._depth = stage.depth
        self.relaying = Relaying(context, "up", stage, watch)
        self._has_stopped = False

    @property
    def jobs(self) -> list[Job]:
        return [fill for queued in self._queue for fill in queued.fills]

    @property
    def lead(self) -> int:
        """How many chunks to send ahead. Helpers' pieces hold the issuing thread until they go."""
        tuning = self._context.tuning
        if self.relaying.started and not self._sent:
            return min(tuning.relay_lead, self._depth // 2)
        return min(tuning.lead, self._depth - 1)

    def stop(self) -> None:
        """No more reads begin. The source goes too, since it holds the stage's arrays."""
        self._has_stopped, self._source = True, iter(())

    def send_through(self, chunk: int) -> Fence:
        """Start the copies that chunks up to this one need."""
        uploads = self._context.device.uploads
        while self._top_up() and self._queue[0].chunk <= chunk:
            self._scope.check()
            queued = self._queue[0]
            for fill in queued.fills:
                fill.join()
            piece = queued.piece
            if (way := piece.way(self.relaying)) == "relayed":
                self._begun = self._begun or uploads.record()
                self.relaying.start(piece.device, queued.source, piece.tally, self._begun)
            else:
                self._watch.upload(piece.device, queued.source, piece.tally, uploads)
            if way == "staged":
                self._sent[queued.slot] = uploads.record()
            self._queue.popleft()
        return Fence(uploads.record(), self.relaying.started)

    def _top_up(self) -> bool:
        """Queue pieces until there is one for each slot. False if none are left at all."""
        ring = self._ring
        for chunk, piece in itertools.islice(self._source, ring.slots - len(self._queue)):
            slot = next(ring.turns)
            memory = None if piece.way(self.relaying) == "staged" else piece.memory
            source = ring.view(slot, like=piece.host) if memory is None else memory
            self._queue.append(queued := _Queued(chunk, piece, slot, source, fills=[]))
            if memory is None:
                self._start_filling(queued)
            elif len(self._queue) == 1:  # Nothing is gained by looking further ahead.
                break
        return bool(self._queue)

    def _start_filling(self, queued: _Queued) -> None:
        context, sent, slot = self._context, self._sent.get(queued.slot), queued.source
        for part in pieces(Spec.of(slot), self._job_bytes):
            work = (sent, slot[part], queued.piece.host[part], queued.piece.tally.value)
            queued.fills.append(Job(context.fillers, context.device, self._fill, *work))

    def _fill(self, sent: Event | None, slot: HostArray, host: Hosted, name: str) -> None:
        if sent is not None:
            sent.synchronize()
        if not self._has_stopped:
            self._scope.unless_ended(self._watch.stage_on_host, slot, host, name)


class Downloader:
    """Receives pieces in order, with helpers draining slots behind the link."""

    def __init__(
        self, context: DeviceContext, stage: Stage, scope: CancelScope, watch: Stopwatch
    ) -> None:
        self._context, self._scope, self._watch = context, scope, watch
        self._ring = Ring(context, "down", stage)
        self._drains: dict[int, Job] = {}
        self._in_place: list[Region] = []
        self.relaying = Relaying(context, "down", stage, watch)

    @property
    def jobs(self) -> list[Job]:
        return list(self._drains.values())

    def receive(self, pieces: Iterable[Piece], computed: Event) -> Fence:
        """Start the copies of a chunk's results, which the event follows."""
        downloads = self._context.device.downloads
        downloads.wait(computed)
        for piece in pieces:
            self._scope.check()
            if (way := piece.way(self.relaying)) == "staged":
                self._stage(piece)
                continue
            assert piece.memory is not None
            if way == "direct":
                self._watch.download(piece.memory, piece.device, piece.tally, downloads)
            else:
                self.relaying.start(piece.device, piece.memory, piece.tally, computed)
            if isinstance(piece.host, Region):
                piece.host.backend.touch()
                self._in_place.append(piece.host)
        return Fence(downloads.record(), self.relaying.started)

    def settle(self, *, quietly: bool) -> None:
        """Once nothing is in flight, tell sinks what has landed in them, unless a copy failed."""
        with contextlib.suppress(*[DeviceError] * quietly):
            self.relaying.finish()
        for region in () if self.relaying.has_failed else self._in_place:
            region.backend.wrote(region.box)

    def _stage(self, piece: Piece) -> None:
        context, device = self._context, self._context.device
        slot = next(self._ring.turns)
        if slot in self._drains:
            self._drains[slot].join()
        target = self._ring.view(slot, like=piece.host)
        self._watch.download(target, piece.device, piece.tally, device.downloads)
        work = (device.downloads.record(), piece.host, target, piece.tally.value)
        self._drains[slot] = Job(context.drainers, device, self._drain, *work)

    def _drain(self, landed: Event, host: Hosted, slot: HostArray, name: str) -> None:
        landed.synchronize()
        self._scope.unless_ended(self._watch.stage_on_host, host, slot, name)
