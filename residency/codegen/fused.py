"""A scalar graph with its arguments: work that has yet to be launched."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.codegen import nvrtc
from residency.codegen.interpreter import OutOfBoundsError, Start, with_numpy
from residency.codegen.kernels import KernelSource, kernel_for
from residency.codegen.scalar_graph import Node, ScalarGraph, kind_of
from residency.codegen.scalar_tracer import Shape
from residency.codegen.source import VECTOR, Layout, strided
from residency.core.namespaces import beside, device_library, is_cupy, xp

#: Positions beyond this take 64 bits. Sums of two or three smaller ones still fit 32.
_LARGEST_SHORT = 2**31 - 2**20
#: A thread may read all of so short a row.
_LONGEST_ROW = 64


class BoundsFlag:
    """A flag in pinned memory, which kernels set for an index that is out of range."""

    def __init__(self) -> None:
        self._flag: Any = None

    def address(self, cupy: Any) -> int:
        if self._flag is None:
            self._cupy, memory = cupy, cupy.cuda.alloc_pinned_memory(4)
            self._flag = np.frombuffer(memory, np.int32, 1)
            self._flag[0] = 0
        return int(self._flag.ctypes.data)

    def check(self) -> None:
        """It waits for the kernels, if any of them gathers."""
        if self._flag is not None:
            self._cupy.cuda.get_current_stream().synchronize()
            if self._flag[0]:
                raise OutOfBoundsError


@dataclass(slots=True)
class Fused:
    """With one output, a reduction takes it in the place of an array, and none is ever stored."""

    graph: ScalarGraph
    scalars: Sequence[Any]
    arrays: Sequence[Any]
    """Contiguous, and on the device."""
    own_shape: Shape
    shape: Shape
    """As its reader sees it."""
    starts: tuple[Start, ...] = ()
    """For each array and then the outputs. Empty if the graph is elementwise."""
    bounds: BoundsFlag | None = None

    @classmethod
    def of(cls, graph: ScalarGraph, scalars: Sequence[Any], arrays: Sequence[Any]) -> Fused:
        shape = _merged(*[x.shape for x in arrays])[0]
        return cls(graph, scalars, arrays, shape, shape)

    @classmethod
    def reading(cls, array: Any) -> Fused:
        """The scalar graph that is just this array."""
        return cls(_identity(array.dtype), (), [array.ravel()], (array.size,), array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.graph.output_kinds[0])

    @property
    def on_device(self) -> Any:
        """An array that tells which device it is for."""
        return self.arrays[0] if self.arrays else device_library.get()().empty(0)

    def reshape(self, shape: Shape) -> Fused:
        return replace(self, shape=shape)

    def outputs(self) -> list[Any]:
        """Launch it, and store each output."""
        if not is_cupy(sample := self.on_device):
            return list(self.simulated(lambda outputs: outputs))
        outputs = [xp(sample).empty(self.shape, kind) for kind in self.graph.output_kinds]
        if outputs[0].size:
            layout, space, _ = self.laid_out()
            kernel, threads = kernel_for(self.graph, layout, space)
            self.launch(kernel, threads, *outputs, threads)
        return outputs

    def simulated(self, then: Callable[..., Any], *more: Any) -> Any:
        """`then` of the outputs and `more`, as one operation of the simulated device."""

        def work(arrays: Any, *more: Any) -> Any:
            outputs = with_numpy(self.graph, self.scalars, arrays, self.own_shape, self.starts)
            return then([output.reshape(self.shape) for output in outputs], *more)

        return beside(self.on_device, work)(list(self.arrays), *more)

    def laid_out(self) -> tuple[Layout, Shape, tuple[int, ...]]:
        """With the shape that its kernel goes through, and the kernel's integer arguments."""
        shapes = tuple([x.shape for x in self.arrays])
        aligned = [at for at, x in enumerate(self.arrays) if self.starts and _has_aligned_rows(x)]
        return _laid_out(shapes, self.own_shape, self.starts, tuple(aligned))

    def launch(self, kernel: KernelSource, threads: int, *more: Any) -> None:
        cupy, integers = xp(self.on_device), self.laid_out()[2]
        if "checked" in self.graph.operations:
            assert self.bounds is not None
            integers += (self.bounds.address(cupy),)
        scalars = [np.float32(s) if type(s) is np.float16 else s for s in self.scalars]
        arguments = (*self.arrays, *scalars, *integers, *more)
        nvrtc.launch(cupy, kernel.source, kernel.name, threads, *arguments)


@functools.cache
def _identity(dtype: np.dtype[Any]) -> ScalarGraph:
    return ScalarGraph((Node("array", (), kind_of(dtype), 0),), (0,))


def _has_aligned_rows(x: Any) -> bool:
    if x.ndim < 2 or x.shape[-1] > _LONGEST_ROW:
        return False
    return not (getattr(x.data, "ptr", 0) % VECTOR or x.shape[-1] * x.itemsize % VECTOR)


@functools.lru_cache(maxsize=4096)
def _laid_out(
    shapes: tuple[Shape, ...], space: Shape, starts: tuple[Start, ...], aligned: tuple[int, ...]
) -> tuple[Layout, Shape, tuple[int, ...]]:
    if not starts:
        _, space, shapes = _merged(*shapes)
    space = space or (1,)
    covers = tuple(tuple(n != 1 for n in shape) for shape in shapes)
    pairs = zip(shapes, covers, strict=True)
    strides = [math.prod(shape[axis + 1 :]) for shape, own in pairs for axis in strided(own)]
    offsets = [start for each in starts for _, start in each]
    furthest = max(offsets, default=0) + max(space)
    long = max(furthest, *map(math.prod, (space, *shapes))) > _LARGEST_SHORT
    cuts = tuple(tuple(axis for axis, _ in each) for each in starts)
    return Layout(covers, len(space), cuts, long, aligned), space, (*space, *strides, *offsets)


@functools.lru_cache(maxsize=1024)
def _merged(*shapes: Shape) -> tuple[Shape, Shape, tuple[Shape, ...]]:
    """The shape of an elementwise result. Then that and the operands' with fewer axes.

    Neighbouring axes that all operands treat alike count as one.
    """
    shape = np.broadcast_shapes(*shapes)
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [(tuple(s[at] != 1 for s in padded), n) for at, n in enumerate(shape) if n != 1]
    runs = itertools.groupby(axes, key=lambda axis: axis[0])
    merged = [(covered, math.prod(length for _, length in run)) for covered, run in runs]
    own = [tuple(n if covered[at] else 1 for covered, n in merged) for at in range(len(shapes))]
    return shape, tuple(n for _, n in merged), tuple(own)
