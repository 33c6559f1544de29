"""NIfTI volumes, through nibabel. Their axes are in its order: x, y, z, t."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from residency.io.decoding import Decoded
from residency.io.dimensions import Dimension, Dimensions
from residency.io.locations import Location, as_format, library
from residency.io.opening import OpenFiles, flat_array
from residency.io.regions import Backend


def open_nifti(location: Location, files: OpenFiles) -> Backend:
    nibabel = library("nibabel", location.path)
    with as_format(location.path, "NIfTI"):
        image = nibabel.load(location.path)
        proxy = image.dataobj
        stored = flat_array(
            location, files, proxy.shape, proxy.dtype, proxy.offset, is_fortran=True
        )
    if isinstance(image, nibabel.Nifti1Pair):
        stored.dimensions = functools.partial(_dimensions, image.header)
    if files.raw or (proxy.slope, proxy.inter) == (1, 0):
        return stored
    scaling = {"slope": np.asarray(proxy.slope), "inter": np.asarray(proxy.inter)}
    return Decoded(stored, functools.partial(nibabel.volumeutils.apply_read_scaling, **scaling))


def _dimensions(header: Any) -> Dimensions:
    space, time = (None if unit == "unknown" else unit for unit in header.get_xyzt_units())
    sizes, fourth = header.get_zooms(), "frequency" if time in ("hz", "ppm", "rads") else "t"
    known = list(map(Dimension.with_step, [*"xyz", fourth], sizes, [space, space, space, time]))
    return [*known, *[None] * (len(sizes) - len(known))]
