"""Which operations share a stage, and the order of the stages.

An operation's level is the highest of its inputs' levels, plus one across a barrier: a change of
side or of cut axis, or a kernel that stands alone. One level's operations with the same side and
length form a group. Levels only rise along an edge, so groups never form a cycle.

An operation placed as early as it can go may end up a level before its reader, or before another
operation that streams the same input. Either would store a whole array between the two. So it
sinks to that level, unless that holds more bytes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from residency.core.costs import Side
from residency.graph.nodes import Cut, Operation, Value, distinct

_Stream = tuple[Value, int, Side]
"""A value as it is read in chunks: along one axis, on one side."""


@dataclass(frozen=True, slots=True)
class Group:
    side: Side
    operations: tuple[Operation, ...]
    cuts: tuple[Cut, ...] = ()
    """One for each operation, or none if the group runs on whole arrays."""


@dataclass(frozen=True, slots=True)
class _Edge:
    maker: int
    reader: int
    value: Value
    barrier: bool


def group_operations(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    cuts: Mapping[int, Cut],
    alone: Collection[int],
) -> list[Group]:
    """Groups in an order that they can run in. Each operation in `alone` gets its own."""
    incoming = {op.id: _edges_into(op, sides, cuts, alone) for op in operations}
    levels: dict[int, int] = {}
    highest = 0
    for op in operations:
        level = max((levels[edge.maker] + edge.barrier for edge in incoming[op.id]), default=0)
        # Standing after all earlier work keeps the program's order, and so its use of memory.
        levels[op.id] = highest + 1 if op.id in alone else level
        highest = max(highest, levels[op.id])
    _sink(levels, incoming, {op.id: _streams(op, sides, cuts) for op in operations})

    members: dict[tuple[int, Side, int, int], list[Operation]] = {}
    for op in sorted(operations, key=lambda op: (levels[op.id], op.id)):
        length = cuts[op.id].length if op.id in cuts else 0
        key = (levels[op.id], sides[op.id], length, op.id if op.id in alone else -1)
        members.setdefault(key, []).append(op)
    return [
        Group(side, tuple(ops), tuple(cuts[op.id] for op in ops) if length else ())
        for (_, side, length, _), ops in members.items()
    ]


def _edges_into(
    op: Operation, sides: Mapping[int, Side], cuts: Mapping[int, Cut], alone: Collection[int]
) -> list[_Edge]:
    edges = []
    for position, value in enumerate(op.inputs):
        maker, place = value.id
        if maker in sides:
            if maker in cuts and op.id in cuts:
                aligned = cuts[maker].outputs[place] == cuts[op.id].inputs[position]
            else:
                aligned = maker not in cuts and op.id not in cuts
            apart = sides[maker] != sides[op.id] or maker in alone or op.id in alone
            edges.append(_Edge(maker, op.id, value, barrier=apart or not aligned))
    return edges


def _streams(op: Operation, sides: Mapping[int, Side], cuts: Mapping[int, Cut]) -> list[_Stream]:
    axes = cuts[op.id].inputs if op.id in cuts else [None] * len(op.inputs)
    pairs = zip(op.inputs, axes, strict=True)
    return [(value, axis, sides[op.id]) for value, axis in pairs if axis is not None]


def _sink(
    levels: dict[int, int],
    incoming: Mapping[int, Sequence[_Edge]],
    streams: Mapping[int, Sequence[_Stream]],
) -> None:
    """Move each connected run of operations to a later level, where that joins it to others."""
    last_read: dict[_Stream, int] = {}
    for number, level in levels.items():
        last_read.update({key: max(level, last_read.get(key, 0)) for key in streams[number]})
    top = max(levels.values(), default=0)
    joined: nx.Graph[int] = nx.Graph()
    joined.add_nodes_from(levels)
    outgoing: dict[int, list[_Edge]] = {number: [] for number in levels}
    for edges in incoming.values():
        for edge in edges:
            outgoing[edge.maker].append(edge)
            if levels[edge.maker] == levels[edge.reader]:
                joined.add_edge(edge.maker, edge.reader)

    def nbytes(edges: Sequence[_Edge]) -> int:
        return sum(value.spec.nbytes for value in distinct(edge.value for edge in edges))

    for run in sorted(nx.connected_components(joined), key=lambda run: -levels[min(run)]):
        leaving = [edge for number in run for edge in outgoing[number] if edge.reader not in run]
        entering = [edge for number in run for edge in incoming[number] if edge.maker not in run]
        latest = min((levels[edge.reader] - edge.barrier for edge in leaving), default=top)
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
