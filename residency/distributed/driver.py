"""Seeing a run through on a cluster.

Each slab is tied to a worker, so that what it keeps on the device is there for its next phase, and
the counts are those of the plan. The run goes in rounds. One ends when its graph is done, when a
worker is lost, or when enough have joined. What is left is then planned again, with all that is
still held as its inputs.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.buffer_cache import BufferCache
from residency.core.errors import ClusterError
from residency.core.locks import lasting_lock
from residency.core.trees import leaves
from residency.distributed.blocks import Distribution
from residency.distributed.cancellation import stop
from residency.distributed.cluster import MOST_LOSSES, Cluster, LostError
from residency.distributed.counts import Counts
from residency.distributed.files import sink_for, source_for
from residency.distributed.forecasts import PlannedPhase, check_host, cluster_plan, first_slabs
from residency.distributed.futures import Futures
from residency.distributed.observed import learned
from residency.distributed.partitioned_call import PartitionedCall, SlabAssignment
from residency.distributed.results import ResultCollector
from residency.distributed.submission import Submission
from residency.distributed.waiting import Waiter
from residency.executor.call import Call
from residency.executor.loop import Runner
from residency.io.sharing import Shared
from residency.ir.nodes import Graph, Value, ValueId
from residency.planner.schedule import Schedule
from residency.report.audit import Audit
from residency.report.plan import Plan, Title
from residency.report.run import Run
from residency.runtime.delivery import to_the_caller
from residency.runtime.store import Store
from residency.trace.outcome import Outcome
from residency.trace.revision import revised, with_kept_as_results
from residency.trace.trace import Trace

_log = logging.getLogger("residency")
_turns: set[int] = set()
_turns_lock = lasting_lock()


@contextlib.contextmanager
def _turn() -> Iterator[int]:
    with _turns_lock:
        _turns.add(turn := next(n for n in itertools.count() if n not in _turns))
    try:
        yield turn
    finally:
        _turns.discard(turn)


class ClusterRunner(Runner):
    """What is live at a graph break comes to the client, since a lost worker could not redo it."""

    def __init__(self, call: Call, cluster: Cluster, started: float) -> None:
        super().__init__(call, started)
        self._cluster, self.counts = cluster, Counts()

    def run(self, trace: Trace, *, is_last: bool = False) -> Outcome:
        if is_last:
            return super().run(trace, is_last=True)
        outcome = super().run(with_kept_as_results(trace))
        (result, arrays), (_, made) = outcome.result, self.job.trace.result
        pairs = zip(leaves(made), leaves(arrays), strict=True)
        host = {v.id: np.asarray(x) for v, x in pairs if isinstance(v, Value)}
        return outcome._replace(result=result, host={**host, **self.job.trace.on_host})

    @contextlib.contextmanager
    def _running(self, trace: Trace) -> Iterator[None]:
        cluster, store = self._cluster, Store(self._budget)
        with store.scope, contextlib.ExitStack() as stack:
            store.scope.on_exit(store.clear)
            self.job = PartitionedCall(self._call, trace, cluster.pool)
            self.planned_phases: list[PlannedPhase] = []
            self.firsts: list[Schedule] = []
            self._store, self._stack, self._traced = store, stack, trace
            self._name, self._scope_id = uuid.uuid4().hex, ""
            self._slab_assignment = SlabAssignment(cluster.pool, stack.enter_context(_turn()))
            self._collector = ResultCollector(store, self._sink_for)
            self._sources: dict[ValueId, Shared] | None = None
            self._held, self._done, self._begun = Futures(), set[int](), set[int]()
            self._loss: LostError | None = None
            self._losses = 0
            stack.callback(self._end)
            yield

    def _advance(self, trace: Trace) -> Trace | None:
        try:
            if self._loss is not None:
                self._recover()
            left, self._loss = self._left(self._loss), None
            if not (left.steps or left.results):
                return None
            self._carry_out(left)
        except LostError as error:
            self._loss, self._losses = error, self._losses + 1
            if self._losses > MOST_LOSSES:
                raise
            _log.warning("%s The rest of the run is planned again.", str(error).partition("\n")[0])
        return self.job.trace

    def _plan(self, title: Title) -> Plan:
        return cluster_plan(self.job, self.planned_phases, self.firsts, title)

    def _outcome(self, trace: Trace) -> Outcome:
        self._store.host.update(trace.on_host)
        result = to_the_caller(trace, self._store)
        return Outcome(result, trace.kept, {}, BufferCache(), trace, None)

    def _account(self, result: Any, plan: Plan) -> Run:
        counts, modelled = self.counts, self.job.pool.machine.modelled
        seconds = counts.seconds if modelled else time.perf_counter() - self._started
        workers, crossings = counts.workers(plan, seconds), counts.crossings
        profiles = (worker.profile for worker in workers.values() if worker.profile)
        is_audited = self._call.options.audit
        return Run(
            result=result,
            crossings=crossings,
            seconds=seconds,
            modelled=modelled,
            peak_device_bytes=counts.peak_device_bytes,
            plan=plan,
            workers=workers,
            profile=max(profiles, key=lambda profile: profile._busy, default=None),
            audit=Audit()._end(counts.log, seconds, modelled, crossings) if is_audited else None,
        )

    @property
    def _workers(self) -> list[str]:
        return list(self._slab_assignment.now.assignments)

    def _sink_for(self, sink: Any) -> Shared | None:
        return sink_for(sink, self._cluster, self._workers, self._stack)

    def _left(self, loss: LostError | None) -> Graph:
        trace, budget = self.job.trace, self._store.budget
        graph, finished = trace.graph(), self._collector.finished
        if budget.output_targets is not None:
            budget.output_targets.bind(trace)
        budget.expect(trace, graph, self._store.host)
        results = tuple(v for v in graph.results if v.id[0] >= 0 and v.id not in finished)
        left = replace(graph, results=results, kept=()).remainder(
            self._done, {*trace.on_host, *self._held.distributions}, ()
        )
        for op in (op for op in left.operations if not op.traits.pure and op.id in self._begun):
            raise ClusterError(
                f"A worker was lost after {op.name} ({op.source}) had been sent out. It has "
                "pure=False, so it is not run again.\nCall the pipeline again."
            ) from loss
        self._held.keep_only({value.id for value in left.on_host})
        return left

    def _carry_out(self, left: Graph) -> None:
        cluster, held, collector = self._cluster, self._held, self._collector
        if self._sources is None:
            inputs = ((v, self.job.trace.on_host[v.id]) for v in left.on_host)
            found = {v.id: source_for(v.name, x, cluster, self._workers) for v, x in inputs}
            self._sources = {key: source for key, source in found.items() if source}
            self.job = replace(self.job, filed=set(self._sources))
        with cluster.client.as_current():  # Only then may Dask rechunk peer to peer.
            submission = Submission(
                self.job, left, self._slab_assignment, self._sources, held, collector, self._name
            )
        planned_phases = [PlannedPhase(submission.program, phase) for phase in submission.phases]
        firsts = first_slabs(self.job.pool, planned_phases)
        for planned, first in zip(planned_phases, firsts, strict=True):
            if planned.phase.is_whole:
                check_host(
                    planned,
                    first,
                    self._slab_assignment.now.assignments[
                        self._slab_assignment.worker(planned.phase, 0)
                    ].memory,
                )
        submission.task_context.program.seal()
        assert submission.reporters or submission.results
        bar, self._scope_id = self._store.budget.bar, submission.scope_id
        watch = Waiter(
            submission, cluster, self._slab_assignment.now, held, collector, self.counts, bar
        )
        try:
            watch.send()
            self._begun.update(
                part.operation.id for planned in planned_phases for part in planned.phase.parts
            )
            is_done = watch.follow()
        except LostError:
            self._learn(watch, planned_phases, firsts)
            raise
        if not is_done:
            self._slab_assignment.is_reshuffled = True
            self._recover()
            return
        for value in submission.results:
            collector.finish(value)
        self._learn(watch, planned_phases, firsts)

    def _learn(
        self, watch: Waiter, planned_phases: list[PlannedPhase], firsts: list[Schedule]
    ) -> None:
        """Take in the phases that have finished."""
        found: dict[Value, Distribution] = {}
        for planned, first in zip(planned_phases, firsts, strict=True):
            if watch.has_finished(planned.phase):
                self.planned_phases.append(planned)
                self.firsts.append(first)
                self._done |= {part.operation.id for part in planned.phase.parts}
                held = (
                    access.value
                    for access in planned.phase.exports
                    if access.value in watch.submission.held
                )
                found |= {
                    value: watch.submission.exchange.distributions[value.id] for value in held
                }
        if watch.has_delivered:
            self._losses = 0
        observed, distributions = learned(self.job.trace, found, watch.reports)
        self._held.distributions |= distributions
        if observed:
            self.job = replace(self.job, trace=revised(self.job.trace, observed, ()))

    def _recover(self) -> None:
        """Stop the round's tasks, and find out who and what is still there."""
        cluster, held = self._cluster, self._held
        held.release_tasks()
        cluster.ask(cluster.addresses(), stop, self._scope_id, None)
        needs_gpu = any(placed.side == "gpu" for placed in self.job.placement)
        self._slab_assignment.now = cluster.survey(needs_gpu=needs_gpu)
        asking = cluster.client.scheduler.who_has(keys=list(held.futures))
        is_whole = held.locate(cluster.wait(asking, self._workers))
        if not is_whole and self.job.trace is not self._traced:
            # What a guess turned out to be holds only for a result that is still there.
            self.job = replace(self.job, trace=self._traced)
            self._collector = ResultCollector(self._store, self._sink_for)
            for each in (
                held.distributions,
                self._done,
                self._store.host,
                self.planned_phases,
                self.firsts,
            ):
                each.clear()

    def _end(self) -> None:
        self._held.release_all()
        if self._scope_id:
            with contextlib.suppress(ClusterError):
                self._cluster.ask(self._cluster.addresses(), stop, self._scope_id, self._name)
