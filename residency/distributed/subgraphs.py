"""The trace that one task runs: a slab of a phase, a phase on whole arrays, or a merge.

A plan is foreseen from the same traces, with specs in the place of arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.buffer_cache import BufferCache, Slice
from residency.core.costs import Side
from residency.core.crossings import Crossing, Crossings
from residency.core.trees import leaves, map_named_leaves
from residency.distributed.slab_cache import SlabKey, key_of
from residency.distributed.slab_calls import (
    NO_SAMPLES,
    Packing,
    SlabCall,
    crop,
    merger,
    slab_call_for,
)
from residency.distributed.worker_program import WorkerProgram
from residency.ir.calls import Arguments, values_in
from residency.ir.nodes import Graph, Value, ValueId
from residency.ir.samples import Samples
from residency.planner.phases import Part, Phase, Slab, SlabStep
from residency.planner.request import FixedPlacement, Request
from residency.planner.schedule import Access
from residency.planner.transfer_insertion import RESULT_REASON
from residency.planner.windows import ALL, NOTHING
from residency.trace.inputs import is_plain_array
from residency.trace.revision import add_again
from residency.trace.trace import Trace

Host = Callable[[Access, range], Any]
"""Gives a range of a value that the phase reads."""


class Subgraph:
    def __init__(self, program: WorkerProgram, samples: Samples = NO_SAMPLES) -> None:
        self.trace = Trace(samples, is_revision=True)
        self.exports: dict[ValueId, Any] = {}
        self.partials: dict[int, Any] = {}
        self._program = program
        self._packings: dict[int, Packing] = {}
        self._reasons: dict[tuple[str, str], str] = {}

    def advice(self, graph: Graph, request: Request) -> Request:
        return request

    def finish(self, sinks: Iterable[tuple[ValueId, int]]) -> None:
        """Its result is a dict: exports by id, partial results by operation, and these."""
        written = {sink: self.exports[sink[0]] for sink in sinks}
        self.trace.finish({**self.stored, **self.partials, **written})

    @property
    def stored(self) -> dict[ValueId, Any]:
        return {key: made for key, made in self.exports.items() if key in self._program.stored}

    def unpacked(self, number: int, result: Any) -> Any:
        """An operation's partial result, as its merge takes it."""
        return self._packings[number].unpack(result) if number in self._packings else result

    def keep(self, left: BufferCache[ValueId]) -> None:
        """Take what the run has left on the device."""

    def explained(self, crossings: Crossings) -> tuple[Crossing, ...]:
        """With the reasons that hold for the whole run."""
        return tuple(
            replace(each, reason=self._reasons.get((each.value, each.direction), each.reason))
            if each.direction == "up" or each.reason == RESULT_REASON
            else each
            for each in crossings
        )

    def _export(self, original: Value, made: Any) -> None:
        self.exports[original.id] = made
        if original.id not in self._program.results:
            self._explain(made, "down", "read by other workers")

    def _explain(self, tree: Any, direction: str, reason: str) -> None:
        for value in values_in(tree):
            self._reasons.setdefault((value.name, direction), reason)


class WholeSubgraph(Subgraph):
    """The calls are made again as they were, so that a wrong guess is mended on the worker."""

    def __init__(self, program: WorkerProgram, phase: Phase, host: Host, samples: Samples) -> None:
        super().__init__(program, samples)
        trace, self._parts = self.trace, phase.parts
        now = {t.value.id: trace.add_input(t.value.name, host(t, ALL)) for t in phase.reads}
        for part in phase.parts:
            call = program.calls[part.operation.id]
            made = zip(values_in(call.result), leaves(add_again(trace, call, now)), strict=False)
            now = {before.id: after for before, after in made} | now
        for access in phase.exports:
            self._export(access.value, now[access.value.id])

    def advice(self, graph: Graph, request: Request) -> Request:
        sides = tuple(self._parts[step.operations[0].id].side for step in graph.steps)
        return replace(request, fixed=FixedPlacement.of(sides))


class MergeSubgraph(Subgraph):
    def __init__(
        self, program: WorkerProgram, part: Part, partials: Sequence[Any], is_last: bool
    ) -> None:
        super().__init__(program)
        op = part.operation

        def lifted(name: str, leaf: Any) -> Any:
            if isinstance(leaf, np.generic) and op.traits.only == "gpu":
                leaf = np.asarray(leaf)
            return self.trace.add_input(name, leaf) if is_plain_array(leaf) else leaf

        given = Arguments([map_named_leaves(lifted, op.name, each) for each in partials], {})
        slab_call = merger(part, program, given, is_last)
        made = self.trace.add_call(slab_call, (given.values, {}), op.source)
        self._explain(given.values, "up", "partial result, to be merged")
        if is_last:
            for before, after in zip(op.outputs, leaves(made), strict=True):
                self._export(before, after)
        else:
            self.partials[op.id] = made


