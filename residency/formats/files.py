"""From a location to the reader, or the writer, of its format."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from residency.formats.drafts import Draft
from residency.formats.folders import FolderDraft, open_folder
from residency.formats.hdf5 import Hdf5Draft, open_hdf5
from residency.formats.locations import FORMATS, FileError, Kind, Location
from residency.formats.npy import NpyDraft, NpzDraft, open_npy, open_npz
from residency.formats.opening import Opening
from residency.formats.stores import ZarrDraft, open_zarr
from residency.formats.tiff import TiffDraft, open_tiff
from residency.storage.regions import Backend, Region

_FORMATS: dict[Kind, tuple[Callable[[Location, Opening], Backend], type[Draft]]] = {
    "npy": (open_npy, NpyDraft),
    "npz": (open_npz, NpzDraft),
    "HDF5": (open_hdf5, Hdf5Draft),
    "Zarr": (open_zarr, ZarrDraft),
    "TIFF": (open_tiff, TiffDraft),
    "TIFF folder": (open_folder, FolderDraft),
}


def open_input(location: Location, opening: Opening) -> Region:
    if not location.path.exists():
        raise FileError(f"{location.path} does not exist.\nCheck the name, and the current folder.")
    if location.inner and location.kind in ("npy", "TIFF folder"):
        raise FileError(f"{location.path} is one array, with no {location.inner!r} in it.")
    opening.paths.add(location.path)
    backend = _FORMATS[_kind(location)][0](location, opening)
    if location.kind in ("npy", "TIFF", "TIFF folder"):
        anywhere = replace(location, path=location.path.resolve())
        backend.reopening = str(anywhere.path), functools.partial(_opened_again, anywhere)
    return Region.of(backend)


def _opened_again(location: Location, stack: ExitStack) -> Backend:
    return open_input(location, stack.enter_context(Opening(None, reads=True))).backend


def draft_for(location: Location, *, merges: bool, force: bool) -> Draft:
    """It has yet to begin."""
    draft = _FORMATS[_kind(location)][1](location.path, merges=merges, force=force)
    path, folder = location.path, draft.target.parent
    if location.inner and not draft.holds_many:
        raise FileError(
            f"{path} can hold only one array, with no name.\nLeave out :{location.inner}"
        )
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise FileError(
            f"{path} cannot be made: {folder} is no folder that can be written to.\n"
            "Create it, or write elsewhere."
        )
    is_folder = location.kind in ("Zarr", "TIFF folder")
    if draft.existed and not (path.is_dir() if is_folder else path.is_file()):
        raise FileError(
            f"{path} exists, and is no {'folder' if is_folder else 'file'}.\nGive another name."
        )
    return draft


def _kind(location: Location) -> Kind:
    if location.kind is None:
        raise FileError(
            f"The format of {location.path} cannot be told from its name.\nUse {FORMATS}.\n"
            "In Python, a pipeline takes any array that can be sliced."
        )
    return location.kind
