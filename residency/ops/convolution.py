"""The rule for a convolution or a correlation with a shorter array, cut along any axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.ir.nodes import IndexMap
from residency.ops.creation import symbolic
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import UnsupportedError

#: Three transforms, with their padding, product and cropping.
_PASSES_BY_FFT = 16


def convolution(
    function: Callable[..., Any],
    x: Any,
    weights: Any,
    mode: str,
    over: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`function` works `over` these axes, and broadcasts along the others."""
    x, weights = symbolic(x), symbolic(weights)
    axes = range(x.ndim) if over is None else over
    fits = weights.ndim == x.ndim > 0 and all(np.less_equal(weights.shape, x.shape))
    if not (fits and weights.size and mode in ("full", "same", "valid")):
        raise UnsupportedError
    tiny = (np.ones([min(n, 2) for n in each.shape], each.dtype) for each in (x, weights))
    dtype = function(*tiny, mode=mode, **options).dtype
    reach = [n - 1 if axis in axes else 0 for axis, n in enumerate(weights.shape)]
    if mode == "full":
        x, mode = np.pad(x, [(n, n) for n in reach]), "valid"
    dims = labels(x.ndim, [axis for axis in range(x.ndim) if reach[axis]])
    maps = {
        axis: IndexMap(0, n, trim=False) if mode == "valid" else IndexMap(-(-n // 2), -(-n // 2))
        for axis, n in enumerate(reach)
        if n
    }
    lengths = [x.shape[axis] - reach[axis] * (mode == "valid") for axis in range(x.ndim)]
    by_fft = function.__name__ in ("fftconvolve", "oaconvolve") or options.get("method") == "fft"
    return library_call(
        function,
        [Cut(x, dims), Cut(weights, dims)],
        {"mode": mode, **options},
        out=tuple(n if label == "." else label for label, n in zip(dims, lengths, strict=True)),
        dtype=dtype,
        halos=tuple((axis, axis, index_map) for axis, index_map in maps.items()),
        passes=_PASSES_BY_FFT * by_fft,
        check=_check_finite if by_fft and dtype.kind in "fc" else None,
    )


def _check_finite(result: Any) -> None:
    if not np.isfinite(result).all():
        raise InputError(
            "A convolution by FFT has met a NaN or an infinity. That spoils all of SciPy's result, "
            "and here it would spoil one chunk.\n"
            'Fill them first, or use ndimage.convolve or method="direct".'
        )
