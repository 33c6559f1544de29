"""The table: each of NumPy's functions that has a rule, and the primitives that a call comes to.

A rule takes the function's arguments. If it raises `UnsupportedError`, treats a symbolic value in a
way that it does not allow, or needs what is not known yet, the call is an opaque step instead.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from residency.core.errors import PlanError
from residency.introspection.purity import is_kernel
from residency.ir.splits import is_whole_number
from residency.ops import (
    creation,
    joining,
    lines,
    products,
    reductions,
    selection,
    subscripts,
    transforms,
)
from residency.ops.convolution import convolution, convolve
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import UNLIKE, in_double
from residency.ops.histogram import Histogram
from residency.ops.inlining import inlined
from residency.ops.library import Cut, labels, library_call
from residency.ops.masks import Bincount
from residency.ops.primitive import (
    UnsupportedError,
    binder,
    has_symbols,
    is_symbolic,
    order_letter,
)
from residency.ops.views import Broadcast, Reshape, Transpose
from residency.ops.windows import windows

Rule = Callable[..., Any]


def _reduction(function: Callable[..., Any], name: str) -> Rule:
    signature = inspect.signature(function)
    positional = list(signature.parameters)[1:]

    def rule(a: Any, *args: Any, **kwargs: Any) -> Any:
        signature.bind(a, *args, **kwargs)
        given = dict(zip(positional, args, strict=False)) | kwargs
        options = {
            _SYNONYMS.get(key, key): value
            for key, value in given.items()
            if value is not None and value is not signature.parameters[key].default
        }
        if name in ("min", "max") and "initial" in options and a.size:
            initial = a.dtype.type(options.pop("initial"))
            return getattr(np, f"{name}imum")(rule(a, **options), initial)
        if not options.keys() <= {"axis", "keepdims", "dtype", "ddof"} or has_symbols(options):
            raise UnsupportedError
        return reductions.Reduction(name, options)(a)

    return rule


_SYNONYMS = {"correction": "ddof"}


def _by_value(axes: Any) -> Any:
    axes = np.array(axes).tolist() if has_symbols(axes) else axes
    return tuple(axes) if isinstance(axes, list | np.ndarray) and np.ndim(axes) else axes


def _reordering(function: Callable[..., Any]) -> Rule:
    def rule(a: Any, *args: Any, **kwargs: Any) -> Any:
        pattern = f"{function.__name__}({{}})" if args or kwargs else "{}.T"
        if function is np.matrix_transpose:
            pattern = "{}.mT"
        named = tuple((name, _by_value(axes)) for name, axes in kwargs.items())
        return Transpose(function, pattern, tuple(map(_by_value, args)), named)(a)

    return rule


def _lengths(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))


def _reshape(a: Any, shape: Any, order: str = "C", *, copy: Any = None, flat: bool = False) -> Any:
    lengths = _lengths(shape)
    if type(shape) is tuple and not shape and not getattr(a, "_is_overwritable", True):
        return a
    if (order := order_letter(order)) == "K" and not flat:
        raise ValueError("order 'K' is not permitted for reshaping")
    if order not in "CF" and not a._is_ordered:
        if (layout := a._layout) is None or not layout.flags.forc:
            raise PlanError(
                f"{a._name} is not known to be in C's or Fortran's order in memory.\n"
                f'Give order="C" or "F", not "{order}".'
            )
        order = "C" if layout.flags.c_contiguous else "F"
    if order == "F":
        backward = _reshape(a.T, lengths[::-1], copy=copy, flat=flat)
        return backward.T if len(lengths) > 1 else backward
    return Reshape(lengths, flat)(a.copy() if copy else a)


def _squeeze(a: Any, axis: Any = None) -> Any:
    ones = [at for at, n in enumerate(a.shape) if n == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(axes) <= set(ones):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    index = (0 if at in axes else slice(None) for at in range(a.ndim))
    return a[(*index, ...)] if a._is_overwritable else a


def _expand_dims(a: Any, axis: Any) -> Any:
    axes = normalize_axis_tuple(axis, rank := a.ndim + np.size(axis))
    return a[tuple(None if at in axes else slice(None) for at in range(rank))]


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(x if x.shape == shape else Broadcast(shape)(x) for x in map(symbolic, arrays))


def _concatenate(
    arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [x.reshape(-1) if axis is None else x for x in map(symbolic, arrays)]
    dtype = np.concatenate(
        [np.empty(0, x.dtype) for x in parts], dtype=dtype, casting=casting
    ).dtype
    return joining.concatenated(parts, axis or 0, dtype)


def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    dims = labels(a.ndim, normalize_axis_tuple((axis1, axis2), a.ndim))
    function = functools.partial(np.diagonal, offset=offset, axis1=axis1, axis2=axis2)
    out = (*dims.replace(".", ""), function(np.broadcast_to(0, a.shape)).shape[-1])
    view = {"is_view": True, "is_writable": False, "out": out, "dtype": a.dtype}
    return library_call(function, [Cut(a, dims)], {}, name="diagonal", **view)


def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1 or k:
        raise UnsupportedError
    return np.where(creation.CREATORS[np.eye](len(v), dtype=bool), v, v.dtype.type(0))


def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    if p.dtype.kind != "f" or p.shape[axis] < 2:
        raise UnsupportedError
    steps, half = np.diff(p, axis=axis), period / 2
    shortest = (steps + half) % period - half
    shortest = np.where((shortest == -half) & (steps > 0), half, shortest)
    turns = np.where(abs(steps) < (half if discont is None else discont), 0, shortest - steps)
    first, rest = np.split(p, [1], axis)
    return np.concatenate([first, rest + turns.cumsum(axis)], axis)


def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        return (mean, np.full_like(mean, a.size / mean.size)[()]) if returned else mean
    a, weights = symbolic(a), symbolic(weights)
    if weights.shape != a.shape:
        if weights.shape != (a.shape[axis],):
            raise UnsupportedError
        weights = weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))][
            (*[None] * (axis % a.ndim),)
        ]
    dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
    total = weights.sum(axis, dtype, keepdims=keepdims)
    total = library_call(
        _divisor, [Cut(total, labels(total.ndim))], {}, name="sum(weights)", is_step=False
    )
    mean = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()[()]) if returned else mean


def _divisor(total: Any) -> Any:
    if not total.all():
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total.copy()


def _where(condition: Any, *choices: Any) -> Any:
    return selection.WHERE(condition, *choices) if choices else subscripts.nonzero(condition)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    bounds = [bound for bound in (low, high) if bound is not None]
    return selection.clip(low is not None, high is not None)(a, *bounds) if bounds else a.copy()


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    if a.dtype.char not in "fd" or abs(decimals) > 22:
        return library_call(np.round, [Cut(a, labels(a.ndim)), decimals], {})
    scale = 10.0 ** abs(decimals)
    return np.rint(a / scale) * scale if decimals < 0 else np.rint(a * scale) / scale


def _polyfit(x: Any, *args: Any, **kwargs: Any) -> Any:
    """A trial's integers are all zero, and LAPACK would print its complaints."""
    return library_call(np.polyfit, [symbolic(x) + 0.0, *args], kwargs, why_cpu=UNLIKE)


