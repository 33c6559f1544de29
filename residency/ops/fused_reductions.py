"""The reductions that a generated kernel computes inside itself: of short axes, and of rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from residency.codegen.indexing import along_rows, element, filled, ordered, reinterpreted, repeated
from residency.core.spec import Spec
from residency.ir.nodes import Inline
from residency.ops.statistics import ArgExtreme, Folded, Mean, Statistic, Variance

#: One thread takes up to so many elements. Threads that share a row keep it in cache.
_LONGEST_SHORT, _LONGEST_ROW = 63, 2**15
#: In terms. Longer source takes far longer to compile.
_LONGEST_UNROLLED = 1024
_PLACE = np.dtype(np.int32)
#: Fewer outputs would leave the card idle, and are not worth a kernel of their own.
FEWEST_OUTPUTS, FEWEST_ROWS = 2**12, 2**7

Fusing = tuple[Inline | None, Callable[..., Any] | None]


def fused_reduction(
    method: Statistic, spec: Spec, axes: Sequence[int], keepdims: bool, dtype: np.dtype[Any]
) -> Fusing:
    n = math.prod(spec.shape[axis] for axis in axes)
    if spec.dtype.kind == "c" or getattr(method, "skips_nan", False):
        return None, None
    if _is_short(spec, axes):
        return Inline((n,), 3 * n), functools.partial(_in_a_thread, method, axes, keepdims, dtype)
    if _is_of_rows(spec, axes, keepdims) and spec.dtype.char in "fd" and dtype.char in "fd":
        return Inline((0,), 4, is_along_rows=True), functools.partial(_of_rows, method, dtype)
    return None, None


def fused_quantile(
    spec: Spec, q: float | None, axes: Sequence[int], keepdims: bool, dtype: np.dtype[Any]
) -> Fusing:
    """With no `q`, it is the median."""
    n = math.prod(spec.shape[axis] for axis in axes)
    if spec.size and _is_short(spec, axes):
        neighbours = functools.partial(_in_registers, axes, keepdims)
        return Inline((n,), n * n // 2), functools.partial(_quantile, neighbours, n, q, dtype)
    if spec.size and _is_of_rows(spec, axes, keepdims) and np.can_cast(spec.dtype, np.float32):
        traceable = functools.partial(_quantile, _by_bisection, n, q, dtype)
        return Inline((0,), 128, is_along_rows=True), traceable
    return None, None


def _is_of_rows(spec: Spec, axes: Sequence[int], keepdims: bool) -> bool:
    is_last = keepdims and axes == [spec.ndim - 1]
    return is_last and _LONGEST_SHORT < spec.shape[-1] <= min(
        _LONGEST_ROW, spec.size // FEWEST_ROWS
    )


def _is_short(spec: Spec, axes: Sequence[int]) -> bool:
    n = math.prod(spec.shape[axis] for axis in axes)
    return n <= _LONGEST_SHORT and spec.size // n >= FEWEST_OUTPUTS


def _in_a_thread(method: Any, axes: Sequence[int], keepdims: bool, dtype: Any, x: Any) -> Any:
    n, item = (
        math.prod(x._shape[axis] for axis in axes),
        functools.partial(element, x, axes, keepdims),
    )
    over = functools.partial(
        repeated, turns=range(1, n), is_unrolled=n * len(x._tape.nodes) < _LONGEST_UNROLLED
    )

    def fold(how: str, term: Callable[[Any], Any]) -> Any:
        return over(lambda at, total: [getattr(np, how)(total, term(item(at)))], [term(item(0))])[0]

    def better(at: Any, extreme: Any, place: Any) -> tuple[Any, Any]:
        new = getattr(np, method.how)(extreme, item(at))
        number = at.astype(_PLACE) if hasattr(at, "astype") else _PLACE.type(at)
        return new, np.where((new == extreme) | (extreme != extreme), place, number)

    if isinstance(method, Folded) and dtype == x.dtype == np.float32:
        method = replace(method, dtype=dtype)  # As in NumPy. Widening would take most of the time.
    if not isinstance(method, ArgExtreme):
        return _by_folds(method, fold, n).astype(dtype)
    first = item(0)
    return over(better, [first, filled(x._tape, _PLACE.type(0), first._shape)])[1].astype(dtype)


def _of_rows(method: Statistic, dtype: np.dtype[Any], x: Any) -> Any:
    result = _by_folds(method, lambda how, term: along_rows(how, term(x)), x._shape[-1])
    return result.astype(dtype)


def _by_folds(method: Statistic, fold: Callable[[str, Callable[[Any], Any]], Any], n: int) -> Any:
    """With the arithmetic of `statistics`. `fold` takes a ufunc's name, and an element's term."""
    if isinstance(method, Folded):
        if method.nan is None:
            return fold(method.how, lambda x: x.astype(method.dtype))
        return fold(method.how, lambda x: _without_nan(x, method.nan).astype(method.dtype))
    mean = fold("add", lambda x: x.astype(np.float64)) / n
    if isinstance(method, Mean):
        return mean
    assert isinstance(method, Variance)
    variance = fold("add", lambda x: np.square(x - mean)) / max(n - method.ddof, 0)
    return np.sqrt(variance) if method.root else variance


def _without_nan(x: Any, stand_in: Any) -> Any:
    return np.where(x != x, stand_in, x)


def _in_registers(axes: Sequence[int], keepdims: bool, x: Any, rank: int) -> list[Any]:
    """The element of this rank, and the next if there is one. Both are NaN if any element is."""
    n = math.prod(x._shape[axis] for axis in axes)
    items = ordered([element(x, axes, keepdims, at) for at in range(n)])
    return [items[rank], items[min(rank + 1, n - 1)]]


def _by_bisection(x: Any, rank: int) -> list[Any]:
    """The same along rows. Each pass finds one bit, of a key that is in the order of the values."""
    x, top = x.astype(np.float32), 2**31
    bits, where = reinterpreted(x, np.uint32), cast(Any, np.where)
    keys, low = where(bits >= top, ~bits, bits | top), filled(x._tape, np.uint32(0))

    def count(is_counted: Any) -> Any:
        return along_rows("add", is_counted.astype(np.int32))

    for bit in reversed(range(32)):
        low = where(count(keys < low | 1 << bit) <= rank, low | 1 << bit, low)
    above = along_rows("minimum", where(keys > low, keys, 2 * top - 1))
    high = np.where(count(keys <= low) > min(rank + 1, x._shape[-1] - 1), low, above)
    values = (reinterpreted(where(key >= top, key ^ top, ~key), "f4") for key in (low, high))
    has_nan = count(x != x) > 0
    return [np.where(has_nan, np.nan, value) for value in values]


def _quantile(
    neighbours: Callable[..., list[Any]],
    n: int,
    q: float | None,
    dtype: Any,
    /,
    *args: Any,
    **_: Any,
) -> Any:
    below, share = divmod((n - 1) * (0.5 if q is None else q), 1)
    low, high = (x.astype(np.float64) for x in neighbours(args[0], int(below)))
    if q is None:
        return ((low + high) / 2 if share else low).astype(dtype)
    gap = high - low
    return (low + gap * share if share < 0.5 else high - gap * (1 - share)).astype(dtype)
