"""One graph of a run on a cluster: all phases that do not wait for a guess to be checked."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from residency.distributed.blocks import Key
from residency.distributed.futures import Futures
from residency.distributed.graphs import TaskGraph
from residency.distributed.halo_exchange import HaloExchange
from residency.distributed.partitioned_call import PartitionedCall, SlabAssignment
from residency.distributed.phase_tasks import PhaseTasks
from residency.distributed.results import Delivery, ResultCollector
from residency.distributed.task_context import TaskContext
from residency.distributed.worker_program import WorkerProgram
from residency.io.sharing import Shared
from residency.ir.nodes import Graph, Value, ValueId
from residency.planner.phases import Phase
from residency.planner.schedule import Access


def is_checkpoint(phase: Phase) -> bool:
    """Whether the client must see its results before going on, or never lose them."""
    return not phase.is_pure or any(part.operation.traits.unsure for part in phase.parts)


class Submission:
    def __init__(
        self,
        job: PartitionedCall,
        left: Graph,
        slab_assignment: SlabAssignment,
        sources: Mapping[ValueId, Shared],
        futures: Futures,
        collector: ResultCollector,
        run: str,
    ) -> None:
        self.scope_id = uuid.uuid4().hex
        self.graph = TaskGraph(self.scope_id)
        self._job, self._left = job, left
        # A sink is made for the axis that it is written along, and then has its say in the slabs.
        sunk = {value.id for value in left.results if collector.is_sunk(value)}
        program = job.program(left, job.resources_with_sinks(sunk, {}))
        if job.call.output_targets is not None:
            accesses = self._due(program)
            filed = {
                access.value.id for access in accesses if collector.open(access.value, access.axis)
            }
            storage_chunks = {
                access.value.id: collector.storage_chunk(access.value) for access in accesses
            }
            program = job.program(left, job.resources_with_sinks(filed, storage_chunks))
        ready, due = _ready(program), self._due(program)
        self.phases = [program.phases[at] for at in ready]
        later = {access.value for p in program.phases if p not in self.phases for access in p.reads}
        self.held = [
            access.value
            for phase in self.phases
            for access in phase.exports
            if access.value in later
            or (access not in due and (is_checkpoint(phase) or access.value in left.results))
            or self._is_dear(phase, access)
        ]
        """The exports that a later round may want."""
        written = {
            access.value.id: sinks
            for access, edges in due.items()
            if edges is not None and (sinks := collector.open(access.value, access.axis))
            if collector.is_aligned(access.value, access.axis, edges)
        }
        read = {
            v.id
            for v in (*self.held, *(access.value for p in program.phases for access in p.reads))
        }
        stored = read | (program.stored - written.keys())
        self.program = replace(program, sources=sources, sinks=written, stored=stored)
        self.task_context = TaskContext.of(
            self.program, self.scope_id, slab_assignment.now.assignments
        )
        self.exchange = HaloExchange(self.graph, job.inputs, futures.distributions, futures.sent)
        self.layout = PhaseTasks(
            self.task_context, self.graph, self.exchange, slab_assignment.worker, run
        )
        for at in ready:
            self.layout.add(at)
        self.results = [
            *(access.value for access in due),
            *(v for v in left.results if v in left.on_host),
        ]
        self.deliveries: list[Delivery] = []
        for value in self.results:
            if value.id in written:
                self.deliveries += collector.as_written(value, self.exchange, self.layout.reporters)
            else:
                self.deliveries += collector.from_blocks(
                    value, self.exchange, self.graph, self.scope_id
                )
        self.needed = self.graph.needed_for(self._ends())
        self.reporters = [each for each in self.layout.reporters if each.outcome.key in self.needed]

    @property
    def outcomes(self) -> list[Key]:
        """Those that hold the exports in `held`."""
        distributions = (self.exchange.distributions[value.id] for value in self.held)
        return list(
            dict.fromkeys(
                block.key for distribution in distributions for block in distribution.outcomes
            )
        )

    def _ends(self) -> list[Key]:
        checkpoints = [phase for phase in self.phases if is_checkpoint(phase)]
        reports = (each.report for each in self.layout.reporters if each.phase in checkpoints)
        return [*(each.key for each in self.deliveries), *self.outcomes, *reports]

    def _is_dear(self, phase: Phase, access: Access) -> bool:
        """Whether it could not be made again, or only by going through all of the data."""
        return not phase.is_pure or any(access in part.outputs for part in phase.merging)

    def _due(self, program: WorkerProgram) -> dict[Access, Sequence[int] | None]:
        """The results that this round delivers, each with its edges unless it is merged."""
        phases = (program.phases[at] for at in _ready(program))
        return {
            access: tiling.starts if tiling else () if phase.is_whole else None
            for phase in phases
            for access, tiling in phase.exports.items()
            if access.value in self._left.results and self._is_sure(access.value)
        }

    def _is_sure(self, value: Value) -> bool:
        trace = self._job.trace
        return not (trace.guess_behind(value) or trace.operations[value.id[0]].traits.unsure)


def _ready(program: WorkerProgram) -> list[int]:
    ready, unchecked, waiting = [], set[Value](), set[int]()
    for at, phase in enumerate(program.phases):
        waits = not (
            waiting.isdisjoint(phase.after) and unchecked.isdisjoint(t.value for t in phase.reads)
        )
        ready += [] if waits else [at]
        if waits or is_checkpoint(phase):
            waiting.add(at)
            unchecked.update(access.value for access in phase.exports)
    return ready
