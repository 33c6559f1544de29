"""The one primitive behind every reduction: fold the middle axis of an (outer, n, inner) array.

Sums and products accumulate in 64 bits. CuPy gives each output to one block of threads, which
leaves the card idle when outputs are few. Here many threads share an output: each folds every
`lanes`-th element, so that neighbours read neighbouring memory, and the lanes are folded in turn:
within a warp or a block where they adjoin, and then by another launch. The order depends on the
shape alone, so results repeat bit for bit.
"""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

from residency.codegen.fused import Fused
from residency.codegen.kernels import ACROSS, WARP, KernelSource
from residency.codegen.lowering import cast
from residency.codegen.nvrtc import BLOCK
from residency.codegen.scalar_graph import Kind, ScalarGraph, kind_of
from residency.codegen.source import Layout, SourceWriter
from residency.codegen.templates import computed_as
from residency.core.namespaces import beside, is_cupy, xp

How = Literal["add", "multiply", "minimum", "maximum", "fmin", "fmax"]
ScalarExpr = Literal["value", "nonzero", "known", "offset", "square", "position"]
"""What is folded for an element: itself; whether it is not 0; whether it is not NaN; its offset
from the centre, or the square of that; or its position if it equals the centre."""

NOWHERE = np.iinfo(np.int64).max

_THREADS = 2**18
#: So many integers of 16 bits cannot overflow a sum of 32.
_RUN = 2**15
_LEAST_PER_THREAD = 32

_TERMS = {
    "value": "A(v)",
    "nonzero": "A(bool(v))",
    "known": "A(v == v)",
    "offset": "A(C(v) - c)",
    "square": "A(norm2(C(v) - c))",
    "position": "(v == c || (v != v && c != c)) ? A(j) : A(9223372036854775807LL)",
}
_WITH_A_CENTRE = ("offset", "square", "position")
_STEPS = {
    "add": "a + t",
    "multiply": "a * t",
    "minimum": "(t < a || t != t) ? t : a",
    "maximum": "(t > a || t != t) ? t : a",
    "fmin": "(t < a || a != a) ? t : a",
    "fmax": "(t > a || a != a) ? t : a",
}
_CODE = """
    if (thread >= threads) return;
    const i8 outer = thread / (lanes * inner), column = thread % inner;
    {centre}
    const auto term = [&](i8 j) {{
        const i8 i = (outer * count + j) * inner + column;
        {statements}
        const auto v = {output};
        return {term};
    }};
    i8 j = thread / inner % lanes;
    A a = term(j);
    #pragma unroll 4
    for (j += lanes; j < count; j += lanes) {{
        const A t = term(j);
        a = {step};
    }}
    {across}
    if (thread % group == 0) y[thread / group] = a;
"""
_IN_GROUP = """
    const auto step = [](A a, A t) {{ return A({step}); }};
    a = group == {block} ? across<{block}>(a, step) : group == {warp} ? across<{warp}>(a, step) : a;
"""


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that sums of this one accumulate in."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def fold(
    x: Any,
    how: How,
    dtype: np.dtype[Any],
    term: ScalarExpr = "value",
    centre: Any = None,
    nan: int | None = None,
) -> Any:
    """An (outer, inner) array of `dtype`. With `nan`, that stands for the term of each NaN.

    `x` is an array, or fused work that is computed on the way.
    """
    if x.dtype.kind not in "fc":
        nan = None
    if not isinstance(x, Fused):
        function = _with_cupy if is_cupy(x) else beside(x, _with_numpy)
        return function(x, how, dtype, term, centre, nan)
    if is_cupy(x.on_device):
        return _with_cupy(x, how, dtype, term, centre, nan)
    return x.simulated(lambda xs, centre: _with_numpy(xs[0], how, dtype, term, centre, nan), centre)


