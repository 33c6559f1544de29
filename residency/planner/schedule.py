"""What the planner decides, as plain frozen data. The runtime follows it and decides nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from residency.core.copies import Advice
from residency.core.costs import Side
from residency.core.crossings import Crossing, Crossings, Direction
from residency.core.pieces import Axes, Box
from residency.core.records import cached_property, record
from residency.core.spec import Spec
from residency.core.words import abridged
from residency.ir.nodes import Cuts, Graph, Operation, Prefix, SplitRule, Value, ValueId

Strategy = Literal["auto", "naive", "resident", "streamed", "cpu", "unified"]
ON_WHOLE_ARRAYS: tuple[Strategy, ...] = ("naive", "resident", "unified")
Bound = Literal["link", "host memory", "compute", "launches", "files"]
Key = tuple[ValueId, Axes]
Rules = tuple[SplitRule | None, ...]
"""One for each of a stage's tilings, or None if the operation has no axis along that one."""


@record()
class Access:
    """A value as a stage or a phase handles it: whole, or cut along an axis for each tiling."""

    value: Value = field(hash=False)
    axes: Axes = field(default=(), hash=False)
    """It never ends in None."""
    lane: int = -1
    """In a phase, the operation that reads it apart from others, whose windows lie elsewhere."""
    key: Key = field(init=False)

    def __post_init__(self) -> None:
        self.key = self.value.id, self.axes  # type: ignore[misc]

    @property
    def axis(self) -> int | None:
        """That of the first tiling, along which it is streamed."""
        return self.axes[0] if self.axes else None

    def along(self, dim: int) -> int | None:
        """Its axis for the tiling of this number."""
        return self.axes[dim] if dim < len(self.axes) else None

    def spec(self, box: Box) -> Spec:
        return Spec(self.shape(box), self.value.spec.dtype)

    def shape(self, box: Box) -> tuple[int, ...]:
        shape = self.value.spec.shape
        for axis, side in zip(self.axes, box, strict=False) if self.axes else ():
            if axis is not None:
                shape = (*shape[:axis], len(side), *shape[axis + 1 :])
        return shape


@record()
class Transfer:
    access: Access
    crossing: Crossing
    largest: int
    """The most bytes that one chunk moves."""


class Wired(NamedTuple):
    """An operation with its cuts, and its arrays as the stage handles them."""

    operation: Operation
    rules: Rules
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]

    @property
    def is_placed(self) -> bool:
        return all(rule is None or rule.combine == "place" for rule in self.rules)


@record(slots=False)
class Instruction:
    """One operation within a stage, or several that are fused into one."""

    operation: Operation
    rules: Rules
    """Empty if it works on whole arrays."""
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    at_risk: tuple[bool, ...]
    """For each input, whether the GPU body might write to it while something else needs it."""
    frees: tuple[Access, ...]
    """What the chunk no longer needs afterwards."""
    members: tuple[Wired, ...] = ()
    """The operations that it stands for, if it is fused."""
    deferred: bool = False
    """Whether its result is never stored, since the reductions that read it compute it."""
    donates: bool = False
    """Whether it may overwrite its first input, whose memory nothing else reads any more."""

    @property
    def rule(self) -> SplitRule | None:
        """That of the first tiling."""
        return self.rules[0] if self.rules else None

    def cuts(self, window: Box) -> Cuts:
        return [(rule, side) for rule, side in zip(self.rules, window, strict=False) if rule]

    @cached_property
    def ids(self) -> object:
        """Those of its operations, its inputs and its outputs."""
        values = (tuple(a.value.id for a in each) for each in (self.inputs, self.outputs))
        return tuple(part.operation.id for part in self.parts), *values

    @cached_property
    def keys(self) -> list[Key]:
        """Those of its inputs."""
        return [access.key for access in self.inputs]

    @property
    def parts(self) -> tuple[Wired, ...]:
        return self.members or (Wired(self.operation, self.rules, self.inputs, self.outputs),)

    @cached_property
    def is_indexed(self) -> bool:
        """Whether it is fused, and more than elementwise. It gets all that is held of an input."""
        return any(member.operation.traits.inline for member in self.members)

    @cached_property
    def merges(self) -> bool:
        return any(rule is not None and rule.combine == "merge" for rule in self.rules)

    @cached_property
    def joins(self) -> bool:
        return bool(self.rules and (rule := self.rules[0]) and rule.combine == "join")

    @cached_property
    def scans(self) -> bool:
        return bool(self.rules and (rule := self.rules[0]) and rule.scan)


