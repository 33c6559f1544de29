"""One stage's reading and writing, with its helper threads.

A stage goes through an array along one axis, in chunks that know nothing of how it is stored. So
the plan, and with it every bit of the result, is the same as for an array in memory. What lies
between the two follows from the size of a row of storage chunks across that axis:

    too small to matter     nothing
    fits in memory          a `Reader` or a `Writer`, which holds a few rows
    too large               a scratch file, to or from which the array is copied in its own blocks
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from residency.core.pieces import pieces
from residency.core.progress import Bar
from residency.core.spec import HostArray, Spec
from residency.core.units import MIB
from residency.io import boxes
from residency.io.boxes import Box, Shape
from residency.io.memory import InMemory
from residency.io.reading import Reader
from residency.io.regions import Backend, Region, copy_into
from residency.io.scratch import ScratchFolder
from residency.io.writing import Writer

Order = Literal["rows", "tiles"]
"""How a stage goes through an array: once along the axis, or once for each column of tiles."""

_NEGLIGIBLE_ROW = 1 * MIB
#: A stage may read and write several arrays, and holds a few rows of each.
_ROWS_IN_MEMORY = 16
_SPARE_FOR_A_THREAD = 32 * MIB
_POURED_AT_ONCE = 16 * MIB


class IOPool:
    def __init__(
        self,
        threads: int,
        call: Callable[..., Any],
        room: Callable[[], int],
        scratch: ScratchFolder,
        bar: Bar | None,
    ) -> None:
        """`call` calls a function unless the run has ended. `room` gives the memory to spare."""
        self._threads, self._call, self._room, self._scratch = threads, call, room, scratch
        self._bar = bar
        self._pool = ThreadPoolExecutor(threads, "residency-io")
        self._unflushed: list[Callable[[], None]] = []

    def reader(self, source: Backend, axis: int, order: Order = "rows") -> Backend:
        if self._is_direct(source, axis) or order == "tiles":
            return source
        if self._is_too_wide(source, axis):
            scratch, block = self._scratch_for(source, axis)
            self._copy_blocks(scratch, source, block)
            source = scratch
        return Reader(source, axis, self.submit, self._spare(source, axis))

    def writer(
        self, sink: Backend, axis: int, order: Order = "rows", *, may_detour: bool = True
    ) -> Backend:
        if self._is_direct(sink, axis) or (order == "tiles" and not sink.is_chunked):
            return sink
        # Tiles may leave most of the sink's chunks unfinished for a long time.
        is_too_large = order == "tiles" and sink.spec.nbytes > self._room() // 2
        if not (is_too_large or self._is_too_wide(sink, axis)):
            writer = Writer(sink, axis, self.submit, self._spare(sink, axis))
            self._unflushed.append(writer.flush)
            return writer
        if not may_detour:
            return sink
        scratch, block = self._scratch_for(sink, axis)
        first = self.writer(scratch, axis, order, may_detour=False)
        self._unflushed.append(functools.partial(self._copy_blocks, sink, scratch, block))
        return first

    def flush(self) -> None:
        """Finish what the writers have been given."""
        while self._unflushed:
            self._unflushed.pop(0)()

    def close(self) -> None:
        """Wait for the reads and writes under way, and drop the others."""
        self._pool.shutdown(cancel_futures=True)
        self._unflushed.clear()

    def load(self, source: Backend) -> HostArray:
        array = np.empty(source.shape, source.spec.dtype)
        self.copy(InMemory(source.name, array), source)
        return array

    def copy(self, target: Backend, source: Backend) -> None:
        spec = source.spec
        if not (source.storage_chunk and target.storage_chunk and spec.size):
            self._copy_blocks(
                target, source, boxes.block_of(spec, target.storage_chunk or source.storage_chunk)
            )
            return
        reading, writing = Region.of(self.reader(source, 0)), Region.of(self.writer(target, 0))
        self._expect(spec.nbytes)
        for index in pieces(spec, _POURED_AT_ONCE):
            self._call(copy_into, writing[index], reading[index])
            self._advance(reading[index].nbytes)
        self.flush()

    def _is_direct(self, backend: Backend, axis: int) -> bool:
        storage_chunk, spec = backend.storage_chunk, backend.spec
        if not (storage_chunk and spec.size):
            return True
        if backend.is_chunked:
            return False
        if (
            storage_chunk[axis] == 1
            or boxes.row_bytes(spec, storage_chunk, axis) <= _NEGLIGIBLE_ROW
        ):
            return True
        # The system's own cache holds a mapped file that is small enough.
        return isinstance(backend.origin, np.ndarray) and spec.nbytes <= self._room() // 2

    def _is_too_wide(self, backend: Backend, axis: int) -> bool:
        spec = backend.spec
        block = boxes.block_of(spec, backend.storage_chunk, axis)
        if block[axis] == 1 or boxes.row_cells(spec.shape, block, axis) == 1:
            return False
        return boxes.row_bytes(spec, block, axis) > self._room() // _ROWS_IN_MEMORY

    def _spare(self, backend: Backend, axis: int) -> int:
        """Enough blocks for each thread to be at the two ends of a chunk, if there is room."""
        block = Spec(boxes.block_of(backend.spec, backend.storage_chunk, axis), backend.spec.dtype)
        room = min(self._room() // _ROWS_IN_MEMORY, self._threads * _SPARE_FOR_A_THREAD)
        return max(min(2 * self._threads, room // block.nbytes), 1)

    def _scratch_for(self, backend: Backend, axis: int) -> tuple[Backend, Shape]:
        block = boxes.block_of(backend.spec, backend.storage_chunk, axis)
        return self._scratch.array(backend.name, backend.spec, axis, block), block

    def _copy_blocks(self, target: Backend, source: Backend, block: Shape) -> None:
        def copy(box: Box) -> None:
            if isinstance(target, InMemory) and (place := target.view(box)) is not None:
                source.read(box, place)
            else:
                target.write(box, source.lend(box))
            self._advance(boxes.size_of(box) * source.spec.dtype.itemsize)

        self._expect(source.spec.nbytes)
        under_way: deque[Future[None]] = deque()
        for box in boxes.cells(boxes.whole(source.shape), block, source.shape):
            under_way.append(self.submit(copy, box))
            if len(under_way) > 2 * self._threads:
                under_way.popleft().result()
        for future in under_way:
            future.result()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._pool.submit(self._call, function, *args)

    def _expect(self, nbytes: int) -> None:
        if self._bar is not None:
            self._bar.expect(nbytes, more=True)

    def _advance(self, nbytes: int) -> None:
        if self._bar is not None:
            self._bar.advance(nbytes)
