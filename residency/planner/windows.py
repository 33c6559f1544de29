"""Which range of each value a chunk or a slab touches.

Whatever leaves a stage is shared out among its chunks in proportion. From there, ranges propagate
backward: each operation widens what its readers need by its halo and aligns it to its stride,
which gives its window. A window stops at the array's true edges, so the kernel's own boundary rule
applies there and nowhere else. A periodic one runs past them, and is read around the wrap.

A result is wrong near the ends of its window. No reader ever asks for that part.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from residency.core.pieces import wrapped
from residency.core.units import rounded_up
from residency.ir.nodes import SplitRule
from residency.planner.schedule import Access, Instruction, Key, Stage, Tiling

_NOTHING = range(0)
_MOST_PROBES, _MOST_KEPT = 16, 64


class ChunkWindows:
    """The ranges of one chunk. An empty window means that the operation sits this chunk out."""

    def __init__(self, stage: Stage, index: int) -> None:
        self.index = index
        self.chunk = stage.chunks[index]
        self._stage = stage
        self._windows = [self.chunk] * len(stage.instructions)
        self._held: dict[Key, range] = {}
        if not stage.plain and (known := stage.windows.get(index)):
            self._windows, self._held = known
        elif not stage.plain:
            self._propagate()
            if index < _MOST_KEPT:
                stage.windows[index] = self._windows, self._held

    def window(self, position: int) -> range:
        """What the stage's operation at this position gets of its cut inputs."""
        return self._windows[position]

    def held(self, access: Access) -> range:
        """The range that the chunk's array of this value stands for."""
        return self.chunk if self._stage.plain else self._held.get(access.key, _NOTHING)

    def owned(self, access: Access) -> range:
        """This chunk's share of a value that leaves the stage."""
        if self._stage.plain or access.axis is None:
            return self.chunk
        return self._stage.chunks.share(self.index, access.value.spec.shape[access.axis])

    def _propagate(self) -> None:
        stage, held = self._stage, self._held
        held.update({a.key: self.owned(a) for a in stage.outliving if a.axis is not None})
        for position in reversed(range(len(stage.instructions))):
            instruction = stage.instructions[position]
            if (rule := instruction.rule) is None:
                continue
            wanted = hull(*(held.get(a.key, _NOTHING) for a in instruction.outputs))
            window, made = pushed_back(rule, wanted, stage.chunks, self.index)
            self._windows[position] = window
            held.update({a.key: made for a in instruction.outputs})
            is_indexed = instruction.is_indexed
            reads = self._reads(instruction, wanted) if is_indexed else rule.reads(window)
            for access, read in zip(instruction.inputs, reads, strict=True):
                if access.axis is not None:
                    held[access.key] = hull(held.get(access.key, _NOTHING), read)

    def _reads(self, instruction: Instruction, wanted: range) -> list[range]:
        """A fused kernel's range of each input, by way of its members."""
        needed = {access.key: wanted for access in instruction.outputs}
        for _, rule, inputs, outputs in reversed(instruction.members):
            own = hull(*(needed.get(access.key, _NOTHING) for access in outputs))
            if rule is not None and own:
                window, _ = pushed_back(rule, own, self._stage.chunks, self.index)
                for access, read in zip(inputs, rule.reads(window), strict=True):
                    needed[access.key] = hull(needed.get(access.key, _NOTHING), read)
        return [needed.get(access.key, _NOTHING) for access in instruction.inputs]


@dataclass(frozen=True, slots=True)
class Arrival:
    """How a chunk's range of an uploaded value is put together on the device."""

    carried: range
    """Its first part, which the previous chunk already had."""
    fresh: list[range]
    """The rest, as ranges of the host array."""


