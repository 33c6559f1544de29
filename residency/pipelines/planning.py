"""From a call's graph to its schedule, with what measuring and the device add to the request."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from residency.graph.nodes import Graph
from residency.graph.recording import Recording
from residency.measure.ledger import Ledger, ledger_of
from residency.pipelines.call import Call
from residency.planner.request import Request, Setbacks
from residency.planner.schedule import Schedule
from residency.planner.strategies import plan
from residency.runtime.execution import Execution
from residency.runtime.registry import machine_for, try_station
from residency.runtime.scratch import measure_scratch

NO_SETBACKS = Setbacks()


class Prepared(NamedTuple):
    request: Request
    schedule: Schedule
    ledger: Ledger | None


def prepare(
    call: Call,
    recording: Recording,
    graph: Graph,
    setbacks: Setbacks = NO_SETBACKS,
    execution: Execution | None = None,
) -> Prepared:
    """Plan. Only if the plan uses the device, open it, and plan again with what that shows."""
    request, ledger = _advised(call, recording, graph, setbacks)
    schedule = plan(graph, request)
    if not (schedule.uses_gpu or graph.touches_device):
        return Prepared(request, schedule, ledger)
    gpu = request.machine.gpu
    station = try_station(call.options.device) if execution else call.station_for_samples()
    # Opening a GPU can correct what was known of it, or show that it does not work.
    if machine_for(call.options.device).gpu is not gpu:
        request, ledger = _advised(call, recording, graph, setbacks)
    if station is None:
        return Prepared(request, plan(graph, request), ledger)
    is_managed = request.strategy == "unified"
    if execution is not None:
        execution.use(station, request.memory_limit, managed=is_managed)
    issued = (i for s in schedule.stages if s.side == "gpu" for i in s.instructions)
    on_gpu = (instruction.operation for instruction in issued if not instruction.members)
    if scratch := measure_scratch(on_gpu, recording, station, request.limit):
        request = replace(request, scratch=scratch)
    schedule = plan(graph, request)
    if is_managed:
        free = (execution and execution.managed_room) or station.device.managed.free_bytes()
    else:
        held = execution.meter.held_bytes if execution else 0
        free = held + station.device.spare_bytes(schedule.peak_device_bytes - held)
    if schedule.peak_device_bytes > free:
        request = replace(request, free_bytes=free)
        schedule = plan(graph, request)
    return Prepared(request, schedule, ledger)


def _advised(
    call: Call, recording: Recording, graph: Graph, setbacks: Setbacks
) -> tuple[Request, Ledger | None]:
    """The request, with what has been measured if `auto` has a choice of sides."""
    request = call.request()
    machine, ledger = request.machine, None
    if call.advice is not None:
        request = call.advice(graph, request)
    elif request.strategy == "auto" and machine.gpu and not machine.missing:
        from_specs = len({*recording.on_host, *recording.on_device}) < len(recording.inputs)
        if not from_specs:
            ledger = ledger_of(recording, graph, request)
            request = ledger.advise(recording, graph, request, call.options.device)
    return request if setbacks is NO_SETBACKS else replace(request, setbacks=setbacks), ledger
