"""Timing operations on small synthetic samples.

Each sample runs once to warm up, and again on the clock. A short one comes first, and gives the
cost of a call. A longer one follows only if the whole operation is long enough to matter and the
short one was quick. The GPU is timed as it will run, fused, and is waited for.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from traceback import clear_frames
from typing import Any, NamedTuple

import numpy as np

from residency.codegen.lowering import traced
from residency.core.costs import Side, Timing
from residency.core.spec import Spec, resized
from residency.core.units import KIB, MIB
from residency.devices.protocol import Meter
from residency.ir.nodes import Operation
from residency.ir.samples import Sampled, like_the_last_chunk
from residency.ir.splits import ELEMENTWISE, placed_rules
from residency.measure.fingerprints import fingerprint
from residency.planner.schedule import Instruction
from residency.runtime.compute import call_body
from residency.runtime.device_context import DeviceContext
from residency.runtime.sampling import on_device, synthetic_inputs
from residency.runtime.sides import HOST, Arrays, DeviceArrays
from residency.runtime.threads import CancelScope
from residency.trace.trace import Trace

Figures = dict[tuple[int, Side], Timing]
Work = Callable[[list[Any]], object]

_SHORT = 16 * KIB
#: On the CPU, a chunk. On the GPU, enough to show beside a launch.
_LONG = {"cpu": 1 * MIB, "gpu": 16 * MIB}
_LARGEST_SAMPLE = 64 * MIB
#: Less than this, for a whole operation, is not worth a longer sample.
_NEGLIGIBLE = 100e-6
#: A longer sample is cut down until it should take no more.
_SLOWEST_SAMPLE = 20e-3
#: A first call that takes longer is not repeated, though it may have included compiling.
_SLOWEST_REPEAT = {"cpu": 2.0, "gpu": math.inf}
_MOST_REMEMBERED = 4096

#: Seconds by what was timed, where, and on which specs. None if it failed.
_remembered: dict[object, float | None] = {}


class _Subject(NamedTuple):
    operation: Operation
    fingerprint: object
    work: Work
    sampled: Callable[[Sequence[Spec]], Sequence[Sampled]] = list


def may_be_timed(op: Operation, trace: Trace) -> bool:
    """A kernel that is uncut, impure or declares its result never meets synthetic data."""
    if any(rule.slice_maps or set(rule.inputs) <= {None} for rule in op.traits.rules):
        return False  # Its result does not shrink with its inputs.
    return not op.traits.is_kernel or op.id in trace.measured or op.traits.terms > 0


def time_on_cpu(operations: Iterable[Operation], trace: Trace) -> Figures:
    figures: Figures = {}
    for op in operations:
        may = op.traits.only != "gpu" and may_be_timed(op, trace)
        if may and (timing := _timed(_alone(op, trace, "cpu"), None, None)):
            figures[op.id, "cpu"] = timing
    return figures


def time_on_gpu(
    instructions: Iterable[Instruction], trace: Trace, context: DeviceContext, limit: int | None
) -> Figures:
    """A fused launch's time is shared equally among its members."""
    figures: Figures = {}
    for instruction in instructions:
        operations = [part.operation for part in instruction.parts]
        is_plain = not (instruction.deferred or instruction.is_indexed)
        if not (is_plain and all(may_be_timed(op, trace) for op in operations)):
            continue
        subject = _alone(operations[0], trace, "gpu")
        if instruction.members:
            subject = _fused(instruction, trace)
        if timing := _timed(subject, context, limit):
            share = Timing(timing.per_call / len(operations), timing.seconds / len(operations))
            figures.update({(op.id, "gpu"): share for op in operations})
    return figures


def _alone(op: Operation, trace: Trace, side: Side) -> _Subject:
    body = trace.bodies[op.id]
    work, sampled = (
        functools.partial(call_body, body, side),
        functools.partial(trace.sampled, op),
    )
    return _Subject(op, fingerprint(op, trace), work, sampled)


