"""The source of a scalar graph's kernels. It depends only on dtypes and on broadcasting."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from residency.codegen.scalar_graph import ScalarGraph
from residency.codegen.templates import PRELUDE, computed_as, expression

#: Each thread takes so many neighbouring elements, in one wide load where they are aligned.
WIDTH = 4

_MAPPING = """
template <class T> struct alignas({width} * sizeof(T) < 16 ? {width} * sizeof(T) : 16) Wide {{
    T at[{width}];
}};
extern "C" __global__ void {name}({parameters}, i8 size) {{
    const i8 first = (i8(blockIdx.x) * blockDim.x + threadIdx.x) * {width};
    if (first + {width} <= size && ({addresses}) % 16 == 0) {{
        {wide_loads}
        #pragma unroll
        for (int k = 0; k < {width}; ++k) {{
            const i8 i = first + k;
            {wide_body}
        }}
        {wide_stores}
    }} else {{
        #pragma unroll 1
        for (i8 i = first; i < size && i < first + {width}; ++i) {{
            {body}
        }}
    }}
}}
"""


class Broadcast(NamedTuple):
    """How arrays cover a result. Neighbouring axes that all of them treat alike count as one."""

    covers: tuple[tuple[bool, ...], ...]
    """For each array, whether it runs along each axis."""
    long: bool
    """Whether positions along those axes need 64 bits."""


@functools.lru_cache(maxsize=1024)
def broadcast_of(*shapes: tuple[int, ...]) -> tuple[tuple[int, ...], Broadcast, tuple[int, ...]]:
    """The result's shape, how the arrays cover it, and the lengths of all axes but the first."""
    shape = np.broadcast_shapes(*shapes)
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [(tuple(s[at] > 1 for s in padded), n) for at, n in enumerate(shape) if n > 1]
    merged = [
        (covered, math.prod(length for _, length in run))
        for covered, run in itertools.groupby(axes, key=lambda axis: axis[0])
    ] or [((True,) * len(shapes), 1)]
    covers = tuple(zip(*(covered for covered, _ in merged), strict=True))
    long = len(merged) > 1 and math.prod(shape) >= 2**32
    return shape, Broadcast(covers, long), tuple(length for _, length in merged[1:])


def parameters_of(graph: ScalarGraph, broadcast: Broadcast) -> list[str]:
    arrays, scalars = (graph.kinds_of(leaf) for leaf in ("array", "scalar"))
    return [
        *(f"const {kind}* __restrict__ x{at}" for at, kind in enumerate(arrays)),
        *(f"{computed_as(kind)} s{at}" for at, kind in enumerate(scalars)),
        *(f"i8 n{axis}" for axis in range(1, len(broadcast.covers[0]))),
    ]


def statements(graph: ScalarGraph, broadcast: Broadcast, *, wide: bool = False) -> str:
    """Code that computes each node's value, `v0` and so on, for the result's element `i`."""
    index = "u8" if broadcast.long else "u4"
    lines = [f"{index} p0 = i;"]
    for axis in range(len(broadcast.covers[0]) - 1, 0, -1):
        lines.append(f"const {index} p{axis} = p0 % {index}(n{axis}); p0 /= {index}(n{axis});")
    for number, (operation, operands, kind) in enumerate(graph.nodes):
        if operation == "array":
            value = _element(operands[0], broadcast.covers[operands[0]], wide)
        elif operation == "scalar":
            value = f"s{operands[0]}"
        else:
            last = graph.nodes[operands[-1]]
            value = expression(operation, [f"v{operand}" for operand in operands], last, kind)
        lines.append(f"const {computed_as(kind)} v{number} = {value};")
    return "\n".join(lines)


def mapping_source(name: str, graph: ScalarGraph, broadcast: Broadcast) -> str:
    """A kernel that stores each of the scalar graph's outputs."""
    arrays = list(enumerate(graph.kinds_of("array")))
    full = [(f"x{at}", kind) for at, kind in arrays if all(broadcast.covers[at])]
    outputs = [(f"y{at}", kind) for at, kind in enumerate(graph.output_kinds)]

    def body(wide: bool) -> str:
        place = "wy{}.at[k]" if wide else "y{}[i]"
        stores = (f"{place.format(at)} = v{node};" for at, node in enumerate(graph.outputs))
        return "\n".join([statements(graph, broadcast, wide=wide), *stores])

    loads = [f"const Wide<{k}> w{x} = *(const Wide<{k}>*)({x} + first);" for x, k in full]
    targets = [f"{kind}* __restrict__ {y}" for y, kind in outputs]
    return PRELUDE + _MAPPING.format(
        name=name,
        width=WIDTH,
        parameters=", ".join([*parameters_of(graph, broadcast), *targets]),
        addresses=" | ".join(f"u8({array})" for array, _ in (*full, *outputs)),
        wide_loads=" ".join([*loads, *(f"Wide<{kind}> w{y};" for y, kind in outputs)]),
        wide_body=body(wide=True),
        wide_stores=" ".join(f"*(Wide<{kind}>*)({y} + first) = w{y};" for y, kind in outputs),
        body=body(wide=False),
    )


def _element(array: int, covers: tuple[bool, ...], wide: bool) -> str:
    if all(covers):
        return f"wx{array}.at[k]" if wide else f"x{array}[i]"
    offset = ""
    for axis in itertools.compress(itertools.count(), covers):
        offset = f"({offset}) * n{axis} + p{axis}" if offset else f"p{axis}"
    return f"x{array}[{offset or 0}]"
