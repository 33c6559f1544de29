"""How long a stage's chunks are, and how many are on the device at once."""

import functools
import math
import sys
from collections.abc import Callable

from residency.core.costs import NO_TIMINGS
from residency.core.records import record
from residency.core.units import MIB
from residency.ir.nodes import Value
from residency.planner.estimates import forecast
from residency.planner.grouping import Group
from residency.planner.peaks import Usage
from residency.planner.request import Request
from residency.planner.schedule import Stage, Tiling
from residency.planner.tiles import Grid, TileShapes
from residency.planner.transfers import counted

#: On the GPU, each further chunk costs about as much as moving this up and down, and more chunks
#: shorten the unoverlapped ends. The two balance at the geometric mean of this and the whole.
_PRICE_OF_A_CHUNK = 4 * MIB
#: `auto` cuts nothing smaller, for which setting up the overlap takes longer than it saves.
_SMALLEST_WORTHWHILE = 16 * MIB
_LARGEST_CHUNK = 64 * MIB
#: Merging takes several more launches for each chunk, which the link would otherwise wait for.
_IF_MERGED = 2
#: How much larger than that a chunk of an intermediate value may be.
_WIDENING = 4
#: With no copy to hide, chunks only bound the memory, and more of them only add launches.
_IF_NOTHING_CROSSES = 8
#: On the CPU, a chunk's temporaries should stay in cache. But one such chunk keeps only so many
#: threads from queueing for the GIL, and with more it grows, up to a point.
_CPU_CHUNK, _THREADS_FOR_A_CHUNK, _LARGEST_CACHED = 1 * MIB, 4, 4 * MIB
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
#: So many of the shortest chunks are cramped by less.
_VERY_MANY = 1024
#: Multiples of the default chunk to weigh. Longer ones on the CPU would leave the cache.
_OTHER_SIZES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 2, 4)
_WORTH_CHANGING = 0.85
#: The share of work that halos may repeat before tiles are weighed.
_BEARABLE_HALOS = 0.5
#: Tiles that cost so many times what whole arrays would should have most of the limit.
_COSTLY_TILES = 2
#: A thread on the CPU holds about so many arrays as large as its window.
_WINDOWS_OF_A_THREAD = 4
#: On the CPU, a window of this size is never worth cutting further.
_SMALLEST_TILE = 64 * MIB
#: The least compressed storage chunk that a thread decodes for itself.
_SMALLEST_DECODED = MIB // 2

_StageFor = Callable[[Grid, int], Stage]
"""The stage with these chunks, and so many of them in flight."""


@record()
class Fit:
    grid: Grid
    depth: int
    needed: int
    """The stage's peak. If it does not fit, the least that any chunks would need."""
    lacking: int
    """How many stored bytes would have to go, for the stage to fit with room to work."""


