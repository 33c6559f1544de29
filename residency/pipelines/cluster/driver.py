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

from residency.core.errors import ClusterError
from residency.core.locks import lasting_lock
from residency.core.progress import Bar
from residency.graph.nodes import Graph, Value, ValueId
from residency.graph.recording import Recording
from residency.io.sharing import Shared
from residency.pipelines.call import Call
from residency.pipelines.cluster.blocks import Stock
from residency.pipelines.cluster.counts import Counts
from residency.pipelines.cluster.crew import MOST_LOSSES, Cluster, LostError
from residency.pipelines.cluster.facts import learned
from residency.pipelines.cluster.files import sink_for, source_for
from residency.pipelines.cluster.forecasts import Act, check_host, cluster_plan, first_slabs
from residency.pipelines.cluster.gathering import Gathering
from residency.pipelines.cluster.holdings import Holdings
from residency.pipelines.cluster.jobs import Job, Roster
from residency.pipelines.cluster.rounds import Round
from residency.pipelines.cluster.shifts import stop
from residency.pipelines.cluster.watches import Watch
from residency.planner.schedule import Schedule
from residency.report.audit import Audit
from residency.report.plan import Title
from residency.report.run import Run, log_run
from residency.runtime.delivery import to_the_caller
from residency.runtime.homes import Homes
from residency.runtime.store import Store

_log = logging.getLogger("residency")
_turns: set[int] = set()
_turns_lock = lasting_lock()


def run_on_cluster(call: Call, cluster: Cluster, recording: Recording, started: float) -> Run:
    options = call.options
    bar = Bar(call.name, options.progress) if options.progress else None
    store = Store(Homes(options.host_limit, options.scratch, call.outlets, bar))
    if call.outlets is not None:
        call.outlets.begin(recording, store.homes.scratch)
    with store.gate, contextlib.ExitStack() as stack:
        store.gate.on_exit(store.clear)
        driver = _Driver(call, cluster, recording, store, stack)
        result = driver.run()
    job, counts = driver.job, driver.counts
    title = Title(call.name, recording.inputs[: recording.arguments])
    modelled = job.crew.machine.modelled
    seconds = counts.seconds if modelled else time.perf_counter() - started
    plan = cluster_plan(job, driver.acts, driver.firsts, title)
    workers = counts.workers(plan, seconds)
    profiles = (worker.profile for worker in workers.values() if worker.profile)
    run = Run(
        result=result,
        crossings=counts.crossings,
        seconds=seconds,
        modelled=modelled,
        peak_device_bytes=counts.peak_device_bytes,
        plan=plan,
        workers=workers,
        profile=max(profiles, key=lambda profile: profile._busy, default=None),
        audit=Audit()._end(counts.log, seconds, modelled, counts.crossings)
        if options.audit
        else None,
    )
    log_run(call.name, run)
    return run


@contextlib.contextmanager
def _turn() -> Iterator[int]:
    with _turns_lock:
        _turns.add(turn := next(n for n in itertools.count() if n not in _turns))
    try:
        yield turn
    finally:
        _turns.discard(turn)


