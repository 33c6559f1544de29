"""Other libraries' arrays as backends. No library is imported here: its arrays come from users."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import os
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import HostArray, Spec
from residency.core.units import MIB
from residency.io.boxes import (
    Box,
    Shape,
    cells,
    common,
    flat_chunk,
    shape_of,
    show,
    size_of,
    slices,
    whole,
    within,
)
from residency.io.hdf5_filters import FilteredChunks
from residency.io.library_locks import lock_for
from residency.io.memory import InMemory
from residency.io.missing_parts import check_open_files, check_zarr_chunks, hdf5_parts
from residency.io.raw_hdf5 import raw_bytes_of
from residency.io.regions import Backend, Region, noting
from residency.io.suitability import objection_to_array
from residency.io.zarr_codecs import ZstdLayout, with_zarrs

_PACKING = {"scale_factor", "add_offset", "_Unsigned"}
_WORTH_A_CALL = 2 * MIB
#: Besides a few rows of them, for threads that run ahead.
_SPARE_BLOCKS = 32


def backend_of(name: str, array: Any, *, writing: bool = False) -> Backend:
    if isinstance(array, Region):
        return array.backend
    if isinstance(array, np.ndarray):
        return InMemory(name, array)
    kind = _Hdf5 if is_a(array, "h5py", "Dataset") else _Sliced
    if type(array).__module__.startswith("xarray") and array.chunks:
        kind = _Blocks
    return (_Zarr if is_a(array, "zarr", "Array") else kind)(name, array, writing)


class _Sliced(Backend):
    """Anything that can be sliced."""

    def __init__(self, name: str, array: Any, writing: bool) -> None:
        self.origin = array
        self._array = array.variable if is_a(array, "xarray", "DataArray") else array
        with lock_for(self.origin):
            super().__init__(name, Spec(array.shape, _dtype_of(array)))
            chunks = _chunks_of(array, writing)
        if isinstance(chunks, tuple):
            self.storage_chunk, self.is_chunked = chunks, True
        elif chunks == "contiguous":
            self.storage_chunk = flat_chunk(self.spec, range(self.spec.ndim))

    def _read(self, box: Box, target: HostArray) -> None:
        with lock_for(self.origin):  # What it gives may be a buffer that its next read refills.
            chunk = self._array[self._index(box)]
            np.copyto(target, self._checked(chunk, box))

    def _write(self, box: Box, source: HostArray) -> None:
        own = source.copy()  # It may keep what it is given.
        with lock_for(self.origin):
            self._array[self._index(box)] = own

    def _index(self, box: Box) -> Any:
        """As plain as can be, since some arrays are sliced along their first axis only."""
        index, everything = slices(box), whole(self.shape)
        while len(index) > 1 and box[len(index) - 1] == everything[len(index) - 1]:
            index = index[:-1]
        return index[0] if len(index) == 1 else index

    def _checked(self, chunk: Any, box: Box) -> HostArray:
        name, array = self.name, np.asanyarray(chunk)
        masks = (getattr(each, "mask", None) for each in (chunk, array))
        if any(isinstance(mask, np.ndarray | np.bool_) and mask.any() for mask in masks):
            raise InputError(
                f"{name} has masked elements in {show(box)}, and its mask would be lost.\n"
                f"Fill them, as in {name}[:].filled(np.nan), or open the file with xarray, which "
                "fills them as it reads. For a netCDF variable's stored numbers, call "
                f"{name}.set_auto_mask(False)."
            )
        array = array.data if isinstance(array, np.ma.MaskedArray) else array
        if objection := objection_to_array(name, array):
            raise InputError(f"A chunk of {name} {objection}")
        if array.shape != shape_of(box) or not _holds(self.spec.dtype, array.dtype):
            raise InputError(
                f"{name} says that it is {self.spec}, but {name}{show(box)} gave {Spec.of(array)}."
                "\nIt may be cut short. If not, mend its shape or dtype, or pass a NumPy array."
            )
        return array


class _Blocks(_Sliced):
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


class _Hdf5(_Sliced):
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


class _Zarr(_Sliced):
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
        self._layout = ZstdLayout.of(array) if is_plain else None
        self.frames = self._layout.frames if self._layout else None
        self.compression = "zstd" if self._layout else "other" if array.compressors else ""

    @functools.cached_property
    def _edges(self) -> list[HostArray]:
        sizes = zip(_zarr_chunks(self._array, whole_shards=True), self.shape, strict=True)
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
        cell = _zarr_chunks(self._array, whole_shards=True) if self._is_in_a_folder else ()
        for part in cells(box, cell, self.shape) if set(map(type, cell)) == {int} else ():
            place = tuple(side.start // n for side, n in zip(part, cell, strict=True))
            key = self._array.metadata.encode_chunk_key(place)
            with noting(f"reading {self.name}{show(part)}, which is its chunk {key}"):
                self._array[slices(common(part, box))]

    def _write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        assert self._layout is not None
        self._layout.write(box, frames)

    def _write(self, box: Box, source: HostArray) -> None:
        storage_chunk = self.storage_chunk or self.shape
        is_large = math.prod(storage_chunk) * source.itemsize >= _WORTH_A_CALL
        array = self._array if self._fast is None else self._fast
        if box and is_large and self._is_in_a_folder:
            for cell in cells(box, storage_chunk, self.shape):
                content = source[within(part := common(box, cell), box)]
                if not (part == cell and self._layout and self._layout.encode(cell, content)):
                    array[slices(part)] = content
        elif self._fast is None:
            super()._write(box, source)
        else:
            self._fast[slices(box)] = source


def _dtype_of(array: Any) -> Any:
    """Some give the dtype that is stored, and unpack it as they read."""
    if is_packed(array):
        return np.asanyarray(array[(slice(0, 0),) * array.ndim]).dtype
    if type(array).__module__.startswith(("astropy.io.fits", "nibabel")) and all(array.shape):
        return array[(slice(0, 1),) * len(array.shape)].dtype
    return array.dtype


def is_packed(array: Any) -> bool:
    is_netcdf = is_a(array, "netCDF4", "Variable")
    return bool(is_netcdf and array.scale and _PACKING & set(array.ncattrs()))


def _chunks_of(array: Any, writing: bool) -> Shape | str | None:
    if is_a(array, "zarr", "Array"):
        # Two threads must not write to one chunk, so an axis of unlike ones is written whole.
        sizes = zip(_zarr_chunks(array, whole_shards=writing), array.shape, strict=True)
        chunks: Any = [end if writing and isinstance(n, tuple) else n for n, end in sizes]
    else:
        chunks = (writing and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    if is_a(array, "netCDF4", "Variable"):
        chunks = array.chunking() or "contiguous"
    elif is_a(array, "h5py", "Dataset"):
        chunks = chunks or "contiguous"
    elif not chunks and type(array).__module__.startswith("xarray"):
        preferred = array.encoding.get("preferred_chunks")
        chunks = preferred and [preferred.get(name, 1) for name in array.dims]
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return chunks if isinstance(chunks, str) else None
    lengths: list[Any] = [max(n, default=1) if isinstance(n, tuple) else n for n in chunks]
    is_grid = bool(lengths) and all(isinstance(n, Integral) and int(n) > 0 for n in lengths)
    return tuple(map(int, lengths)) if is_grid else None


def _zarr_chunks(array: Any, *, whole_shards: bool) -> Any:
    """A length for each axis, or in a rectilinear grid, a tuple of them."""
    try:
        return (whole_shards and array.shards) or array.chunks
    except NotImplementedError:
        return array.write_chunk_sizes if whole_shards else array.read_chunk_sizes


def _holds(declared: np.dtype[Any], found: np.dtype[Any]) -> bool:
    return declared.kind == found.kind and np.can_cast(found, declared)
