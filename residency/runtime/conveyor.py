"""A stage on the GPU: the conveyor.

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
from dataclasses import replace

import numpy as np

from residency.core.pieces import Box, box_of, part_of
from residency.core.spec import Spec
from residency.devices.protocol import DeviceArray
from residency.io.regions import Hosted
from residency.ir.nodes import Prefix, ValueId
from residency.planner.estimates import is_encoded
from residency.planner.schedule import Access, Key, Stage, Transfer
from residency.planner.windows import Arrival, ChunkWindows, arrivals
from residency.runtime.compute import Computation
from residency.runtime.device_context import DeviceContext
from residency.runtime.encoding import BATCHES_HELD, SCRATCH, Encoding
from residency.runtime.sides import DeviceArrays
from residency.runtime.stage_io import RaggedBuffer, StageIO
from residency.runtime.staging import Downloader, Fence, Lane, Piece, Uploader
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.threads import join_all
from residency.trace.trace import Observed

Chunks = Iterator[tuple[ChunkWindows, dict[Access, Arrival]]]

#: The turn of the inputs that go up whole, which is before the first chunk's.
_UNCUT = -1


class Conveyor:
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        self._stage, self._store, self._context, self._watch = stage, store, context, watch
        self._device = context.device
        self._computation = Computation(stage, DeviceArrays(context.device), store)
        self._ragged = stage.ragged
        self._inbound: list[Lane] = []
        self._outbound: list[Lane] = []
        self._rings: dict[Access, list[DeviceArray]] = {}
        self._carried: dict[Access, tuple[DeviceArray, Box]] = {}
        """The latest window of each upload, which holds the start of the next."""
        self._kept: dict[Access, list[DeviceArray]] = {}
        """What stays: one whole array each, or a ragged value's pieces."""
        self._caching: dict[ValueId, tuple[Prefix, DeviceArray]] = {}
        self._io = StageIO(stage, store)
        self._sources: dict[Access, Hosted] = {}
        self._targets: dict[Access, Hosted] = {}
        self._ragged_buffers: dict[Access, RaggedBuffer] = {}
        self._encodings: dict[Access, Encoding] = {}
        self._in_flight: deque[dict[Key, DeviceArray]] = deque()
        """The device arrays of each chunk that has not retired."""
        self._left: deque[Fence] = deque()

    def run(self) -> dict[int, Observed]:
        """Run the stage. However it ends, nothing is in flight afterwards."""
        with self._io:
            self._convey()
            self._io.finish()
        for value in self._stage.drops:
            del self._store.device[value.id]
        for prefix in self._stage.uncached:
            self._store.prefixes.pop(prefix.value.id, None)
        return self._computation.results.observed

    def _convey(self) -> None:
        device, store = self._device, self._store
        to_upload, to_compute = itertools.tee(arrivals(self._stage))
        setting = (self._context, self._stage, store.scope, self._watch)
        uploader, downloader = Uploader(*setting, self._pieces(to_upload)), Downloader(*setting)
        has_failed = True
        try:
            self._allocate()
            self._flow(to_compute, uploader, downloader)
            self._finish(downloader)
            has_failed = False
        finally:
            uploader.has_stopped = True
            try:
                encoding = (job for each in self._encodings.values() for job in each.jobs)
                join_all([*uploader.jobs, *downloader.jobs, *encoding], quietly=has_failed)
            finally:
                for relaying in (uploader.relaying, downloader.relaying):
                    relaying.wait()
                for stream in (device.uploads, device.compute, device.downloads):
                    stream.synchronize()
                on_device = (self._in_flight, self._rings, self._carried, self._kept, self._caching)
                for held in (*on_device, self._sources, self._targets, self._ragged_buffers):
                    held.clear()
                self._computation.clear()
                for each in self._encodings.values():
                    each.clear()
                downloader.settle(quietly=has_failed)

    def _allocate(self) -> None:
        stage, store, context, device = self._stage, self._store, self._context, self._device
        for transfer in stage.uploads:
            access, spec = transfer.access, transfer.access.value.spec
            self._inbound.append(Lane(transfer, context, store))
            self._sources[access] = self._io.source(access)
            if access.axis is None:
                store.device[access.value.id] = device.empty(spec)
            else:
                flat = Spec(transfer.largest // spec.dtype.itemsize, spec.dtype)
                self._rings[access] = [device.empty(flat) for _ in range(stage.depth)]
        for access in filter(self._is_placed, stage.keeps):
            self._kept[access] = [device.empty(access.value.spec)]
        self._caching = {each.value.id: (each, device.empty(each.spec)) for each in stage.caching}
        for transfer in (each for each in stage.downloads if not self._is_encoded(each)):
            self._outbound.append(Lane(transfer, context, store))
            if self._is_placed(access := transfer.access):
                self._targets[access] = self._io.target(access, context.results.empty)
            elif access in self._ragged:
                self._ragged_buffers[access] = self._io.ragged_buffer(access)
        # The allocator may hand out a block that the compute stream is still using.
        device.uploads.wait(device.compute.record())

    def _is_encoded(self, transfer: Transfer) -> bool:
        """Set up its encoding, if its sink allows that and the device has room."""
        stage, context, meter, access = (
            self._stage,
            self._context,
            self._store.meter,
            transfer.access,
        )
        if not (is_encoded(stage, access, context.machine) and self._io.takes_frames(access)):
            return False
        spare = self._device.spare_bytes(sys.maxsize) + meter.held_bytes
        spare = (min(spare, meter.limit or spare) - stage.peak_bytes) // len(stage.downloads)
        most = (spare - SCRATCH) // BATCHES_HELD
        if (sink := self._io.encoded_target(access, most)) is None:
            return False
        reason = f"{transfer.crossing.reason}, compressed on the device"
        tally = meter.tally_for(replace(transfer.crossing, reason=reason))
        batch_bytes = min(most, context.tuning.encoded_bytes)
        setting = context, tally, self._io.pool.submit
        self._encodings[access] = Encoding(sink, access.axis or 0, batch_bytes, *setting)
        return True

    def _flow(self, chunks: Chunks, uploader: Uploader, downloader: Downloader) -> None:
        count, depth = self._stage.count, self._stage.depth
        arrived: deque[Fence] = deque()
        # Relayed pieces would otherwise queue behind pinned chunks, which all need them.
        uploader.relaying.join(uploader.send_through(_UNCUT).relayed)
        for turn in range(count):
            if turn >= depth:
                self._retire_oldest(downloader)
            arrived.append(uploader.send_through(turn))
            while len(arrived) > (uploader.lead if turn < count - 1 else 0):
                (layout, arriving), (event, relayed) = next(chunks), arrived.popleft()
                uploader.relaying.join(relayed)
                self._device.compute.wait(event)
                with self._watch.computing(self._stage.title):
                    self._compute(layout, arriving)
                    self._keep(layout)
                self._hand_on(layout, downloader)

    def _finish(self, downloader: Downloader) -> None:
        if merged := self._computation.finish():
            self._in_flight.append(merged)
            self._keep(None)
            self._hand_on(None, downloader)
        self._store.device.update({a.value.id: _whole(a, parts) for a, parts in self._kept.items()})
        self._store.prefixes.update(self._caching)

    def _retire_oldest(self, downloader: Downloader) -> None:
        event, relayed = self._left.popleft()
        event.synchronize()
        downloader.relaying.join(relayed)
        self._in_flight.popleft()

    def _compute(self, layout: ChunkWindows, arriving: dict[Access, Arrival]) -> None:
        stored, device = self._store.device, self._device
        live: dict[Key, DeviceArray] = {}
        self._in_flight.append(live)
        for access, arrival in arriving.items():
            live[access.key] = self._assembled(access, layout, arrival)
            self._cache(access, layout, live[access.key])
        for access in self._stage.reads:
            if all(held := layout.held(access)):
                window = box_of(stored[access.value.id], access.axes, held)
                live[access.key] = device.contiguous(window)
        self._computation.chunk(layout, live)

    def _assembled(self, access: Access, layout: ChunkWindows, arrival: Arrival) -> DeviceArray:
        """A chunk's window of an upload. With halos it is a copy, which the next chunk reads."""
        buffers, axes = self._buffers(access, layout.index, arrival), access.axes
        if self._stage.plain and not arrival.cached:
            return buffers[0]
        parts = [(part.place, x) for part, x in zip(arrival.fresh, buffers, strict=True)]
        for part in arrival.cached:
            _, prefix = self._store.prefixes[access.value.id]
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

    def _cache(self, access: Access, layout: ChunkWindows, window: DeviceArray) -> None:
        """Copy what lies in a prefix that is being filled."""
        prefix, array = self._caching.get(access.value.id, (None, None))
        if prefix is not None and prefix.axis == access.axis:
            own, *others = layout.owned(access)
            if all(box := (range(own.start, min(own.stop, prefix.length)), *others)):
                part = part_of(window, access.axes, layout.held(access), box)
                box_of(array, access.axes, box)[...] = part

    def _keep(self, layout: ChunkWindows | None) -> None:
        """Keep the newest chunk's share of each value, or else the merged results.

        Only what is to come down stays in flight.
        """
        device, live = self._device, self._in_flight[-1]
        shares: dict[Access, DeviceArray] = {}
        for access in (a for a in self._stage.outliving if a.key in live):
            if layout is None or access.axis is None or access in self._ragged:
                shares[access] = live[access.key]
            elif all(owned := layout.owned(access)):
                shares[access] = part_of(live[access.key], access.axes, layout.held(access), owned)
                self._cache(access, layout, live[access.key])
        for access in (a for a in self._stage.keeps if a in shares):
            if layout is not None and self._is_placed(access):
                target = box_of(self._kept[access][0], access.axes, layout.owned(access))
                target[...] = shares[access]
            else:  # A ragged piece may be a view of a buffer in the ring.
                kept = shares[access].copy() if access in self._ragged else shares[access]
                self._kept.setdefault(access, []).append(kept)
        for access in (a for a in self._encodings if layout and a in shares):
            self._encodings[access].put(layout.owned(access)[0], shares[access])  # type: ignore[union-attr]
        leaving = (lane.access for lane in self._outbound if lane.access in shares)
        self._in_flight[-1] = {access.key: device.contiguous(shares[access]) for access in leaving}

    def _hand_on(self, layout: ChunkWindows | None, downloader: Downloader) -> None:
        leaving, computed = self._in_flight[-1], self._device.compute.record()
        pieces = (
            piece
            for lane in self._outbound
            if (source := leaving.get(lane.access.key)) is not None
            for piece in lane.pieces(self._landing(lane.access, layout, source), source)
        )
        self._left.append(downloader.receive(pieces, computed))

    def _landing(self, access: Access, layout: ChunkWindows | None, source: DeviceArray) -> Hosted:
        if layout is not None and self._is_placed(access):
            target: Hosted = box_of(self._targets[access], access.axes, layout.owned(access))
            return target
        if access in self._ragged:
            return self._ragged_buffers[access].place_for(source)
        return self._io.target(access, self._context.results.empty)

    def _is_placed(self, access: Access) -> bool:
        """Whether each chunk has its own place in the whole array."""
        return access.axis is not None and access not in self._ragged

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
                pieces = lane.pieces(self._sources[access], self._store.device[access.value.id])
                yield from ((_UNCUT, piece) for piece in pieces)
        for layout, arriving in chunks:
            for lane in (lane for lane in self._inbound if lane.access in arriving):
                access, host = lane.access, self._sources[lane.access]
                buffers = self._buffers(access, layout.index, arriving[access])
                for part, target in zip(arriving[access].fresh, buffers, strict=True):
                    pieces = lane.pieces(box_of(host, access.axes, part.source), target)
                    yield from ((layout.index, piece) for piece in pieces)


def _whole(access: Access, parts: list[DeviceArray]) -> DeviceArray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, access.axis)
