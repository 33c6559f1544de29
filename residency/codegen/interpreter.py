"""A scalar graph's outputs by NumPy, for the simulated device. Its kernel must give the same."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from residency.codegen.scalar_graph import Evaluator, Index, Node, ScalarGraph, Step
from residency.core.spec import HostArray

Start = tuple[tuple[int, int], ...]
"""Axes, each with where an array's part of it starts in the whole value."""


class OutOfBoundsError(IndexError):
    def __init__(self, *args: object) -> None:
        super().__init__("An index is out of bounds for the array that it selects from.")


def with_numpy(
    graph: ScalarGraph,
    scalars: Sequence[Any],
    arrays: Sequence[HostArray],
    shape: tuple[int, ...],
    starts: Sequence[Start],
) -> list[HostArray]:
    """New arrays. `starts` is empty, or has one for each array and a last for the outputs."""
    index = [*np.indices(shape, sparse=True)] if starts else []
    for axis, start in starts[-1] if index else ():
        index[axis] += start
    interpreter = _Interpreter(graph, scalars, arrays, shape, starts)
    with np.errstate(**({"all": "ignore"} if starts else {})):  # type: ignore[arg-type]
        values = [interpreter.value(output, tuple(index)) for output in graph.outputs]
    return [np.array(np.broadcast_to(value, shape), order="C") for value in values]


class _Interpreter(Evaluator):
    def __init__(
        self,
        graph: ScalarGraph,
        scalars: Sequence[Any],
        arrays: Sequence[HostArray],
        shape: tuple[int, ...],
        starts: Sequence[Start],
    ) -> None:
        super().__init__(graph)
        self._scalars, self._arrays, self._shape, self._starts = scalars, arrays, shape, starts

    def key(self, *values: Any) -> Hashable:
        return tuple(map(id, values))

    def repeat(self, step: Step, starts: list[Any], turns: range) -> list[Any]:
        return functools.reduce(lambda values, turn: step(turn, values), turns, starts)

    def both(self, one: Any, other: Any) -> Any:
        return one & other

    def apply(self, node: Node, given: list[Any], index: Index, guard: Any) -> Any:
        operation, operands, kind, detail = node
        if operation == "array":
            return self._load(detail, index, guard) if self._starts else self._arrays[detail]
        if operation in ("scalar", "constant"):
            return self._scalars[detail] if operation == "scalar" else detail
        if operation == "cast":
            return np.asarray(given[0]).astype(kind)
        if operation == "bits":
            return np.asarray(given[0]).view(kind)
        if operation == "checked":
            position = np.asarray(given[0]).astype(np.intp)
            is_outside = (position < -given[1]) | (position >= given[1])
            if np.any(is_outside if guard is None else is_outside & guard):
                raise OutOfBoundsError
            return position % given[1]
        if operation == "reduce":
            terms = np.broadcast_to(self.value(operands[0], index), self._shape)
            return getattr(np, detail).reduce(terms, -1, keepdims=True)
        if operation == "fma":
            return (np.float64(given[0]) * given[1] + given[2]).astype(kind)
        return getattr(np, operation)(*given)

    def _load(self, place: int, index: Index, guard: Any) -> Any:
        array, start, positions = self._arrays[place], dict(self._starts[place]), []
        for axis, length in enumerate(array.shape):
            position = index[axis - array.ndim] - start.get(axis, 0) if length != 1 else 0
            if np.any(is_outside := (position < 0) | (position >= length)):
                assert guard is not None and not np.any(is_outside & guard), "a load out of bounds"
                position = np.where(is_outside, 0, position)
            positions.append(position)
        return array[tuple(positions)] if array.size else array.dtype.type(0)
