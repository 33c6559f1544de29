"""The immutable graph that the planner reads. It holds structure and specs, never data."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from residency.core.costs import Side
from residency.core.records import record
from residency.core.spec import Spec, resized
from residency.introspection.closures import Immutable

ValueId = tuple[int, int]
"""The call that makes a value (-1 for an input), and its place among that call's results."""


@record()
class Value(Immutable):
    id: ValueId
    name: str
    spec: Spec


@dataclass(frozen=True, slots=True)
class IndexMap:
    """Which input slices an operation reads for each output slice, along a cut axis."""

    before: int = 0
    after: int = 0
    take: int = 1
    give: int = 1
    """`take` input slices make `give` output slices."""
    offset: int = 0
    """The input slice behind the first output slice."""
    periodic: bool = False
    trim: bool = True
    """False if the operation drops its halo itself."""

    @property
    def halo(self) -> int:
        return self.before + self.after


ONE_TO_ONE = IndexMap()


class SliceMap(NamedTuple):
    """Where an operand's slices land in the output, along a cut axis."""

    source: range
    target: range
    """It rises, and is as long as `source`."""

    def within(self, wanted: range) -> SliceMap:
        """The part that lands in this range of the output."""
        start, stop = (bisect.bisect_left(self.target, end) for end in (wanted.start, wanted.stop))
        return SliceMap(self.source[start:stop], self.target[start:stop])

    @property
    def read(self) -> range:
        """The least range of the operand that holds `source`."""
        ends = (self.source[0], self.source[-1]) if self.source else (0, -1)
        return range(min(ends), max(ends) + 1) if self.source else range(0)

    def relative(self, read: range, made: range) -> SliceMap:
        """For an operand that holds only `read`, and an output that holds only `made`."""
        pairs = zip(self.within(made), (read.start, made.start), strict=True)
        return SliceMap(*(range(x.start - by, x.stop - by, x.step) for x, by in pairs))


Combine = Literal["place", "merge", "join"]
"""How the chunks' results become whole: each has its place, they reduce, or they are ragged."""


@dataclass(frozen=True, slots=True)
class SplitRule:
    """One way to cut an operation: the axis of each input and output that runs along `length`."""

    length: int
    inputs: tuple[int | None, ...]
    """None for an input that arrives uncut."""
    outputs: tuple[int | None, ...]
    """None for a result that is merged."""
    span: int
    """The outputs' length. To merge or join: how many input slices the chunks share out."""
    index_map: IndexMap = ONE_TO_ONE
    combine: Combine = "place"
    slice_maps: tuple[SliceMap | None, ...] = ()
    """In the place of `index_map`, one for each input. The operation makes just what is asked."""
    by_position: bool = False
    """Whether a slice of the result depends on where it lies, as in `arange`."""
    scan: Literal[-1, 0, 1] = 0
    """The way in which each chunk hands a state to the next, if it does. The final state, if it is
    an output, has no axis."""
    shortest: int = 1
    """The least length of the first chunk."""

    def reads(self, window: range) -> list[range]:
        """The range of each input that a window takes, if that input is cut."""
        if not self.slice_maps:
            return [window] * len(self.inputs)
        return [window if each is None else each.within(window).read for each in self.slice_maps]

    @property
    def plain(self) -> bool:
        """Whether each slice stands for itself alone."""
        index_map = self.index_map
        is_one_to_one = index_map is ONE_TO_ONE or index_map == ONE_TO_ONE
        return self.span == self.length and is_one_to_one and not self.slice_maps


Cuts = Sequence[tuple[SplitRule, range]]
"""An operation's window in one tile: a range under each rule by which it is cut."""


@dataclass(frozen=True, slots=True)
class Scratch:
    """The device bytes that a call needs besides its inputs and outputs."""

    fixed: int = 0
    per_input: float = 0.0
    """For each byte of the inputs that may be cut."""
    per_output: float = 0.0
    lasting: float = 0.0
    """Like `per_input`, for what outlives the call, such as an FFT plan's work area."""


class Inline(NamedTuple):
    """How an operation that is not elementwise can be computed inside a generated kernel."""

    taps: tuple[int, ...]
    """For each input, at how many places it is read for one output. 0 is the output's own."""
    terms: int = 0
    """The arithmetic for one output. A view has none."""
    is_along_rows: bool = False
    """Whether it reduces the last axis, for readers that have its input's shape."""
    is_free_alone: bool = False
    """Whether it takes no kernel at all if it runs as it is, as a reshape does."""


