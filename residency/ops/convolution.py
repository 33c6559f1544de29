"""The rule for a convolution or a correlation with a shorter array, cut along any axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.codegen.lowering import cast
from residency.core.namespaces import beside, is_cupy, scipy, xp
from residency.ir.calls import Check
from residency.ir.nodes import IndexMap, Scratch
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import with_zero_weights
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import UnsupportedError

#: Three transforms, with their padding, product and cropping.
_PASSES_BY_FFT = 16
#: A typical tile's size with its padding. Three such are held at once, and two plans' work areas.
_PADDED = 1.3
_SUM_OF_PRODUCTS = """
const long long at = first + i, last = at < reach ? at : reach;
W sum = W(0);
for (long long j = at < length ? 0 : at - length + 1; j <= last; ++j)
    sum += W(x[at - j]) * weights[j];
y = T(sum);
"""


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
    by_fft = function.__name__ in ("fftconvolve", "oaconvolve") or options.get("method") == "fft"
    fields: dict[str, Any] = {}
    if dtype.kind in "fc" and by_fft:
        fields = _by_fft(function, x, dtype, tuple(axes))
    elif not by_fft:
        fields["on_gpu"] = functools.partial(_direct, function, dtype)
        is_full_line = mode == "full" and x.ndim == 1 and dtype.kind in "fc"
        if is_full_line and 2 * weights.size > x.size:  # It would be mostly padding.
            whole = {"out": (x.size + weights.size - 1,), "dtype": dtype, **fields}
            lines = [Cut(x, "."), Cut(weights, ".")]
            return library_call(function, lines, {"mode": mode, **options}, **whole)
        if is_full_line:
            fields = {"name": function.__name__, "by_position": True}
            function = functools.partial(_without_padding, function, dtype, x.size)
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
    return library_call(
        function,
        [Cut(x, dims), Cut(weights, dims)],
        {"mode": mode, **options},
        out=tuple(n if label == "." else label for label, n in zip(dims, lengths, strict=True)),
        dtype=dtype,
        halos=tuple((axis, axis, index_map) for axis, index_map in maps.items()),
        **fields,
    )


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return convolution(np.convolve, *((v, a) if np.size(v) > np.size(a) else (a, v)), mode)


def _without_padding(
    function: Any, dtype: Any, length: int, x: Any, weights: Any, /, start: int = 0, **options: Any
) -> Any:
    """For a padded line from `start` on. NumPy has no zeros there, to meet a weight that is NaN."""
    reach = len(weights) - 1
    real = slice(max(reach - start, 0), reach + length - start)
    wanted = slice(reach - real.start, len(x) - real.start)

    def on_host(x: Any, weights: Any) -> Any:
        if np.isfinite(weights).all():
            return function(x, weights, **options)
        return function(x[real], weights, **options | {"mode": "full"})[wanted].copy()

    if is_cupy(x):
        return _summed(function, dtype, x[real], weights, wanted)
    return beside(x, on_host)(x, weights)


def _direct(function: Any, dtype: Any, x: Any, weights: Any, /, mode: str, **options: Any) -> Any:
    """CuPy sums in the weights' dtype, and along a line by FFT, where one NaN spoils it all."""
    if not (is_cupy(x) and x.ndim == 1 and dtype.kind in "fc"):
        x, weights = cast(x, dtype), cast(weights, dtype)
        return with_zero_weights(function, 0, 1)(x, weights, mode=mode, **options)
    n, reach = len(x), len(weights) - 1
    ends = {"full": (0, n + reach), "same": (reach // 2, reach // 2 + n), "valid": (reach, n)}
    return _summed(function, dtype, x, weights, slice(*ends[mode]))


def _summed(function: Any, dtype: Any, x: Any, weights: Any, wanted: slice) -> Any:
    """This part of the full result for two lines, on the GPU."""
    cupy, x, weights = xp(x), cast(x, dtype), cast(weights, dtype)
    y = cupy.empty(wanted.stop - wanted.start, dtype)
    weights = weights[::-1].conj() if function.__name__ == "correlate" else weights
    wide = weights.astype(np.result_type(dtype, float))
    return _direct_kernel(cupy)(x, wide, len(x), len(weights) - 1, wanted.start, y)


@functools.cache
def _direct_kernel(cupy: Any) -> Any:
    given = "raw T x, raw W weights, int64 length, int64 reach, int64 first"
    return cupy.ElementwiseKernel(given, "T y", _SUM_OF_PRODUCTS, "residency_convolve")


def _by_fft(function: Any, x: Any, dtype: np.dtype[Any], axes: tuple[int, ...]) -> dict[str, Any]:
    fields: dict[str, Any] = {"passes": _PASSES_BY_FFT, "check": _IS_FINITE}
    if function.__name__ in ("convolve", "fftconvolve") and dtype.char in "fdFD":
        padded = _PADDED * dtype.itemsize / x.itemsize
        fields["scratch"] = Scratch(per_input=3 * padded, lasting=2 * padded)
        fields["on_gpu"] = functools.partial(_circular, axes, dtype)
    return fields


def _circular(
    axes: tuple[int, ...], dtype: Any, x: Any, weights: Any, /, mode: str, **_: Any
) -> Any:
    """CuPy's pads for the full result, and holds twice as much. Here what wraps is dropped."""
    fft, is_real, index = scipy(x).fft, dtype.kind == "f", [slice(None)] * x.ndim
    lengths = []
    for axis in axes:
        n, reach = x.shape[axis], weights.shape[axis] - 1
        index[axis] = slice(reach, n) if mode == "valid" else slice(reach // 2, reach // 2 + n)
        padding = 0 if mode == "valid" else reach - reach // 2
        lengths.append(fft.next_fast_len(max(n + padding, reach + 1), is_real))
    forward, inverse = (fft.rfftn, fft.irfftn) if is_real else (fft.fftn, fft.ifftn)
    spectrum = forward(cast(x, dtype), lengths, axes)
    spectrum *= forward(cast(weights, dtype), lengths, axes)
    return inverse(spectrum, lengths, axes, overwrite_x=True)[tuple(index)].copy()


def _is_finite(result: Any) -> Any:
    return np.isfinite(result).all()


_IS_FINITE = Check(
    _is_finite,
    "has met a NaN or an infinity. By FFT, that spoils all of SciPy's result, and here it would "
    'spoil one chunk.\nFill them first, or use ndimage.convolve or method="direct".',
)
