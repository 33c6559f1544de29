"""What `auto` knows of one kind of call, and the placement that it has chosen for it.

Measuring has four parts, and each is done only if it could pay:

    1. The kernels are timed on the CPU. It ends here if even a hopeful GPU would be no faster.
    2. CUDA is started once that would have paid: when what this call might save, and what the
       process's earlier calls have lost on the CPU, add up to its cost.
    3. The machine is calibrated, unless the call is brief, and the kernels are timed on the GPU.
    4. A few warm runs correct the figures. The placement changes only for one that is then
       predicted to be clearly faster, and once it survives such a review it is settled.

On the simulated device the model stands for both sides, so that plans repeat. There, only a kernel
that is far slower on the CPU than the model has it counts as measured.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from residency.core.costs import Costs, Side, Timing, Timings
from residency.core.errors import DeviceError
from residency.core.units import format_seconds
from residency.ir.nodes import Graph, Operation
from residency.measure.cache import cached, measured
from residency.measure.fingerprints import fingerprint_of_all
from residency.measure.probes import ROOM
from residency.measure.timing import Figures, time_on_cpu, time_on_gpu
from residency.planner.estimates import step_seconds, timing_of
from residency.planner.request import FixedPlacement, Request
from residency.planner.schedule import Schedule, Stage
from residency.planner.strategies import plan
from residency.runtime.device_context import DeviceContext
from residency.runtime.registry import DeviceOption, is_ready, try_context
from residency.trace.trace import Trace

#: About what a first call on the GPU adds: importing CuPy, starting CUDA and pinning memory.
_START_SECONDS = 1.5
#: On the CPU. A shorter call does not pay for calibrating the machine.
_WORTH_CALIBRATING = 0.02
#: A review takes two warm runs, or one on the GPU that lasts more than so many seconds.
_LONG_RUN = 0.25
_CLEARLY_FASTER = 0.9
_MOST_REVIEWS = 3
#: How many times faster the GPU must be by estimates, for nothing to be measured.
_FAR_FASTER = 8
#: How many times the model's figure, and how long, a time must be to count beside that model.
_FAR_SLOWER, _BEYOND_NOISE = 4, 5e-3
_NEVER = Timing(0.0, 1e6)
_MOST_AUTOTUNERS = 1024

#: When it was first called in this process.
_first_call = functools.cache(time.monotonic)

_log = logging.getLogger("residency")
_autotuners: dict[object, Autotuner] = {}


def autotuner_of(trace: Trace, graph: Graph, request: Request) -> Autotuner:
    if (autotuner := trace.program.autotuners.get((graph, request))) is None:
        # Opening a GPU corrects its size a little, and it is still the same one.
        machine, gpu = request.machine, request.machine.gpu
        if gpu is not None and not gpu.modelled:
            machine = replace(machine, gpu=replace(gpu, memory=None))
        key = (fingerprint_of_all(graph, trace), replace(request, machine=machine))
        autotuner = _autotuners.pop(key, None) or Autotuner()
        _autotuners[key] = autotuner
        for stale in (
            list(_autotuners)[:-_MOST_AUTOTUNERS] if len(_autotuners) > _MOST_AUTOTUNERS else ()
        ):
            _autotuners.pop(stale, None)
        trace.program.autotuners[graph, request] = autotuner
    return autotuner


class Autotuner:
    """Calls on several threads may each decide. The last to finish then stands."""

    lost: ClassVar[float] = 0.0
    """What all calls have lost by waiting for CUDA to start."""

    def __init__(self) -> None:
        self._advice: Request | None = None
        self._figures: Figures = {}
        self._corrections: dict[tuple[int, Side], float] = {}
        self._estimated: dict[int, Side] = {}
        """Where estimates alone would put each kernel that is not fused."""
        self._gpu_estimate: float | None = None
        """While CUDA is not worth starting: the time that the GPU might take."""
        self._reviews = self._runs = 0
        self._observed: dict[int, tuple[Stage, list[float]]] = {}
        self._is_due = False

    def advise(self, trace: Trace, graph: Graph, request: Request, device: DeviceOption) -> Request:
        """The request, with measured costs and the chosen placement."""
        advice = self._advice
        if advice is None and _needs_no_timing(graph, request):
            self._advice, self._reviews = request, _MOST_REVIEWS
            return request
        if advice is None:
            self._figures |= self._first_figures(trace, graph, request)
        elif self._is_due:
            self._correct(advice.machine.costs, request.machine.modelled)
        elif self._gpu_estimate is None or not _may_start(device, 0.0):
            if advice.machine.gpu is not request.machine.gpu:
                machine = replace(advice.machine, gpu=request.machine.gpu)
                advice = self._advice = replace(advice, machine=machine)
            return advice
        was_waiting = self._gpu_estimate is not None
        self._advice = self._decide(trace, graph, request, device)
        if advice is None or _sides(advice) != _sides(self._advice):
            self._runs, self._reviews = 0, 0 if was_waiting else self._reviews
        else:
            self._reviews = _MOST_REVIEWS
        if graph.touches_device:  # Its runs also wait for the caller's own work on the GPU.
            self._reviews = _MOST_REVIEWS
        self._observed, self._is_due = {}, False
        return self._advice

    def observe(self, schedule: Schedule, seconds: Mapping[int, float]) -> None:
        """Note what the stages of a real run took."""
        if self._gpu_estimate is not None:
            Autotuner.lost += max(sum(seconds.values()) - self._gpu_estimate, 0.0)
        self._runs += 1
        is_cold = self._runs == 1 and schedule.uses_gpu
        if self._reviews < _MOST_REVIEWS and not is_cold:
            for position, taken in seconds.items():
                stage = schedule.stages[position]
                self._observed.setdefault(position, (stage, []))[1].append(taken)
            is_clear = not schedule.uses_gpu or sum(seconds.values()) > _LONG_RUN
            self._is_due = self._runs >= 3 - is_clear

    def moved(self, stage: Stage) -> list[int]:
        """The kernels of a stage that are on the GPU only because of what was measured."""
        ids = (op.id for op in stage.operations if stage.side == "gpu")
        return [number for number in ids if self._estimated.get(number) == "cpu"]

    def keep_on_cpu(self, operations: Collection[int]) -> None:
        self._figures |= {(number, "gpu"): _NEVER for number in operations}
        self._advice, self._reviews = None, 0

    def _first_figures(self, trace: Trace, graph: Graph, request: Request) -> Figures:
        estimated, costs = plan(graph, request), request.machine.costs
        opaque = [op for op in graph.operations if op.traits.is_kernel and not op.traits.terms]
        sides = {op.id: stage.side for stage in estimated.stages for op in stage.operations}
        self._estimated = {op.id: sides[op.id] for op in opaque if op.traits.only is None}
        is_tiny = estimated.seconds < costs.stage_overhead
        timed = opaque if is_tiny or request.machine.modelled else list(graph.operations)
        figures = time_on_cpu(timed, trace)
        if request.machine.modelled:
            pairs = ((op, figures.get((op.id, "cpu"))) for op in timed)
            figures = {
                (op.id, "cpu"): timing
                for op, timing in pairs
                if timing and _is_far_slower(timing.seconds, timing_of(op, "cpu", costs).seconds)
            }
        # A run with an impure kernel cannot start again, so its kernels go nowhere new.
        for op in () if trace.is_pure else opaque:
            if self._estimated.get(op.id) == "cpu" or (not op.traits.pure and not op.traits.only):
                figures[op.id, "gpu" if sides[op.id] == "cpu" else "cpu"] = _NEVER
        return figures

    def _decide(
        self, trace: Trace, graph: Graph, request: Request, device: DeviceOption
    ) -> Request:
        incumbent = None if self._gpu_estimate is not None else self._advice
        costs = (self._advice or request).machine.costs
        informed, self._gpu_estimate = self._informed(request, costs), None
        chosen = plan(graph, informed)
        is_open = chosen.seconds > costs.stage_overhead and not request.machine.modelled
        if is_open and not costs.calibrated and is_ready(device) and (ready := try_context(device)):
            costs = calibrated(costs, ready, may_measure=False)
            chosen = plan(graph, informed := self._informed(request, costs))
        if chosen.uses_gpu and not request.machine.modelled:
            on_cpu = plan(graph, on_one_side("cpu", graph, informed))
            saving = on_cpu.seconds - chosen.seconds
            if not (on_cpu.uses_gpu or _may_start(device, saving)):
                self._gpu_estimate = chosen.seconds
                reason = f"the GPU might save {format_seconds(saving)} a call, which has yet to "
                return on_one_side("cpu", graph, informed, f"{reason}repay starting CUDA")
            if (context := try_context(device)) is None:
                return informed
            has_room = (request.memory_limit or ROOM) >= ROOM
            is_worth = on_cpu.seconds >= _WORTH_CALIBRATING or self.lost >= _START_SECONDS
            costs = calibrated(costs, context, may_measure=has_room and is_worth)
            if saving > 0:
                self._figures = gpu_figures(trace, graph, request, context) | self._figures
            informed = self._informed(request, costs)
            chosen = plan(graph, informed)
        if incumbent and incumbent.fixed:
            staying = replace(informed, fixed=incumbent.fixed)
            if chosen.seconds > _CLEARLY_FASTER * plan(graph, staying).seconds:
                return staying
        sides = tuple(placed.side for placed in chosen.placement)
        reasons = tuple(placed.reason for placed in chosen.placement)
        return replace(informed, fixed=FixedPlacement(sides, reasons))

    def _informed(self, request: Request, costs: Costs) -> Request:
        if not (self._figures or self._corrections):
            return with_costs(request, costs)
        timings = Timings(dict(self._figures), dict(self._corrections))
        return with_costs(request, replace(costs, timings=timings))

    def _correct(self, costs: Costs, is_modelled: bool) -> None:
        """Bring the figures into line with the runs."""
        self._reviews += 1
        for stage, times in list(self._observed.values()):
            side, taken, predicted = stage.side, min(times), stage.forecast.seconds
            if is_modelled and not (side == "cpu" and _is_far_slower(taken, predicted)):
                continue
            untimed = [op for op in stage.operations if self._is_untimed(op, side)]
            if side == "gpu" and untimed and taken > 2 * predicted:
                excess = Timing(0.0, (taken - stage.forecast.least) / len(untimed))
                self._figures |= {(op.id, side): excess for op in untimed}
                continue
            for key in ((op.id, side) for op in stage.operations):
                self._corrections[key] = costs.timings.corrections.get(key, 1.0) * taken / predicted

    def _is_untimed(self, op: Operation, side: Side) -> bool:
        return op.traits.is_kernel and (op.id, side) not in self._figures


def is_too_brief(trace: Trace, graph: Graph, request: Request) -> bool:
    """Whether it is all known work, and should end soon after the process's first call began."""
    if not all(
        (op.traits.terms or op.traits.folds or op.traits.inline) and op.traits.only != "gpu"
        for op in graph.operations
    ):
        return False
    end, request = _first_call() + _START_SECONDS / 2, on_one_side("cpu", graph, request)
    left, estimate = end - time.monotonic(), plan(graph, request).seconds
    if not left <= estimate < _FAR_FASTER * left:
        return estimate < left
    # An estimate from sizes can be several times too long, and timing is faster than the driver.
    costs = replace(request.machine.costs, timings=Timings(time_on_cpu(graph.operations, trace)))
    return plan(graph, with_costs(request, costs)).seconds < left


