"""Which box of each value a chunk or a slab touches.

Whatever leaves a stage is shared out among its chunks in proportion. From there, ranges propagate
backward, along each tiling by itself: each operation widens what its readers need by its halo and
aligns it to its stride, which gives its window. A window stops at the array's true edges, so the
kernel's own boundary rule applies there and nowhere else. A periodic one runs past them, and is
read around the wrap.

A result is wrong near the ends of its window. No reader ever asks for that part.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from residency.core.pieces import Box, wrapped
from residency.core.units import rounded_up
from residency.ir.nodes import SplitRule
from residency.planner.schedule import Access, Instruction, Stage, Tiling

#: Stands for all of a value along a tiling that it has no axis for.
ALL = range(1)
NOTHING = range(0)
_MOST_PROBES, _MOST_KEPT = 16, 64


class ChunkWindows:
    """The boxes of one chunk, with a side for each of the stage's tilings.

    An operation whose window has an empty side sits this chunk out.
    """

    def __init__(self, stage: Stage, index: int) -> None:
        self.index, self._stage = index, stage
        self.places: list[int] = []
        for tiling in stage.tilings:
            index, place = divmod(index, len(tiling))
            self.places.append(place)
        if stage.is_backward:
            self.places[0] = len(stage.chunks) - 1 - self.places[0]
        self._plain: Box | None = (stage.chunks[self.places[0]],) if stage.plain else None
        if self._plain is None:
            self._sides = [_ranges(stage, *each) for each in enumerate(self.places)]

    def window(self, position: int) -> Box:
        """What the stage's operation at this position gets of its cut inputs."""
        return self._plain or tuple([side.windows[position] for side in self._sides])

    def held(self, access: Access) -> Box:
        """What the chunk's array of this value stands for."""
        return self._plain or tuple(
            ALL if axis is None else side.held.get(access.key, NOTHING)
            for axis, side in zip(access.axes, self._sides, strict=False)
        )

    def owned(self, access: Access) -> Box:
        """This chunk's share of a value that leaves the stage."""
        return self._plain or tuple(
            _owned(self._stage, access, *each) for each in enumerate(self.places)
        )


def _owned(stage: Stage, access: Access, dim: int, place: int) -> range:
    if (axis := access.along(dim)) is None:
        return NOTHING if place else ALL
    return stage.tilings[dim].share(place, access.value.spec.shape[axis])


class _Ranges:
    """The sides along one tiling, of all chunks that have this tile of it."""

    def __init__(self, stage: Stage, dim: int, place: int) -> None:
        self._dim, self._tile = dim, (stage.tilings[dim], place)
        self.windows = [ALL] * len(stage.instructions)
        filled = {prefix.value for prefix in stage.caching}
        leaving = [*stage.outliving, *(a for a in stage.host_reads if a.value in filled)]
        self.held = held = {a.key: _owned(stage, a, dim, place) for a in leaving}
        for position in reversed(range(len(stage.instructions))):
            instruction = stage.instructions[position]
            if (rule := self._rule(instruction.rules)) is None:
                self.windows[position] = NOTHING if instruction.merges and place else ALL
                continue
            wanted = hull(*(held.get(a.key, NOTHING) for a in instruction.outputs if a.axes))
            if instruction.merges or rule.scan:
                wanted = stage.tilings[dim].share(place, rule.span)
            window, made = pushed_back(rule, wanted, *self._tile)
            self.windows[position] = window
            held.update({a.key: made for a in instruction.outputs})
            is_indexed = instruction.is_indexed
            reads = self._reads(instruction, wanted) if is_indexed else rule.reads(window)
            for access, read in zip(instruction.inputs, reads, strict=True):
                held[access.key] = hull(held.get(access.key, NOTHING), read)

    def _rule(self, rules: tuple[SplitRule | None, ...]) -> SplitRule | None:
        return rules[self._dim] if rules else None

    def _reads(self, instruction: Instruction, wanted: range) -> list[range]:
        """A fused kernel's range of each input, by way of its members."""
        needed = {access.key: wanted for access in instruction.outputs}
        for _, rules, inputs, outputs in reversed(instruction.members):
            own = hull(*(needed.get(access.key, NOTHING) for access in outputs))
            if (rule := self._rule(rules)) is not None and own:
                window, _ = pushed_back(rule, own, *self._tile)
                for access, read in zip(inputs, rule.reads(window), strict=True):
                    needed[access.key] = hull(needed.get(access.key, NOTHING), read)
        return [needed.get(access.key, NOTHING) for access in instruction.inputs]


def _ranges(stage: Stage, dim: int, place: int) -> _Ranges:
    if (found := stage.windows.get((dim, place))) is None:
        found = _Ranges(stage, dim, place)
        if place < _MOST_KEPT or len(stage.tilings) > 1:
            stage.windows[dim, place] = found
    return found


class WindowPart(NamedTuple):
    """A box of a value, and where it lies in a window, which may wrap around."""

    source: Box
    place: Box


