"""The recording that one task runs: a slab of a phase, a phase on whole arrays, or a merge.

A plan is foreseen from the same recordings, with specs in the place of arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.crossings import Crossing, Crossings
from residency.core.spec import Spec
from residency.core.trees import leaves, map_named_leaves
from residency.graph.calls import Arguments, values_in
from residency.graph.inputs import is_plain_array
from residency.graph.nodes import Graph, Value, ValueId
from residency.graph.recording import Recording
from residency.graph.samples import Samples
from residency.pipelines.cluster.pieces import (
    NO_SAMPLES,
    Packing,
    Piece,
    crop,
    keeper,
    merger,
    piece_for,
)
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.shelves import Shelf
from residency.planner.phases import ALL, Part, Phase, Slab, Tap, Task
from residency.planner.request import Request, Verdict
from residency.planner.routing import RESULT_REASON

Host = Callable[[Tap, range], Any]
"""Gives a range of a value that the phase reads."""


class Excerpt:
    def __init__(self, script: Script, samples: Samples = NO_SAMPLES) -> None:
        self.recording = Recording(samples, is_revision=True)
        self.exports: dict[ValueId, Any] = {}
        self.partials: dict[int, Any] = {}
        self._script = script
        self._packings: dict[int, Packing] = {}
        self._reasons: dict[tuple[str, str], str] = {}

    def advice(self, graph: Graph, request: Request) -> Request:
        return request

    def finish(self, sinks: Iterable[tuple[ValueId, int]]) -> None:
        """Its result is a dict: exports by id, partial results by operation, and these."""
        written = {sink: self.exports[sink[0]] for sink in sinks}
        self.recording.finish({**self.stored, **self.partials, **written})

    @property
    def stored(self) -> dict[ValueId, Any]:
        return {key: made for key, made in self.exports.items() if key in self._script.stored}

    def unpacked(self, number: int, result: Any) -> Any:
        """An operation's partial result, as its merge takes it."""
        return self._packings[number].unpack(result) if number in self._packings else result

    def shelve(self) -> None:
        """After the run. Without one, stand-ins are shelved."""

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
        if original.id not in self._script.results:
            self._explain(made, "down", "read by other workers")

    def _explain(self, tree: Any, direction: str, reason: str) -> None:
        for value in values_in(tree):
            self._reasons.setdefault((value.name, direction), reason)


class OfWhole(Excerpt):
    """The calls are made again as they were, so that a wrong guess is mended on the worker."""

    def __init__(self, script: Script, phase: Phase, host: Host, samples: Samples) -> None:
        super().__init__(script, samples)
        recording, self._parts = self.recording, phase.parts
        now = {t.value.id: recording.add_input(t.value.name, host(t, ALL)) for t in phase.reads}
        for part in phase.parts:
            call = script.calls[part.operation.id]
            made = zip(values_in(call.result), leaves(recording.add_again(call, now)), strict=False)
            now = {before.id: after for before, after in made} | now
        for tap in phase.exports:
            self._export(tap.value, now[tap.value.id])

    def advice(self, graph: Graph, request: Request) -> Request:
        sides = tuple(self._parts[step.operations[0].id].side for step in graph.steps)
        return replace(request, verdict=Verdict(sides, ""))


class OfMerge(Excerpt):
    def __init__(self, script: Script, part: Part, partials: Sequence[Any], is_last: bool) -> None:
        super().__init__(script)
        op = part.operation

        def lifted(name: str, leaf: Any) -> Any:
            if isinstance(leaf, np.generic) and op.traits.only == "gpu":
                leaf = np.asarray(leaf)
            return self.recording.add_input(name, leaf) if is_plain_array(leaf) else leaf

        given = Arguments([map_named_leaves(lifted, op.name, each) for each in partials], {})
        piece = merger(part, script, given, is_last)
        made = self.recording.add_call(piece, (given.values, {}), op.source)
        self._explain(given.values, "up", "partial result, to be merged")
        if is_last:
            for before, after in zip(op.outputs, leaves(made), strict=True):
                self._export(before, after)
        else:
            self.partials[op.id] = made