@record()
class Tiling:
    """How an axis is shared out: in a stage's chunks, or in a cluster's slabs."""

    starts: Sequence[int] = range(1)
    length: int = 1

    @classmethod
    def even(cls, length: int, each: int) -> Tiling:
        return cls(range(0, length, each), length)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> range:
        is_last = index + 1 == len(self.starts)
        return range(self.starts[index], self.length if is_last else self.starts[index + 1])

    def __iter__(self) -> Iterator[range]:
        return (self[index] for index in range(len(self)))

    def share(self, index: int, length: int) -> range:
        """A tile's part of an axis of another length, in proportion."""
        tile = self[index]
        return range(tile.start * length // self.length, tile.stop * length // self.length)


@record()
class Forecast:
    """A stage's predicted time."""

    seconds: float = 0.0
    bound: Bound = "launches"
    least: float = 0.0
    """What would be left if its kernels took no time."""


NO_TIME = Forecast()


@dataclass(frozen=True, slots=True)
class Hint:
    """What the driver is told about a value in managed memory."""

    value: Value
    advice: tuple[Advice, ...]
    prefetch: Side | None
    reason: str


@dataclass(frozen=True, slots=True)
class Paging:
    """How a stage uses managed memory. With no hints, pages move on demand."""

    before: tuple[Hint, ...] = ()
    after: tuple[Hint, ...] = ()
    prefetches_new: bool = False


@record(slots=False)
class Stage:
    """Operations on one side that each chunk passes through together."""

    side: Side
    steps: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    tilings: tuple[Tiling, ...]
    """A chunk is one tile of each. Chunks follow one another along the first, and start anew there
    for each tile of the others. One chunk means whole arrays: no access then has an axis."""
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
    forecast: Forecast = NO_TIME
    paging: Paging | None = None
    """None for a stage that copies explicitly."""
    cached: tuple[Prefix, ...] = ()
    """The parts of its uploads that it finds on the device."""
    caching: tuple[Prefix, ...] = ()
    """The parts of its uploads and downloads that it leaves there."""
    uncached: tuple[Prefix, ...] = ()
    """Those that no later stage needs."""

    @property
    def chunks(self) -> Tiling:
        return self.tilings[0]

    @cached_property
    def count(self) -> int:
        """Of its chunks."""
        return math.prod(map(len, self.tilings))

    @cached_property
    def is_backward(self) -> bool:
        """Whether its chunks go from the last to the first."""
        return any(i.rule is not None and i.rule.scan < 0 for i in self.instructions)

    @cached_property
    def operations(self) -> list[Operation]:
        return [part.operation for i in self.instructions for part in i.parts]

    @cached_property
    def windows(self) -> dict[tuple[int, int], Any]:
        """What `ChunkWindows` has worked out, by the tiling and the tile's number."""
        return {}

    @cached_property
    def title(self) -> str:
        return abridged(self.steps, 5) or "copies"

    @cached_property
    def moved(self) -> dict[Direction, int]:
        """The bytes that cross each way."""
        up, down = (sum(t.crossing.nbytes for t in each) for each in (self.uploads, self.downloads))
        return {"up": up, "down": down}

    def transfers(self, direction: Direction) -> tuple[Transfer, ...]:
        return self.uploads if direction == "up" else self.downloads

    def fits_whole(self, nbytes: int) -> bool:
        """Whether it is uncut, and moves no more than this each way."""
        return self.count == 1 and max(self.moved.values()) <= nbytes

    @cached_property
    def is_opaque(self) -> bool:
        """Whether it runs anything but fused operations and reductions."""
        return not all(i.members or i.operation.traits.folds for i in self.instructions)

    @cached_property
    def outliving(self) -> list[Access]:
        """What is kept or downloaded."""
        return list(dict.fromkeys([*self.keeps, *(down.access for down in self.downloads)]))

    @cached_property
    def merges(self) -> bool:
        return any(instruction.merges for instruction in self.instructions)

    @cached_property
    def ragged(self) -> set[Access]:
        """The values whose chunks have any length."""
        return {access for i in self.instructions if i.joins for access in i.outputs}

    def is_placed(self, access: Access) -> bool:
        """Whether each chunk has its own place in the whole array."""
        return access.axis is not None and access not in self.ragged

    def is_aligned(self, access: Access, storage_chunk: Sequence[int]) -> bool:
        """Whether no two chunks' shares of a value meet inside one of its storage chunks."""
        return all(
            tiling.share(at, access.value.spec.shape[axis]).start % storage_chunk[axis] == 0
            for axis, tiling in zip(access.axes, self.tilings, strict=False)
            if axis is not None
            for at in range(len(tiling))
        )

    @cached_property
    def host_reads(self) -> list[Access]:
        """What it needs to find on the host."""
        return list(self.reads) if self.side == "cpu" else [up.access for up in self.uploads]

    @cached_property
    def bytes_per_chunk(self) -> int:
        """A chunk's share of the largest array that it goes through."""
        accesses = (*self.reads, *self.host_reads, *self.outliving)
        return max((a.value.spec.nbytes for a in accesses), default=0) // self.count


@record()
class Placed:
    step: str
    side: Side
    reason: str


@dataclass(frozen=True)
class Schedule:
    placement: tuple[Placed, ...]
    stages: tuple[Stage, ...]
    remarks: tuple[str, ...] = ()
    """The reasons for what the memory limit changed."""
    inherited: tuple[Prefix, ...] = ()
    """Those of the graph's prefixes for which there is room."""

    @cached_property
    def peak_device_bytes(self) -> int:
        return max((stage.peak_bytes for stage in self.stages), default=0)

    @property
    def seconds(self) -> float:
        """Estimated, with copies and compute overlapped where a stage has several chunks."""
        return sum(stage.forecast.seconds for stage in self.stages)

    @cached_property
    def is_chain(self) -> bool:
        """Whether each stage waits for the one before it."""
        return all(at in stage.after for at, stage in enumerate(self.stages[1:]))

    @cached_property
    def whole_on_cpu(self) -> dict[ValueId, tuple[Value, Stage]]:
        """The values that a stage on the CPU reads uncut."""
        reads = ((a, stage) for stage in self.stages if stage.side == "cpu" for a in stage.reads)
        return {a.value.id: (a.value, stage) for a, stage in reads if not a.axes}

    @cached_property
    def assembled(self) -> set[ValueId]:
        """The values that reach the host a part at a time."""
        down = (d.access for stage in self.stages for d in stage.downloads)
        kept = (a for stage in self.stages if stage.side == "cpu" for a in stage.keeps)
        return {a.value.id for a in (*down, *(a for a in kept if a.axis is not None))}

    @cached_property
    def uses_gpu(self) -> bool:
        return any(stage.side == "gpu" for stage in self.stages)

    def left_on_device(self, graph: Graph) -> set[Value]:
        left = set(graph.on_device)
        for stage in (stage for stage in self.stages if stage.side == "gpu"):
            whole = (up.access for up in stage.uploads if up.access.axis is None)
            left = left.union(a.value for a in (*whole, *stage.keeps)).difference(stage.drops)
        return left

    @property
    def crossings(self) -> Crossings:
        transfers = (t for stage in self.stages for t in (*stage.uploads, *stage.downloads))
        return Crossings(tuple(t.crossing for t in transfers if t.crossing.nbytes))
