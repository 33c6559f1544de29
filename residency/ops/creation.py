"""Arrays that are made from nothing, a chunk at a time, and real ones that become symbols."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.codegen.indexing import argument, filled, positions, shaped
from residency.codegen.scalar_tracer import ScalarExpr, Tape
from residency.core.namespaces import device_library, is_on_device
from residency.core.spec import ARRAY_KINDS, Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Inline
from residency.ir.samples import Samples
from residency.ops.joining import concatenated
from residency.ops.primitive import (
    Primitive,
    UnsupportedError,
    binder,
    chunk_spec,
    described,
    has_symbols,
    is_symbolic,
    order_letter,
    plain_rules,
)


@dataclass(frozen=True)
class Create(Primitive):
    spec: Spec
    fill: np.generic | None
    """None for 0, 1, 2 and so on."""
    keeps_order = gives_an_array = True

    @property
    def pattern(self) -> str:  # type: ignore[override]
        return f"arange({self.spec.size})" if self.fill is None else f"full({self.fill})"

    def needs_a_plan(self, operands: Sequence[Any]) -> bool:
        return True

    def evaluate(self, *operands: Any) -> Any:
        return self._made(np, self.spec, 0)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        def body(spec: Spec, start: int, **more: Any) -> Body:
            sides = (functools.partial(self._made, x, spec, start) for x in (np, None))
            traceable = functools.partial(self._on_tape, spec, start)
            return Body(arguments, next(sides), next(sides), traceable=lambda: traceable, **more)

        def on_chunk(cuts: Cuts) -> Body:
            return body(chunk_spec(self.spec, cuts), cuts[0][1].start)

        rules = plain_rules(self.spec.shape, range(self.spec.ndim), 0)
        rules = [replace(rule, by_position=self.fill is None) for rule in rules]
        whole = body(self.spec, 0, on_chunk=on_chunk)
        return described(self.spec, rules, whole, allocates=True, inline=Inline(()))

    def _on_tape(self, spec: Spec, start: int, tape: Tape) -> ScalarExpr:
        if self.fill is not None:
            return filled(tape, self.fill, spec.shape)
        position = argument(tape, start) + positions(tape, spec.shape)[0]
        return shaped(position.astype(spec.dtype), spec.shape)

    def _made(self, library: Any, spec: Spec, start: int) -> Any:
        library = library or device_library.get()()
        if self.fill is None:
            return library.arange(start, start + spec.size, dtype=spec.dtype)
        return library.full(spec.shape, self.fill, spec.dtype)


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = None,
    subok: bool = False,
    ndmin: int = 0,
    device: Any = None,
) -> Any:
    _check(dtype, order)
    x = getattr(object, "data", object) if hasattr(type(object), "dims") else object
    x = x._tracer.array_or_other(x) if is_symbolic(x) else x
    if type(x) in (list, tuple) and has_symbols(x):
        x = concatenated([symbolic(item)[None] for item in x], 0).copy()
    elif not is_symbolic(x):
        real: Any = x if is_on_device(x) else np.asarray(x, dtype)
        _check(real.dtype, order)
        is_own = real is x and not copy
        if real.ndim or is_own or is_on_device(real):
            x = binder().lift(real, shares=is_own)
        else:
            x = Create(Spec.of(real), real[()])()
    if dtype is not None:
        x = x.astype(dtype, copy=False)
    if copy:
        x = x.copy(order_letter(order, "K"))
        x._is_array = True
    elif order_letter(order, "K") == "C":
        x = x._in_order("C")
    missing = ndmin - x.ndim if ndmin else 0
    return x if x._is_overwritable and missing <= 0 else x[(*[None] * missing, ...)]


def asarray(a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    return array(a, dtype, order=order, copy=options.pop("copy", None), **options)


def symbolic(x: Any) -> Any:
    """An operand that is only read, as a symbol."""
    return x if is_symbolic(x) else array(x)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = None, *, device: Any = None
) -> Any:
    _check(dtype, order)
    lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if has_symbols(fill_value) or np.ndim(fill_value):
        return np.broadcast_to(array(fill_value, dtype), lengths).copy()
    fill: Any = np.full((), fill_value, dtype)
    _check(fill.dtype, order)
    return Create(Spec(lengths, fill.dtype), fill[()])()


def _filled(fill: int) -> Callable[..., Any]:
    def make(shape: Any, dtype: Any = None, order: Any = None, *, device: Any = None) -> Any:
        return full(shape, fill, np.dtype(dtype), order)

    return make


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = None,
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    like = a if hasattr(a, "dtype") else symbolic(a)
    lengths = like.shape if shape is None else shape
    return full(lengths, fill_value, like.dtype if dtype is None else dtype, order)


def _filled_like(fill: int) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: full_like(a, fill, *args, **kwargs)


def arange(*ends: Any, dtype: Any = None, device: Any = None, **named: Any) -> Any:
    given = dict(zip(("start", "stop", "step"), ends, strict=False)) | named
    if given.get("stop") is None:
        given |= {"start": 0, "stop": given["start"]}
    start, stop, step = given.get("start", 0), given["stop"], given.get("step", 1)
    start, stop, step = (x.item() if is_symbolic(x) else x for x in (start, stop, step))
    kind = np.arange(start * 0, stop * 0, step, dtype=dtype).dtype
    if len(ends) > 3 or kind.char not in "bBhHiIlLqQfd":
        raise UnsupportedError
    length = max(math.ceil((stop - start) / step), 0)
    first, second = np.array([start, start + step if length > 1 else start]).astype(kind)
    counts = Create(Spec(length, np.int64), None)().astype(kind, copy=False)
    with np.errstate(over="ignore"):
        return counts if (first, second) == (0, 1) else counts * (second - first) + first


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    steps = operator.index(num) - bool(endpoint)
    kind = np.result_type(start, stop, 0.0)
    if np.ndim(start) or np.ndim(stop) or steps < 1 or kind.char not in "fdg":
        raise UnsupportedError
    start, stop = (x.astype(kind) if is_symbolic(x) else kind.type(x) for x in (start, stop))
    counts = arange(num)
    points = counts.astype(kind) * ((stop - start) / steps) + start
    points = np.where(counts == steps, stop, points) if endpoint else points
    if dtype is None:
        return points
    return (np.floor(points) if np.issubdtype(dtype, np.integer) else points).astype(dtype)


def _diagonals(compare: np.ufunc) -> Callable[..., Any]:
    def make(
        N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None
    ) -> Any:
        return compare(arange(N)[:, None] + k, arange(N if M is None else M)).astype(
            np.dtype(dtype)
        )

    return make


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [arange(length, dtype=dtype) for length in dimensions]
    grids = np.meshgrid(*lines, indexing="ij", sparse=sparse)
    return tuple(grids) if sparse else np.stack(grids)


def _check(dtype: Any, order: Any) -> None:
    is_plain = dtype is None or (np.dtype(dtype).kind in ARRAY_KINDS and np.dtype(dtype).isnative)
    if not is_plain or order_letter(order) == "F":
        raise UnsupportedError


#: NumPy cannot hand these to a symbol, so only `residency.numpy` has them.
CREATORS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.array: array,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.ascontiguousarray: lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1),
    np.from_dlpack: lambda x, **options: asarray(
        x if is_symbolic(x) else np.from_dlpack(x), **options
    ),
    np.full: full,
    np.empty: _filled(0),
    np.zeros: _filled(0),
    np.ones: _filled(1),
    np.arange: arange,
    np.eye: _diagonals(np.equal),
    np.identity: lambda n, dtype=None: _diagonals(np.equal)(n, dtype=dtype),
    np.tri: _diagonals(np.greater_equal),
    np.indices: indices,
}
RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    np.full_like: full_like,
    np.empty_like: _filled_like(0),
    np.zeros_like: _filled_like(0),
    np.ones_like: _filled_like(1),
    np.linspace: linspace,
}
