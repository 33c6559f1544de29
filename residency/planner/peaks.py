"""The device memory that a stage holds at most. It mirrors what the conveyor allocates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

from residency.core.pieces import Box
from residency.core.records import record
from residency.core.units import rounded_up
from residency.ir.nodes import Scratch, Value
from residency.planner.schedule import Access, Instruction, Stage
from residency.planner.windows import ChunkWindows, probes


@record()
class Usage:
    """A stage's device bytes."""

    stored: int
    """The whole arrays that are on the device while it runs."""
    computing: int
    in_flight: int
    """For each further chunk that is on its way up or down."""

    def working(self, depth: int) -> int:
        return self.computing + (depth - 1) * self.in_flight


def usage_of(
    stage: Stage, stored: Iterable[Value], measured: Mapping[int, Scratch], granule: int
) -> Usage:
    """`stored` has the values that are on the device when the stage starts."""
    whole = [*stored, *[up.access.value for up in stage.uploads if up.access.axis is None]]
    for access in stage.keeps:
        if access.axis is not None:  # One of unknown length is there in pieces, and then whole.
            whole += [access.value] * (2 if access in stage.ragged else 1)
    peak, layouts = _Peak(stage, measured, granule), probes(stage)
    ring = peak.ring(layouts) if stage.uploads else 0
    return Usage(
        stored=sum([rounded_up(value.spec.nbytes, granule) for value in whole]),
        computing=ring + max(map(peak.during, layouts)) + peak.lasting(layouts),
        in_flight=ring + (max(map(peak.leaving, layouts)) if stage.downloads else 0),
    )


class _Peak:
    def __init__(self, stage: Stage, measured: Mapping[int, Scratch], granule: int) -> None:
        self._stage, self._granule = stage, granule
        self._scratch = [
            Scratch() if i.members else measured.get(i.operation.id, i.operation.traits.scratch)
            for i in stage.instructions
        ]

    def ring(self, layouts: list[ChunkWindows]) -> int:
        """A chunk with nothing carried over brings its whole window, which must fit a buffer."""
        total = 0
        for access in (up.access for up in self._stage.uploads if up.access.axes):
            boxes = []
            for before, layout in zip([None, *layouts], layouts, strict=False):
                own, *others = layout.held(access)
                if before and layout.places[0] and not self._stage.is_backward:
                    follows = layout.index == before.index + 1
                    last = before.held(access)[0]
                    own = own[: own.stop - last.stop if follows else len(layout.owned(access)[0])]
                boxes.append((own, *others))
            total += max(self._nbytes(access, box) for box in boxes)
        return total

    def leaving(self, layout: ChunkWindows) -> int:
        """A tile's share is a copy, and any other is a view of its window."""
        box = layout.owned if self._stage.tilings[1:] else layout.held
        accesses = (down.access for down in self._stage.downloads if down.access.axes)
        return sum(self._nbytes(access, box(access)) for access in accesses)

    def during(self, layout: ChunkWindows) -> int:
        """The most that is held while this chunk is computed."""
        stage = self._stage

        def held(accesses: Iterable[Access]) -> dict[Access, int]:
            return {a: self._nbytes(a, layout.held(a)) for a in accesses if a.axes}

        # Beside the ring, a window with a halo is assembled, and kept for the next chunk's.
        carried = 0 if stage.plain else sum(held(up.access for up in stage.uploads).values())
        steady = carried
        live = held([a for a in stage.reads if self._is_copied(a, layout.held(a))])
        level = sum(live.values())
        most = level + carried
        for position, instruction in enumerate(stage.instructions):
            stored = () if instruction.deferred else instruction.outputs
            made = {a: self._nbytes(a, layout.held(a)) for a in stored}
            added = sum(made.values())
            if all(layout.window(position)):
                most = max(most, level + added + self._extra(position, instruction, layout, added))
            if instruction.merges:
                merged = self._total(instruction.outputs, ())
                steady += self._with_scratch(self._scratch[position], merged)
            else:
                live.update(made)
                level += added
            for access in instruction.frees:
                level -= live.pop(access, 0)
        return steady + (max(most, level + self.leaving(layout)) if stage.tilings[1:] else most)

    def lasting(self, layouts: list[ChunkWindows]) -> int:
        """Each shape of window that a kernel meets leaves a plan, which goes if room is short.

        So tiles, which have many shapes, are given room for the largest alone. Calls of one size
        are taken to share a plan.
        """
        stage, plans = self._stage, {0.0}
        if not any(scratch.lasting for scratch in self._scratch):
            return 0
        layouts = [*layouts, ChunkWindows(stage, stage.count - 1)]
        for position, scratch in enumerate(self._scratch):
            if scratch.lasting:
                scaling = _scaling(stage.instructions[position])
                windows = filter(all, (layout.window(position) for layout in layouts))
                plans.update(scratch.lasting * self._total(scaling, x) for x in windows)
        return round(max(plans) if stage.tilings[1:] else sum(plans))

    def _extra(
        self, position: int, instruction: Instruction, layout: ChunkWindows, made: int
    ) -> int:
        """Scratch, and the inputs that are copied for the call."""
        scratch, window = self._scratch[position], layout.window(position)

        def is_strided(access: Access) -> bool:
            sides = zip(access.axes, layout.held(access), window, strict=False)
            return not instruction.is_indexed and any(x and a != b for x, a, b in sides)

        copied = [
            access
            for access, at_risk in zip(instruction.inputs, instruction.at_risk, strict=True)
            if at_risk or (not self._stage.plain and is_strided(access))
        ]
        scaling = self._total(_scaling(instruction), window) if scratch.per_input else 0
        needed = scratch.fixed + scratch.per_input * scaling + scratch.per_output * made
        merging = self._with_scratch(scratch, made) if instruction.merges else 0
        return rounded_up(round(needed), self._granule) + self._total(copied, window) + merging

    def _is_copied(self, access: Access, box: Box) -> bool:
        """A window of a stored array is a view, unless it is strided or wraps around."""
        shape = access.value.spec.shape
        return any(
            math.prod(shape[:axis]) > 1 or side.start < 0 or side.stop > shape[axis]
            for axis, side in zip(access.axes, box, strict=False)
            if axis is not None
        )

    def _with_scratch(self, scratch: Scratch, nbytes: int) -> int:
        return round(nbytes * max(scratch.per_output, 1))

    def _total(self, accesses: Iterable[Access], box: Box) -> int:
        return sum([self._nbytes(access, box) for access in accesses])

    def _nbytes(self, access: Access, box: Box) -> int:
        nbytes = math.prod(access.shape(box)) * access.value.spec.dtype.itemsize
        return rounded_up(nbytes, self._granule)


def _scaling(instruction: Instruction) -> list[Access]:
    return list(itertools.compress(instruction.inputs, instruction.operation.scaling))
