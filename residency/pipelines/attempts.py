"""Running a recording here, and planning again when a guess or the memory falls short."""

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
from residency.graph.nodes import Graph
from residency.graph.recording import Recording
from residency.measure.ledger import Ledger
from residency.measure.links import link_rate
from residency.pipelines.audits import guarded
from residency.pipelines.call import Call
from residency.pipelines.planning import NO_SETBACKS, prepare
from residency.planner.capacity import after_exhaustion, bound, subject, way_out
from residency.planner.request import Request, Setbacks
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import joined
from residency.report.audit import Audit
from residency.report.plan import Plan, Title
from residency.report.profile import Profile, Timeline
from residency.report.run import Run, log_run
from residency.runtime.execution import Execution
from residency.runtime.homes import Homes
from residency.runtime.registry import holder_of, idle_bytes

_log = logging.getLogger("residency")
_DECLARE = 'If it uses a library that works on the host only, declare it with where="cpu".'


def run_here(call: Call, recording: Recording, started: float) -> Run:
    if not call.options.audit:
        return _run(call, recording, started, None)
    with guarded(call) as log:
        run = _run(call, recording, started, log)
    explicit = Crossings() if call.options.strategy == "unified" else run.crossings
    log.counts_pages |= run.modelled
    return replace(run, audit=Audit()._end(log, run.seconds, run.modelled, explicit))


def _run(call: Call, recording: Recording, started: float, log: CopyLog | None) -> Run:
    if recording.on_device:  # A constant may be the only one that is there.
        device = holder_of(call.options.device, list(recording.on_device.values()))
        if device != call.options.device:
            call = replace(call, options=replace(call.options, device=device))
    attempt = _Attempt(call, started, log)
    try:
        return attempt.run(recording)
    except Exception:
        # Measuring must not turn a call that works into one that fails.
        ledger, stage = attempt.ledger, attempt.execution.failed
        if not (ledger and stage and recording.is_pure and (moved := ledger.moved(stage))):
            raise
    unadvised = replace(call, advice=lambda graph, request: request)
    run = _Attempt(unadvised, started, log).run(recording)
    ledger.keep_on_cpu(moved)
    _log.warning("%s failed on the GPU, and stays on the CPU. %s", subject(stage), _DECLARE)
    return run


class _Attempt:
    def __init__(self, call: Call, started: float, log: CopyLog | None) -> None:
        self._call, self._started, self._recorder = call, started, None
        options = call.options
        bar = Bar(call.name, options.progress) if options.progress else None
        self._homes = Homes(options.host_limit, options.scratch, call.outlets, bar, idle_bytes)
        if options.profile:
            self._recorder = Recorder(started, modelled=call.machine.modelled)
        self.execution = Execution(self._homes, self._recorder, log)
        self.ledger: Ledger | None = None
        """That of the latest plan."""

    def run(self, recording: Recording) -> Run:
        if outlets := self._call.outlets:
            outlets.begin(recording, self._homes.scratch)
        with self.execution as execution:
            result, plan, modelled = self._carry_out(recording)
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

    def _carry_out(self, recording: Recording) -> tuple[Any, Plan, bool]:
        call, execution, delivery = self._call, self.execution, self._call.delivery
        ran: list[Stage] = []
        account: Schedule | None = None
        setbacks = NO_SETBACKS
        while True:
            graph = recording.graph(delivery)
            left = execution.remaining(recording, graph)
            request, schedule, self.ledger = prepare(call, recording, left, setbacks, execution)
            account = schedule if account is None else joined(account, ran, schedule)
            progress = execution.run(recording, left, schedule, request.limit)
            if progress.exhausted:
                setbacks = _retreat(*progress.exhausted, execution, left, request)
            elif self.ledger and setbacks is NO_SETBACKS and not self._homes.uses_files:
                self.ledger.observe(schedule, progress.seconds)
            if not (progress.exhausted or progress.facts or progress.unfit):
                break
            ran += [stage for _, stage in sorted(progress.stages.items())]
            if progress.facts:
                done = (op for stage in ran for op in stage.operations)
                recording = recording.revised(progress.facts, done)
        title = Title(call.name, recording.inputs[: recording.arguments])
        result = execution.result(recording, delivery)
        return result, Plan(title, graph, request, account), request.machine.modelled


def _retreat(
    stage: Stage, said: list[str], execution: Execution, graph: Graph, request: Request
) -> Setbacks:
    """What to plan with now that a stage has run out of memory, if anything is left to try."""
    setbacks = after_exhaustion(graph, stage, execution.stored_on_device(graph), request)
    if setbacks is None:
        error = OutOfMemoryError(
            f"{subject(stage)} ran out of device memory, and {bound(request)}.\n"
            f"{said[0]}\n{way_out(stage, request)}"
        )
        for note in said[1:]:
            error.add_note(note)
        raise error
    _log.info("%s ran out of device memory, and is planned again.", subject(stage))
    return setbacks
