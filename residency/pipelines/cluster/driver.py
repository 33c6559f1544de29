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
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.errors import ClusterError
from residency.core.progress import Bar
from residency.graph.nodes import Graph, Operation, Value, ValueId
from residency.graph.recording import Recording
from residency.pipelines.call import Call
from residency.pipelines.cluster.blocks import Block, Key, Stock
from residency.pipelines.cluster.counts import Counts, Report
from residency.pipelines.cluster.crew import MOST_LOSSES, WATCH_SECONDS, Cluster, LostError
from residency.pipelines.cluster.facts import learned
from residency.pipelines.cluster.files import sink_for, source_for
from residency.pipelines.cluster.forecasts import Act, cluster_plan, first_slabs
from residency.pipelines.cluster.gathering import Delivery, Gathering
from residency.pipelines.cluster.jobs import Job, Roster
from residency.pipelines.cluster.layouts import Reporter
from residency.pipelines.cluster.rounds import Round
from residency.pipelines.cluster.shifts import stop
from residency.pipelines.cluster.supplies import Sent
from residency.planner.schedule import Schedule
from residency.report.plan import Title
from residency.report.run import Run, log_line
from residency.runtime.delivery import to_the_caller
from residency.runtime.homes import Homes
from residency.runtime.store import Store
from residency.storage import boxes
from residency.storage.sharing import Shared

_POLL_SECONDS = 0.002
#: Starting again wastes the slabs that are under way, so new workers must save each this many.
_WORTH_RESHUFFLING = 2

_log = logging.getLogger("residency")
_turns: set[int] = set()
_turns_lock = threading.Lock()


class _JoinedError(Exception):
    """Ends a round, so that new workers get their share."""