def _looked_up(function: Callable[..., Any], at: int = 0, **fields: Any) -> Rule:
    """For a function that looks each element of one argument up in tables."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        given = [
            np.asarray(x) if type(x) in (list, tuple, range) and not has_symbols(x) else x
            for x in args
        ]
        if len(given) <= at:
            raise UnsupportedError
        given[at] = Cut(x := symbolic(given[at]), labels(x.ndim))
        return library_call(function, given, kwargs, **fields)

    return rule


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    factors = (
        [] if weights is None else [symbolic(weights).astype(float, casting="safe", copy=False)]
    )
    return Bincount(operator.index(minlength))(symbolic(x), *factors)


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    np.copyto(
        np.empty(0, dst.dtype),
        src if np.isscalar(src) and not is_symbolic(src) else np.empty(0, symbolic(src).dtype),
        casting,
    )
    src = creation.array(src, dst.dtype, copy=None if is_symbolic(src) else True)
    dst[...] = src if where is True else np.where(where, src, dst)


def _written(function: Callable[..., Any], x: Any, args: Any, kwargs: Any) -> Any:
    function(x := x.copy(), *args, **kwargs)
    return x


def writing(function: Callable[..., Any]) -> Rule:
    """For a function that changes its first argument."""

    def rule(x: Any, /, *args: Any, **kwargs: Any) -> None:
        fields = {"name": x._name, "why_cpu": f"only NumPy's {function.__name__} writes in order"}
        work = functools.partial(_written, function)
        binder(x).write(x, subscripts.changed(work, x, args, kwargs, **fields))

    return rule


def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise UnsupportedError
    if type(bins) is np.ndarray and not bins.ndim:
        bins = bins[()]
    count, limits = None, [bins]
    if np.isscalar(bins) and not hasattr(bins, "__array_function__"):
        if not is_whole_number(bins) or operator.index(bins) < 1:  # type: ignore[arg-type]
            raise PlanError(
                f"np.histogram has bins={bins!r}. Give a whole number from 1, or edges."
            )
        count = operator.index(bins)  # type: ignore[arg-type]
        ends = (("min", 0), ("max", 1))  # NumPy's range for no data is (0, 1).
        from_data = (reductions.Reduction(name, {}, if_empty)(a) for name, if_empty in ends)
        low, high = from_data if range is None else range
        limits = [low, high]
    operation = Histogram(count, weights is not None, bool(density))
    return operation(symbolic(a), *limits, *([] if weights is None else [weights]))


#: NumPy writes these in terms of functions that have rules.
_INLINED = """
    angle array_split atleast_1d atleast_2d atleast_3d column_stack corrcoef cov
    diff dsplit dstack fix flatnonzero flip fliplr flipud gradient hsplit hstack isclose
    iscomplex isneginf isposinf isreal meshgrid nan_to_num outer polyval rollaxis rot90
    select sinc split stack tensordot trapezoid tril triu unstack vsplit vstack
