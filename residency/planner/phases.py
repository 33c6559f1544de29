"""A plan for several workers, as plain data, and the ranges that one slab of it touches.

A **phase** is what a slab goes through in one task, on either side, without data from another slab.
Ranges propagate backward through it just as a chunk's do through a stage. A phase may list
operations that an earlier one has run. They run again only if their results are not at hand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from residency.core.costs import Side
from residency.ir.nodes import Operation, SplitRule
from residency.planner.schedule import Access, Tiling
from residency.planner.windows import ALL, NOTHING, hull, pushed_back


class Part(NamedTuple):
    operation: Operation
    step: str
    side: Side
    rule: SplitRule | None
    """None if it runs on whole arrays."""
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]

    @property
    def constants(self) -> list[Access]:
        """The uncut inputs that it needs on the device for every slab."""
        is_repeated = self.rule is not None and self.side == "gpu"
        return [access for access in self.inputs if is_repeated and access.axis is None]


@dataclass(frozen=True, eq=False)
class Phase:
    steps: tuple[str, ...]
    """Those that no earlier phase has run."""
    parts: tuple[Part, ...]
    tiling: Tiling
    """A phase on whole arrays has one slab."""
    reads: tuple[Access, ...]
    """What it takes from the host: inputs, and the exports of earlier phases."""
    exports: Mapping[Access, Tiling | None]
    """What it leaves on the host. Only a value whose slabs each have their place has a tiling."""
    needs_gpu_workers: bool
    """Also true of a phase on the CPU whose slabs go on to one on the GPU."""
    keeps: Mapping[int, Mapping[Access, range]] = field(default_factory=dict)
    """By slab, what later phases would like to find on the device."""
    lasting: frozenset[Access] = frozenset()
    """What it may find there, and must leave for a later phase."""
    after: tuple[int, ...] = ()
    """The phases, by position, whose slab goes first although it hands over no export."""

    @property
    def slabs(self) -> int:
        return len(self.tiling)

    @functools.cached_property
    def is_whole(self) -> bool:
        return all(part.rule is None for part in self.parts)

    @functools.cached_property
    def uses_gpu(self) -> bool:
        return any(part.side == "gpu" for part in self.parts)

    @functools.cached_property
    def is_pure(self) -> bool:
        return all(part.operation.traits.pure for part in self.parts)

    @functools.cached_property
    def merging(self) -> list[Part]:
        return [part for part in self.parts if part.rule and part.rule.combine == "merge"]

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the largest array that it goes through."""
        return max((access.value.spec.nbytes for access in (*self.reads, *self.exports)), default=0)

    def owned(self, access: Access, index: int) -> range:
        return tiling[index] if (tiling := self.exports[access]) else ALL

    def on_cpu(self) -> Phase:
        """With no part on the GPU, but for those that run only there."""
        parts = tuple(p._replace(side=p.operation.traits.only or "cpu") for p in self.parts)
        return replace(self, parts=parts, keeps={})


class SlabStep(NamedTuple):
    """One part's work on one slab."""

    part: Part
    window: range
    made: range

    @property
    def reads(self) -> list[range]:
        """The range of each input."""
        part = self.part
        ranges = part.rule.reads(self.window) if part.rule else [ALL] * len(part.inputs)
        return [ALL if a.axis is None else x for a, x in zip(part.inputs, ranges, strict=True)]


class Slab:
    def __init__(
        self,
        phase: Phase,
        index: int,
        keeps: Mapping[Access, range],
        is_at_hand: Callable[[Access, range], bool] = lambda access, wanted: False,
    ) -> None:
        self.wanted: dict[Access, range] = {}
        self.taken: list[Access] = []
        """What is at hand on the device, and is used from there."""
        self.tasks: list[SlabStep] = []
        self._phase, self._index, self._is_at_hand = phase, index, is_at_hand
        self._sides: dict[Access, set[Side]] = {}
        for access in phase.exports:
            self._want(access, phase.owned(access, index), "cpu")
        for access, kept in keeps.items():
            self._want(access, kept, "gpu")
        for part in reversed(phase.parts):
            self._add(part)
        self.tasks.reverse()
        self.reads = {
            access: self.wanted[access] for access in phase.reads if self._is_lacking(access)
        }

    def _add(self, part: Part) -> None:
        outputs = [access for access in part.outputs if access not in self._phase.reads]
        wanted = hull(*(self.wanted[access] for access in outputs if self._is_lacking(access)))
        if (rule := part.rule) is None:
            window = made = wanted if part.operation.traits.pure else ALL
        else:
            window, made = pushed_back(rule, wanted, self._phase.tiling, self._index)
            if window and rule.combine == "place" and not rule.index_map.trim:
                window, made = _to_the_end(rule, window, made)
        if window:
            self.tasks.append(step := SlabStep(part, window, made))
            for access, read in zip(part.inputs, step.reads, strict=True):
                self._want(access, read, part.side)

    def _want(self, access: Access, wanted: range, side: Side) -> None:
        if wanted:
            self.wanted[access] = hull(self.wanted.get(access, NOTHING), wanted)
            self._sides.setdefault(access, set()).add(side)

    def _is_lacking(self, access: Access) -> bool:
        """Called once for each access, when all that want it have said so."""
        sides = self._sides.get(access, set())
        if "gpu" in sides and self._is_at_hand(access, self.wanted[access]):
            self.taken.append(access)
            return "cpu" in sides
        return bool(sides)


def _to_the_end(rule: SplitRule, window: range, made: range) -> tuple[range, range]:
    """A kernel that drops its halo has a known result only if its window ends as the axis does."""
    strides, rest = divmod(rule.length - window.stop, rule.index_map.take)
    stop = rule.span - strides * rule.index_map.give
    return range(window.start, window.stop + rest), range(made.start, stop)
