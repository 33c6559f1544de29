"""The filters with a footprint, on the GPU.

Sums and extremes have a CUDA kernel here, which takes a window's elements in SciPy's order. Medians
and binary morphology are CuPy's. Their arguments are first spelled out for every axis, because CuPy
reads `axes` and `iterations` differently from SciPy.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from residency.codegen.lowering import cast, generated
from residency.codegen.nvrtc import launch
from residency.codegen.scalar_graph import Kind, kind_of
from residency.codegen.templates import PRELUDE
from residency.core.namespaces import scipy, xp
from residency.ndimage.arguments import (
    MIRRORED,
    SHAPES,
    Given,
    by_axis,
    delivered,
    modes_of,
    output_dtype,
    sizes_of,
)
from residency.ndimage.separable import folding, stored

How = Literal["sum", "minimum", "maximum", "nan"]
"""What is taken of a window. "nan" leaves the result as it is, unless the window holds a NaN."""

_CODE = """
typedef {T} T;
typedef {A} A;
typedef {I} I;
extern "C" __global__ void residency_window(
    const T* __restrict__ x, {Y}* y, const bool* __restrict__ footprint,
    const A* __restrict__ table, f8 fill, bool filled, i8 size{lengths}
) {{
    const i8 i = i8(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= size) return;
    I rest = i, stride = 1;
    {positions}
    A a = 0;
    bool is_first = true;
    const auto take = [&](int k, A v) {{ {step} }};
    if ({is_inside}) {{
        {inside} take({entry}, x[i{offsets}]);
    }} else {{
        {outside} take({entry}, filled && ({is_out}) ? A(fill) : A(x[i{folded}])); {closing}
    }}
    {store}
}}
"""
_STEPS = {
    "sum": "const A w = table[k]; if (!(fabs(w) <= A(2.220446049250313e-16))) a = {add};",
    "minimum": "if (is_first || v < a || v != v) a = v; is_first = false;",
    "maximum": "if (is_first || v > a || v != v) a = v; is_first = false;",
    "nan": "if (v != v) a = v;",
}
_MOST_UNROLLED = 16


class _Window(NamedTuple):
    """All that a kernel's source depends on."""

    how: How
    shape: tuple[int, ...]
    before: tuple[int, ...]
    """How many of its elements lie before the centre."""
    is_mirrored: bool
    has_footprint: bool
    has_table: bool
    kinds: tuple[Kind, Kind, Kind]
    """Those of the input, of the arithmetic and of the result."""
    is_small: bool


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
    cupy, origins, modes = xp(x), by_axis(given, "origin"), modes_of(given)
    result = cupy.empty(x.shape, output_dtype(name, given)) if result is None else result
    working = x.dtype
    if how == "sum" and not working == result.dtype == np.float32:
        working = np.dtype(np.float64)
    before = [n // 2 + origins.get(axis, 0) * (n > 1) for axis, n in enumerate(shape)]
    if name in MIRRORED:
        before = [n - 1 - count for n, count in zip(shape, before, strict=True)]
    footprint, table = arrays.get("footprint"), arrays.get("weights", arrays.get("structure"))
    kinds = kind_of(x.dtype), kind_of(working), kind_of(result.dtype)
    window = _Window(
        how,
        shape,
        tuple(before),
        name in MIRRORED,
        footprint is not None,
        table is not None,
        kinds,
        x.size < 2**30,
    )
    x = cupy.ascontiguousarray(x)
    tables = (
        x if each is None else cupy.ascontiguousarray(cast(each, dtype))
        for each, dtype in [(footprint, np.dtype(bool)), (table, working)]
    )
    used = [modes.get(axis, "nearest") if n > 1 else "nearest" for axis, n in enumerate(shape)]
    axes = (
        int(n)
        for mode, length in zip(used, x.shape, strict=True)
        for n in (length, *folding(mode, length))
    )
    fill = np.float64(np.real(given["cval"])), np.bool_("constant" in used)
    launch(
        cupy, _source(window), "residency_window", x.size, x, result, *tables, *fill, x.size, *axes
    )
    return result


@functools.lru_cache(maxsize=256)
def _source(window: _Window) -> str:
    shape, before, (given, working, result) = window.shape, window.before, window.kinds
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    entry = " + ".join(["0", *(f"k{axis} * {math.prod(shape[axis + 1 :])}" for axis in axes)])
    step = _STEPS[window.how].format(add="fmaf(v, w, a)" if working == "f4" else "a + v * w")
    if window.has_table and window.how != "sum":
        step = f"v {'-' if window.how == 'minimum' else '+'}= table[k]; {step}"
    unrolling = {
        axis: math.prod(shape[axis:]) <= _MOST_UNROLLED or axis == axes[-1] for axis in axes
    }
    loops = {
        d: f"\n#pragma unroll {min(shape[d], _MOST_UNROLLED) if unrolling[d] else 1}\n"
        f"for (int k{d} = 0; k{d} < {shape[d]}; ++k{d})"
        for d in axes
    }
    return PRELUDE + _CODE.format(
        T=given,
        A=working,
        Y=result,
        I="i4" if window.is_small else "i8",
        lengths="".join(
            f", i8 n{d}, i8 below{d}, i8 above{d}, i8 sign{d}" for d in range(len(shape))
        ),
        positions=" ".join(
            f"const I p{d} = rest % I(n{d}), s{d} = stride; rest /= I(n{d}); stride *= I(n{d});"
            for d in reversed(range(len(shape)))
        ),
        step=f"if (footprint[k]) {{ {step} }}" if window.has_footprint else step,
        entry=f"{math.prod(shape) - 1} - ({entry})" if window.is_mirrored else entry,
        is_inside=" && ".join(
            [
                "true",
                *(f"p{d} >= {before[d]} && p{d} + {shape[d] - before[d]} <= n{d}" for d in axes),
            ]
        ),
        inside="".join(loops.values()),
        offsets="".join(f" + (k{d} - {before[d]}) * s{d}" for d in axes),
        outside="".join(
            f"\n#pragma unroll 1\nfor (int k{d} = 0; k{d} < {shape[d]}; ++k{d}) {{"
            f" i8 q{d} = p{d} + k{d} - {before[d]}; const bool out{d} = q{d} < 0 || q{d} >= n{d};"
            f" while (q{d} < 0 || q{d} >= n{d})"
            f" q{d} = (q{d} < 0 ? below{d} : above{d}) + sign{d} * q{d};"
            for d in axes
        ),
        is_out=" || ".join(["false", *(f"out{d}" for d in axes)]),
        folded="".join(f" + (q{d} - p{d}) * s{d}" for d in axes),
        closing="}" * len(axes),
        store="if (a != a) y[i] = a;"
        if window.how == "nan"
        else f"y[i] = {stored('a', working, result)};",
    )
