"""How long a stage's chunks are, and how many are on the device at once."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from residency.core.units import MIB
from residency.graph.nodes import Value
from residency.planner.grouping import Group
from residency.planner.peaks import Usage
from residency.planner.request import Request
from residency.planner.schedule import Chunking

#: On the GPU, larger chunks hide launches, and more chunks shorten the unoverlapped ends.
_GPU_CHUNKS = 16
_SMALLEST_GPU_CHUNK = 4 * MIB
_LARGEST_CHUNK = 64 * MIB
#: How much larger than that a chunk of an intermediate value may be.
_WIDENING = 4
#: On the CPU, a chunk's temporaries should stay in cache.
_CPU_CHUNK = 1 * MIB
#: A chunk's length in halos, so that the work done twice stays a small part.
_HALOS_IN_A_CHUNK = 3
#: Some CuPy kernels overflow their indices past this.
_MOST_ELEMENTS = 2**31 - 1
#: The part of the room that chunks may fill. The rest absorbs fragmentation and errors of estimate.
_FILLED = 0.85
#: The fewest chunks in flight that keep all three streams busy.
_OVERLAPPING = 3
#: A stage is cramped if stored values leave it less than this share of the limit.
_CRAMPED = 1 / 8


@dataclass(frozen=True, slots=True)
class Fit:
    chunks: Chunking
    depth: int
    needed: int
    """The stage's peak. If it does not fit, the least that any chunks would need."""
    lacking: int
    """How many stored bytes would have to go, for the stage to fit with room to work."""


def preferred_chunks(group: Group, request: Request) -> Chunking:
    """The chunks that a stage would have without a memory limit."""
    if not group.cuts:
        return Chunking()
    length = group.length
    if request.forced:
        return Chunking(length, request.forced[1])
    cut = [value for value, axis in _values(group) if axis is not None]
    if request.chunk_bytes is not None:
        own = group.ids
        largest = max(value.spec.nbytes for value in cut if value.id[0] not in own)
        slices = request.chunk_bytes * length // max(largest, 1)
    else:
        largest = max(value.spec.nbytes for value in cut)
        slices = _default_slices(group, request, cut, largest)
    elements = max(1, *(value.spec.size for value in cut))
    slices = min(slices, _MOST_ELEMENTS * length // elements - math.ceil(group.reach * length))
    if fewest := _fewest_chunks(group, request):
        slices = min(slices, -(-length // fewest))
    return _chunking(length, slices) if largest else Chunking()


def fitted(group: Group, request: Request, usage_in: Callable[[Chunking], Usage]) -> Fit:
    """The longest chunks that fit."""
    preferred, limit = preferred_chunks(group, request), request.limit
    limit = sys.maxsize if limit is None else limit
    length, deepest = group.length, request.machine.depth
    if fewest := _fewest_chunks(group, request):
        # Once chunks cannot be shorter, fewer are in flight.
        deepest = min(deepest, 1 if fewest > length else _OVERLAPPING)
    shortest = max(round(group.reach * length / 4), 1)
    chunks, least = preferred, math.inf
    while True:
        slices = chunks.chunk_length if len(chunks) > 1 else length
        last = slices <= shortest or request.forced is not None
        as_asked = last or (chunks == preferred and request.chunk_bytes is not None)
        depths = (deepest, (deepest + _OVERLAPPING) // 2, _OVERLAPPING, *([2, 1] * as_asked))
        usage = usage_in(chunks)
        for depth in dict.fromkeys(min(depth, deepest, len(chunks)) for depth in depths):
            stored, working = usage.stored, usage.working(depth)
            least = min(least, stored + working)
            if stored + working / (1 if as_asked else _FILLED) <= limit:
                roomy = (chunks == preferred and depth > 1) or len(chunks) == 1
                lacking = 0 if roomy else stored - round(limit * (1 - _CRAMPED))
                return Fit(chunks, depth, stored + working, max(lacking, 0))
        if last:
            return Fit(preferred, min(deepest, len(preferred)), int(least), int(least) - limit)
        share = max(limit - stored, 0) * _FILLED / working if working else 0
        chunks = _chunking(length, max(int(slices * min(max(share, 1 / 64), 0.75)), shortest))


def _fewest_chunks(group: Group, request: Request) -> int:
    """How many chunks running out of memory has shown that it needs, or 0."""
    own = group.ids
    return max((fewest for op, fewest in request.setbacks.halved if op in own), default=0)


def _chunking(length: int, slices: int) -> Chunking:
    return Chunking(length, max(slices, 1)) if slices < length else Chunking()


def _default_slices(group: Group, request: Request, cut: list[Value], largest: int) -> int:
    length, threads = group.length, request.machine.costs.threads
    for_halos = math.ceil(_HALOS_IN_A_CHUNK * group.reach * length)
    if group.side == "cpu":
        # Every chunk reads the uncut inputs again, so chunks should not be much smaller than them.
        uncut = [value.spec.nbytes for value, axis in _values(group) if axis is None]
        size = max(_CPU_CHUNK, min(max(uncut, default=0), largest // threads, _LARGEST_CHUNK))
        for_halos = min(for_halos, max(-(-length // threads), for_halos // _HALOS_IN_A_CHUNK))
    else:
        read = {value.id for op in group.operations for value in op.inputs}
        own = group.ids
        ends = [v.spec.nbytes for v in cut if v.id[0] not in own or v.id not in read]
        largest = max(*ends, largest // _WIDENING)
        size = min(max(largest // _GPU_CHUNKS, _SMALLEST_GPU_CHUNK), _LARGEST_CHUNK)
    return max(size * length // max(largest, 1), for_halos)


def _values(group: Group) -> Iterator[tuple[Value, int | None]]:
    for op, cut in zip(group.operations, group.cuts, strict=True):
        yield from zip((*op.inputs, *op.outputs), (*cut.inputs, *cut.outputs), strict=True)
