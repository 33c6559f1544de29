"""Sending a round out, and taking in its counts and results as they come."""

from __future__ import annotations

import queue
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from residency.core.errors import ClusterError
from residency.core.progress import Bar
from residency.distributed.blocks import Key
from residency.distributed.cluster import WATCH_SECONDS, Cluster, LostError, WorkerPool
from residency.distributed.counts import Counts, Report
from residency.distributed.futures import Futures
from residency.distributed.phase_tasks import Reporter
from residency.distributed.results import Delivery, ResultCollector
from residency.distributed.submission import Submission
from residency.io.boxes import size_of
from residency.planner.phases import Phase

#: Starting again wastes the slabs that are under way, so new workers must save each this many.
_WORTH_RESHUFFLING = 2
#: Dask pauses a worker that is short of memory, for ever if it has nothing to spill.
_LONGEST_PAUSE = 60.0
_PAUSE_CHECKS = 12


@dataclass
class Waiter:
    submission: Submission
    cluster: Cluster
    pool: WorkerPool
    held: Futures
    collector: ResultCollector
    counts: Counts
    bar: Bar | None
    reports: dict[Key, Report] = field(default_factory=dict)
    """By the key of the outcome."""
    has_delivered: bool = False

    def __post_init__(self) -> None:
        graph, client = self.submission.graph, self.cluster.client
        # An idle worker may leave, as it does from an adaptive cluster.
        owners = [
            *map(graph.owners.get, self.submission.needed),
            *(b.owner for b in self.held.blocks),
        ]
        self._workers = set(filter(None, owners))
        self._paused: Counter[str] = Counter()
        self._asked = time.monotonic()
        # Workers on this machine are surely in reach, so data need not pass the scheduler.
        is_direct = self.pool.is_here and client.direct_to_workers is None
        self._route = {"asynchronous": True, "direct": is_direct or None}

    def send(self) -> None:
        submission, client, held = self.submission, self.cluster.client, self.held
        graph = submission.graph
        self.counts.expect(submission.phases)
        for key in (key for key in graph.unsent if key in submission.needed):
            data, owner = {key: np.asarray(graph.unsent[key])}, graph.owners[key]
            sending = client.scatter(data, [owner], hash=False, **self._route)
            held.futures |= self.cluster.wait(sending, self._workers)
        caches = {block.key for block in submission.layout.caches.values()} & submission.needed
        ends = (*(each.key for each in submission.deliveries), *submission.outcomes)
        keys = list({*ends, *(each.report for each in submission.reporters), *caches - held.caches})
        held.caches |= caches
        self.collector.submitted(submission.deliveries)
        futures = client.get(graph.finished(), keys, sync=False) if keys else ()
        held.futures |= zip(keys, futures, strict=True)
        self.counts.network += graph.network(submission.needed)
        if self.bar is not None:
            slabs = (each.phase for each in submission.reporters if each.slab is not None)
            self.bar.expect(sum(phase.nbytes // phase.slabs for phase in slabs))

    def follow(self) -> bool:
        """False if it is better to stop, and to give new workers their share."""
        reporters = {each.report: each for each in self.submission.reporters}
        deliveries = {each.key: each for each in self.submission.deliveries}
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for key in (*reporters, *deliveries):
            self.held.futures[key].add_done_callback(done.put)
        watched = time.monotonic()
        while reporters or deliveries:
            keys = [future.key for future in _taken(done)]
            self._count([reporters.pop(key) for key in keys if key in reporters])
            for key in filter(deliveries.__contains__, keys):
                self._receive(deliveries.pop(key))
            if (reporters or deliveries) and time.monotonic() > watched + WATCH_SECONDS:
                if self._is_worth_moving(len(reporters), self.cluster.watch(self._workers)):
                    return False
                self._check_pauses()
                watched = time.monotonic()
        return True

    def has_finished(self, phase: Phase) -> bool:
        own = [each.outcome.key for each in self.submission.reporters if each.phase is phase]
        return bool(own) and all(key in self.reports for key in own)

    def _is_worth_moving(self, waiting: int, present: set[str]) -> bool:
        """Slabs that move would lose what they have kept, or merged so far."""
        phases = self.submission.phases
        may_move = len(phases) == 1 and not (phases[0].keeps or phases[0].merging)
        saved = waiting / len(self.pool.assignments) - waiting / max(len(present), 1)
        return may_move and saved >= _WORTH_RESHUFFLING

    def _check_pauses(self) -> None:
        if time.monotonic() < self._asked + _LONGEST_PAUSE / _PAUSE_CHECKS:
            return
        answers, self._asked = self.cluster.ask(self._workers, _is_stalled), time.monotonic()
        stalled = (address for address, answer in answers.items() if answer is True)
        self._paused = Counter({address: self._paused[address] + 1 for address in stalled})
        for address in (each for each, times in self._paused.items() if times >= _PAUSE_CHECKS):
            raise ClusterError(
                f"The worker {address} has been paused for {_LONGEST_PAUSE:.0f} s, because its "
                "host memory is nearly full.\nGive the workers a higher memory_limit, or fewer "
                "threads. client.restart() frees what they hold."
            )

    def _count(self, reporters: list[Reporter]) -> None:
        reports = self._results([each.report for each in reporters]) if reporters else []
        for (phase, slab, outcome, _), report in zip(reporters, reports, strict=True):
            self.reports[outcome.key] = report
            self.counts.add(phase, slab, outcome.owner or "", report)
            if slab is not None and self.bar is not None:
                self.bar.advance(phase.nbytes // phase.slabs)

    def _receive(self, delivery: Delivery) -> None:
        self.collector.receive(delivery, *self._results([delivery.key]))
        self.has_delivered = True
        if not delivery.is_written:
            nbytes = size_of(delivery.box) * delivery.value.spec.dtype.itemsize
            self.counts.network[delivery.owner or ""] += nbytes
            self.held.futures.pop(delivery.key).release()

    def _results(self, keys: list[Key]) -> list[Any]:
        cluster, futures = self.cluster, [self.held.futures[key] for key in keys]
        try:
            results: list[Any] = cluster.wait(
                cluster.client.gather(futures, **self._route), self._workers
            )
        except LostError:
            raise
        except Exception:
            cluster.watch(self._workers)  # Dask's own errors may follow from a loss.
            if not any(future.cancelled() for future in futures):
                raise
            raise ClusterError(
                "The cluster cancelled the run's tasks, as it does when it is restarted.\n"
                "Call the pipeline again."
            ) from None
        return results


def _taken(done: queue.SimpleQueue[Any]) -> list[Any]:
    """All that is there, or else what comes before the workers must be watched again."""
    try:
        return [done.get(timeout=WATCH_SECONDS), *(done.get() for _ in range(done.qsize()))]
    except queue.Empty:
        return []


def _is_stalled(dask_worker: Any) -> bool:
    return dask_worker.status.name == "paused" and not dask_worker.state.executing_count
