"""Undoing an HDF5 dataset's filters outside h5py's lock, so that all cores can decompress."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.spec import HostArray
from residency.core.units import KIB
from residency.io.boxes import Box, cells, common, show, slices, within
from residency.io.library_locks import lock_for
from residency.io.regions import Backend, noting

_DEFLATE, _SHUFFLE = 1, 2
_IN_NUMCODECS = {3: "Fletcher32", 32001: "Blosc", 32015: "Zstd"}
#: HDF5 goes through smaller chunks faster than Python does.
_SMALLEST_CHUNK = 32 * KIB

Filter = Callable[[Any], Any]


class FilteredChunks(Backend):
    """What it cannot decode, such as a chunk that is unwritten or damaged, is left to h5py."""

    activity = None

    def __init__(self, plain: Backend, dataset: Any, filters: list[Filter]) -> None:
        super().__init__(plain.name, plain.spec)
        self._dataset, self._filters = dataset, filters
        self._chunk, self._stored = dataset.chunks, dataset.dtype

    @classmethod
    def of(cls, plain: Backend, dataset: Any) -> FilteredChunks | None:
        layout, h5py = dataset.id.get_create_plist(), sys.modules["h5py"]
        numbers = [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]
        filters = [_undoing(number, dataset.dtype.itemsize) for number in numbers]
        is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        if not (filters and all(filters) and is_plain):
            return None
        is_large = np.prod(dataset.chunks) * dataset.dtype.itemsize >= _SMALLEST_CHUNK
        return cls(plain, dataset, list(filter(None, filters))) if is_large else None

    def _read(self, box: Box, target: HostArray) -> None:
        for cell in cells(box, self._chunk, self.shape):
            part = common(cell, box)
            try:
                found = self._decoded(cell)[within(part, cell)]
            except Exception:
                with noting(f"reading the chunk {self.name}{show(cell)}"), lock_for(self._dataset):
                    found = self._dataset[slices(part)]
            np.copyto(target[within(part, box)], found)

    def _decoded(self, cell: Box) -> HostArray:
        with lock_for(self._dataset):
            skipped, content = self._dataset.id.read_direct_chunk(tuple(x.start for x in cell))
        for at, undo in reversed(list(enumerate(self._filters))):
            content = content if skipped >> at & 1 else undo(content)
        return np.frombuffer(content, self._stored).reshape(self._chunk)


def _undoing(number: int, itemsize: int) -> Filter | None:
    if number == _DEFLATE:
        return zlib.decompress
    if number == _SHUFFLE:
        return lambda content: np.stack([*np.frombuffer(content, "u1").reshape(itemsize, -1)], -1)
    if number not in _IN_NUMCODECS or importlib.util.find_spec("numcodecs") is None:
        return None
    decode: Filter = getattr(importlib.import_module("numcodecs"), _IN_NUMCODECS[number])().decode
    return decode
