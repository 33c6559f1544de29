"""The filters with a footprint, on the GPU.

Sums and extremes are generated kernels, which take a window's elements in SciPy's order. Medians
and binary morphology are CuPy's. Their arguments are first spelled out for every axis, because CuPy
reads `axes` and `iterations` differently from SciPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from residency.codegen.indexing import at, filled, repeated
from residency.codegen.lowering import cast, generated, stencil
from residency.codegen.scalar_tracer import ScalarExpr
from residency.core.namespaces import scipy, xp
from residency.ndimage.arguments import (
    MIRRORED,
    SHAPES,
    Given,
    axes_of,
    by_axis,
    delivered,
    modes_of,
    output_dtype,
    sizes_of,
)
from residency.ndimage.neighbours import Neighbours, stored

How = Literal["sum", "minimum", "maximum", "nan"]
"""What is taken of a window. "nan" leaves the result as it is, unless the window holds a NaN."""

_MOST_UNROLLED = 64
#: SciPy leaves out smaller weights, so that they spread no NaN.
_LEAST_WEIGHT = np.finfo(np.float64).eps


def on_gpu(name: str, given: Given) -> Any:
    x, dtype = given["input"], output_dtype(name, given)
    cupy, sizes = xp(x), sizes_of(name, given)
    shape = tuple(int(sizes.get(axis, 1)) for axis in range(x.ndim))
    arrays = {
        each: cupy.asarray(given[each]).reshape(shape)
        for each in SHAPES
        if given.get(each) is not None
    }
    if name.startswith("binary"):
        result = _binary(name, given, shape, arrays)
    elif name == "median_filter":
        result = _median(given, shape, arrays)
    elif "weights" in arrays and dtype.kind == "c":
        x, arrays["weights"] = cast(x, dtype), cast(arrays["weights"], dtype)
        result = getattr(scipy(x).ndimage, name)(x, **_for_cupy(given), **arrays)
    elif "weights" in arrays:
        result = _filtered("sum", name, given, x, shape, arrays)
    else:
        how: How = "minimum" if name in ("minimum_filter", "grey_erosion") else "maximum"
        lines = [tuple(n if at == axis else 1 for at, n in enumerate(shape)) for axis in sizes]
        result = x
        for part in [shape] if arrays else [line for line in lines if max(line) > 1] or [shape]:
            result = _filtered(how, name, given, result, part, arrays)
    return delivered(cast(result, dtype), given)


def _for_cupy(given: Given) -> dict[str, Any]:
    origins, axes = by_axis(given, "origin"), range(given["input"].ndim)
    passed: dict[str, Any] = {"origin": [origins.get(axis, 0) for axis in axes]}
    if "mode" in given:
        passed |= {"mode": next(iter(modes_of(given).values()), "reflect"), "cval": given["cval"]}
    return passed


def _binary(name: str, given: Given, shape: tuple[int, ...], arrays: dict[str, Any]) -> Any:
    x = cast(given["input"], np.dtype(bool))
    ndimage, mask = scipy(x).ndimage, given["mask"]
    if (structure := arrays.get("structure")) is None:
        structure = ndimage.generate_binary_structure(len(sizes_of(name, given)), 1).reshape(shape)
    passed = {"brute_force": True, "border_value": int(bool(given["border_value"]))}
    return getattr(ndimage, name)(
        x, structure, given["iterations"], mask, **passed, **_for_cupy(given)
    )


def _median(given: Given, shape: tuple[int, ...], arrays: dict[str, Any]) -> Any:
    x, passed = given["input"], _for_cupy(given) | (arrays or {"size": shape})
    median = scipy(x).ndimage.median_filter
    if x.dtype == np.float32:  # CuPy would take subnormal values for zero.
        passed["cval"] = int(_ordered(np.array(passed["cval"], np.float32).view(np.int32)))
        keys = median(generated(_ordered, xp(x).ascontiguousarray(x).view(np.int32)), **passed)
        result = generated(_ordered, keys).view(np.float32)
    else:
        result = median(x, **passed | {"cval": 0 if math.isnan(passed["cval"]) else passed["cval"]})
    return _filtered("nan", "", given, x, shape, arrays, result) if x.dtype.kind == "f" else result


def _ordered(bits: Any) -> Any:
    """From the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _filtered(
    how: How,
    name: str,
    given: Given,
    x: Any,
    shape: tuple[int, ...],
    arrays: dict[str, Any],
    result: Any = None,
) -> Any:
    dtype = output_dtype(name, given) if result is None else result.dtype
    others = {
        "footprint": arrays.get("footprint"),
        "table": arrays.get("weights", arrays.get("structure")),
        "result": result,
    }
    others = {key: each for key, each in others.items() if each is not None}
    window = _window(how, name, given, shape, dtype, tuple(others))
    return stencil(window, x, *others.values()) if x.size else cast(x, dtype)


