"""Reading HDF5 files, through h5py."""

from __future__ import annotations

import contextlib
import functools
import importlib
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.namespaces import MissingLibraryError
from residency.io.decoding import with_cf_decoding
from residency.io.dimensions import Dimension, Dimensions, plain
from residency.io.foreign import backend_of
from residency.io.library_locks import lock_for
from residency.io.locations import Location, as_format, library
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend, Place

#: How netCDF marks a dimension scale that has no coordinates.
BARE_SCALE = "This is a netCDF dimension but not a netCDF variable."


def import_h5py(location: object) -> Any:
    h5py = library("h5py", location)
    with contextlib.suppress(ImportError):  # It adds the filters that detectors use.
        importlib.import_module("hdf5plugin")
    return h5py


def open_hdf5(location: Location, files: OpenFiles) -> Backend:
    h5py, path = import_h5py(location.path), location.path
    if path.suffix.lower() == ".mat" and not h5py.is_hdf5(path):
        raise FileError(
            f"{path} is not of MATLAB's version 7.3, which is HDF5.\n"
            "Save it with -v7.3, or load it with scipy.io.loadmat and pass the array."
        )
    with as_format(path, "HDF5"), lock_for(h5py.File):
        file = files.enter_context(h5py.File(path, "r"))
        dataset = file[_chosen(location, file, h5py)]
        check_dtype(location, dataset.dtype)
        if dataset.shape is None:
            raise FileError(f"{location} is a dataset without a shape.\nName another.")
        for number, *_ in filters_of(dataset):
            if not h5py.h5z.filter_avail(number):
                raise MissingLibraryError(
                    f"{location} needs the HDF5 filter {number}, which is not installed.\n"
                    "Run: pip install hdf5plugin"
                )
        stored = backend_of(str(location), dataset)
        holders = {path, Path(dataset.file.filename)}
        stored.places = [*stored.places, *(Place.in_file(each, dataset.name) for each in holders)]
        stored.dimensions = functools.partial(hdf5_dimensions, dataset)
        return stored if files.raw else with_cf_decoding(stored, dataset.attrs)


def _chosen(location: Location, file: Any, h5py: Any) -> str:
    """The dataset that is named, or that NeXus marks under that name, or the only one there."""
    found, top = file, ""
    for part in filter(None, location.inner.split("/")):
        if not isinstance(found, h5py.Group) or found.get(part, getlink=True) is None:
            found, top = file, ""
            break
        found, top = _followed(location, found, part), f"{top}{part}/"
    else:
        if isinstance(found, h5py.Dataset):
            return location.inner
    is_meant = top.strip("/") == location.inner
    if is_meant and (signal := _default_signal(location, found, h5py)):
        return top + signal
    links: list[str] = []
    found.visit_links(links.append)
    things = {n: _followed(location, found, n) if is_meant else found.get(n) for n in links}
    datasets = {top + name: each for name, each in things.items() if isinstance(each, h5py.Dataset)}
    minor = [name for name, each in datasets.items() if each.is_scale or name.startswith("#")]
    return location.choose(list(datasets), minor)


def _default_signal(location: Location, group: Any, h5py: Any, depth: int = 8) -> str:
    """NeXus leads there by `default`, or where that is left out, by the only entry or data."""
    name = plain(group.attrs.get("signal", group.attrs.get("default")))
    if not isinstance(name, str):
        members = {key: getattr(group.get(key), "attrs", {}) for key in group}
        kinds = {key: str(plain(attrs.get("NX_class"))) for key, attrs in members.items()}
        names = [key for key, kind in kinds.items() if kind in ("NXentry", "NXdata")]
        names += [key for key, attrs in members.items() if str(plain(attrs.get("signal"))) == "1"]
        name = names[0] if len(names) == 1 else ""
    if not (name and depth) or group.get(name, getlink=True) is None:
        return ""
    if isinstance(member := _followed(location, group, name), h5py.Dataset):
        return str(name)
    rest = _default_signal(location, member, h5py, depth - 1)
    return rest and f"{name}/{rest}"


def _followed(location: Location, group: Any, name: str) -> Any:
    try:
        return group[name]
    except (KeyError, OSError) as error:
        link = group.get(name, getlink=True)
        where = f"{getattr(link, 'filename', location.path)}:{getattr(link, 'path', name)}"
        raise FileError(
            f"In {location.path}, {name} is a link to {where}, which is missing or damaged.\n"
            "Copy all the files of the set, or name a dataset that is there."
        ) from error


def filters_of(dataset: Any) -> list[Any]:
    layout = dataset.id.get_create_plist()
    return list(map(layout.get_filter, range(layout.get_nfilters())))


def hdf5_dimensions(dataset: Any) -> Dimensions:
    """From its dimension scales and labels, or from the axes of its NeXus group."""
    with lock_for(dataset):
        group, axes = dataset.name and dataset.parent, []
        if group and plain(group.attrs.get("signal")) == _name(dataset):
            axes = list(map(plain, np.atleast_1d(group.attrs.get("axes", []))))
        found: list[Dimension | None] = []
        for at, (axis, length) in enumerate(zip(dataset.dims, dataset.shape, strict=True)):
            scale = axis[0] if len(axis) else None
            if scale is None and len(axes) == dataset.ndim and axes[at] != ".":
                scale = group.get(axes[at])
            name = axis.label or (scale and _name(scale))
            found.append(dimension_of(name, scale, length) if name else None)
        return found


def _name(dataset: Any) -> str:
    return str(dataset.name).rpartition("/")[2]


def dimension_of(name: str, scale: Any, length: int) -> Dimension:
    if not scale or scale.shape != (length,) or BARE_SCALE in plain(scale.attrs.get("NAME", "")):
        return Dimension(name)
    attrs = {key: scale.attrs[key] for key in scale.attrs if key != "REFERENCE_LIST"}
    return Dimension.with_coordinates(name, scale[()], attrs)
