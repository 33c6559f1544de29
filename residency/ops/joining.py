"""Concatenation, and the functions that come to it or to a broadcast: padding and repeating."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from residency.codegen import indexing
from residency.core.spec import Spec, resized
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Inline, SliceMap, SplitRule
from residency.ir.samples import Samples
from residency.ops.primitive import Primitive, UnsupportedError, described, plain_rules

#: More operands are cut along their other axes only, since each chunk looks at them all.
_MOST_PLACED = 8


@dataclass(frozen=True)
class Concatenate(Primitive):
    """Its operands have one dtype."""

    axis: int
    keeps_order = True
    pattern = "concatenate({}, ...)"

    def evaluate(self, *operands: Any) -> Any:
        return np.concatenate([x for x in operands if x is not None], self.axis)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        specs = [value.spec for value in arguments.values]
        axis = normalize_axis_index(self.axis, specs[0].ndim)
        self.evaluate(*(np.empty(resized(spec, axis, 0).shape) for spec in specs))
        edges = list(itertools.accumulate((spec.shape[axis] for spec in specs), initial=0))
        returns = resized(specs[0], axis, span := edges[-1])
        others = [each for each in range(returns.ndim) if each != axis]
        rules = plain_rules(returns.shape, others, len(specs)) if all(np.diff(edges)) else []
        if len(specs) <= _MOST_PLACED and span > 1:
            maps = tuple(SliceMap(range(b - a), range(a, b)) for a, b in itertools.pairwise(edges))
            rules.append(SplitRule(span, (axis,) * len(specs), (axis,), span, slice_maps=maps))
        rules.sort(key=lambda rule: rule.outputs[0] or 0)
        traceable = functools.partial(indexing.concatenated, axis)
        body = Body(arguments, self.evaluate, self.evaluate, traceable=traceable)
        inline = Inline((1,) * len(specs)) if len(specs) <= _MOST_PLACED else None
        return described(returns, rules, body, allocates=True, inline=inline)


def concatenated(parts: Sequence[Any], axis: int, dtype: Any = None) -> Any:
    """Of symbols."""
    dtype = np.result_type(*(x.dtype for x in parts)) if dtype is None else dtype
    return Concatenate(operator.index(axis))(*(x.astype(dtype, copy=False) for x in parts))


def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if np.asarray(pad_width).dtype.kind != "i" or np.min(pad_width) < 0 or not array.ndim:
        raise UnsupportedError
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    fills = np.broadcast_to(constant_values, (array.ndim, 2))
    for axis, (before, after) in enumerate(widths):
        ends = [
            [_border(array, axis, width, mode, side, fills[axis, side])] if width else []
            for side, width in enumerate((before, after))
        ]
        array = concatenated([*ends[0], array, *ends[1]], axis) if before or after else array
    return array.copy()


def _border(x: Any, axis: int, width: int, mode: Any, side: int, fill: Any) -> Any:
    """Side 0 is before the array."""
    shape, length = resized(Spec.of(x), axis, width).shape, x.shape[axis]
    if mode == "constant":
        return np.full_like(x, fill, shape=shape)
    starts = {"edge": (0, length - 1), "wrap": (length - width, 0)}
    starts |= {"symmetric": (0, length - width), "reflect": (1, length - width - 1)}
    taken = 1 if mode == "edge" else width
    if mode not in starts or taken + (mode == "reflect") > length:
        raise UnsupportedError
    part = x[(*[slice(None)] * axis, slice(start := starts[mode][side], start + taken))]
    return np.broadcast_to(np.flip(part, axis) if mode in ("symmetric", "reflect") else part, shape)


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = a
    if axis is None:
        return roll(x.reshape(-1), np.sum(shift), 0).reshape(x.shape).copy()
    for by, each in np.broadcast(shift, axis):
        before = [slice(None)] * (each := normalize_axis_index(each, x.ndim))
        if cut := -operator.index(by) % max(x.shape[each], 1):
            x = concatenated([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], each)
    return x.copy()


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None or not a.ndim:
        a, axis = a.reshape(-1), 0
    axis, count = normalize_axis_index(axis, a.ndim), operator.index(repeats)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, count, *after))
    return spread.copy().reshape(*before, length * count, *after)


def tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    x = A[(*[None] * (len(counts) - A.ndim), ...)]
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            spread = np.broadcast_to(np.expand_dims(x, axis), (*before, count, length, *after))
            x = spread.reshape(*before, count * length, *after)
    return x.copy()