def preferred_chunks(group: Group, request: Request, draft: _StageFor) -> Tiling:
    """The chunks that a stage would have without a memory limit."""
    if not group.rules:
        return Tiling()
    length = group.length
    if request.forced:
        return Tiling.even(length, request.forced[1])
    chunked = _values(group, cut=True)
    if request.chunk_bytes is not None:
        largest = _largest_read(group)
        slices = request.chunk_bytes * length // max(largest, 1)
    else:
        largest = max(value.spec.nbytes for value in chunked)
        slices = _default_slices(group, request, chunked, largest)
        if (
            group.side == "gpu"
            and slices < length
            and any(op.traits.inline for op in group.operations)
        ):
            # A broadcast that is fused into its reduction takes no room.
            issued = draft(along(group, Tiling.even(length, max(slices, 1))), 1).instructions
            real = {a.value for i in issued for a in (*i.inputs, *i.outputs) if not i.deferred}
            real -= {a.value for i in issued for a in i.outputs if i.deferred}
            real.update(value for value in chunked if value.id[0] not in group.ids)
            stored = [value for value in chunked if value in real] or chunked
            slices = _default_slices(group, request, stored, max(v.spec.nbytes for v in stored))
        is_chunked_on_gpu = group.side == "gpu" and slices < length
        is_fused = not any(op.traits.is_kernel and op.traits.opaque for op in group.operations)
        stage = (
            draft(along(group, Tiling.even(length, max(slices, 1))), 1)
            if is_chunked_on_gpu and is_fused
            else None
        )
        if stage and not any(t.access.axis is not None for t in (*stage.uploads, *stage.downloads)):
            slices = length if not stage.is_opaque else slices * _IF_NOTHING_CROSSES
        elif largest and request.machine.costs.timings is not NO_TIMINGS:
            slices = _fastest_slices(group, request, draft, slices)
    elements = max(1, *(value.spec.size for value in chunked))
    slices = min(slices, _MOST_ELEMENTS * length // elements - math.ceil(group.halo_share * length))
    if fewest := _fewest_chunks(group, request):
        slices = min(slices, -(-length // fewest))
    return _chunking(group, slices) if largest else Tiling()


def fitted(
    group: Group, request: Request, preferred: Tiling, usage_in: Callable[[Grid], Usage]
) -> Fit:
    """The longest chunks that fit, or tiles if those do better."""
    fit = _along_one_axis(group, request, preferred, usage_in)
    fits, counts = (
        fit.needed <= (request.limit or sys.maxsize),
        [len(fit.grid[0][1]) if fit.grid else 1],
    )
    is_cheap = (counts[0] - 1) * group.halo_share < _BEARABLE_HALOS
    is_too_few = counts[0] < (fewest := _fewest_chunks(group, request)) // 2
    if request.forced or not group.rules or (fits and is_cheap and not is_too_few):
        return fit
    shapes = TileShapes(group, request)
    if not shapes.has_choice:
        return fit
    asked = _largest_read(group) // request.chunk_bytes if request.chunk_bytes else 0
    tiled = _in_tiles(group, request, shapes, usage_in, max(asked, fewest))
    if fits and not is_too_few:
        is_better = shapes.cost(shapes.counts) < _WORTH_CHANGING * shapes.cost(counts)
        return tiled if is_better and tiled.needed <= (request.limit or sys.maxsize) else fit
    return tiled if fits or tiled.needed < fit.needed else fit


def on_cpu(group: Group, request: Request, preferred: Tiling, draft: _StageFor) -> Stage:
    """In tiles, if all threads' windows would fill the host's memory, or cut storage chunks."""
    grid = along(group, preferred)
    if not (group.rules and request.host_bytes) or request.chunk_bytes or request.forced:
        return draft(grid, 1)
    largest = max(1, *(value.spec.nbytes for value in _values(group, cut=True)))
    each = request.host_bytes // (_WINDOWS_OF_A_THREAD * request.machine.costs.threads)
    share = max(each, _SMALLEST_TILE) / largest
    if 1 / len(preferred) + group.halo_share > share and share < 1:
        shapes = TileShapes(group, request)
        return draft(shapes.grid if shapes.has_choice and shapes.shrink(share) else grid, 1)
    return _in_storage_chunks(group, request, draft(grid, 1), largest, draft)


def _in_storage_chunks(
    group: Group, request: Request, stage: Stage, largest: int, draft: _StageFor
) -> Stage:
    """The stage in tiles of whole storage chunks, if it cuts those and such tiles would serve."""
    costs = request.machine.costs
    cuts_them = stage.plain and costs.stored and not _follows_storage(stage, request)
    if not cuts_them or _decodes_small_chunks(stage, request):
        return stage
    shapes, most = TileShapes(group, request), min(_LARGEST_CHUNK / largest, 0.5 / costs.threads)
    if not shapes.follow_storage(_LARGEST_CACHED / largest) or shapes.share > most:
        return stage
    return tiled if _follows_storage(tiled := draft(shapes.grid, 1), request) else stage


def _decodes_small_chunks(stage: Stage, request: Request) -> bool:
    """Codec libraries take those faster in the large blocks that are read ahead."""
    itemsizes = {access.value.id: access.value.spec.dtype.itemsize for access in stage.reads}
    return any(
        math.prod(chunk) * itemsizes[key] < _SMALLEST_DECODED
        for key, compression, chunk in request.machine.costs.stored
        if compression and chunk and key in itemsizes
    )


def _follows_storage(stage: Stage, request: Request) -> bool:
    """Whether each thread reads and writes whole storage chunks, with no copy between them."""
    stored = {each.id: each.storage_chunk for each in request.machine.costs.stored}
    cut = [access for access in (*stage.reads, *stage.keeps) if access.axes]
    others = [access.value for access in cut if not stored.get(access.value.id)]
    # Tiles would go through a flat file in short runs.
    in_memory = sum(value.spec.nbytes for value in others) <= (request.host_bytes or 0) // 2
    if stage.tilings[1:] and not (in_memory and stored.keys().isdisjoint(v.id for v in others)):
        return False
    return all(stage.is_aligned(a, chunk) for a in cut if (chunk := stored.get(a.value.id)))


def _in_tiles(
    group: Group,
    request: Request,
    shapes: TileShapes,
    usage_in: Callable[[Grid], Usage],
    fewest: int,
) -> Fit:
    limit = request.limit or sys.maxsize
    can_shrink = shapes.shrink(1 / max(fewest, 2) if not group.halo_share else 0.99)
    while can_shrink and math.prod(shapes.counts) < fewest:
        can_shrink = shapes.shrink(shapes.share * 0.9)
    while True:
        usage = usage_in(shapes.grid)
        stored, filled = usage.stored, _FILLED if can_shrink else 1
        for depth in (_OVERLAPPING,) if can_shrink else (_OVERLAPPING, 2, 1):
            if stored + (working := usage.working(depth)) / filled <= limit:
                is_costly = shapes.cost(shapes.counts) > _COSTLY_TILES
                lacking = stored - round(limit * (1 / 4 if is_costly else 1 - _CRAMPED))
                return Fit(shapes.grid, depth, stored + working, max(lacking, 0))
        if not can_shrink:
            return Fit(shapes.grid, 1, stored + working, stored + working - limit)
        share = max(limit - stored, 0) * _FILLED / max(working, 1)
        can_shrink = shapes.shrink(shapes.share * min(share, 0.95))


def _along_one_axis(
    group: Group, request: Request, preferred: Tiling, usage_in: Callable[[Grid], Usage]
) -> Fit:
    limit = sys.maxsize if request.limit is None else request.limit
    length, deepest = group.length, request.machine.depth
    if fewest := _fewest_chunks(group, request):
        # Once chunks cannot be shorter, fewer are in flight.
        deepest = min(deepest, 1 if fewest > length else _OVERLAPPING)
    strides = (r.index_map.take * length // r.length for r in group.rules if r.index_map.take > 1)
    shortest = max(round(group.halo_share * length / 4), group.shortest, *strides)
    chunks, least = preferred, math.inf
    while True:
        grid, count = along(group, chunks), len(chunks)
        slices = len(chunks[0]) if grid else length
        last = slices <= shortest or request.forced is not None
        as_asked = last or (request.chunk_bytes is not None and chunks == preferred)
        depths = (deepest, (deepest + _OVERLAPPING) // 2, _OVERLAPPING, *([2, 1] * as_asked))
        usage = usage_in(grid)
        for depth in (min(depth, deepest, count) for depth in depths):
            stored, working = usage.stored, usage.working(depth)
            least = min(least, stored + working)
            if stored + working / (1 if as_asked else _FILLED) <= limit:
                roomy = (chunks == preferred and depth > 1) or count == 1
                cramped = 1 / 2 if last and count > _VERY_MANY else _CRAMPED
                lacking = 0 if roomy else stored - round(limit * (1 - cramped))
                return Fit(grid, depth, stored + working, max(lacking, 0))
        if last:
            depth = min(deepest, len(preferred))
            return Fit(along(group, preferred), depth, int(least), int(least) - limit)
        share = max(limit - stored, 0) * _FILLED / working if working else 0
        chunks = _chunking(group, max(int(slices * min(max(share, 1 / 64), 0.75)), shortest))


def _largest_read(group: Group) -> int:
    """The size of the array whose chunks `chunk_bytes` is about."""
    chunked = _values(group, cut=True)
    read = [value for value in chunked if value.id[0] not in group.ids]
    return max(value.spec.nbytes for value in read or chunked)


def _fewest_chunks(group: Group, request: Request) -> int:
    """How many chunks running out of memory has shown that it needs, or 0."""
    halved = request.constraints.halved
    return max([0, *(fewest for op, fewest in halved if op in group.ids)]) if halved else 0


def along(group: Group, chunks: Tiling) -> Grid:
    return ((group.rules, chunks),) if len(chunks) > 1 else ()


def _chunking(group: Group, slices: int) -> Tiling:
    slices = max(slices, group.shortest)
    return Tiling.even(group.length, slices) if slices < group.length else Tiling()


def _default_slices(group: Group, request: Request, chunked: list[Value], largest: int) -> int:
    length, threads = group.length, request.machine.costs.threads
    for_halos = math.ceil(_HALOS_IN_A_CHUNK * group.halo_share * length)
    if group.side == "cpu":
        # Every chunk reads the uncut inputs again, so chunks should not be much smaller than them.
        uncut = [value.spec.nbytes for value in _values(group, cut=False)]
        grown = min(_CPU_CHUNK * threads // _THREADS_FOR_A_CHUNK, _LARGEST_CACHED)
        wanted = min(max([grown, *uncut]), largest // threads, _LARGEST_CHUNK)
        size = max(_CPU_CHUNK, grown // 2, wanted)
        for_halos = min(for_halos, max(-(-length // threads), for_halos // _HALOS_IN_A_CHUNK))
    else:
        read = {value.id for op in group.operations for value in op.inputs}
        own = group.ids
        ends = [v.spec.nbytes for v in chunked if v.id[0] not in own or v.id not in read]
        largest = max([*ends, largest // _WIDENING])
        balanced = 1 << math.isqrt(largest * _PRICE_OF_A_CHUNK).bit_length() >> 1
        least = _SMALLEST_WORTHWHILE if request.strategy == "auto" else _PRICE_OF_A_CHUNK
        size = min(max(balanced, least), _LARGEST_CHUNK)
        if size > least and any(rule.combine == "merge" for rule in group.rules):
            size *= _IF_MERGED
    return max(size * length // max(largest, 1), for_halos)


def _fastest_slices(group: Group, request: Request, draft: _StageFor, default: int) -> int:
    """Chunks by measured costs. Merged results keep the default, so that their bits repeat."""
    if any(rule.combine == "merge" or not rule.plain for rule in group.rules):
        return default
    machine, length = request.machine, group.length

    @functools.cache
    def drafted(slices: int) -> Stage:
        chunks = _chunking(group, slices)
        stage = draft(along(group, chunks), min(machine.depth, len(chunks)))
        return counted(stage, machine.piece_bytes)

    def seconds(slices: int) -> float:
        return forecast(drafted(slices), machine).seconds

    default = min(max(default, 1), length)
    # Starting the conveyor takes longer than such copies, which calibration is too coarse to show.
    if group.side == "gpu" and drafted(default).fits_whole(machine.direct_bytes):
        return default
    factors = _OTHER_SIZES if group.side == "gpu" else _OTHER_SIZES[:-2]
    others = {min(max(round(default * factor), 1), length) for factor in factors} - {default}
    times = {slices: seconds(slices) for slices in sorted(others)}
    fastest = min(times, key=times.__getitem__, default=default)
    return fastest if times and times[fastest] < _WORTH_CHANGING * seconds(default) else default


def _values(group: Group, *, cut: bool) -> list[Value]:
    return [
        value
        for op, rule in zip(group.operations, group.rules, strict=True)
        for value, axis in zip(op.inputs + op.outputs, rule.inputs + rule.outputs, strict=True)
        if (axis is not None) == cut
    ]