class Arrival(NamedTuple):
    """How a chunk's window of an uploaded value is put together on the device."""

    carried: Box
    """Its first part, which the previous chunk already had."""
    cached: list[WindowPart]
    fresh: list[WindowPart]


def arrivals(stage: Stage) -> Iterator[tuple[ChunkWindows, dict[Access, Arrival]]]:
    """Each chunk, with its arrivals. What it shares with the one before does not go up again."""
    streamed = [up.access for up in stage.uploads if up.access.axes]
    previous: dict[Access, Box] = dict.fromkeys(streamed, (NOTHING,))
    cached = {(prefix.value, prefix.axis): prefix.length for prefix in stage.cached}
    for index in range(stage.count):
        layout, arriving = ChunkWindows(stage, index), {}
        for access in streamed:
            if all(held := layout.held(access)):
                length = cached.get((access.value, access.axis), 0)  # type: ignore[arg-type]
                arriving[access] = _arrival(access, held, previous[access], length)
                previous[access] = held
        yield layout, arriving


def _arrival(access: Access, held: Box, previous: Box, cached: int) -> Arrival:
    own, shape = held[0], access.value.spec.shape
    follows = own.start in previous[0] and held[1:] == previous[1:]
    middle = min(previous[0].stop, own.stop) if follows else own.start
    sides = [
        [(ALL, ALL)] if axis is None else _laps(side, shape[axis], 0 if dim else cached)
        for dim, (axis, side) in enumerate(
            zip(access.axes, (range(middle, own.stop), *held[1:]), strict=True)
        )
    ]
    arrival = Arrival((range(own.start, middle), *held[1:]), [], [])
    for each in itertools.product(*sides):
        part = WindowPart(*zip(*each, strict=True))
        (arrival.cached if part.source[0].start < cached else arrival.fresh).append(part)
    return arrival


def _laps(window: range, length: int, edge: int) -> list[tuple[range, range]]:
    """The ranges of an axis that a window covers, parted at `edge`, each with its place."""
    found, place = [], window.start
    for lap in wrapped(window, length):
        for part in filter(
            None, (lap[: max(edge - lap.start, 0)], lap[max(edge - lap.start, 0) :])
        ):
            found.append((part, range(place, place := place + len(part))))
    return found


def probes(stage: Stage) -> list[ChunkWindows]:
    """A few chunks that stand for all: at the ends, in the middle, and where an operand starts."""
    if stage.plain:
        return [ChunkWindows(stage, 0)]
    count = len(stage.chunks)
    indices = {0, 1, count // 2, count - 2, count - 1}
    parts = (part for i in stage.instructions for part in i.parts)
    for rule in (part.rules[0] for part in parts if part.rules and part.rules[0]):
        starts = (x.target.start * count // rule.span for x in rule.slice_maps[1:] if x)
        indices.update(itertools.islice((n + more for n in starts for more in (0, 1)), 4))
        if len(indices) > _MOST_PROBES:
            break
    first = middle_of(stage) // count * count
    return [ChunkWindows(stage, first + at) for at in sorted(indices) if 0 <= at < count]


def middle_of(stage: Stage) -> int:
    """The number of the chunk that is furthest from all edges."""
    index = 0
    for tiling in reversed(stage.tilings):
        index = index * len(tiling) + (len(tiling) - 1) // 2
    return index


def redundancy(stage: Stage) -> list[float]:
    """For each operation, how many times over it processes its input."""
    if stage.plain:
        return [1.0] * len(stage.instructions)
    middle = ChunkWindows(stage, middle_of(stage))
    return [
        math.prod(
            _covered(len(side), rule.length, tiling) if rule else len(tiling)
            for side, rule, tiling in itertools.zip_longest(
                middle.window(at), instruction.rules, stage.tilings
            )
        )
        for at, instruction in enumerate(stage.instructions)
    ]


def _covered(window: int, length: int, tiling: Tiling) -> float:
    """From the middle tile's window. Each border between tiles adds both halos."""
    count = len(tiling)
    own = len(tiling[(count - 1) // 2]) * length / tiling.length
    if window <= own:
        return window / own
    return 1 + (window - own) * (2 if count == 2 else count - 1) / length


def hull(*ranges: range) -> range:
    found = NOTHING
    for each in filter(None, ranges):
        found = range(min(found.start, each.start), max(found.stop, each.stop)) if found else each
    return found


def pushed_back(rule: SplitRule, wanted: range, tiling: Tiling, index: int) -> tuple[range, range]:
    """An operation's window in one tile whose readers want this of it, and all that it makes."""
    if rule.combine != "place":
        return (window := _share(rule, tiling, index)), window
    if rule.plain or rule.slice_maps or not wanted:
        return wanted, wanted
    return (window := _window_for(rule, wanted)), made_from(rule, window, wanted)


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


def made_from(rule: SplitRule, window: range, wanted: range = NOTHING) -> range:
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
    return range(start, stop + index_map.halo) if stop > start else NOTHING
