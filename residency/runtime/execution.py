"""A schedule as a Dask task graph, with one task for each stage.

Chunks are not tasks: one takes about as long as Dask needs to schedule it. Tasks pass arrays
through the run's store, and return only whether their results were as planned. A lone stage, or a
brief chain of them, has nothing to schedule, and runs on the caller's thread.
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from traceback import clear_frames, walk_tb
from types import TracebackType
from typing import Any, Self

import dask.threaded
from dask.task_spec import Task, TaskRef

from residency.core import spans
from residency.core.buffer_cache import BufferCache
from residency.core.copies import CopyLog, copy_log
from residency.core.costs import Side
from residency.core.locks import lasting_lock
from residency.core.spans import Recorder, Span
from residency.devices.protocol import DeviceArray, Meter, Session
from residency.io.regions import is_from_storage
from residency.ir.nodes import Graph, Value, ValueId, distinct
from residency.planner.schedule import Schedule, Stage
from residency.runtime.conveyor import Conveyor
from residency.runtime.delivery import on_the_device, to_the_caller
from residency.runtime.device_context import DeviceContext
from residency.runtime.host import run_on_host
from residency.runtime.host_budget import HostBudget
from residency.runtime.on_device import DeviceStage, transfers_for
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.threads import (
    CancelledError,
    interruptible,
    raise_first,
    scheduler_pool,
    task_pool,
)
from residency.trace.outcome import Observed, Outcome
from residency.trace.trace import Trace

#: Handing a few stages to Dask's threads takes about a twentieth of this.
_BRIEF = 0.02
#: Pages take no room until they are touched, so two runs could each ask for all that is free.
_ONE_MANAGED_RUN = lasting_lock()


@dataclass(slots=True)
class Progress:
    """What came of running one schedule."""

    stages: dict[int, Stage] = field(default_factory=dict)
    """Those that ran, by position. A stage that depends on a wrong guess does not."""
    seconds: dict[int, float] = field(default_factory=dict)
    """What each of those took, by the clock."""
    observed: dict[int, Observed] = field(default_factory=dict)
    """The real results of the operations that were guessed wrongly."""
    exhausted: tuple[Stage, list[str]] | None = None
    """A stage that ran out of memory and left nothing behind, with the error's text and notes."""
    failed: Stage | None = None
    """A stage that raised with operations on trial, and left nothing behind."""
    unfit: bool = False
    """Whether a stage was held back: the guesses before it were right, so it is too large."""


