"""Reading an array along an axis in parts of any length, while each storage chunk is read once.

Whole storage chunks go straight to the caller's memory. The others come from a small cache of
blocks, which helpers load side by side, and one row ahead where a row outlasts several reads.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.io import boxes
from residency.io.blocks import BlockPool
from residency.io.boxes import Box
from residency.io.regions import Backend

Submit = Callable[..., Future[Any]]

#: The row in use, the one before for threads that lag, and the one ahead.
_ROWS = 3


class Reader(Backend):
    activity = None

    def __init__(self, source: Backend, axis: int, submit: Submit, spare: int) -> None:
        """It may hold so many `spare` blocks besides its rows."""
        super().__init__(source.name, source.spec)
        self._source, self._axis, self._submit = source, axis, submit
        self._block = boxes.block_of(source.spec, source.storage_chunk, axis, source.read_factor)
        spare = max(spare // source.read_factor, 1)
        self._most = _ROWS * boxes.row_cells(self.shape, self._block, axis) + spare
        self._memory = BlockPool(Spec(self._block, source.spec.dtype))
        self._lock = threading.Lock()
        self._cache: OrderedDict[Box, Future[HostArray]] = OrderedDict()

    def _read(self, box: Box, target: HostArray) -> None:
        storage_chunk, direct, cached = self._source.storage_chunk or self._block, [], []
        for part in boxes.at_borders(box, self._axis, storage_chunk, self.shape):
            if boxes.is_aligned(part, storage_chunk, self.shape):
                direct.append(part)
            else:
                cached += self._loading(part)
        if 2 * len(side := box[self._axis]) <= (step := self._block[self._axis]):
            ahead = range(side.stop - 1 + step, side.stop + step)
            if side.stop - 1 < (self.shape[self._axis] - 1) // step * step:
                self._loading(boxes.along(box, self._axis, ahead))
        for part in direct:
            self._source.read(part, target[boxes.within(part, box)])
        for block, loading in cached:
            part = boxes.common(block, box)
            np.copyto(target[boxes.within(part, box)], loading.result()[boxes.within(part, block)])

    def _load(self, block: Box) -> HostArray:
        self._source.read(block, loaded := self._memory.empty(boxes.shape_of(block)))
        return loaded

    def _loading(self, part: Box) -> list[tuple[Box, Future[HostArray]]]:
        found, cache = [], self._cache
        with self._lock:
            for block in boxes.cells(part, self._block, self.shape):
                if block not in cache:
                    cache[block] = self._submit(self._load, block)
                cache.move_to_end(block)
                found.append((block, cache[block]))
            while len(cache) > self._most:
                cache.popitem(last=False)
        return found
