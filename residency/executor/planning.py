"""From a call's graph to its schedule, with what measuring and the device add to the request."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from residency.core.costs import StoredValue
from residency.executor.call import Call
from residency.io.regions import Region
from residency.ir.nodes import Graph
from residency.measure.autotuner import (
    Autotuner,
    autotuner_of,
    is_too_brief,
    on_one_side,
    with_costs,
)
from residency.planner.request import NO_CONSTRAINTS, MemoryConstraints, Request
from residency.planner.schedule import Schedule
from residency.planner.strategies import plan
from residency.runtime.execution import Execution
from residency.runtime.registry import machine_for, try_context, unasked_machine
from residency.runtime.scratch import measure_scratch
from residency.trace.trace import Trace


class Prepared(NamedTuple):
    request: Request
    schedule: Schedule
    autotuner: Autotuner | None


def prepare(
    call: Call,
    trace: Trace,
    graph: Graph,
    constraints: MemoryConstraints = NO_CONSTRAINTS,
    execution: Execution | None = None,
) -> Prepared:
    """Plan. Only if the plan uses the device, open it, and plan again with what that shows."""
    if execution and (brief := _without_asking(call, trace, graph)):
        return brief
    request, autotuner = _advised(call, trace, graph, constraints)
    schedule = plan(graph, request)
    if not (schedule.uses_gpu or graph.touches_device):
        return Prepared(request, schedule, autotuner)
    gpu = request.machine.gpu
    context = try_context(call.options.device) if execution else call.context_for_samples()
    # Opening a GPU can correct what was known of it, or show that it does not work.
    if machine_for(call.options.device).gpu is not gpu:
        request, autotuner = _advised(call, trace, graph, constraints)
    if context is None:
        return Prepared(request, plan(graph, request), autotuner)
    is_managed = request.strategy == "unified"
    if execution is not None:
        execution.use(context, request.memory_limit, managed=is_managed)
    issued = (i for s in schedule.stages if s.side == "gpu" for i in s.instructions)
    on_gpu = (instruction.operation for instruction in issued if not instruction.members)
    if scratch := measure_scratch(on_gpu, trace, context, request.limit):
        request = replace(request, scratch=scratch)
    schedule = plan(graph, request)
    if is_managed:
        free = (execution and execution.managed_room) or context.device.managed.free_bytes()
    else:
        held = execution.meter.held_bytes if execution else 0
        free = held + context.device.spare_bytes(schedule.peak_device_bytes - held)
    if schedule.peak_device_bytes > free:
        request = replace(request, free_bytes=free)
        schedule = plan(graph, request)
    return Prepared(request, schedule, autotuner)


def _without_asking(call: Call, trace: Trace, graph: Graph) -> Prepared | None:
    """A process's first brief calls run on the CPU, and wait for no driver and no timing."""
    if graph.touches_device or call.advice or not (machine := unasked_machine(call.options.device)):
        return None
    request = _with_stored(call, trace, graph, call.request(machine))
    if request.strategy == "auto" and is_too_brief(trace, graph, request):
        request = on_one_side("cpu", graph, request, "it is too brief to repay starting CUDA")
    elif request.strategy != "cpu":
        return None
    return Prepared(request, plan(graph, request), None)


def _with_stored(call: Call, trace: Trace, graph: Graph, request: Request) -> Request:
    found = [
        StoredValue(key, x.backend.compression, x.backend.chunk_shape)
        for key, x in trace.on_host.items()
        if type(x) is Region
    ]
    if (targets := call.output_targets) is not None and not graph.ends_at_break:
        written = ((value.id, targets.target_of(value)) for value in graph.results)
        found += [
            StoredValue(key, each.compression, each.chunk_shape)
            for key, each in written
            if each and key[0] >= 0
        ]
    costs = request.machine.costs
    return with_costs(request, replace(costs, stored=tuple(found))) if found else request


def _advised(
    call: Call, trace: Trace, graph: Graph, constraints: MemoryConstraints
) -> tuple[Request, Autotuner | None]:
    """The request, with what has been measured if `auto` has a choice of sides."""
    request = _with_stored(call, trace, graph, call.request())
    machine, autotuner = request.machine, None
    if call.advice is not None:
        request = call.advice(graph, request)
    elif request.strategy == "auto" and machine.gpu and not machine.missing:
        from_specs = len({*trace.on_host, *trace.on_device, *trace.resident}) < len(trace.inputs)
        if not from_specs:
            autotuner = autotuner_of(trace, graph, request)
            request = autotuner.advise(trace, graph, request, call.options.device)
    return request if constraints is NO_CONSTRAINTS else replace(
        request, constraints=constraints
    ), autotuner
