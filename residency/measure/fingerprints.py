"""When two operations, or two calls, may be taken to cost the same.

Floats are left out, since they seldom change a cost and often change from call to call. A kernel
is known by its code and by the other plain values that it reads, so a redefined one is a new one.
Once those values have differed many times, as a frame's number does, they are left out too.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from residency.core.caches import Cache
from residency.core.trees import leaves
from residency.introspection.state import last_name
from residency.ir.nodes import Graph, Operation, Value
from residency.trace.batching import Stacked
from residency.trace.declaration import Declaration
from residency.trace.trace import Trace

_MOST_VARIANTS = 16

_variants: Cache[object, set[object]] = Cache(4096)


def fingerprint(op: Operation, trace: Trace) -> object:
    """What an operation does, whatever the sizes of its arrays."""
    callee, body = trace.calls[op.id].callee, trace.bodies[op.id]
    if isinstance(callee, Stacked):
        return fingerprint(callee.operation, callee.trace), callee.differs
    if not isinstance(callee, Declaration):
        return getattr(callee, "pattern", ""), tuple(type(x) for x in body.arguments.args)
    state = body.state(contents=False)
    given = leaves((body.arguments.args, body.arguments.kwargs))
    coarse = (*map(type, given), *(_code_of(entry.value) for entry in state.values()))
    read = (x.value for (_, path), x in state.items() if last_name(path) not in state.assigned)
    fine = (*coarse, *(x for each in read for x in _counts_in(each)))
    if len(known := _variants.setdefault(coarse, set())) < _MOST_VARIANTS:
        known.add(fine)
    return fine if fine in known else coarse


def fingerprint_of_all(graph: Graph, trace: Trace) -> object:
    def described(values: tuple[Value, ...]) -> object:
        return tuple((value.id, value.spec) for value in values)

    steps = tuple(
        tuple(
            (fingerprint(op, trace), described(op.inputs), described(op.outputs), op.traits)
            for op in step.operations
        )
        for step in graph.steps
    )
    return steps, graph.delivery, *map(described, (graph.results, graph.on_host, graph.on_device))


def _code_of(thing: Any) -> object:
    if isinstance(thing, types.FunctionType):
        return thing.__code__
    return type(thing), str(getattr(thing, "__name__", "")) if callable(thing) else ""


def _counts_in(thing: Any) -> Iterator[int | str]:
    items = thing[:_MOST_VARIANTS] if type(thing) is tuple else [thing]
    return (item for item in items if isinstance(item, int | str))