def lanes_for(outer: int, n: int, inner: int) -> int:
    """How many threads share each output."""
    wanted = max(-(-_THREADS // (outer * inner)), WARP // inner)
    return max(min(wanted, n // _LEAST_PER_THREAD), 1)


def _with_numpy(
    x: Any, how: How, dtype: np.dtype[Any], term: ScalarExpr, centre: Any, nan: int | None
) -> Any:
    if term == "position":
        found = (x == centre[:, None]) | ((x != x) & (centre != centre)[:, None])
        return np.where(found.any(axis=1), found.argmax(axis=1), NOWHERE)
    if term in ("offset", "square"):
        terms = x - centre[:, None]
        terms = terms if term == "offset" else (terms * terms.conj()).real
    else:
        terms = x if term == "value" else x != 0 if term == "nonzero" else x == x
    if nan is not None:
        terms = np.where(x != x, terms.dtype.type(nan), terms)
    if how == "add" and terms.dtype.kind in "biu" and terms.itemsize <= 2 and dtype.itemsize == 8:
        return _narrow_sum(terms, dtype)
    return getattr(np, how).reduce(terms, axis=1, dtype=dtype)


def _narrow_sum(x: Any, dtype: np.dtype[Any]) -> Any:
    """In runs whose sums fit 32 bits, which is over twice as fast as in 64."""
    (outer, n, inner), rest = x.shape, x.shape[1] % _RUN
    total = x[:, :rest].sum(axis=1, dtype=np.int32).astype(dtype)
    if n > rest:
        runs = x[:, rest:].reshape(outer, n // _RUN, _RUN, inner)
        total += runs.sum(axis=2, dtype=np.int32).sum(axis=1, dtype=dtype)
    return total


def _with_cupy(
    x: Any, how: How, dtype: np.dtype[Any], term: ScalarExpr, centre: Any, nan: int | None
) -> Any:
    fused, (outer, n, inner) = x if isinstance(x, Fused) else Fused.reading(x), x.shape
    cupy, working = xp(fused.on_device), computed_as(kind_of(dtype))
    centres = working if centre is None else computed_as(kind_of(centre.dtype))
    centre = None if centre is None else cast(centre, np.dtype(centres)).ravel()
    while True:
        lanes = lanes_for(outer, n, inner)
        may_group = inner == 1 and dtype.kind != "c"
        group = next((each for each in (BLOCK, WARP) if may_group and lanes >= each), 1)
        lanes //= group
        folded = cupy.empty(outer * lanes * inner, working)
        sizes = n, lanes * group, inner, group, (threads := folded.size * group)
        kernel = _folding(fused.graph, fused.laid_out()[0], how, term, nan, working, centres)
        fused.launch(kernel, threads, folded if centre is None else centre, folded, *sizes)
        if lanes == 1:
            return cast(folded.reshape(outer, inner), dtype)
        fused, n, term, centre, centres = Fused.reading(folded), lanes, "value", None, working
        nan = None


@functools.lru_cache(maxsize=1024)
def _folding(
    graph: ScalarGraph,
    layout: Layout,
    how: How,
    term: ScalarExpr,
    nan: int | None,
    working: Kind,
    centres: Kind,
) -> KernelSource:
    writer, name = SourceWriter(graph, layout), "residency_folding"
    index = writer.split("i", [f"n{axis}" for axis in range(layout.rank)])
    output = writer.value(graph.outputs[0], writer.in_whole(index))
    body = _CODE.format(
        centre="const C c = centres[outer * inner + column];" * (term in _WITH_A_CENTRE),
        statements="\n".join(writer.lines),
        output=output,
        term=_TERMS[term] if nan is None else f"v != v ? A({nan}) : {_TERMS[term]}",
        step=_STEPS[how],
        across=_IN_GROUP.format(step=_STEPS[how], block=BLOCK, warp=WARP) * (working[0] != "c"),
    )
    sizes = (f"i8 {each}" for each in ("count", "lanes", "inner", "group", "threads"))
    more = ["const C* centres", "A* y", *sizes]
    heading = f"typedef {working} A; typedef {centres} C;{ACROSS}"
    return KernelSource(name, writer.kernel(name, more, body, heading))
