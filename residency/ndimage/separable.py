"""The filters that are a series of passes along one axis each, and their CUDA kernel.

It does SciPy's arithmetic in SciPy's order, in float64, so both sides round alike. That matters
most for integers, where each pass truncates and CuPy's own filters are off by one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from residency.codegen.lowering import cast
from residency.codegen.nvrtc import launch
from residency.codegen.scalar_graph import Kind, kind_of
from residency.codegen.templates import PRELUDE, converted
from residency.core.errors import OptionError
from residency.core.namespaces import scipy, xp
from residency.ndimage.arguments import WRAPPING, Given, by_axis, delivered, modes_of, output_dtype

_LEAST_SIGMA = 1e-15

#: For a short filter, each thread makes several neighbouring outputs from inputs in registers.
_STRIP = 4
_MOST_IN_REGISTERS = 40

_CODE = """
__device__ const double weight[] = {{{weights}}};
extern "C" __global__ void residency_pass(
    const {T}* __restrict__ x, {Y}* y, i8 threads, i8 length, i8 inner,
    bool filled, f8 fill, i8 below, i8 above, i8 sign
) {{
const i8 i = i8(blockIdx.x) * blockDim.x + threadIdx.x;
if (i >= threads) return;
const {index} line = ({index})i / ({index})inner, strips = (length + {strip} - 1) / {strip};
const long long position = (long long)(line % strips) * {strip};
const long long start = (line / strips * length + position) * inner + (i - line * inner);
const {T}* here = x + start;
auto load = [&](int k) {{
    long long q = position + k;
    const bool outside = q < 0 || q >= length;
    {folds} (q < 0 || q >= length) q = (q < 0 ? below : above) + sign * q;
    const double value = here[(q - position) * inner];
    return filled && outside ? (double)fill : value;
}};
{reading}
{Y}* out = y + start;
#pragma unroll
for (int r = 0; r < {strip}; ++r) {{
    double sum = at(r + {first}) * weight[{first} + {before}];
    #pragma unroll {unrolled}
    for (int k = -{before}; k < {first}; ++k)
        sum += ({term}) * weight[k + {before}];
    if (position + r < length) out[r * inner] = {result};
}}
}}
"""
_FROM_MEMORY = "auto at = load;"
_FROM_REGISTERS = """
double held[{count}];
if (position >= {before} && position - {before} + {count} <= length) {{
    #pragma unroll
    for (int k = 0; k < {count}; ++k) held[k] = (double)here[(k - {before}) * inner];
}} else {{
    #pragma unroll
    for (int k = 0; k < {count}; ++k) held[k] = load(k - {before});
}}
auto at = [&](int k) {{ return held[k + {before}]; }};
"""


@dataclass(frozen=True, slots=True)
class Pass:
    axis: int
    weights: tuple[float, ...]
    origin: int = 0
    divisor: int = 1
    adds: bool = False
    """Whether it filters the input and adds to the result, instead of filtering the result."""


def _gaussian(given: Given) -> list[Pass]:
    orders, radii = by_axis(given, "order"), by_axis(given, "radius")
    return [
        Pass(axis, _gaussian_weights(float(sigma), orders[axis], given["truncate"], radii[axis]))
        for axis, sigma in by_axis(given, "sigma").items()
        if sigma > _LEAST_SIGMA
    ]


@functools.lru_cache(maxsize=256)
def _gaussian_weights(
    sigma: float, order: int, truncate: float, radius: int | None
) -> tuple[float, ...]:
    """SciPy's own weights, read from its response to an impulse."""
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    impulse = (np.arange(-radius, radius + 1) == 0).astype(np.float64)
    blur = scipy(impulse).ndimage.gaussian_filter1d
    return tuple(blur(impulse, sigma, order=order, mode="constant", radius=radius)[::-1].tolist())


def _uniform(given: Given) -> list[Pass]:
    origins, passes = by_axis(given, "origin"), []
    for axis, size in by_axis(given, "size").items():
        if size > 1:
            if not 0 <= size // 2 + origins[axis] < size:
                raise OptionError(
                    f"origin={given['origin']!r} lies outside a box of size {size}.\n"
                    f"Give one from {-(size // 2)} to {(size - 1) // 2}."
                )
            passes.append(Pass(axis, (1.0,) * int(size), int(origins[axis]), divisor=int(size)))
    return passes


def _sobel(given: Given) -> list[Pass]:
    rank = given["input"].ndim
    along = normalize_axis_index(given["axis"], rank)
    across = [Pass(axis, (1.0, 2.0, 1.0)) for axis in range(rank) if axis != along]
    return [Pass(along, (-1.0, 0.0, 1.0)), *across]