""".split()
#: These change their first argument, which must then be symbolic.
WRITING = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)

RULES: dict[Callable[..., Any], Rule] = {
    **{getattr(np, name): inlined(getattr(np, name)) for name in _INLINED},
    **transforms.RULES,
    **creation.RULES,
    **lines.RULES,
    **products.RULES,
    **{getattr(np, name): _reduction(getattr(np, name), name) for name in reductions.NAMES},
    np.amin: _reduction(np.amin, "min"),
    np.amax: _reduction(np.amax, "max"),
    np.ptp: lambda a, axis=None, **more: a.max(axis, **more) - a.min(axis, **more),
    np.count_nonzero: lambda a, axis=None, **more: a.astype(bool).sum(axis, np.intp, **more),
    np.allclose: lambda *args, **kwargs: np.isclose(*args, **kwargs).all(),
    np.array_equal: lambda a1, a2: np.shape(a1) == np.shape(a2) and np.equal(a1, a2).all(),
    np.append: lambda arr, values, axis=None: _concatenate((arr, values), axis),
    np.unwrap: _unwrap,
    np.average: _average,
    np.histogram: _histogram,
    np.bincount: _bincount,
    **{f: _reordering(f) for f in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)},
    np.reshape: _reshape,
    np.ravel: lambda a, order="C": _reshape(a, -1, order, flat=True),
    np.squeeze: _squeeze,
    np.expand_dims: _expand_dims,
    np.broadcast_to: lambda array, shape, subok=False: Broadcast(_lengths(shape))(array),
    np.broadcast_arrays: _broadcast_arrays,
    sliding_window_view: windows,
    np.diagonal: _diagonal,
    np.diag: _diag,
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: _diagonal(
        a, offset, axis1, axis2
    ).sum(-1, dtype),
    np.real: lambda val: selection.REAL(val) if val._may_be_complex else val,
    np.imag: selection.IMAG,
    np.concatenate: _concatenate,
    np.pad: joining.pad,
    np.roll: joining.roll,
    np.repeat: joining.repeat,
    np.tile: joining.tile,
    np.take: subscripts.take,
    np.take_along_axis: subscripts.take_along_axis,
    np.nonzero: subscripts.nonzero,
    np.argwhere: lambda a: joining.concatenated([x[:, None] for x in subscripts.nonzero(a)], 1),
    np.extract: lambda condition, arr: symbolic(arr).reshape(-1)[
        symbolic(condition).reshape(-1) != 0
    ],
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.astype: lambda x, dtype, copy=True, device=None: x.astype(dtype, copy=copy),
    np.copy: lambda a, order="K", subok=False: creation.array(a, order=order),
    **{f: _looked_up(f) for f in (np.digitize, np.isin)},
    **{f: _looked_up(f, on_gpu=in_double(f)) for f in (np.i0, np.interp)},
    np.unravel_index: lambda indices, shape, order="C": library_call(
        np.unravel_index, [Cut(indices, labels(np.ndim(indices))), _lengths(shape), order], {}
    ),
    np.searchsorted: _looked_up(np.searchsorted, 1),
    np.convolve: convolve,
    np.polyfit: _polyfit,
    np.correlate: lambda a, v, mode="valid": convolution(np.correlate, a, v, mode),
    np.copyto: _copyto,
    **{f: writing(f) for f in WRITING if f is not np.copyto},
}
#: These read no element.
OF_SPECS = (
    *(np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type),
    *(np.shape, np.size, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from),
)
#: These have effects, or give text.
OF_REAL_ARRAYS = (
    *(np.save, np.savetxt, np.savez, np.savez_compressed, np.array2string, np.array_repr),
    *(np.array_str, np.may_share_memory, np.shares_memory, np.min_scalar_type, np.einsum_path),
)
#: The ufuncs whose `reduce` is one of the functions.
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
_TRACED = {id(function) for function in (*RULES, *OF_SPECS) if function not in WRITING}


def is_traced(thing: Any) -> bool:
    """Whether a pipeline's function can only hand calls of this to the tracer."""
    return is_kernel(thing) or id(thing) in _TRACED
