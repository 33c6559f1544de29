"""A file, and perhaps a place inside it, as people type them."""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from residency.core.errors import FileError, ResidencyError, choices
from residency.core.namespaces import MissingLibraryError

Kind = Literal["npy", "npz", "HDF5", "netCDF", "Zarr", "TIFF", "FITS", "NIfTI", "MRC", "stack"]

#: The endings under which each format is read. It is written under those before the bar.
_ENDINGS: dict[Kind, str] = {
    "npy": ".npy",
    "npz": ".npz",
    "HDF5": ".h5 .hdf5 .hdf .he5 .nxs | .nx .nx5 .h5ad .mat .ims .emd .cxi .nwb .jld2 .loom",
    "netCDF": ".nc .nc4 | .cdf .nc3",
    "Zarr": ".zarr | .zarr.zip .ozx",
    "TIFF": ".tif .tiff .btf .tf2 .tf8 | .lsm .stk .svs .ndpi .scn .bif .qptiff .ptif .gtif .cog",
    "FITS": "| .fits .fit .fts .fits.gz .fit.gz .fts.gz .fz",
    "NIfTI": "| .nii .nii.gz",
    "MRC": "| .mrc .mrcs .map .rec .st .ali .ccp4 .mrc.gz .map.gz",
}
_KINDS = {end: kind for kind, ends in _ENDINGS.items() for end in re.findall(r"\.\S+", ends)}
WRITTEN = tuple(end for ends in _ENDINGS.values() for end in ends.partition("|")[0].split())
_ENDING = "|".join(map(re.escape, _KINDS))
_NAME = re.compile(rf"(.*?)({_ENDING})", re.IGNORECASE | re.DOTALL)
_WITH_INNER = re.compile(rf"(.+?(?:{_ENDING}))/?:(.*)", re.IGNORECASE | re.DOTALL)
_IN_A_STORE = re.compile(r"(.+?\.zarr)/(.+)", re.IGNORECASE | re.DOTALL)
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_EXTRAS = {
    "h5py": "hdf5",
    "tifffile": "tiff",
    "zarr": "zarr",
    "netCDF4": "netcdf",
    "xarray": "netcdf",
    "astropy": "fits",
    "nibabel": "nifti",
    "mrcfile": "mrc",
}


@dataclass(frozen=True, slots=True)
class Location:
    path: Path
    inner: str
    """Without slashes at its ends."""
    kind: Kind | None
    is_inside: bool = False
    """Whether it names a place inside the file, if only the root."""
    files: tuple[Path, ...] = ()
    """Those of a stack that was given as a list."""

    @classmethod
    def of(cls, place: str | os.PathLike[str], *, is_output: bool = False) -> Location:
        name, inner = _from_the_root(*_parted(os.path.expanduser(place)))
        path = Path(name)
        kind = kind_of(path)
        is_folder = kind != "Zarr" and (os.path.isdir(path) or name.endswith(os.sep))
        may_match = is_glob(path) and not (is_output and "*" not in name)
        if is_folder or (may_match and (kind or any(glob.iglob(name, recursive=True)))):
            kind = "stack"
        return cls(path, "/".join(filter(None, (inner or "").split("/"))), kind, inner is not None)

    @classmethod
    def of_list(cls, places: Sequence[str | os.PathLike[str]]) -> Location:
        parts = list(map(cls.of, places))
        if not parts:
            raise FileError("The list of files is empty.\nCheck the pattern that made it.")
        for part in (part for part in parts if part.inner != parts[0].inner):
            raise FileError(
                f"{part} and {parts[0]} name different places in their files.\n"
                "Name one place in all of them."
            )
        return replace(parts[0], kind="stack", files=tuple(part.path for part in parts))

    def __str__(self) -> str:
        lead = ":/" if self.kind in ("HDF5", "netCDF", "Zarr", "stack") else ":"
        text = f"{self.path}{lead}{self.inner}" if self.inner else str(self.path)
        return f"[{text}, ...]" if self.files else text

    def absolute(self) -> Location:
        """The same place, whatever the current folder becomes."""
        here = Path(glob.escape(os.getcwd()) if is_glob(self.path) else os.getcwd())
        return replace(self, path=here / self.path, files=tuple(map(Path.absolute, self.files)))

    def choose(self, names: Sequence[str], minor: Sequence[str] = ()) -> str:
        """The array that is meant. The `minor` ones, such as coordinates, only if no other is."""
        if self.inner in names:
            return self.inner
        under = [name for name in names if name.startswith(f"{self.inner}/") or not self.inner]
        under = [name for name in under if name not in minor] or under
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


def split_ending(name: str) -> tuple[str, str]:
    """A file's name without the ending that tells its format, and that ending."""
    return (match[1], match[2]) if (match := _NAME.fullmatch(name)) else (name, "")


def kind_of(path: Path) -> Kind | None:
    is_store = os.path.isdir(path) and is_zarr(path)
    return "Zarr" if is_store else _KINDS.get(split_ending(path.name)[1].lower())


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def _parted(text: str) -> tuple[str, str | None]:
    """The file's name, and the place inside it."""
    if not os.path.lexists(text):
        if match := _WITH_INNER.fullmatch(text):
            return match[1], match[2]
        for colon in re.finditer(":", text):
            name, inner = text[: colon.start()], text[colon.end() :]
            if os.path.exists(name) or (glob.has_magic(name) and inner.startswith("/")):
                return name, inner
    match = _IN_A_STORE.fullmatch(text)
    is_own_file = split_ending(text.rstrip("/"))[1]
    return (match[1], match[2]) if match and not is_own_file else (text, None)


def _from_the_root(name: str, inner: str | None) -> tuple[str, str | None]:
    """A place in a Zarr group is named from its store, whose metadata may speak of it."""
    root = path = Path(os.path.abspath(name))
    if is_zarr(path) or not (os.path.lexists(path) or split_ending(path.name)[1]):
        while root != root.parent and is_zarr(root.parent):
            root = root.parent
    if root == path:
        return name, inner
    shown = str(root) if os.path.isabs(name) else os.path.relpath(root)
    return shown, f"{path.relative_to(root).as_posix()}/{inner or ''}"


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / mark) for mark in _ZARR_MARKS)


def check_exists(path: Path) -> None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if re.match(r"\w\w+:/", str(path)):
            raise FileError(
                f"{str(path).replace(':/', '://', 1)} is a URL, and only local files are opened."
                "\nOpen it with its library, and pass the array."
            ) from None
        link = f" is a link to {os.readlink(path)}, which" if path.is_symlink() else ""
        raise FileError(
            f"{path}{link} does not exist.\nCheck the name, and the current folder."
        ) from None


def library(module: str, location: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        raise MissingLibraryError(
            f"{location} needs {name}, which is not installed.\n"
            f'Run: pip install {name}, or pip install "residency[{_EXTRAS[name]}]"'
        ) from error


@contextlib.contextmanager
def as_format(path: object, kind: str) -> Iterator[None]:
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
