"""Running a pipeline's function on symbolic values."""

from collections.abc import Callable, Collection, Sequence
from numbers import Number
from typing import Any

import numpy as np

from residency.core.context import context_with
from residency.core.errors import TraceError, refusals
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.core.trees import is_among, leaves, map_named_leaves, named_leaves
from residency.ir.samples import Samples
from residency.trace.inputs import accepted, looks_like_array
from residency.trace.labels import has_labels, is_labelled, stripped
from residency.trace.mutations import Change, with_changes
from residency.trace.symbolic import Symbol
from residency.trace.trace import Trace
from residency.trace.tracer import Tracer

_PLAIN_RESULTS = (type(None), str, bytes, Number, np.generic, np.dtype)


def trace_function(
    fn: Callable[..., Any],
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    samples: Samples,
    mutates: Collection[str] | bool = False,
) -> Trace:
    """Record what `fn` does with its arguments. `names` has a name for each of `args`."""
    trace = Trace(samples)
    tracer = Tracer(trace, [fn, *args, *kwargs.values()])
    containers: list[tuple[str, Any, list[Any]]] = []

    def symbolic(name: str, leaf: Any) -> Any:
        if type(leaf) is Symbol:
            tracer.value_of(leaf)
        if not looks_like_array(leaf):
            return leaf
        return tracer.add_argument(name, leaf if isinstance(leaf, Spec) else accepted(name, leaf))

    def returned(name: str, leaf: Any) -> Any:
        if not (isinstance(leaf, (Symbol, np.ndarray, *_PLAIN_RESULTS)) or is_on_device(leaf)):
            raise TraceError(
                f"The pipeline's {name} is a {type(leaf).__name__}.\n"
                "Return a value, or a tuple, list or dict of values."
            )
        return tracer.value_of(leaf)

    def traced(name: str, argument: Any) -> Any:
        """An argument without arrays is passed on as the very same object."""
        if type(argument) is np.ndarray:
            return tracer.add_argument(name, accepted(name, argument))
        inputs = len(trace.inputs)
        rebuilt = map_named_leaves(symbolic, name, argument)
        if len(trace.inputs) == inputs:
            return argument
        if type(rebuilt) is not Symbol:
            containers.append((name, rebuilt, leaves(rebuilt)))
        return rebuilt

    args = [traced(*named) for named in zip(names, args, strict=True)]
    kwargs = {name: traced(name, argument) for name, argument in kwargs.items()}
    trace.arguments = len(trace.inputs)
    context, caught = context_with(tracer), list[Exception]()
    context.run(refusals.set, caught)
    try:
        with tracer:
            result = context.run(fn, *args, **kwargs)
            _raise_if_any(caught)
            if has_labels(result):
                result = _without_labels(result, trace)
            is_lone = type(result) is Symbol
            result = (
                tracer.value_of(result) if is_lone else map_named_leaves(returned, "result", result)
            )
            changes = [*tracer.changes.values(), *_stored_in(containers, tracer)]
            trace.finish(with_changes(result, changes, trace, mutates) if changes else result)
    finally:
        caught.clear()
    return trace


def _raise_if_any(caught: list[Exception]) -> None:
    if caught:
        caught[0].add_note(
            "The pipeline's function caught this error and went on, which it would not have done "
            "with real arrays."
        )
        raise caught[0]


def _without_labels(result: Any, trace: Trace) -> Any:
    for name, leaf in named_leaves("result", result):
        for key, each in getattr(leaf, "coords", {}).items() if is_labelled(leaf) else ():
            if type(each.variable._data) is Symbol:
                raise TraceError(
                    f"The coordinate {key!r} of the pipeline's {name} is computed from its "
                    "arrays.\nReturn it as a result of its own, and assign it afterwards."
                )
    result, trace.labels = stripped(result)
    trace.may_be_skipped = False
    return result


def _stored_in(containers: list[tuple[str, Any, list[Any]]], tracer: Tracer) -> list[Change]:
    """What the function has put into its copies of the caller's lists and dicts."""
    in_place = {change.value for change in tracer.changes.values()}
    return [
        Change(name, leaf._value, "an assignment")
        for argument, container, before in containers
        for name, leaf in named_leaves(argument, container)
        if type(leaf) is Symbol and not is_among(leaf, before) and leaf._value not in in_place
    ]
