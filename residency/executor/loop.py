"""Running a trace here, and planning again when a guess or the memory falls short."""

from __future__ import annotations

import functools
import logging
import time
from dataclasses import replace
from typing import Any

from residency.core.copies import CopyLog
from residency.core.crossings import Crossings
from residency.core.errors import OutOfMemoryError
from residency.core.progress import Bar
from residency.core.spans import Recorder
from residency.executor.audits import guarded
from residency.executor.call import Call
from residency.executor.planning import NO_CONSTRAINTS, prepare
from residency.ir.nodes import Graph
from residency.measure.autotuner import Autotuner
from residency.measure.links import link_rate
from residency.planner.capacity import after_exhaustion, bound, subject, way_out
from residency.planner.request import MemoryConstraints, Request
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import joined
from residency.report.audit import Audit
from residency.report.plan import Plan, Title
from residency.report.profile import Profile, Timeline
from residency.report.run import Run, log_run
from residency.runtime.execution import Execution
from residency.runtime.host_budget import HostBudget
from residency.runtime.registry import holder_of, idle_bytes
from residency.trace.trace import Trace

_log = logging.getLogger("residency")
_DECLARE = 'If it uses a library that works on the host only, declare it with where="cpu".'


def run_here(call: Call, trace: Trace, started: float) -> Run:
    if not call.options.audit:
        return _run(call, trace, started, None)
    with guarded(call) as log:
        run = _run(call, trace, started, log)
    explicit = Crossings() if call.options.strategy == "unified" else run.crossings
    log.counts_pages |= run.modelled
    return replace(run, audit=Audit()._end(log, run.seconds, run.modelled, explicit))


def _run(call: Call, trace: Trace, started: float, log: CopyLog | None) -> Run:
    if trace.on_device:  # A constant may be the only one that is there.
        device = holder_of(call.options.device, list(trace.on_device.values()))
        if device != call.options.device:
            call = replace(call, options=replace(call.options, device=device))
    attempt = _Attempt(call, started, log)
    try:
        return attempt.run(trace)
    except Exception:
        # Measuring must not turn a call that works into one that fails.
        autotuner, stage = attempt.autotuner, attempt.execution.failed
        if not (autotuner and stage and trace.is_pure and (moved := autotuner.moved(stage))):
            raise
    unadvised = replace(call, advice=lambda graph, request: request)
    run = _Attempt(unadvised, started, log).run(trace)
    autotuner.keep_on_cpu(moved)
    _log.warning("%s failed on the GPU, and stays on the CPU. %s", subject(stage), _DECLARE)
    return run


class _Attempt:
    def __init__(self, call: Call, started: float, log: CopyLog | None) -> None:
        self._call, self._started, self._recorder = call, started, None
        options = call.options
        bar = Bar(call.name, options.progress) if options.progress else None
        self._budget = HostBudget(
            options.host_limit, options.scratch, call.output_targets, bar, idle_bytes
        )
        if options.profile:
            self._recorder = Recorder(started, modelled=call.machine.modelled)
        self.execution = Execution(self._budget, self._recorder, log)
        self.autotuner: Autotuner | None = None
        """That of the latest plan."""

    def run(self, trace: Trace) -> Run:
        if output_targets := self._call.output_targets:
            output_targets.begin(trace, self._budget.scratch)
        with self.execution as execution:
            result, plan, modelled = self._carry_out(trace)
        seconds = execution.modelled_seconds if modelled else time.perf_counter() - self._started
        profile = None
        if (recorder := self._recorder) is not None:
            link = functools.partial(link_rate, self._call.options.device)
            profile = Profile(
                Timeline(recorder.spans, seconds, recorder.until, modelled, link), plan
            )
        run = Run(
            result=result,
            crossings=execution.meter.crossings,
            seconds=seconds,
            modelled=modelled,
            peak_device_bytes=execution.meter.peak_bytes,
            plan=plan,
            profile=profile,
        )
        log_run(self._call.name, run)
        return run

    def _carry_out(self, trace: Trace) -> tuple[Any, Plan, bool]:
        call, execution, delivery = self._call, self.execution, self._call.delivery
        ran: list[Stage] = []
        account: Schedule | None = None
        constraints = NO_CONSTRAINTS
        while True:
            graph = trace.graph(delivery)
            left = execution.remaining(trace, graph)
            request, schedule, self.autotuner = prepare(call, trace, left, constraints, execution)
            account = schedule if account is None else joined(account, ran, schedule)
            progress = execution.run(trace, left, schedule, request.limit)
            if progress.exhausted:
                constraints = _retreat(*progress.exhausted, execution, left, request)
            elif self.autotuner and constraints is NO_CONSTRAINTS and not self._budget.uses_files:
                self.autotuner.observe(schedule, progress.seconds)
            if not (progress.exhausted or progress.observed or progress.unfit):
                break
            ran += [stage for _, stage in sorted(progress.stages.items())]
            if progress.observed:
                done = (op for stage in ran for op in stage.operations)
                trace = trace.revised(progress.observed, done)
        title = Title(call.name, trace.inputs[: trace.arguments])
        result = execution.result(trace, delivery)
        return result, Plan(title, graph, request, account), request.machine.modelled


def _retreat(
    stage: Stage, said: list[str], execution: Execution, graph: Graph, request: Request
) -> MemoryConstraints:
    """What to plan with now that a stage has run out of memory, if anything is left to try."""
    constraints = after_exhaustion(graph, stage, execution.stored_on_device(graph), request)
    if constraints is None:
        error = OutOfMemoryError(
            f"{subject(stage)} ran out of device memory, and {bound(request)}.\n"
            f"{said[0]}\n{way_out(stage, request)}"
        )
        for note in said[1:]:
            error.add_note(note)
        raise error
    _log.info("%s ran out of device memory, and is planned again.", subject(stage))
    return constraints
