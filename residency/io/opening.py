"""What the readers of all formats share."""

from __future__ import annotations

import functools
import gzip
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import HostArray, Spec
from residency.core.units import MIB
from residency.io.boxes import Box
from residency.io.flat import FlatFile
from residency.io.locations import Location, as_format, check_length
from residency.io.regions import Backend
from residency.io.scratch import ScratchFolder
from residency.io.suitability import objection_to_dtype

COPIED_AT_ONCE = 4 * MIB


class OpenFiles(ExitStack):
    """The files of one source, and how they are to be read."""

    def __init__(self, *, raw: bool, scratch: str | None, is_stacked: bool = False) -> None:
        super().__init__()
        self.raw, self.scratch, self.is_stacked = raw, scratch, is_stacked
        self.marker: Path | None = None
        """What changes when the array is replaced, if that is not the file that was named."""
        self.reopens = True
        """False if opening it again, as a cluster's tasks do, would unpack all of it again."""


def check_dtype(location: object, dtype: np.dtype[Any]) -> None:
    if fault := objection_to_dtype("", dtype):
        raise FileError(f"{location} {fault.splitlines()[0]}\nSave its numbers as a plain array.")


def flat_array(
    location: Location,
    files: OpenFiles,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    *,
    is_fortran: bool = False,
    packed: Callable[[], IO[bytes]] | None = None,
) -> Backend:
    """An array that lies behind a header. `packed` opens it, if it is in an archive."""
    check_dtype(location, dtype)
    name, needed = str(location), offset + Spec(shape, dtype).nbytes
    order = range(len(shape))[:: -1 if is_fortran else 1]
    if packed is None and location.path.suffix.lower() != ".gz":
        file = files.enter_context(location.path.open("rb", buffering=0))
        check_length(location, os.fstat(file.fileno()).st_size, needed)
        return FlatFile(name, file, shape, dtype, offset=offset, order=order)
    stream = files.enter_context((packed or functools.partial(gzip.open, location.path))())
    files.reopens, scratch = False, ScratchFolder(files.scratch)
    files.callback(scratch.close)
    unpacked = FlatFile(name, scratch.file(name, 0), shape, dtype, offset=offset, order=order)
    return _Unpacked(unpacked, stream, needed)


class _Unpacked(Backend):
    """The first read unpacks it to scratch. That checks its sum, and allows reads in any order."""

    activity = None

    def __init__(self, unpacked: FlatFile, stream: Any, nbytes: int) -> None:
        super().__init__(unpacked.name, unpacked.spec)
        self._unpacked, self._stream, self._nbytes = unpacked, stream, nbytes
        self.storage_chunk, self._lock = unpacked.storage_chunk, threading.Lock()
        self._is_ready = False

    def _read(self, box: Box, target: HostArray) -> None:
        with self._lock:
            if not self._is_ready:
                with open(self._unpacked.file.fileno(), "wb", closefd=False) as buffered:
                    buffered.seek(0)
                    self._stream.seek(0)
                    buffered.writelines(iter(self._next_bytes, b""))
                    check_length(self.name, buffered.tell(), self._nbytes)
                self._is_ready = True
        self._unpacked.read(box, target)

    def _next_bytes(self) -> bytes:
        with as_format(self.name, "compressed data"):
            return bytes(self._stream.read(COPIED_AT_ONCE))