def _fused(instruction: Instruction, trace: Trace) -> _Subject:
    op, members = instruction.operation, [member.operation for member in instruction.members]
    calls = [(trace.bodies[each.id], each.inputs, each.outputs) for each in members]
    found = CancelScope().call(traced, calls, op.inputs, op.outputs)
    axes, specs = ELEMENTWISE.align(op.name, op.inputs), [op.outputs[0].spec]
    rules = placed_rules(axes, [(axis.number,) for axis in axes], specs)
    shrinkable = replace(op, traits=replace(op.traits, rules=rules))
    graph = found and found.graph
    return _Subject(shrinkable, graph, lambda inputs: found and found.on(inputs).outputs())


def _timed(subject: _Subject, context: DeviceContext | None, limit: int | None) -> Timing | None:
    op, longest = subject.operation, _LONG["gpu" if context else "cpu"]
    room = _LARGEST_SAMPLE if limit is None else min(_LARGEST_SAMPLE, limit // 8)
    specs, share = _shrunk(op, _SHORT)
    nbytes = sum(spec.nbytes for spec in specs)
    if (
        not 0 < nbytes <= (room if op.traits.rules else _SHORT)
        or (short := _seconds(subject, specs, context, limit)) is None
    ):
        return None
    if share == 1 or short / share < _NEGLIGIBLE:
        return Timing(short, 0.0) if context else Timing(0.0, short / share)
    affordable = (
        longest if context and short < _SLOWEST_SAMPLE / 10 else nbytes * _SLOWEST_SAMPLE / short
    )
    specs, more = _shrunk(op, min(longest, room // 2, round(affordable)))
    if more < 2 * share or (long := _seconds(subject, specs, context, limit)) is None:
        return Timing(short, 0.0) if context else Timing(0.0, short / share)
    seconds = min(max(long - short, 0.0) / (more - share), long / more)
    return Timing(max(long - seconds * more, 0.0), seconds)


def _shrunk(op: Operation, nbytes: int) -> tuple[list[Spec], float]:
    """Inputs of which the largest that is cut has about this size, and their share of the work."""
    specs, share = [value.spec for value in op.inputs], 1.0
    for rule in op.traits.rules:
        pairs = list(zip(specs, rule.inputs, strict=True))
        largest = max(spec.nbytes for spec, axis in pairs if axis is not None)
        if largest > (nbytes if share == 1 else 2 * nbytes):
            strides = max(nbytes * rule.length // largest // rule.index_map.take, 2)
            length = like_the_last_chunk(rule.length, rule.index_map, strides)
            specs = [resized(spec, axis, length) for spec, axis in pairs]
            share *= length / rule.length
    return specs, share


def _seconds(
    subject: _Subject, specs: Sequence[Spec], context: DeviceContext | None, limit: int | None
) -> float | None:
    key = (subject.fingerprint, context and context.device.gpu, *specs)
    if (seconds := _remembered.get(key, math.nan)) is not None and math.isnan(seconds):
        try:
            if context is None:
                seconds = CancelScope().call(
                    _clocked, subject.work, subject.sampled(specs), HOST, lambda: None
                )
            else:
                arrays, wait = DeviceArrays(context.device), context.device.compute.synchronize
                work = (_clocked, subject.work, subject.sampled(specs), arrays, wait)
                seconds = on_device(context, Meter(limit=limit), *work)
        except Exception as error:  # If the fault is real, the run reports it, on real data.
            clear_frames(error.__traceback__)
            seconds = None
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = seconds
    return seconds


def _clocked(
    work: Work, specs: Sequence[Sampled], arrays: Arrays, wait: Callable[[], None]
) -> float:
    inputs = [arrays.guarded(x, at_risk=False) for x in synthetic_inputs(specs, arrays)]
    times: list[float] = []
    wait()
    with np.errstate(all="ignore"):
        while len(times) < 2 or (len(times) < 4 and sum(times[1:]) < _SLOWEST_SAMPLE / 10):
            started = time.perf_counter()
            work(inputs)
            wait()
            times.append(time.perf_counter() - started)
            if times[0] > _SLOWEST_REPEAT[arrays.side]:
                break
    return min(times)
