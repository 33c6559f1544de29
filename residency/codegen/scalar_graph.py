"""A scalar graph: each value as a function from an index to a number, with every cast spelled out.

It holds no data and no length. An index has a position for each axis, and lines up from the right
as in broadcasting. Besides NumPy's elementwise functions, a node is one of these:

    array, scalar   the kernel's argument at the place `detail`
    constant        the integer `detail`
    position        the index's own item at `detail`, which is negative
    cast            its operand in another dtype
    bits            its operand's bits, as another dtype of that size
    at              its first operand at another index, which the others make up
    guarded         its second operand, which loads nothing unless the first is true
    checked         a position from an integer, which is an error outside the second operand's range
    table           an entry of the numbers in `detail`
    loop            some values' starts, and then their steps. A step finds the turn's number in
                    front of the index, and the values before it. `detail` has the turns and rank.
    item            one of a loop's values
    reduce          its operand folded by the ufunc `detail`, along the result's last axis
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Kind = str
"""A dtype as its kind and size, such as "f4", or `INDEX`."""
INDEX: Kind = "ix"
Index = tuple[Any, ...]
Step = Callable[[Any, Sequence[Any]], list[Any]]

#: The operands that are taken at the node's own index, where that is not all of them.
_AT_OWN_INDEX = {"at": slice(1, None), "guarded": slice(1), "loop": slice(0), "reduce": slice(0)}


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    """Earlier nodes."""
    kind: Kind
    detail: Any = None


@dataclass(frozen=True)
class ScalarGraph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs))

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        return frozenset(node.operation for node in self.nodes)

    @functools.cached_property
    def output_kinds(self) -> list[Kind]:
        return [self.nodes[output].kind for output in self.outputs]

    def kinds_of(self, operation: str) -> list[Kind]:
        return [node.kind for node in self.nodes if node.operation == operation]


def kind_of(dtype: np.dtype[Any]) -> Kind:
    return dtype.str[1:]


class Evaluator(ABC):
    """Works out only the nodes that are asked for, once for each index."""

    def __init__(self, graph: ScalarGraph) -> None:
        self.graph = graph
        self.known: dict[Hashable, tuple[dict[int, Any], object]] = {}

    def value(self, number: int, index: Index, guard: Any = None) -> Any:
        known, _ = self.known.setdefault(self.key(*index, guard), ({}, (index, guard)))
        waiting = [number]
        while waiting:  # A chain may be longer than Python's stack.
            node = self.graph.nodes[at := waiting[-1]]
            own = node.operands[_AT_OWN_INDEX.get(node.operation, slice(None))]
            if missing := [operand for operand in own if operand not in known]:
                waiting += reversed(missing)
            elif waiting.pop() not in known:
                known[at] = self._computed(node, [known[operand] for operand in own], index, guard)
        return known[number]

    def _computed(self, node: Node, given: list[Any], index: Index, guard: Any) -> Any:
        if node.operation == "position":
            return index[node.detail]
        if node.operation == "item":
            return given[0][node.detail]
        if node.operation == "loop":
            (turns, rank), count = node.detail, len(node.operands) // 2
            own = index[len(index) - rank :]

            def step(turn: Any, values: Sequence[Any]) -> list[Any]:
                inner = (*reversed(values), turn, *own)
                return [self.value(each, inner, guard) for each in node.operands[count:]]

            starts = [self.value(each, index, guard) for each in node.operands[:count]]
            return self.repeat(step, starts, turns)
        if node.operation == "at":
            return self.value(node.operands[0], tuple(given), guard)
        if node.operation == "guarded":
            both = given[0] if guard is None else self.both(guard, given[0])
            return self.value(node.operands[1], index, both)
        return self.apply(node, given, index, guard)

    @abstractmethod
    def key(self, *values: Any) -> Hashable: ...

    @abstractmethod
    def repeat(self, step: Step, starts: list[Any], turns: range) -> list[Any]: ...

    @abstractmethod
    def both(self, one: Any, other: Any) -> Any: ...

    @abstractmethod
    def apply(self, node: Node, given: list[Any], index: Index, guard: Any) -> Any: ...
