"""From a location to the reader, or the writer, of its format."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from residency.core.errors import FileError
from residency.core.namespaces import is_a
from residency.io.atomic import AtomicOutput
from residency.io.dimensions import Dimensions
from residency.io.formats.fits import open_fits
from residency.io.formats.hdf5 import hdf5_dimensions, open_hdf5
from residency.io.formats.hdf5_output import Hdf5Output
from residency.io.formats.mrc import open_mrc
from residency.io.formats.netcdf import netcdf_dimensions, open_netcdf
from residency.io.formats.netcdf_output import NetcdfOutput
from residency.io.formats.nifti import open_nifti
from residency.io.formats.npy import NpyOutput, NpzOutput, open_npy, open_npz
from residency.io.formats.series import files_of
from residency.io.formats.stacks import open_stack
from residency.io.formats.tiff import open_tiff
from residency.io.formats.tiff_output import FolderOutput, TiffOutput
from residency.io.formats.zarr import open_zarr, zarr_dimensions
from residency.io.formats.zarr_output import OmeZarrOutput, ZarrOutput
from residency.io.locations import WRITTEN, Kind, Location, check_exists, is_zarr
from residency.io.opening import OpenFiles
from residency.io.regions import Backend, Place

_READERS: dict[Kind | None, Callable[[Location, OpenFiles], Backend]] = {
    "npy": open_npy,
    "npz": open_npz,
    "HDF5": open_hdf5,
    "netCDF": open_netcdf,
    "Zarr": open_zarr,
    "TIFF": open_tiff,
    "FITS": open_fits,
    "NIfTI": open_nifti,
    "MRC": open_mrc,
}
_WRITERS: dict[Kind | None, type[AtomicOutput]] = {
    "npy": NpyOutput,
    "npz": NpzOutput,
    "HDF5": Hdf5Output,
    "netCDF": NetcdfOutput,
    "Zarr": ZarrOutput,
    "TIFF": TiffOutput,
    "stack": FolderOutput,
}
_FOREIGN: dict[tuple[str, str], Callable[[Any], Dimensions]] = {
    ("h5py", "Dataset"): hdf5_dimensions,
    ("netCDF4", "Variable"): netcdf_dimensions,
    ("zarr", "Array"): zarr_dimensions,
}


def open_input(location: Location, files: OpenFiles) -> Backend:
    """Its files close with `files`, or when nothing refers to the backend any more."""
    with ExitStack() as unless_opened:
        unless_opened.enter_context(files)
        backend = _opened(location, files)
        unless_opened.pop_all()
    weakref.finalize(backend, files.close)
    return backend


def _opened(location: Location, files: OpenFiles) -> Backend:
    if location.kind == "stack":
        opener = functools.partial(_opened_alone, raw=files.raw, is_stacked=True)
        return open_stack(location, location.files or files_of(location.path), opener)
    check_exists(location.path)
    if location.kind is None:
        raise FileError(
            f"The format of {location.path} cannot be told from its name.\nGive it the usual "
            "ending: .npy, .npz, .h5, .nc, .zarr, .tif, .fits, .nii or .mrc. In Python, you can "
            "also open it with its library, and pass the array."
        )
    if location.inner and location.kind in ("npy", "NIfTI", "MRC"):
        raise FileError(f"{location.path} is one array, with no {location.inner!r} in it.")
    backend = _READERS[location.kind](location, files)
    backend.places = backend.places or [Place.in_file(location.path)]
    if files.reopens:
        again = functools.partial(_opened_alone, location.absolute(), raw=files.raw)
        backend.reopening = str((files.marker or location.path).absolute()), again
    return backend


def _opened_alone(
    location: Location, stack: ExitStack | None = None, *, raw: bool, is_stacked: bool = False
) -> Backend:
    files = OpenFiles(raw=raw, scratch=None, is_stacked=is_stacked)
    return open_input(location, stack.enter_context(files) if stack else files)


def dimensions_of(backend: Backend) -> Dimensions | None:
    if backend.dimensions is not None:
        return backend.dimensions()
    readers = (read for kind, read in _FOREIGN.items() if is_a(backend.origin, *kind))
    return next((read(backend.origin) for read in readers), None)


def output_for(location: Location, *, merges: bool, overwrite: bool) -> AtomicOutput:
    """It has yet to begin."""
    path, name = location.path, location.path.name.lower()
    is_folder = location.kind == "stack" or is_zarr(path) or name.endswith(".zarr")
    if not (is_folder or name.endswith(WRITTEN)) or (location.kind == "stack" and "*" in name):
        fault = "is one that is only read" if location.kind else "cannot be told from its name"
        raise FileError(
            f"The format of {path} {fault}.\n"
            "Write to .npy, .npz, .h5, .nc, .zarr, .tif, or folder/ for a folder of TIFFs."
        )
    is_image = name.endswith(".ome.zarr") and not merges
    writer = OmeZarrOutput if is_image else _WRITERS[location.kind]
    output = writer(path, merges=merges, overwrite=overwrite)
    if location.inner and not output.holds_many:
        raise FileError(
            f"{path} can hold only one array, with no name.\nLeave out :{location.inner}"
        )
    if not ((folder := output.target.parent).is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise FileError(
            f"{path} cannot be made: {folder} is no folder that can be written to.\n"
            "Create it, or write elsewhere."
        )
    if output.existed and not (path.is_dir() if is_folder else path.is_file()):
        raise FileError(
            f"{path} exists, and is no {'folder' if is_folder else 'file'}.\nGive another name."
        )
    return output
