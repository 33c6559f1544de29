"""Cutting arrays: into chunks and tiles, and into the pieces that single copies move."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from residency.core.spec import Spec

Box = tuple[range, ...]
Axes = tuple[int | None, ...]
"""For each side of a box, the array's axis along it. None, or none at all, if it has no such."""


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


def box_of(array: Any, axes: Axes, box: Box) -> Any:
    """Like `window_of`, along several axes. What wraps is taken last, so that least is copied."""
    wrapping = []
    for axis, window in zip(axes, box, strict=False):
        if axis is not None and (window.start < 0 or window.stop > array.shape[axis]):
            wrapping.append((axis, window))
        else:
            array = chunk_of(array, axis, window)
    for axis, window in wrapping:
        array = window_of(array, axis, window)
    return array


def part_of(array: Any, axes: Axes, held: Box, wanted: Box) -> Any:
    """A view of the box `wanted`, in an array that holds the box `held`."""
    for axis, has, wants in zip(axes, held, wanted, strict=False):
        if has != wants:
            array = chunk_of(array, axis, range(wants.start - has.start, wants.stop - has.start))
    return array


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
