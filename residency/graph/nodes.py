"""The immutable graph that the planner reads. It holds structure and specs, never data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from residency.core.costs import Side
from residency.core.spec import Spec

ValueId = tuple[int, int]
"""The call that makes a value (-1 for an input), and its place among that call's results."""


@dataclass(frozen=True, slots=True)
class Value:
    id: ValueId
    name: str
    spec: Spec


@dataclass(frozen=True, slots=True)
class Cut:
    """One way to cut an operation: the axis of each input and output that runs along `length`."""

    length: int
    inputs: tuple[int | None, ...]
    """None for an input that arrives uncut."""
    outputs: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Traits:
    """What planning must know of an operation, be it a kernel or one of NumPy's."""

    is_kernel: bool
    cuts: tuple[Cut, ...] = ()
    only: Side | None = None
    only_reason: str = ""
    guessed: bool = False
    """Whether the outputs' specs are a guess, which the real result may correct."""
    may_write: bool = False
    """Whether its GPU body has yet to show that it leaves its inputs alone."""


@dataclass(frozen=True, slots=True)
class Operation:
    id: int
    name: str
    source: str
    """The file and line of the user's call."""
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    traits: Traits


@dataclass(frozen=True, slots=True)
class Step:
    """One kernel call, or one run of bare NumPy expressions. A step runs on one side."""

    name: str
    operations: tuple[Operation, ...]

    @property
    def traits(self) -> Traits:
        return self.operations[0].traits

    @property
    def outputs(self) -> list[Value]:
        return [value for operation in self.operations for value in operation.outputs]

    @property
    def inputs(self) -> list[Value]:
        """What it reads and does not make itself, each value once."""
        made = {value.id for value in self.outputs}
        read = (value for operation in self.operations for value in operation.inputs)
        return distinct(value for value in read if value.id not in made)


@dataclass(frozen=True, slots=True)
class Graph:
    """Steps in an order that respects their dependencies, and where their inputs start out."""

    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    on_host: tuple[Value, ...]
    on_device: tuple[Value, ...] = ()

    @property
    def operations(self) -> Iterator[Operation]:
        return (operation for step in self.steps for operation in step.operations)

    def remainder(
        self, done: Collection[int], on_host: Collection[ValueId], on_device: Collection[ValueId]
    ) -> Graph:
        """The work that is left once the operations in `done` have run."""
        steps = [
            replace(step, operations=left)
            for step in self.steps
            if (left := tuple(op for op in step.operations if op.id not in done))
        ]
        needed = distinct([*(value for step in steps for value in step.inputs), *self.results])
        return Graph(
            tuple(steps),
            self.results,
            on_host=tuple(value for value in needed if value.id in on_host),
            on_device=tuple(value for value in needed if value.id in on_device),
        )


def distinct(values: Iterable[Value]) -> list[Value]:
    return list({value.id: value for value in values}.values())
