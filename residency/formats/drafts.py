"""Output under a temporary name, which takes the real one only when it is complete."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from residency.core.spec import Spec
from residency.core.units import format_bytes
from residency.formats.locations import FileError
from residency.storage.regions import Backend


class Draft:
    """One output file or folder. It is made inside a new folder beside its target."""

    holds_many = False
    #: The name of a lone result inside it.
    lone = ""

    def __init__(self, target: Path, *, merges: bool) -> None:
        """With `merges`, the other arrays in the old file stay."""
        self.shown, self.target = target, target.resolve()
        self.existed = self.target.exists()
        self.merges = merges and self.existed
        self._folder: Path | None = None

    @property
    def path(self) -> Path:
        assert self._folder is not None
        return self._folder / "new" / self.target.name

    def begin(self) -> None:
        self._folder = Path(
            tempfile.mkdtemp("", f"{self.target.name[:48]}.partial-", self.target.parent)
        )
        self.path.parent.mkdir()

    def check(self, inner: str, spec: Spec) -> None:
        """Raise if such an array cannot go there."""
        self.check_space(spec.nbytes)

    def check_space(self, nbytes: int) -> None:
        if (free := shutil.disk_usage(self.target.parent).free) < nbytes:
            raise FileError(
                f"{self.shown} needs {format_bytes(nbytes)}, and its disk has {format_bytes(free)} "
                "free.\nFree some space, or write elsewhere. The old file stays until the end."
            )

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        """An array in it, which will be written along `axis`."""
        raise NotImplementedError

    def complete(self) -> None:
        """Finish it, still under its temporary name."""

    def secure(self) -> None:
        """Before the old data is given up, have the new on the disk itself."""
        for path in [self.path, *self.path.rglob("*")] if self.existed else ():
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())

    def commit(self) -> None:
        if not self.existed and self.target.exists():
            kept, self._folder = self.path, None
            raise FileError(f"{self.shown} appeared during the run.\nThe result is in {kept}")
        self.replace(self.path, self.target)

    def replace(self, new: Path, old: Path) -> None:
        """A folder takes two renames, between which the old one is whole, in the draft's."""
        if old.exists():
            shutil.copymode(old, new)
        if not old.is_dir():
            new.replace(old)
            return
        aside = Path(tempfile.mkdtemp(prefix="old-", dir=self._folder)) / old.name
        old.rename(aside)
        try:
            new.rename(old)
        except OSError:
            folder, self._folder = self._folder, None  # If this fails too, it must stay.
            aside.rename(old)
            self._folder = folder
            raise

    def discard(self) -> None:
        """Remove whatever is left. A library's own threads may still be adding to it."""
        for _ in range(100):
            if self._folder is None or not self._folder.exists():
                return
            shutil.rmtree(self._folder, ignore_errors=True)


def reserved(path: Path, nbytes: int) -> IO[bytes]:
    """A file opened for writing, with its space set aside if its file system can do that.

    Writing is then faster. Where it cannot, `os.posix_fallocate` would write the file twice.
    """
    file = path.open("r+b", buffering=0)
    if sys.platform == "linux":
        ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    return file