class OfSlab(Excerpt):
    def __init__(
        self, script: Script, phase: Phase, index: int, host: Host, shelf: Shelf, room: float
    ) -> None:
        """`room` is how many more bytes may go on the shelf."""
        super().__init__(script)
        self._phase, self._index, self._shelf, self._room = phase, index, shelf, room
        self._is_naive = script.options.strategy == "naive"
        self._kept: dict[Tap, tuple[range, Any]] = {}
        self._held: dict[tuple[Tap, Side | None], tuple[range, Value]] = {}
        """By the side that alone may use it: the GPU, for what is taken from the shelf."""
        self._crops: dict[tuple[Value, range, Side], Value] = {}
        self._makers: dict[Tap, Part] = {}
        keeps = {t: r for t, r in phase.keeps.get(index, {}).items() if self._claims_room(t, r)}
        self._slab = slab = Slab(phase, index, keeps, lambda t, wanted: shelf.has(t, index, wanted))
        for tap in slab.taken:
            held, array = shelf.get(tap, index)
            self._held[tap, "gpu"] = held, self.recording.add_input(tap.value.name, array)
        for tap, wanted in slab.reads.items():
            self._held[tap, None] = (
                wanted,
                self.recording.add_input(tap.value.name, host(tap, wanted)),
            )
        for task in slab.tasks:
            self._add(task)
        for tap, edges in phase.exports.items():
            if edges and (owned := phase.owned(tap, index)):
                self._export(tap.value, self._window(tap, owned, self._side_to_export(tap)))
        for tap, kept in (keeps | self._constants()).items():
            value = self._window(tap, kept, "gpu")
            self._kept[tap] = kept, _OnDevice(value.spec)
            self._call(keeper(value, functools.partial(_keep, self._kept, tap, kept)), [value], "")

    def shelve(self) -> None:
        for tap in self._slab.taken:
            if tap.axis is not None and tap not in self._phase.lasting:
                self._shelf.drop(tap, self._index)
        for tap, (held, array) in self._kept.items():
            self._shelf.put(tap, self._index, held, array)

    def _claims_room(self, tap: Tap, kept: range) -> bool:
        nbytes = tap.spec(kept).nbytes
        if self._is_naive or nbytes > self._room or self._shelf.has(tap, self._index, kept):
            return False
        self._room -= nbytes
        return True

    def _constants(self) -> dict[Tap, range]:
        """The uncut arrays that the worker's next slab will need too."""
        parts = (
            task.part for task in self._slab.tasks if task.part.cut and task.part.side == "gpu"
        )
        uncut = dict.fromkeys(tap for part in parts for tap in part.inputs if tap.axis is None)
        return {tap: ALL for tap in uncut if self._claims_room(tap, ALL)}

    def _add(self, task: Task) -> None:
        part, op = task.part, task.part.operation
        # Under "naive", cropping on the GPU for a kernel would be one more round trip.
        side: Side = "cpu" if self._is_naive and op.traits.is_kernel else part.side
        inputs = [self._window(tap, task.window, side, part.side) for tap in part.inputs]
        if part.side == "gpu":
            self._explain(inputs, "up", f"input of {part.step}")
        piece, packing = piece_for(task, self._script)
        made = self._call(piece, inputs, op.source)
        if part.cut is not None and part.cut.gather == "merge":
            self.partials[op.id] = made
            self._packings |= {op.id: packing} if packing else {}
            self._explain(made, "down", "partial result, merged with those of the other slabs")
            return
        for tap, value in zip(part.outputs, values_in(made), strict=True):
            self._held.setdefault((tap, None), (task.made, value))
            self._makers[tap] = part
            if self._phase.exports.get(tap) == ():
                self._export(tap.value, value)

    def _side_to_export(self, tap: Tap) -> Side:
        readers = (task.part for task in self._slab.tasks if tap in task.part.inputs)
        maker = self._makers[tap]
        is_down = self._is_naive and maker.operation.traits.is_kernel
        return "cpu" if is_down or any(part.side == "cpu" for part in readers) else maker.side

    def _window(self, tap: Tap, wanted: range, side: Side, reader: Side | None = None) -> Value:
        """A range of a value. `side` is where it is cropped, should that be needed."""
        held, value = self._held.get((tap, reader or side)) or self._held[tap, None]
        if tap.axis is None or held == wanted:
            return value
        if (value, wanted, side) not in self._crops:
            piece = crop(value, tap.axis, held, wanted, side)
            self._crops[value, wanted, side] = self._call(piece, [value], "")
        return self._crops[value, wanted, side]

    def _call(self, piece: Piece, inputs: Sequence[Value], source: str) -> Any:
        return self.recording.add_call(piece, (inputs, {}), source)


def _keep(kept: dict[Tap, tuple[range, Any]], tap: Tap, held: range, array: Any) -> None:
    """As a method, it would close a cycle that holds device memory until the next collection."""
    kept[tap] = held, array


class _OnDevice:
    """Stands for a device array in a plan."""

    def __init__(self, spec: Spec) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
