"""One call of a pipeline: its way from function to graph, plan and run."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from residency.core.errors import DeviceError, InputError, OutOfMemoryError, PlanError
from residency.core.spec import Spec, is_ragged
from residency.core.trees import leaves, named_leaves
from residency.graph.inputs import looks_like_array
from residency.graph.nodes import Graph
from residency.graph.recording import Recording
from residency.graph.samples import Samples
from residency.graph.tracing import trace
from residency.pipelines.options import Options
from residency.planner.capacity import after_exhaustion, bound, subject, way_out
from residency.planner.request import Request, Setbacks
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import joined, plan
from residency.report.plan import Plan
from residency.report.run import Run, log_line
from residency.report.text import abridged
from residency.runtime.execution import Execution
from residency.runtime.registry import machine_for, try_station
from residency.runtime.results import MismatchError
from residency.runtime.sampling import sampler
from residency.runtime.scratch import measure_scratch
from residency.runtime.station import Station

_log = logging.getLogger("residency")


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    fn: Callable[..., Any]
    arg_names: Sequence[str]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options
    forced: tuple[int, int] | None = None
    """For `verify`: which of its cuts a lone kernel takes, and the chunks' length."""

    @property
    def title(self) -> str:
        arrays = [f"{name} {Spec.of(leaf)}" for name, leaf in self._arrays()]
        return f"{self.name}({abridged(arrays)})"

    def plan(self) -> Plan:
        for name, leaf in self._arrays():
            if isinstance(leaf, Spec) and is_ragged(leaf):
                raise InputError(
                    f"{name} is {leaf}, and a plan needs every length.\nGive a number."
                )
        recording = self.trace(fresh=True)
        graph = recording.graph()
        return Plan(self.title, graph, *self._prepare(recording, graph, Setbacks(), None))

    def check_runnable(self) -> None:
        for name, leaf in self._arrays():
            if isinstance(leaf, Spec):
                raise InputError(
                    f"{name} is a Spec, which has no data to run on.\n"
                    f"Pass an array, or call {self.name}.plan(...) to see the plan."
                )
        machine = machine_for(self.options.device)
        if machine.gpu and machine.missing and self.options.strategy != "cpu":
            raise DeviceError(
                f"device={self.options.device!r} is not available.\n{machine.missing}"
            )

    def run(self) -> Run:
        self.check_runnable()
        started = time.perf_counter()
        recording = self.trace(fresh=False)
        try:
            run = self._execute(recording, started)
        except (MismatchError, PlanError):
            if not recording.samples.used_memory:
                raise
            run = None
        if run is None:  # A kernel may have changed since it was sampled.
            run = self._execute(self.trace(fresh=True), started)
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", log_line(self.name, run))
        return run

    def trace(self, *, fresh: bool) -> Recording:
        """Trace the call. Unless `fresh`, it may rely on earlier samples, which runs check."""
        samples = Samples(sampler(self._station_for_samples), fresh=fresh)
        try:
            recording = trace(self.fn, self.arg_names, self.args, self.kwargs, samples)
        except Exception:
            if not samples.used_memory:
                raise
        else:
            # A run that proves a sample stale starts again, which an impure kernel must not.
            checked = {op.id for op in recording.graph().operations} if recording.is_pure else set()
            if recording.remembered <= checked:
                return recording
        return self.trace(fresh=True)

    def _execute(self, recording: Recording, started: float) -> Run:
        with Execution() as execution:
            ran: list[Stage] = []
            account: Schedule | None = None
            setbacks = Setbacks()
            while True:
                graph = recording.graph()
                remaining = execution.remaining(recording, graph)
                request, schedule = self._prepare(recording, remaining, setbacks, execution)
                account = schedule if account is None else joined(account, ran, schedule)
                progress = execution.run(remaining, schedule, request.limit)
                if progress.exhausted:
                    setbacks = _retreat(*progress.exhausted, execution, remaining, request)
                elif not (progress.facts or progress.unfit):
                    break
                ran += [stage for _, stage in sorted(progress.stages.items())]
                recording = recording.revised(progress.facts) if progress.facts else recording
            result = execution.result(recording)
        modelled = request.machine.gpu is not None and request.machine.gpu.modelled
        return Run(
            result=result,
            crossings=execution.meter.crossings,
            seconds=execution.modelled_seconds if modelled else time.perf_counter() - started,
            modelled=modelled,
            peak_device_bytes=execution.meter.peak_bytes,
            plan=Plan(self.title, graph, request, account),
        )

    def _prepare(
        self, recording: Recording, graph: Graph, setbacks: Setbacks, execution: Execution | None
    ) -> tuple[Request, Schedule]:
        """Plan. Only if the plan uses the device, open it, and plan again with what that shows."""
        request = self._request(setbacks)
        schedule = plan(graph, request)
        if not schedule.uses_gpu:
            return request, schedule
        station = try_station(self.options.device) if execution else self._station_for_samples()
        # Opening a GPU can correct what was known of it, or show that it does not work.
        informed = self._request(setbacks)
        if station is not None:
            if execution is not None:
                execution.use(station)
            on_gpu = (op for s in schedule.stages if s.side == "gpu" for op in s.operations)
            scratch = measure_scratch(on_gpu, recording, station, informed.limit)
            informed = replace(informed, scratch=scratch)
        if informed != request:
            request, schedule = informed, plan(graph, informed)
        if station is not None:
            held = execution.meter.held_bytes if execution else 0
            free = held + station.device.spare_bytes(schedule.peak_device_bytes - held)
            if schedule.peak_device_bytes > free:
                request = replace(request, free_bytes=free)
                schedule = plan(graph, request)
        if execution is not None:
            execution.meter.limit = request.memory_limit
        return request, schedule

    def _request(self, setbacks: Setbacks) -> Request:
        options = self.options
        sizes = (options.chunk_bytes, options.memory_limit)
        machine = machine_for(options.device)
        return Request(machine, options.strategy, *sizes, setbacks=setbacks, forced=self.forced)

    def _station_for_samples(self) -> Station | None:
        """Planning from specs never starts CUDA, so that it works where the GPU is elsewhere."""
        machine = machine_for(self.options.device)
        if machine.gpu is None or machine.missing or self.options.strategy == "cpu":
            return None
        from_specs = any(isinstance(leaf, Spec) for leaf in leaves((self.args, self.kwargs)))
        return None if from_specs and not machine.gpu.modelled else try_station(self.options.device)

    def _arrays(self) -> list[tuple[str, Any]]:
        arguments = [*zip(self.arg_names, self.args, strict=True), *self.kwargs.items()]
        named = (item for name, argument in arguments for item in named_leaves(name, argument))
        return [(name, leaf) for name, leaf in named if looks_like_array(leaf)]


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