class Execution:
    """One run, with a `with` block for each of its traces.

    Leaving the block stops its work, and only then frees its memory.
    """

    def __init__(
        self, budget: HostBudget, recorder: Recorder | None = None, log: CopyLog | None = None
    ) -> None:
        """`recorder` gets the run's spans, and `log` its copies."""
        self._budget, self._recorder, self._log = budget, recorder, log
        self.meter = Meter()
        self._lock = threading.Lock()
        self._host_seconds = 0.0

    def __enter__(self) -> Self:
        self._store = store = Store(self._budget, self.meter)
        if self._recorder is not None and not self._recorder.modelled:
            store.scope.set(spans.recorder, self._recorder)
        if self._log is not None:
            store.scope.set(copy_log, self._log)
        store.scope.on_exit(store.clear)
        self._on_device: tuple[DeviceContext, Session] | None = None
        self._borrowed: dict[ValueId, DeviceArray] = {}
        self._done: list[Stage] = []
        self._has_issued = False
        self.managed_room: int | None = None
        """What the card had free when a run in managed memory began."""
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        try:
            self._store.scope.__exit__()
        finally:
            self._borrowed = {}  # Even a cleared frame of a traceback keeps its closure.
            if traceback is not None:
                _forget_locals(traceback)

    @property
    def modelled_seconds(self) -> float:
        """The time on a simulated device, with the host's stages at their estimates."""
        return self.meter.modelled_seconds + self._host_seconds

    def use(
        self, context: DeviceContext, limit: int | None = None, *, managed: bool = False
    ) -> None:
        """Hold this device for the rest of the run, and at most so much of its memory."""
        if self._on_device is None:
            if managed:
                self._store.scope.hold(_ONE_MANAGED_RUN)
            self._store.scope.hold(context.lock)
            self.managed_room = context.device.managed.free_bytes() if managed else None
            self._on_device = context, context.device.session(self.meter, managed=managed)
        self.meter.limit = min(
            (n for n in (limit, self.managed_room) if n is not None), default=None
        )

    def stored_on_device(self, graph: Graph) -> list[Value]:
        values = (value for op in graph.operations for value in (*op.inputs, *op.outputs))
        return distinct(
            value for value in (*values, *graph.kept) if value.id in self._store.buffers.whole
        )

    def remaining(self, trace: Trace, graph: Graph) -> Graph:
        """Take on a trace, or its revision, and give the part of its graph still to run."""
        store = self._store
        store.bodies, store.lowered = trace.bodies, trace.program.lowered
        store.states = trace.states
        self._borrowed, output_targets = trace.on_device, store.budget.output_targets
        store.host.update(trace.on_host)
        store.buffers.whole.update(self._borrowed)
        if trace.earlier is not None:
            read = (*graph.on_device, *(prefix.value for prefix in graph.prefixes))
            store.buffers.fill(trace.buffers, ((value.id, value.id) for value in read))
            trace.buffers.clear()
        if output_targets is not None:
            output_targets.bind(trace)
        if self._done:
            done = {op.id for stage in self._done for op in stage.operations}
            finished = output_targets.finished() if output_targets else ()
            results = tuple(value for value in graph.results if value.id not in finished)
            graph = replace(graph, results=results).remainder(done, store.host, store.buffers.whole)
            store.host = {value.id: store.host[value.id] for value in graph.on_host}
            store.buffers.whole = {
                value.id: store.buffers.whole[value.id] for value in graph.on_device
            }
        store.budget.expect(trace, graph, store.host)
        return graph

    def run(
        self,
        trace: Trace,
        graph: Graph,
        schedule: Schedule,
        limit: int | None,
        on_trial: Callable[[Stage], Collection[int]] = lambda stage: (),
    ) -> Progress:
        """A stage on the GPU that has operations `on_trial` may fail without ending the run."""
        self._limit, self._on_trial = limit, on_trial
        stages, progress, budget = schedule.stages, Progress(), self._store.budget
        budget.follow(trace, schedule, self._store.host)
        if prefixes := self._store.buffers.slices:
            for key in prefixes.keys() - {prefix.value.id for prefix in schedule.inherited}:
                del prefixes[key]
        if budget.bar is not None:
            budget.bar.expect(sum(stage.bytes_per_chunk * stage.count for stage in stages))
        self._host_readers: dict[ValueId, int] = {}
        if len(stages) > 1:
            read = [access.value for stage in stages for access in stage.host_reads]
            self._host_readers = Counter(value.id for value in (*read, *graph.results, *graph.kept))
        if len(stages) > 1 and not (schedule.is_chain and schedule.seconds < _BRIEF):
            self._run_as_tasks(stages, progress)
        else:
            for position, stage in enumerate(stages):
                if not self._store.scope.call(self._run_stage, position, stage, progress):
                    break
        self._done += progress.stages.values()
        return progress

    def outcome(self, trace: Trace, graph: Graph) -> Outcome:
        store = self._store
        buffers: BufferCache[ValueId] = BufferCache()
        host = {value.id: store.host[value.id] for value in graph.kept if value.id in store.host}
        result = self._result(trace, graph.delivery)
        buffers.fill(store.buffers, ((value.id, value.id) for value in graph.kept))
        return Outcome(result, trace.kept, host, buffers, trace, store.pieces)

    def _result(self, trace: Trace, side: Side) -> Any:
        """The pipeline's result, in which no array shares storage with an input or another."""
        if side == "cpu":
            return to_the_caller(trace, self._store)
        assert self._on_device is not None
        context, session = self._on_device
        store, device = self._store, context.device

        def copied(array: DeviceArray) -> DeviceArray:
            with session.visiting():
                try:
                    return array.copy(order="C")
                finally:
                    device.compute.synchronize()

        return on_the_device(
            trace.result, store.buffers.whole, self._borrowed.values(), device, copied
        )

    def _run_as_tasks(self, stages: tuple[Stage, ...], progress: Progress) -> None:
        scope, token = self._store.scope, uuid.uuid4().hex
        names = [stage.steps[-1] if stage.steps else "copy" for stage in stages]
        keys = [f"{name}-{token}-{position}" for position, name in enumerate(names)]
        failures: dict[int, BaseException] = {}

        def task(at: int, *ready: bool) -> bool:
            try:
                return all(ready) and scope.admit(self._run_stage, at, stages[at], progress)
            except BaseException as error:  # Dask would raise it while other tasks still run.
                failures[at] = error
                scope.cancel()
                return False

        tasks = {
            key: Task(key, task, position, *(TaskRef(keys[before]) for before in stage.after))
            for position, (key, stage) in enumerate(zip(keys, stages, strict=True))
        }
        scope.shield()
        interruptible(scheduler_pool().submit(dask.threaded.get, tasks, keys, pool=task_pool()))
        raise_first(failures)

    def _run_stage(self, position: int, stage: Stage, progress: Progress) -> bool:
        """Run a stage, and tell whether those that follow it can run as planned."""
        store = self._store
        over = self._limit is not None and stage.peak_bytes > self._limit
        if over and not any(op.traits.dynamic for op in stage.operations):
            progress.unfit = True
            return False
        started = time.perf_counter()
        observed = (
            run_on_host(stage, store) if stage.side == "cpu" else self._convey(stage, progress)
        )
        if observed is None:
            return False
        with self._lock:
            progress.seconds[position] = time.perf_counter() - started
            progress.stages[position] = _as_it_ran(stage, observed) if observed else stage
            progress.observed.update(observed)
            if stage.side == "cpu":
                self._model_on_host(stage)
            for value in [a.value for a in stage.host_reads] if self._host_readers else ():
                self._host_readers[value.id] -= 1
                if not self._host_readers[value.id] and not observed:
                    del store.host[value.id]
        return not observed

    def _model_on_host(self, stage: Stage) -> None:
        start = self.modelled_seconds
        self._host_seconds += stage.forecast.seconds
        if self._recorder is not None and self._recorder.modelled:
            self._recorder.add(Span("CPU kernel", "CPU", stage.title, start, self.modelled_seconds))

    def _convey(self, stage: Stage, progress: Progress) -> dict[int, Observed] | None:
        """Run a stage on the device. None if it must be planned again."""
        assert self._on_device is not None
        context, session = self._on_device
        store = self._store

        def attempt() -> dict[int, Observed] | None:
            before = set(store.buffers.whole)
            store.meter.begin_stage()
            watch = Stopwatch(context.device, self._recorder, self.modelled_seconds)
            try:
                with context.device.named(f"stage {stage.title}"):
                    return DeviceStage(stage, store, context, watch).run()
            except MemoryError as error:
                if type(error).__module__.startswith("numpy") or is_from_storage(error):
                    raise  # It is the host that is full.
                progress.exhausted = stage, [str(error), *getattr(error, "__notes__", ())]
                clear_frames(error.__traceback__)
            except Exception as error:
                is_its_own = not (isinstance(error, CancelledError) or is_from_storage(error))
                culprit, store.failed_kernel = store.failed_kernel, None
                on_trial = self._on_trial(stage) if is_its_own else ()
                if not on_trial or culprit not in (None, *on_trial):
                    raise
                progress.failed = stage
                clear_frames(error.__traceback__)
            finally:
                watch.read()
            store.meter.interrupt_stage()
            for key in set(store.buffers.whole) - before:
                del store.buffers.whole[key]
            return None

        # Only the issuing thread can drop the FFT plans that an earlier stage has left there.
        if not stage.is_opaque and (stage.count == 1 or not self._has_issued):
            has_helpers = transfers_for(stage, context) is Conveyor
            return context.visit(store.scope, session, attempt, aside=has_helpers)
        self._has_issued = True
        return context.issue(store.scope, session, attempt, work=stage)


def _as_it_ran(stage: Stage, observed: dict[int, Observed]) -> Stage:
    """A result that was guessed wrongly did not come down."""
    made = (
        d
        for d in stage.downloads
        if d.access.value.id[0] not in observed or d.access in stage.ragged
    )
    return replace(stage, downloads=tuple(made))


def _forget_locals(traceback: TracebackType) -> None:
    """Empty the runtime's frames in a traceback, and leave the user's for debugging.

    They hold arrays, and futures that point back at the exception. That cycle would keep a failed
    run's device memory until the next garbage collection.
    """
    for frame, _ in walk_tb(traceback):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("residency", "concurrent"):
            with contextlib.suppress(RuntimeError):  # The frame is still running.
                frame.clear()
