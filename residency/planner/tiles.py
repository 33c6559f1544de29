"""Tiles: the further axes along which a stage can be cut, and the shape that costs least.

A tile's window shrinks with each cut, until its halos are all that is left. Cuts are added one at a
time, each where it frees the most memory for the least cost. That cost has two equal parts: the
work, which every halo adds to, and the copies. Those carry their halo along the first axis, but pay
for short runs in memory and for storage chunks that two tiles both read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from residency.core.units import rounded_up
from residency.ir.nodes import Operation, SplitRule, Value, ValueId
from residency.planner.grouping import Group
from residency.planner.levels import barriers, edges_of, reaches_far
from residency.planner.request import Request
from residency.planner.schedule import Rules, Tiling

Grid = tuple[tuple[Rules, Tiling], ...]
"""A stage's tilings, each with a rule for each operation. It is empty for whole arrays."""

#: Starting a run of bytes in memory costs about as much as copying so many more.
_RUN_BYTES = 256
#: More would take longer to issue than any work is worth.
_MOST_TILES = 2**17
_GROWTH = 1.12


class _Dim(NamedTuple):
    rules: Rules
    length: int
    halos: float
    """As a share of the length, like `storage_chunk`."""
    storage_chunk: float
    run: int
    """The contiguous bytes of the largest array for each slice along it."""
    shortest: int


