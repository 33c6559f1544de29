"""The filters on the host. They are SciPy's, but for what would depend on where a line starts.

SciPy's running sums and sorted windows carry a NaN, or the rounding of a huge value, along the rest
of the line. Here a result is NaN just where its window holds one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from residency.core.namespaces import scipy
from residency.core.spec import HostArray
from residency.ndimage.arguments import MIRRORED, Given, delivered, modes_of, output_dtype
from residency.ndimage.separable import FILTERS

_BY_ORDER = ("median_filter", "minimum_filter", "maximum_filter", "grey_erosion", "grey_dilation")
#: A running sum of values that are so many times the typical one still keeps its precision.
_WIDEST_RANGE = 2**12


def on_host(name: str, given: Given) -> Any:
    x = _with_strides(np.asarray(given["input"]))
    ndimage, given = scipy(x).ndimage, {**given, "input": x}
    passed = {key: value for key, value in given.items() if value is not None}
    if name == "uniform_filter" and not _suits_a_running_sum(x, given):
        return delivered(_box_mean(given), given)
    if name not in _BY_ORDER:
        return getattr(ndimage, name)(**passed)
    dtype, holes = output_dtype(name, given), np.isnan(x) if x.dtype.kind == "f" else np.False_
    is_filled_with_nan = math.isnan(given["cval"]) and "constant" in modes_of(given).values()
    if has_nan := holes.any() or is_filled_with_nan:
        passed |= {"input": np.where(holes, x.dtype.type(0), x)}
        passed |= {"cval": 0} if is_filled_with_nan else {}
    # SciPy's median overruns an output of another dtype.
    passed["output"] = x.dtype if name == "median_filter" else dtype
    result = getattr(ndimage, name)(**passed).astype(dtype, copy=False)
    if has_nan:
        holes = _with_strides(np.broadcast_to(holes, x.shape))
        passed |= {"input": holes, "cval": is_filled_with_nan}
        with np.errstate(invalid="ignore"):
            result[_in_windows(name, passed)] = np.array(np.nan).astype(dtype)
    return delivered(result, given)


def _with_strides(x: HostArray) -> HostArray:
    """In a broadcast scalar, SciPy takes the second element of each axis for the border."""
    return x if any(x.strides) else x.copy()


def _in_windows(name: str, passed: dict[str, Any]) -> Any:
    """Whether each of this filter's windows holds a True."""
    ndimage = scipy(passed["input"]).ndimage
    if (structure := passed.pop("structure", None)) is not None:
        passed.setdefault("footprint", np.ones(np.shape(structure), bool))
    if name == "median_filter":  # It pairs sizes with falling axes in its own way.
        return ndimage.rank_filter(**passed | {"output": bool}, rank=-1)
    spread = ndimage.grey_dilation if name in MIRRORED else ndimage.maximum_filter
    return spread(**passed | {"output": bool})


def _suits_a_running_sum(x: HostArray, given: Given) -> bool:
    fill = abs(given["cval"]) if "constant" in modes_of(given).values() else 0
    if x.dtype.kind not in "fc" or not x.size:
        return math.isfinite(fill)
    sizes = np.abs(x)
    some = sizes.reshape(-1)[:: x.size // 4093 | 1]
    typical = float(np.median(some[some != 0])) if some.any() else 0.0
    return all(float(size) < _WIDEST_RANGE * typical < math.inf for size in (sizes.max(), fill))


def _box_mean(given: Given) -> Any:
    result, modes = given["input"], modes_of(given)
    correlate, dtype = scipy(result).ndimage.correlate1d, output_dtype("uniform_filter", given)
    for each in FILTERS["uniform_filter"](given):
        wide = np.promote_types(result.dtype, np.float64)
        boundary = {"mode": modes[each.axis], "cval": given["cval"], "origin": each.origin}
        with np.errstate(invalid="ignore"):
            total = correlate(result, each.weights, each.axis, wide, **boundary)
            result = (total / each.divisor).astype(dtype, copy=False)
    return result.astype(dtype, copy=result is given["input"])
