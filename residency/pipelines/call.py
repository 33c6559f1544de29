"""One call of a pipeline: its way from function to graph, plan and run."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from residency.core.errors import DeviceError, InputError, PlanError
from residency.core.spec import Spec
from residency.core.trees import leaves, named_leaves
from residency.graph.inputs import looks_like_array
from residency.graph.nodes import Graph
from residency.graph.recording import Recording
from residency.graph.samples import Samples
from residency.graph.tracing import trace
from residency.pipelines.options import Options
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import Request, joined, plan
from residency.report.plan import Plan
from residency.report.run import Run, log_line
from residency.report.text import abridged
from residency.runtime.compute import MismatchError
from residency.runtime.execution import Execution
from residency.runtime.registry import machine_for, try_station
from residency.runtime.sampling import sampler
from residency.runtime.station import COSTS, Station

_log = logging.getLogger("residency")


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    fn: Callable[..., Any]
    arg_names: Sequence[str]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options

    @property
    def title(self) -> str:
        arrays = [f"{name} {Spec.of(leaf)}" for name, leaf in self._arrays()]
        return f"{self.name}({abridged(arrays)})"

    def plan(self) -> Plan:
        graph = self.trace(fresh=True).graph()
        request = self._request()
        return Plan(self.title, graph, request, plan(graph, request))

    def run(self) -> Run:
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
            if recording.remembered <= {operation.id for operation in recording.graph().operations}:
                return recording
        return self.trace(fresh=True)

    def _execute(self, recording: Recording, started: float) -> Run:
        with Execution() as execution:
            ran: list[Stage] = []
            account: Schedule | None = None
            while True:
                graph = recording.graph()
                remaining = execution.remaining(recording, graph)
                schedule = self._prepare(remaining, execution)
                account = schedule if account is None else joined(account, ran, schedule, COSTS)
                progress = execution.run(remaining, schedule)
                if not progress.facts:
                    break
                ran += [stage for _, stage in sorted(progress.stages.items())]
                recording = recording.revised(progress.facts)
            result = execution.result(recording)
        request = self._request()
        modelled = request.machine.gpu is not None and request.machine.gpu.modelled
        return Run(
            result=result,
            crossings=execution.meter.crossings,
            seconds=execution.modelled_seconds if modelled else time.perf_counter() - started,
            modelled=modelled,
            peak_device_bytes=execution.meter.peak_bytes,
            plan=Plan(self.title, graph, request, account),
        )

    def _prepare(self, graph: Graph, execution: Execution) -> Schedule:
        """Plan, and open the device only if the plan uses it."""
        request = self._request()
        schedule = plan(graph, request)
        if not schedule.uses_gpu:
            return schedule
        if station := try_station(self.options.device):
            execution.use(station)
        # Opening a GPU can correct what was known of it, or show that it does not work.
        return schedule if self._request() == request else plan(graph, self._request())

    def _request(self) -> Request:
        options = self.options
        return Request(machine_for(options.device), options.strategy, options.chunk_bytes)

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
