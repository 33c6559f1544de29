"""The strategies, each a way from a graph to a schedule.

`naive`, `resident`, `streamed` and `unified` share one placement, which needs no costs, so they
compare like with like on every machine. The minimum cut is exact for summed cost, but overlap makes
the true time a maximum, so `auto` weighs the cut against all-CPU and all-GPU by overlapped time.
"""

import functools
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace

from residency.core.collector import collector_paused
from residency.core.costs import Costs, Machine, Side
from residency.core.errors import DeviceError, PlanError
from residency.core.spec import gpu_holds
from residency.core.units import format_bytes, format_seconds
from residency.ir.nodes import Graph
from residency.planner.arrangement import arrange, best, naive_groups
from residency.planner.capacity import bound, refusal, too_large
from residency.planner.estimates import forecast, step_seconds
from residency.planner.paging import paged
from residency.planner.placement import Placement, all_on, as_given, minimum_cut
from residency.planner.prefixes import with_prefixes
from residency.planner.request import Request
from residency.planner.schedule import Placed, Schedule, Stage
from residency.planner.transfer_insertion import insert_transfers
from residency.planner.transfers import counted

_CAN_RUN_ON_GPU = "it can run on the GPU"
_IS_FASTEST = "that is estimated to make the whole plan fastest"
_MANY_OPERATIONS = 200
#: Of the time on the CPU, for a run that its files bound.
_WORTH_THE_GPU = 0.85


@functools.lru_cache(maxsize=256)
def plan(graph: Graph, request: Request) -> Schedule:
    # A long graph makes so many objects that the collector's passes over them outgrow the rest.
    with collector_paused() if len(graph.ids) > _MANY_OPERATIONS else nullcontext():
        return _plan(graph, request)


def _plan(graph: Graph, request: Request) -> Schedule:
    machine = request.machine
    for value in graph.results if graph.delivery == "gpu" else ():
        if not gpu_holds(value.spec.dtype):
            raise PlanError(
                f'{value.name} is {value.spec}, which a GPU cannot hold.\nUse output="host".'
            )
    placement = _by_rule(graph, request)
    schedule = _fastest(graph, request) if placement is None else arrange(graph, placement, request)
    if stages := too_large(graph, schedule, request):
        raise refusal(stages, request)
    if request.strategy == "unified":
        on_pages = (paged(stage, prefetch=request.prefetch) for stage in schedule.stages)
        return replace(schedule, stages=tuple(on_pages))
    schedule = with_prefixes(graph, schedule, request)
    exact = (
        s if (s.plain and not s.cached) or s.side == "cpu" else _counted_exactly(s, machine)
        for s in schedule.stages
    )
    return replace(schedule, stages=tuple(exact))


def _counted_exactly(stage: Stage, machine: Machine) -> Stage:
    stage = counted(stage, machine.piece_bytes, exactly=True)
    return replace(stage, forecast=forecast(stage, machine)) if stage.cached else stage


@functools.lru_cache(maxsize=256)
def placement_of(graph: Graph, request: Request) -> Placement:
    """The sides alone. Whole arrays need not fit the device, since workers will share them out."""
    placement = _by_rule(graph, request)
    return _fastest(graph, request).placement if placement is None else placement


@functools.lru_cache(maxsize=256)
def naive_plan(graph: Graph, machine: Machine) -> Schedule:
    """The naive schedule as a yardstick: it need not fit the device."""
    placement, request = all_on("gpu", graph, _CAN_RUN_ON_GPU), Request(machine, "naive")
    sides = {op.id: op.traits.only or "gpu" for op in graph.operations}
    if any(value.id not in graph.borrowed for value in graph.on_device):  # It would keep none.
        own = [value for value in graph.on_device if value.id not in graph.borrowed]
        borrowed = tuple(value for value in graph.on_device if value.id in graph.borrowed)
        graph = replace(graph, on_host=(*graph.on_host, *own), on_device=borrowed)
    return Schedule(placement, insert_transfers(graph, naive_groups(graph, sides), request, ())[0])


def joined(first: Schedule, ran: Sequence[Stage], rest: Schedule) -> Schedule:
    """The account of a run that was planned again after the stages in `ran`."""
    again = {placed.step for placed in rest.placement}
    done = {step for stage in ran for step in stage.steps} - again
    return Schedule(
        placement=(*(placed for placed in first.placement if placed.step in done), *rest.placement),
        stages=(*ran, *rest.stages),
        remarks=tuple(dict.fromkeys([*(first.remarks if ran else ()), *rest.remarks])),
    )