def run_on_cluster(call: Call, cluster: Cluster, recording: Recording, started: float) -> Run:
    options = call.options
    bar = Bar(call.name, options.progress) if options.progress else None
    store = Store(Homes(options.host_limit, options.scratch, call.outlets, bar))
    if call.outlets is not None:
        call.outlets.begin(recording)
    with store.gate, contextlib.ExitStack() as stack:
        store.gate.on_exit(store.clear)
        driver = _Driver(call, cluster, recording, store, stack)
        result = driver.run()
    job, counts = driver.job, driver.counts
    title = Title(call.name, recording.inputs[: recording.arguments])
    gpu = job.crew.machine.gpu
    modelled = gpu is not None and gpu.modelled
    run = Run(
        result=result,
        crossings=counts.crossings,
        seconds=counts.seconds if modelled else time.perf_counter() - started,
        modelled=modelled,
        peak_device_bytes=counts.peak_device_bytes,
        plan=cluster_plan(job, driver.acts, driver.firsts, title),
        workers=counts.workers(),
    )
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", log_line(call.name, run))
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
        self._futures: dict[Key, Any] = {}
        self._shelves: set[Key] = set()
        self._stocks: dict[ValueId, Stock] = {}
        self._sent: Sent = {}
        self._done: dict[int, Operation] = {}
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
                _log.warning("%s The run goes on.", str(error).partition("\n")[0])
        self._store.host.update(self.job.recording.on_host)
        return to_the_caller(self.job.recording, self._store)

    @property
    def _workers(self) -> list[str]:
        return list(self._roster.now.seats)

    @property
    def _route(self) -> dict[str, Any]:
        """Workers on this machine are surely in reach, so data need not pass the scheduler."""
        is_direct = self._roster.now.is_here and self._cluster.client.direct_to_workers is None
        return {"asynchronous": True, "direct": is_direct or None}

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
            self._done, {*recording.on_host, *self._stocks}, ()
        )
        for op in (op for op in left.operations if not op.traits.pure and op.id in self._begun):
            raise ClusterError(
                f"A worker was lost after {op.name} ({op.source}) had been sent out. It has "
                "pure=False, so it is not run again.\nCall the pipeline again."
            ) from loss
        read = {value.id for value in left.on_host}
        self._stocks = {key: stock for key, stock in self._stocks.items() if key in read}
        self._sent = {key: block for key, block in self._sent.items() if key[0] in read}
        self._release_the_rest()
        return left

    def _carry_out(self, left: Graph) -> None:
        if self._sources is None:
            inputs = ((v, self.job.recording.on_host[v.id]) for v in left.on_host)
            found = {v.id: source_for(v.name, x, self._cluster, self._workers) for v, x in inputs}
            self._sources = {key: source for key, source in found.items() if source}
            self.job = replace(self.job, filed=set(self._sources))
        held = (self._sources, self._stocks, self._sent, self._gathering)
        with self._cluster.client.as_current():  # Only then may Dask rechunk peer to peer.
            round_ = Round(self.job, left, self._roster, *held, self._name)
        acts = [Act(round_.script, phase) for phase in round_.phases]
        firsts = first_slabs(self.job.crew, acts)
        round_.layout.parcel.packed()
        reports: dict[Key, Report] = {}
        self._shift = round_.shift
        try:
            self._submit(round_)
            self._collect(round_, reports)
        except _JoinedError:
            self._roster.is_reshuffled = True
            self._recover()
            return
        except LostError:
            self._learn(round_, reports, acts, firsts)
            raise
        for value in round_.results:
            self._gathering.finish(value)
        self._learn(round_, reports, acts, firsts)
        self._losses = 0

    def _submit(self, round_: Round) -> None:
        cluster, graph = self._cluster, round_.graph
        self.counts.expect(round_.phases)
        for key in (key for key in graph.unsent if key in round_.needed):
            data, owner = {key: np.asarray(graph.unsent[key])}, graph.owners[key]
            sending = cluster.client.scatter(data, [owner], hash=False, **self._route)
            self._futures |= cluster.wait(sending, self._workers)
        shelves = {block.key for block in round_.layout.shelves.values()} & round_.needed
        ends = (*(each.key for each in round_.deliveries), *round_.outcomes)
        keys = list({*ends, *(each.report for each in round_.reporters), *shelves - self._shelves})
        self._shelves |= shelves
        self._begun.update(part.operation.id for phase in round_.phases for part in phase.parts)
        self._gathering.submitted(round_.deliveries)
        futures = cluster.client.get(graph.finished(), keys, sync=False) if keys else ()
        self._futures |= zip(keys, futures, strict=True)
        self.counts.network += graph.network(round_.needed)
        if (bar := self._store.homes.bar) is not None:
            slabs = (each.phase for each in round_.reporters if each.slab is not None)
            bar.expect(sum(phase.nbytes // phase.slabs for phase in slabs))

    def _collect(self, round_: Round, reports: dict[Key, Report]) -> None:
        reporters, deliveries = list(round_.reporters), list(round_.deliveries)
        watched = time.monotonic()
        while reporters or deliveries:
            reporting = [each for each in reporters if self._futures[each.report].done()]
            for each, report in zip(
                reporting, self._results([r.report for r in reporting]), strict=True
            ):
                reports[each.outcome.key] = report
                reporters.remove(each)
                self._count(each, report)
            arrived = next((each for each in deliveries if self._futures[each.key].done()), None)
            if arrived is not None:
                self._receive(arrived)
                deliveries.remove(arrived)
                self._losses = 0
            elif not reporting:
                time.sleep(_POLL_SECONDS)
            if (reporters or deliveries) and time.monotonic() > watched + WATCH_SECONDS:
                self._watch(round_, reporters)
                watched = time.monotonic()

    def _results(self, keys: list[Key]) -> list[Any]:
        futures = [self._futures[key] for key in keys]
        try:
            gathering = self._cluster.client.gather(futures, **self._route) if keys else None
            return self._cluster.wait(gathering, self._workers) if gathering else []
        except LostError:
            raise
        except Exception:
            if any(future.cancelled() for future in futures):
                self._cluster.watch(self._workers)
                raise ClusterError(
                    "The cluster cancelled the run's tasks, as it does when it is restarted.\n"
                    "Call the pipeline again."
                ) from None
            self._cluster.watch(self._workers)  # Dask's own errors follow from a loss.
            raise

    def _count(self, reporter: Reporter, report: Report) -> None:
        phase, slab, outcome, _ = reporter
        self.counts.add(phase, slab, outcome.owner or "", report)
        if slab is not None and (bar := self._store.homes.bar) is not None:
            bar.advance(phase.nbytes // phase.slabs)

    def _receive(self, delivery: Delivery) -> None:
        self._gathering.receive(delivery, *self._results([delivery.key]))
        if not delivery.is_written:
            nbytes = boxes.size_of(delivery.box) * delivery.value.spec.dtype.itemsize
            self.counts.network[delivery.owner or ""] += nbytes
            self._futures.pop(delivery.key).release()

    def _watch(self, round_: Round, waiting: list[Reporter]) -> None:
        before, now = len(self._workers), len(self._cluster.watch(self._workers))
        # Slabs that move would lose what they have kept, or what they have merged so far.
        may_move = all(not (p.keeps or p.merging or p.is_whole) for p in round_.phases)
        saved = len(waiting) / before - len(waiting) / now
        if may_move and len(round_.phases) == 1 and saved >= _WORTH_RESHUFFLING:
            raise _JoinedError

    def _learn(
        self, round_: Round, reports: dict[Key, Report], acts: list[Act], firsts: list[Schedule]
    ) -> None:
        """Take in the phases that have finished."""
        unfinished = {each.phase for each in round_.reporters if each.outcome.key not in reports}
        unfinished |= {
            phase for phase in round_.phases if not any(r.phase is phase for r in round_.reporters)
        }
        found: dict[Value, Stock] = {}
        for act, first in zip(acts, firsts, strict=True):
            if act.phase not in unfinished:
                self.acts.append(act)
                self.firsts.append(first)
                self._done |= {part.operation.id: part.operation for part in act.phase.parts}
                held = (tap.value for tap in act.phase.exports if tap.value in round_.held)
                found |= {value: round_.supplies.stocks[value.id] for value in held}
        facts, stocks = learned(self.job.recording, found, reports)
        self._stocks |= stocks
        if facts:
            self.job = replace(self.job, recording=self.job.recording.revised(facts, ()))

    def _recover(self) -> None:
        """Stop the round's tasks, and find out who and what is still there."""
        cluster = self._cluster
        self._release_the_rest()
        cluster.ask(cluster.addresses(), stop, self._shift, None)
        self._roster.now = cluster.survey(
            needs_gpu=bool(self._roster.first.workers(True)) and self._uses_gpu
        )
        asking = cluster.client.scheduler.who_has(keys=list(self._futures))
        holders = cluster.wait(asking, self._workers)

        def found(block: Block) -> Block | None:
            own = [each for each in holders.get(block.key, ()) if each in self._workers]
            return (
                block._replace(owner=block.owner if block.owner in own else own[0]) if own else None
            )

        self._sent = {key: now for key, block in self._sent.items() if (now := found(block))}
        for key, stock in list(self._stocks.items()):
            outcomes = list(filter(None, map(found, stock.outcomes)))
            if len(outcomes) == len(stock.outcomes):
                self._stocks[key] = stock._replace(outcomes=outcomes)
            elif self._stocks.pop(key) and self.job.recording is not self._traced:
                self._start_again()
                return

    @property
    def _uses_gpu(self) -> bool:
        return any(placed.side == "gpu" for placed in self.job.placement)

    def _start_again(self) -> None:
        """What a guess turned out to be holds only for a result that is still there."""
        self.job = replace(self.job, recording=self._traced)
        self._gathering = Gathering(self._store, self._sink_for)
        for held in (self._stocks, self._done, self._store.host, self.acts, self.firsts):
            held.clear()

    def _release_the_rest(self) -> None:
        blocks = itertools.chain(
            self._sent.values(), *(each.outcomes for each in self._stocks.values())
        )
        for key in self._futures.keys() - self._shelves - {block.key for block in blocks}:
            self._futures.pop(key).release()
        self._sent = {key: block for key, block in self._sent.items() if block.key in self._futures}

    def _end(self) -> None:
        while self._futures:
            self._futures.popitem()[1].release()
        if self._shift:
            with contextlib.suppress(ClusterError):
                self._cluster.ask(self._cluster.addresses(), stop, self._shift, self._name)
