"""Writing an array along an axis in parts of any length, and each storage chunk once, whole.

Whole blocks go straight out. The others are put together in memory, and a helper writes each as
soon as it is complete. So no two threads ever write to one of the sink's chunks.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.io import boxes
from residency.io.blocks import BlockPool
from residency.io.boxes import Box
from residency.io.reading import Submit
from residency.io.regions import Backend


@dataclass(slots=True)
class _Unfinished:
    array: HostArray
    missing: int


class Writer(Backend):
    """Every element must be written exactly once, and then it must be flushed."""

    activity = None

    def __init__(self, sink: Backend, axis: int, submit: Submit, spare: int) -> None:
        """A row of blocks may wait to be written, or else so many `spare` ones."""
        super().__init__(sink.name, sink.spec)
        self._sink, self._axis, self._submit = sink, axis, submit
        self._block = boxes.block_of(sink.spec, sink.storage_chunk, axis)
        self._most = max(boxes.row_cells(self.shape, self._block, axis), spare)
        self._memory = BlockPool(Spec(self._block, sink.spec.dtype))
        self._lock = threading.Lock()
        self._unfinished: dict[Box, _Unfinished] = {}
        self._backlog: deque[Future[None]] = deque()

    def flush(self) -> None:
        self._catch_up(0)
        assert not self._unfinished

    def _write(self, box: Box, source: HostArray) -> None:
        direct = []
        for part in boxes.at_borders(box, self._axis, self._block, self.shape):
            if boxes.is_aligned(part, self._block, self.shape):
                direct.append(part)
                continue
            for block in boxes.cells(part, self._block, self.shape):
                share = boxes.common(block, part)
                self._add(block, share, source[boxes.within(share, box)])
        for part in direct:
            self._sink.write(part, source[boxes.within(part, box)])
        self._catch_up(self._most)

    def _add(self, block: Box, share: Box, source: HostArray) -> None:
        with self._lock:
            if (held := self._unfinished.get(block)) is None:
                array = self._memory.empty(boxes.shape_of(block))
                held = self._unfinished[block] = _Unfinished(array, array.size)
        np.copyto(held.array[boxes.within(share, block)], source)
        with self._lock:
            held.missing -= source.size
            if not held.missing:
                del self._unfinished[block]
                self._backlog.append(self._submit(self._sink.write, block, held.array))

    def _catch_up(self, most: int) -> None:
        backlog = self._backlog
        while True:
            with self._lock:
                if not backlog or (len(backlog) <= most and not backlog[0].done()):
                    return
                oldest = backlog.popleft()
            oldest.result()


class Fork(Backend):
    """Writes to several backends alike."""

    activity = None

    def __init__(self, targets: Sequence[Backend]) -> None:
        super().__init__(targets[0].name, targets[0].spec)
        self._targets = targets

    def _write(self, box: Box, source: HostArray) -> None:
        for target in self._targets:
            target.write(box, source)
