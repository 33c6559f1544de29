"""Where CuPy's function gives other values than NumPy's or SciPy's, and no trial would show it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.codegen.lowering import cast
from residency.core.namespaces import is_cupy, is_on_device
from residency.core.trees import leaves, map_leaves

Function = Callable[..., Any]

UNLIKE = "CuPy's is not NumPy's for this call"
#: Without a rule that makes up for it, these stay on the CPU.
_ON_THE_CPU = {
    # Indices and small integers wrap, and convolutions go by FFT.
    "numpy": "take take_along_axis ravel_multi_index i0 interp convolve correlate poly polymul",
    # Vectors have other signs, and a fit of many float32 points loses rank.
    "numpy.linalg": "eigh qr svd lstsq",
    # cuFFT needs an input that is exactly symmetric.
    "numpy.fft": "hfft irfft irfft2 irfftn",
    # Sums are in the weights' dtype, a complex median is not taken part by part, and the dtype of
    # a frequency response depends on the filter's length.
    "scipy.signal": "convolve correlate convolve2d correlate2d csd detrend freqz lfilter",
    # With many labels, label 0 is left out.
    "scipy.ndimage": "minimum maximum minimum_position maximum_position extrema",
}
#: Their positions are as precise as the data, and their integer results wrap.
_INTERPOLATING = "affine_transform map_coordinates rotate shift zoom".split()


def for_opaque_call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The fields of its `LibraryCall` that keep it right."""
    module, name = (getattr(function, part, "") for part in ("__module__", "__name__"))
    is_unlike = name in _ON_THE_CPU.get(module, "").split() or kwargs.get("zi") is not None
    is_unlike |= function is np.unique and (kwargs.get("axis") is not None or len(args) > 4)
    if module == "scipy.ndimage" and name in _INTERPOLATING:
        given = leaves((args, kwargs))
        names_a_dtype = "output" in kwargs or any(isinstance(x, np.dtype | type) for x in given)
        if not names_a_dtype and args and getattr(args[0], "dtype", np.dtype(int)).kind in "fc":
            return {"on_gpu": in_double(function)}
        is_unlike = True
    return {"why_cpu": UNLIKE * is_unlike}


def in_double(function: Function) -> Function:
    """The function, with its arrays in double precision, as NumPy and SciPy take them."""
    return functools.partial(_in_double, function)


def _in_double(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    def widened(x: Any) -> Any:
        return cast(x, np.result_type(x.dtype, float)) if is_on_device(x) else x

    args, kwargs = map_leaves(widened, (args, kwargs))
    return function(*args, **kwargs)


def with_zero_weights(function: Function, data: int | str, weights: int | str) -> Function:
    """CuPy skips a weight of zero, where SciPy multiplies, and so passes a NaN on.

    The other two say which of the function's arguments those are.
    """
    return functools.partial(_with_zero_weights, function, data, weights)


def _with_zero_weights(function: Any, data: Any, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    result, x, w = function(*args, **kwargs), given[data], given[weights]
    if is_cupy(x) and x.dtype.kind in "fc":
        given |= {data: x - x, weights: (w == 0).astype(w.dtype)}
        given |= {"cval": given["cval"] * 0} if "cval" in given else {}
        positional = [given.pop(at) for at in range(len(args))]
        result += function(*positional, **given)
    return result
