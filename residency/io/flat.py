"""An array as raw bytes in a file, which any number of threads read and write at once."""

from __future__ import annotations

import errno
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from residency.core.spec import HostArray, Spec, resized
from residency.io.boxes import Box, Shape, cells, common, flat_chunk, within
from residency.io.regions import Backend


class FlatFile(Backend):
    """The file holds one or more columns, which tile the array. It closes with this object."""

    def __init__(
        self,
        name: str,
        file: IO[bytes],
        shape: Shape,
        dtype: np.dtype[Any],
        *,
        offset: int = 0,
        order: Sequence[int] | None = None,
        column: Shape | None = None,
        starts: Sequence[int] | None = None,
    ) -> None:
        """`order` lists the axes as they are stored in each column, the outermost first.

        The columns follow one another from `offset`, unless `starts` says where each is.
        """
        self.file, self._lock = file, threading.Lock()
        super().__init__(name, Spec(shape, dtype))
        self._stored, self._offset, self._starts = dtype, offset, starts
        self._order = tuple(range(len(shape)) if order is None else order)
        self._column = column
        self.storage_chunk = flat_chunk(Spec(column or shape, dtype), self._order)

    def __del__(self) -> None:
        self.file.close()

    def lengthen(self, length: int) -> None:
        """Grow along the outermost axis. In a file of one column, that moves nothing."""
        self.spec = resized(self.spec, self._order[0], length)
        self.storage_chunk = flat_chunk(self.spec, self._order)

    def _read(self, box: Box, target: HostArray) -> None:
        for part, starts in self._parts(box):
            view = target[within(part, box)].transpose(self._order)
            is_direct = view.flags.c_contiguous and view.dtype == self._stored
            raw = view if is_direct else np.empty(view.shape, self._stored)
            self._move(self._read_at, raw, starts)
            if not is_direct:
                np.copyto(view, raw)

    def _write(self, box: Box, source: HostArray) -> None:
        for part, starts in self._parts(box):
            view = source[within(part, box)].transpose(self._order)
            self._move(self._write_at, np.asarray(view, self._stored, order="C"), starts)

    def _read_at(self, run: Any, start: int) -> int:
        """Where the system has no positioned reads, threads take turns."""
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [run], start)
        with self._lock:
            self.file.seek(start)
            return int(self.file.readinto(run))  # type: ignore[attr-defined]

    def _write_at(self, run: Any, start: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self.file.fileno(), [run], start)
        with self._lock:
            self.file.seek(start)
            return self.file.write(run)

    def _move(
        self, call: Callable[[HostArray, int], int], raw: HostArray, starts: list[int]
    ) -> None:
        for run, start in zip(raw.reshape(len(starts), -1).view(np.uint8), starts, strict=True):
            while run.size:
                if not (moved := call(run, start)):
                    raise OSError(errno.EIO, f"{self.name} ends at byte {start:,}, too early")
                run, start = run[moved:], start + moved

    def _parts(self, box: Box) -> Iterator[tuple[Box, list[int]]]:
        """The box's part in each column, with where each of its equal runs of bytes starts."""
        shape = self.shape
        cell = tuple(max(length, 1) for length in self._column or shape)
        counts = [-(-end // step) for end, step in zip(shape, cell, strict=True)]
        for column in cells(box, cell, shape):
            number = 0
            for side, step, count in zip(column, cell, counts, strict=True):
                number = number * count + side.start // step
            part, stride, is_one_run = common(box, column), self._stored.itemsize, True
            packed = self._offset + number * math.prod(cell) * stride
            starts = np.array(self._starts[number] if self._starts else packed)
            for axis in reversed(self._order):
                first, length = part[axis].start - column[axis].start, len(part[axis])
                steps = first if is_one_run else np.arange(first, first + length)
                starts = np.add.outer(steps * stride, starts)
                is_one_run &= length == len(column[axis])
                stride *= len(column[axis])
            yield part, starts.ravel().tolist()