@dataclass(frozen=True, slots=True)
class Traits:
    """What planning must know of an operation, be it a kernel or one of NumPy's."""

    is_kernel: bool
    rules: tuple[SplitRule, ...] = ()
    only: Side | None = None
    only_reason: str = ""
    guessed: bool = False
    """Whether the outputs' specs are a guess, which the real result may correct."""
    may_write: bool = False
    """Whether its GPU body has yet to show that it leaves its inputs alone."""
    opaque: bool = False
    """Whether it is a kernel of the user's whose body cannot be seen into."""
    dynamic: bool = False
    """Whether the outputs are arrays whose lengths the real result may correct."""
    pure: bool = True
    stateful: bool = False
    """Whether one call may change the next one's result, and no sample has shown otherwise."""
    scratch: Scratch = Scratch()
    serial: int = 0
    """How many steps one of the GPU's threads takes in a row, however few lines there are."""
    passes: int = 0
    """About how often it goes through its arrays, where that is known to be more than once."""
    terms: int = 0
    """The size of its scalar graph, if it is elementwise and can be fused."""
    inline: Inline | None = None
    unused: bool = False
    """Whether it is a kernel that runs only for its effects."""
    folds: bool = False
    """Whether it is a reduction that can compute a fused input as it goes."""
    allocates: bool = False
    """Whether its outputs are sure to be no views."""
    is_step: bool = False
    """Whether it is a step by itself though it is no kernel, as a library's function is."""
    unproven: bool = False
    """Whether it is to go to the CPU if it fails on the GPU, as a call of CuPy's own may."""
    updates: bool = False
    """Whether it can make its output in the memory of its first input."""

    @property
    def ordered(self) -> bool:
        """Whether it keeps the program's order among all such."""
        return self.stateful or not self.pure

    @property
    def unsure(self) -> bool:
        """Whether what follows may have to be planned again."""
        return self.guessed or self.dynamic


@record()
class Operation:
    id: int
    name: str
    source: str
    """The file and line of the user's call."""
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    traits: Traits
    is_inlined: bool = False
    """Whether it is part of the body of the kernel that it is named after."""
    parts: tuple[Operation, ...] = ()
    """While it is planned: operations that each chunk computes whole for it, and then itself."""

    @property
    def scaling(self) -> list[bool]:
        """For each input, whether scratch grows with it."""
        axes = zip(*(rule.inputs for rule in self.traits.rules), strict=True)
        return [set(each) != {None} for each in axes] or [True] * len(self.inputs)


@record()
class Step:
    """One kernel call, or one run of bare NumPy expressions. A step runs on one side."""

    name: str
    operations: tuple[Operation, ...]

    @property
    def traits(self) -> Traits:
        return self.operations[0].traits

    @property
    def outputs(self) -> list[Value]:
        """All that it makes, its own intermediates included."""
        return [value for operation in self.operations for value in operation.outputs]

    @property
    def inputs(self) -> list[Value]:
        """What it reads and does not make itself, each value once."""
        if len(self.operations) == 1:
            return distinct(self.operations[0].inputs)
        made = {value.id for value in self.outputs}
        read = (value for operation in self.operations for value in operation.inputs)
        return distinct(value for value in read if value.id not in made)


class Prefix(NamedTuple):
    """The start of a value along an axis, of which the device holds a copy."""

    value: Value
    axis: int
    length: int

    @property
    def spec(self) -> Spec:
        return resized(self.value.spec, self.axis, self.length)


@dataclass(frozen=True)
class Graph:
    """Steps in an order that respects their dependencies, and where their inputs start out."""

    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    on_host: tuple[Value, ...]
    on_device: tuple[Value, ...] = ()
    borrowed: frozenset[ValueId] = frozenset()
    """Those on the device that the caller holds. They cost the run no memory."""
    delivery: Side = "cpu"
    """Where the results must end up."""
    kept: tuple[Value, ...] = ()
    """What a later run may read. Each stays on the device if it gets there, and has room."""
    ends_at_break: bool = False
    prefixes: tuple[Prefix, ...] = ()
    """What an earlier run has left on the device of values that are on the host."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        names = tuple([step.name for step in self.steps])
        return hash((names, self.results, self.kept, self.on_host, self.on_device, self.delivery))

    @functools.cached_property
    def touches_device(self) -> bool:
        """Whether it needs the device wherever its steps run."""
        return self.delivery == "gpu" or not set(self.on_device) <= set(self.on_host)

    @functools.cached_property
    def result_bytes(self) -> int:
        return sum(value.spec.nbytes for value in self.results)

    @functools.cached_property
    def ids(self) -> set[int]:
        return {operation.id for operation in self.operations}

    @property
    def operations(self) -> Iterator[Operation]:
        return (operation for step in self.steps for operation in step.operations)

    def remainder(
        self, done: Collection[int], on_host: Collection[ValueId], on_device: Collection[ValueId]
    ) -> Graph:
        """The work that is left after `done`, and any of it whose results were not stored."""
        stored = {*on_host, *on_device}
        left = {value.id[0] for value in (*self.results, *self.kept) if value.id not in stored}
        for op in reversed(list(self.operations)):
            if op.id in left or not (op.traits.pure or op.id in done):
                left.update([op.id], (v.id[0] for v in op.inputs if v.id not in stored))
        steps = [
            replace(step, operations=operations)
            for step in self.steps
            if (operations := tuple(op for op in step.operations if op.id in left))
        ]
        read = distinct([*(v for step in steps for v in step.inputs), *self.results, *self.kept])
        needed = [value for value in read if value.id[0] not in left]
        return replace(
            self,
            steps=tuple(steps),
            on_host=tuple(value for value in needed if value.id in on_host),
            on_device=tuple(value for value in needed if value.id in on_device),
            prefixes=(),
        )


def distinct(values: Iterable[Value]) -> list[Value]:
    return list({value.id: value for value in values}.values())
