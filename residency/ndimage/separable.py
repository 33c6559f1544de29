"""The filters that are a series of passes along one axis each, on the GPU.

A pass does SciPy's arithmetic in SciPy's order, in float64, so both sides round alike. That matters
most for integers, where each pass truncates and CuPy's own filters are off by one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from residency.codegen.indexing import entry, repeated
from residency.codegen.lowering import cast, stencil
from residency.codegen.scalar_tracer import ScalarExpr
from residency.core.errors import OptionError
from residency.core.namespaces import scipy, xp
from residency.ndimage.arguments import Given, by_axis, delivered, modes_of, output_dtype
from residency.ndimage.neighbours import Neighbours, stored

_LEAST_SIGMA = 1e-15
_MOST_UNROLLED = 40
#: Passes that read more for one output are faster if each is stored.
_MOST_IN_SEVERAL = 9
#: The parameters that may have a value for each axis.
_BY_AXIS = {
    "gaussian_filter": ("sigma", "order", "radius", "mode"),
    "uniform_filter": ("size", "origin", "mode"),
}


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


def _derivative(smoothing: tuple[float, ...], given: Given) -> list[Pass]:
    rank = given["input"].ndim
    along = normalize_axis_index(given["axis"], rank)
    across = [Pass(axis, smoothing) for axis in range(rank) if axis != along]
    return [Pass(along, (-1.0, 0.0, 1.0)), *across]


def _laplace(given: Given) -> list[Pass]:
    return [Pass(axis, (1.0, -2.0, 1.0), adds=at > 0) for at, axis in enumerate(modes_of(given))]


FILTERS: dict[str, Callable[[Given], list[Pass]]] = {
    "gaussian_filter": _gaussian,
    "uniform_filter": _uniform,
    "sobel": functools.partial(_derivative, (1.0, 2.0, 1.0)),
    "prewitt": functools.partial(_derivative, (1.0, 1.0, 1.0)),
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
    return _in_turn(stencil, passes, modes, dtype, fill, x)


def _in_turn(
    apply: Callable[..., Any],
    passes: list[Pass],
    modes: dict[int, str],
    dtype: np.dtype[Any],
    fill: float,
    x: Any,
) -> Any:
    result = x
    for each in passes:
        one = _OnePass(each, modes[each.axis], fill, dtype.str)
        result = apply(one, x, result) if each.adds else apply(one, result)
    return result


def as_one_graph(name: str, given: Given) -> tuple[int, Callable[..., Any]] | None:
    """How many elements it reads for each output, and its scalar graph, unless passes cost less."""
    passes = FILTERS[name](given)
    lengths = [len(each.weights) for each in passes]
    taps = sum(lengths) if any(each.adds for each in passes) else math.prod(lengths)
    if not passes or (len(passes) > 1 and taps > _MOST_IN_SEVERAL):
        return None
    setting = modes_of(given), output_dtype(name, given), float(np.real(given["cval"]))
    return taps, functools.partial(_in_turn, operator.call, passes, *setting)


def in_two(name: str, given: Given) -> tuple[Given, Given] | None:
    """The arguments of two calls that give the same, of which the second is the last pass."""
    if name not in _BY_AXIS or len(passes := FILTERS[name](given)) < 2 or as_one_graph(name, given):
        return None
    values = {key: by_axis(given, key) for key in _BY_AXIS[name]}
    *first, last = (each.axis for each in passes)

    def along(*axes: int) -> Given:
        own = {key: tuple(each[axis] for axis in axes) for key, each in values.items()}
        return {**given, **own, "axes": axes}

    return along(*first), along(last)


@dataclass(frozen=True, slots=True)
class _OnePass:
    along: Pass
    mode: str
    fill: float
    dtype: str

    def __call__(self, x: ScalarExpr, earlier: ScalarExpr | None = None) -> Any:
        weights, axis, divisor = self.along.weights, self.along.axis, self.along.divisor
        before = len(weights) // 2 + self.along.origin
        after, sign = len(weights) - 1 - before, 0
        if before == after and divisor == 1:
            mirrored = (tuple(s * w for w in weights[:before:-1]) for s in (1, -1))
            sign = next(
                (s for s, each in zip((1, -1), mirrored, strict=True) if each == weights[:before]),
                0,
            )
        near = Neighbours(x, {axis: len(weights)}, {axis: self.mode}, np.float64(self.fill))

        def step(turn: Any, total: Any) -> list[Any]:
            term = near.at({axis: turn + -before})
            if sign:
                other = near.at({axis: turn * -1 + before})
                term = term + other if sign > 0 else term - other
            return [total + term * entry(weights, turn)]

        first = 0 if sign else after
        start = near.at({axis: first}) * entry(weights, first + before)
        (total,) = repeated(
            step, [start], range(before + first), is_unrolled=before + first <= _MOST_UNROLLED
        )
        result = stored(total if divisor == 1 else total / divisor, np.dtype(self.dtype))
        return result if earlier is None else earlier + result
