"""Whether writing one array could change another."""

from __future__ import annotations

import contextlib
import io
import math
import os
import stat
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.namespaces import is_a
from residency.core.spec import HostArray
from residency.core.trees import attributes_of
from residency.io.library_locks import lock_for
from residency.io.mappings import file_at, mapped
from residency.io.regions import Region
from residency.io.suitability import is_dask

_MOST_WORK = 100_000
_MOST_WRAPPERS = 8
_MOST_PARTS = 200


class _Place(NamedTuple):
    container: object
    """A file, a folder or an object."""
    part: object = None
    """A path inside it, or a range of its bytes. None for all of it."""


Footprint = list[HostArray | _Place]


def footprint(array: Any) -> Footprint:
    origin = array.backend.origin if isinstance(array, Region) else array
    with lock_for(origin):
        return list(_places(origin, 0))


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
        yield _Place(file_at(group.filepath()), f"{group.path.rstrip('/')}/{array.name}")
    elif is_a(array, "zarr", "Array"):
        yield _in_zarr(array)
        yield from _open_files(array.store)
    elif is_a(array, "pandas", "Series"):
        yield from _places(array.to_numpy(), depth + 1)
    elif is_dask(array):
        for inner in (getattr(each, "value", each) for each in _in_graph(array)):
            yield from _places(inner, depth + 1) if _size(inner) else ()
    elif depth < _MOST_WRAPPERS:
        yield from () if depth else _open_files(array)
        encoding = getattr(array, "encoding", None)
        if isinstance(encoding, dict) and isinstance(source := encoding.get("source"), str):
            yield _Place(file_at(source))
        for inner in attributes_of(array):
            if not isinstance(inner, type) and _size(inner) >= _size(array) > 0:
                yield from _places(inner, depth + 1)


def _open_files(holder: object) -> Iterator[_Place]:
    """The binary files that an object holds open, itself or through its nearest parts."""
    nearest, seen = deque([holder]), set[int]()
    while nearest and len(seen) < _MOST_PARTS:
        if id(part := nearest.popleft()) in seen or callable(part) or isinstance(part, ModuleType):
            continue
        seen.add(id(part))
        if isinstance(part, io.RawIOBase | io.BufferedIOBase):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG(os.fstat(part.fileno()).st_mode):
                    yield _Place(file_at(part.fileno()))
        elif not isinstance(part, io.IOBase):
            nearest.extend(
                each for each in attributes_of(part) if type(each).__module__ != "builtins"
            )


def _size(thing: Any) -> int:
    try:
        return int(math.prod(thing.shape))
    except Exception:  # Most attributes are no arrays, and a closed one may raise anything.
        return 0


def _mapped(array: HostArray) -> Iterator[_Place]:
    """Two mappings of one file share no addresses."""
    if array.size and (found := mapped(array)) is not None:
        low, high = (end - found.address + found.offset for end in byte_bounds(array))
        yield _Place(found.file, range(low, high))


def _in_graph(array: Any) -> Iterator[Any]:
    """A Dask array holds what it reads from in a layer of its own, or as a layer's argument."""
    for layer in array.dask.layers.values():
        if hasattr(layer, "indices"):
            yield from (argument for argument, _ in layer.indices)
        elif layer.is_materialized():
            yield from layer.values()


def _in_hdf5(dataset: Any) -> Iterator[_Place]:
    """A dataset may have several names, but it has one identity."""
    file = dataset.file.filename
    yield _Place(("HDF5", hash(dataset.id)))
    yield _Place(file_at(file), dataset.name)
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(file), part.file_name)
        yield _Place(
            file_at(file if part.file_name == "." else beside), f"/{part.dset_name.lstrip('/')}"
        )


def _in_zarr(array: Any) -> _Place:
    store = array.store
    if (root := getattr(store, "root", None) or getattr(store, "path", None)) is not None:
        return _Place(file_at(os.path.join(root, array.path).rstrip("/")))
    return _Place(str(store), array.path)
