"""A cluster's plan: the sum of the plans that its workers will make for their slabs."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from residency.core.units import format_bytes
from residency.core.words import abridged
from residency.graph.recording import Recording
from residency.graph.samples import Samples
from residency.io.sharing import shared
from residency.pipelines.call import Call
from residency.pipelines.cluster.counts import Counts, Report
from residency.pipelines.cluster.crew import Crew
from residency.pipelines.cluster.excerpts import Excerpt, OfSlab, OfWhole
from residency.pipelines.cluster.jobs import Job, Roster
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.shelves import KEPT_SHARE, Shelf
from residency.planner.phases import Phase, Tap
from residency.planner.request import Request
from residency.planner.schedule import Schedule
from residency.planner.strategies import plan
from residency.report.cluster import ClusterPlan, Outlook
from residency.report.plan import Title
from residency.runtime.homes import HostMemoryError
from residency.runtime.sampling import sampler


class Act(NamedTuple):
    script: Script
    phase: Phase
    is_sized: bool = True
    """False if the sizes that it reads are only guessed, so that it may yet fit."""


def plan_on_cluster(call: Call, recording: Recording, crew: Crew) -> ClusterPlan:
    inputs = ((value, recording.on_host.get(value.id)) for value in recording.inputs)
    # A spec most likely stands for a file.
    filed = {value.id for value, x in inputs if x is None or shared(value.name, x)}
    job = Job(call, recording, crew, filed)
    script = job.script(recording.graph(), job.fleet)
    acts = [
        Act(script, phase, not any(recording.guess_behind(tap.value) for tap in phase.reads))
        for phase in script.phases
    ]
    return cluster_plan(job, acts, first_slabs(crew, acts), call.title)


def first_slabs(crew: Crew, acts: Sequence[Act]) -> list[Schedule]:
    """Planning them refuses what cannot fit, before any work."""
    return [schedule for *_, schedule in _planned(crew, acts, most=1)]


def check_host(act: Act, schedule: Schedule, limit: int | None) -> None:
    """Refuse whole arrays for which Dask would end the worker, and then the next."""
    script, phase, _ = act
    guessed = any(part.operation.traits.unsure for part in phase.parts)
    read = {tap.value.name: tap for tap in phase.reads}
    whole = {value.name for value, _ in schedule.whole_on_cpu.values()}
    held = [
        t.value for name, t in read.items() if t.value.id not in script.sources or name in whole
    ]
    held += [t.value for t in phase.exports if t.value.id in script.stored and not guessed]
    if limit is not None and (nbytes := sum(value.spec.nbytes for value in held)) > limit:
        raise HostMemoryError(
            f"{abridged(phase.steps)} runs on whole arrays, so one worker must hold "
            f"{format_bytes(nbytes)}, and its memory limit is {format_bytes(limit)}.\n"
            "If a kernel's rows are independent, declare split=0. Or give the workers more memory."
        )


def cluster_plan(
    job: Job, acts: Sequence[Act], firsts: Sequence[Schedule], title: Title | str
) -> ClusterPlan:
    schedule = Schedule(job.placement, tuple(stage for first in firsts for stage in first.stages))
    outlook = functools.partial(_outlook, job.crew, acts)
    phases, workers = [act.phase for act in acts], len(job.crew.seats)
    return ClusterPlan(
        title, job.recording.graph(), job.request, schedule, phases, workers, outlook
    )


def _outlook(crew: Crew, acts: Sequence[Act]) -> Outlook:
    counts = Counts()
    counts.expect(act.phase for act in acts)
    for phase, index, worker, excerpt, shelved, schedule in _planned(crew, acts):
        peak = schedule.peak_device_bytes + shelved
        crossings = excerpt.explained(schedule.crossings)
        counts.add(phase, index, worker, Report(crossings, schedule.seconds, peak, {}))
    return Outlook(counts.crossings, counts.seconds, counts.peak_device_bytes)


def _planned(
    crew: Crew, acts: Sequence[Act], most: int | None = None
) -> Iterator[tuple[Phase, int, str, Excerpt, int, Schedule]]:
    roster, shelves = Roster(crew), defaultdict[str, Shelf](lambda: Shelf(""))
    for script, phase, is_sized in acts:
        for index in range(phase.slabs)[:most]:
            worker = roster.worker(phase, index)
            seat, shelf = crew.seats[worker], shelves[worker]
            held, machine = shelf.nbytes, replace(crew.machine, gpu=seat.gpu or crew.machine.gpu)
            options = script.options_at(seat, phase.uses_gpu, held)
            request = Request(
                machine, options.strategy, options.chunk_bytes, options.memory_limit, options.fuse
            )
            card = machine.gpu and machine.gpu.memory
            room = KEPT_SHARE * (seat.limit(script.options.memory_limit) or card or math.inf)
            if not is_sized and machine.gpu:
                unbounded = replace(machine, gpu=replace(machine.gpu, memory=None))
                request = replace(request, machine=unbounded, memory_limit=None)
            excerpt: Excerpt
            if phase.is_whole:
                excerpt = OfWhole(
                    script, phase, Tap.spec, Samples(sampler(lambda: None), fresh=False)
                )
            else:
                excerpt = OfSlab(script, phase, index, Tap.spec, shelf, room - held)
            excerpt.finish((key, 0) for key in excerpt.exports if key in script.sinks)
            graph = excerpt.recording.graph()
            yield phase, index, worker, excerpt, held, plan(graph, excerpt.advice(graph, request))
            excerpt.shelve()
