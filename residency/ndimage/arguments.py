"""Reading a filter's arguments as SciPy does. An array among them may be only a `Spec`."""

from __future__ import annotations

import cmath
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.core.errors import OptionError, choices
from residency.trace.inputs import looks_like_array

Given = Mapping[str, Any]
"""Every parameter of a call, by name."""

#: The parameters that give a window its shape.
SHAPES = ("weights", "structure", "footprint")
#: The filters that turn their window round.
MIRRORED = ("convolve", "grey_dilation")
WRAPPING = "grid-wrap"
MODES = ("constant", "nearest", WRAPPING, "reflect", "mirror")
_SYNONYMS = {"wrap": WRAPPING, "grid-constant": "constant", "grid-mirror": "reflect"}


def axes_of(given: Given) -> tuple[int, ...]:
    """The axes to filter, in the order given."""
    rank, axes = given["input"].ndim, given.get("axes")
    return tuple(range(rank)) if axes is None else normalize_axis_tuple(axes, rank, "axes")


def by_axis(given: Given, name: str) -> dict[int, Any]:
    """A parameter's value for each filtered axis."""
    axes, value = axes_of(given), given[name]
    values = list(value) if isinstance(value, tuple | list | range) else [value] * len(axes)
    if len(values) != len(axes) or any(map(looks_like_array, values)):
        raise OptionError(
            f"A filter over {len(axes)} axes has {name}={value!r}.\n"
            "Give one plain value, or a tuple with one for each axis."
        )
    return dict(zip(axes, values, strict=True))


def modes_of(given: Given) -> dict[int, str]:
    modes = {axis: _SYNONYMS.get(mode, mode) for axis, mode in by_axis(given, "mode").items()}
    for mode in set(modes.values()) - set(MODES):
        raise OptionError(f"A filter has no mode {mode!r}.\n{choices(mode, [*MODES, *_SYNONYMS])}")
    return modes


def sizes_of(name: str, given: Given) -> dict[int, int]:
    """The footprint's length along each filtered axis."""
    axes = axes_of(given)
    for parameter in (each for each in SHAPES if given.get(each) is not None):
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


def has_falling_axes(name: str, given: Given) -> bool:
    """Whether SciPy must pair a footprint, a size or an origin with axes that do not rise."""
    axes, has_shape = list(axes_of(given)), any(given.get(each) is not None for each in SHAPES)
    by_axes = any(isinstance(given.get(each), tuple | list) for each in ("size", "origin"))
    is_one_window = has_shape or name.startswith(("median", "binary"))
    return axes != sorted(axes) and is_one_window and (has_shape or by_axes)


def why_only_scipy(name: str, given: Given) -> str:
    """What keeps a call on the CPU, or ""."""
    dtypes = given["input"].dtype, output_dtype(name, given)
    if has_falling_axes(name, given):
        return "its axes are not in rising order"
    if name.startswith("grey") and given["structure"] is not None and dtypes[0].kind != "f":
        return "SciPy adds a structure to integers in its own way"
    if "cval" not in given or "constant" not in modes_of(given).values():
        return ""
    fill = complex(given["cval"])
    if name.startswith(("median", "minimum", "maximum", "grey")):
        for dtype in (dtype for dtype in dtypes if dtype.kind in "biu"):
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= fill.real <= high and fill.real.is_integer()):
                return f"its cval is no {dtype}"
    is_odd = "weights" in given and dtypes[1].kind == "c" and not cmath.isfinite(fill)
    return "its cval is not finite" * is_odd


def output_dtype(name: str, given: Given) -> np.dtype[Any]:
    output = given["output"]
    dtype: np.dtype[Any] = given["input"].dtype
    if name.startswith("binary"):  # SciPy takes no dtype here.
        dtype = np.dtype(bool)
    elif output is not None:
        dtype = output.dtype if looks_like_array(output) else np.dtype(output)
    takes_complex = "weights" in given or name == "uniform_filter"
    operands = (given[key] for key in ("input", "weights") if key in given)
    is_complex = takes_complex and any(each.dtype.kind == "c" for each in operands)
    return np.promote_types(dtype, np.complex64) if is_complex else dtype


def delivered(result: Any, given: Given) -> Any:
    """Outside a pipeline, `output` may be an array to fill."""
    if not isinstance(given["output"], type(result)):
        return result
    given["output"][...] = result
    return given["output"]
