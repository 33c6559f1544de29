"""When two operations, or two calls, may be taken to cost the same.

Floats are left out, since they seldom change a cost and often change from call to call. A kernel
is known by its code and by the other plain values that it reads, so a redefined one is a new one.
"""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any

from residency.core.trees import leaves
from residency.graph.closures import only_read
from residency.graph.declaration import Declaration
from residency.graph.nodes import Graph, Operation, Value
from residency.graph.recording import Recording
from residency.graph.stacking import Stacked

_DEEPEST = 4


def likeness(op: Operation, recording: Recording) -> object:
    """What an operation does, whatever the sizes of its arrays."""
    callee, body = recording.callee(op.id), recording.bodies[op.id]
    if isinstance(callee, Stacked):
        return likeness(callee.operation, callee.recording), callee.differs
    if not isinstance(callee, Declaration):
        return getattr(callee, "pattern", ""), tuple(type(x) for x in body.arguments.args)
    given = leaves((body.arguments.args, body.arguments.kwargs))
    return tuple(_mark(each) for each in (body.cpu, body.gpu, *given))


def likeness_of_all(graph: Graph, recording: Recording) -> object:
    def described(values: tuple[Value, ...]) -> object:
        return tuple((value.id, value.spec) for value in values)

    steps = tuple(
        tuple(
            (likeness(op, recording), described(op.inputs), described(op.outputs), op.traits)
            for op in step.operations
        )
        for step in graph.steps
    )
    return steps, graph.delivery, *map(described, (graph.results, graph.on_host, graph.on_device))


def _mark(thing: Any, depth: int = 0) -> object:
    if isinstance(thing, int | str):
        return thing
    parts: list[Any] = []
    if isinstance(thing, types.FunctionType):
        names = sorted(only_read(thing.__code__))
        parts = [*(thing.__defaults__ or ()), *map(thing.__globals__.get, names)]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
    elif isinstance(thing, types.MethodType):
        parts = [thing.__func__]
    elif isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif callable(thing):
        parts = [getattr(thing, "__wrapped__", None), getattr(thing, "__name__", None)]
    own = thing.__code__ if isinstance(thing, types.FunctionType) else type(thing)
    return own, *(_mark(part, depth + 1) for part in (parts if depth < _DEEPEST else ()))
