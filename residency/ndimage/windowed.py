"""The filters with a footprint, which CuPy runs on the GPU.

Their arguments are first spelled out for every axis, because CuPy reads `axes`, a lone `structure`
and `iterations` differently from SciPy. CuPy would also do integers' arithmetic in float32.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from residency.core.errors import OptionError
from residency.core.namespaces import scipy, xp
from residency.ndimage.arguments import Given, axes_of, by_axis, delivered, modes_of, output_dtype

_SHAPES = ("weights", "structure", "footprint")


def sizes_of(name: str, given: Given) -> dict[int, int]:
    """The footprint's length along each filtered axis."""
    axes = axes_of(given)
    has_shape = any(given.get(each) is not None for each in _SHAPES)
    by_axes = any(isinstance(given.get(each), tuple | list) for each in ("size", "origin"))
    is_separable = not (has_shape or name.startswith(("median", "binary")))
    if list(axes) != sorted(axes) and (has_shape or by_axes) and not is_separable:
        raise OptionError(
            f"{name} has axes={given['axes']}. SciPy pairs a footprint, a size and an origin with "
            "such axes in differing ways.\nGive the axes in rising order."
        )
    for parameter in (each for each in _SHAPES if given.get(each) is not None):
        shape = given[parameter].shape
        if len(shape) != len(axes):
            raise OptionError(
                f"{name} filters {len(axes)} axes, and its {parameter} has shape {shape}.\n"
                "Give it one axis for each, or choose the axes with axes=."
            )
        return dict(zip(axes, shape, strict=True))
    if name.startswith("binary"):
        return dict.fromkeys(axes, 3)
    if given["size"] is None:
        raise OptionError(f"{name} needs a size or a footprint.\nGive one, as in size=3.")
    return by_axis(given, "size")


def on_gpu(name: str, given: Given) -> Any:
    x, dtype = given["input"], output_dtype(name, given)
    cupy, ndimage = xp(x), scipy(x).ndimage
    sizes, origins = sizes_of(name, given), by_axis(given, "origin")
    shape = tuple(int(sizes.get(axis, 1)) for axis in range(x.ndim))
    passed = {
        each: cupy.asarray(given[each]).reshape(shape)
        for each in _SHAPES
        if given.get(each) is not None
    }
    origin = [origins.get(axis, 0) for axis in range(x.ndim)]
    if name.startswith("binary"):
        if not passed:
            passed["structure"] = ndimage.generate_binary_structure(len(sizes), 1).reshape(shape)
        passed |= {"iterations": given["iterations"], "brute_force": True}
        passed |= {"mask": given["mask"], "border_value": int(bool(given["border_value"]))}
        x = x.astype(bool, copy=False)
    else:
        modes = modes_of(given)
        per_axis = [
            modes.get(axis, next(iter(modes.values()), "reflect")) for axis in range(x.ndim)
        ]
        passed |= {"mode": per_axis[0] if len(set(per_axis)) == 1 else per_axis}
        passed |= {"cval": given["cval"]}
        if "structure" in passed:
            passed.setdefault("footprint", cupy.ones(shape, bool))
        if "weights" in passed or "structure" in passed:
            is_exact = dtype.kind in "biu" or x.dtype.kind in "biu"
            x = x.astype(np.promote_types(x.dtype, np.float64 if is_exact else dtype), copy=False)
        elif "footprint" not in passed:
            passed["size"] = shape
    result = getattr(ndimage, name)(x, origin=origin, **passed)
    if dtype.kind in "biu" and result.dtype.kind == "f":  # A negative value wraps, as in SciPy.
        result = result.astype(np.int64)
    return delivered(result.astype(dtype, copy=False), given)
