"""Which operations share a stage, and the order of the stages.

An operation's level is the highest of its inputs' levels, plus one across a barrier: a change of
side or of cut axis, a merged or ragged result, or a kernel that stands alone. Halos add two more:
a window that wraps around cannot pass back through an operation that stops at the array's edges,
halos may add up only to a given share of the axis, and none passes back through a scan.
One level's connected operations form a
group with any others of the same side and length. Levels only rise along an edge, so groups never
form a cycle.

An operation placed as early as it can go may end up a level before its reader, or before another
operation that streams the same input. Either would store a whole array between the two. So it
sinks to that level, unless that holds more bytes.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from residency.core.costs import Side
from residency.ir.nodes import Operation, SplitRule, Value, distinct
from residency.ir.steps import leaders

_Stream = tuple[Value, int, Side]
"""A value as it is read in chunks: along one axis, on one side."""
_FAR = 1 / 4


@dataclass(frozen=True)
class Group:
    side: Side
    operations: tuple[Operation, ...]
    rules: tuple[SplitRule, ...] = ()
    """One for each operation, or none if the group runs on whole arrays."""

    @functools.cached_property
    def ids(self) -> set[int]:
        return {op.id for op in self.operations} | self.replicated

    @functools.cached_property
    def replicated(self) -> set[int]:
        """The operations that it computes for itself alone, whole in each chunk."""
        return {part.id for op in self.operations for part in op.parts[:-1]}

    @functools.cached_property
    def length(self) -> int:
        """The length that its chunks share out."""
        return max((rule.length for rule in self.rules), default=1)

    @functools.cached_property
    def shortest(self) -> int:
        """The least length of a chunk."""
        return max(
            (-(-r.shortest * self.length // r.length) for r in self.rules if r.scan), default=1
        )

    @functools.cached_property
    def halo_share(self) -> float:
        return self.halos_under(self.rules)

    def halos_under(self, rules: Sequence[SplitRule | None]) -> float:
        """The most that halos add to a chunk, as a share of the axis."""
        is_lone_index = len(rules) == 1 and rules[0] and not rules[0].index_map.halo
        if is_lone_index or all(rule is None or rule.plain for rule in rules):
            return 0.0
        behind: dict[int, float] = {}
        for op, rule in zip(self.operations, rules, strict=True):
            inherited = max((behind.get(value.id[0], 0.0) for value in op.inputs), default=0.0)
            behind[op.id] = inherited + (halo_share(rule) if rule else 0.0)
        return max(behind.values(), default=0.0)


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


@dataclass(frozen=True, slots=True)
class _Edge:
    maker: int
    reader: int
    value: Value
    barrier: bool


def group_operations(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    alone: Collection[int],
    most_halo: float = math.inf,
) -> list[Group]:
    """Groups in an order that they can run in. Each operation in `alone` gets its own."""
    incoming = _incoming(operations, sides, rules, alone, most_halo)
    levels: dict[int, int] = {}
    highest = 0
    for op in operations:
        level = max((levels[edge.maker] + edge.barrier for edge in incoming[op.id]), default=0)
        # Standing after all earlier work keeps the program's order, and so its use of memory.
        levels[op.id] = highest + 1 if op.id in alone else level
        highest = max(highest, levels[op.id])
    _sink(levels, incoming, {op.id: _streams(op, sides, rules) for op in operations})

    lengths: dict[int, int] = {}
    for run in _runs(levels, incoming):
        longest = max(rules[number].length if number in rules else 0 for number in run)
        lengths.update(dict.fromkeys(run, longest))
    members: dict[tuple[int, Side, int, int], list[Operation]] = {}
    for op in sorted(operations, key=lambda op: (levels[op.id], op.id)):
        key = (levels[op.id], sides[op.id], lengths[op.id], op.id if op.id in alone else -1)
        members.setdefault(key, []).append(op)
    groups = [
        Group(side, tuple(ops), tuple(rules[op.id] for op in ops) if length else ())
        for (_, side, length, _), ops in members.items()
    ]
    if apart := {number for group in groups for number in _against_the_order(group)}:
        return group_operations(operations, sides, rules, {*alone, *apart}, most_halo)
    return groups


def _against_the_order(group: Group) -> list[int]:
    """The scans that go backward, if anything else needs the chunks from the first to the last."""
    pairs = list(zip(group.operations, group.rules, strict=False))
    backward = [op.id for op, rule in pairs if rule.scan < 0]
    in_order = (r.scan > 0 or r.combine == "join" or op.traits.opaque for op, r in pairs)
    return backward if backward and any(in_order) else []


def barriers(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    most_halo: float = math.inf,
) -> dict[int, set[Value]]:
    """For each operation, the values that it cannot take chunk by chunk from their makers."""
    incoming = _incoming(operations, sides, rules, (), most_halo)
    return {number: {e.value for e in edges if e.barrier} for number, edges in incoming.items()}


def _incoming(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    alone: Collection[int],
    most_halo: float,
) -> dict[int, list[_Edge]]:
    incoming = {op.id: _edges_into(op, sides, rules, alone) for op in operations}
    _bound_windows(incoming, rules, most_halo)
    return incoming


def _edges_into(
    op: Operation, sides: Mapping[int, Side], rules: Mapping[int, SplitRule], alone: Collection[int]
) -> list[_Edge]:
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
            edges.append(_Edge(maker, op.id, value, barrier=apart or not aligned))
    return edges


def _bound_windows(
    incoming: dict[int, list[_Edge]], rules: Mapping[int, SplitRule], most_halo: float
) -> None:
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


def _runs(levels: Mapping[int, int], incoming: Mapping[int, Sequence[_Edge]]) -> list[set[int]]:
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
    incoming: Mapping[int, Sequence[_Edge]],
    streams: Mapping[int, Sequence[_Stream]],
) -> None:
    """Move each connected run of operations to a later level, where that joins it to others."""
    last_read: dict[_Stream, int] = {}
    for number, level in levels.items():
        last_read.update({key: max(level, last_read.get(key, 0)) for key in streams[number]})
    top = max(levels.values(), default=0)
    outgoing: dict[int, list[_Edge]] = {number: [] for number in levels}
    for edges in incoming.values():
        for edge in edges:
            outgoing[edge.maker].append(edge)

    def nbytes(edges: Sequence[_Edge]) -> int:
        return sum(value.spec.nbytes for value in distinct(edge.value for edge in edges))

    for run in sorted(_runs(levels, incoming), key=lambda run: -levels[min(run)]):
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
