"""Other libraries' arrays as backends. No library is imported here: its arrays come from users."""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import HostArray
from residency.io.boxes import (
    Box,
    common,
    size_of,
    slices,
    within,
)
from residency.io.hdf5_filters import FilteredChunks
from residency.io.library_locks import lock_for
from residency.io.memory import InMemory
from residency.io.missing_parts import check_open_files, hdf5_parts
from residency.io.raw_hdf5 import raw_bytes_of
from residency.io.regions import Backend, Region
from residency.io.sliced import Sliced
from residency.io.zarr_arrays import ZarrArray

#: Besides a few rows of them, for threads that run ahead.
_SPARE_BLOCKS = 32


def backend_of(name: str, array: Any, *, writing: bool = False) -> Backend:
    if isinstance(array, Region):
        return array.backend
    if isinstance(array, np.ndarray):
        return InMemory(name, array)
    kind = _Hdf5 if is_a(array, "h5py", "Dataset") else Sliced
    if type(array).__module__.startswith("xarray") and array.chunks:
        kind = _Blocks
    return (ZarrArray if is_a(array, "zarr", "Array") else kind)(name, array, writing)


class _Blocks(Sliced):
    """An xarray object over a Dask array, whose blocks may differ in length, as months do.

    A read takes whole blocks, and each is kept until all of it has been asked for.
    """

    def __init__(self, name: str, array: Any, writing: bool) -> None:
        super().__init__(name, array, writing)
        edges = (itertools.accumulate(lengths, initial=0) for lengths in array.chunks)
        self._sides = [list(itertools.starmap(range, itertools.pairwise(each))) for each in edges]
        self._held: dict[Box, tuple[HostArray, int]] = {}
        self._most = 3 * math.prod(sorted(map(len, self._sides))[:-1]) + _SPARE_BLOCKS

    def _read(self, box: Box, target: HostArray) -> None:
        touched = (
            [side for side in sides if max(side.start, own.start) < min(side.stop, own.stop)]
            for sides, own in zip(self._sides, box, strict=True)
        )
        with lock_for(self.origin):
            blocks = list(itertools.product(*touched))
            if lacking := [block for block in blocks if block not in self._held]:
                lazy = (self._array.data[slices(block)] for block in lacking)
                found = zip(lacking, sys.modules["dask"].compute(*lazy), strict=True)
                self._held |= {block: (self._checked(x, block), x.size) for block, x in found}
            for block in blocks:
                part, (array, left) = common(block, box), self._held.pop(block)
                np.copyto(target[within(part, box)], array[within(part, block)])
                if left > size_of(part):
                    self._held[block] = array, left - size_of(part)
            for block in list(self._held)[: -self._most]:
                del self._held[block]


class _Hdf5(Sliced):
    def __init__(self, name: str, array: Any, writing: bool) -> None:
        super().__init__(name, array, writing)
        with lock_for(array):
            self.places = hdf5_parts(name, array)
            self._files = {each.container for each in self.places if array.is_virtual}
            self.compression = "other" if array.id.get_create_plist().get_nfilters() else ""
        check_open_files(name, self._files)

    @functools.cached_property
    def _raw(self) -> Backend | None:
        if self.compression:
            return FilteredChunks.of(self, self._array)
        return raw_bytes_of(self.name, self._array) if hasattr(os, "preadv") else None

    def _read(self, box: Box, target: HostArray) -> None:
        with lock_for(self.origin):
            raw = self._raw
        if raw is not None:
            raw.read(box, target)
            if not self._array:  # Its descriptor may by now be another file's.
                raise InputError(f"The file of {self.name} was closed during the run.")
        elif box and target.flags.c_contiguous:
            with lock_for(self.origin):
                self._array.read_direct(target, slices(box))
        else:
            super()._read(box, target)
        check_open_files(self.name, self._files)  # Others may have been opened meanwhile.

    def _write(self, box: Box, source: HostArray) -> None:
        with lock_for(self.origin):
            self._array[slices(box)] = source
