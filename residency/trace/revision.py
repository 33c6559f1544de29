"""New traces from a finished one. The user's function does not run again.

An uncut kernel without `returns` is taken to return an array like its first argument, and unknown
lengths are guessed too. When the real result differs, `revised` works through the same calls with
that fact. Every call and input keeps its id.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from residency.core.errors import KernelError
from residency.core.trees import map_leaves
from residency.io.regions import HOSTED
from residency.ir.calls import values_in
from residency.ir.nodes import Operation, Value, ValueId
from residency.trace.guesses import Guesses
from residency.trace.outcome import Observed
from residency.trace.program import Program
from residency.trace.trace import Trace, TracedCall


def revised(trace: Trace, observed: Mapping[int, Observed], ran: Iterable[Operation]) -> Trace:
    """The same calls, given what some of those that ran returned against the plan."""
    # A guess that held must not be made again, from what other calls have returned.
    held = (op.id for op in ran if trace.operations[op.id].traits.guessed)
    specs = {at: map_leaves(lambda value: value.spec, trace.calls[at].result) for at in held}
    observed = {**{at: Observed(returned) for at, returned in specs.items()}, **observed}
    new = Trace(trace.samples, is_revision=True)
    new.inputs, new.on_host, new.on_device = trace.inputs, trace.on_host, trace.on_device
    new.arguments, new.ends_at_break = trace.arguments, trace.ends_at_break
    new.resident, new.breaks, new.earlier = trace.resident, trace.breaks, trace.earlier
    new.guesses, new.labels = Guesses(trace.guesses), trace.labels
    now: dict[ValueId, Any] = {}
    for number, call in enumerate(trace.calls):
        result = add_again(new, call, now, observed.get(number))
        if number in trace.errors:
            new.set_errors(number, trace.errors[number])
        if call.observed is None and number in trace.operations and values_in(call.result):
            now.update(_matched(trace, number, call.result, result))
    trace.guesses.check_reads(now)
    new.result, new.kept = _in_terms_of(now, (trace.result, trace.kept))
    new.on_cpu = trace.on_cpu
    new.hold_to_cpu(trace.on_cpu)
    new.keep_unused()
    return new


def _matched(trace: Trace, number: int, before: Any, after: Any) -> dict[ValueId, Any]:
    """What each value of a call's earlier result has become."""
    if isinstance(before, Value):
        return {before.id: after}
    if not isinstance(after, tuple | list) or len(after) != len(before):
        operation = trace.operations[number]
        found = f"{len(after)} results" if isinstance(after, tuple | list) else "one result"
        raise KernelError(
            f"The pipeline unpacks {len(before)} results from {operation.name} "
            f"({operation.source}), which returned {found}.\n"
            f"Return a tuple of {len(before)}, or unpack as many as it returns."
        )
    return {value.id: item for value, item in zip(before, after, strict=True)}


def add_again(
    trace: Trace, call: TracedCall, now: Mapping[ValueId, Any], observed: Observed | None = None
) -> Any:
    """Record another trace's call, with what its values have become."""
    given = _in_terms_of(now, (call.args, call.kwargs))
    observed = observed or call.observed
    count = len(call.result) if observed is None and isinstance(call.result, tuple) else None
    return trace.add_call(
        call.callee,
        given,
        call.source,
        observed,
        call.unpacked or count,
        call.name,
        call.is_inlined,
    )


def moved_to_cpu(trace: Trace, reasons: Mapping[int, str]) -> Trace:
    new = trace.copy()
    new.program, new.operations = Program(), trace.operations.copy()
    new.on_cpu = {**trace.on_cpu, **reasons}
    new.hold_to_cpu(new.on_cpu)
    return new


def with_kept_as_results(trace: Trace) -> Trace:
    """For a run that can keep nothing: its result is the old one, and what it has made."""
    new = trace.copy()
    made = [each for each in trace.kept if values_in(each)[:1] and values_in(each)[0].id[0] >= 0]
    new.program, new.result = Program(), (trace.result, made)
    return new


def with_arguments(trace: Trace, arrays: Sequence[Any]) -> Trace:
    """The same calls, on other arrays of the same specs and sides as its first inputs."""
    new = trace.copy()
    # A revision may add constants.
    new.inputs = trace.inputs.copy()
    new.on_host, new.on_device = trace.on_host.copy(), trace.on_device.copy()
    for at, array in enumerate(arrays):
        (new.on_host if isinstance(array, HOSTED) else new.on_device)[-1, at] = array
    return new


def _in_terms_of(now: Mapping[ValueId, Any], tree: Any) -> Any:
    return map_leaves(lambda x: now.get(x.id, x) if isinstance(x, Value) else x, tree)
