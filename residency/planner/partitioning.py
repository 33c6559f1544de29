"""From a graph to phases: what each runs, exports and keeps.

A phase makes one slab group's exports of one level, and runs all that they need. If an earlier
phase made part of that on the GPU, it is kept there, and listed again in case it is gone. Anything
else that has run is exported, and never runs twice.

Small work on whole arrays, such as `flat - dark`, is copied into the phases that read it. Each
worker then does it once, which costs less than a round trip.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from residency.core.costs import Side
from residency.core.units import MIB
from residency.ir.nodes import Graph
from residency.planner.levels import Edge, Edges, barriers, levels_of
from residency.planner.phases import Part, Phase, Slab
from residency.planner.request import Request
from residency.planner.schedule import Access, Tiling
from residency.planner.slab_groups import slab_groups_of
from residency.planner.slabs import Resources, tiling_of
from residency.planner.windows import hull

_LARGEST_COPIED = 64 * MIB
_WHOLE = -1

_Place = tuple[int, int]
"""A phase's level and slab group."""


def partition(
    graph: Graph, sides: Mapping[int, Side], request: Request, resources: Resources
) -> tuple[Phase, ...]:
    """Phases in an order that they can run in."""
    return _Partitioner(graph, sides, request, resources).phases()


class _Partitioner:
    def __init__(
        self, graph: Graph, sides: Mapping[int, Side], request: Request, resources: Resources
    ) -> None:
        self._resources, self._may_keep = resources, request.strategy != "naive"
        slab_groups = slab_groups_of(graph, sides, request, resources)
        self._parts, self._broken = slab_groups.parts, slab_groups.broken
        self._group_of, self._tilings = slab_groups.group_of, slab_groups.tilings
        self._copied: set[int] = set()
        parts, incoming = self._parts.values(), self._edges()
        rules = {part.operation.id: part.rule for part in parts if part.rule}
        alike: dict[int, Side] = dict.fromkeys(self._parts, "gpu")
        levels = levels_of([part.operation for part in parts], alike, rules, incoming)
        self._places = {n: (level, self._group_of.get(n, _WHOLE)) for n, level in levels.items()}
        merged = (p.operation.outputs for p in parts if p.rule and p.rule.combine == "merge")
        exported = set(graph.results).union(*merged, *barriers(incoming).values())
        self._exported = {v: self._places[v.id[0]] for v in exported if v.id[0] in self._parts}
        self._ran: dict[int, _Place] = {}
        self._relying: set[_Place] = set()
        """The phases that rely on what another has kept."""

    def phases(self) -> tuple[Phase, ...]:
        impure = {n for n, part in self._parts.items() if not part.operation.traits.pure}
        targets: dict[_Place, set[int]] = {}
        for number in {*impure, *(value.id[0] for value in self._exported)}:
            targets.setdefault(self._places[number], set()).add(number)
        members = {place: self._needed_for(place, targets[place]) for place in sorted(targets)}
        phases = [self._phase(place, numbers) for place, numbers in members.items()]
        in_turn = [at for at, numbers in enumerate(members.values()) if impure & set(numbers)]
        for before, at in itertools.pairwise(in_turn):
            phases[at] = replace(phases[at], after=(before,))
        return self._with_keeps(phases, list(members)) if self._may_keep else tuple(phases)

    def _maker(self, access: Access) -> int | None:
        return number if (number := access.value.id[0]) in self._parts else None

    def _is_handed(self, access: Access, reader: int) -> bool:
        """Whether the reader takes it slab by slab from its maker."""
        in_slabs = reader in self._group_of and access.value.id[0] in self._group_of
        return in_slabs and access.value not in self._broken[reader]

    def _may_copy(self, number: int) -> bool:
        op = self._parts[number].operation
        runs_once = number in self._resources.whole or op.traits.unsure or not op.traits.pure
        is_small = all(v.spec.nbytes <= _LARGEST_COPIED for v in (*op.inputs, *op.outputs))
        return is_small and not (runs_once or number in self._group_of)

    def _edges(self) -> Edges:
        """A barrier is a way through the host. It also finds the work that is copied."""
        incoming: Edges = {}
        for number, part in reversed(list(self._parts.items())):
            is_everywhere, incoming[number] = number in self._group_of or number in self._copied, []
            for access in part.inputs:
                if (maker := self._maker(access)) is None:
                    continue
                is_copied = is_everywhere and access.axis is None and self._may_copy(maker)
                self._copied.update([maker] * is_copied)
                is_apart = is_everywhere or maker in self._group_of
                barrier = is_apart and not (is_copied or self._is_handed(access, number))
                incoming[number].append(Edge(maker, number, access.value, barrier))
        return incoming

    def _is_read(self, access: Access, place: _Place) -> bool:
        return self._maker(access) is None or self._exported.get(access.value, place)[0] < place[0]

    def _needed_for(self, place: _Place, targets: set[int]) -> list[int]:
        """The operations of a phase. What cannot stay on the device becomes an earlier export."""
        while True:
            needed, left, exports = set(targets), sorted(targets), len(self._exported)
            while left:
                reader = self._parts[left.pop()]
                for access in (
                    access for access in reader.inputs if not self._is_read(access, place)
                ):
                    maker = access.value.id[0]
                    if maker in self._ran and not self._may_stay(access, reader):
                        self._exported[access.value] = self._ran[maker]
                    elif maker not in needed:
                        needed.add(maker)
                        left.append(maker)
            if len(self._exported) == exports:
                break
        if not needed.isdisjoint(self._ran):
            self._relying.add(place)
        self._ran = dict.fromkeys(needed - self._copied, place) | self._ran
        return sorted(needed)

    def _may_stay(self, access: Access, reader: Part) -> bool:
        maker, resources = self._parts[access.value.id[0]], self._resources
        if not (self._may_keep and maker.rule and maker.side == reader.side == "gpu"):
            return False
        # Without room, each turn of a loop would compute all the earlier ones again.
        fits = (
            resources.room is None
            or access.value.spec.nbytes <= resources.room * resources.gpu_workers
        )
        return fits or self._ran[maker.operation.id] not in self._relying

    def _is_new(self, part: Part, place: _Place) -> bool:
        return self._ran.get(part.operation.id, place) == place

    def _phase(self, place: _Place, numbers: list[int]) -> Phase:
        parts, slab_group = tuple(self._parts[number] for number in numbers), place[1]
        tiling = self._tilings.get(slab_group, Tiling())
        reads = (access for part in parts for access in part.inputs if self._is_read(access, place))
        exports = {
            access: tiling_of(access, tiling, self._resources)
            if part.rule is not None and part.rule.combine == "place" and access.axis is not None
            else None
            for part in parts
            for access in part.outputs
            if self._exported.get(access.value) == place
        }
        kin = (self._parts[n] for n, own in self._group_of.items() if own == slab_group)
        return Phase(
            steps=tuple(dict.fromkeys(part.step for part in parts if self._is_new(part, place))),
            parts=parts,
            tiling=tiling,
            reads=tuple(dict.fromkeys(reads)),
            exports=exports,
            needs_gpu_workers=any(part.side == "gpu" for part in (*parts, *kin)),
        )

    def _with_keeps(self, phases: list[Phase], places: list[_Place]) -> tuple[Phase, ...]:
        holders: dict[tuple[int, Access], int] = {}  # The first phase that has each on the device.
        hopes: list[dict[Access, int]] = []
        for at, (phase, place) in enumerate(zip(phases, places, strict=True)):
            new = [p for p in phase.parts if p.rule and p.side == "gpu" and self._is_new(p, place)]
            read = [
                (place[1], access)
                for part in new
                for access in part.inputs
                if access.axis is not None
            ]
            # A window cannot pass back through a broken edge, to the phase that would keep it.
            broken = {value for p in phase.parts for value in self._broken[p.operation.id]}
            hopes.append(
                {
                    key[1]: holders[key]
                    for key in read
                    if key in holders and key[1].value not in broken
                }
            )
            made = [(place[1], access) for part in new for access in part.outputs]
            holders = dict.fromkeys([*read, *made], at) | holders
        keeps: list[dict[int, dict[Access, range]]] = [{} for _ in phases]
        lasting: frozenset[Access] = frozenset()
        for at, hoped in reversed(list(enumerate(hopes))):
            after = tuple(sorted({*phases[at].after, *hoped.values()}))
            phase = phases[at] = replace(phases[at], keeps=keeps[at], lasting=lasting, after=after)
            lasting |= hoped.keys()
            for index in range(phase.slabs) if hoped else ():
                slab = Slab(phase, index, keeps[at].get(index, {}), lambda x, _: x in hoped)  # noqa: B023
                for access in slab.taken:
                    kept = keeps[hoped[access]].setdefault(index, {})
                    kept[access] = hull(kept.get(access, range(0)), slab.wanted[access])
        return tuple(phases)
