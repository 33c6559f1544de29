"""MRC volumes and stacks, through mrcfile."""

from __future__ import annotations

import functools
from typing import Any

from residency.io.dimensions import Dimension, Dimensions
from residency.io.locations import Location, as_format, library
from residency.io.opening import OpenFiles, flat_array
from residency.io.regions import Backend


def open_mrc(location: Location, files: OpenFiles) -> Backend:
    mrcfile = library("mrcfile", location.path)
    with as_format(location.path, "MRC"), mrcfile.open(location.path, header_only=True) as file:
        header = file.header
        shape = tuple(map(int, mrcfile.utils.data_shape_from_header(header)))
        dtype = mrcfile.utils.data_dtype_from_header(header)
        backend = flat_array(location, files, shape, dtype, header.nbytes + int(header.nsymbt))
    backend.dimensions = functools.partial(_dimensions, header, len(shape))
    return backend


def _dimensions(header: Any, rank: int) -> Dimensions:
    def along(number: int) -> Dimension | None:
        if not (name := {1: "x", 2: "y", 3: "z"}.get(int(number))):
            return None
        count = int(header[f"m{name}"])
        size = count and f"{float(header.cella[name]) / count:.6g}"
        return Dimension.with_step(name, float(size), "angstrom")

    sections = along(header.maps) if header.ispg else None  # Space group 0 is a stack of images.
    return [None, sections, along(header.mapr), along(header.mapc)][-rank:]
