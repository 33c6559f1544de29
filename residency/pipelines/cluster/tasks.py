"""What runs on a worker. Tasks take and return host data only."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from residency.core.errors import DeviceError, OutOfMemoryError
from residency.core.pieces import chunk_of
from residency.core.spec import Spec
from residency.core.trees import Path, map_leaves
from residency.core.words import abridged
from residency.graph.inputs import is_plain_array
from residency.graph.nodes import ValueId
from residency.graph.samples import Samples
from residency.io.boxes import Box, slices
from residency.io.concatenation import joined, slab_of
from residency.io.foreign import backend_of
from residency.io.regions import Backend, Hosted, Region, copy_into
from residency.io.sharing import Shared
from residency.pipelines.attempts import run_here
from residency.pipelines.audits import warn_of_faults
from residency.pipelines.call import Call
from residency.pipelines.cluster.briefs import Brief
from residency.pipelines.cluster.counts import REPORT, Report
from residency.pipelines.cluster.excerpts import Excerpt, Host, OfMerge, OfSlab, OfWhole
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.seats import Seat
from residency.pipelines.cluster.shelves import KEPT_SHARE, Shelf
from residency.pipelines.cluster.shifts import during
from residency.planner.capacity import CapacityError
from residency.planner.phases import Phase, Tap
from residency.runtime.outlets import Outlet, Outlets
from residency.runtime.registry import machine_for
from residency.runtime.sampling import sampler
from residency.runtime.threads import CancelledError, Gate

Outcome = dict[object, Any]
"""A `Report` under `REPORT`, each partial result under its operation, and each exported array under
its value's id and its place in what that value turned out to be."""


class Given(NamedTuple):
    """A range of a value, as parts of some of a task's arguments."""

    held: range
    parts: Sequence[tuple[int, range | None]]


@dataclass(frozen=True)
class Order:
    phase: int
    slab: int = 0
    given: Sequence[Given | None] = ()
    """For each of the phase's reads. None for a file, or if it is not needed."""
    merges: int = 0
    """For a merge, which of the phase's merging parts."""
    is_last: bool = False


def run_slab(brief: Brief, order: Order, shelf: Shelf, *arrays: Any) -> Outcome:
    with brief.opened() as (script, seat), ExitStack() as files:
        phase = script.phases[order.phase]
        if phase.uses_gpu and seat.gpu is None:
            if handed := brief.handed_on(run_slab, order, shelf, *arrays):
                return handed
            phase = _without_gpu(script, phase)
        host = _host(script, phase, order, arrays, files)
        sinks = _sinks(script, phase, order.slab, files)

        def attempt(shelf: Shelf, room: float) -> Outcome:
            excerpt: Excerpt
            if phase.is_whole:
                sample = sampler(lambda: seat.station() if phase.uses_gpu else None)
                excerpt = OfWhole(script, phase, host, Samples(sample, fresh=False))
            else:
                excerpt = OfSlab(script, phase, order.slab, host, shelf, room - shelf.nbytes)
            outcome = _run(excerpt, script, seat, phase.uses_gpu, sinks, shelf.nbytes)
            excerpt.shelve()
            return outcome

        if not phase.uses_gpu:
            return attempt(Shelf(""), 0)
        station = seat.station()
        with Gate() as gate:
            gate.hold(station.lock)
            most = seat.limit(script.options.memory_limit) or station.device.gpu.memory or 0
            room = KEPT_SHARE * min(most, shelf.nbytes + station.device.spare_bytes(most))
            try:
                return attempt(shelf, room)
            except CancelledError:
                raise
            except Exception as error:
                shelf.clear()  # The run is over, or what is kept has taken the chunks' room.
                if not (phase.is_pure and isinstance(error, CapacityError | OutOfMemoryError)):
                    raise
            return attempt(shelf, 0)


def _without_gpu(script: Script, phase: Phase) -> Phase:
    phase, device = phase.on_cpu(), script.options.device
    if phase.uses_gpu or device != "auto":
        raise DeviceError(
            f"{abridged(phase.steps)} must run on a GPU, and the array is being computed where "
            f"there is none.\n{machine_for(device).missing}"
        )
    return phase


