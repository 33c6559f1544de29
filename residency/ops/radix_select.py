"""Order statistics of lines that are too long to sort, by counting the digits of their bits.

Each pass over the data takes a histogram of one digit, among the elements with the digits found
so far. Those add up over chunks, so nothing else is stored. A float32 takes two passes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.ops.creation import CREATORS
from residency.ops.primitive import binder

#: A sort holds about so many copies of its line, with two more lines on their way.
_COPIES = 8
#: Each quantile has two histograms in a pass. Beyond so many bins in one, a digit is half as long.
_MOST_QUANTILES, _MOST_BINS = 32, 2**21
#: Of the memory, for the histograms of a pass and all that follows from them.
_SHARE_FOR_BINS = 1 / 64


def is_worth_selecting(a: Any, axis: Any, quantiles: int) -> bool:
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    length = math.prod(a.shape[each] for each in axes)
    is_long = length * a.itemsize * _COPIES > binder(a).room() and length > 2**10
    return bool(is_long and a.size and a.itemsize <= 8 and 0 < quantiles <= _MOST_QUANTILES)


def selected(a: Any, axes: Sequence[int]) -> tuple[Any, Callable[[Any], Any]]:
    """How many of each line's elements are no NaN, and a function from ranks to those elements."""
    kept = [1 if at in axes else n for at, n in enumerate(a.shape)]
    lines, bits = math.prod(kept), 8 * a.itemsize
    most = min(_MOST_BINS, binder(a).room() * _SHARE_FOR_BINS / 8)
    width = min(16 if lines << 16 <= most else 8, bits)
    bins, arange = 1 << width, CREATORS[np.arange]

    def counts(shift: int, found: Any) -> Any:
        """Up to each value of one digit. The keys are made anew, so that they are never stored."""
        high = _keys(a) >> shift
        digits = (high & (bins - 1)).astype(np.int32)
        if lines > 1:
            digits = digits + arange(lines, dtype=np.int32).reshape(kept) * bins
        if found is not None:
            digits = np.where(high >> width == found.reshape(kept), digits, -1)
        each, _ = np.histogram(digits, lines * bins, (0, lines * bins))
        return each.reshape(lines, bins).cumsum(axis=1)

    @functools.cache
    def first_counts() -> Any:
        return counts(bits - width, None)

    def ranked(ranks: Any) -> Any:
        found = None
        for shift in range(bits - width, -1, -width):
            below = first_counts() if found is None else counts(shift, found)
            is_passed = below <= ranks[:, None]
            digit = is_passed.sum(axis=1).astype(f"u{a.itemsize}")
            found = digit if found is None else found << width | digit
            ranks = ranks - (below * is_passed).max(axis=1)
        return _values(found, a.dtype)

    return (a == a).sum(axis=tuple(axes)).reshape(lines), ranked


def _keys(x: Any) -> Any:
    """Unsigned integers in the order of the values. A NaN is the greatest."""
    keys, top = x.view(f"u{x.itemsize}"), 1 << (8 * x.itemsize - 1)
    if x.dtype.kind != "f":
        return keys ^ top if x.dtype.kind == "i" else keys
    return np.where(x != x, 2 * top - 1, np.where(keys >= top, ~keys, keys | top))


def _values(keys: Any, dtype: np.dtype[Any]) -> Any:
    top = 1 << (8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return np.where(keys >= top, keys ^ top, ~keys).view(dtype)
    return (keys ^ top if dtype.kind == "i" else keys).view(dtype)