def _laplace(given: Given) -> list[Pass]:
    return [Pass(axis, (1.0, -2.0, 1.0), adds=at > 0) for at, axis in enumerate(modes_of(given))]


FILTERS: dict[str, Callable[[Given], list[Pass]]] = {
    "gaussian_filter": _gaussian,
    "uniform_filter": _uniform,
    "sobel": _sobel,
    "laplace": _laplace,
}


def on_gpu(name: str, given: Given) -> Any:
    x, dtype, fill = given["input"], output_dtype(name, given), complex(given["cval"])
    filtered = functools.partial(_filtered, FILTERS[name](given), modes_of(given))
    if x.dtype.kind != "c" and dtype.kind != "c":
        return delivered(filtered(x, dtype, fill.real), given)
    if dtype.kind != "c":
        raise OptionError(
            f"{name} cannot store a complex result as {dtype}.\nGive a complex dtype."
        )
    result = xp(x).empty(x.shape, dtype)
    result.real = filtered(x.real, result.real.dtype, fill.real)
    result.imag = filtered(x.imag, result.real.dtype, fill.imag)
    return delivered(result, given)


def _filtered(
    passes: list[Pass], modes: dict[int, str], x: Any, dtype: np.dtype[Any], fill: float
) -> Any:
    if not passes or not x.size:
        return cast(x, dtype).copy()
    cupy = xp(x)
    result = x = cupy.ascontiguousarray(x)
    for each in passes:
        source, result = (x, result) if each.adds else (result, cupy.empty(x.shape, dtype))
        length, inner = x.shape[each.axis], math.prod(x.shape[each.axis + 1 :])
        strip = _STRIP if len(each.weights) <= _MOST_IN_REGISTERS else 1
        is_short = length <= len(each.weights) + strip
        kinds = kind_of(source.dtype), kind_of(dtype)
        code = _source(replace(each, axis=0), kinds, strip, is_short, x.size < 2**31)
        mode, threads = modes[each.axis], x.size // length * -(-length // strip)
        boundary = (np.bool_(mode == "constant"), np.float64(fill), *folding(mode, length))
        launch(
            cupy, code, "residency_pass", threads, source, result, threads, length, inner, *boundary
        )
        del source
    return result


@functools.lru_cache(maxsize=256)
def _source(
    each: Pass, kinds: tuple[Kind, Kind], strip: int, is_short: bool, is_small: bool
) -> str:
    """The weights are part of the code: an upload would queue behind the chunks on the link."""
    weights, origin, divisor, adds = each.weights, each.origin, each.divisor, each.adds
    before = len(weights) // 2 + origin
    after = len(weights) - 1 - before
    first, term = after, "at(r + k)"
    for sign in "+-" if before == after and divisor == 1 else "":
        if weights[:before] == tuple(w if sign == "+" else -w for w in weights[:before:-1]):
            first, term = 0, f"at(r + k) {sign} at(r - k)"
    value = "sum" if divisor == 1 else f"sum / {divisor}.0"
    value = stored(value, "f8", kinds[1])
    fits = len(weights) <= _MOST_IN_REGISTERS
    in_registers = _FROM_REGISTERS.format(count=len(weights) + strip - 1, before=before)
    return PRELUDE + _CODE.format(
        T=kinds[0],
        Y=kinds[1],
        weights=", ".join(map(repr, weights)),
        index="unsigned" if is_small else "long long",
        strip=strip,
        reading=in_registers if fits else _FROM_MEMORY,
        unrolled="" if fits else 4,
        folds="while" if is_short else "if",
        before=before,
        first=first,
        term=term,
        result=f"{kinds[1]}(out[r * inner] + {value})" if adds else value,
    )


def stored(text: str, given: Kind, kind: Kind) -> str:
    """A value as SciPy stores it: through float64, and to booleans through a byte."""
    if given == kind and kind not in ("i8", "u8"):
        return text
    return f"{kind}({converted(f'f8({text})', 'f8', {'b1': 'u1', 'u4': 'i8'}.get(kind, kind))})"


def folding(mode: str, length: int) -> tuple[int, int, int]:
    """A position q outside the axis moves to `below + sign * q` or `above + sign * q`."""
    rules = {
        WRAPPING: (length, -length, 1),
        "reflect": (-1, 2 * length - 1, -1),
        "mirror": (0, 2 * length - 2, -1),
    }
    return rules[mode] if mode in rules and length > 1 else (0, length - 1, 0)
