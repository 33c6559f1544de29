"""Cutting arrays: into chunks along one axis, and into the pieces that single copies move."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from residency.core.spec import Spec


def chunk_of(array: Any, axis: int | None, chunk: range | None) -> Any:
    """A view of one chunk of an array on either side; the array itself if it is not cut."""
    if axis is None or chunk is None:
        return array
    return array[(*[slice(None)] * axis, slice(chunk.start, chunk.stop))]


def wrapped(window: range, length: int) -> list[range]:
    """The ranges that `window` covers on an axis that wraps around, in order."""
    laps = range(window.start // length * length, window.stop, length) if window else ()
    return [range(max(window.start - lap, 0), min(window.stop - lap, length)) for lap in laps]


def window_of(array: Any, axis: int, window: range) -> Any:
    """Like `chunk_of`, but a window that passes an end wraps around, and is then a copy."""
    parts = [chunk_of(array, axis, part) for part in wrapped(window, array.shape[axis])]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def part_of(array: Any, axis: int, held: range, wanted: range) -> Any:
    """A view of the range `wanted`, in an array that holds the range `held`."""
    if held == wanted:
        return array
    return chunk_of(array, axis, range(wanted.start - held.start, wanted.stop - held.start))


def pieces(spec: Spec, limit: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in C order, each selecting at most `limit` bytes."""
    if spec.nbytes > limit:
        axis, step = _piece_axis(spec, limit)
        for outer in np.ndindex(spec.shape[:axis]):
            for start in range(0, spec.shape[axis], step):
                yield (*outer, slice(start, start + step))
    elif spec.nbytes:
        yield (...,)


def count_pieces(spec: Spec, limit: int) -> int:
    """How many indices `pieces` gives, without listing them."""
    if spec.nbytes <= limit:
        return min(spec.nbytes, 1)
    axis, step = _piece_axis(spec, limit)
    return math.prod(spec.shape[:axis]) * len(range(0, spec.shape[axis], step))


def _piece_axis(spec: Spec, limit: int) -> tuple[int, int]:
    """The outermost axis whose slices fit in a piece, and how many of them do."""
    axis, slice_bytes = 0, spec.nbytes // spec.shape[0]
    while slice_bytes > limit:
        axis += 1
        slice_bytes //= spec.shape[axis]
    return axis, limit // slice_bytes