def _may_start(device: DeviceOption, saving: float) -> bool:
    return Autotuner.lost + saving >= _START_SECONDS or is_ready(device)


def _needs_no_timing(graph: Graph, request: Request) -> bool:
    """Whether the work is all known, and so far faster on the GPU that no timing could matter."""
    if any(op.traits.opaque or op.traits.only for op in graph.operations):
        return False
    estimated, costs = plan(graph, request), request.machine.costs
    if any(stage.side == "cpu" for stage in estimated.stages) or not estimated.uses_gpu:
        return False
    if not estimated.crossings.count:
        return True
    on_cpu = sum(step_seconds(step, "cpu", costs) for step in graph.steps)
    return on_cpu > max(_FAR_FASTER * estimated.seconds, 2 * _START_SECONDS)


def with_costs(request: Request, costs: Costs) -> Request:
    return replace(request, machine=replace(request.machine, costs=costs))


def on_one_side(side: Side, graph: Graph, request: Request, reason: str = "") -> Request:
    return replace(request, fixed=FixedPlacement.of((side,) * len(graph.steps), reason))


def fully_measured(trace: Trace, graph: Graph, request: Request, context: DeviceContext) -> Costs:
    """The costs that `auto` would have, before any run, if all measuring paid."""
    costs, figures = request.machine.costs, time_on_cpu(graph.operations, trace)
    if not request.machine.modelled:
        costs = calibrated(costs, context, may_measure=True)
        figures |= gpu_figures(trace, graph, request, context)
    return replace(costs, timings=Timings(figures))


def calibrated(costs: Costs, context: DeviceContext, *, may_measure: bool) -> Costs:
    try:
        calibration = cached(context) or (measured(context)[0] if may_measure else None)
    except (MemoryError, DeviceError) as error:
        _log.info("The machine could not be calibrated: %s", error)
        return costs
    return calibration.applied_to(costs) if calibration else costs


def gpu_figures(trace: Trace, graph: Graph, request: Request, context: DeviceContext) -> Figures:
    stages = plan(graph, on_one_side("gpu", graph, request)).stages
    issued = (i for stage in stages if stage.side == "gpu" for i in stage.instructions)
    return time_on_gpu(issued, trace, context, request.memory_limit)


def _sides(request: Request) -> object:
    return request.fixed and request.fixed.sides


def _is_far_slower(seconds: float, modelled: float) -> bool:
    return seconds > max(_FAR_SLOWER * modelled, _BEYOND_NOISE)
