"""Stored numbers that stand for others, decoded by their own library as they are read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import HostArray, Spec
from residency.io.boxes import Box
from residency.io.dimensions import plain
from residency.io.locations import library
from residency.io.regions import Backend

#: The attributes by which CF names the variables that only describe others.
DESCRIBING = ("coordinates", "bounds", "grid_mapping")
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_FILLS = ("_FillValue", "missing_value")


class Decoded(Backend):
    activity = None

    def __init__(self, stored: Backend, decode: Callable[[HostArray], HostArray]) -> None:
        dtype = decode(np.zeros(1, stored.spec.dtype)).dtype
        super().__init__(stored.name, Spec(stored.shape, dtype))
        self._stored, self._decode = stored, decode
        self.stored_like(stored)
        self.places, self.dimensions = stored.places, stored.dimensions

    def _read(self, box: Box, target: HostArray) -> None:
        np.copyto(target, self._decode(self._stored.fetch(box).reshape(-1)).reshape(target.shape))


def with_cf_decoding(stored: Backend, attrs: Mapping[str, Any]) -> Backend:
    """Packed values unpacked, and fill values as NaN, just as xarray gives them."""
    given = {key: plain(attrs[key]) for key in (*_PACKING, *_FILLS, "dtype") if key in attrs}
    if given.get("dtype") != "bool":
        given.pop("dtype", None)
    if all(key in _FILLS and np.all(value != value) for key, value in given.items()):
        return stored
    for key in (key for key in _PACKING[:2] if not isinstance(given.get(key, 0), Real)):
        raise FileError(
            f"The {key} of {stored.name} is {given[key]!r}, and not one number.\n"
            "For its stored numbers, give raw=True, or in the command, --raw."
        )
    library("xarray", f"{stored.name} has packed or fill values, so it")
    return Decoded(stored, functools.partial(_by_xarray, given))


def _by_xarray(attrs: Mapping[str, Any], values: HostArray) -> HostArray:
    import xarray

    packed = xarray.Dataset({"values": ("index", values, dict(attrs))})
    return np.asarray(xarray.decode_cf(packed)["values"].values)
