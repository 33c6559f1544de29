"""Whether writing one array could change another."""

from __future__ import annotations

import contextlib
import inspect
import io
import math
import os
import pickle
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.namespaces import is_a
from residency.core.spec import HostArray
from residency.core.trees import attributes_of
from residency.io.library_locks import lock_for
from residency.io.mappings import file_at, mapped
from residency.io.missing_parts import hdf5_parts
from residency.io.regions import Place, Region
from residency.io.suitability import is_dask

_MOST_WORK = 100_000
_MOST_WRAPPERS = 8
_MOST_PARTS = 200
#: Whose arrays have a full footprint, and whose functions read only what they are given.
_KNOWN_ARRAYS = ("numpy", "h5py", "netCDF4", "zarr", "xarray", "residency")
_KNOWN_FUNCTIONS = ("builtins", "_operator", "collections", "dask", "functools", "toolz")


Footprint = list[HostArray | Place]


def footprint(array: Any) -> Footprint:
    origin = array.backend.origin if isinstance(array, Region) else array
    with lock_for(origin):
        return [*(array.backend.places if isinstance(array, Region) else ()), *_places(origin, 0)]


def is_opaque(array: Any) -> bool:
    """Whether it is a Dask array whose tasks could read more than its footprint shows."""
    origin = array.backend.origin if isinstance(array, Region) else array
    return is_dask(origin) and _Graph(origin).is_opaque


def overlap(one: Footprint, other: Footprint) -> bool:
    return any(_meet(a, b) for a in one for b in other)


def _meet(one: HostArray | Place, other: HostArray | Place) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        try:
            return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
        except np.exceptions.TooHardError:
            return True
    if not (isinstance(one, Place) and isinstance(other, Place)):
        return False
    a, b = one.part, other.part
    if isinstance(a, range) and isinstance(b, range):
        return one.container == other.container and max(a.start, b.start) < min(a.stop, b.stop)
    return one.container == other.container and (type(a) is not type(b) or a == b)


def _places(array: Any, depth: int) -> Iterator[HostArray | Place]:
    if array is None:
        return
    if isinstance(array, np.ndarray):
        yield array
        yield from _mapped(array)
        return
    yield Place(id(array))
    if is_a(array, "h5py", "Dataset"):
        yield from _in_hdf5(array)
        yield from hdf5_parts(array.name, array) if depth else ()
    elif is_a(array, "netCDF4", "Variable"):
        group = array.group()
        yield Place.in_file(group.filepath(), f"{group.path.rstrip('/')}/{array.name}")
    elif is_a(array, "zarr", "Array"):
        yield _in_zarr(array)
        yield from _open_files(array.store)
    elif is_a(array, "pandas", "Series"):
        yield from _places(array.to_numpy(), depth + 1)
    elif is_dask(array):
        for inner in _Graph(array).arrays:
            yield from _places(inner, depth + 1)
    elif isinstance(array, Region):
        yield from footprint(array)
    elif depth < _MOST_WRAPPERS:
        yield from () if depth else _open_files(array)
        encoding = getattr(array, "encoding", None)
        source = getattr(getattr(array, "datastore", None), "_filename", None)  # xarray's
        if isinstance(source := encoding.get("source") if type(encoding) is dict else source, str):
            yield Place(file_at(source), holder=Path(source).resolve())
        for inner in attributes_of(array):
            if not isinstance(inner, type) and _size(inner) >= _size(array) > 0:
                yield from _places(inner, depth + 1)


def _open_files(holder: object) -> Iterator[Place]:
    """The binary files that an object holds open, itself or through its nearest parts."""
    nearest, seen = deque([holder]), set[int]()
    while nearest and len(seen) < _MOST_PARTS:
        if id(part := nearest.popleft()) in seen or callable(part) or isinstance(part, ModuleType):
            continue
        seen.add(id(part))
        if isinstance(part, io.RawIOBase | io.BufferedIOBase):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG(os.fstat(part.fileno()).st_mode):
                    yield Place(file_at(part.fileno()))
        elif not isinstance(part, io.IOBase):
            nearest.extend(
                each for each in attributes_of(part) if type(each).__module__ != "builtins"
            )


def _size(thing: Any) -> int:
    try:
        return int(math.prod(thing.shape))
    except Exception:  # Most attributes are no arrays, and a closed one may raise anything.
        return 0


def _mapped(array: HostArray) -> Iterator[Place]:
    """Two mappings of one file share no addresses."""
    if array.size and (found := mapped(array)) is not None:
        low, high = (end - found.address + found.offset for end in byte_bounds(array))
        yield Place(found.file, range(low, high))


class _Graph(pickle.Pickler):
    """The arrays and functions in a Dask array's graph. Pickle's walk finds them in any layer."""

    def __init__(self, array: Any) -> None:
        super().__init__(io.BytesIO())
        self.arrays: list[Any] = []
        self.is_opaque = False
        for layer in array.dask.layers.values():
            try:
                self.dump(layer)
            except Exception:  # It holds something that cannot be looked into.
                self.is_opaque = True

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in (str, int, tuple, list, dict):
            return None
        if not isinstance(thing, type | np.generic) and _size(thing):
            self.arrays.append(thing)
            self.is_opaque |= _library(type(thing)) not in _KNOWN_ARRAYS
        elif isinstance(thing, type) or inspect.isroutine(thing):
            is_on_arrays = hasattr(thing, "_implementation") or thing in (
                np.ndarray,
                *np.ScalarType,
            )
            self.is_opaque |= not (is_on_arrays or _library(thing) in _KNOWN_FUNCTIONS)
        elif not (isinstance(thing, np.ufunc | np.dtype | np.generic) or hasattr(thing, "acquire")):
            return None
        return "seen"


def _library(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _in_hdf5(dataset: Any) -> Iterator[Place]:
    """A dataset may have several names, but it has one identity."""
    yield Place(("HDF5", hash(dataset.id)))
    yield Place.in_file(dataset.file.filename, dataset.name or "")


def _in_zarr(array: Any) -> Place:
    store = array.store
    if (root := getattr(store, "root", None) or getattr(store, "path", None)) is not None:
        return Place.in_file(os.path.join(root, array.path))
    return Place(str(store), array.path)
