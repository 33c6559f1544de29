"""Any array that can be sliced as a backend, with the chunks and the dtype that it really has."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import HostArray, Spec
from residency.io.boxes import (
    Box,
    Shape,
    flat_chunk,
    shape_of,
    show,
    slices,
    whole,
)
from residency.io.library_locks import lock_for
from residency.io.regions import Backend
from residency.io.suitability import objection_to_array

_PACKING = {"scale_factor", "add_offset", "_Unsigned"}


class Sliced(Backend):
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
        sizes = zip(zarr_chunks(array, whole_shards=writing), array.shape, strict=True)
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


def zarr_chunks(array: Any, *, whole_shards: bool) -> Any:
    """A length for each axis, or in a rectilinear grid, a tuple of them."""
    try:
        return (whole_shards and array.shards) or array.chunks
    except NotImplementedError:
        return array.write_chunk_sizes if whole_shards else array.read_chunk_sizes


def _holds(declared: np.dtype[Any], found: np.dtype[Any]) -> bool:
    return declared.kind == found.kind and np.can_cast(found, declared)
