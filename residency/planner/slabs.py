"""How many slabs an axis is shared out in, and where they meet.

Each worker gets one slab if the data is large enough, and up to eight of about 1 GiB, so that
losing a worker wastes little. Beyond that only a worker's host memory, or a Dask array's own
blocks, make more. Slabs meet at the borders of a file's chunks, where those are shorter than a
slab.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from residency.core.units import MIB
from residency.ir.nodes import ValueId
from residency.planner.phases import Edges, SlabAccess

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


def edges_for(
    accesses: Collection[SlabAccess], length: int, count: int, resources: Resources
) -> Edges:
    """`accesses` has what the slabs go through, and `length` is the longest of their axes."""
    count, storage_chunk = min(count, length), 1
    # Results come first, since only whole chunks may be written.
    for access in sorted(
        accesses, key=lambda access: (access.value.id[0] < 0, -access.value.spec.nbytes)
    ):
        assert access.axis is not None
        key, own = access.value.id, access.value.spec.shape[access.axis]
        lengths = resources.blocks[key][access.axis] if key in resources.blocks else ()
        if own == length and len(lengths) == count:
            return tuple(dict.fromkeys(itertools.accumulate(lengths, initial=0)))
        step = (
            max(lengths)
            if lengths
            else resources.storage_chunks[key][access.axis]
            if key in resources.storage_chunks
            else 0
        )
        if own == length and storage_chunk == 1 and 0 < step * count <= length + step - 1:
            storage_chunk = step
    return tuple(dict.fromkeys(_rounded(range(count + 1), length, storage_chunk)))


def edges_of(access: SlabAccess, edges: Edges, resources: Resources) -> Edges:
    """A value's share in each slab. Some may be empty."""
    assert access.axis is not None
    length, storage_chunks = (
        access.value.spec.shape[access.axis],
        resources.storage_chunks.get(access.value.id),
    )
    storage_chunk = storage_chunks[access.axis] if storage_chunks else 1
    return _rounded(
        edges,
        length,
        storage_chunk if storage_chunk * (len(edges) - 1) < length + storage_chunk else 1,
    )


def _rounded(edges: Edges | range, length: int, storage_chunk: int) -> Edges:
    """The edges in proportion, on an axis of this length, each at its nearest storage chunk."""
    inner = (
        (edge * length // edges[-1] + storage_chunk // 2) // storage_chunk * storage_chunk
        for edge in edges[:-1]
    )
    return (*(min(edge, length) for edge in inner), length)