def _by_rule(graph: Graph, request: Request) -> Placement | None:
    """None if it takes costs to tell."""
    if request.machine.gpu is None or request.strategy == "cpu":
        _refuse_gpu_only_steps(graph, request)
        reason = "there is no GPU" if request.machine.gpu is None else 'strategy is "cpu"'
        return all_on("cpu", graph, reason)
    return None if request.strategy == "auto" else all_on("gpu", graph, _CAN_RUN_ON_GPU)


def _fastest(graph: Graph, request: Request) -> Schedule:
    if (fixed := request.fixed) is not None:
        return _constrained(graph, as_given(fixed, graph), request)
    costs, reason = request.machine.costs, _IS_FASTEST
    on_gpu = _constrained(graph, all_on("gpu", graph, reason), request)
    on_cpu, candidates = None, [on_gpu]
    if (
        costs.stored
        or too_large(graph, on_gpu, request)
        or _least_on_cpu(graph, costs) <= on_gpu.seconds
    ):
        candidates.insert(0, on_cpu := _constrained(graph, all_on("cpu", graph, reason), request))
    # No plan that uses the GPU beats the cost of starting one stage there.
    if (on_cpu is None or on_cpu.seconds > costs.stage_overhead) and len(graph.steps) > 1:
        cheapest = minimum_cut(graph, costs)
        if _sides(cheapest) not in (_sides(known.placement) for known in candidates):
            candidates.append(_constrained(graph, cheapest, request))
    chosen = best(graph, candidates, request)
    is_stalled = any(stage.forecast.bound == "files" for stage in chosen.stages)
    if (
        on_cpu
        and is_stalled
        and not (graph.touches_device or on_cpu.uses_gpu)
        and chosen.seconds > _WORTH_THE_GPU * on_cpu.seconds
    ):
        reason = "reading and writing bound the run, so the GPU cannot help it"
        return _explained(on_cpu, reason)
    # Data that is on the device, or wanted there, leaves it only for a clear gain.
    is_close = on_gpu.seconds < 2 * (chosen.seconds + costs.stage_overhead)
    if graph.touches_device and is_close and not too_large(graph, on_gpu, request):
        return on_gpu
    if on_cpu is None or chosen is not on_cpu:
        return chosen
    if _sides(on_gpu.placement) == _sides(on_cpu.placement):
        return on_gpu
    times = [format_seconds(schedule.seconds) for schedule in (chosen, on_gpu)]
    reason = f"the plan is estimated at {times[0]} on the CPU, and {times[1]} with the GPU"
    return _explained(chosen, reason)


def _explained(schedule: Schedule, reason: str) -> Schedule:
    """A step that a rule has placed keeps that rule's reason."""
    placed = (
        replace(x, reason=reason) if x.reason == _IS_FASTEST else x for x in schedule.placement
    )
    return replace(schedule, placement=tuple(placed))


def _least_on_cpu(graph: Graph, costs: Costs) -> float:
    """No schedule on the CPU is predicted to be faster. It may spare making one."""
    steps = (step for step in graph.steps if step.traits.only != "gpu")
    return 0.0 if costs.timings.corrections else sum(step_seconds(x, "cpu", costs) for x in steps)


def _sides(placement: Placement) -> list[Side]:
    return [placed.side for placed in placement]


def _constrained(graph: Graph, placement: Placement, request: Request) -> Schedule:
    """The schedule of a placement, with the steps that the device cannot hold moved to the CPU."""
    placement = _moved(graph, placement, request.constraints.on_cpu, "it ran out of device memory")
    while True:
        schedule = arrange(graph, placement, request)
        moved = placement
        for stage in too_large(graph, schedule, request):
            needed = f"it would need {format_bytes(stage.peak_bytes)} on the GPU"
            operations = {op.id for op in stage.operations}
            moved = _moved(graph, moved, operations, f"{needed}, and {bound(request)}")
        if moved == placement:
            return schedule
        placement = moved


def _moved(graph: Graph, placement: Placement, operations: Collection[int], why: str) -> Placement:
    return tuple(
        Placed(step.name, "cpu", why)
        if step.traits.only is None and any(op.id in operations for op in step.operations)
        else placed
        for step, placed in zip(graph.steps, placement, strict=True)
    )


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
