"""The file, if any, from which an array is mapped."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from residency.core.spec import HostArray, storage_of


class Mapped(NamedTuple):
    mapping: mmap.mmap
    address: int
    file: object
    """Equal for two mappings of one file."""
    offset: int
    """Of the mapping's start in that file."""
    is_shared: bool
    """False if changes stay in this process."""


def is_mapped(array: HostArray) -> bool:
    return _mapping_of(array) is not None


def mapped(array: HostArray) -> Mapped | None:
    if (mapping := _mapping_of(array)) is None:
        return None
    address, storage = np.frombuffer(mapping, np.uint8).ctypes.data, storage_of(array)
    if isinstance(storage, np.memmap) and storage.filename and os.path.exists(storage.filename):
        offset = storage.offset - (storage.ctypes.data - address)
        return Mapped(mapping, address, file_at(storage.filename), offset, storage.mode != "c")
    if (found := _as_the_system_has_it(address)) is None:
        return None
    path, identity, offset, is_shared = found
    file = file_at(path) if os.path.exists(path) else identity
    return Mapped(mapping, address, file, offset, is_shared)


def place_in_file(array: HostArray) -> tuple[str, int] | None:
    """The file that holds just what the array does, and where its first element lies there."""
    mapping = _mapping_of(array) if array.size else None
    if mapping is None or (found := _as_the_system_has_it(array.ctypes.data)) is None:
        return None
    path, _, offset, is_shared = found
    if not (is_shared and os.path.isfile(path)):
        return None
    with contextlib.suppress(OSError):  # Another machine sees only what has been written out.
        mapping.flush()
    return path, offset


def _as_the_system_has_it(address: int) -> tuple[str, object, int, bool] | None:
    """The path, identity and offset of the file at an address, and whether changes reach it."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text(errors="surrogateescape").splitlines() if maps.exists() else ():
        span, access, start, device, inode, *path = line.split(maxsplit=5)
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address < high and path:
            return path[0], (device, inode), int(start, 16) + address - low, "s" in access
    return None


def file_at(path: int | str | os.PathLike[str]) -> object:
    """Equal for all names of one file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return str(path)
    return status.st_dev, status.st_ino


def _mapping_of(array: HostArray) -> mmap.mmap | None:
    base: object = storage_of(array).base
    base = base.obj if isinstance(base, memoryview) else base
    return base if isinstance(base, mmap.mmap) else None
