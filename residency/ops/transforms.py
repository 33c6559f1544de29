"""The rules for Fourier transforms, NumPy's and SciPy's."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.ops.inlining import inlined
from residency.ops.library import along

Rule = Callable[..., Any]


def rule_for(function: Callable[..., Any]) -> Rule | None:
    name, parameters = function.__name__, inspect.signature(function).parameters
    if name.endswith("shift"):
        return inlined(getattr(np.fft, name))
    if not (axis := next((each for each in ("axis", "axes") if each in parameters), "")):
        return None
    fields: dict[str, Any] = {"on_gpu": _INVERSE_REAL[name]} if name in _INVERSE_REAL else {}
    if name.startswith("hfft") and not fields:
        fields["why_cpu"] = "cuFFT needs its input to be exactly symmetric"
    rule = along(function, axis=axis, **fields)
    return lambda *args, workers=None, **kwargs: rule(*args, **kwargs)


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
