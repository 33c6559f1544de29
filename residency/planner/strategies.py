"""The five strategies, each a way from a graph to a schedule.

`naive`, `resident` and `streamed` share one placement, which needs no costs, so they compare like
with like on every machine. The minimum cut is exact for summed cost, but overlap makes the true
time a maximum, so `auto` weighs the cut against all-CPU and all-GPU by overlapped time.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from residency.core.costs import Costs, Machine
from residency.core.errors import DeviceError, PlanError
from residency.core.units import format_bytes, format_seconds
from residency.graph.nodes import Graph
from residency.planner.capacity import fits, refuse_too_large
from residency.planner.cuts import choose_cuts
from residency.planner.estimates import device_peaks, stage_seconds
from residency.planner.grouping import Group, group_operations
from residency.planner.placement import Placement, all_on, minimum_cut
from residency.planner.routing import route
from residency.planner.schedule import Schedule, Stage, Strategy

_CAN_RUN_ON_GPU = "it can run on the GPU"


@dataclass(frozen=True, slots=True)
class Request:
    machine: Machine
    strategy: Strategy
    chunk_bytes: int | None = None


@functools.lru_cache(maxsize=256)
def plan(graph: Graph, request: Request) -> Schedule:
    machine, strategy = request.machine, request.strategy
    if machine.gpu is None or strategy == "cpu":
        _refuse_gpu_only_steps(graph, request)
        reason = "there is no GPU" if machine.gpu is None else 'strategy is "cpu"'
        return _schedule(graph, all_on("cpu", graph, reason), request)
    if strategy == "auto":
        schedule = _fastest(graph, request)
    else:
        schedule = _schedule(graph, all_on("gpu", graph, _CAN_RUN_ON_GPU), request)
    if not fits(schedule, machine):
        refuse_too_large(graph, schedule, machine, strategy)
    return schedule


@functools.lru_cache(maxsize=256)
def naive_plan(graph: Graph, machine: Machine) -> Schedule:
    """The naive schedule as a yardstick: it need not fit the device."""
    return _schedule(graph, all_on("gpu", graph, _CAN_RUN_ON_GPU), Request(machine, "naive"))


def joined(first: Schedule, ran: Sequence[Stage], rest: Schedule, costs: Costs) -> Schedule:
    """The account of a run that was planned again after the stages in `ran`."""
    again = {placed.step for placed in rest.placement}
    done = {step for stage in ran for step in stage.steps} - again
    return Schedule(
        placement=(*(placed for placed in first.placement if placed.step in done), *rest.placement),
        stages=(*ran, *rest.stages),
        peak_device_bytes=max(first.peak_device_bytes, rest.peak_device_bytes),
        seconds=sum(stage_seconds(stage, costs) for stage in ran) + rest.seconds,
    )


def _fastest(graph: Graph, request: Request) -> Schedule:
    machine = request.machine
    reason = "the whole plan is estimated to be fastest so"
    placements = [all_on("cpu", graph, reason), all_on("gpu", graph, reason)]
    candidates = [_schedule(graph, placement, request) for placement in placements]
    # No plan that uses the GPU beats the cost of starting one stage there.
    if candidates[0].seconds > machine.costs.stage_overhead:
        candidates.append(_schedule(graph, minimum_cut(graph, machine.costs), request))
    best = min(candidates, key=lambda s: (not fits(s, machine), s.seconds))
    on_gpu = candidates[1]
    if best.uses_gpu or not on_gpu.uses_gpu:
        return best
    if fits(on_gpu, machine):
        times = [format_seconds(schedule.seconds) for schedule in (best, on_gpu)]
        reason = f"the plan is estimated at {times[0]} on the CPU, and {times[1]} with the GPU"
    else:
        reason = f"the plan would need {format_bytes(on_gpu.peak_device_bytes)} on the GPU"
    return replace(best, placement=all_on("cpu", graph, reason))


def _schedule(graph: Graph, placement: Placement, request: Request) -> Schedule:
    machine, strategy = request.machine, request.strategy
    groups = _groups(graph, placement, strategy)
    stages = route(graph, groups, machine, request.chunk_bytes, resident=strategy != "naive")
    peak = max(device_peaks(graph, stages, machine.depth), default=0)
    seconds = sum(stage_seconds(stage, machine.costs) for stage in stages)
    return Schedule(placement, stages, peak, seconds)


def _groups(graph: Graph, placement: Placement, strategy: Strategy) -> list[Group]:
    placed = list(zip(graph.steps, placement, strict=True))
    if strategy == "naive":
        # A guess ends its stage, since what follows may be planned again.
        return [
            Group(at.side, operations)
            for step, at in placed
            for operations in (
                [(op,) for op in step.operations]
                if any(op.traits.guessed for op in step.operations)
                else [step.operations]
            )
        ]
    operations = list(graph.operations)
    sides = {op.id: at.side for step, at in placed for op in step.operations}
    alone = {op.id for op in operations if op.traits.guessed}
    if strategy == "resident":
        return group_operations(operations, sides, {}, alone)
    alone.update(op.id for op in operations if op.traits.is_kernel and not op.traits.cuts)
    return group_operations(operations, sides, choose_cuts(operations, sides), alone)


def _refuse_gpu_only_steps(graph: Graph, request: Request) -> None:
    for step in graph.steps:
        if step.traits.only == "gpu":
            need = f"{step.name} runs only on the GPU, because {step.traits.only_reason}"
            if request.strategy == "cpu":
                raise PlanError(
                    f'{need}, and strategy is "cpu".\n'
                    "Choose another strategy, or give the kernel a body for each side with @k.gpu."
                )
            raise DeviceError(f"{need}.\n{request.machine.missing}")
