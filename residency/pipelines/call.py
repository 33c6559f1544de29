"""One call of a pipeline: its way from function to graph, plan and run."""

from __future__ import annotations

import logging
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from residency.core.costs import Side
from residency.core.errors import DeviceError, InputError, OutOfMemoryError, PlanError
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec, is_ragged
from residency.core.trees import leaves, map_named_leaves, named_leaves
from residency.devices.cuda import as_cupy
from residency.graph.inputs import looks_like_array
from residency.graph.nodes import Graph
from residency.graph.precedents import Precedent
from residency.graph.recording import Recording
from residency.graph.samples import Samples, remember
from residency.graph.tracing import trace
from residency.measure.ledger import Ledger, ledger_of
from residency.pipelines.options import Options
from residency.planner.capacity import after_exhaustion, bound, subject, way_out
from residency.planner.request import Request, Setbacks
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import joined, plan
from residency.report.plan import Plan, Title
from residency.report.run import Run, log_line
from residency.runtime.execution import Execution
from residency.runtime.registry import holder_of, machine_for, try_station
from residency.runtime.results import MismatchError
from residency.runtime.sampling import sampler
from residency.runtime.scratch import measure_scratch
from residency.runtime.station import Station

_log = logging.getLogger("residency")

Precedents = dict[object, Precedent]
"""A pipeline's latest traces, by the shapes of their arguments."""

_NO_SETBACKS = Setbacks()
_DECLARE = 'If it uses a library that works on the host only, declare it with where="cpu".'


class Prepared(NamedTuple):
    request: Request
    schedule: Schedule
    ledger: Ledger | None


