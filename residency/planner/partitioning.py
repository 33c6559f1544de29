"""From a graph to phases: what each runs, exports and keeps.

An operation's level is the highest of its inputs' levels, plus one where a value must pass through
the host. A phase makes one slab group's exports of one level, and runs all that they need. If an
earlier phase made part of that on the GPU, it is kept there, and listed again in case it is gone.
Anything else that has run is exported, and never runs twice.

Small work on whole arrays, such as `flat - dark`, is copied into the phases that read it. Each
worker then does it once, which costs less than a round trip.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from residency.core.costs import Side
from residency.core.units import MIB
from residency.ir.nodes import Graph, Value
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
        self._places = self._earliest_places()
        self._copied: set[int] = set()
        self._exported = self._first_exports(graph)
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

    def _earliest_places(self) -> dict[int, _Place]:
        levels: dict[int, int] = {}
        ready: dict[int, int] = {}  # The level from which every slab can have all of its results.
        latest_impure = 0
        for number, part in self._parts.items():
            made = [
                (access, maker)
                for access in part.inputs
                if (maker := self._maker(access)) is not None
            ]
            if number in self._group_of:
                waits = [
                    ready[maker]
                    if access.axis is None
                    else levels[maker] + (not self._is_handed(access, number))
                    for access, maker in made
                ]
            else:
                waits = [levels[maker] + (maker in self._group_of) for _, maker in made]
            levels[number] = max(waits, default=0)
            if not part.operation.traits.pure:
                latest_impure = levels[number] = max(levels[number], latest_impure)
            ready[number] = levels[number] + 1
            if self._may_copy(number):
                ready[number] = max((ready[maker] for _, maker in made), default=0)
        return {n: (level, self._group_of.get(n, _WHOLE)) for n, level in levels.items()}

    def _first_exports(self, graph: Graph) -> dict[Value, _Place]:
        exported = {value for value in graph.results if value.id[0] in self._parts}
        for number, part in reversed(list(self._parts.items())):
            if part.rule and part.rule.combine == "merge":
                exported.update(part.operation.outputs)
            is_everywhere = number in self._group_of or number in self._copied
            for access in part.inputs:
                if (maker := self._maker(access)) is None or self._is_handed(access, number):
                    continue
                if is_everywhere and access.axis is None and self._may_copy(maker):
                    self._copied.add(maker)
                elif is_everywhere or maker in self._group_of:
                    exported.add(access.value)
        return {value: self._places[value.id[0]] for value in exported}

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
