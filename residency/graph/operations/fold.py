"""The one primitive behind every reduction: fold the middle axis of an (outer, n, inner) array.

Sums and products accumulate in 64 bits. CuPy gives each output to one block of threads, which
leaves the card idle when outputs are few. Here many threads share an output: each folds every
`lanes`-th element, so that neighbours read neighbouring memory, and the lanes are folded in turn.
The order depends on the shape alone, so results repeat bit for bit.
"""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

from residency.core.namespaces import beside, is_cupy, xp

How = Literal["add", "multiply", "minimum", "maximum", "fmin", "fmax"]
Term = Literal["value", "nonzero", "known", "square", "position"]
"""What is folded for an element: itself; whether it is not 0; whether it is not NaN; its squared
distance from the centre; or its position if it equals the centre."""

NOWHERE = np.iinfo(np.int64).max

_THREADS = 2**18
_WARP = 32
_LEAST_PER_THREAD = 32

_TERMS = {
    "value": "A(v)",
    "nonzero": "A(!(v == T(0)))",
    "known": "A(v == v)",
    "square": "(C(v) - c) * (C(v) - c)",
    "norm": "norm(C(v) - c)",
    "position": "(v == c || (v != v && c != c)) ? A(j) : A(9223372036854775807LL)",
}
_STEPS = {
    "add": "a + t",
    "multiply": "a * t",
    "minimum": "(t < a || t != t) ? t : a",
    "maximum": "(t > a || t != t) ? t : a",
    "fmin": "(t < a || a != a) ? t : a",
    "fmax": "(t > a || a != a) ? t : a",
}
_CODE = """
const long long outer = i / (lanes * inner), lane = i / inner % lanes, column = i % inner;
const T* row = &x[0] + outer * count * inner + column;
const C c = centre[{centre}];
long long j = lane;
T v = row[j * inner];
A a = {term};
#pragma unroll 4
for (j += lanes; j < count; j += lanes) {{
    v = row[j * inner];
    const A t = {term};
    a = {step};
}}
y = a;
"""


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that sums of this one accumulate in."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def fold(
    x: Any,
    how: How,
    dtype: np.dtype[Any],
    term: Term = "value",
    centre: Any = None,
    nan: int | None = None,
) -> Any:
    """An (outer, inner) array of `dtype`. With `nan`, that stands for the term of each NaN."""
    if x.dtype.kind not in "fc":
        nan = None
    function = _with_cupy if is_cupy(x) else beside(x, _with_numpy)
    return function(x, how, dtype, term, centre, nan)


def lanes_for(outer: int, n: int, inner: int) -> int:
    """How many threads share each output."""
    wanted = max(-(-_THREADS // (outer * inner)), _WARP // inner)
    return max(min(wanted, n // _LEAST_PER_THREAD), 1)


def _with_numpy(
    x: Any, how: How, dtype: np.dtype[Any], term: Term, centre: Any, nan: int | None
) -> Any:
    if term == "position":
        found = (x == centre[:, None]) | ((x != x) & (centre != centre)[:, None])
        return np.where(found.any(axis=1), found.argmax(axis=1), NOWHERE)
    if term == "square":
        distance = x - centre[:, None]
        terms = (distance * distance.conj()).real
    else:
        terms = x if term == "value" else x != 0 if term == "nonzero" else x == x
    if nan is not None:
        terms = np.where(x != x, terms.dtype.type(nan), terms)
    return getattr(np, how).reduce(terms, axis=1, dtype=dtype)


def _with_cupy(
    x: Any, how: How, dtype: np.dtype[Any], term: Term, centre: Any, nan: int | None
) -> Any:
    cupy, (outer, n, inner) = xp(x), x.shape
    if x.dtype == np.float16:  # Its arithmetic differs between CUDA versions.
        x = x.astype(np.float32)
    centre = centre.astype(x.dtype) if term == "position" else centre
    working = np.dtype(np.float32) if dtype == np.float16 else dtype
    while True:
        lanes = lanes_for(outer, n, inner)
        folded = cupy.empty(outer * lanes * inner, working)
        kernel = _kernel(
            cupy, how, "norm" if term == "square" and x.dtype.kind == "c" else term, nan
        )
        kernel(x.ravel(), (x if centre is None else centre).ravel(), n, lanes, inner, folded)
        if lanes == 1:
            return folded.reshape(outer, inner).astype(dtype, copy=False)
        x, n, term, centre, nan = folded, lanes, "value", None, None


@functools.cache
def _kernel(cupy: Any, how: How, term: str, nan: int | None) -> Any:
    code = _CODE.format(
        term=_TERMS[term] if nan is None else f"v != v ? A({nan}) : A({_TERMS[term]})",
        step=_STEPS[how],
        centre="outer * inner + column" if term in ("square", "norm", "position") else "0",
    )
    parameters = "raw T x, raw C centre, int64 count, int64 lanes, int64 inner"
    return cupy.ElementwiseKernel(parameters, "A y", code, f"residency_{how}_{term}")
