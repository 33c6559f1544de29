"""What runs on a worker. Tasks take and return host data only."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from residency.core.buffer_cache import BufferCache
from residency.core.errors import DeviceError, OutOfMemoryError
from residency.core.pieces import chunk_of
from residency.core.spec import Spec
from residency.core.trees import Path, map_leaves
from residency.core.words import abridged
from residency.distributed.cancellation import during
from residency.distributed.counts import REPORT, Report
from residency.distributed.gpu_assignment import GpuAssignment
from residency.distributed.slab_cache import KEPT_SHARE, SlabCache, SlabKey
from residency.distributed.subgraphs import (
    Host,
    MergeSubgraph,
    SlabSubgraph,
    Subgraph,
    WholeSubgraph,
)
from residency.distributed.task_context import TaskContext
from residency.distributed.worker_program import WorkerProgram
from residency.executor.call import Call
from residency.executor.local import LocalRunner
from residency.io.boxes import Box, slices
from residency.io.concatenation import joined, slab_of
from residency.io.foreign import backend_of
from residency.io.regions import Backend, Compression, Hosted, Region, copy_into
from residency.io.sharing import Shared
from residency.ir.nodes import ValueId
from residency.ir.samples import Samples
from residency.planner.capacity import CapacityError
from residency.planner.phases import Phase
from residency.planner.schedule import Access
from residency.runtime.output_targets import OutputTarget, OutputTargets
from residency.runtime.registry import machine_for
from residency.runtime.sampling import sampler
from residency.runtime.threads import CancelledError, CancelScope
from residency.trace.inputs import is_plain_array

TaskResult = dict[object, Any]
"""A `Report` under `REPORT`, each partial result under its operation, and each exported array under
its value's id and its place in what that value turned out to be."""


class GivenRange(NamedTuple):
    """A range of a value, as parts of some of a task's arguments."""

    held: range
    parts: Sequence[tuple[int, range | None]]


@dataclass(frozen=True)
class TaskArgs:
    phase: int
    slab: int = 0
    given: Sequence[GivenRange | None] = ()
    """For each of the phase's reads. None for a file, or if it is not needed."""
    merges: int = 0
    """For a merge, which of the phase's merging parts."""
    is_last: bool = False


def run_slab(
    task_context: TaskContext, order: TaskArgs, kept: SlabCache, *arrays: Any
) -> TaskResult:
    with task_context.opened() as (program, assignment), ExitStack() as files:
        phase, cache = program.phases[order.phase], kept.buffers
        if phase.uses_gpu and assignment.gpu is None:
            if handed := task_context.handed_on(run_slab, order, kept, *arrays):
                return handed
            phase = _without_gpu(program, phase)
        host = _host(program, phase, order, arrays, files)
        sinks = _sinks(program, phase, order.slab, files)

        def attempt(cache: BufferCache[SlabKey], room: float) -> TaskResult:
            subgraph: Subgraph
            if phase.is_whole:
                sample = sampler(lambda: assignment.context() if phase.uses_gpu else None)
                subgraph = WholeSubgraph(program, phase, host, Samples(sample, fresh=False))
            else:
                subgraph = SlabSubgraph(
                    program, phase, order.slab, host, cache, room - cache.nbytes
                )
            return _run(subgraph, program, assignment, phase.uses_gpu, sinks, cache.nbytes)

        if not phase.uses_gpu:
            return attempt(BufferCache(), 0)
        context = assignment.context()
        with CancelScope() as scope:
            scope.hold(context.lock)
            most = assignment.limit(program.options.memory_limit) or context.device.gpu.memory or 0
            most = min(most, math.ceil((cache.nbytes + _keepable(phase, order.slab)) / KEPT_SHARE))
            room = KEPT_SHARE * min(most, cache.nbytes + context.device.spare_bytes(most))
            try:
                return attempt(cache, room)
            except CancelledError:
                raise
            except Exception as error:
                cache.clear()  # The run is over, or what is kept has taken the chunks' room.
                if not (phase.is_pure and isinstance(error, CapacityError | OutOfMemoryError)):
                    raise
            return attempt(cache, 0)


def _keepable(phase: Phase, slab: int) -> int:
    """The most that a slab would leave on the device. Looking for more room could fill the card."""
    uncut = {access for part in phase.parts for access in part.constants}
    kept = [*phase.keeps.get(slab, {}).items(), *((access, range(0)) for access in uncut)]
    return sum(access.spec((window,)).nbytes for access, window in kept)