@dataclass(slots=True)
class Call:
    name: str
    fn: Callable[..., Any]
    arg_names: Sequence[str]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options
    precedents: Precedents = field(default_factory=dict)
    forced: tuple[int, int] | None = None
    """For `verify`: which of its cuts a lone kernel takes, and the chunks' length."""
    advice: Callable[[Graph, Request], Request] | None = None
    """Takes the place of what `auto` would measure and choose."""

    @classmethod
    def of(
        cls,
        name: str,
        fn: Callable[..., Any],
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        precedents: Precedents,
    ) -> Call:
        """The call, with CUDA tensors as CuPy arrays, on the device that holds them."""
        if any(type(each) is not np.ndarray for each in (*args, *kwargs.values())):
            args = list(map(_imported, names, args))
            kwargs = {key: _imported(key, argument) for key, argument in kwargs.items()}
            if held := list(filter(is_on_device, leaves((args, kwargs)))):
                options = replace(options, device=holder_of(options.device, held))
        return cls(name, fn, names, args, kwargs, options, precedents)

    @property
    def title(self) -> str:
        return str(Title(self.name, [(name, Spec.of(leaf)) for name, leaf in self._arrays()]))

    def plan(self) -> Plan:
        for name, leaf in self._arrays():
            if isinstance(leaf, Spec) and is_ragged(leaf):
                raise InputError(
                    f"{name} is {leaf}, and a plan needs every length.\nGive a number."
                )
        recording = self.trace(fresh=True)
        graph = recording.graph(self.delivery)
        prepared = self.prepare(recording, graph)
        return Plan(self.title, graph, prepared.request, prepared.schedule)

    @property
    def delivery(self) -> Side:
        """Without a GPU, the device that "auto" stands for is the CPU."""
        stays = self.options.output == "device" and machine_for(self.options.device).gpu
        return "gpu" if stays else "cpu"

    def check_runnable(self) -> None:
        plain = not self.kwargs and all(type(each) is np.ndarray for each in self.args)
        for name, leaf in () if plain else self._arrays():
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

    def on_some_device(self) -> Call:
        """This call, on the simulated device if "auto" finds no GPU."""
        device = self.options.device
        if device == "auto" and (machine_for(device).gpu is None or try_station(device) is None):
            return replace(self, options=replace(self.options, device="simulated"))
        return self

    def run(self, amend: Callable[[Recording], None] = lambda recording: None) -> Run:
        self.check_runnable()
        started = time.perf_counter()
        recording = self.trace(fresh=False)
        try:
            amend(recording)
            return self.execute(recording, started)
        except (MismatchError, PlanError):
            if not recording.samples.used_memory:
                raise
        recording = self.trace(fresh=True)  # A kernel may have changed since it was sampled.
        amend(recording)
        return self.execute(recording, started)

    def trace(self, *, fresh: bool) -> Recording:
        """Trace the call. Unless `fresh`, it may rely on earlier samples, which runs check."""
        samples = Samples(sampler(self._station_for_samples), fresh=fresh)
        key = tuple([getattr(each, "shape", None) for each in self.args if looks_like_array(each)])
        precedent = None if fresh else self.precedents.get(key)
        try:
            recording = trace(self.fn, self.arg_names, self.args, self.kwargs, samples, precedent)
        except Exception:
            if not samples.used_memory:
                raise
        else:
            graph = recording.graph(self.delivery)
            if latest := recording.as_precedent(graph):
                if latest is not precedent:
                    remember(self.precedents, key, latest)
                return recording
            # A run that proves a sample stale starts again, which an impure kernel must not.
            checked = {op.id for op in graph.operations} if recording.is_pure else set()
            if recording.remembered <= checked:
                return recording
        return self.trace(fresh=True)

    def execute(self, recording: Recording, started: float) -> Run:
        if recording.on_device:  # A constant may be the only one that is there.
            device = holder_of(self.options.device, list(recording.on_device.values()))
            self.options = replace(self.options, device=device)
        execution, ledgers = Execution(), list[Ledger | None]([None])
        try:
            with execution:
                return self._logged(self._carry_out(recording, execution, ledgers, started))
        except Exception:
            # Measuring must not turn a call that works into one that fails.
            ledger, stage = ledgers[-1], execution.failed
            if not (ledger and stage and recording.is_pure and (moved := ledger.moved(stage))):
                raise
        run = replace(self, advice=lambda graph, request: request).execute(recording, started)
        ledger.keep_on_cpu(moved)
        _log.warning("%s failed on the GPU, and stays on the CPU. %s", subject(stage), _DECLARE)
        return run

    def _carry_out(
        self,
        recording: Recording,
        execution: Execution,
        ledgers: list[Ledger | None],
        started: float,
    ) -> Run:
        """Plan and run until done. It adds each plan's ledger to `ledgers`."""
        ran: list[Stage] = []
        account: Schedule | None = None
        setbacks, delivery = _NO_SETBACKS, self.delivery
        while True:
            graph = recording.graph(delivery)
            remaining = execution.remaining(recording, graph)
            request, schedule, ledger = self.prepare(recording, remaining, setbacks, execution)
            account = schedule if account is None else joined(account, ran, schedule)
            ledgers.append(ledger)
            progress = execution.run(remaining, schedule, request.limit)
            if progress.exhausted:
                setbacks = _retreat(*progress.exhausted, execution, remaining, request)
            elif ledger and setbacks is _NO_SETBACKS:
                ledger.observe(schedule, progress.seconds)
            if not (progress.exhausted or progress.facts or progress.unfit):
                break
            ran += [stage for _, stage in sorted(progress.stages.items())]
            recording = recording.revised(progress.facts) if progress.facts else recording
        modelled = request.machine.gpu is not None and request.machine.gpu.modelled
        given = [(v.name, v.spec) for v in recording.inputs[: recording.arguments]]
        return Run(
            result=execution.result(recording, delivery),
            crossings=execution.meter.crossings,
            seconds=execution.modelled_seconds if modelled else time.perf_counter() - started,
            modelled=modelled,
            peak_device_bytes=execution.meter.peak_bytes,
            plan=Plan(Title(self.name, given), graph, request, account),
        )

    def _logged(self, run: Run) -> Run:
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", log_line(self.name, run))
        return run

    def prepare(
        self,
        recording: Recording,
        graph: Graph,
        setbacks: Setbacks = _NO_SETBACKS,
        execution: Execution | None = None,
    ) -> Prepared:
        """Plan. Only if the plan uses the device, open it, and plan again with what that shows."""
        request, ledger = self._advised(recording, graph, setbacks)
        schedule = plan(graph, request)
        if not (schedule.uses_gpu or graph.touches_device):
            return Prepared(request, schedule, ledger)
        gpu = request.machine.gpu
        station = try_station(self.options.device) if execution else self._station_for_samples()
        # Opening a GPU can correct what was known of it, or show that it does not work.
        if machine_for(self.options.device).gpu is not gpu:
            request, ledger = self._advised(recording, graph, setbacks)
        if station is None:
            return Prepared(request, plan(graph, request), ledger)
        if execution is not None:
            execution.use(station)
            execution.meter.limit = request.memory_limit
        issued = (i for s in schedule.stages if s.side == "gpu" for i in s.instructions)
        on_gpu = (instruction.operation for instruction in issued if not instruction.members)
        if scratch := measure_scratch(on_gpu, recording, station, request.limit):
            request = replace(request, scratch=scratch)
        schedule = plan(graph, request)
        held = execution.meter.held_bytes if execution else 0
        free = held + station.device.spare_bytes(schedule.peak_device_bytes - held)
        if schedule.peak_device_bytes > free:
            request = replace(request, free_bytes=free)
            schedule = plan(graph, request)
        return Prepared(request, schedule, ledger)

    def request(self) -> Request:
        options = self.options
        sizes = (options.chunk_bytes, options.memory_limit, options.fuse)
        machine = machine_for(options.device)
        return Request(machine, options.strategy, *sizes, forced=self.forced)

    def _advised(
        self, recording: Recording, graph: Graph, setbacks: Setbacks
    ) -> tuple[Request, Ledger | None]:
        """The request, with what has been measured if `auto` has a choice of sides."""
        request = self.request()
        machine, ledger = request.machine, None
        if self.advice is not None:
            request = self.advice(graph, request)
        elif request.strategy == "auto" and machine.gpu and not machine.missing:
            from_specs = len({*recording.on_host, *recording.on_device}) < len(recording.inputs)
            if not from_specs:
                ledger = ledger_of(recording, graph, request)
                request = ledger.advise(recording, graph, request, self.options.device)
        return request if setbacks is _NO_SETBACKS else replace(request, setbacks=setbacks), ledger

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


def _imported(name: str, argument: Any) -> Any:
    """An argument without a tensor stays the very same object."""
    rebuilt = map_named_leaves(as_cupy, name, argument)
    return argument if all(map(operator.is_, leaves(rebuilt), leaves(argument))) else rebuilt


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
