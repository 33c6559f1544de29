"""FITS images, through astropy."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from residency.io.dimensions import Dimension, Dimensions
from residency.io.foreign import backend_of
from residency.io.locations import Location, as_format, library
from residency.io.opening import OpenFiles
from residency.io.regions import Backend, Place


def open_fits(location: Location, files: OpenFiles) -> Backend:
    """An image is named by its number or its EXTNAME."""
    fits, path = library("astropy.io.fits", location.path), location.path
    with as_format(path, "FITS"), warnings.catch_warnings():
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        file = files.enter_context(path.open("rb"))
        units = fits.open(file, memmap=False, do_not_scale_image_data=files.raw, uint=not files.raw)
        files.enter_context(units)
        images = {str(at): unit for at, unit in enumerate(units) if unit.is_image and unit.shape}
        named = {at: x for at, x in images.items() if x.name.upper() == location.inner.upper()}
        if location.inner and named:
            location, images = Location(path, "", "FITS"), named
        image = images[location.choose(list(images))]
        backend = backend_of(str(location), image.section)
    backend.storage_chunk = getattr(image, "tile_shape", None)
    backend.is_chunked = backend.storage_chunk is not None
    backend.places = [Place.in_file(path, image.name if len(units) > 1 else None)]
    backend.dimensions = functools.partial(_dimensions, image.header)
    return backend


def _dimensions(header: Any) -> Dimensions:
    """Only the names: a position on the sky is no function of one axis."""
    kinds = (header.get(f"CTYPE{number}", "") for number in range(header["NAXIS"], 0, -1))
    names = (str(kind).partition("-")[0].strip().lower() for kind in kinds)
    return [Dimension(name) if name else None for name in names]
