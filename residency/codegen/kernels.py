"""The kernels that store a scalar graph's outputs: how their elements are shared among threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from residency.codegen.nvrtc import BLOCK
from residency.codegen.scalar_graph import Node, ScalarGraph
from residency.codegen.source import Layout, SourceWriter, Sum
from residency.codegen.templates import expression

#: A thread makes several outputs. So it has several loads in flight, and works out just once what
#: those outputs have in common. It makes more if they have much, or if elements are narrow.
_USUAL, _MOST = 4, 16
_LONGEST_SOURCE = 2000
#: If they have so many lines in common, it goes through more of them, in a loop. What they have in
#: common must fit its registers.
_WORTH_A_LOOP, _MOST_HELD = 64, 96
_MOST_LOOPED, _ENOUGH_THREADS = 64, 2**19
#: Along the last axis, a thread's outputs lie far apart, so that neighbouring threads' adjoin.
_SHORTEST_LAST = 256
#: The threads that share a row: a block's for a long one, and otherwise a warp's.
WARP, _LONG_ROW = 32, 1024

ACROSS = """
template <int LANES, class A, class F> INLINE A across(A a, F step) {
    for (int gap = LANES < 32 ? LANES / 2 : 16; gap; gap /= 2)
        a = step(a, __shfl_xor_sync(~0u, a, gap));
    if (LANES > 32) {
        __shared__ A parts[8];
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = a;
        __syncthreads();
        a = parts[0];
        for (int warp = 1; warp < LANES / 32; ++warp) a = step(a, parts[warp]);
    }
    return a;
}
"""


class KernelSource(NamedTuple):
    """Its last arguments are the outputs, and the number of threads."""

    name: str
    source: str


def kernel_for(
    graph: ScalarGraph, layout: Layout, shape: Sequence[int]
) -> tuple[KernelSource, int]:
    """With the number of threads that it takes."""
    if "reduce" in graph.operations:
        lanes = BLOCK if shape[-1] >= _LONG_ROW else WARP
        return _by_rows(graph, layout, lanes), math.prod(shape[:-1]) * lanes
    is_long = (*(n >= _MOST for n in shape[:-1]), len(shape) == 1 or shape[-1] >= _SHORTEST_LAST)
    kernel, axis, count = _by_elements(graph, layout, is_long)
    count = count or min(max(math.prod(shape) // _ENOUGH_THREADS, _USUAL), _MOST_LOOPED)
    return kernel, math.prod(shape) // shape[axis] * -(-shape[axis] // count)


@functools.lru_cache(maxsize=1024)
def _by_elements(
    graph: ScalarGraph, layout: Layout, is_long: tuple[bool, ...]
) -> tuple[KernelSource, int, int | None]:
    """With the axis along which each thread makes several outputs, and how many. None is any."""

    def lines(axis: int, count: int) -> int:
        return len(_unrolled(graph, layout, axis, count).lines)

    axis, count = 0, 1
    if "loop" not in graph.operations and any(is_long):
        sizes = {each: lines(each, 2) for each in reversed(range(layout.rank)) if is_long[each]}
        axis, alone = min(sizes, key=sizes.__getitem__), lines(0, 1)
        each_more = lines(axis, 3) - sizes[axis]
        if axis < layout.rank - 1 and alone - each_more >= max(each_more, _WORTH_A_LOOP):
            writer, turn, held = _looped(graph, layout, axis)
            # A loop shares nothing between neighbours, as the outputs of a stencil do.
            if turn <= 1.25 * each_more and held <= _MOST_HELD:
                return _kernel("residency_mapping", writer), axis, None
        is_narrow = all(kind[1:] in "12" for kind in graph.kinds_of("array"))
        own_share = each_more / alone if layout.cuts else 1
        count = (
            _MOST if own_share < 0.33 else 2 * _USUAL if is_narrow or own_share < 0.6 else _USUAL
        )
        while count > 1 and alone + each_more * (count - 1) > _LONGEST_SOURCE:
            count //= 2
    return _kernel("residency_mapping", _unrolled(graph, layout, axis, count)), axis, count


def _looped(graph: ScalarGraph, layout: Layout, axis: int) -> tuple[SourceWriter, int, int]:
    """With the lines of a turn, and how many values it reads from before the loop."""
    writer, grid = SourceWriter(graph, layout), [f"ix(n{each})" for each in range(layout.rank)]
    length, others = grid[axis], " * ".join(grid[:axis] + grid[axis + 1 :])
    grid[axis] = writer.named("ix", f"ix(ux(threads) / ux({others}))")
    index = writer.split("thread", grid)
    count = writer.named("ix", f"({length} + {grid[axis]} - 1) / {grid[axis]}")
    start = writer.named("ix", f"{index[axis]} * {count}")
    stop, first = writer.named("ix", f"min({start} + {count}, {length})"), len(writer.lines)
    with writer.loop(start, stop, 1) as index[axis]:
        writer.lines.append(_stores(writer, index))
    return writer, *writer.hoist(first, index[axis])


def _unrolled(graph: ScalarGraph, layout: Layout, axis: int, count: int) -> SourceWriter:
    """At the end of the axis, some outputs are made twice, so that none needs a test."""
    writer, lengths = SourceWriter(graph, layout), [f"n{each}" for each in range(layout.rank)]
    length, share = f"ix(n{axis})", writer.named("ix", f"ix((n{axis} + {count - 1}) / {count})")
    first = writer.split("thread", [*lengths[:axis], share, *lengths[axis + 1 :]])
    if axis == layout.rank - 1:
        along = [
            writer.position(f"min({first[axis]} + {k} * {share}, {length} - 1)")
            for k in range(count)
        ]
    else:
        start = writer.named("ix", f"min({first[axis]} * {count}, {length} - {count})")
        along = [Sum(start, k) for k in range(count)]
    stores = [_stores(writer, [*first[:axis], each, *first[axis + 1 :]]) for each in along]
    writer.lines += stores
    return writer


@functools.lru_cache(maxsize=1024)
def _by_rows(graph: ScalarGraph, layout: Layout, lanes: int) -> KernelSource:
    """A pass over the row for each reduction, and one for the outputs. The row stays in cache."""
    writer, length = SourceWriter(graph, layout), f"ix(n{layout.rank - 1})"
    row = writer.split(f"thread / {lanes}", [f"n{axis}" for axis in range(layout.rank - 1)])
    lane = writer.named("ix", f"ix(thread % {lanes})")
    for node in (node for node in graph.nodes if node.operation == "reduce"):
        kind, total, step = node.kind, writer.new_name(), writer.new_name()
        merged = expression(node.detail, ["a", "b"], Node("array", (), kind), kind)
        writer.lines.append(f"const auto {step} = []({kind} a, {kind} b) {{ return {merged}; }};")
        writer.lines.append(f"{kind} {total} = 0;")
        with writer.loop(lane, length, lanes) as column:
            term = writer.value(node.operands[0], writer.in_whole([*row, column]))
            writer.lines.append(f"{total} = {column} == {lane} ? {term} : {step}({total}, {term});")
        writer.reduced[node] = writer.named(kind, f"across<{lanes}>({total}, {step})")
    with writer.loop(lane, length, lanes) as column:
        writer.lines.append(_stores(writer, [*row, column]))
    return _kernel("residency_rows", writer, ACROSS)


@functools.lru_cache(maxsize=256)
def counting(graph: ScalarGraph, layout: Layout) -> KernelSource:
    """It counts each value of one flat output that is not negative, in one of several copies."""
    writer, name = SourceWriter(graph, layout), "residency_counting"
    place = writer.value(graph.outputs[0], writer.in_whole(writer.split("thread", ["n0"])))
    count = f"if ({place} >= 0) atomicAdd(&counts[thread % copies * bins + {place}], 1ULL);"
    body = "\n".join(["if (thread >= threads) return;", *writer.lines, count])
    more = ["u8* counts", "i8 copies", "i8 bins", "i8 threads"]
    return KernelSource(name, writer.kernel(name, more, body))


def _stores(writer: SourceWriter, index: list[Sum]) -> str:
    """The statements that store the outputs, after those that compute them have been written."""
    flat = str(index[0])
    for axis, position in enumerate(index[1:], 1):
        flat = f"({flat}) * ix(n{axis}) + {position}"
    values = [writer.value(output, writer.in_whole(index)) for output in writer.graph.outputs]
    return " ".join(f"y{at}[{flat}] = {value};" for at, value in enumerate(values))


def _kernel(name: str, writer: SourceWriter, heading: str = "") -> KernelSource:
    outputs = [f"{kind}* __restrict__ y{at}" for at, kind in enumerate(writer.graph.output_kinds)]
    body = "\n".join(["if (thread >= threads) return;", *writer.lines])
    return KernelSource(name, writer.kernel(name, [*outputs, "i8 threads"], body, heading))
