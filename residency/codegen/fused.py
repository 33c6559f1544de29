"""A scalar graph with its arguments: elementwise work that has yet to be launched."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.codegen.nvrtc import launch
from residency.codegen.scalar_graph import Node, ScalarGraph, kind_of, with_numpy
from residency.codegen.source import WIDTH, Broadcast, broadcast_of, mapping_source
from residency.core.namespaces import beside, is_cupy, xp


@dataclass(slots=True)
class Fused:
    """With one output, a reduction takes it in the place of an array, and none is ever stored."""

    graph: ScalarGraph
    scalars: Sequence[Any]
    arrays: Sequence[Any]
    """Contiguous, and on the device."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, graph: ScalarGraph, scalars: Sequence[Any], arrays: Sequence[Any]) -> Fused:
        return cls(graph, scalars, arrays, broadcast_of(*[x.shape for x in arrays])[0])

    @classmethod
    def reading(cls, array: Any) -> Fused:
        """The scalar graph that is just this array."""
        graph = ScalarGraph((Node("array", (0,), kind_of(array.dtype)),), (0,))
        return cls(graph, (), [array.ravel()], array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.graph.output_kinds[0])

    def reshape(self, shape: tuple[int, ...]) -> Fused:
        return replace(self, shape=shape)

    def outputs(self) -> list[Any]:
        """Launch it, and store each output."""
        if not is_cupy(self.arrays[0]):
            return list(self.simulated(lambda outputs: outputs))
        cupy, size = xp(self.arrays[0]), math.prod(self.shape)
        outputs = [cupy.empty(self.shape, kind) for kind in self.graph.output_kinds]
        self.launch(mapping_source, (), -(-size // WIDTH), *outputs, size)
        return outputs

    def simulated(self, then: Callable[..., Any], *more: Any) -> Any:
        """`then` of the outputs and `more`, as one operation of the simulated device."""

        def work(arrays: Any, *more: Any) -> Any:
            outputs = with_numpy(self.graph, self.scalars, arrays)
            return then([output.reshape(self.shape) for output in outputs], *more)

        return beside(self.arrays[0], work)(list(self.arrays), *more)

    def launch(
        self, source: Callable[..., str], variant: tuple[Any, ...], threads: int, *more: Any
    ) -> None:
        """Start the kernel that `source` writes. It takes the graph's arguments, then `more`."""
        _, broadcast, lengths = broadcast_of(*[x.shape for x in self.arrays])
        code, name = _written(source, self.graph, broadcast, variant)
        scalars = [np.float32(s) if type(s) is np.float16 else s for s in self.scalars]
        launch(xp(self.arrays[0]), code, name, threads, *self.arrays, *scalars, *lengths, *more)


@functools.lru_cache(maxsize=1024)
def _written(
    source: Callable[..., str], graph: ScalarGraph, broadcast: Broadcast, variant: tuple[Any, ...]
) -> tuple[str, str]:
    name = f"residency_{source.__name__.strip('_').removesuffix('_source')}"
    return source(name, graph, broadcast, *variant), name
