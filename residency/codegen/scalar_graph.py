"""A scalar graph: elementwise operations with every cast spelled out, and no value in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.spec import HostArray

Kind = str
"""A dtype as its kind and size, such as "f4"."""


class Node(NamedTuple):
    operation: str
    """The name of one of NumPy's functions, or "cast", "array" or "scalar"."""
    operands: tuple[int, ...]
    """Earlier nodes. For an array or a scalar, its place among those."""
    kind: Kind


class ScalarGraph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def kinds_of(self, operation: str) -> list[Kind]:
        return [node.kind for node in self.nodes if node.operation == operation]

    @property
    def output_kinds(self) -> list[Kind]:
        return [self.nodes[output].kind for output in self.outputs]


def kind_of(dtype: np.dtype[Any]) -> Kind:
    return dtype.str[1:]


def with_numpy(
    graph: ScalarGraph, scalars: Sequence[Any], arrays: Sequence[HostArray]
) -> list[HostArray]:
    """The scalar graph's outputs, as new arrays. This is what its GPU kernel must give."""
    values: list[Any] = []
    for operation, operands, kind in graph.nodes:
        if operation in ("array", "scalar"):
            values.append((arrays if operation == "array" else scalars)[operands[0]])
        elif operation == "cast":
            values.append(values[operands[0]].astype(kind))
        else:
            values.append(getattr(np, operation)(*(values[operand] for operand in operands)))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return [np.array(np.broadcast_to(values[at], shape), order="C") for at in graph.outputs]
