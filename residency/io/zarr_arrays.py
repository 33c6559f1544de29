"""An array of zarr-python's as a backend."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from residency.core.namespaces import is_a
from residency.core.spec import HostArray
from residency.core.units import MIB
from residency.io.boxes import (
    Box,
    cells,
    common,
    show,
    slices,
    within,
)
from residency.io.missing_parts import check_zarr_chunks
from residency.io.regions import noting
from residency.io.sliced import Sliced, zarr_chunks
from residency.io.zarr_codecs import ChunkFiles, with_zarrs

_WORTH_A_CALL = 2 * MIB


class ZarrArray(Sliced):
    """When one of a call's chunks fails, Zarr's tasks for the others run on, with their buffers.

    So it gets copies. Only a call for one chunk, which ends up in a file, is over when it returns.
    So is any call of zarrs.
    """

    def __init__(self, name: str, array: Any, writing: bool) -> None:
        super().__init__(name, array, writing)
        store = getattr(array, "store", None)
        self._is_in_a_folder = is_a(store, "zarr.storage", "LocalStore")
        # A subclass may count, log or change what it stores.
        is_plain = self._is_in_a_folder and type(store).__name__ == "LocalStore"
        self._fast: Any = with_zarrs(array) if is_plain else None
        if self._fast is not None:  # It has threads of its own, and a call holds the GIL for long.
            self.read_factor = 4
        self._files = ChunkFiles.of(array) if is_plain else None
        self.frames = self._files.frames if self._files and self._files.is_zstd else None
        self.compression = "zstd" if self.frames else "other" if array.compressors else ""

    @functools.cached_property
    def _edges(self) -> list[HostArray]:
        sizes = zip(zarr_chunks(self._array, whole_shards=True), self.shape, strict=True)
        return [np.cumsum(n) if isinstance(n, tuple) else np.arange(n, end, n) for n, end in sizes]

    def _read(self, box: Box, target: HostArray) -> None:
        if self._is_in_a_folder:
            check_zarr_chunks(self._array, self._edges, box)
        try:
            if self._fast is None:
                super()._read(box, target)
            else:
                self._read_fast(box, target)
        except Exception:
            self._name_damage(box)
            raise

    def _read_fast(self, box: Box, target: HostArray) -> None:
        own = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        buffers = importlib.import_module("zarr.buffer").default_buffer_prototype().nd_buffer
        self._fast.get_basic_selection(slices(box), out=buffers.from_numpy_array(own))
        if own is not target:
            np.copyto(target, own)

    def _name_damage(self, box: Box) -> None:
        """Raise for the first chunk that cannot be read by itself."""
        cell = zarr_chunks(self._array, whole_shards=True) if self._is_in_a_folder else ()
        for part in cells(box, cell, self.shape) if set(map(type, cell)) == {int} else ():
            place = tuple(side.start // n for side, n in zip(part, cell, strict=True))
            key = self._array.metadata.encode_chunk_key(place)
            with noting(f"reading {self.name}{show(part)}, which is its chunk {key}"):
                self._array[slices(common(part, box))]

    def _write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        assert self._files is not None
        self._files.write(box, frames)

    def _write(self, box: Box, source: HostArray) -> None:
        storage_chunk = self.storage_chunk or self.shape
        is_large = math.prod(storage_chunk) * source.itemsize >= _WORTH_A_CALL
        array = self._array if self._fast is None else self._fast
        if box and is_large and self._is_in_a_folder:
            for cell in cells(box, storage_chunk, self.shape):
                content = source[within(part := common(box, cell), box)]
                if not (part == cell and self._files and self._files.encode(cell, content)):
                    array[slices(part)] = content
        elif self._fast is None:
            super()._write(box, source)
        else:
            self._fast[slices(box)] = source
