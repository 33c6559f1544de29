"""How long a stage's chunks are."""

from collections.abc import Iterator

from residency.core.costs import Machine
from residency.core.units import MIB
from residency.graph.nodes import Value
from residency.planner.grouping import Group
from residency.planner.schedule import Chunking

#: On the GPU, larger chunks hide launches, and more chunks shorten the unoverlapped ends.
_GPU_CHUNKS = 16
_SMALLEST_GPU_CHUNK = 4 * MIB
_LARGEST_CHUNK = 64 * MIB
#: A chunk's share of the card, which holds several chunks and their temporaries at once.
_SHARE_OF_MEMORY = 64
#: On the CPU, a chunk's temporaries should stay in cache.
_CPU_CHUNK = 1 * MIB
#: Some CuPy kernels overflow their indices past this.
_MOST_ELEMENTS = 2**31 - 1


def choose_chunks(group: Group, machine: Machine, chunk_bytes: int | None) -> Chunking:
    if not group.cuts:
        return Chunking()
    length = group.cuts[0].length
    cut = [value for value, axis in _values(group) if axis is not None]
    if chunk_bytes is None:
        largest = max(value.spec.nbytes for value in cut)
        chunk_bytes = _default_bytes(group, machine, largest)
    else:
        own = {op.id for op in group.operations}
        largest = max(value.spec.nbytes for value in cut if value.id[0] not in own)
    slices = min(
        chunk_bytes * length // max(largest, 1),
        _MOST_ELEMENTS * length // max(1, *(value.spec.size for value in cut)),
    )
    return Chunking(length, max(slices, 1)) if largest and slices < length else Chunking()


def _default_bytes(group: Group, machine: Machine, largest: int) -> int:
    if group.side == "cpu":
        # Every chunk reads the uncut inputs again, so chunks should not be much smaller than them.
        uncut = [value.spec.nbytes for value, axis in _values(group) if axis is None]
        shared_out = largest // machine.costs.threads
        return max(_CPU_CHUNK, min(max(uncut, default=0), shared_out, _LARGEST_CHUNK))
    size = min(max(largest // _GPU_CHUNKS, _SMALLEST_GPU_CHUNK), _LARGEST_CHUNK)
    if machine.gpu is not None and machine.gpu.memory is not None:
        return min(size, machine.gpu.memory // _SHARE_OF_MEMORY)
    return size


def _values(group: Group) -> Iterator[tuple[Value, int | None]]:
    for op, cut in zip(group.operations, group.cuts, strict=True):
        yield from zip((*op.inputs, *op.outputs), (*cut.inputs, *cut.outputs), strict=True)
