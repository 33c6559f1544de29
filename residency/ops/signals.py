"""The rules for `scipy.signal`. Each takes the function, and its arguments by name."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from residency.core.namespaces import scipy, xp
from residency.core.spec import Spec
from residency.ir.nodes import IndexMap
from residency.ops import recursive
from residency.ops.convolution import convolution
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import in_double, with_zero_weights
from residency.ops.library import Cut, along, labels, library_call
from residency.ops.primitive import UnsupportedError, binder, has_symbols, is_symbolic

Function = Callable[..., Any]
Given = dict[str, Any]

#: A trial of a filter has a line of this length, which is more than it pads by.
_LINE = 4096
#: A convolution with more weights goes by FFT, if it does in SciPy.
_DIRECT = 128
#: A library's filter is given so many lines, and holds so many copies of them.
_LINES_AT_ONCE, _COPIES = 4, 16
_COEFFICIENTS = ("a", "b", "h", "sos")


def rule_for(function: Function) -> Function | None:
    if (handler := _HANDLERS.get(function.__name__)) is None:
        return None
    signature = inspect.signature(function)

    def rule(*args: Any, **kwargs: Any) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        for name in (name for name in _COEFFICIENTS if name in given):  # CuPy takes only arrays.
            given[name] = np.atleast_1d(given[name])
        return handler(function, given)

    return rule


def _along(function: Function, given: Given) -> Any:
    return along(function, "x", shortest=_LINE)(**given)


def _detrend(function: Function, given: Given) -> Any:
    is_one_line = not np.any(np.array(given.pop("bp", 0)))
    if not (is_one_line and given.get("type", "linear") in ("linear", "constant")):
        raise UnsupportedError
    return along(function, "data", shortest=_LINE, on_gpu=in_double(_without_trend))(**given)


def _without_trend(data: Any, axis: int = -1, type: str = "linear") -> Any:
    """In closed form. CuPy's fit to a long line loses rank, and takes 500 times its memory."""
    flat, length = data - data.mean(axis, keepdims=True), data.shape[axis]
    if type == "linear" and length > 1:
        times = xp(data).arange(length) - (length - 1) / 2
        times = times.reshape(-1, *[1] * (data.ndim - 1 - axis % data.ndim))
        slope = (flat * times).sum(axis, keepdims=True) / (length * (length**2 - 1) / 12)
        flat -= slope * times
    return flat


def _convolved(function: Function, given: Given) -> Any:
    x, weights, axes = given.pop("in1"), given.pop("in2"), given.get("axes")
    if given.pop("boundary", "fill") != "fill" or given.pop("fillvalue", 0):
        raise UnsupportedError
    if function.__name__ in ("convolve", "correlate") and given.get("method", "auto") == "auto":
        # CuPy cannot always choose, and every chunk is to be computed in the same way.
        given["method"] = _method(symbolic(x), symbolic(weights), given.get("mode", "full"))
    over = None if axes is None else normalize_axis_tuple(axes, np.ndim(x))
    return convolution(function, x, weights, given.pop("mode", "full"), over, **given)


def _method(x: Any, weights: Any, mode: str) -> str:
    """Never by FFT where SciPy sums, since the rounding of one large value would spoil the rest."""
    if weights.size <= _DIRECT or np.result_type(x, weights).kind not in "fc":
        return "direct"
    blanks = [np.broadcast_to(0.0, each.shape) for each in (x, weights)]
    return str(scipy(blanks[0]).signal.choose_conv_method(*blanks, mode))


def _line(function: Function, given: Given, default: int = -1) -> tuple[Any, int]:
    """The data, and the axis that it is worked along."""
    x = symbolic(given["x"])
    return x, normalize_axis_index(given.get("axis", default), x.ndim)


def _tried(function: Function, given: Given, x: Any, length: int) -> Any:
    """The result for one short line."""
    real = {
        k: np.ones(y.shape, y.dtype) if has_symbols(y) else y for k, y in given.items() if k != "x"
    }
    with np.errstate(all="ignore"):
        return function(**real | {"x": np.zeros(length, x.dtype), "axis": 0})


