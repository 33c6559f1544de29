"""A run on this machine."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from residency.checks.sides import side_fault
from residency.core.crossings import Crossings
from residency.core.errors import OutOfMemoryError
from residency.core.spans import Recorder
from residency.executor.audits import guarded, new_log
from residency.executor.call import Call
from residency.executor.loop import Runner
from residency.executor.planning import prepare
from residency.ir.calls import Body
from residency.ir.nodes import Graph
from residency.measure.autotuner import Autotuner
from residency.measure.links import link_rate
from residency.planner.capacity import after_exhaustion, bound, subject, way_out
from residency.planner.request import NO_CONSTRAINTS, MemoryConstraints
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import joined
from residency.report.audit import Audit
from residency.report.plan import Plan, Title
from residency.report.profile import Profile, Timeline
from residency.report.run import Run
from residency.runtime.execution import Execution
from residency.runtime.registry import holder_of, unasked_machine
from residency.trace.outcome import Outcome
from residency.trace.revision import moved_to_cpu, revised
from residency.trace.trace import Trace

_log = logging.getLogger("residency")
_DECLARE = 'If it uses a library that works on the host only, declare it with where="cpu".'


class LocalRunner(Runner):
    def __init__(self, call: Call, started: float) -> None:
        super().__init__(call, started)
        options = call.options
        self._recorder = None
        if options.profile:
            machine = unasked_machine(options.device) or call.machine
            self._recorder = Recorder(started, modelled=machine.modelled)
        self._log = new_log() if options.audit else None
        self._execution = Execution(self._budget, self._recorder, self._log)

    def _running(self, trace: Trace) -> contextlib.AbstractContextManager[object]:
        call = self._call
        if trace.on_device:  # A constant may be the only one that is there.
            device = holder_of(call.options.device, list(trace.on_device.values()))
            self._call = replace(call, options=replace(call.options, device=device))
        self._ran: list[Stage] = []
        self._schedule: Schedule | None = None
        self._constraints = NO_CONSTRAINTS
        self._misplaced: list[tuple[Autotuner, Stage]] = []
        return self._execution if self._log is None else self._audited()

    @contextlib.contextmanager
    def _audited(self) -> Iterator[None]:
        assert self._log is not None
        with guarded(self._call, self._log), self._execution:
            yield

    def _advance(self, trace: Trace) -> Trace | None:
        call, execution, constraints = self._call, self._execution, self._constraints
        self._graph = trace.graph(call.delivery if self._is_last else "cpu")
        left = execution.remaining(trace, self._graph)
        self._request, schedule, autotuner = prepare(call, trace, left, constraints, execution)
        so_far = self._schedule
        self._schedule = schedule if so_far is None else joined(so_far, self._ran, schedule)
        on_trial = functools.partial(_on_trial, trace.bodies, autotuner)
        progress = execution.run(trace, left, schedule, self._request.limit, on_trial)
        if progress.exhausted:
            self._constraints = self._retreat(*progress.exhausted, left)
        elif autotuner and constraints is NO_CONSTRAINTS and not self._budget.uses_files:
            autotuner.observe(schedule, progress.seconds)
        if not (progress.exhausted or progress.observed or progress.unfit or progress.failed):
            return None
        self._ran += [stage for _, stage in sorted(progress.stages.items())]
        if progress.failed:
            self._misplaced += [(autotuner, progress.failed)] if autotuner else []
            trace = moved_to_cpu(trace, on_trial(progress.failed))
        if progress.observed:
            done = (op for stage in self._ran for op in stage.operations)
            trace = revised(trace, progress.observed, done)
        return trace

    def _retreat(self, stage: Stage, said: list[str], left: Graph) -> MemoryConstraints:
        """What to plan with now that a stage has run out of memory, if anything is left to try."""
        request, stored = self._request, self._execution.stored_on_device(left)
        if (constraints := after_exhaustion(left, stage, stored, request)) is None:
            error = OutOfMemoryError(
                f"{subject(stage)} ran out of device memory, and {bound(request)}.\n"
                f"{said[0]}\n{way_out(stage, request)}"
            )
            for note in said[1:]:
                error.add_note(note)
            raise error
        _log.info("%s ran out of device memory, and is planned again.", subject(stage))
        return constraints

    def _plan(self, title: Title) -> Plan:
        assert self._schedule is not None
        return Plan(title, self._graph, self._request, self._schedule)

    def _outcome(self, trace: Trace) -> Outcome:
        for autotuner, stage in self._misplaced:
            if moved := autotuner.moved(stage):
                autotuner.keep_on_cpu(moved)
                _log.warning(
                    "%s failed on the GPU, and stays on the CPU. %s", subject(stage), _DECLARE
                )
        return self._execution.outcome(trace, self._graph)

    def _account(self, result: Any, plan: Plan) -> Run:
        execution, options = self._execution, self._call.options
        modelled, crossings = self._request.machine.modelled, execution.meter.crossings
        seconds = execution.modelled_seconds if modelled else time.perf_counter() - self._started
        profile = audit = None
        if (recorder := self._recorder) is not None:
            link = functools.partial(link_rate, options.device)
            timeline = Timeline(recorder.spans, seconds, recorder.until, modelled, link)
            profile = Profile(timeline, plan)
        if (log := self._log) is not None:
            log.counts_pages |= modelled
            explicit = Crossings() if options.strategy == "unified" else crossings
            audit = Audit()._end(log, seconds, modelled, explicit)
        return Run(
            result=result,
            crossings=crossings,
            seconds=seconds,
            modelled=modelled,
            peak_device_bytes=execution.meter.peak_bytes,
            plan=plan,
            profile=profile,
            audit=audit,
        )


def _on_trial(
    bodies: Mapping[int, Body], autotuner: Autotuner | None, stage: Stage
) -> dict[int, str]:
    """The operations that are on the GPU by our own choice, which must not make a call fail.

    Each has the reason for which it then moves.
    """
    if not all(op.traits.pure for op in stage.operations):
        return {}
    differing = {op.id: why for op in stage.operations if (why := side_fault(bodies[op.id]))}
    unproven = [op.id for op in stage.operations if op.traits.unproven]
    moved = autotuner.moved(stage) if autotuner else []
    return differing or dict.fromkeys(unproven + moved, "it failed on the GPU")
