"""The order of the passes over the data, for a machine's stages and a cluster's phases alike.

An operation's level is the highest of its inputs' levels, plus one across a barrier: a change of
side or of cut axis, a merged or ragged result, or a kernel that stands alone. Halos add three more:
a window that wraps around cannot pass back through an operation that stops at the array's edges,
halos may add up only to a given share of the axis, and none passes back through a scan. Levels only
rise along an edge, so what is grouped within them never forms a cycle.

An operation placed as early as it can go may end up a level before its reader, or before another
operation that streams the same input. Either would store a whole array between the two. So it
sinks to that level, unless that holds more bytes.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from residency.core.costs import Side
from residency.core.records import record
from residency.ir.nodes import Operation, SplitRule, Value, distinct
from residency.ir.steps import leaders

_Stream = tuple[Value, int, Side]
"""A value as it is read in chunks: along one axis, on one side."""
_FAR = 1 / 4


@record()
class Edge:
    maker: int
    reader: int
    value: Value
    barrier: bool


Edges = dict[int, list[Edge]]
"""For each operation, those that lead into it."""


def edges_of(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    alone: Collection[int] = (),
    most_halo: float = math.inf,
) -> Edges:
    incoming = {op.id: _edges_into(op, sides, rules, alone) for op in operations}
    _bound_windows(incoming, rules, most_halo)
    return incoming


def barriers(incoming: Edges) -> dict[int, set[Value]]:
    """For each operation, the values that it cannot take chunk by chunk from their makers."""
    return {number: {e.value for e in edges if e.barrier} for number, edges in incoming.items()}


def levels_of(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    incoming: Edges,
    alone: Collection[int] = (),
) -> dict[int, int]:
    levels: dict[int, int] = {}
    highest = last_ordered = 0
    for op in operations:
        level = max((levels[edge.maker] + edge.barrier for edge in incoming[op.id]), default=0)
        # Standing after all earlier work keeps the program's order, and so its use of memory.
        levels[op.id] = highest + 1 if op.id in alone else level
        if op.traits.ordered:
            last_ordered = levels[op.id] = max(levels[op.id], last_ordered)
        highest = max(highest, levels[op.id])
    ordered = {op.id for op in operations if op.traits.ordered}
    _sink(levels, incoming, {op.id: _streams(op, sides, rules) for op in operations}, ordered)
    return levels


def halo_share(rule: SplitRule) -> float:
    """The share of the axis that an operation's halo, or its cropping, adds to a window."""
    return (rule.index_map.halo + cropped(rule)) / rule.length


