"""Which values are better made again after a graph break than kept: casts, masks and the like."""

from __future__ import annotations

from residency.ir.nodes import Value, distinct
from residency.ops.creation import Create
from residency.ops.elementwise import Elementwise
from residency.ops.views import Broadcast, Index
from residency.trace.trace import Trace, TracedCall

_MOST_OPERATIONS = 8
#: Of the memory. A smaller value is simply kept.
_LEAST_SHARE = 1 / 8


def widening(trace: Trace, value: Value) -> tuple[list[TracedCall], list[Value]] | None:
    """The few light calls that make a large value from at most half as much, and their sources."""
    if value.id[0] < 0 or value.spec.nbytes < _LEAST_SHARE * trace.samples.room():
        return None
    numbers, sources = set[int](), [value]
    while len(numbers) < _MOST_OPERATIONS and sources:
        largest = max(sources, key=lambda source: (source.spec.nbytes, source.id))
        if not _is_light(trace, largest):
            return None
        numbers.add(number := largest.id[0])
        sources = distinct([*sources, *trace.operations[number].inputs])
        sources = [source for source in sources if source.id[0] not in numbers]
        if 2 * sum(source.spec.nbytes for source in sources) <= value.spec.nbytes:
            return list(map(trace.recorded, sorted(numbers))), sources
    return None


def _is_light(trace: Trace, value: Value) -> bool:
    if (op := trace.operations.get(value.id[0])) is None or len(op.outputs) > 1:
        return False
    is_sure = not trace.guess_behind(value) and trace.bodies[op.id].errors is None
    return is_sure and type(trace.recorded(op.id).callee) in (Elementwise, Create, Broadcast, Index)
