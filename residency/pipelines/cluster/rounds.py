"""One graph of a run on a cluster: all phases that do not wait for a guess to be checked."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace

from residency.graph.nodes import Graph, Value, ValueId
from residency.io.sharing import Shared
from residency.pipelines.cluster.blocks import Key
from residency.pipelines.cluster.briefs import Brief
from residency.pipelines.cluster.gathering import Delivery, Gathering
from residency.pipelines.cluster.graphs import TaskGraph
from residency.pipelines.cluster.holdings import Holdings
from residency.pipelines.cluster.jobs import Job, Roster
from residency.pipelines.cluster.layouts import Layout
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.supplies import Supplies
from residency.planner.phases import Phase, Tap


def is_checkpoint(phase: Phase) -> bool:
    """Whether the client must see its results before going on, or never lose them."""
    return not phase.is_pure or any(part.operation.traits.unsure for part in phase.parts)


class Round:
    def __init__(
        self,
        job: Job,
        left: Graph,
        roster: Roster,
        sources: Mapping[ValueId, Shared],
        holdings: Holdings,
        gathering: Gathering,
        run: str,
    ) -> None:
        self.shift = uuid.uuid4().hex
        self.graph = TaskGraph(self.shift)
        self._job, self._left = job, left
        # A sink is made for the axis that it is written along, and then has its say in the slabs.
        sunk = {value.id for value in left.results if gathering.is_sunk(value)}
        script = job.script(left, job.fleet_with_sinks(sunk, {}))
        if job.call.outlets is not None:
            taps = self._due(script)
            filed = {tap.value.id for tap in taps if gathering.open(tap.value, tap.axis)}
            storage_chunks = {tap.value.id: gathering.storage_chunk(tap.value) for tap in taps}
            script = job.script(left, job.fleet_with_sinks(filed, storage_chunks))
        ready, due = _ready(script), self._due(script)
        self.phases = [script.phases[at] for at in ready]
        later = {tap.value for p in script.phases if p not in self.phases for tap in p.reads}
        self.held = [
            tap.value
            for phase in self.phases
            for tap in phase.exports
            if tap.value in later
            or (tap not in due and (is_checkpoint(phase) or tap.value in left.results))
            or self._is_dear(phase, tap)
        ]
        """The exports that a later round may want."""
        written = {
            tap.value.id: sinks
            for tap, edges in due.items()
            if edges is not None and (sinks := gathering.open(tap.value, tap.axis))
            if gathering.is_aligned(tap.value, tap.axis, edges)
        }
        read = {v.id for v in (*self.held, *(tap.value for p in script.phases for tap in p.reads))}
        stored = read | (script.stored - written.keys())
        self.script = replace(script, sources=sources, sinks=written, stored=stored)
        self.brief = Brief.of(self.script, self.shift, roster.now.seats)
        self.supplies = Supplies(self.graph, job.inputs, holdings.stocks, holdings.sent)
        self.layout = Layout(self.brief, self.graph, self.supplies, roster.worker, run)
        for at in ready:
            self.layout.add(at)
        self.results = [
            *(tap.value for tap in due),
            *(v for v in left.results if v in left.on_host),
        ]
        self.deliveries: list[Delivery] = []
        for value in self.results:
            if value.id in written:
                self.deliveries += gathering.as_written(value, self.supplies, self.layout.reporters)
            else:
                self.deliveries += gathering.from_blocks(
                    value, self.supplies, self.graph, self.shift
                )
        self.needed = self.graph.needed_for(self._ends())
        self.reporters = [each for each in self.layout.reporters if each.outcome.key in self.needed]

    @property
    def outcomes(self) -> list[Key]:
        """Those that hold the exports in `held`."""
        stocks = (self.supplies.stocks[value.id] for value in self.held)
        return list(dict.fromkeys(block.key for stock in stocks for block in stock.outcomes))

    def _ends(self) -> list[Key]:
        checkpoints = [phase for phase in self.phases if is_checkpoint(phase)]
        reports = (each.report for each in self.layout.reporters if each.phase in checkpoints)
        return [*(each.key for each in self.deliveries), *self.outcomes, *reports]

    def _is_dear(self, phase: Phase, tap: Tap) -> bool:
        """Whether it could not be made again, or only by going through all of the data."""
        return not phase.is_pure or any(tap in part.outputs for part in phase.merging)

    def _due(self, script: Script) -> dict[Tap, tuple[int, ...] | None]:
        """The results that this round delivers, each with its edges unless it is merged."""
        phases = (script.phases[at] for at in _ready(script))
        return {
            tap: edges if edges or phase.is_whole else None
            for phase in phases
            for tap, edges in phase.exports.items()
            if tap.value in self._left.results and self._is_sure(tap.value)
        }

    def _is_sure(self, value: Value) -> bool:
        recording = self._job.recording
        return not (
            recording.guess_behind(value) or recording.operations[value.id[0]].traits.unsure
        )


def _ready(script: Script) -> list[int]:
    ready, unchecked, waiting = [], set[Value](), set[int]()
    for at, phase in enumerate(script.phases):
        waits = not (
            waiting.isdisjoint(phase.after) and unchecked.isdisjoint(t.value for t in phase.reads)
        )
        ready += [] if waits else [at]
        if waits or is_checkpoint(phase):
            waiting.add(at)
            unchecked.update(tap.value for tap in phase.exports)
    return ready