def _strided(
    function: Function,
    given: Given,
    axis: int,
    length: int,
    index_map: IndexMap | None,
    **more: Any,
) -> Any:
    """The call whose result has this length in the place of the axis."""
    x = symbolic(given["x"])
    dtype, dims = (
        _tried(function, given, x, min(x.shape[axis], _LINE)).dtype,
        labels(x.ndim, [axis]),
    )
    out = tuple(length if label == "." else label for label in dims)
    halos = ((axis, axis, index_map),) if index_map else ()
    return library_call(
        function, [], given | {"x": Cut(x, dims)}, out=out, dtype=dtype, halos=halos, **more
    )


def _lfilter(function: Function, given: Given) -> Any:
    x, axis = _line(function, given)
    if given["a"].size > 1 or given.get("zi") is not None:
        dtype = _recursive_dtype(function, given, x)
        return recursive.lfilter(given["b"], given["a"], x, axis, given.get("zi"), dtype)
    index_map, on_gpu = IndexMap(given["b"].size - 1, 0), with_zero_weights(function, "x", "b")
    return _strided(function, given, axis, x.shape[axis], index_map, on_gpu=on_gpu)


def _sosfilt(function: Function, given: Given) -> Any:
    (x, axis), sos = _line(function, given), np.atleast_2d(given["sos"])
    return recursive.sosfilt(sos, x, axis, given.get("zi"), _recursive_dtype(function, given, x))


def _sosfiltfilt(function: Function, given: Given) -> Any:
    """Whole lines take one pass, if they fit and lie together."""
    (x, axis), sos = _line(function, given), given["sos"]
    at_once = x.nbytes if axis < x.ndim - 1 else _LINES_AT_ONCE * x.shape[axis] * x.itemsize
    if at_once * _COPIES > binder(x).room():
        sos = binder(x).known(sos) if is_symbolic(sos) else sos
        if sos is not None:
            dtype = _tried(function, given | {"sos": sos, "padlen": 1}, x, 2).dtype
            padding = given.get("padtype", "odd"), given.get("padlen")
            return recursive.sosfiltfilt(np.atleast_2d(sos).copy(), x, axis, *padding, dtype)
    return _along(function, given)


def _recursive_dtype(function: Function, given: Given, x: Any) -> np.dtype[Any]:
    if not x.size:
        raise UnsupportedError
    zi = given.get("zi")
    like = Spec(x.shape, np.result_type(x.dtype, *([] if zi is None else [symbolic(zi).dtype])))
    dtype: np.dtype[Any] = _tried(function, given | {"zi": None}, like, 1).dtype
    return dtype


