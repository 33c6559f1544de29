"""The conveyor, which streams a stage's arrays.

One thread issues all work to three streams, so that while one chunk is computed, later ones go up
and earlier ones come down. Events order a chunk's way through them:

    upload  --arrived-->  compute  --computed-->  download  --left-->  retired

Chunks arrive in a fixed ring of device buffers. A chunk's buffer is reused, and its results are
dropped, only once it has retired. A stage on whole arrays is the same with a single chunk. Merged
results come down after the last.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from residency.core.pieces import Box, box_of, part_of
from residency.core.spec import Spec
from residency.devices.protocol import DeviceArray
from residency.io.boxes import row_bytes
from residency.io.regions import Backend, Hosted
from residency.planner.estimates import is_encoded
from residency.planner.schedule import Access, Stage, Transfer
from residency.planner.windows import Arrival, ChunkWindows, arrivals
from residency.runtime.device_context import DeviceContext
from residency.runtime.encoding import BATCHES_HELD, SCRATCH, Encoding
from residency.runtime.stage_io import RaggedBuffer, StageIO
from residency.runtime.staging import Downloader, Fence, Lane, Piece, Uploader
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.threads import join_all
from residency.runtime.transfers import Transfers

Chunks = Iterator[tuple[ChunkWindows, dict[Access, Arrival]]]

#: The turn of the inputs that go up whole, which is before the first chunk's.
_UNCUT = -1


class Conveyor(Transfers):
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        super().__init__(stage, store, context, watch)
        to_upload, self._chunks = itertools.tee(arrivals(stage))
        self._uploader = Uploader(context, stage, store.scope, watch, self._pieces(to_upload))
        self._downloader = Downloader(context, stage, store.scope, watch)
        self._inbound: list[Lane] = []
        self._outbound: list[Lane] = []
        self._rings: dict[Access, list[DeviceArray]] = {}
        self._carried: dict[Access, tuple[DeviceArray, Box]] = {}
        """The latest window of each upload, which holds the start of the next."""
        self._io = StageIO(stage, store)
        self._sources: dict[Access, Hosted] = {}
        self._targets: dict[Access, Hosted] = {}
        self._ragged_buffers: dict[Access, RaggedBuffer] = {}
        self._encodings: dict[Access, Encoding] = {}
        self._in_flight: deque[dict[Access, DeviceArray]] = deque()
        """What is to come down of each chunk that has not retired."""
        self._left: deque[Fence] = deque()

    def upload(self) -> Iterator[tuple[ChunkWindows, AbstractContextManager[None]]]:
        self._allocate()
        count, depth, uploader = self._stage.count, self._stage.depth, self._uploader
        arrived: deque[Fence] = deque()
        # Relayed pieces would otherwise queue behind pinned chunks, which all need them.
        uploader.relaying.join(uploader.send_through(_UNCUT).relayed)
        for turn in range(count):
            if turn >= depth:
                self._retire_oldest()
            arrived.append(uploader.send_through(turn))
            while len(arrived) > (uploader.lead if turn < count - 1 else 0):
                (layout, arriving), (event, relayed) = next(self._chunks), arrived.popleft()
                uploader.relaying.join(relayed)
                self._device.compute.wait(event)
                yield layout, self._computing(layout, arriving)

    @contextmanager
    def _computing(self, layout: ChunkWindows, arriving: dict[Access, Arrival]) -> Iterator[None]:
        for access, arrival in arriving.items():
            self.live[access.key] = self._assembled(access, layout, arrival)
        yield

    def take(self, layout: ChunkWindows | None, shares: dict[Access, DeviceArray]) -> None:
        for access, encoding in self._encodings.items():
            if layout is not None and access in shares:
                encoding.put(layout.owned(access)[0], shares[access])
        leaving = (lane.access for lane in self._outbound if lane.access in shares)
        self._in_flight.append({a: self._device.contiguous(shares[a]) for a in leaving})

    def download(self, layout: ChunkWindows | None) -> None:
        leaving, computed = self._in_flight[-1], self._device.compute.record()
        pieces = (
            piece
            for lane in self._outbound
            if (source := leaving.get(lane.access)) is not None
            for piece in lane.pieces(self._landing(lane.access, layout, source), source)
        )
        self._left.append(self._downloader.receive(pieces, computed))

    def finish(self, *, has_failed: bool) -> None:
        device, uploader, downloader = self._device, self._uploader, self._downloader
        uploader.stop()
        with self._io:
            try:
                encoding = (job for each in self._encodings.values() for job in each.jobs)
                join_all([*uploader.jobs, *downloader.jobs, *encoding], quietly=has_failed)
            finally:
                for relaying in (uploader.relaying, downloader.relaying):
                    relaying.wait()
                for stream in (device.uploads, device.compute, device.downloads):
                    stream.synchronize()
                on_host = (self._sources, self._targets, self._ragged_buffers)
                for held in (self._in_flight, self._rings, self._carried, *on_host):
                    held.clear()
                for each in self._encodings.values():
                    each.clear()
                downloader.settle(quietly=has_failed)
            if not has_failed:
                self._io.finish()

    def _allocate(self) -> None:
        stage, store, context, device = self._stage, self._store, self._context, self._device
        for transfer in stage.uploads:
            access, spec = transfer.access, transfer.access.value.spec
            self._inbound.append(Lane(transfer, context, store))
            self._sources[access] = self._io.source(access)
            if access.axis is None:
                store.buffers.whole[access.value.id] = device.empty(spec)
            else:
                flat = Spec(transfer.largest // spec.dtype.itemsize, spec.dtype)
                self._rings[access] = [device.empty(flat) for _ in range(stage.depth)]
        for transfer in (each for each in stage.downloads if not self._is_encoded(each)):
            self._outbound.append(Lane(transfer, context, store))
            if stage.is_placed(access := transfer.access):
                self._targets[access] = self._io.target(access, context.results.empty)
            elif access in stage.ragged:
                self._ragged_buffers[access] = self._io.ragged_buffer(access)
        # The allocator may hand out a block that the compute stream is still using.
        device.uploads.wait(device.compute.record())

    def _is_encoded(self, transfer: Transfer) -> bool:
        """Set up its encoding, if its sink allows that and the device has room."""
        stage, context, access = self._stage, self._context, transfer.access
        is_planned = is_encoded(stage, access, context.machine)
        if not is_planned or (sink := self._io.frame_sink(access)) is None:
            return False
        if not (batch_bytes := self._batch_bytes(sink, axis := access.axis or 0)):
            return False
        self._io.sunk.append(access.value)
        reason = f"{transfer.crossing.reason}, compressed on the device"
        tally = self._store.meter.tally_for(replace(transfer.crossing, reason=reason))
        setting = context, tally, self._io.pool.submit
        self._encodings[access] = Encoding(sink, axis, batch_bytes, *setting)
        return True

    def _batch_bytes(self, sink: Backend, axis: int) -> int:
        """How much to encode at once, or 0 if there is no room even for one row of chunks."""
        assert sink.storage_chunk is not None
        stage, device, meter = self._stage, self._device, self._store.meter
        row, count = row_bytes(sink.spec, sink.storage_chunk, axis), len(stage.downloads)

        def fitting(room: int) -> int:
            return ((room - stage.peak_bytes) // count - SCRATCH) // BATCHES_HELD

        batch = max(row, self._context.tuning.encoded_bytes)
        if (batch := min(batch, fitting(meter.limit or sys.maxsize))) < row:
            return 0
        wanted = stage.peak_bytes + count * (SCRATCH + BATCHES_HELD * batch) - meter.held_bytes
        batch = min(batch, fitting(device.spare_bytes(wanted) + meter.held_bytes))
        return batch if batch >= row and device.make_room(wanted) >= count * SCRATCH else 0

    def _retire_oldest(self) -> None:
        event, relayed = self._left.popleft()
        event.synchronize()
        self._downloader.relaying.join(relayed)
        self._in_flight.popleft()

    def _assembled(self, access: Access, layout: ChunkWindows, arrival: Arrival) -> DeviceArray:
        """A chunk's window of an upload. With halos it is a copy, which the next chunk reads."""
        buffers, axes = self._buffers(access, layout.index, arrival), access.axes
        if self._stage.plain and not arrival.cached:
            return buffers[0]
        parts = [(part.place, x) for part, x in zip(arrival.fresh, buffers, strict=True)]
        for part in arrival.cached:
            prefix = self._store.buffers.slices[access.value.id].array
            parts.append((part.place, box_of(prefix, axes, part.source)))
        if all(arrival.carried):
            previous, before = self._carried[access]
            parts.append((arrival.carried, part_of(previous, axes, before, arrival.carried)))
        window = self._device.empty(access.spec(held := layout.held(access)))
        for place, source in parts:
            part_of(window, axes, held, place)[...] = source
        if not self._stage.plain:
            self._carried[access] = window, held
        return window

    def _landing(self, access: Access, layout: ChunkWindows | None, source: DeviceArray) -> Hosted:
        if layout is not None and self._stage.is_placed(access):
            target: Hosted = box_of(self._targets[access], access.axes, layout.owned(access))
            return target
        if access in self._stage.ragged:
            return self._ragged_buffers[access].place_for(source)
        return self._io.target(access, self._context.results.empty)

    def _buffers(self, access: Access, index: int, arrival: Arrival) -> list[DeviceArray]:
        """Where the fresh ranges of a chunk arrive."""
        flat, start, buffers = self._rings[access][index % self._stage.depth], 0, []
        for fresh in arrival.fresh:
            spec = access.spec(fresh.source)
            buffers.append(flat[start : start + spec.size].reshape(spec.shape))
            start += spec.size
        return buffers

    def _pieces(self, chunks: Chunks) -> Iterator[tuple[int, Piece]]:
        """What there is to upload, with the first chunk that needs each piece."""
        for lane in self._inbound:
            if (access := lane.access).axis is None:
                pieces = lane.pieces(
                    self._sources[access], self._store.buffers.whole[access.value.id]
                )
                yield from ((_UNCUT, piece) for piece in pieces)
        for layout, arriving in chunks:
            for lane in (lane for lane in self._inbound if lane.access in arriving):
                access, host = lane.access, self._sources[lane.access]
                buffers = self._buffers(access, layout.index, arriving[access])
                for part, target in zip(arriving[access].fresh, buffers, strict=True):
                    pieces = lane.pieces(box_of(host, access.axes, part.source), target)
                    yield from ((layout.index, piece) for piece in pieces)
