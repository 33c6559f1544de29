"""A file, and perhaps a place inside it, as people type them."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from residency.core.errors import ResidencyError, choices
from residency.core.namespaces import MissingLibraryError

Kind = Literal["npy", "npz", "HDF5", "Zarr", "TIFF", "TIFF folder"]

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
_KINDS: dict[str, Kind] = {
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5", ".nxs"), "HDF5"),
    ".zarr": "Zarr",
    **dict.fromkeys(TIFF_SUFFIXES, "TIFF"),
}
_SUFFIX = "|".join(map(re.escape, _KINDS))
_WITH_INNER = re.compile(rf"(.+?(?:{_SUFFIX}))/?:(.*)", re.IGNORECASE | re.DOTALL)
_IN_A_STORE = re.compile(r"(.+?\.zarr)/(.+)", re.IGNORECASE | re.DOTALL)
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_EXTRAS = {"h5py": "hdf5", "tifffile": "tiff", "zarr": "zarr"}
FORMATS = ".npy, .npz, HDF5 (file.h5:/path), .zarr, .tif, or a folder of TIFFs (folder/)"


class FileError(ResidencyError):
    """A file is missing or damaged, or is not of the kind that its name says."""


@dataclass(frozen=True, slots=True)
class Location:
    path: Path
    inner: str
    """Without slashes at its ends."""
    kind: Kind | None
    is_inside: bool = False
    """Whether it names a place inside the file, if only the root."""

    @classmethod
    def of(cls, text: str) -> Location:
        name, inner = _parted(os.path.expanduser(text))
        path = Path(name)
        kind = _KINDS.get(path.suffix.lower())
        if is_zarr(path):
            kind = "Zarr"
        elif kind in (None, "TIFF") and (os.path.isdir(path) or name.endswith(os.sep)):
            kind = "TIFF folder"
        return cls(path, "/".join(filter(None, (inner or "").split("/"))), kind, inner is not None)

    def __str__(self) -> str:
        lead = ":/" if self.kind in ("HDF5", "Zarr") else ":"
        return f"{self.path}{lead}{self.inner}" if self.inner else str(self.path)

    def choose(self, names: Sequence[str]) -> str:
        """The array that is meant, of those in the file."""
        if self.inner in names:
            return self.inner
        under = [name for name in names if name.startswith(f"{self.inner}/") or not self.inner]
        if len(under) == 1:
            return under[0]
        if not names:
            raise FileError(f"{self.path} holds no array.")
        if not under:
            raise FileError(
                f"{self.path} has no array {self.inner!r}.\n{choices(self.inner, names)}"
            )
        example = Location(self.path, under[0], self.kind)
        listed = ", ".join(under[:12]) + ", ..." * (len(under) > 12)
        raise FileError(f"{self} holds {len(under)} arrays: {listed}.\nName one, as in {example}")


def _parted(text: str) -> tuple[str, str | None]:
    """The file's name, and the place inside it."""
    store, colon, inner = text.partition(":")
    if not os.path.lexists(text):
        if match := _WITH_INNER.fullmatch(text):
            return match[1], match[2]
        if colon and is_zarr(Path(store)):
            return store, inner
    match = _IN_A_STORE.fullmatch(text)
    return (
        (match[1], match[2]) if match and Path(text).suffix.lower() not in _KINDS else (text, None)
    )


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / mark) for mark in _ZARR_MARKS)


def library(module: str, location: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingLibraryError(
            f"{location} needs {module}, which is not installed.\n"
            f'Run: pip install {module}, or pip install "residency[{_EXTRAS[module]}]"'
        ) from error


@contextlib.contextmanager
def as_format(path: Path, kind: str) -> Iterator[None]:
    """Each library has errors of its own for a file that it cannot make sense of."""
    try:
        yield
    except (ResidencyError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise FileError(
            f"{path} cannot be read as {kind}: {error}\n"
            "It is cut short, damaged, in use, or of another format than its name says."
        ) from error


def check_length(path: object, has: int, needs: int) -> None:
    if has < needs:
        raise FileError(
            f"{path} is cut short: it has {has:,} bytes, and its header calls for {needs:,}.\n"
            "Copy or download it again."
        )
