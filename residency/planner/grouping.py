"""Which operations share a stage, and the order of the stages.

One level's connected operations form a group with any others of the same side and length.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from residency.core.costs import Side
from residency.core.records import cached_property, record
from residency.ir.nodes import Operation, SplitRule
from residency.planner.levels import connected, edges_of, halo_share, levels_of


@record(slots=False)
class Group:
    side: Side
    operations: tuple[Operation, ...]
    rules: tuple[SplitRule, ...] = ()
    """One for each operation, or none if the group runs on whole arrays."""

    @cached_property
    def ids(self) -> set[int]:
        return {op.id for op in self.operations} | self.replicated

    @cached_property
    def replicated(self) -> set[int]:
        """The operations that it computes for itself alone, whole in each chunk."""
        return {part.id for op in self.operations for part in op.parts[:-1]}

    @cached_property
    def length(self) -> int:
        """The length that its chunks share out."""
        return max((rule.length for rule in self.rules), default=1)

    @cached_property
    def shortest(self) -> int:
        """The least length of a chunk."""
        return max(
            (-(-r.shortest * self.length // r.length) for r in self.rules if r.scan), default=1
        )

    @cached_property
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


def group_operations(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    alone: Collection[int],
    most_halo: float = math.inf,
) -> list[Group]:
    """Groups in an order that they can run in. Each operation in `alone` gets its own."""
    incoming = edges_of(operations, sides, rules, alone, most_halo)
    levels = levels_of(operations, sides, rules, incoming, alone)
    lengths: dict[int, int] = {}
    for run in connected(levels, incoming):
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
