"""The rules for functions that work along an axis: sorts, quantiles and scans."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.core.namespaces import xp
from residency.core.spec import Spec
from residency.core.trees import map_leaves
from residency.ops.fused_reductions import fused_quantile
from residency.ops.library import along
from residency.ops.primitive import UnsupportedError, is_symbolic
from residency.ops.radix_select import is_worth_selecting, selected
from residency.ops.scans import accumulation


def _sort(function: Callable[..., Any], a: Any, axis: Any = -1, *_: Any, **more: Any) -> Any:
    """CuPy's is always stable, and takes no other of NumPy's options."""
    if more.get("descending"):
        raise NotImplementedError
    return function(a, axis=axis, kind="stable")


def _partition(function: Callable[..., Any], a: Any, kth: Any, axis: Any = -1, **_: Any) -> Any:
    """A sorted line is partitioned at every place."""
    return function(a, axis=axis)


def _median(skips_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    low, high, share = (x.astype(float) for x in _neighbours(a, 0.5, axis, keepdims, skips_nan))
    return np.where(share > 0, (low + high) / 2, low)


def _quantile(
    skips_nan: bool,
    scale: int,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    **_: Any,
) -> Any:
    low, high, share = _neighbours(a, np.divide(q, scale), axis, keepdims, skips_nan)
    if _picks_an_end(q, scale):
        return low
    low, high = low.astype(float), high.astype(float)
    return np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))


def _picks_an_end(q: Any, scale: int) -> bool:
    """For a quantile of an integer 0 or 1, NumPy does not interpolate."""
    return scale == 1 and np.asarray(q).dtype.kind in "biu"


def _neighbours(a: Any, q: Any, axis: Any, keepdims: bool, skips_nan: bool) -> list[Any]:
    """The sorted values on either side of each quantile, and its share of the gap."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    others = [each for each in range(a.ndim) if each not in axes]
    shape = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at in others]
    length = math.prod(a.shape[each] for each in axes)
    if is_symbolic(a):
        known, ranked = selected(a, axes)
    else:
        lines = np.sort(a.transpose(*others, *axes).reshape(-1, length), axis=1)
        known, rows = (lines == lines).sum(axis=1), xp(a).arange(len(lines))

        def ranked(ranks: Any) -> Any:
            return lines[rows, ranks]

    found: list[list[Any]] = []
    for each in np.ravel(q).tolist():
        position = np.maximum(known - 1, 0) * each
        if not skips_nan:  # A NaN sorts last.
            position = np.where(known < length, length - 1.0, position)
        below = np.floor(position)
        ends = (np.minimum(below + more, np.maximum(known - 1, below)) for more in (0, 1))
        found.append([*(ranked(x.astype(int)) for x in ends), position - below])
    return [np.stack(parts).reshape(*np.shape(q), *shape) for parts in zip(*found, strict=True)]


def _order_statistic(
    function: Callable[..., Any], on_gpu: Callable[..., Any], scale: int = 0
) -> Callable[..., Any]:
    """With the `scale` of its quantiles, short axes are sorted in registers."""
    there = along(function, on_gpu=on_gpu)
    here = along(function, why_cpu="only NumPy has this method, or takes this dtype")

    def rule(a: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("weights") is not None:
            raise UnsupportedError
        # The quantiles are plain values, so that they need not cross.
        args, kwargs = map_leaves(_plain, (args, kwargs))
        is_linear = kwargs.get("method", "linear") == "linear" and a.dtype.kind in "iuf"
        given = inspect.signature(function).bind(a, *args, **kwargs).arguments
        axis, q = given.get("axis"), given.get("q")
        if (
            is_linear
            and a._is_known
            and is_worth_selecting(a, axis, np.size(0 if q is None else q))
        ):
            dtype = function(np.ones(1, a.dtype), *[q] * (q is not None)).dtype
            given = {key: given[key] for key in ("q", "axis", "keepdims") if key in given}
            return on_gpu(a, **given).astype(dtype)[()]
        if (
            is_linear
            and scale
            and a._is_known
            and axis is not None
            and not _picks_an_end(q, scale)
            and not np.ndim(0 if q is None else q)
        ):
            dtype = function(np.ones(1, a.dtype), *[q] * (q is not None)).dtype
            axes, keepdims = sorted(normalize_axis_tuple(axis, a.ndim)), bool(given.get("keepdims"))
            share = None if q is None else float(q) / scale
            inline, traceable = fused_quantile(Spec.of(a), share, axes, keepdims, dtype)
            return along(function, on_gpu=on_gpu, inline=inline, traceable=traceable)(
                a, *args, **kwargs
            )
        return (there if is_linear else here)(a, *args, **kwargs)

    return rule


def _plain(leaf: Any) -> Any:
    is_array = is_symbolic(leaf) or type(leaf) is np.ndarray
    return (tuple(np.array(leaf)) if leaf.ndim else np.array(leaf)[()]) if is_array else leaf


def _sorting(function: Callable[..., Any]) -> Callable[..., Any]:
    along_an_axis = along(function, on_gpu=functools.partial(_sort, function))

    def rule(a: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
        a, axis = (np.ravel(a), 0) if axis is None else (a, axis)
        return along_an_axis(a, axis, *args, **kwargs)

    return rule


def _partitioning(function: Callable[..., Any], sort: Callable[..., Any]) -> Callable[..., Any]:
    return along(function, on_gpu=functools.partial(_partition, sort), shortest=None)


def _skipping_nan(function: Callable[..., Any], identity: int) -> Callable[..., Any]:
    def rule(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return function(np.where(a != a, identity, a) if a.dtype.kind in "fc" else a, axis, dtype)

    return rule


def _cumulative(function: Callable[..., Any], identity: int) -> Callable[..., Any]:
    def rule(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        if axis is None and x.ndim > 1:
            raise UnsupportedError
        sums = function(x, axis, dtype)
        widths = [(int(at == (axis or 0) % sums.ndim), 0) for at in range(sums.ndim)]
        return np.pad(sums, widths, constant_values=identity) if include_initial else sums

    return rule


RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    **{f: _sorting(f) for f in (np.sort, np.argsort)},
    np.partition: _partitioning(np.partition, np.sort),
    np.argpartition: _partitioning(np.argpartition, np.argsort),
    np.median: _order_statistic(np.median, functools.partial(_median, False), 1),
    np.nanmedian: _order_statistic(np.nanmedian, functools.partial(_median, True)),
    **{
        (f := getattr(np, nan + name)): _order_statistic(
            f, functools.partial(_quantile, bool(nan), scale), 0 if nan else scale
        )
        for name, scale in (("quantile", 1), ("percentile", 100))
        for nan in ("", "nan")
    },
    **{f: accumulation(f, f.__name__) for f in (np.cumsum, np.cumprod)},
    np.nancumsum: _skipping_nan(np.cumsum, 0),
    np.nancumprod: _skipping_nan(np.cumprod, 1),
    np.cumulative_sum: _cumulative(np.cumsum, 0),
    np.cumulative_prod: _cumulative(np.cumprod, 1),
}