def _without_gpu(program: WorkerProgram, phase: Phase) -> Phase:
    phase, device = phase.on_cpu(), program.options.device
    if phase.uses_gpu or device != "auto":
        raise DeviceError(
            f"{abridged(phase.steps)} must run on a GPU, and the array is being computed where "
            f"there is none.\n{machine_for(device).missing}"
        )
    return phase


def merge(task_context: TaskContext, order: TaskArgs, *partials: Any) -> TaskResult:
    with task_context.opened() as (program, assignment):
        part = program.phases[order.phase].merging[order.merges]
        uses_gpu = part.operation.traits.only == "gpu"
        if (
            uses_gpu
            and assignment.gpu is None
            and (handed := task_context.handed_on(merge, order, *partials))
        ):
            return handed
        return _run(
            MergeSubgraph(program, part, partials, order.is_last), program, assignment, uses_gpu, {}
        )


def write(scope_id: str, sinks: Sequence[Shared], box: Box, block: Any) -> None:
    with during(scope_id), ExitStack() as files:
        for sink in sinks:
            copy_into(sink.open(files)[slices(box)], np.asarray(block))


def _host(
    program: WorkerProgram, phase: Phase, order: TaskArgs, arrays: Sequence[Any], files: ExitStack
) -> Host:
    def host(access: Access, wanted: range) -> Any:
        if (source := program.sources.get(access.value.id)) is not None:
            array = source.open(files)
            return array if access.axis is None else slab_of(array, access.axis, wanted)
        given = order.given[phase.reads.index(access)]
        assert given is not None
        parts = [chunk_of(_hosted(arrays[at]), access.axis, part) for at, part in given.parts]
        if access.axis is None:
            return parts[0]
        start = given.held.start
        assert start <= wanted.start and wanted.stop <= given.held.stop
        inside = range(wanted.start - start, wanted.stop - start)
        return chunk_of(joined(access.value.name, access.axis, parts), access.axis, inside)

    return host


def _hosted(block: Any) -> Hosted:
    return block if isinstance(block, Region) else np.asarray(block)


def _sinks(
    program: WorkerProgram, phase: Phase, index: int, files: ExitStack
) -> dict[Path, _Place]:
    places = {}
    for access in phase.exports:
        for number, sink in enumerate(program.sinks.get(access.value.id, ())):
            if owned := phase.owned(access, index):
                array = sink.open(files)
                array = array if access.axis is None else slab_of(array, access.axis, owned)
                places[((access.value.id, number),)] = _Place(backend_of(sink.name, array))
    return places


class _Place(NamedTuple):
    """An `OutputTarget` that the client has checked."""

    backend: Backend
    is_new: bool = True

    @property
    def compression(self) -> Compression:
        return self.backend.compression

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        return self.backend.chunk_shape

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        assert not shape_is_known or spec == self.backend.spec

    def open(self, spec: Spec, axis: int, dimensions: object) -> Backend:
        return self.backend

    def returned(self) -> None:
        return None


class _Places(NamedTuple):
    places: Mapping[Path, OutputTarget]

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        return self.places

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        return


def _run(
    subgraph: Subgraph,
    program: WorkerProgram,
    assignment: GpuAssignment,
    uses_gpu: bool,
    sinks: Mapping[Path, OutputTarget],
    cached: int = 0,
) -> TaskResult:
    subgraph.finish(sink for (sink,) in sinks)
    options = program.options_at(assignment, uses_gpu, cached)
    call = Call(program.name, lambda: None, (), (), {}, options)  # It has been traced.
    call.advice, call.keep = subgraph.advice, subgraph.keep
    call.output_targets = OutputTargets(_Places(sinks)) if sinks else None
    began = time.time()
    run = LocalRunner(call, time.perf_counter()).finish(subgraph.trace)
    outcome: TaskResult = {n: subgraph.unpacked(n, run.result[n]) for n in subgraph.partials}
    returned = {key: _taken_apart(key, run.result[key], outcome) for key in subgraph.stored}
    peak = run.peak_device_bytes + cached
    timeline = run.profile._portable() if run.profile else None
    seen = timeline, began, run.audit._log if run.audit else None
    outcome[REPORT] = Report(subgraph.explained(run.crossings), run.seconds, peak, returned, *seen)
    return outcome


def _taken_apart(value: ValueId, tree: Any, outcome: TaskResult) -> Any:
    """The tree with specs in the place of its arrays, which go into the outcome."""
    places = itertools.count()

    def spec_of(leaf: Any) -> Any:
        if not is_plain_array(array := np.asarray(leaf) if isinstance(leaf, np.generic) else leaf):
            return leaf
        outcome[value, next(places)] = array
        return Spec.of(array)

    return map_leaves(spec_of, tree)
