"""From a location to the reader, or the writer, of its format."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from residency.io.atomic import AtomicOutput
from residency.io.formats.hdf5 import Hdf5Output, open_hdf5
from residency.io.formats.npy import NpyOutput, NpzOutput, open_npy, open_npz
from residency.io.formats.stacks import FolderOutput, open_folder
from residency.io.formats.tiff import TiffOutput, open_tiff
from residency.io.formats.zarr import ZarrOutput, open_zarr
from residency.io.locations import FORMATS, FileError, Kind, Location
from residency.io.opening import OpenFiles
from residency.io.regions import Backend, Region

_FORMATS: dict[Kind, tuple[Callable[[Location, OpenFiles], Backend], type[AtomicOutput]]] = {
    "npy": (open_npy, NpyOutput),
    "npz": (open_npz, NpzOutput),
    "HDF5": (open_hdf5, Hdf5Output),
    "Zarr": (open_zarr, ZarrOutput),
    "TIFF": (open_tiff, TiffOutput),
    "TIFF folder": (open_folder, FolderOutput),
}


def open_input(location: Location, opening: OpenFiles) -> Region:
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
    return open_input(location, stack.enter_context(OpenFiles(None, reads=True))).backend


def output_for(location: Location, *, merges: bool, force: bool) -> AtomicOutput:
    """It has yet to begin."""
    output = _FORMATS[_kind(location)][1](location.path, merges=merges, force=force)
    path, folder = location.path, output.target.parent
    if location.inner and not output.holds_many:
        raise FileError(
            f"{path} can hold only one array, with no name.\nLeave out :{location.inner}"
        )
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise FileError(
            f"{path} cannot be made: {folder} is no folder that can be written to.\n"
            "Create it, or write elsewhere."
        )
    is_folder = location.kind in ("Zarr", "TIFF folder")
    if output.existed and not (path.is_dir() if is_folder else path.is_file()):
        raise FileError(
            f"{path} exists, and is no {'folder' if is_folder else 'file'}.\nGive another name."
        )
    return output


def _kind(location: Location) -> Kind:
    if location.kind is None:
        raise FileError(
            f"The format of {location.path} cannot be told from its name.\nUse {FORMATS}.\n"
            "In Python, a pipeline takes any array that can be sliced."
        )
    return location.kind
