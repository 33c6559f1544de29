"""Scratch files. They have no name, so the system removes them however the process ends."""

from __future__ import annotations

import errno
import functools
import logging
import os
import shutil
import tempfile
import weakref
from typing import IO

import psutil

from residency.core.spec import Spec
from residency.core.units import format_bytes
from residency.io.boxes import Shape
from residency.io.flat import FlatFile
from residency.io.regions import noting

_ON_DISK = "/var/tmp"

_log = logging.getLogger("residency")


class ScratchFolder:
    """Each of its files goes when its array does, or at the latest on `close`."""

    def __init__(self, path: str | None) -> None:
        self._chosen = path
        self._files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

    @functools.cached_property
    def path(self) -> str:
        """By default the temporary folder, unless nobody chose that and it lies in memory."""
        if self._chosen:
            return self._chosen
        folder = tempfile.gettempdir()
        in_memory = (p.mountpoint for p in psutil.disk_partitions(all=True) if p.fstype == "tmpfs")
        is_avoided = "TMPDIR" not in os.environ and folder in in_memory
        return _ON_DISK if is_avoided and os.access(_ON_DISK, os.W_OK) else folder

    def file(self, name: str, nbytes: int) -> IO[bytes]:
        _log.info("%s goes to scratch, in %s.", name, self.path)
        with noting(f"making a scratch file for {name}"):
            if (free := shutil.disk_usage(self.path).free) < nbytes:
                raise OSError(
                    errno.ENOSPC,
                    f"{name} needs {format_bytes(nbytes)} of scratch, and {self.path} has "
                    f"{format_bytes(free)} free.\nChoose another folder with the option scratch.",
                )
            file = tempfile.TemporaryFile(dir=self.path, buffering=0)  # noqa: SIM115
        self._files.add(file)
        return file

    def array(self, name: str, spec: Spec, axis: int, column: Shape | None = None) -> FlatFile:
        """An array that is quick to go through along `axis`, and also a column at a time."""
        order = sorted(range(spec.ndim), key=lambda each: each != axis)
        column = column and (*column[:axis], spec.shape[axis], *column[axis + 1 :])
        label, file = f"the scratch file in {self.path} for {name}", self.file(name, spec.nbytes)
        return FlatFile(label, file, spec.shape, spec.dtype, order=order, column=column)

    def close(self) -> None:
        for file in list(self._files):
            file.close()