class TileShapes:
    """The search for one group's tiles. It starts with none cut."""

    def __init__(self, group: Group, request: Request) -> None:
        cuts = [group.rules, *_further_cuts(group)]
        stored = {x.id: x.storage_chunk for x in request.machine.costs.stored if x.storage_chunk}
        self._dims = [_dim(group, rules, stored) for rules in cuts]
        self.counts = [1] * len(cuts)
        self.has_choice = len(cuts) > 1

    @property
    def grid(self) -> Grid:
        pairs = [
            (dim.rules, self._tiling(dim, n))
            for dim, n in zip(self._dims, self.counts, strict=True)
        ]
        further = [pair for pair in pairs[1:] if len(pair[1]) > 1]
        # Chunks of neighbouring numbers then lie close together in memory.
        return (pairs[0], *reversed(further)) if further or len(pairs[0][1]) > 1 else ()

    @property
    def share(self) -> float:
        """Of the whole arrays, that a window holds."""
        return self._share(self.counts)

    def shrink(self, share: float) -> bool:
        """Add cuts until a window holds no more than this. False if none could be added."""
        start = self.counts
        while self.share > share and (options := list(self._finer())):
            now = self.share, self.cost(self.counts)
            self.counts = min(options, key=functools.partial(self._price, *now))
        return self.counts is not start

    def follow_storage(self, share: float) -> bool:
        """Take as few storage chunks as hold this much. False if halos would add to them."""
        self.counts = [1] * len(self._dims)
        for at, dim in sorted(enumerate(self._dims), key=lambda each: -each[1].run):
            if chunk := round(dim.storage_chunk * dim.length):
                self.counts[at] = max(min(dim.length // chunk, int(self.share / share)), 1)
        return not any(dim.halos for dim in self._dims) and math.prod(self.counts) <= _MOST_TILES

    def cost(self, counts: Sequence[int]) -> float:
        """Against that of whole arrays."""
        work = copies = 1.0
        run = math.inf
        for at, (dim, n) in enumerate(zip(self._dims, counts, strict=False)):
            work *= 1 + (n - 1) * dim.halos
            copies *= 1 + (n - 1) * (dim.halos + dim.storage_chunk) * bool(at)
            run = min(run, dim.run * dim.length / n) if n > 1 else run
        return (work + copies * (1 + _RUN_BYTES / run)) / 2

    def _price(self, share: float, cost: float, counts: list[int]) -> float:
        freed = math.log(share / self._share(counts))
        return math.log(self.cost(counts) / cost) / freed if freed else math.inf

    def _share(self, counts: Sequence[int]) -> float:
        pairs = zip(self._dims, counts, strict=True)
        return math.prod(min(1 / n + dim.halos * min(n - 1, 2) / 2, 1) for dim, n in pairs)

    def _finer(self) -> Iterator[list[int]]:
        for at, (dim, n) in enumerate(zip(self._dims, self.counts, strict=True)):
            side = max(min(int(dim.length / n / _GROWTH), -(-dim.length // n) - 1), dim.shortest)
            counts = [*self.counts[:at], -(-dim.length // side), *self.counts[at + 1 :]]
            if counts[at] > n and math.prod(counts) <= _MOST_TILES:
                yield counts

    def _tiling(self, dim: _Dim, count: int) -> Tiling:
        side, chunk = -(-dim.length // count), round(dim.storage_chunk * dim.length)
        if count > 1 and 1 < chunk <= side and not dim.halos:
            side = rounded_up(side - chunk + 1, chunk)
        return Tiling.even(dim.length, max(side, dim.shortest))


def _dim(group: Group, rules: Rules, stored: dict[ValueId, tuple[int, ...]]) -> _Dim:
    cut = [
        (value, axis)
        for op, rule in zip(group.operations, rules, strict=True)
        for value, axis in _axes(op, rule)
        if axis is not None
    ]
    value, axis = max(cut, key=lambda each: each[0].spec.nbytes)
    length, halos = max(rule.length for rule in rules if rule), group.halos_under(rules)
    chunks = (stored[v.id][at] / v.spec.shape[at] for v, at in cut if v.id in stored)
    run = math.prod(value.spec.shape[axis:]) * value.spec.dtype.itemsize // length
    shortest = max(round(halos * length / 4), group.shortest if rules is group.rules else 1)
    return _Dim(rules, length, halos, min(max(chunks, default=0), 1), max(run, 1), shortest)


def _further_cuts(group: Group) -> list[Rules]:
    """Each follows from one more rule of the largest operation that has any."""
    pairs = list(zip(group.operations, group.rules, strict=True))
    if any(r.combine == "join" or (r.scan and None in r.outputs) for _, r in pairs):
        return []
    seed = max(group.operations, key=lambda op: (_largest(op), len(op.traits.rules)))
    found: list[Rules] = []
    for rule in seed.traits.rules:
        if (rules := _following(group, seed, rule, [group.rules, *found])) is not None:
            found.append(rules)
    return found


def _following(group: Group, seed: Operation, first: SplitRule, taken: list[Rules]) -> Rules | None:
    """The rules that agree with this one on every value's axis, if all can be chained."""
    operations, own = group.operations, group.ids
    chosen: dict[int, SplitRule] = {}
    axes: dict[ValueId, int] = {}
    touching: dict[ValueId, list[int]] = {}
    for at, op in enumerate(operations):
        for value in (*op.inputs, *op.outputs):
            touching.setdefault(value.id, []).append(at)

    def suits(at: int, rule: SplitRule) -> bool:
        pairs = _axes(op := operations[at], rule)
        used = {(place, x) for each in taken for place, (_, x) in enumerate(_axes(op, each[at]))}
        is_new = used.isdisjoint((n, x) for n, (_, x) in enumerate(pairs) if x is not None)
        is_near = rule.combine == "merge" or len(operations) == 1 or not reaches_far(rule)
        agrees = all(axes.get(value.id, axis) == axis for value, axis in pairs)
        return is_new and is_near and agrees and rule.combine != "join" and not rule.scan

    waiting = [operations.index(seed)]
    while waiting:
        if (op := operations[at := waiting.pop()]).id not in chosen:
            options = op.traits.rules if chosen else [first]
            if (rule := next((each for each in options if suits(at, each)), None)) is None:
                return None
            chosen[op.id] = rule
            for value, axis in _axes(op, rule):
                if axis is not None and value.id not in axes:
                    axes[value.id] = axis
                    waiting += touching[value.id]
    cut = [op for op in operations if op.id in chosen]
    made = (pair for op in cut for pair in _axes(op, chosen[op.id]) if pair[0].id[0] in own)
    if any(axes.get(value.id) != axis for value, axis in made):
        return None
    merged = {number for number, rule in chosen.items() if rule.combine == "merge"}
    if any(value.id[0] in merged for op in operations for value in op.inputs):
        return None
    is_broken = any(barriers(edges_of(cut, dict.fromkeys(chosen, group.side), chosen)).values())
    return None if is_broken else tuple(chosen.get(op.id) for op in operations)


def _axes(op: Operation, rule: SplitRule | None) -> list[tuple[Value, int | None]]:
    values = (*op.inputs, *op.outputs)
    return list(zip(values, (*rule.inputs, *rule.outputs), strict=True)) if rule else []


def _largest(op: Operation) -> int:
    return max(value.spec.size for value in (*op.inputs, *op.outputs))
