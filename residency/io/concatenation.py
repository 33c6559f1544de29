"""Parts of arrays, laid end to end along one axis and used as one, without a copy."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

from residency.core.pieces import chunk_of, wrapped
from residency.core.spec import HostArray, Spec, resized
from residency.core.units import rounded_up
from residency.io.boxes import Box, along, slices, within
from residency.io.regions import Backend, Hosted, Region, copy_into


class Concatenation(Backend):
    activity = None

    def __init__(self, name: str, axis: int, parts: Sequence[Hosted]) -> None:
        self._starts = list(itertools.accumulate((x.shape[axis] for x in parts), initial=0))
        super().__init__(name, resized(Spec.of(parts[0]), axis, self._starts[-1]))
        self._axis, self._parts = axis, parts

    def _read(self, box: Box, target: HostArray) -> None:
        for index, part in self._under(box):
            copy_into(target[index], part)

    def _write(self, box: Box, source: HostArray) -> None:
        for index, part in self._under(box):
            copy_into(part, source[index])

    def _write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        ((_, part),) = self._under(box)
        assert isinstance(part, Region)
        part.backend.write_frames(part.box, frames)

    def _under(self, box: Box) -> Iterator[tuple[tuple[slice, ...], Hosted]]:
        axis, side = self._axis, box[self._axis]
        first = bisect.bisect_right(self._starts, side.start) - 1
        for at in range(first, bisect.bisect_left(self._starts, side.stop)):
            part, start, stop = self._parts[at], self._starts[at], self._starts[at + 1]
            if shared := range(max(side.start, start), min(side.stop, stop)):
                own = along(box, axis, range(shared.start - start, shared.stop - start))
                yield within(along(box, axis, shared), box), part[slices(own)]


def joined(name: str, axis: int, parts: Sequence[Hosted]) -> Hosted:
    return parts[0] if len(parts) == 1 else Region.of(Concatenation(name, axis, parts))


def slab_of(array: Hosted, axis: int, window: range) -> Hosted:
    """A window, which may wrap around. That of a file keeps its storage chunks where they are."""
    name = array.backend.name if isinstance(array, Region) else "a slab"
    length, parts = array.shape[axis], wrapped(window, array.shape[axis])
    if len(parts) > 1 or not isinstance(array, Region):
        return joined(name, axis, [chunk_of(array, axis, part) for part in parts])
    backend, (part,) = array.backend, parts
    step = backend.storage_chunk[axis] if backend.storage_chunk else 1
    storage_chunks = range(part.start // step * step, min(rounded_up(part.stop, step), length))
    slab = Concatenation(name, axis, [chunk_of(array, axis, storage_chunks)])
    slab.stored_like(backend)
    inside = range(part.start - storage_chunks.start, part.stop - storage_chunks.start)
    found: Region = chunk_of(Region.of(slab), axis, inside)
    return found