def _resample_poly(function: Function, given: Given) -> Any:
    x, axis = _line(function, given, 0)
    common, window = math.gcd(given["up"], given["down"]), given.get("window", ())
    up, down = given["up"] // common, given["down"] // common
    is_taps = isinstance(window, list) or hasattr(window, "shape")
    reach = (len(window) if is_taps else 10 * max(up, down)) // up + 2
    is_local = given.get("padtype", "constant") == "constant" and not given.get("cval")
    index_map = IndexMap(reach, reach, down, up) if is_local else None
    return _strided(function, given, axis, -(-x.shape[axis] * up // down), index_map)


def _decimate(function: Function, given: Given) -> Any:
    (x, axis), factor = _line(function, given), given["q"]
    reach = (given.get("n") or 20 * factor) + factor
    index_map = IndexMap(reach, reach, factor) if given.get("ftype") == "fir" else None
    return _strided(function, given, axis, -(-x.shape[axis] // factor), index_map)


def _upfirdn(function: Function, given: Given) -> Any:
    """The filter's tail is made of zeros that are added to the data."""
    (x, axis), taps = _line(function, given), given["h"].size
    if given.get("mode", "constant") != "constant" or given.get("cval"):
        raise UnsupportedError
    up, down = given.get("up", 1), given.get("down", 1)
    length, reach = ((x.shape[axis] - 1) * up + taps - 1) // down + 1, taps // up + 1
    x = np.pad(x, [(0, reach * (at == axis)) for at in range(x.ndim)])
    cropped, longer = functools.partial(_without_tail, function), -(-x.shape[axis] * up // down)
    index_map = IndexMap(reach, 0, down, up)
    result = _strided(cropped, given | {"x": x}, axis, longer, index_map, name="upfirdn")
    return result[(*[slice(None)] * axis, slice(length))].copy()


def _without_tail(function: Function, /, **given: Any) -> Any:
    x, axis = given["x"], given.get("axis", -1) % given["x"].ndim
    length = -(-x.shape[axis] * given.get("up", 1) // given.get("down", 1))
    result = function(**given)
    if (short := length - result.shape[axis]) > 0:  # With fewer taps than `up`, it ends early.
        return np.pad(result, [(0, short * (at == axis)) for at in range(x.ndim)])
    return result[(*[slice(None)] * axis, slice(length))]


def _segmented(function: Function, given: Given) -> Any:
    """A transform of each segment. Its frequencies and times are worked out here."""
    (x, axis), name, window = _line(function, given), function.__name__, given.get("window", "")
    if has_symbols({**given, "x": None}) or callable(given.get("detrend")):
        raise UnsupportedError
    size = given.get("nperseg") or (256 if isinstance(window, str | tuple) else len(window))
    if size > x.shape[axis] or given.get("mode") in ("angle", "phase"):
        raise UnsupportedError
    overlap = given.get("noverlap")
    step = size - (size // (8 if name == "spectrogram" else 2) if overlap is None else overlap)
    given, shift = given | {"nperseg": size}, 0.0
    if name == "stft":
        boundary, ends = given.get("boundary", "zeros"), np.zeros((x.ndim, 2), int)
        if boundary is not None:
            ends[axis], shift = size // 2, size / 2
            x = np.pad(
                x, ends, {"zeros": "constant", "even": "reflect", "constant": "edge"}[boundary]
            )  # type: ignore[call-overload]
        ends[axis] = 0, -(x.shape[axis] - size) % step % size * given.get("padded", True)
        x, given = np.pad(x, ends), given | {"boundary": None, "padded": False}
    frequencies, *_, one = _tried(function, given, x, size)
    dims, rate = labels(x.ndim, [axis]), given.get("fs", 1.0)
    out = tuple(len(frequencies) if label == "." else label for label in dims)
    times = np.arange(size / 2, x.shape[axis] - size / 2 + 1, step) / rate - shift / rate
    index_map = IndexMap(0, size - step, step, trim=size == step)
    rule = (
        {"out": out}
        if name == "welch"
        else {"out": (*out, len(times)), "halos": ((axis, -1, index_map),)}
    )
    last = functools.partial(_last, function)
    result = library_call(last, [], given | {"x": Cut(x, dims)}, name=name, dtype=one.dtype, **rule)
    return (frequencies, result) if name == "welch" else (frequencies, times, result)


def _periodogram(function: Function, given: Given) -> Any:
    x, axis = _line(function, given)
    if (length := given.get("nfft") or x.shape[axis]) < x.shape[axis]:
        raise UnsupportedError
    last = functools.partial(_last, function)
    is_one_sided = given.get("return_onesided", True) and x.dtype.kind != "c"
    frequencies = (np.fft.rfftfreq if is_one_sided else np.fft.fftfreq)(
        length, 1 / given.get("fs", 1.0)
    )
    return frequencies, _strided(last, given, axis, len(frequencies), None, name="periodogram")


def _last(function: Function, /, **given: Any) -> Any:
    return function(**given)[-1]


_HANDLERS: dict[str, Callable[[Function, Given], Any]] = {
    **dict.fromkeys(
        ("convolve", "convolve2d", "correlate", "fftconvolve", "oaconvolve"), _convolved
    ),
    **dict.fromkeys(("filtfilt", "hilbert", "resample", "savgol_filter"), _along),
    **dict.fromkeys(("czt", "zoom_fft"), _along),
    **dict.fromkeys(("spectrogram", "stft", "welch"), _segmented),
    "correlate2d": _convolved,
    "decimate": _decimate,
    "detrend": _detrend,
    "lfilter": _lfilter,
    "periodogram": _periodogram,
    "resample_poly": _resample_poly,
    "sosfilt": _sosfilt,
    "sosfiltfilt": _sosfiltfilt,
    "upfirdn": _upfirdn,
}
