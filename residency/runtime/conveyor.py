"""A stage on the GPU: the conveyor.

One thread issues all work to three streams, so that while one chunk is computed, later ones go up
and earlier ones come down. Events order a chunk's way through them:

    upload  --arrived-->  compute  --computed-->  download  --left-->  retired

Chunks arrive in a fixed ring of device buffers. A chunk's buffer is reused, and its results are
dropped, only once it has retired. A stage on whole arrays is the same with a single chunk.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from residency.core.pieces import chunk_of
from residency.core.spec import Spec
from residency.devices.protocol import DeviceArray, Event
from residency.planner.schedule import Access, Key, Stage
from residency.runtime.compute import compute_chunk
from residency.runtime.sides import DeviceArrays
from residency.runtime.staging import Downloader, Lane, Piece, Uploader
from residency.runtime.station import Station
from residency.runtime.store import Store
from residency.runtime.threads import join_all


class Conveyor:
    def __init__(self, stage: Stage, store: Store, station: Station) -> None:
        self._stage, self._store, self._station = stage, store, station
        self._device = station.device
        self._arrays = DeviceArrays(station.device)
        self._depth = min(station.tuning.depth, len(stage.chunks))
        self._inbound: list[Lane] = []
        self._outbound: list[Lane] = []
        self._rings: dict[Access, list[DeviceArray]] = {}
        self._in_flight: deque[dict[Key, DeviceArray]] = deque()
        """The device arrays of each chunk that has not retired."""
        self._left: deque[Event] = deque()

    def run(self) -> None:
        """Run the stage. However it ends, nothing is in flight afterwards."""
        device, store = self._device, self._store
        uploader = Uploader(self._station, self._stage, store.gate, self._pieces_to_upload())
        downloader = Downloader(self._station, self._stage, store.gate)
        try:
            self._allocate()
            self._flow(uploader, downloader)
        finally:
            try:
                join_all([*uploader.jobs, *downloader.jobs])
            finally:
                for stream in (device.uploads, device.compute, device.downloads):
                    stream.synchronize()
                self._in_flight.clear()
                self._rings.clear()
                landed, self._inbound, self._outbound = self._outbound, [], []
        store.host.update({lane.access.value.id: lane.host for lane in landed})
        for value in self._stage.drops:
            del store.device[value.id]

    def _allocate(self) -> None:
        stage, store, station, device = self._stage, self._store, self._station, self._device
        for transfer in stage.uploads:
            access = transfer.access
            self._inbound.append(Lane(transfer, store.host[access.value.id], station, store))
            spec = access.spec(stage.chunks.chunk_length)
            if access.axis is None:
                store.device[access.value.id] = device.empty(spec)
            else:
                flat = Spec(spec.size, spec.dtype)
                self._rings[access] = [device.empty(flat) for _ in range(self._depth)]
        for access in stage.keeps:
            if access.axis is not None:
                store.device[access.value.id] = device.empty(access.value.spec)
        for transfer in stage.downloads:
            target = station.results.empty(transfer.access.value.spec)
            self._outbound.append(Lane(transfer, target, station, store))
        # The allocator may hand out a block that the compute stream is still using.
        device.uploads.wait(device.compute.record())

    def _flow(self, uploader: Uploader, downloader: Downloader) -> None:
        count = len(self._stage.chunks)
        lead = min(self._station.tuning.lead, self._depth - 1)
        arrivals: deque[Event] = deque()
        for turn in range(count + lead):
            if turn < count:
                if turn >= self._depth:
                    self._retire_oldest()
                arrivals.append(uploader.send_through(turn))
            if turn >= lead:
                self._compute(turn - lead, arrivals.popleft())
                self._download(turn - lead, downloader)

    def _retire_oldest(self) -> None:
        left = self._left.popleft()
        left.synchronize()
        self._in_flight.popleft()

    def _compute(self, index: int, arrived: Event) -> None:
        stage, stored, device = self._stage, self._store.device, self._device
        chunk = stage.chunks[index]
        device.compute.wait(arrived)
        live = {access.key: self._buffer(access, index) for access in self._rings}
        self._in_flight.append(live)
        for access in stage.reads:
            live[access.key] = device.contiguous(
                chunk_of(stored[access.value.id], access.axis, chunk)
            )
        compute_chunk(stage, chunk, live, self._arrays, self._store)
        for access in stage.keeps:
            if access.axis is None:
                stored[access.value.id] = live[access.key]
            else:
                chunk_of(stored[access.value.id], access.axis, chunk)[...] = live[access.key]

    def _download(self, index: int, downloader: Downloader) -> None:
        device, live = self._device, self._in_flight[-1]
        device.downloads.wait(device.compute.record())
        leaving = {lane.access.key: live[lane.access.key] for lane in self._outbound}
        self._in_flight[-1] = leaving
        for lane in self._outbound:
            for piece in lane.pieces(self._stage.chunks[index], leaving[lane.access.key]):
                downloader.receive(piece)
        self._left.append(device.downloads.record())

    def _buffer(self, access: Access, index: int) -> DeviceArray:
        """Where a chunk of an input arrives."""
        spec = access.spec(len(self._stage.chunks[index]))
        return self._rings[access][index % self._depth][: spec.size].reshape(spec.shape)

    def _pieces_to_upload(self) -> Iterator[tuple[int, Piece]]:
        for index, chunk in enumerate(self._stage.chunks):
            for lane in self._inbound:
                if lane.access.axis is not None:
                    target = self._buffer(lane.access, index)
                elif index == 0:
                    target = self._store.device[lane.access.value.id]
                else:
                    continue
                yield from ((index, piece) for piece in lane.pieces(chunk, target))
