"""The NumPy functions that take symbolic values, and the operations that each call comes to."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from residency.core.errors import PlanError
from residency.core.trees import is_among
from residency.introspection.purity import is_kernel
from residency.ir.splits import is_whole_number
from residency.ops import reductions, selection
from residency.ops.histogram import Histogram
from residency.ops.indexing import Transpose
from residency.ops.primitive import Primitive


class Record(Protocol):
    def __call__(self, operation: Primitive, /, *operands: Any, view: bool = False) -> Any:
        """Add an operation to the trace. With `view`, NumPy's result shares the first's memory."""


class UnsupportedError(Exception):
    """A call has an argument that cannot be traced. The message names it."""


def _reduction(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(function)
    positional = list(signature.parameters)[1:]

    def handler(record: Record, a: Any, *args: Any, **kwargs: Any) -> Any:
        signature.bind(a, *args, **kwargs)
        given = dict(zip(positional, args, strict=False)) | kwargs
        options = {_SYNONYMS.get(k, k): value for k, value in given.items() if value is not None}
        for option, value in options.items():
            if option not in ("axis", "keepdims", "dtype", "ddof") or type(value) is type(a):
                raise UnsupportedError(f"{option}=")
        return record(reductions.Reduction(name, options), a)

    return handler


_SYNONYMS = {"correction": "ddof"}


def _by_value(axes: Any) -> Any:
    return tuple(axes) if isinstance(axes, list | np.ndarray) and np.ndim(axes) else axes


def _reordering(function: Callable[..., Any]) -> Callable[..., Any]:
    def handler(record: Record, a: Any, *args: Any, **kwargs: Any) -> Any:
        pattern = f"{function.__name__}({{}})" if args or kwargs else "{}.T"
        if function is np.matrix_transpose:
            pattern = "{}.mT"
        named = tuple((name, _by_value(axes)) for name, axes in kwargs.items())
        reordering = Transpose(function, pattern, tuple(map(_by_value, args)), named)
        return record(reordering, a, view=True)

    return handler


def _where(record: Record, condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise UnsupportedError("a condition alone")
    return record(selection.WHERE, condition, *choices)


def _clip(
    record: Record, a: Any, a_min: Any = None, a_max: Any = None, *out: Any, **more: Any
) -> Any:
    a_min, a_max = more.pop("min", a_min), more.pop("max", a_max)
    for option, value in [*(("out", value) for value in out), *more.items()]:
        if value is not None:
            raise UnsupportedError(f"{option}=")
    bounds = [bound for bound in (a_min, a_max) if bound is not None]
    if not bounds:
        return a.copy()
    return record(selection.clip(a_min is not None, a_max is not None), a, *bounds)


def _histogram(
    record: Record,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r}")
    if isinstance(bins, np.ndarray) and not bins.ndim:
        bins = bins[()]
    count, limits = None, [bins]
    if np.isscalar(bins) and not hasattr(bins, "__array_function__"):
        if not is_whole_number(bins) or operator.index(bins) < 1:  # type: ignore[arg-type]
            raise PlanError(
                f"np.histogram has bins={bins!r}. Give a whole number from 1, or edges."
            )
        count = operator.index(bins)  # type: ignore[arg-type]
        ends = (("min", 0), ("max", 1))  # NumPy's range for no data is (0, 1).
        from_data = (record(reductions.Reduction(name, {}, if_empty), a) for name, if_empty in ends)
        low, high = from_data if range is None else range
        limits = [low, high]
    operation = Histogram(count, weights is not None, bool(density))
    return record(operation, a, *limits, *([] if weights is None else [weights]))


def _full_like(
    record: Record, a: Any, fill_value: Any, dtype: Any = None, order: str = "K", **more: Any
) -> Any:
    for option in (name for name, value in more.items() if name != "subok" and value is not None):
        raise UnsupportedError(f"{option}=")
    if type(fill_value) is type(a) or np.ndim(fill_value):
        raise UnsupportedError("an array as fill_value")
    fill = np.full((), fill_value, a.dtype if dtype is None else dtype)[()]
    return record(selection.WHERE, a == a, fill, fill)


def _einsum(
    record: Record, subscripts: Any, *operands: Any, optimize: Any = None, **more: Any
) -> Any:
    """As a product and a sum, where one operand has every axis. xarray's weights come to this."""
    given, arrow, kept = str(subscripts).replace("...", "").replace(" ", "").partition("->")
    terms = given.split(",")
    axes = max(terms, key=len)
    ranks = [len(set(term) & set(axes)) for term in terms]
    if more or not (arrow and ranks == list(map(len, terms)) == list(map(np.ndim, operands))):
        raise UnsupportedError("these subscripts")
    factors = (
        np.transpose(x, [term.index(axis) for axis in axes if axis in term])[
            tuple(slice(None) if axis in term else None for axis in axes)
        ]
        for term, x in zip(terms, operands, strict=True)
    )
    product = functools.reduce(operator.mul, factors)
    summed = tuple(at for at, axis in enumerate(axes) if axis not in kept)
    left = [axis for axis in axes if axis in kept]
    return np.transpose(product.sum(summed, product.dtype), [left.index(axis) for axis in kept])


def _result_type(record: Record, *given: Any) -> Any:
    return np.result_type(*(x.dtype if hasattr(x, "__array_function__") else x for x in given))


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, name): _reduction(getattr(np, name), name) for name in reductions.NAMES},
    np.amin: _reduction(np.amin, "min"),
    np.amax: _reduction(np.amax, "max"),
    **{f: _reordering(f) for f in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)},
    np.where: _where,
    np.clip: _clip,
    np.full_like: _full_like,
    np.zeros_like: lambda record, a, *args, **kwargs: _full_like(record, a, 0, *args, **kwargs),
    np.ones_like: lambda record, a, *args, **kwargs: _full_like(record, a, 1, *args, **kwargs),
    np.einsum: _einsum,
    np.result_type: _result_type,
    np.histogram: _histogram,
    np.real: lambda record, val: record(selection.REAL, val, view=True),
    np.imag: lambda record, val: record(selection.IMAG, val, view=True),
    np.astype: lambda record, x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda record, a, order="K", subok=False: a.copy(),
}

_TRACED = (*FUNCTIONS, np.shape, np.ndim, np.size)


def is_traced(thing: Any) -> bool:
    """Whether a pipeline's function can only hand calls of this to the tracer."""
    return is_kernel(thing) or is_among(thing, _TRACED)


#: The array methods that are one of those functions, with the array as its first argument.
METHODS = [*(name for name in reductions.NAMES if not name.startswith("nan")), "clip", "swapaxes"]

#: The ufuncs whose `reduce` is one of those functions.
REDUCING: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.fmin: np.nanmin,
    np.fmax: np.nanmax,
    np.logical_or: np.any,
    np.logical_and: np.all,
}
