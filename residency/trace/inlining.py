"""Tracing through the body of a kernel that declares nothing, so that it is cut by what it does.

It is tried only on a body that provably has no effects, since one that cannot be traced runs again,
on real arrays.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from residency.core.errors import refusals
from residency.core.trees import leaves, map_leaves
from residency.introspection.closures import is_plain_value
from residency.introspection.memory_order import use_of_order
from residency.introspection.purity import is_arithmetic, only_computes
from residency.introspection.walk import captured_state
from residency.ir.steps import numbered
from residency.ops.primitive import UnsupportedError
from residency.trace.breaks import BreakingTracer
from residency.trace.declaration import Declaration
from residency.trace.inputs import is_plain_array
from residency.trace.layouts import UNKNOWN, are_ordered
from residency.trace.storage import Storage
from residency.trace.symbolic import Symbol

#: A body with more operations stays opaque.
MOST_INLINED = 10_000


def inlined_call(
    tracer: BreakingTracer, kernel: Declaration, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """The call's result in a list, which is empty if the kernel must be opaque."""
    given = leaves((args, kwargs))
    are_plain = all(
        type(x) is Symbol or is_plain_array(x) or is_plain_value(x) or type(x) is type
        for x in given
    )
    if not (tracer.inlines and are_plain and any(map(_is_array, given)) and _may_inline(kernel)):
        return []
    # A body that cannot tell gets the plain call's orders, so that its results have theirs too.
    order = "C" if use_of_order(kernel.purity[None][0].names, is_written=True) else "K"
    args, kwargs = map_leaves(lambda x: _own(tracer, x, order), (tuple(args), kwargs))
    inputs = [(x._storage, x._storage.version) for x in leaves((args, kwargs)) if type(x) is Symbol]
    own = (x._storage for x in leaves((args, kwargs)) if type(x) is Symbol)
    sources = dict(zip(own, filter(_is_array, given), strict=True))
    trace, names = tracer.trace, dict(tracer.trace.names)
    start, caught = len(trace.calls), refusals.set([])
    try:
        with as_one_step(tracer, kernel.name), tracer.without_breaks():
            result = kernel.fn(*args, **kwargs)
        is_read_only = all(storage.version is version for storage, version in inputs)
        if (
            is_read_only
            and all(_is_array(x) or is_plain_value(x) for x in leaves(result))
            and len(trace.calls) > start
        ):
            result = map_leaves(lambda x: _returned(x, sources), result)
            is_as_plain = order == "K" or are_ordered(given)
            return [result if is_as_plain else map_leaves(_in_unknown_order, result)]
    except Exception:  # If the fault is real, the body raises it again on real arrays.
        kernel.may_inline &= len(trace.calls) - start < MOST_INLINED // 2
    finally:
        refusals.reset(caught)
    trace.names = names
    if tracer.inlining:
        raise UnsupportedError
    return []


@contextlib.contextmanager
def as_one_step(tracer: BreakingTracer, name: str) -> Iterator[None]:
    outer, trace = tracer.inlining, tracer.trace
    tracer.inlining = outer or (numbered(name, trace.names), len(trace.calls) + MOST_INLINED)
    try:
        yield
    finally:
        tracer.inlining = outer


def _returned(leaf: Any, sources: dict[Storage, Any]) -> Any:
    """A view of an input is copied. NumPy would share it, so a write must be noticed."""
    if type(leaf) is not Symbol or not (leaf._storage in sources or leaf._storage.exports):
        return leaf
    result = leaf.copy("K")
    if type(source := sources.get(leaf._storage)) is Symbol:
        result._storage.may_be(source._storage)
    return result


def _in_unknown_order(leaf: Any) -> Any:
    """The body was given C order, which a plain call would not have been."""
    if type(leaf) is Symbol and (leaf._views or not leaf._is_a_line):
        leaf._storage.lazy_layout, leaf._is_ordered = UNKNOWN, False
    return leaf


def _is_array(thing: Any) -> bool:
    return type(thing) is Symbol or is_plain_array(thing)


def _own(tracer: BreakingTracer, leaf: Any, order: str) -> Any:
    """A kernel gets arrays that are its own, and never a scalar for one."""
    if not _is_array(leaf):
        return leaf
    symbol = (leaf if type(leaf) is Symbol else tracer.lift(leaf)).copy(order)
    symbol._is_array = True
    return symbol


def _may_inline(kernel: Declaration) -> bool:
    if not (kernel.may_inline and kernel.gpu_fn is kernel.fn):
        return False
    if (known := kernel.purity.get(None)) is None or not known[0].holds():
        state = captured_state(
            {"0": kernel.fn}, kernel.package, contents=False, ends_at=is_arithmetic
        )
        known = kernel.purity[None] = state, only_computes(state)
    return known[1]