class _Driver:
    def __init__(
        self,
        call: Call,
        cluster: Cluster,
        recording: Recording,
        store: Store,
        stack: contextlib.ExitStack,
    ) -> None:
        self.job = Job(call, recording, cluster.crew)
        self.counts = Counts()
        self.acts: list[Act] = []
        self.firsts: list[Schedule] = []
        self._cluster, self._store, self._stack, self._traced = cluster, store, stack, recording
        self._name, self._shift = uuid.uuid4().hex, ""
        self._roster = Roster(cluster.crew, stack.enter_context(_turn()))
        self._gathering = Gathering(store, self._sink_for)
        self._sources: dict[ValueId, Shared] | None = None
        self._held = Holdings()
        self._done: set[int] = set()
        self._begun: set[int] = set()
        self._losses = 0
        stack.callback(self._end)

    def run(self) -> Any:
        loss: LostError | None = None
        while True:
            try:
                if loss is not None:
                    self._recover()
                left = self._left(loss)
                if not (left.steps or left.results):
                    break
                loss = None
                self._carry_out(left)
            except LostError as error:
                loss, self._losses = error, self._losses + 1
                if self._losses > MOST_LOSSES:
                    raise
                _log.warning(
                    "%s The rest of the run is planned again.", str(error).partition("\n")[0]
                )
        self._store.host.update(self.job.recording.on_host)
        return to_the_caller(self.job.recording, self._store)

    @property
    def _workers(self) -> list[str]:
        return list(self._roster.now.seats)

    def _sink_for(self, sink: Any) -> Shared | None:
        return sink_for(sink, self._cluster, self._workers, self._stack)

    def _left(self, loss: LostError | None) -> Graph:
        recording, homes = self.job.recording, self._store.homes
        graph, finished = recording.graph(), self._gathering.finished
        if homes.outlets is not None:
            homes.outlets.bind(recording)
        homes.expect(recording, graph, self._store.host)
        results = tuple(v for v in graph.results if v.id[0] >= 0 and v.id not in finished)
        left = replace(graph, results=results).remainder(
            self._done, {*recording.on_host, *self._held.stocks}, ()
        )
        for op in (op for op in left.operations if not op.traits.pure and op.id in self._begun):
            raise ClusterError(
                f"A worker was lost after {op.name} ({op.source}) had been sent out. It has "
                "pure=False, so it is not run again.\nCall the pipeline again."
            ) from loss
        self._held.keep_only({value.id for value in left.on_host})
        return left

    def _carry_out(self, left: Graph) -> None:
        cluster, held, gathering = self._cluster, self._held, self._gathering
        if self._sources is None:
            inputs = ((v, self.job.recording.on_host[v.id]) for v in left.on_host)
            found = {v.id: source_for(v.name, x, cluster, self._workers) for v, x in inputs}
            self._sources = {key: source for key, source in found.items() if source}
            self.job = replace(self.job, filed=set(self._sources))
        with cluster.client.as_current():  # Only then may Dask rechunk peer to peer.
            round_ = Round(self.job, left, self._roster, self._sources, held, gathering, self._name)
        acts = [Act(round_.script, phase) for phase in round_.phases]
        firsts = first_slabs(self.job.crew, acts)
        for act, first in zip(acts, firsts, strict=True):
            if act.phase.is_whole:
                check_host(
                    act, first, self._roster.now.seats[self._roster.worker(act.phase, 0)].memory
                )
        round_.brief.script.seal()
        assert round_.reporters or round_.results
        bar, self._shift = self._store.homes.bar, round_.shift
        watch = Watch(round_, cluster, self._roster.now, held, gathering, self.counts, bar)
        try:
            watch.send()
            self._begun.update(part.operation.id for act in acts for part in act.phase.parts)
            is_done = watch.follow()
        except LostError:
            self._learn(watch, acts, firsts)
            raise
        if not is_done:
            self._roster.is_reshuffled = True
            self._recover()
            return
        for value in round_.results:
            gathering.finish(value)
        self._learn(watch, acts, firsts)

    def _learn(self, watch: Watch, acts: list[Act], firsts: list[Schedule]) -> None:
        """Take in the phases that have finished."""
        found: dict[Value, Stock] = {}
        for act, first in zip(acts, firsts, strict=True):
            if watch.has_finished(act.phase):
                self.acts.append(act)
                self.firsts.append(first)
                self._done |= {part.operation.id for part in act.phase.parts}
                held = (tap.value for tap in act.phase.exports if tap.value in watch.round.held)
                found |= {value: watch.round.supplies.stocks[value.id] for value in held}
        if watch.has_delivered:
            self._losses = 0
        facts, stocks = learned(self.job.recording, found, watch.reports)
        self._held.stocks |= stocks
        if facts:
            self.job = replace(self.job, recording=self.job.recording.revised(facts, ()))

    def _recover(self) -> None:
        """Stop the round's tasks, and find out who and what is still there."""
        cluster, held = self._cluster, self._held
        held.release_tasks()
        cluster.ask(cluster.addresses(), stop, self._shift, None)
        needs_gpu = any(placed.side == "gpu" for placed in self.job.placement)
        self._roster.now = cluster.survey(needs_gpu=needs_gpu)
        asking = cluster.client.scheduler.who_has(keys=list(held.futures))
        is_whole = held.locate(cluster.wait(asking, self._workers))
        if not is_whole and self.job.recording is not self._traced:
            # What a guess turned out to be holds only for a result that is still there.
            self.job = replace(self.job, recording=self._traced)
            self._gathering = Gathering(self._store, self._sink_for)
            for each in (held.stocks, self._done, self._store.host, self.acts, self.firsts):
                each.clear()

    def _end(self) -> None:
        self._held.release_all()
        if self._shift:
            with contextlib.suppress(ClusterError):
                self._cluster.ask(self._cluster.addresses(), stop, self._shift, self._name)
