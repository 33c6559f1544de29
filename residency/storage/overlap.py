"""Whether writing one array could change another."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.spec import HostArray, storage_of
from residency.core.trees import attributes_of
from residency.storage.regions import Region
from residency.storage.suitability import is_a

_MOST_WORK = 100_000
_MOST_WRAPPERS = 8


class _Place(NamedTuple):
    container: object
    """A file, a folder or an object."""
    part: object = None
    """A path inside it, or a range of its bytes. None for all of it."""


Footprint = list[HostArray | _Place]


def footprint(array: Any) -> Footprint:
    return list(_places(array.backend.origin if isinstance(array, Region) else array, 0))


def overlap(one: Footprint, other: Footprint) -> bool:
    return any(_meet(a, b) for a in one for b in other)


def _meet(one: HostArray | _Place, other: HostArray | _Place) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        try:
            return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
        except np.exceptions.TooHardError:
            return True
    if not (isinstance(one, _Place) and isinstance(other, _Place)):
        return False
    a, b = one.part, other.part
    if isinstance(a, range) and isinstance(b, range):
        return one.container == other.container and max(a.start, b.start) < min(a.stop, b.stop)
    return one.container == other.container and (type(a) is not type(b) or a == b)


def _places(array: Any, depth: int) -> Iterator[HostArray | _Place]:
    if array is None:
        return
    if isinstance(array, np.ndarray):
        yield array
        yield from _mapped(array)
        return
    yield _Place(id(array))
    if is_a(array, "h5py", "Dataset"):
        yield from _in_hdf5(array)
    elif is_a(array, "netCDF4", "Variable"):
        group = array.group()
        yield _Place(_file(group.filepath()), f"{group.path.rstrip('/')}/{array.name}")
    elif is_a(array, "zarr", "Array"):
        yield _in_zarr(array)
    elif depth < _MOST_WRAPPERS:
        encoding = getattr(array, "encoding", None)
        if isinstance(encoding, dict) and isinstance(source := encoding.get("source"), str):
            yield _Place(_file(source))
        for inner in attributes_of(array):
            if not isinstance(inner, type) and _size(inner) >= _size(array) > 0:
                yield from _places(inner, depth + 1)


def _size(thing: Any) -> int:
    try:
        return int(math.prod(thing.shape))
    except Exception:  # Most attributes are no arrays, and a closed one may raise anything.
        return 0


def _mapped(array: HostArray) -> Iterator[_Place]:
    """Two mappings of one file share no addresses."""
    storage = storage_of(array)
    if isinstance(storage, np.memmap) and storage.filename is not None:
        low, high = (end - storage.ctypes.data + storage.offset for end in byte_bounds(array))
        yield _Place(_file(storage.filename), range(low, high))


def _in_hdf5(dataset: Any) -> Iterator[_Place]:
    """A dataset may have several names, but it has one identity."""
    file = dataset.file.filename
    yield _Place(("HDF5", hash(dataset.id)))
    yield _Place(_file(file), dataset.name)
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(file), part.file_name)
        yield _Place(
            _file(file if part.file_name == "." else beside), f"/{part.dset_name.lstrip('/')}"
        )


def _in_zarr(array: Any) -> _Place:
    store = array.store
    if (root := getattr(store, "root", None) or getattr(store, "path", None)) is not None:
        return _Place(_file(os.path.join(root, array.path).rstrip("/")))
    return _Place(str(store), array.path)


def _file(path: str | os.PathLike[str]) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.fspath(path)
    return status.st_dev, status.st_ino
