"""The device memory that a stage holds at most. It mirrors what the conveyor allocates."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from residency.core.units import rounded_up
from residency.ir.nodes import Scratch, Value
from residency.planner.schedule import Access, Instruction, Stage
from residency.planner.windows import ChunkWindows, probes


@dataclass(frozen=True, slots=True)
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
    whole = [*stored, *(up.access.value for up in stage.uploads if up.access.axis is None)]
    for access in (access for access in stage.keeps if access.axis is not None):
        whole += [access.value] * (2 if access in stage.ragged else 1)  # Its pieces, then itself.
    peak, layouts = _Peak(stage, measured, granule), probes(stage)
    ring = peak.ring(layouts)
    return Usage(
        stored=sum(rounded_up(value.spec.nbytes, granule) for value in whole),
        computing=ring + max(map(peak.during, layouts)) + peak.lasting(layouts),
        in_flight=ring + max(map(peak.leaving, layouts)),
    )


class _Peak:
    def __init__(self, stage: Stage, measured: Mapping[int, Scratch], granule: int) -> None:
        self._stage, self._granule = stage, granule
        self._scratch = [
            Scratch() if i.members else measured.get(i.operation.id, i.operation.traits.scratch)
            for i in stage.instructions
        ]

    def ring(self, layouts: list[ChunkWindows]) -> int:
        """The first chunk has nothing carried over, so its whole window must fit a buffer."""
        total = 0
        for access in (up.access for up in self._stage.uploads if up.access.axis is not None):
            lengths = [len(layouts[0].held(access))]
            for before, layout in itertools.pairwise(layouts):
                held = layout.held(access)
                follows = layout.index == before.index + 1
                fresh = (
                    held.stop - before.held(access).stop if follows else len(layout.owned(access))
                )
                lengths.append(min(fresh, len(held)))
            total += self._nbytes(access, max(lengths))
        return total

    def leaving(self, layout: ChunkWindows) -> int:
        accesses = (down.access for down in self._stage.downloads if down.access.axis is not None)
        return sum(self._nbytes(access, len(layout.held(access))) for access in accesses)

    def during(self, layout: ChunkWindows) -> int:
        """The most that is held while this chunk is computed."""
        stage = self._stage

        def held(accesses: Iterable[Access]) -> dict[Access, int]:
            return {a: self._nbytes(a, len(layout.held(a))) for a in accesses if a.axis is not None}

        streamed = held(up.access for up in stage.uploads)
        # Beside the ring, a window with a halo is assembled, and kept for the next chunk's.
        carried = 0 if stage.plain else sum(streamed.values())
        merged = [
            self._with_scratch(scratch, self._total(i.outputs, 0))
            for i, scratch in zip(stage.instructions, self._scratch, strict=True)
            if i.merges
        ]
        steady = carried + sum(merged)

        live = held(a for a in stage.reads if self._is_copied(a, layout.held(a)))
        level = sum(live.values())
        most = level + carried
        for position, instruction in enumerate(stage.instructions):
            window = layout.window(position)
            stored = () if instruction.deferred else instruction.outputs
            made = {a: self._nbytes(a, len(layout.held(a))) for a in stored}
            if window:
                extra = self._extra(position, instruction, layout, sum(made.values()))
                most = max(most, level + sum(made.values()) + extra)
            if not instruction.merges:
                live.update(made)
                level += sum(made.values())
            level -= sum(live.pop(access, 0) for access in instruction.frees)
        return steady + most

    def lasting(self, layouts: list[ChunkWindows]) -> int:
        """Each length of window that a kernel meets leaves a plan of its own."""
        stage, total = self._stage, 0.0
        if any(scratch.lasting for scratch in self._scratch):
            layouts = [*layouts, ChunkWindows(stage, len(stage.chunks) - 1)]
        for position, scratch in enumerate(self._scratch):
            if scratch.lasting:
                scaling = _scaling(stage.instructions[position])
                lengths = {len(layout.window(position)) for layout in layouts}
                total += scratch.lasting * sum(self._total(scaling, n) for n in lengths if n)
        return round(total)

    def _extra(
        self, position: int, instruction: Instruction, layout: ChunkWindows, made: int
    ) -> int:
        """Scratch, and the inputs that are copied for the call."""
        scratch, window = self._scratch[position], layout.window(position)
        copied = [
            access
            for access, at_risk in zip(instruction.inputs, instruction.at_risk, strict=True)
            if at_risk
            or (access.axis and not instruction.is_indexed and layout.held(access) != window)
        ]
        scaling = self._total(_scaling(instruction), len(window)) if scratch.per_input else 0
        needed = scratch.fixed + scratch.per_input * scaling + scratch.per_output * made
        merging = self._with_scratch(scratch, made) if instruction.merges else 0
        return rounded_up(round(needed), self._granule) + self._total(copied, len(window)) + merging

    def _is_copied(self, access: Access, window: range) -> bool:
        """A window of a stored array is a view, unless it is strided or wraps around."""
        if access.axis is None:
            return False
        shape = access.value.spec.shape
        strided = any(length > 1 for length in shape[: access.axis])
        return strided or window.start < 0 or window.stop > shape[access.axis]

    def _with_scratch(self, scratch: Scratch, nbytes: int) -> int:
        return round(nbytes * max(scratch.per_output, 1))

    def _total(self, accesses: Iterable[Access], length: int) -> int:
        return sum(self._nbytes(access, length) for access in accesses)

    def _nbytes(self, access: Access, length: int) -> int:
        spec = access.value.spec
        if access.axis is None:
            return rounded_up(spec.nbytes, self._granule)
        return rounded_up(spec.nbytes // max(spec.shape[access.axis], 1) * length, self._granule)


def _scaling(instruction: Instruction) -> list[Access]:
    return list(itertools.compress(instruction.inputs, instruction.operation.scaling))
