"""Partial residency: of a value that goes up again for lack of room, keep as much as fits.

It is settled last, from the memory that the stages leave free. The host has all of such a value, so
its prefix on the device is only a copy, which can be dropped at any time.
"""

from __future__ import annotations

import math
from dataclasses import replace

from residency.core.units import format_bytes, rounded_up
from residency.ir.nodes import Graph, Prefix, Value
from residency.planner.request import Request
from residency.planner.schedule import ON_WHOLE_ARRAYS, Schedule, Stage

#: Of the limit. The rest absorbs fragmentation and errors of estimate. A new prefix leaves a little
#: more, so that it need not be filled again if the next turn of a loop holds a few more values.
_FILLED, _FILLED_AT_FIRST = 0.97, 0.94
#: Of the value. Less is not worth its copies on the device.
_LEAST = 1 / 32
#: One that an earlier run has left is kept if it is this share of what would fit.
_GOOD_ENOUGH = 0.8


def with_prefixes(graph: Graph, schedule: Schedule, request: Request) -> Schedule:
    limit, gpu = request.limit, request.machine.gpu
    is_tight = schedule.remarks or graph.prefixes
    if not (is_tight and limit and gpu) or request.strategy in ON_WHOLE_ARRAYS:
        return schedule
    if request.constraints.halved or request.constraints.evicted:  # The estimates were too low.
        return schedule
    stages, remarks, inherited = list(schedule.stages), list(schedule.remarks), []
    earlier = {(prefix.value, prefix.axis): prefix for prefix in graph.prefixes}
    later = set(graph.kept) - schedule.left_on_device(graph)
    for (value, axis), uses in _uses(schedule, earlier):
        old = earlier.get((value, axis))
        first = uses[0] if old is None else 0
        last = len(stages) - 1 if value in later else max(uses, default=-1)
        if last <= first and value not in later and not (old and uses):
            continue
        # A window that lies in the prefix is copied out of it.
        extra = {at: _chunk_bytes(stages[at], value) for at in uses}
        peaks = (stages[at].peak_bytes + extra.get(at, 0) for at in range(first, last + 1))
        taken, whole = max(peaks, default=0) + gpu.granule, value.spec.shape[axis]
        room = limit * _FILLED_AT_FIRST - taken
        prefix = Prefix(value, axis, min(math.floor(room * whole / value.spec.nbytes), whole))
        is_worth = not uses or (old is not None and old.length >= _GOOD_ENOUGH * prefix.length)
        if old is not None and old.spec.nbytes + taken <= limit * _FILLED and is_worth:
            inherited.append(prefix := old)
        elif (
            prefix.length < max(_LEAST * whole, 1)
            or not uses
            or (last == uses[0] and value not in later)
        ):
            continue
        else:
            first, *uses = uses
            stages[first] = replace(stages[first], caching=(*stages[first].caching, prefix))
        nbytes = rounded_up(prefix.spec.nbytes, gpu.granule)
        for at in range(first, last + 1):
            stage = stages[at]
            stages[at] = replace(
                stage,
                peak_bytes=stage.peak_bytes + nbytes + extra.get(at, 0),
                cached=stage.cached + (prefix,) * (at in uses),
                uncached=stage.uncached + (prefix,) * (at == last and value not in later),
            )
        remarks.append(f"{format_bytes(prefix.spec.nbytes)} of {value.name} stays on the device.")
    return replace(
        schedule, stages=tuple(stages), remarks=tuple(remarks), inherited=tuple(inherited)
    )


def _uses(
    schedule: Schedule, earlier: dict[tuple[Value, int], Prefix]
) -> list[tuple[tuple[Value, int], list[int]]]:
    """The stages in which each value crosses in chunks, for the axis along which it most does.

    What an earlier run has left comes first, and then what would spare the most.
    """
    found: dict[tuple[Value, int], list[int]] = {key: [] for key in earlier}
    for at, stage in enumerate(schedule.stages):
        staying = {access.value for access in stage.keeps} | {a.value for a in stage.ragged}
        for access in dict.fromkeys(t.access for t in (*stage.uploads, *stage.downloads)):
            if access.axis is not None and access.value not in staying and access.value.spec.size:
                uses = found.setdefault((access.value, access.axis), [])
                uses += [at] * (at not in uses)
    ranked = sorted(found.items(), key=lambda item: (item[0] not in earlier, -len(item[1])))
    best = {key[0]: key for key, _ in reversed(ranked)}
    return [(key, uses) for key, uses in ranked if best[key[0]] == key]


def _chunk_bytes(stage: Stage, value: Value) -> int:
    own = [up.largest for up in stage.uploads if up.access.value == value]
    return sum(own) if stage.plain else 0
