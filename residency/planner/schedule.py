"""What the planner decides, as plain frozen data. The runtime follows it and decides nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from residency.core.costs import Side
from residency.core.crossings import Crossing, Crossings
from residency.core.spec import Spec, resized
from residency.graph.nodes import Cut, Operation, Value, ValueId

Strategy = Literal["auto", "naive", "resident", "streamed", "cpu"]
Key = tuple[ValueId, int | None]


@dataclass(frozen=True, slots=True)
class Access:
    """A value as a stage handles it: in chunks along `axis`, or whole if that is None."""

    value: Value
    axis: int | None

    @property
    def key(self) -> Key:
        return self.value.id, self.axis

    def spec(self, chunk_length: int) -> Spec:
        return resized(self.value.spec, self.axis, chunk_length)

    def shape(self, chunk_length: int) -> tuple[int, ...]:
        shape, axis = self.value.spec.shape, self.axis
        return shape if axis is None else (*shape[:axis], chunk_length, *shape[axis + 1 :])


@dataclass(frozen=True, slots=True)
class Transfer:
    access: Access
    crossing: Crossing
    largest: int
    """The most bytes that one chunk moves."""


@dataclass(frozen=True, slots=True)
class Instruction:
    """One operation within a stage."""

    operation: Operation
    cut: Cut | None
    """None in a stage on whole arrays."""
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    at_risk: tuple[bool, ...]
    """For each input, whether the GPU body might write to it while something else needs it."""
    frees: tuple[Access, ...]
    """What the chunk no longer needs afterwards."""

    @property
    def merges(self) -> bool:
        return self.cut is not None and self.cut.gather == "merge"

    @property
    def joins(self) -> bool:
        return self.cut is not None and self.cut.gather == "join"


@dataclass(frozen=True, slots=True)
class Chunking:
    """`length` elements along the cut axis, `chunk_length` at a time."""

    length: int = 1
    chunk_length: int = 1

    def __len__(self) -> int:
        return -(-self.length // self.chunk_length)

    def __getitem__(self, index: int) -> range:
        start = index * self.chunk_length
        return range(start, min(start + self.chunk_length, self.length))

    def __iter__(self) -> Iterator[range]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True, slots=True)
class Stage:
    """Operations on one side that each chunk passes through together."""

    side: Side
    steps: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    chunks: Chunking
    """One chunk means whole arrays: every axis in the stage is then None."""
    uploads: tuple[Transfer, ...]
    """A whole upload joins the device's stored values. One in chunks feeds the chunks."""
    reads: tuple[Access, ...]
    """Taken from the values stored on this side."""
    downloads: tuple[Transfer, ...]
    keeps: tuple[Access, ...]
    """Stored on this side, for a later stage or the caller."""
    drops: tuple[Value, ...]
    """Values stored on the device that no later stage needs."""
    after: tuple[int, ...]
    """The stages that must finish first, by position."""
    plain: bool = True
    """Whether every operation takes and gives just the chunk's own range."""
    depth: int = 1
    """How many chunks are on the device at once."""
    peak_bytes: int = 0
    """Estimated, for the device, with the values that are stored there meanwhile."""
    seconds: float = 0.0

    @property
    def operations(self) -> list[Operation]:
        return [instruction.operation for instruction in self.instructions]

    @property
    def outliving(self) -> list[Access]:
        """What is kept or downloaded."""
        return list(dict.fromkeys([*self.keeps, *(down.access for down in self.downloads)]))

    @property
    def ragged(self) -> set[Access]:
        """The values whose chunks have any length."""
        return {access for i in self.instructions if i.joins for access in i.outputs}

    @property
    def host_inputs(self) -> list[Value]:
        """The values that it needs to find on the host."""
        accesses = self.reads if self.side == "cpu" else [up.access for up in self.uploads]
        return [access.value for access in accesses]


@dataclass(frozen=True, slots=True)
class Placed:
    step: str
    side: Side
    reason: str


@dataclass(frozen=True, slots=True)
class Schedule:
    placement: tuple[Placed, ...]
    stages: tuple[Stage, ...]
    remarks: tuple[str, ...] = ()
    """The reasons for what the memory limit changed."""

    @property
    def peak_device_bytes(self) -> int:
        return max((stage.peak_bytes for stage in self.stages), default=0)

    @property
    def seconds(self) -> float:
        """Estimated, with copies and compute overlapped where a stage has several chunks."""
        return sum(stage.seconds for stage in self.stages)

    @property
    def uses_gpu(self) -> bool:
        return any(stage.side == "gpu" for stage in self.stages)

    @property
    def crossings(self) -> Crossings:
        transfers = (t for stage in self.stages for t in (*stage.uploads, *stage.downloads))
        return Crossings(tuple(t.crossing for t in transfers if t.crossing.nbytes))
