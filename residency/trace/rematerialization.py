"""Which large values are not kept at a graph break, and are made again if they are used after it.

One that widens its sources, as a cast or a mask does, never is kept. One that follows from values
that are kept anyway, as a loop's temporaries do, is kept only once it has turned out to be used.
"""

from __future__ import annotations

from collections.abc import Collection

from residency.ir.nodes import Value, distinct
from residency.ops.creation import Create
from residency.ops.elementwise import Elementwise
from residency.ops.reductions import Reduction
from residency.ops.views import Broadcast, Index
from residency.trace.trace import Trace, TracedCall

_LIGHT = (Elementwise, Create, Broadcast, Index, Reduction)
_MOST_OPERATIONS = 8
#: Of the memory. A smaller value is simply kept.
_LEAST_SHARE = 1 / 8


def recipe_for(
    trace: Trace, value: Value, free: Collection[Value | None]
) -> tuple[list[TracedCall], list[Value]] | None:
    """A few light calls, and their sources. Those that are not `free` are at most half its size."""
    if value.id[0] < 0 or value.spec.nbytes < _LEAST_SHARE * trace.samples.room():
        return None
    numbers, sources, costly = set[int](), [value], [value]
    while 2 * sum(source.spec.nbytes for source in costly) > value.spec.nbytes:
        largest = max(costly, key=lambda source: (source.spec.nbytes, source.id))
        if len(numbers) == _MOST_OPERATIONS or not _is_light(trace, largest):
            return None
        numbers.add(number := largest.id[0])
        sources = distinct([*sources, *trace.operations[number].inputs])
        sources = [source for source in sources if source.id[0] not in numbers]
        costly = [source for source in sources if source not in free]
    return [trace.calls[number] for number in sorted(numbers)], sources


def _is_light(trace: Trace, value: Value) -> bool:
    if (op := trace.operations.get(value.id[0])) is None or len(op.outputs) > 1:
        return False
    is_sure = not trace.guess_behind(value) and trace.bodies[op.id].errors is None
    return is_sure and type(trace.calls[op.id].callee) in _LIGHT
