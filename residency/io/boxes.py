"""Rectangular parts of an array, and the grids that cut it up."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from residency.core.pieces import Box as Box
from residency.core.spec import Spec
from residency.core.units import KIB, MIB, rounded_up

Shape = tuple[int, ...]

#: A file gives this much in one go about as fast as it gives more.
_RUN_BYTES = 32 * KIB
_BLOCK_BYTES = 8 * MIB


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def within(part: Box, box: Box) -> tuple[Any, ...]:
    """The index of `part` in an array that holds `box`. It gives a view even without axes."""
    pairs = zip(part, box, strict=True)
    return (*(slice(p.start - b.start, p.stop - b.start) for p, b in pairs), ...)


def common(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def along(box: Box, axis: int, side: range) -> Box:
    return (*box[:axis], side, *box[axis + 1 :])


def cells(box: Box, cell: Shape, shape: Shape) -> Iterator[Box]:
    """The cells of a grid over the array that `box` touches, in C order."""
    sides = (
        [range(at, min(at + step, end)) for at in range(side.start // step * step, side.stop, step)]
        for side, step, end in zip(box, cell, shape, strict=True)
    )
    return itertools.product(*sides)


def is_aligned(box: Box, cell: Shape, shape: Shape) -> bool:
    return all(
        side.start % step == 0 and (side.stop % step == 0 or side.stop == end)
        for side, step, end in zip(box, cell, shape, strict=True)
    )


def at_borders(box: Box, axis: int, cell: Shape, shape: Shape) -> list[Box]:
    """`box` in up to three parts along an axis, of which the middle one has whole rows of cells."""
    side, step = box[axis], cell[axis]
    first = min(rounded_up(side.start, step), side.stop)
    last = side.stop if side.stop == shape[axis] else max(side.stop // step * step, first)
    parts = (range(side.start, first), range(first, last), range(last, side.stop))
    return [along(box, axis, part) for part in parts if part]


def row_bytes(spec: Spec, cell: Shape, axis: int) -> int:
    """The size of all cells that lie at one place along an axis."""
    return spec.nbytes // spec.shape[axis] * min(cell[axis], spec.shape[axis])


def grown(cell: Shape, spec: Spec, nbytes: int, axes: Sequence[int]) -> Shape:
    """A multiple of `cell` of up to `nbytes`, which fills these axes one after another."""
    block = [max(min(step, end), 1) for step, end in zip(cell, spec.shape, strict=True)]
    for axis in axes:
        times = max(nbytes // (math.prod(block) * spec.dtype.itemsize), 1)
        block[axis] = max(min(block[axis] * times, spec.shape[axis]), 1)
    return tuple(block)


def flat_chunk(spec: Spec, order: Sequence[int]) -> Shape:
    """The storage chunk of an array whose axes are stored in this order, the outermost first."""
    return grown((1,) * spec.ndim, spec, _RUN_BYTES, order[::-1])


def block_of(
    spec: Spec, storage_chunk: Shape | None, across: int | None = None, times: int = 1
) -> Shape:
    """Enough storage chunks to be worth a call. It is only one thick `across` an axis."""
    axes = [axis for axis in reversed(range(spec.ndim)) if axis != across]
    return grown(storage_chunk or (1,) * spec.ndim, spec, times * _BLOCK_BYTES, axes)


def kept_chunks(chunks: Sequence[int] | None, old: Shape, new: Spec) -> Shape | None:
    """An array's storage chunk, for one that replaces it. A lone chunk says nothing of others."""
    if not (chunks and new.size and len(chunks) == new.ndim):
        return None
    is_chosen = old == new.shape or any(map(operator.lt, chunks, old))
    return tuple(map(min, chunks, new.shape)) if is_chosen else None


def show(box: Box) -> str:
    return f"[{', '.join(f'{side.start}:{side.stop}' for side in box)}]"


def row_cells(shape: Shape, cell: Shape, axis: int) -> int:
    """How many cells lie at one place along an axis."""
    return math.prod(-(-shape[at] // cell[at]) for at in range(len(shape)) if at != axis)
