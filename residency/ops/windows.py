"""`sliding_window_view`. A slice of its windows becomes their stride, so no others are made."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from residency.codegen.indexing import viewed
from residency.core.namespaces import xp
from residency.ir.nodes import IndexMap
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import UnsupportedError
from residency.ops.views import VIEW, Index, for_every_axis


@dataclass(frozen=True)
class _Windows:
    axis: int
    length: int
    step: int = 1

    def __call__(self, x: Any) -> Any:
        every = (*[slice(None)] * self.axis, slice(None, None, self.step))
        return sliding_window_view(x, self.length, self.axis)[every]

    def copied(self, x: Any) -> Any:
        starts = xp(x).arange(0, x.shape[self.axis] - self.length + 1, self.step)
        taken = x.take(starts[:, None] + xp(x).arange(self.length), self.axis)
        return np.moveaxis(taken, self.axis + 1, -1)

    def of(self, x: Any) -> Any:
        dims, overlap = labels(x.ndim, [self.axis]), max(self.length - self.step, 0)
        count = (x.shape[self.axis] - self.length) // self.step + 1
        return library_call(
            self,
            [Cut(x, dims)],
            {},
            name="windows",
            out=(*(count if label == "." else label for label in dims), self.length),
            dtype=x.dtype,
            halos=((self.axis, self.axis, IndexMap(0, overlap, self.step, trim=not overlap)),),
            is_view=True,
            is_writable=False,
            on_gpu=self.copied,
            inline=VIEW,
            traceable=functools.partial(viewed, self),
        )


def windows(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    lengths = np.atleast_1d(window_shape).tolist()
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, None, True)
    for at, n in zip(axes, lengths, strict=True):
        if not (type(n) is int and 0 < n <= x.shape[at]):
            raise UnsupportedError
        x = _Windows(at, n).of(x)
    return x


def indexed(x: Any, index: Any) -> Any:
    """A basic index of a symbol."""
    functions = (getattr(view, "function", None) for view in reversed(x._views))
    last: list[Any] = list(itertools.takewhile(lambda f: type(f) is _Windows, functions))[::-1]
    if not last:
        return Index(index)(x)
    items = for_every_axis(Index(index).items, x.ndim)
    own = [item for item in items if item is not None]
    axes, rank = [each.axis for each in last], x.ndim - len(last)
    if len(own) != x.ndim or len(set(axes)) < len(axes) or max(axes) >= rank:
        return Index(index)(x)
    places, crop = [at for at, item in enumerate(items) if item is not None], [slice(None)] * rank
    for at, each in enumerate(last):
        item = own[each.axis]
        if type(item) is slice and (chosen := range(x.shape[each.axis])[item]) and chosen.step > 1:
            crop[each.axis] = slice(chosen[0] * each.step, chosen[-1] * each.step + each.length)
            items[places[each.axis]] = slice(None)
            last[at] = replace(each, step=each.step * chosen.step)
    if all(each == slice(None) for each in crop):
        return Index(index)(x)
    base = Index(tuple(crop))(type(x)(x._tracer, x._storage, True, x._views[: -len(last)]))
    return Index(tuple(items))(functools.reduce(lambda y, each: each.of(y), last, base))
