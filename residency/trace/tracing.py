"""Running a pipeline's function on symbolic values."""

import contextlib
import gc
import re
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from residency.core.context import context_with
from residency.core.errors import TraceError, refusals
from residency.core.namespaces import is_a
from residency.core.records import record
from residency.core.spec import Spec
from residency.core.trees import is_among, leaves, map_named_leaves, named_leaves
from residency.introspection.state import StateCache
from residency.ir.samples import Samples
from residency.trace.breaks import BreakingTracer, StopTracingError
from residency.trace.inputs import accepted, looks_like_array
from residency.trace.labels import has_labels, is_labelled, stripped
from residency.trace.mutations import Change, with_changes
from residency.trace.segments import Segments
from residency.trace.symbolic import Symbol
from residency.trace.trace import SegmentRunner, Trace

_HOLDERS_DEEP = 3


@record()
class Mode:
    """How a trace goes. By default, as for a plan, it ends at its first graph break."""

    runner: Callable[[], SegmentRunner] | None = None
    """Makes what runs the work at each break."""
    refusal: str = ""
    """Why a break is an error instead."""
    mutates: Collection[str] | bool = False
    inlines: bool = True
    state_cache: StateCache | None = None
    """What the function reached on its last call."""


_FOR_A_PLAN = Mode()


def trace_function(
    fn: Callable[..., Any],
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    samples: Samples,
    mode: Mode = _FOR_A_PLAN,
) -> Trace:
    """Record what `fn` does with its arguments, after its last graph break if it has any.

    `names` has a name for each of `args`.
    """
    segments = Segments(samples, mode.runner)
    given = [fn, *args, *kwargs.values()]
    tracer = BreakingTracer(segments, given, mode.state_cache, mode.refusal, mode.inlines)
    containers: list[tuple[str, Any, list[Any]]] = []
    by_identity: dict[int, Symbol] = {}
    caught: list[BaseException] = []

    def symbolic(name: str, leaf: Any) -> Any:
        if type(leaf) is Symbol:
            tracer.value_of(leaf)
        if not looks_like_array(leaf):
            return leaf
        symbol = tracer.add_argument(name, leaf if isinstance(leaf, Spec) else accepted(name, leaf))
        if not tracer.aliases.compares_identities or isinstance(leaf, Spec):
            return symbol
        tracer.trace.may_be_skipped &= len(tracer.arguments) < 2
        return by_identity.setdefault(id(leaf), symbol)

    def traced(name: str, argument: Any) -> Any:
        """An argument without arrays is passed on as the very same object."""
        if type(argument) is np.ndarray:
            return symbolic(name, argument)
        inputs = len(tracer.arguments)
        rebuilt = map_named_leaves(symbolic, name, argument)
        if len(tracer.arguments) == inputs:
            return argument
        if type(rebuilt) is not Symbol:
            containers.append((name, rebuilt, leaves(rebuilt)))
        return rebuilt

    def record() -> None:
        tracer.aliases.watch(tracer.trace, tracer.arguments)
        result = fn(*args, **kwargs)
        tracer.aliases.check()
        _raise_if_any([tracer.ended] if isinstance(tracer.ended, BaseException) else caught)
        result, labels = _without_labels(result) if has_labels(result) else (result, {})
        if tracer.trace.breaks:
            _make_keys_plain(result)
        tracer.settle_loans(result)
        is_lone = type(result) is Symbol
        result = (
            tracer.value_of(result) if is_lone else map_named_leaves(returned, "result", result)
        )
        trace = tracer.trace
        if changes := [*tracer.changes.values(), *_stored_in(containers)]:
            result = with_changes(result, changes, trace, mode.mutates, segments.enter)
        trace.labels = labels
        trace.finish(result)
        tracer.state_check.check()
        trace.may_be_skipped &= tracer.state_check.may_be_skipped and not labels
        trace.shares_state = tracer.state_check.is_watching

    def returned(name: str, leaf: Any) -> Any:
        if type(leaf) is not Symbol and _holds_symbols(leaf, _HOLDERS_DEEP):
            raise TraceError(
                f"The pipeline's {name} is a {type(leaf).__name__} that holds symbolic values.\n"
                "Return a value, or a tuple, list or dict of values. Or fill it with real ones, "
                "from float(x) or numpy.array(x)."
            )
        return tracer.value_of(leaf)

    args = [traced(*named) for named in zip(names, args, strict=True)]
    kwargs = {name: traced(name, argument) for name, argument in kwargs.items()}
    tracer.trace.arguments = len(tracer.arguments)
    context = context_with(tracer)
    context.run(refusals.set, caught)
    samples.watch = tracer.state_check.excusing
    try:
        context.run(record)
    except StopTracingError:
        pass
    except BaseException as error:
        if tracer.trace.runner is not None:
            tracer.trace.runner.close()
        if _wants_real_data(error):
            error.add_note("Code that takes only real data needs numpy.asarray(x) or float(x).")
        raise
    finally:
        tracer.ended, samples.watch = True, contextlib.nullcontext
        segments.close()
        caught.clear()
    return tracer.trace


def _wants_real_data(error: BaseException) -> bool:
    if isinstance(error, TypeError | AttributeError) and not isinstance(error, TraceError):
        return bool(re.search("Symbol|JSON", str(error)))
    return isinstance(error, ValueError) and "Supplied output array" in str(error)


def _raise_if_any(caught: Sequence[BaseException]) -> None:
    if caught:
        caught[0].add_note(
            "The pipeline's function caught this error and went on, which it would not have done "
            "with real arrays."
        )
        raise caught[0]


def _holds_symbols(thing: Any, depth: int) -> bool:
    if type(thing) is Symbol or not depth or isinstance(thing, type | types.ModuleType):
        return type(thing) is Symbol
    if is_a(thing, "pandas", "DataFrame") or is_a(thing, "pandas", "Series"):
        columns = (thing.to_frame() if thing.ndim == 1 else thing).select_dtypes(object)
        return _holds_symbols(columns.to_numpy(), depth)
    holds_objects = isinstance(thing, np.ndarray) and thing.dtype == object
    parts = thing.flat if holds_objects else gc.get_referents(thing)
    return any(_holds_symbols(part, depth - 1) for part in parts)


def _make_keys_plain(tree: Any) -> None:
    """A symbol that has been used as a key has come down already."""
    if isinstance(tree, dict) and any(type(key) is Symbol for key in tree):
        items = [(np.array(k)[()] if type(k) is Symbol else k, x) for k, x in tree.items()]
        tree.clear()
        dict.update(tree, items)
    for part in (
        tree.values() if isinstance(tree, dict) else tree if type(tree) in (tuple, list) else ()
    ):
        _make_keys_plain(part)


def _without_labels(result: Any) -> tuple[Any, Any]:
    """A coordinate that is computed from the arrays is needed at once."""
    for leaf in filter(is_labelled, leaves(result)):
        for variable in (each.variable for each in getattr(leaf, "coords", {}).values()):
            if type(variable._data) is Symbol:
                variable.data = np.array(variable.data)
    return stripped(result)


def _stored_in(containers: list[tuple[str, Any, list[Any]]]) -> list[Change]:
    """What the function has put into its copies of the caller's lists and dicts."""
    return [
        Change(name, "an assignment", leaf._tracer.copy(leaf)._storage)
        for argument, container, before in containers
        for name, leaf in named_leaves(argument, container)
        if type(leaf) is Symbol and not is_among(leaf, before)
    ]
