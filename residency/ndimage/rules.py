"""The rules for the rest of `scipy.ndimage`: the ready filters put together, or a halo."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.ir.nodes import IndexMap
from residency.ndimage import filters
from residency.ndimage.arguments import WRAPPING, axes_of, by_axis, modes_of, sizes_of
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import with_zero_weights
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import UnsupportedError

Function = Callable[..., Any]
Given = dict[str, Any]


def rule_for(function: Function) -> Function | None:
    if (handler := _HANDLERS.get(function.__name__)) is None:
        return None
    signature = inspect.signature(function)

    def rule(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given = dict(bound.arguments)
        return handler(
            function, given | given.pop("kwargs", {}) | {"input": symbolic(given["input"])}
        )

    return rule


def _one_axis(function: Function, given: Given) -> Any:
    axes = (given.pop("axis"),)
    return getattr(filters, function.__name__.removesuffix("1d"))(**given, axes=axes)


def _in_turn(function: Function, given: Given) -> Any:
    """An opening or a closing."""
    kind, _, how = function.__name__.partition("_")
    first, second = ("erosion", "dilation")[:: 1 if how == "opening" else -1]
    inner = getattr(filters, f"{kind}_{first}")(**given | {"output": None})
    return getattr(filters, f"{kind}_{second}")(**given | {"input": inner})


def _difference(function: Function, given: Given) -> Any:
    x, name = given["input"], function.__name__
    if given["output"] is not None or (x.dtype == bool and name.startswith("morphological")):
        raise UnsupportedError
    if name.startswith("morphological"):
        high, low = filters.grey_dilation(**given), filters.grey_erosion(**given)
        return high - low if name.endswith("gradient") else high + low - x - x
    steps = (filters.grey_erosion, filters.grey_dilation)[:: 1 if name == "white_tophat" else -1]
    other = steps[1](**given | {"input": steps[0](**given)})
    return x ^ other if x.dtype == bool else x - other if name == "white_tophat" else other - x


def _hit_or_miss(function: Function, given: Given) -> Any:
    x, hit, miss, axes = given["input"], given["structure1"], given["structure2"], given.get("axes")
    if hit is None:
        raise UnsupportedError
    miss, origin = np.logical_not(hit) if miss is None else miss, given["origin2"]
    inside = filters.binary_erosion(x, hit, origin=given["origin1"], axes=axes)
    origin = given["origin1"] if origin is None else origin
    return inside & filters.binary_erosion(
        np.logical_not(x), miss, border_value=1, origin=origin, axes=axes
    )


def _with_halos(
    function: Function, given: Given, halos: dict[int, int], is_linear: bool = True, **fields: Any
) -> Any:
    x = given["input"]
    modes = modes_of(given) if "axis" not in given else dict.fromkeys(halos, given["mode"])
    real = {
        k: np.ones(y.shape, y.dtype) if hasattr(y, "_tracer") else y
        for k, y in given.items()
        if k != "input"
    }
    dtype = function(np.zeros([1] * x.ndim, x.dtype), **real).dtype
    maps = {
        axis: IndexMap(n, n, periodic=str(modes[axis]) in ("wrap", WRAPPING))
        for axis, n in halos.items()
    }
    dims = labels(x.ndim, halos)
    return library_call(
        function,
        [Cut(x, dims)],
        {key: each for key, each in given.items() if key != "input" and each is not None},
        out=tuple(n if label == "." else label for label, n in zip(dims, x.shape, strict=True)),
        dtype=dtype,
        halos=tuple((axis, axis, index_map) for axis, index_map in maps.items()),
        why_cpu="CuPy rounds to integers in its own way" * (is_linear and dtype.kind not in "fc"),
        **fields,
    )


def _weighted(function: Function, given: Given) -> Any:
    given["weights"] = symbolic(given["weights"])
    reach = len(given["weights"]) // 2 + abs(given["origin"])
    halos = {given["axis"] % given["input"].ndim: reach}
    return _with_halos(function, given, halos, on_gpu=with_zero_weights(function, 0, "weights"))


def _gaussian_derivatives(function: Function, given: Given) -> Any:
    if "radius" in given or not isinstance(given["mode"], str):
        raise UnsupportedError
    spread = given.get("truncate", 4.0) * max(np.ravel(given["sigma"]))
    return _with_halos(function, given, dict.fromkeys(axes_of(given), int(spread + 0.5)))


def _ranked(function: Function, given: Given) -> Any:
    """As in `median_filter`, a result is NaN just where its window holds one."""
    x, origins = given["input"], by_axis(given, "origin")
    if given["footprint"] is not None:
        given["footprint"] = symbolic(given["footprint"])
    reach = max(sizes_of("rank", given).values()) // 2 + max(map(abs, origins.values()))
    halos, unknown = dict.fromkeys(origins, reach), x != x
    if x.dtype.kind != "f":
        return _with_halos(function, given, halos, is_linear=False)
    ranked = _with_halos(
        function, given | {"input": np.where(unknown, 0, x)}, halos, is_linear=False
    )
    window = {key: given.get(key) for key in ("size", "footprint", "mode", "origin", "axes")}
    return np.where(filters.maximum_filter(unknown, **window), np.nan, ranked).astype(ranked.dtype)


_HANDLERS: dict[str, Callable[[Function, Given], Any]] = {
    **{f"{name}_filter1d": _one_axis for name in ("gaussian", "maximum", "minimum", "uniform")},
    **{f"{a}_{b}": _in_turn for a in ("binary", "grey") for b in ("closing", "opening")},
    **dict.fromkeys(("morphological_gradient", "morphological_laplace"), _difference),
    **dict.fromkeys(("black_tophat", "white_tophat"), _difference),
    **dict.fromkeys(("convolve1d", "correlate1d"), _weighted),
    **dict.fromkeys(("gaussian_gradient_magnitude", "gaussian_laplace"), _gaussian_derivatives),
    **dict.fromkeys(("percentile_filter", "rank_filter"), _ranked),
    "binary_hit_or_miss": _hit_or_miss,
}
