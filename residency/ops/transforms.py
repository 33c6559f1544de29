"""The rules for Fourier transforms, NumPy's and SciPy's."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.ops.creation import symbolic
from residency.ops.inlining import inlined
from residency.ops.library import along
from residency.ops.primitive import UnsupportedError, binder

Rule = Callable[..., Any]

#: The transform of the last axis, and that of the others.
_SEPARABLE = {"fft": "fft", "ifft": "ifft", "rfft": "fft", "irfft": "ifft"}
_DROP_INS = {"numpy.fft": "numpy.fft", "scipy.fft": "residency.fft"}
#: A transform holds its input, its result, and a plan's work area, and its neighbours need room.
_COPIES = 5


def rule_for(function: Callable[..., Any]) -> Rule | None:
    name, parameters = function.__name__, inspect.signature(function).parameters
    if name.endswith("shift"):
        return inlined(getattr(np.fft, name))
    if not (axis := next((each for each in ("axis", "axes") if each in parameters), "")):
        return None
    fields: dict[str, Any] = {"on_gpu": _INVERSE_REAL[name]} if name in _INVERSE_REAL else {}
    if name.startswith("hfft") and not fields:
        fields["why_cpu"] = "cuFFT needs its input to be exactly symmetric"
    at_once = along(function, axis=axis, **fields)

    def rule(*args: Any, workers: Any = None, **kwargs: Any) -> Any:
        if name.removesuffix("n").removesuffix("2") in _SEPARABLE and axis == "axes":
            (bound := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
            if (result := _axis_by_axis(function, *list(bound.arguments.values())[:4])) is not None:
                return result
        return at_once(*args, **kwargs)

    return rule


def _axis_by_axis(function: Callable[..., Any], x: Any, s: Any, axes: Any, norm: Any) -> Any:
    """None if the transformed axes fit together, which is faster."""
    x = symbolic(x)
    axes = range(-len(x.shape if s is None else s), 0) if axes is None else axes
    axes = normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
    block = math.prod(x.shape[axis] for axis in axes) * np.result_type(x.dtype, "c8").itemsize
    if len(set(axes)) < len(axes):
        raise UnsupportedError
    if len(axes) < 2 or x.shape[axes[-1]] < 2 or block * _COPIES <= binder(x).room():
        return None
    kind, module = function.__name__[:-1], importlib.import_module(_DROP_INS[function.__module__])
    lengths = [None] * len(axes) if s is None else s
    *others, last = (
        (axis, x.shape[axis] if n == -1 else n) for axis, n in zip(axes, lengths, strict=True)
    )
    steps = [(kind, last), *((_SEPARABLE[kind], each) for each in reversed(others))]
    for name, (axis, n) in steps[::-1] if kind == "irfft" else steps:
        x = getattr(module, name)(x, n, axis, norm)
    return x


def _irfft(x: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    """cuFFT is undefined unless the terms that must be real are. NumPy drops the rest of them."""
    length = 2 * (x.shape[axis] - 1) if n is None else operator.index(n)
    x = x.astype(np.result_type(x.dtype, np.complex64) if x.dtype.kind in "fc" else complex)
    for at in (0, length // 2)[: 2 - length % 2]:
        np.moveaxis(x.imag, axis, 0)[at : at + 1] = 0
    return np.fft.irfft(x, length, axis, norm)


def _irfftn(x: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    *others, last = range(-len(x.shape if s is None else s), 0) if axes is None else axes
    x = np.fft.ifftn(x, s and s[:-1], others, norm) if others else x
    return _irfft(x, s and (x.shape[last] if s[-1] == -1 else s[-1]), last, norm)


def _hfft(x: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _irfft(x.conj(), n, axis, {"forward": "backward", "ortho": "ortho"}.get(norm, "forward"))


def _irfft2(x: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    return _irfftn(x, s, axes, norm)


_INVERSE_REAL: dict[str, Rule] = {
    "irfft": _irfft,
    "irfft2": _irfft2,
    "irfftn": _irfftn,
    "hfft": _hfft,
}

RULES: dict[Rule, Rule] = {
    function: rule
    for function in map(functools.partial(getattr, np.fft), np.fft.__all__)
    if (rule := rule_for(function))
}
