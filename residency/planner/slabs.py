"""How many slabs an axis is shared out in, and where they meet.

Each worker gets one slab if the data is large enough, and up to eight of about 1 GiB, so that
losing a worker wastes little. Beyond that only a worker's host memory, or a Dask array's own
blocks, make more. Slabs meet at the borders of a file's chunks, where those are shorter than a
slab.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from residency.core.units import MIB
from residency.ir.nodes import ValueId
from residency.planner.schedule import Access, Tiling

_SMALLEST_SLAB = 16 * MIB
#: A worker gets a second slab only if each is then so many times the smallest.
_AMPLE = 64
_MOST_FOR_A_WORKER = 8


@dataclass(frozen=True)
class Resources:
    """The workers, and how the data is laid out."""

    workers: int = 1
    gpu_workers: int = 1
    largest_slab: int | None = None
    """That every worker can hold in host memory."""
    room: int | None = None
    """The least device memory that one may keep between phases."""
    filed: Collection[ValueId] = ()
    """The values that workers read from, or write to, files."""
    storage_chunks: Mapping[ValueId, tuple[int, ...]] = field(default_factory=dict)
    """The shape of those files' chunks."""
    blocks: Mapping[ValueId, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    """For each Dask array, its blocks' lengths along each axis."""
    whole: Collection[int] = ()
    """The operations whose sizes are not known, so that they must run on whole arrays."""


def by_workers(nbytes: int, workers: int, chunk_bytes: int | None) -> int:
    units = nbytes // (chunk_bytes or _SMALLEST_SLAB)
    rounds = min(units // workers // _AMPLE, _MOST_FOR_A_WORKER) if workers > 1 else 1
    return max(min(units, workers), workers * rounds, 1)


def by_memory(nbytes: int, resources: Resources) -> int:
    return -(-nbytes // resources.largest_slab) if resources.largest_slab else 1


def blocks_in(value: ValueId, resources: Resources) -> int:
    return math.prod(map(len, resources.blocks.get(value, ())))


def tiling_for(
    accesses: Collection[Access], length: int, count: int, resources: Resources
) -> Tiling:
    """`accesses` has what the slabs go through, and `length` is the longest of their axes."""
    count, storage_chunk = min(count, length), 1
    # Results come first, since only whole chunks may be written.
    for access in sorted(accesses, key=lambda a: (a.value.id[0] < 0, -a.value.spec.nbytes)):
        assert access.axis is not None
        key, own = access.value.id, access.value.spec.shape[access.axis]
        blocks = resources.blocks[key][access.axis] if key in resources.blocks else ()
        if own == length and len(blocks) == count:
            return _without_empty(itertools.accumulate(blocks, initial=0), length)
        step = max(blocks) if blocks else _storage_chunk(access, resources)
        if own == length and storage_chunk == 1 and 0 < step * count < length + step:
            storage_chunk = step
    return _without_empty(_rounded(Tiling.even(count, 1), length, storage_chunk).starts, length)


def tiling_of(access: Access, slabs: Tiling, resources: Resources) -> Tiling:
    """A value's share in each slab. Some may be empty."""
    assert access.axis is not None
    length, step = access.value.spec.shape[access.axis], _storage_chunk(access, resources)
    return _rounded(slabs, length, step if step * len(slabs) < length + step else 1)


def _storage_chunk(access: Access, resources: Resources) -> int:
    shape = resources.storage_chunks.get(access.value.id)
    return shape[access.axis or 0] if shape else 1


def _without_empty(starts: Iterable[int], length: int) -> Tiling:
    return Tiling(tuple(dict.fromkeys(start for start in starts if start < length)), length)


def _rounded(tiling: Tiling, length: int, step: int) -> Tiling:
    """The tiles in proportion, on an axis of this length, each from its nearest storage chunk."""
    starts = (tiling.share(index, length).start for index in range(len(tiling)))
    return Tiling(tuple(min((x + step // 2) // step * step, length) for x in starts), length)
