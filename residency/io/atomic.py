"""Output under a temporary name, which takes the real one only when it is complete."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from residency.core.errors import FileError
from residency.core.spec import Spec
from residency.core.units import format_bytes
from residency.io.dimensions import Dimensions, Group
from residency.io.regions import Backend, Compression


class AtomicOutput:
    """One output file or folder. It is made inside a new folder beside its target."""

    compression: Compression = ""
    """That of a new array in it."""
    holds_many = False
    #: Whether even a lone result needs a name inside it.
    needs_names = False

    def __init__(self, target: Path, *, merges: bool, overwrite: bool) -> None:
        """With `merges`, the other arrays in the old file stay."""
        self.shown, self.target = target, target.resolve()
        self._overwrite, self._may_merge, self._stamp = overwrite, merges, stamp_of(self.target)
        self.existed = self._stamp is not None
        self.merges = merges and self.existed
        self.inners: set[str] = set()
        """The places of all results in it."""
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

    def check_holds_only(self, belongs: Callable[[Path], bool], what: str) -> None:
        """Refuse to replace a folder with anything else in it."""
        for path in sorted(self.target.iterdir()):
            if not (belongs(path) or path.name.startswith(("._", ".DS_Store"))):
                raise FileError(
                    f"{self.shown} holds {path.name}, which would be lost.\n"
                    f"Give a new folder, or one with nothing but {what}."
                )

    def with_results(self, groups: dict[str, Group]) -> dict[str, Group]:
        """These groups of the file, with the names that its results take."""
        for parts in (inner.split("/") for inner in self.inners if inner):
            for depth, name in enumerate(parts):
                groups.setdefault("/".join(parts[:depth]), {})[name] = None
        return groups

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        """An array in it, which will be written along `axis`."""
        raise NotImplementedError

    def complete(self) -> None:
        """Finish it, still under its temporary name."""

    def catch_up(self) -> None:
        """Take in what another run has put in its place since this one began."""
        if (stamp := stamp_of(self.target)) in (self._stamp, None):
            return
        folder, ours = self._folder, self.path
        try:
            if not self._overwrite:
                raise FileError(f"{self.shown} appeared during the run.")
            self._stamp, self.existed = stamp, True
            if self._may_merge:
                ours = ours.rename(ours.parent.with_name(f"result{ours.suffix}"))
                self.merge_again(ours)
        except Exception as error:
            self._folder = None
            error.add_note(f"The result is kept in {ours}. Remove {folder} afterwards.")
            raise

    def merge_again(self, ours: Path) -> None:
        """Make the output anew, from the file now in its place and the results in `ours`."""
        raise NotImplementedError

    def secure(self) -> None:
        """Before the old data is given up, have the new on the disk itself."""
        for path in [self.path, *self.path.rglob("*")] if self.existed else ():
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def commit(self) -> None:
        self.replace(self.path, self.target)

    def replace(self, new: Path, old: Path) -> None:
        """A folder takes two renames, between which the old one is whole, in the output's."""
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


def stamp_of(path: Path) -> object:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Runs that finish in one folder take turns, where its file system has locks."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def reserved(path: Path, nbytes: int) -> IO[bytes]:
    """A file opened for writing, with its space set aside if its file system can do that.

    Writing is then faster. Where it cannot, `os.posix_fallocate` would write the file twice.
    """
    file = path.open("r+b", buffering=0)
    if sys.platform == "linux":
        ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    return file