def arrivals(stage: Stage) -> Iterator[tuple[ChunkWindows, dict[Access, Arrival]]]:
    """Each chunk, with its arrivals. Where windows overlap, a slice still goes up only once."""
    streamed = {up.access: up.access.axis for up in stage.uploads if up.access.axis is not None}
    previous = dict.fromkeys(streamed, _NOTHING)
    for index in range(len(stage.chunks)):
        layout, arriving = ChunkWindows(stage, index), {}
        for access, axis in streamed.items():
            if held := layout.held(access):
                known = min(previous[access].stop, held.stop)
                middle = known if held.start in previous[access] else held.start
                fresh = wrapped(range(middle, held.stop), access.value.spec.shape[axis])
                arriving[access] = Arrival(range(held.start, middle), fresh)
                previous[access] = held
        yield layout, arriving


def probes(stage: Stage) -> list[ChunkWindows]:
    """A few chunks that stand for all: at the ends, in the middle, and where an operand starts."""
    count = len(stage.chunks)
    indices = {0} if stage.plain else {0, 1, count // 2, count - 2, count - 1}
    parts = () if stage.plain else (part for i in stage.instructions for part in i.parts)
    for rule in (part.rule for part in parts if part.rule):
        starts = (x.target.start * count // rule.span for x in rule.slice_maps[1:] if x)
        indices.update(itertools.islice((n + more for n in starts for more in (0, 1)), 4))
        if len(indices) > _MOST_PROBES:
            break
    return [ChunkWindows(stage, index) for index in sorted(indices) if 0 <= index < count]


def redundancy(stage: Stage) -> list[float]:
    """For each operation, how many times over it processes its input."""
    if stage.plain:
        return [1.0] * len(stage.instructions)
    count = len(stage.chunks)
    middle = ChunkWindows(stage, (count - 1) // 2)
    lengths = [i.rule.length if i.rule else 1 for i in stage.instructions]
    return [len(middle.window(at)) * count / length for at, length in enumerate(lengths)]


def hull(*ranges: range) -> range:
    filled = [each for each in ranges if each]
    return range(min(r.start for r in filled), max(r.stop for r in filled)) if filled else _NOTHING


def pushed_back(rule: SplitRule, wanted: range, tiling: Tiling, index: int) -> tuple[range, range]:
    """An operation's window in one tile whose readers want this of it, and all that it makes."""
    if rule.combine != "place":
        return (window := _share(rule, tiling, index)), window
    if rule.plain or rule.slice_maps or not wanted:
        return wanted, wanted
    return (window := _window_for(rule, wanted)), _made_from(rule, window, wanted)


def _window_for(rule: SplitRule, wanted: range) -> range:
    index_map, take = rule.index_map, rule.index_map.take
    before, after = (index_map.before, index_map.after) if index_map.trim else (0, index_map.halo)
    start = index_map.offset + wanted.start // index_map.give * take - rounded_up(before, take)
    stop = index_map.offset + -(-wanted.stop // index_map.give) * take + rounded_up(after, take)
    if index_map.periodic:
        return range(start, stop)
    start, shortest = max(start, index_map.offset), rounded_up(index_map.halo + take, take)
    stop = min(max(stop, start + shortest), rule.length)
    lacking = max(index_map.halo + take - (stop - start), 0)
    return range(max(start - rounded_up(lacking, take), index_map.offset), stop)


def _made_from(rule: SplitRule, window: range, wanted: range) -> range:
    """The output range that a window gives. A kernel that drops its halo may give more."""
    index_map = rule.index_map
    start, stop = (
        (end - index_map.offset) // index_map.take * index_map.give
        for end in (window.start, window.stop)
    )
    if window.stop == rule.length and not index_map.periodic:
        return range(start, rule.span)
    return range(start, stop if index_map.trim else wanted.stop)


def _share(rule: SplitRule, tiling: Tiling, index: int) -> range:
    """The window of an operation that must see each slice in just one tile, halo apart."""
    index_map, own = rule.index_map, tiling.share(index, rule.length)

    def boundary(edge: int) -> int:
        if (position := edge - index_map.offset) >= rule.span:
            return rule.span
        return max(min(position, rule.span - index_map.take), 0) // index_map.take * index_map.take

    start, stop = (index_map.offset + boundary(edge) for edge in (own.start, own.stop))
    return range(start, stop + index_map.halo) if stop > start else _NOTHING