class SlabSubgraph(Subgraph):
    def __init__(
        self,
        program: WorkerProgram,
        phase: Phase,
        index: int,
        host: Host,
        cache: BufferCache[SlabKey],
        room: float,
    ) -> None:
        """`room` is how many more bytes may go on the buffer cache."""
        super().__init__(program)
        self._phase, self._index, self._cache, self._room = phase, index, cache, room
        self._is_naive = program.options.strategy == "naive"
        self._claims: dict[Access, tuple[range, Value]] = {}
        self._held: dict[tuple[Access, Side | None], tuple[range, Value]] = {}
        """By the side that alone may use it: the GPU, for what is taken from the buffer cache."""
        self._crops: dict[tuple[Value, range, Side], Value] = {}
        self._makers: dict[Access, Part] = {}
        self._is_cached = functools.partial(_is_cached, cache, index)
        keeps = {t: r for t, r in phase.keeps.get(index, {}).items() if self._claims_room(t, r)}
        self._slab = slab = Slab(phase, index, keeps, self._is_cached)
        for access in slab.taken:
            array, held = _cached(cache, index, access)
            self._held[access, "gpu"] = held, self.trace.add_input(access.value.name, array)
        for access, wanted in slab.reads.items():
            self._held[access, None] = (
                wanted,
                self.trace.add_input(access.value.name, host(access, wanted)),
            )
        for task in slab.tasks:
            self._add(task)
        for access, tiling in phase.exports.items():
            if tiling and (owned := phase.owned(access, index)):
                self._export(
                    access.value, self._window(access, owned, self._side_to_export(access))
                )
        for access, kept in (keeps | self._constants()).items():
            self._claims[access] = kept, self._window(access, kept, "gpu")
        self.trace.kept = [value for _, value in self._claims.values()]

    def keep(self, left: BufferCache[ValueId]) -> None:
        for access in self._slab.taken:
            if access.axis is not None and access not in self._phase.lasting:
                self._cache.drop(key_of(access, self._index))
        for access, (kept, value) in self._claims.items():
            key, array = key_of(access, self._index), left.whole.get(value.id)
            if array is not None and access.axis is None:
                self._cache.whole[key] = array
            elif array is not None and access.axis is not None:
                self._cache.slices[key] = Slice(array, access.axis, kept)

    def _claims_room(self, access: Access, kept: range) -> bool:
        nbytes = access.spec((kept,)).nbytes
        if self._is_naive or nbytes > self._room or self._is_cached(access, kept):
            return False
        self._room -= nbytes
        return True

    def _constants(self) -> dict[Access, range]:
        """The uncut arrays that the worker's next slab will need too."""
        uncut = dict.fromkeys(access for task in self._slab.tasks for access in task.part.constants)
        return {access: ALL for access in uncut if self._claims_room(access, ALL)}

    def _add(self, task: SlabStep) -> None:
        part, op = task.part, task.part.operation
        # Under "naive", cropping on the GPU for a kernel would be one more round trip.
        side: Side = "cpu" if self._is_naive and op.traits.is_kernel else part.side
        reads = zip(part.inputs, task.reads, strict=True)
        inputs = [self._window(access, read, side, part.side) for access, read in reads if read]
        if part.side == "gpu":
            self._explain(inputs, "up", f"input of {part.step}")
        slab_call, packing = slab_call_for(task, self._program)
        made = self._call(slab_call, inputs, op.source)
        if part.rule is not None and part.rule.combine == "merge":
            self.partials[op.id] = made
            self._packings |= {op.id: packing} if packing else {}
            self._explain(made, "down", "partial result, merged with those of the other slabs")
            return
        for access, value in zip(part.outputs, values_in(made), strict=True):
            self._held.setdefault((access, None), (task.made, value))
            self._makers[access] = part
            if self._phase.exports.get(access, True) is None:
                self._export(access.value, value)

    def _side_to_export(self, access: Access) -> Side:
        readers = (task.part for task in self._slab.tasks if access in task.part.inputs)
        maker = self._makers[access]
        is_down = self._is_naive and maker.operation.traits.is_kernel
        return "cpu" if is_down or any(part.side == "cpu" for part in readers) else maker.side

    def _window(
        self, access: Access, wanted: range, side: Side, reader: Side | None = None
    ) -> Value:
        """A range of a value. `side` is where it is cropped, should that be needed."""
        held, value = self._held.get((access, reader or side)) or self._held[access, None]
        if access.axis is None or held == wanted:
            return value
        if (value, wanted, side) not in self._crops:
            slab_call = crop(value, access.axis, held, wanted, side)
            self._crops[value, wanted, side] = self._call(slab_call, [value], "")
        return self._crops[value, wanted, side]

    def _call(self, slab_call: SlabCall, inputs: Sequence[Value], source: str) -> Any:
        return self.trace.add_call(slab_call, (inputs, {}), source)


def _cached(cache: BufferCache[SlabKey], slab: int, access: Access) -> tuple[Any, range]:
    """The array, and the range that it holds."""
    if (key := key_of(access, slab)) in cache.slices:
        return cache.slices[key].array, cache.slices[key].span
    return cache.whole.get(key), ALL if key in cache.whole else NOTHING


def _is_cached(cache: BufferCache[SlabKey], slab: int, access: Access, wanted: range) -> bool:
    _, held = _cached(cache, slab, access)
    return held.start <= wanted.start < wanted.stop <= held.stop