def merge(brief: Brief, order: Order, *partials: Any) -> Outcome:
    with brief.opened() as (script, seat):
        part = script.phases[order.phase].merging[order.merges]
        uses_gpu = part.operation.traits.only == "gpu"
        if uses_gpu and seat.gpu is None and (handed := brief.handed_on(merge, order, *partials)):
            return handed
        return _run(OfMerge(script, part, partials, order.is_last), script, seat, uses_gpu, {})


def write(shift: str, sinks: Sequence[Shared], box: Box, block: Any) -> None:
    with during(shift), ExitStack() as files:
        for sink in sinks:
            copy_into(sink.open(files)[slices(box)], np.asarray(block))


def _host(
    script: Script, phase: Phase, order: Order, arrays: Sequence[Any], files: ExitStack
) -> Host:
    def host(tap: Tap, wanted: range) -> Any:
        if (source := script.sources.get(tap.value.id)) is not None:
            array = source.open(files)
            return array if tap.axis is None else slab_of(array, tap.axis, wanted)
        given = order.given[phase.reads.index(tap)]
        assert given is not None
        parts = [chunk_of(_hosted(arrays[at]), tap.axis, part) for at, part in given.parts]
        if tap.axis is None:
            return parts[0]
        start = given.held.start
        assert start <= wanted.start and wanted.stop <= given.held.stop
        inside = range(wanted.start - start, wanted.stop - start)
        return chunk_of(joined(tap.value.name, tap.axis, parts), tap.axis, inside)

    return host


def _hosted(block: Any) -> Hosted:
    return block if isinstance(block, Region) else np.asarray(block)


def _sinks(script: Script, phase: Phase, index: int, files: ExitStack) -> dict[Path, _Place]:
    places = {}
    for tap in phase.exports:
        for number, sink in enumerate(script.sinks.get(tap.value.id, ())):
            if owned := phase.owned(tap, index):
                array = sink.open(files)
                array = array if tap.axis is None else slab_of(array, tap.axis, owned)
                places[((tap.value.id, number),)] = _Place(backend_of(sink.name, array))
    return places


class _Place(NamedTuple):
    """An `Outlet` that the client has checked."""

    backend: Backend
    is_new: bool = True

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        assert not shape_is_known or spec == self.backend.spec

    def open(self, spec: Spec, axis: int, dimensions: object) -> Backend:
        return self.backend

    def returned(self) -> None:
        return None


class _Places(NamedTuple):
    places: Mapping[Path, Outlet]

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, Outlet]:
        return self.places

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        return


def _run(
    excerpt: Excerpt,
    script: Script,
    seat: Seat,
    uses_gpu: bool,
    sinks: Mapping[Path, Outlet],
    shelved: int = 0,
) -> Outcome:
    excerpt.finish(sink for (sink,) in sinks)
    options = script.options_at(seat, uses_gpu, shelved)
    call = Call(script.name, lambda: None, (), (), {}, options)  # It has been traced.
    call.advice, call.outlets = excerpt.advice, Outlets(_Places(sinks)) if sinks else None
    began = time.time()
    run = run_here(call, excerpt.recording, time.perf_counter())
    # Nobody gathers the reports of a lazy array's tasks.
    warn_of_faults(script.name, run.audit)
    outcome: Outcome = {n: excerpt.unpacked(n, run.result[n]) for n in excerpt.partials}
    returned = {key: _taken_apart(key, run.result[key], outcome) for key in excerpt.stored}
    peak = run.peak_device_bytes + shelved
    timeline = run.profile._portable() if run.profile else None
    seen = timeline, began, run.audit._log if run.audit else None
    outcome[REPORT] = Report(excerpt.explained(run.crossings), run.seconds, peak, returned, *seen)
    return outcome


def _taken_apart(value: ValueId, tree: Any, outcome: Outcome) -> Any:
    """The tree with specs in the place of its arrays, which go into the outcome."""
    places = itertools.count()

    def spec_of(leaf: Any) -> Any:
        if not is_plain_array(array := np.asarray(leaf) if isinstance(leaf, np.generic) else leaf):
            return leaf
        outcome[value, next(places)] = array
        return Spec.of(array)

    return map_leaves(spec_of, tree)
