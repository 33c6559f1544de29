"""Elementwise operations that are not ufuncs: `where`, `clip`, `real` and `imag`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from residency.core.spec import Spec
from residency.graph.fusion.promotion import bound_of
from residency.graph.operations.elementwise import Elementwise


def _as(operand: Any, dtype: np.dtype[Any]) -> Any:
    if hasattr(operand, "astype"):
        return operand.astype(dtype, copy=False)
    return np.asarray(operand).astype(dtype)[()]


def _where(outputs: Sequence[Spec], condition: Any, a: Any, b: Any) -> Any:
    a, b = (_as(operand, outputs[0].dtype) for operand in (a, b))
    if isinstance(condition, np.generic | int | float | complex):  # CuPy needs an array here.
        condition = np.full_like(b if isinstance(a, np.generic) else a, bool(condition), bool)
    return np.where(condition if condition.dtype == bool else condition != 0, a, b)


def _clip(limits: Sequence[np.ufunc], outputs: Sequence[Spec], x: Any, *bounds: Any) -> Any:
    dtype = outputs[0].dtype
    pairs, given = zip(limits, bounds, strict=True), getattr(x, "dtype", dtype)
    bounds = tuple(bound_of(b, given, dtype, is_upper=limit is np.minimum) for limit, b in pairs)
    x, *cast = (_as(operand, dtype) for operand in (x, *bounds))
    if [isinstance(bound, np.generic) for bound in cast] == [True, True] and cast[0] <= cast[1]:
        return x.clip(*cast)
    for limit, bound in zip(limits, cast, strict=True):
        x = limit(x, bound)
    return x


@functools.cache
def clip(has_min: bool, has_max: bool) -> Elementwise:
    """`np.clip`, whose operands are the array and the bounds that are given."""

    def function(x: Any, *bounds: Any) -> Any:
        return np.clip(x, bounds[0] if has_min else None, bounds[-1] if has_max else None)

    limits = [np.maximum] * has_min + [np.minimum] * has_max
    shown = ", ".join("{}" if given else "None" for given in (True, has_min, has_max))
    on_gpu = functools.partial(_clip, limits)
    return Elementwise(function, None, f"clip({shown})", on_gpu=on_gpu, orders=True)


def _part(name: str) -> Elementwise:
    get = operator.attrgetter(name)
    return Elementwise(get, None, f"{{}}.{name}", on_gpu=lambda _, x: get(x).copy())


WHERE = Elementwise(np.where, None, "where({}, {}, {})", on_gpu=_where)
REAL, IMAG = _part("real"), _part("imag")
