"""When two operations, or two calls, may be taken to cost the same.

Floats are left out, since they seldom change a cost and often change from call to call. A kernel
is known by its code and by the other plain values that it reads, so a redefined one is a new one.
Once those values have differed many times, as a frame's number does, they are left out too.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from residency.core.trees import leaves
from residency.introspection.closures import closed_over, only_read
from residency.ir.nodes import Graph, Operation, Value
from residency.trace.batching import Stacked
from residency.trace.declaration import Declaration
from residency.trace.trace import Trace

_DEEPEST = 4
_MOST_VARIANTS = 16
_MOST_KERNELS = 4096

_variants: dict[object, set[object]] = {}


def fingerprint(op: Operation, trace: Trace) -> object:
    """What an operation does, whatever the sizes of its arrays."""
    callee, body = trace.recorded(op.id).callee, trace.bodies[op.id]
    if isinstance(callee, Stacked):
        return fingerprint(callee.operation, callee.trace), callee.differs
    if not isinstance(callee, Declaration):
        return getattr(callee, "pattern", ""), tuple(type(x) for x in body.arguments.args)
    given = leaves((body.arguments.args, body.arguments.kwargs))
    fine, coarse = (
        tuple(_mark(each, values) for each in (body.cpu, body.gpu, *given))
        for values in (True, False)
    )
    if len(_variants) > _MOST_KERNELS:
        _variants.clear()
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


def _mark(thing: Any, values: bool, depth: int = 0) -> object:
    if isinstance(thing, int | str) and values:
        return thing
    parts: list[Any] = []
    if isinstance(thing, tuple):
        parts = list(thing[:_MOST_VARIANTS])
    elif isinstance(thing, types.FunctionType):
        names = sorted(only_read(thing.__code__))
        parts = [*(thing.__defaults__ or ()), *map(thing.__globals__.get, names)]
        parts += closed_over(thing)
    elif isinstance(thing, types.MethodType):
        parts = [thing.__func__]
    elif isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif callable(thing):
        wrapped = _mark(getattr(thing, "__wrapped__", None), values, depth + 1)
        return type(thing), str(getattr(thing, "__name__", "")), wrapped
    own = thing.__code__ if isinstance(thing, types.FunctionType) else type(thing)
    return own, *(_mark(part, values, depth + 1) for part in (parts if depth < _DEEPEST else ()))