def cropped(rule: SplitRule) -> int:
    """How many of the input's slices lie outside all that an index selects.

    For an operation with slice maps, it is how far its longest operand is from its own place.
    """
    if maps := [each for each in rule.slice_maps if each]:
        source, target = max(maps, key=lambda each: len(each.source))
        return rule.span if source.step < 0 else max(rule.span - len(target) * target.step, 0)
    if rule.index_map.halo:
        return 0
    covered = (
        rule.span
        if rule.combine != "place"
        else -(-rule.span // rule.index_map.give) * rule.index_map.take
    )
    return max(rule.length - covered, 0)


def reaches_far(rule: SplitRule, most: float = _FAR) -> bool:
    """Whether an index would stretch its neighbours' windows, so that it must stand alone."""
    return bool(cropped(rule)) and halo_share(rule) > min(most, _FAR)


def stops_at_edges(rule: SplitRule) -> bool:
    """Whether an operation could not make a window that wraps around."""
    index_map = rule.index_map
    wraps = index_map.periodic and index_map.take == index_map.give == 1
    return bool(rule.by_position or rule.scan or not (rule.plain or wraps))


def _edges_into(
    op: Operation, sides: Mapping[int, Side], rules: Mapping[int, SplitRule], alone: Collection[int]
) -> list[Edge]:
    edges = []
    for position, value in enumerate(op.inputs):
        maker, place = value.id
        if maker in sides:
            if maker in rules and op.id in rules:
                axis = rules[maker].outputs[place]
                same = axis is not None and axis == rules[op.id].inputs[position]
                aligned = same and rules[maker].combine == "place"
            else:
                aligned = maker not in rules and op.id not in rules
            apart = sides[maker] != sides[op.id] or maker in alone or op.id in alone
            edges.append(Edge(maker, op.id, value, barrier=apart or not aligned))
    return edges


def _bound_windows(incoming: Edges, rules: Mapping[int, SplitRule], most_halo: float) -> None:
    """Turn the edges that windows cannot, or should not, pass back through into barriers."""
    shares: dict[int, float] = {}
    clamped: set[int] = set()
    scanned: set[int] = set()
    for number, edges in incoming.items():
        if (rule := rules.get(number)) is None:
            continue
        own = halo_share(rule)
        for at, edge in enumerate(edges):
            wraps_badly = rule.index_map.periodic and edge.maker in clamped
            # A scan makes each slice once, so it cannot give a halo.
            if (
                wraps_badly
                or (edge.maker in scanned and not rule.plain)
                or (own and shares.get(edge.maker) and shares[edge.maker] + own > most_halo)
            ):
                edges[at] = replace(edge, barrier=True)
        makers = [edge.maker for edge in edges if not edge.barrier]
        shares[number] = own + max((shares[maker] for maker in makers), default=0.0)
        if stops_at_edges(rule) or not clamped.isdisjoint(makers):
            clamped.add(number)
        if rule.scan or not scanned.isdisjoint(makers):
            scanned.add(number)


def connected(levels: Mapping[int, int], incoming: Edges) -> list[set[int]]:
    """The sets of operations that are connected within a level."""
    edges = (edge for edges in incoming.values() for edge in edges)
    leader = leaders((e.maker, e.reader) for e in edges if levels[e.maker] == levels[e.reader])
    runs: dict[int, set[int]] = {}
    for number in levels:
        runs.setdefault(leader(number), set()).add(number)
    return list(runs.values())


def _streams(
    op: Operation, sides: Mapping[int, Side], rules: Mapping[int, SplitRule]
) -> list[_Stream]:
    axes = rules[op.id].inputs if op.id in rules else [None] * len(op.inputs)
    pairs = zip(op.inputs, axes, strict=True)
    return [(value, axis, sides[op.id]) for value, axis in pairs if axis is not None]


def _sink(
    levels: dict[int, int],
    incoming: Edges,
    streams: Mapping[int, Sequence[_Stream]],
    fixed: set[int],
) -> None:
    """Move each connected run of operations to a later level, where that joins it to others."""
    last_read: dict[_Stream, int] = {}
    for number, level in levels.items():
        for key in streams[number]:
            last_read[key] = max(level, last_read.get(key, 0))
    top = max(levels.values(), default=0)
    outgoing: dict[int, list[Edge]] = {number: [] for number in levels}
    for edges in incoming.values():
        for edge in edges:
            outgoing[edge.maker].append(edge)

    def nbytes(edges: Sequence[Edge]) -> int:
        return sum(value.spec.nbytes for value in distinct(edge.value for edge in edges))

    runs = filter(fixed.isdisjoint, connected(levels, incoming))
    for run in sorted(runs, key=lambda run: -levels[min(run)]):
        leaving = [edge for number in run for edge in outgoing[number] if edge.reader not in run]
        latest = min([top, *(levels[edge.reader] - edge.barrier for edge in leaving)])
        if latest == levels[min(run)]:
            continue
        entering = [edge for number in run for edge in incoming[number] if edge.maker not in run]
        # For each level that it could join, the bytes that would then not be stored.
        spared = {
            last_read[key]: key[0].spec.nbytes
            for number in sorted(run)
            for key in streams[number]
            if levels[number] < last_read[key] <= latest
        }
        if any(not edge.barrier and levels[edge.reader] == latest for edge in leaving):
            spared[latest] = nbytes(leaving)
        if worthwhile := [level for level, size in spared.items() if nbytes(entering) <= size]:
            levels.update(dict.fromkeys(run, max(worthwhile)))
