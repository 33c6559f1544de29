"""Compressing a result on the device, so that only its frames come down and the host just writes.

Chunks are gathered into batches of whole storage chunks. A helper has each batch encoded and
written, while the conveyor fills the next.
"""

from __future__ import annotations

import math
from collections import deque
from concurrent.futures import wait

import numpy as np

from residency.core.namespaces import xp
from residency.core.pieces import Box, chunk_of
from residency.core.spec import HostArray, Spec
from residency.core.units import MIB, rounded_up
from residency.devices.protocol import DeviceArray, Encoder, Event, Tally
from residency.io import boxes
from residency.io.reading import Submit
from residency.io.regions import Backend
from residency.runtime.device_context import DeviceContext
from residency.runtime.threads import Job

_IN_FLIGHT = 2
#: A frame of data that will not compress is longer by less than this and a 64th.
_FRAME_HEADER = 256
#: The device memory that all this takes: so many batches, and nvCOMP's scratch for any batch.
BATCHES_HELD, SCRATCH = 10, _IN_FLIGHT * 1280 * MIB


class Encoding:
    def __init__(
        self,
        sink: Backend,
        axis: int,
        batch_bytes: int,
        context: DeviceContext,
        tally: Tally,
        submit: Submit,
    ) -> None:
        assert sink.frames is not None and sink.storage_chunk is not None
        self._sink, self._axis, self._context = sink, axis, context
        self._frames, self._cell, self._tally = sink.frames, sink.storage_chunk, tally
        rows = max(batch_bytes // boxes.row_bytes(sink.spec, self._cell, axis), 1)
        self._length, self._submit = rows * self._cell[axis], submit
        self._filling: dict[int, tuple[DeviceArray, int]] = {}
        """By where it starts: a batch, and how many slices it lacks."""
        self._sent: deque[tuple[Job, tuple[Encoder, HostArray], DeviceArray]] = deque()
        """Each job, its encoder with the memory in which its frames land, and its batch."""

    @property
    def jobs(self) -> list[Job]:
        return [job for job, _, _ in self._sent]

    def put(self, side: range, share: DeviceArray) -> None:
        """Take these slices of the result."""
        axis, sink = self._axis, self._sink
        for start in range(side.start // self._length * self._length, side.stop, self._length):
            own = range(start, min(start + self._length, sink.shape[axis]))
            box = boxes.along(boxes.whole(sink.shape), axis, own)
            batch, lacking = self._filling.get(start) or (self._blank(box, share), len(own))
            part = range(max(side.start, start), min(side.stop, own.stop))
            inside = range(part.start - side.start, part.stop - side.start)
            batch[boxes.within(boxes.along(box, axis, part), box)] = chunk_of(share, axis, inside)
            if lacking > len(part):
                self._filling[start] = batch, lacking - len(part)
            else:
                self._filling.pop(start, (None, 0))
                self._send(box, batch)

    def clear(self) -> None:
        """Once its jobs have ended."""
        self._filling.clear()
        self._sent.clear()

    def _blank(self, box: Box, like: DeviceArray) -> DeviceArray:
        shape = list(map(rounded_up, boxes.shape_of(box), self._frames.shape))
        return xp(like).full(shape, self._frames.fill, like.dtype)

    def _send(self, box: Box, batch: DeviceArray) -> None:
        device, frame, rank = self._context.device, self._frames.shape, len(box)
        lane = None
        if len(self._sent) == _IN_FLIGHT:
            self._sent[0][0].join()
            lane = self._sent.popleft()[1]
        counts = [whole // each for whole, each in zip(batch.shape, frame, strict=True)]
        split = batch.reshape([n for pair in zip(counts, frame, strict=True) for n in pair])
        apart = split.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        rows = device.contiguous(apart).reshape(math.prod(counts), -1).view(np.uint8)
        most = Spec(rows.size + rows.size // 64 + _FRAME_HEADER * len(rows), np.uint8)
        encoder, into = lane or (device.encoder(), None)
        if into is None or into.size < most.size:
            into = self._context.results.empty(most)
        work = (self._write, box, encoder, rows, device.compute.record(), into)
        self._sent.append((Job(self._context.drainers, device, *work), (encoder, into), rows))

    def _write(
        self, box: Box, encoder: Encoder, rows: DeviceArray, ready: Event, into: HostArray
    ) -> None:
        sink, frame = self._sink, self._frames.shape
        encoded = encoder.encode(rows, ready, into, self._tally)
        frames = dict(zip(boxes.cells(box, frame, sink.shape), encoded, strict=True))
        writes = [
            self._submit(
                sink.write_frames, cell, [frames[x] for x in boxes.cells(cell, frame, sink.shape)]
            )
            for cell in boxes.cells(box, self._cell, sink.shape)
        ]
        wait(writes)
        for each in writes:
            each.result()
