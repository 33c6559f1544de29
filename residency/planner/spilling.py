"""Making room when the values kept between stages do not fit the device.

Each round finds the stages that lack room, and takes the largest stored values out of their way.
A value that the host has goes up again. Any other is spilled, or recomputed in the stages that
read it, whichever is estimated to be cheaper. Recomputing makes those stages read the value's own
inputs, which stay on the device if they fit, and are dealt with in the next round if they do not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from residency.core.units import format_bytes, format_seconds
from residency.ir.nodes import Graph, Operation, SplitRule, Value, ValueId, distinct
from residency.planner.estimates import timing_of
from residency.planner.grouping import Group
from residency.planner.levels import reaches_far, stops_at_edges
from residency.planner.request import Request
from residency.planner.schedule import Stage
from residency.planner.transfer_insertion import insert_transfers

#: Recomputed halos add to those of their readers, in more work and in smaller tiles.
_WITH_HALOS = 4


def stages_within_limit(
    graph: Graph, groups: Sequence[Group], request: Request, may_recompute: bool
) -> tuple[tuple[Stage, ...], list[str]]:
    """The stages, and a remark for each value that had to make way."""
    spiller = _Spiller(graph, list(groups), request)
    while True:
        stages, shortfalls = insert_transfers(graph, spiller.groups, request, spiller.evicted)
        chosen: dict[ValueId, Value] = {}
        for shortfall in shortfalls:
            lacking = shortfall.nbytes - sum(
                v.spec.nbytes for v in shortfall.evictable if v.id in chosen
            )
            for value in sorted(shortfall.evictable, key=lambda value: -value.spec.nbytes):
                if lacking > 0 and value.id not in chosen and value.id not in spiller.evicted:
                    chosen[value.id] = value
                    lacking -= value.spec.nbytes
        if not chosen:
            return stages, spiller.remarks
        for value in chosen.values():
            spiller.evict(value, may_recompute)


class _Spiller:
    def __init__(self, graph: Graph, groups: list[Group], request: Request) -> None:
        self.groups = groups
        self.evicted = set(request.constraints.evicted)
        self.remarks: list[str] = []
        self._costs, self._kept = request.machine.costs, set(graph.kept)
        self._outputs = (*graph.results, *graph.kept)
        delivered = graph.results if graph.delivery == "cpu" else ()
        self._on_host = {value.id for value in (*graph.on_host, *delivered)}
        for op in (op for group in groups if group.side == "cpu" for op in group.operations):
            self._on_host.update(value.id for value in (*op.inputs, *op.outputs))

    def evict(self, value: Value, may_recompute: bool) -> None:
        self.evicted.add(value.id)
        way = "it goes up again" if value.id in self._on_host else "it is spilled to the host"
        if (
            may_recompute
            and value not in self._kept
            and (found := self._recomputation(value)) is not None
        ):
            groups, seconds = found
            spilling = self._crossing_seconds(value, len(groups))
            if seconds < spilling:
                self.groups = self._pruned([groups.get(at, x) for at, x in enumerate(self.groups)])
                way = "it is computed again"
            times = [format_seconds(each) for each in (seconds, spilling)]
            way += f" (estimated: {times[0]} to recompute, {times[1]} to spill)"
        size = format_bytes(value.spec.nbytes)
        self.remarks.append(f"There is no room to keep {value.name} ({size}), so {way}.")

    def _pruned(self, groups: list[Group]) -> list[Group]:
        """Without the work whose results all of its readers now make for themselves."""
        wanted, left = {value.id[0] for value in self._outputs}, []
        for group in reversed(groups):
            own, needed = set[int](), list[int]()
            for at, op in reversed(list(enumerate(group.operations))):
                if op.id in wanted or op.id in own or not op.traits.pure:
                    own.update(value.id[0] for value in op.inputs)
                    needed.insert(0, at)
            wanted |= own - group.ids
            if len(needed) == len(group.operations):
                left.append(group)
            elif needed:
                operations = tuple(group.operations[at] for at in needed)
                rules = tuple(group.rules[at] for at in needed if group.rules)
                left.append(Group(group.side, operations, rules))
        return left[::-1]

    def _crossing_seconds(self, value: Value, readers: int) -> float:
        crossings = readers + (value.id not in self._on_host)
        return crossings * self._costs.link_seconds(value.spec.nbytes)

    def _recomputation(self, value: Value) -> tuple[dict[int, Group], float] | None:
        """Each group that reads the value, by position, as it would be if it made it again."""
        on_gpu = {at: group for at, group in enumerate(self.groups) if group.side == "gpu"}
        makers = [at for at, group in on_gpu.items() if value.id[0] in group.ids]
        if not makers:
            return None
        maker = self.groups[makers[0]]
        changed, seconds = {}, 0.0
        for at, group in on_gpu.items():
            if at not in makers and any(value in op.inputs for op in group.operations):
                if (extended := _with_makers_of(value, maker, group)) is None:
                    return None
                changed[at] = extended
                added = [op for op in extended.operations if op not in group.operations]
                own = extended.ids
                read = {source.id for op in group.operations for source in op.inputs}
                sources = distinct(v for op in added for v in op.inputs if v.id[0] not in own)
                work = sum(timing_of(op, "gpu", self._costs).seconds for op in added)
                seconds += work * (_WITH_HALOS if extended.halo_share > group.halo_share else 1)
                seconds += sum(self._crossing_seconds(v, 1) for v in sources if v.id not in read)
        return (changed, seconds) if changed else None


def _with_makers_of(value: Value, maker: Group, reader: Group) -> Group | None:
    """`reader` after the operations of `maker` that lead to `value`, if they suit its chunks."""
    if not reader.rules:
        return None
    rules = {op.id: rule for op, rule in zip(reader.operations, reader.rules, strict=True)}
    operations = {op.id: op for op in reader.operations}
    axes: dict[ValueId, set[int | None]] = {}
    for op in reader.operations:
        _note_reads(op, rules[op.id], axes)
    wanted = {value.id[0]}
    for op in reversed(maker.operations):
        if op.id in wanted and op.id not in operations:
            if not op.traits.pure or op.traits.unsure or (rule := _rule_for(op, axes)) is None:
                return None
            rules[op.id], operations[op.id] = rule, op
            wanted.update(source.id[0] for source in op.inputs)
            _note_reads(op, rule, axes)
    for op in operations.values():  # What the group now makes must be read as it is made.
        made = zip(op.outputs, rules[op.id].outputs, strict=True)
        if any(axes.get(output.id, {axis}) != {axis} for output, axis in made):
            return None
        if rules[op.id].combine != "place" and any(output.id in axes for output in op.outputs):
            return None
    if any(rule.index_map.periodic for rule in rules.values()) and any(
        map(stops_at_edges, rules.values())
    ):
        return None
    order = sorted(operations)
    return replace(
        reader, operations=tuple(operations[n] for n in order), rules=tuple(rules[n] for n in order)
    )


def _note_reads(op: Operation, rule: SplitRule, axes: dict[ValueId, set[int | None]]) -> None:
    for source, axis in zip(op.inputs, rule.inputs, strict=True):
        axes.setdefault(source.id, set()).add(axis)


def _rule_for(op: Operation, axes: dict[ValueId, set[int | None]]) -> SplitRule | None:
    """A cut that makes the operation's outputs along the axes that they are read along."""
    for rule in op.traits.rules:
        made = zip(op.outputs, rule.outputs, strict=True)
        is_near = rule.combine == "place" and not (rule.scan or reaches_far(rule))
        if is_near and all(axes.get(v.id, {axis}) == {axis} for v, axis in made):
            return rule
    return None