def as_one_graph(name: str, given: Given) -> tuple[int, Callable[..., Any]] | None:
    """For a correlation: how many elements it reads for each output, and its scalar graph."""
    weights, dtype = given.get("weights"), output_dtype(name, given)
    if weights is None or axes_of(given) != tuple(range(given["input"].ndim)):
        return None
    return weights.size, _window("sum", name, given, weights.shape, dtype, ("table",))


def _window(
    how: How,
    name: str,
    given: Given,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    names: tuple[str, ...],
) -> _Window:
    origins, modes = by_axis(given, "origin"), modes_of(given)
    before = [n // 2 + origins.get(axis, 0) * (n > 1) for axis, n in enumerate(shape)]
    if name in MIRRORED:
        before = [n - 1 - count for n, count in zip(shape, before, strict=True)]
    axes = tuple((a, n, before[a], modes.get(a, "nearest")) for a, n in enumerate(shape) if n > 1)
    return _Window(how, axes, name in MIRRORED, float(np.real(given["cval"])), dtype.str, names)


@dataclass(frozen=True, slots=True)
class _Window:
    how: How
    axes: tuple[tuple[int, int, int, str], ...]
    """Each one's number, its length, how much of that lies before the centre, and its mode."""
    is_mirrored: bool
    fill: float
    dtype: str
    names: tuple[str, ...]
    """Those of the arrays that follow the input."""

    def __call__(self, x: ScalarExpr, *others: ScalarExpr) -> Any:
        given, dtype, working = (
            dict(zip(self.names, others, strict=True)),
            np.dtype(self.dtype),
            x.dtype,
        )
        if self.how == "sum" and not working == dtype == np.float32:
            working = np.dtype(np.float64)
        reaches = {axis: length for axis, length, _, _ in self.axes}
        modes = {axis: mode for axis, _, _, mode in self.axes}
        near = Neighbours(x, reaches, modes, np.float64(self.fill).astype(working))

        def step(turn: Any, total: Any) -> list[Any]:
            offsets, place = {}, [0] * len(x._shape)
            for axis, length, before, _ in reversed(self.axes):
                turn, own = turn // length, turn % length
                offsets[axis] = own + -before
                place[axis] = own * -1 + (length - 1) if self.is_mirrored else own
            table = at(given["table"], place, ()).astype(working) if "table" in given else None
            new = self._with(total, near.at(offsets), table)
            is_used = "footprint" not in given or at(given["footprint"], place, ())
            return [new if is_used is True else np.where(is_used, new, total)]

        start = filled(x._tape, _start(self.how, working), x._shape)
        turns = range(math.prod(reaches.values()))
        (total,) = repeated(step, [start], turns, is_unrolled=len(turns) <= _MOST_UNROLLED)
        if self.how == "nan":
            return np.where(total != total, total, given["result"]).astype(dtype)
        return stored(total, dtype)

    def _with(self, total: Any, value: Any, table: Any) -> Any:
        if self.how == "nan":
            return np.where(value != value, value, total)
        if self.how != "sum":
            if table is not None:
                value = value - table if self.how == "minimum" else value + table
            return getattr(np, self.how)(value, total)
        if total.dtype == np.float32:
            added = total._tape.apply("fma", (value, table, total), [total.dtype] * 4)
        else:
            added = total + value * table
        return np.where(abs(table) <= total.dtype.type(_LEAST_WEIGHT), total, added)


def _start(how: How, dtype: np.dtype[Any]) -> Any:
    if how in ("sum", "nan"):
        return dtype.type(0)
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return dtype.type(((0, 1) if dtype.kind == "b" else ends)[how == "minimum"])
