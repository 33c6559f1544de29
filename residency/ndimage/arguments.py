"""Reading a filter's arguments as SciPy does. An array among them may be only a `Spec`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.core.errors import OptionError, choices
from residency.graph.inputs import looks_like_array

Given = Mapping[str, Any]
"""Every parameter of a call, by name."""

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


def output_dtype(name: str, given: Given) -> np.dtype[Any]:
    output = given["output"]
    dtype: np.dtype[Any] = given["input"].dtype
    if name.startswith("binary"):  # SciPy takes no dtype here.
        dtype = np.dtype(bool)
    elif output is not None:
        dtype = output.dtype if looks_like_array(output) else np.dtype(output)
    is_complex = output is None and "weights" in given and given["weights"].dtype.kind == "c"
    return np.promote_types(dtype, np.complex64) if is_complex else dtype


def delivered(result: Any, given: Given) -> Any:
    """Outside a pipeline, `output` may be an array to fill."""
    if not isinstance(given["output"], type(result)):
        return result
    given["output"][...] = result
    return given["output"]
