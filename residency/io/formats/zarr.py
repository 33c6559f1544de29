"""Reading Zarr stores, in folders or in zip files."""

from __future__ import annotations

import base64
import contextlib
import functools
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.io.decoding import DESCRIBING, with_cf_decoding
from residency.io.dimensions import Dimension, Dimensions
from residency.io.foreign import backend_of
from residency.io.formats import ome_zarr
from residency.io.locations import Location, as_format, library
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend, Place

#: The attribute with the coordinates of an array that has no group.
COORDINATES = "residency:coords"


def node_at(zarr: Any, store: Any, path: str = "") -> Any:
    """An array or a group, as it is now: consolidated metadata may be out of date."""
    with zarr.config.set({"array.rectilinear_chunks": True}):
        try:
            return zarr.open_array(store, path=path, mode="r")
        except (FileNotFoundError, ValueError, KeyError):
            if isinstance(store, Path) and (store / path / ".zarray").exists():
                raise
            return zarr.open_group(store, path=path, mode="r", use_consolidated=False)


def members_of(zarr: Any, group: Any, depth: int | None = 0) -> dict[str, Any]:
    with zarr.config.set({"array.rectilinear_chunks": True}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        return {each.path: each for _, each in group.members(max_depth=depth)}


def open_zarr(location: Location, files: OpenFiles) -> Backend:
    zarr, path = library("zarr", location.path), location.path
    with as_format(path, "Zarr"):
        store = path.absolute()
        if is_zipped := path.is_file():
            store = zarr.open(zarr.storage.ZipStore(store, mode="r"), mode="r").store
            files.callback(store.close)
        array = _chosen(location, zarr, store)
        check_dtype(location, array.dtype)
        if "pickle" in repr([array.filters, array.compressors]).lower():
            raise FileError(
                f"{location} is pickled, and reading it could run any code.\n"
                "If you trust it, load it yourself, and save it as a plain array."
            )
        stored = backend_of(str(location), array)
        inner = array.path or None
        stored.places = [Place.in_file(*((path, inner) if is_zipped else [path / array.path]))]
        stored.dimensions = functools.partial(zarr_dimensions, array)
        if not is_zipped:
            is_third = array.metadata.zarr_format == 3
            files.marker = path / array.path / ("zarr.json" if is_third else ".zarray")
        return stored if files.raw else with_cf_decoding(stored, _cf_attrs(array))


def _chosen(location: Location, zarr: Any, store: Any) -> Any:
    top = ""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        found, top = node_at(zarr, store, location.inner), location.inner
    if not top:
        found = node_at(zarr, store)
    is_meant = top == location.inner
    if isinstance(found, zarr.Array):
        if not is_meant:
            path = location.path
            raise FileError(f"{path} is one array, with no {location.inner!r}.\nGive just {path}")
        return found
    if is_meant and (levels := ome_zarr.levels_of(found.attrs)):
        return node_at(zarr, store, f"{top}/{levels[0]}")
    members, minor = members_of(zarr, found, None), list[str]()
    for name, each in members.items():
        described = " ".join(str(each.attrs.get(key, "")) for key in DESCRIBING).split()
        described += names_of(each) if isinstance(each, zarr.Array) else []
        minor += [f"{name.rpartition('/')[0]}/{other}".lstrip("/") for other in described]
        minor += [f"{name}/{level}" for level in ome_zarr.levels_of(each.attrs)[1:]]
    arrays = sorted(name for name, each in members.items() if isinstance(each, zarr.Array))
    return members[location.choose(arrays, minor)]


def names_of(array: Any) -> list[Any]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(names) if names and len(names) == array.ndim else [None] * array.ndim


def _cf_attrs(array: Any) -> dict[str, Any]:
    """With the fill value taken from where xarray keeps it."""
    attrs = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        if "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
    elif isinstance(fill := attrs.get("_FillValue"), str | list):
        parts = [struct.unpack("<d", base64.b64decode(x))[0] for x in np.atleast_1d(fill)]
        attrs["_FillValue"] = complex(*parts) if len(parts) > 1 else parts[0]
    return attrs


def image_above(zarr: Any, store: Any, path: str) -> tuple[Any, str] | None:
    """If an array is a level of an OME-Zarr image: that image's attributes, and its path there."""
    parts = path.split("/")
    for depth in range(len(parts)) if path else ():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            attrs = node_at(zarr, store, "/".join(parts[:depth])).attrs
            if (level := "/".join(parts[depth:])) in ome_zarr.levels_of(attrs):
                return attrs, level
    return None


def zarr_dimensions(array: Any) -> Dimensions:
    zarr, (parent, _, name) = library("zarr", array), array.path.rpartition("/")
    if image := image_above(zarr, array.store, array.path):
        found = ome_zarr.dimensions_of_level(*image)
        return found if len(found) == array.ndim else [None] * array.ndim
    group = None
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        group = node_at(zarr, array.store, parent) if name else None
    named = zip(names_of(array), array.shape, strict=True)
    return [dimension_of(each, length, group, array) if each else None for each, length in named]


def dimension_of(name: str, length: int, group: Any, array: Any) -> Dimension:
    """Its coordinates are an array of the group. An array without one has them as attributes."""
    if group is None:
        own = array.attrs.get(COORDINATES, {}).get(name, {})
        if "step" in own:
            return Dimension(name, None, own["attrs"], own["step"], own["start"])
        values, attrs = own.get("data", ()), own.get("attrs", {})
    elif hasattr(found := group.get(name), "shape") and found.shape == (length,):
        values, attrs = found[...], found.attrs
    else:
        values, attrs = (), {}
    has_all = len(values) == length > 0
    return Dimension.with_coordinates(name, values, attrs) if has_all else Dimension(name)
