"""A cluster's plan: the sum of the plans that its workers will make for their slabs."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from residency.core.buffer_cache import BufferCache
from residency.core.spec import Spec
from residency.core.units import format_bytes
from residency.core.words import abridged
from residency.distributed.cluster import WorkerPool
from residency.distributed.counts import Counts, Report
from residency.distributed.partitioned_call import PartitionedCall, SlabAssignment
from residency.distributed.slab_cache import KEPT_SHARE, SlabKey
from residency.distributed.subgraphs import SlabSubgraph, Subgraph, WholeSubgraph
from residency.distributed.worker_program import WorkerProgram
from residency.executor.call import Call
from residency.io.sharing import shared
from residency.ir.nodes import ValueId
from residency.ir.samples import Samples
from residency.planner.phases import Phase
from residency.planner.request import Request
from residency.planner.schedule import Access, Schedule
from residency.planner.strategies import plan
from residency.report.cluster import ClusterForecast, ClusterPlan
from residency.report.plan import Title
from residency.runtime.host_budget import HostMemoryError
from residency.runtime.sampling import sampler
from residency.trace.trace import Trace


class PlannedPhase(NamedTuple):
    program: WorkerProgram
    phase: Phase
    is_sized: bool = True
    """False if the sizes that it reads are only guessed, so that it may yet fit."""


def plan_on_cluster(call: Call, trace: Trace, pool: WorkerPool) -> ClusterPlan:
    inputs = ((value, trace.on_host.get(value.id)) for value in trace.inputs)
    # A spec most likely stands for a file.
    filed = {value.id for value, x in inputs if x is None or shared(value.name, x)}
    job = PartitionedCall(call, trace, pool, filed)
    program = job.program(trace.graph(), job.resources)
    planned_phases = [
        PlannedPhase(
            program, phase, not any(trace.guess_behind(access.value) for access in phase.reads)
        )
        for phase in program.phases
    ]
    return cluster_plan(job, planned_phases, first_slabs(pool, planned_phases), call.title)


def first_slabs(pool: WorkerPool, planned_phases: Sequence[PlannedPhase]) -> list[Schedule]:
    """Planning them refuses what cannot fit, before any work."""
    return [schedule for *_, schedule in _planned(pool, planned_phases, most=1)]


def check_host(planned: PlannedPhase, schedule: Schedule, limit: int | None) -> None:
    """Refuse whole arrays for which Dask would end the worker, and then the next."""
    program, phase, _ = planned
    guessed = any(part.operation.traits.unsure for part in phase.parts)
    read = {access.value.name: access for access in phase.reads}
    whole = {value.name for value, _ in schedule.whole_on_cpu.values()}
    held = [
        t.value for name, t in read.items() if t.value.id not in program.sources or name in whole
    ]
    held += [t.value for t in phase.exports if t.value.id in program.stored and not guessed]
    if limit is not None and (nbytes := sum(value.spec.nbytes for value in held)) > limit:
        raise HostMemoryError(
            f"{abridged(phase.steps)} runs on whole arrays, so one worker must hold "
            f"{format_bytes(nbytes)}, and its memory limit is {format_bytes(limit)}.\n"
            "If a kernel's rows are independent, declare split=0. Or give the workers more memory."
        )


def cluster_plan(
    job: PartitionedCall,
    planned_phases: Sequence[PlannedPhase],
    firsts: Sequence[Schedule],
    title: Title | str,
) -> ClusterPlan:
    schedule = Schedule(job.placement, tuple(stage for first in firsts for stage in first.stages))
    outlook = functools.partial(_outlook, job.pool, planned_phases)
    phases, workers = [planned.phase for planned in planned_phases], len(job.pool.assignments)
    return ClusterPlan(title, job.trace.graph(), job.request, schedule, phases, workers, outlook)


def _outlook(pool: WorkerPool, planned_phases: Sequence[PlannedPhase]) -> ClusterForecast:
    counts = Counts()
    counts.expect(planned.phase for planned in planned_phases)
    for phase, index, worker, subgraph, cached, schedule in _planned(pool, planned_phases):
        peak = schedule.peak_device_bytes + cached
        crossings = subgraph.explained(schedule.crossings)
        counts.add(phase, index, worker, Report(crossings, schedule.seconds, peak, {}))
    return ClusterForecast(counts.crossings, counts.seconds, counts.peak_device_bytes)


def _spec_of(access: Access, held: range) -> Spec:
    return access.spec((held,))


def _planned(
    pool: WorkerPool, planned_phases: Sequence[PlannedPhase], most: int | None = None
) -> Iterator[tuple[Phase, int, str, Subgraph, int, Schedule]]:
    slab_assignment, caches = (
        SlabAssignment(pool),
        defaultdict[str, BufferCache[SlabKey]](BufferCache),
    )
    for program, phase, is_sized in planned_phases:
        for index in range(phase.slabs)[:most]:
            worker = slab_assignment.worker(phase, index)
            assignment, cache = pool.assignments[worker], caches[worker]
            held, machine = (
                cache.nbytes,
                replace(pool.machine, gpu=assignment.gpu or pool.machine.gpu),
            )
            options = program.options_at(assignment, phase.uses_gpu, held)
            request = Request(
                machine, options.strategy, options.chunk_bytes, options.memory_limit, options.fuse
            )
            card = machine.gpu and machine.gpu.memory
            room = KEPT_SHARE * (assignment.limit(program.options.memory_limit) or card or math.inf)
            if not is_sized and machine.gpu:
                unbounded = replace(machine, gpu=replace(machine.gpu, memory=None))
                request = replace(request, machine=unbounded, memory_limit=None)
            subgraph: Subgraph
            if phase.is_whole:
                subgraph = WholeSubgraph(
                    program, phase, _spec_of, Samples(sampler(lambda: None), fresh=False)
                )
            else:
                subgraph = SlabSubgraph(program, phase, index, _spec_of, cache, room - held)
            subgraph.finish((key, 0) for key in subgraph.exports if key in program.sinks)
            graph = subgraph.trace.graph()
            schedule = plan(graph, subgraph.advice(graph, request))
            yield phase, index, worker, subgraph, held, schedule
            left = BufferCache[ValueId]()
            for value in schedule.left_on_device(graph):
                left.whole[value.id] = _OnDevice(value.spec.shape, value.spec.dtype)
            subgraph.keep(left)


class _OnDevice(NamedTuple):
    """Stands for a device array in a plan."""

    shape: tuple[int, ...]
    dtype: object
