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
from residency.core.spec import Spec, resized
from residency.ir.nodes import Operation, SplitRule, Value
from residency.planner.windows import hull, made_from, window_for

Edges = tuple[int, ...]
"""Where each slab starts along an axis, and where the last one stops."""

#: Stands for all of a value that is not cut.
ALL = range(1)
_NOTHING = range(0)


class SlabAccess(NamedTuple):
    """A value as a phase handles it: in slabs along `axis`, or whole if that is None."""

    value: Value
    axis: int | None
    lane: int = -1
    """The operation that reads it apart from the others, because its windows lie elsewhere."""

    def spec(self, held: range) -> Spec:
        return resized(self.value.spec, self.axis, len(held))


class Part(NamedTuple):
    operation: Operation
    step: str
    side: Side
    rule: SplitRule | None
    """None if it runs on whole arrays."""
    inputs: tuple[SlabAccess, ...]
    outputs: tuple[SlabAccess, ...]


@dataclass(frozen=True, eq=False)
class Phase:
    steps: tuple[str, ...]
    """Those that no earlier phase has run."""
    parts: tuple[Part, ...]
    edges: Edges
    """A phase on whole arrays has one slab."""
    reads: tuple[SlabAccess, ...]
    """What it takes from the host: inputs, and the exports of earlier phases."""
    exports: Mapping[SlabAccess, Edges]
    """What it leaves on the host. Only a value whose slabs each have their place has edges."""
    needs_gpu_workers: bool
    """Also true of a phase on the CPU whose slabs go on to one on the GPU."""
    keeps: Mapping[int, Mapping[SlabAccess, range]] = field(default_factory=dict)
    """By slab, what later phases would like to find on the device."""
    lasting: frozenset[SlabAccess] = frozenset()
    """What it may find there, and must leave for a later phase."""
    after: tuple[int, ...] = ()
    """The phases, by position, whose slab goes first although it hands over no export."""

    @property
    def slabs(self) -> int:
        return len(self.edges) - 1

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

    def owned(self, access: SlabAccess, index: int) -> range:
        edges = self.exports[access]
        return range(edges[index], edges[index + 1]) if edges else ALL

    def on_cpu(self) -> Phase:
        """With no part on the GPU, but for those that run only there."""
        parts = tuple(p._replace(side=p.operation.traits.only or "cpu") for p in self.parts)
        return replace(self, parts=parts, keeps={})


class SlabStep(NamedTuple):
    """One part's work on one slab."""

    part: Part
    window: range
    made: range


class Slab:
    def __init__(
        self,
        phase: Phase,
        index: int,
        keeps: Mapping[SlabAccess, range],
        is_at_hand: Callable[[SlabAccess, range], bool] = lambda access, wanted: False,
    ) -> None:
        self.wanted: dict[SlabAccess, range] = {}
        self.taken: list[SlabAccess] = []
        """What is at hand on the device, and is used from there."""
        self.tasks: list[SlabStep] = []
        self._phase, self._index, self._is_at_hand = phase, index, is_at_hand
        self._sides: dict[SlabAccess, set[Side]] = {}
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
        elif rule.combine == "place":
            window, made = _placed(rule, wanted) if wanted else (_NOTHING, _NOTHING)
        else:
            window = made = _share(rule, self._phase.edges, self._index)
        if window:
            self.tasks.append(SlabStep(part, window, made))
            for access in part.inputs:
                self._want(access, ALL if access.axis is None else window, part.side)

    def _want(self, access: SlabAccess, wanted: range, side: Side) -> None:
        if wanted:
            self.wanted[access] = hull(self.wanted.get(access, _NOTHING), wanted)
            self._sides.setdefault(access, set()).add(side)

    def _is_lacking(self, access: SlabAccess) -> bool:
        """Called once for each access, when all that want it have said so."""
        sides = self._sides.get(access, set())
        if "gpu" in sides and self._is_at_hand(access, self.wanted[access]):
            self.taken.append(access)
            return "cpu" in sides
        return bool(sides)


def _placed(rule: SplitRule, wanted: range) -> tuple[range, range]:
    """The window that makes `wanted`, and all that it makes."""
    window, index_map = window_for(rule, wanted), rule.index_map
    made = made_from(rule, window, wanted)
    if index_map.trim:
        return window, made
    # The length of its result is known only for a window that ends as the whole axis does.
    strides, rest = divmod(rule.length - window.stop, index_map.take)
    return range(window.start, window.stop + rest), range(
        made.start, rule.span - strides * index_map.give
    )


def _share(rule: SplitRule, edges: Edges, index: int) -> range:
    """The window of an operation that must see each slice in just one slab, halo apart.

    Unlike a chunk's, it keeps as close to the slab's own edges as it can, since data lies there.
    """
    index_map = rule.index_map

    def boundary(edge: int) -> int:
        if (position := edge * rule.length // edges[-1] - index_map.offset) >= rule.span:
            return rule.span
        return max(min(position, rule.span - index_map.take), 0) // index_map.take * index_map.take

    start, stop = (index_map.offset + boundary(edge) for edge in edges[index : index + 2])
    return range(start, stop + index_map.halo) if stop > start else _NOTHING
