"""Which axes of a trace's results are its inputs' own, and so keep their meaning in a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from residency.core.spec import Spec
from residency.core.trees import Path, keyed_leaves
from residency.io.dimensions import MIXED, Dimension, Dimensions, merged
from residency.io.formats.table import dimensions_of
from residency.io.regions import Region
from residency.ir.calls import Arguments
from residency.ir.nodes import Operation, SplitRule, Value, ValueId
from residency.ops.elementwise import Elementwise
from residency.ops.reductions import Reduction
from residency.ops.views import Index, Transpose
from residency.trace.mutations import Mutated
from residency.trace.trace import Trace

_Found = tuple[int, int, Dimension | None]
"""An output's number, one of its axes, and an input's axis that runs along it."""


def dimensions_of_results(trace: Trace) -> dict[Path, Dimensions]:
    known: dict[ValueId, Dimensions] = {}
    for key, array in trace.on_host.items():
        if isinstance(array, Region) and (own := dimensions_of(array.backend)):
            known[key] = own
    for op in trace.operations.values():
        if any(value.id in known for value in op.inputs):
            inputs = [known.get(value.id, [None] * value.spec.ndim) for value in op.inputs]
            found = list(_through(op, trace, inputs))
            for number, value in enumerate(op.outputs):
                known[value.id] = [
                    merged((each for *place, each in found if place == [number, axis]), length)
                    for axis, length in enumerate(value.spec.shape)
                ]
    lead = (0,) * (type(trace.result) is Mutated)
    labelled = {
        (*lead, *path, *rest): own
        for path, labels in trace.labels.items()
        for rest, own in labels.dimensions().items()
    }
    return {
        path: [None if each is MIXED else each for each in own]
        for path, leaf in keyed_leaves(trace.result)
        if isinstance(leaf, Value) and (own := labelled.get(path, known.get(leaf.id)))
    }


def _through(op: Operation, trace: Trace, inputs: list[Dimensions]) -> Iterator[_Found]:
    call = trace.calls[op.id]
    callee: Any = call.callee
    if call.observed is not None:
        return
    if isinstance(callee, Index):
        for place, (axis, chosen) in callee.selection(op.inputs[0].spec.shape).items():
            yield 0, place, (own := inputs[0][axis]) and own.at(chosen)
    elif isinstance(callee, Elementwise) or (op.traits.is_kernel and not op.traits.opaque):
        # A ready filter's other arrays are its weights.
        is_filter = op.traits.is_kernel and not op.traits.terms
        for value, axes in list(zip(op.inputs, inputs, strict=True))[: 1 if is_filter else None]:
            for number, output in enumerate(op.outputs):
                for back in range(1, min(len(axes), output.spec.ndim) + 1):
                    if value.spec.shape[-back] == output.spec.shape[-back]:
                        yield number, output.spec.ndim - back, axes[-back]
    else:
        rules = op.traits.rules
        if isinstance(callee, Transpose | Reduction):  # An axis of length 1 has no cut.
            (value,) = op.inputs
            longer = Spec([max(length, 2) for length in value.spec.shape], value.spec.dtype)
            arguments = Arguments([replace(value, spec=longer)], {})
            described = callee.describe(arguments, trace.samples)
            rules = tuple(
                replace(x, span=value.spec.shape[x.inputs[0] or 0]) for x in described.traits.rules
            )
        for rule in (rule for rule in rules if rule.combine == "place"):
            for axes, at in zip(inputs, rule.inputs, strict=True):
                for number, to in enumerate(rule.outputs):
                    if at is not None and to is not None and (own := axes[at]):
                        yield number, to, _along(own, rule)


def _along(dimension: Dimension, rule: SplitRule) -> Dimension:
    index_map = rule.index_map
    if index_map.take != index_map.give:
        return dimension.resampled(index_map.take / index_map.give)
    start = index_map.offset + (0 if index_map.trim else index_map.before)
    return dimension.at(range(start, start + rule.span))
