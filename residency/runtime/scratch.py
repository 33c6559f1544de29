"""Measuring the device memory that kernels need besides their inputs and outputs.

A kernel runs on two small synthetic samples, one twice as long as the other, and a line is drawn
through the two peaks. Real runs teach nothing here, so that the same call always gets the same
chunks. A measurement that is too low costs a retry with shorter ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from traceback import clear_frames

from residency.core.spec import Spec, resized
from residency.core.trees import leaves
from residency.core.units import KIB, MIB, rounded_up
from residency.devices.protocol import Meter
from residency.ir.calls import Body
from residency.ir.nodes import Operation, Scratch
from residency.ir.samples import Sampled, key_of, like_the_last_chunk
from residency.runtime.compute import call_body
from residency.runtime.device_context import DeviceContext
from residency.runtime.sampling import on_device, synthetic_inputs
from residency.runtime.sides import DeviceArrays
from residency.trace.trace import Trace

_SAMPLE_BYTES = 256 * KIB
_LARGEST_SAMPLE = 128 * MIB
_SHARE_OF_LIMIT = 128
#: Samples may pass a limit as small as this, so that what cannot fit it is known beforehand.
_ROOM_FOR_SAMPLES = 4 * MIB


def measure_scratch(
    operations: Iterable[Operation], trace: Trace, context: DeviceContext, limit: int | None
) -> tuple[tuple[int, Scratch], ...]:
    """The scratch of those operations that may be sampled, and that need any."""
    measured = []
    for op in operations:
        if op.id in trace.measured and op.traits.rules:
            memory, body = trace.measured[op.id], trace.bodies[op.id]
            key = key_of(body.arguments, context.device.gpu, limit, floats=False)
            if (scratch := memory.get(key)) is None:
                scratch = _measure(op, trace, context, limit)
                if key is not None:
                    memory[key] = scratch
            measured.append((op.id, scratch))
    return tuple((number, scratch) for number, scratch in measured if scratch != Scratch())


def _measure(op: Operation, trace: Trace, context: DeviceContext, limit: int | None) -> Scratch:
    target = _SAMPLE_BYTES if limit is None else min(_SAMPLE_BYTES, limit // _SHARE_OF_LIMIT)
    points = []
    for specs in _samples(op, target):
        if 0 < min(spec.size for spec in specs) <= sum(s.nbytes for s in specs) <= _LARGEST_SAMPLE:
            meter = Meter(limit=None if limit is None else max(limit, _ROOM_FOR_SAMPLES))
            try:
                work = (
                    _peaks,
                    trace.bodies[op.id],
                    trace.sampled(op, specs),
                    context,
                    meter,
                )
                passing, lasting = on_device(context, meter, *work)
            except Exception as error:  # If the fault is real, the run reports it, on real data.
                clear_frames(error.__traceback__)
                break
            points.append((_scaling_bytes(op, specs), passing, lasting))
    if not points:
        return Scratch()
    (small, low, _), (large, high, lasting) = points[0], points[-1]
    slope = (high - low) / (large - small) if large > small else high / large
    slope = min(max(slope, 0.0), high / large)
    return Scratch(round(high - slope * large), round(slope, 3), lasting=round(lasting / large, 3))


def _samples(op: Operation, target: int) -> list[list[Spec]]:
    """The specs of a sample of about `target` bytes, and of one twice as long on one axis."""
    small = large = [value.spec for value in op.inputs]
    for number, rule in enumerate(op.traits.rules):
        nbytes = _scaling_bytes(op, small)
        if number and nbytes <= 2 * target:
            break
        slices = min(target * rule.length // max(nbytes, 1), rule.length // 2)
        strides = max(slices // rule.index_map.take, 1)
        short, long = (
            like_the_last_chunk(rule.length, rule.index_map, strides * n) for n in (1, 2)
        )
        small = [resized(spec, at, short) for spec, at in zip(small, rule.inputs, strict=True)]
        long = short if number else long
        large = [resized(spec, at, long) for spec, at in zip(large, rule.inputs, strict=True)]
    return [small] if small == large else [small, large]


def _scaling_bytes(op: Operation, specs: Sequence[Spec]) -> int:
    return sum(spec.nbytes for spec in compress(specs, op.scaling))


def _peaks(
    body: Body, specs: Sequence[Sampled], context: DeviceContext, meter: Meter
) -> tuple[int, int]:
    """The bytes that one call holds for a while, and those that it leaves behind."""
    arrays = DeviceArrays(context.device)
    inputs = [arrays.guarded(x, at_risk=False) for x in synthetic_inputs(specs, arrays)]
    meter.peak_bytes = before = meter.held_bytes
    outputs = [arrays.own(leaf) for leaf in leaves(call_body(body, "gpu", inputs))]
    made = sum(rounded_up(x.nbytes, context.device.gpu.granule) for x in outputs if x is not None)
    del outputs
    lasting = meter.held_bytes - before
    return max(meter.peak_bytes - before - made - lasting, 0), lasting
