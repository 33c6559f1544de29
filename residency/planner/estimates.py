"""Predicted times. What has been measured is used, and the rest follows from sizes.

A stage's work goes down lanes that run side by side. The busiest sets the pace, and the others add
one chunk's worth, at the start or the end.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

from residency.core.costs import Costs, Machine, Side, Timing
from residency.core.units import MIB
from residency.ir.nodes import Operation, Step
from residency.planner.schedule import Access, Bound, Forecast, Instruction, Stage
from residency.planner.windows import redundancy

#: A kernel's body that is neither timed nor traced is taken to be this many operations.
_PASSES_IN_A_KERNEL = 3
#: A GPU evaluates about so many terms of a scalar graph in the time that it moves a byte.
_TERMS_FOR_A_BYTE = 16
#: For one step of a recursive filter on the GPU.
_SERIAL_SECONDS = 40e-9
#: The allocator recycles smaller blocks, and asks the system for each larger one.
_FRESH_FROM = 32 * MIB

_Model = tuple[Callable[[float], float], dict[Bound, float]]
"""A stage's time for its kernels' work, and each lane's time. For compute, that is per second."""


def timing_of(operation: Operation, side: Side, costs: Costs) -> Timing:
    if (timed := costs.timings.figures.get((operation.id, side))) is not None:
        return timed
    traits, nbytes = operation.traits, _nbytes(operation)
    passes = traits.passes or (_PASSES_IN_A_KERNEL if traits.is_kernel else 1)
    if side == "cpu":
        passes = max(passes, traits.terms // 2) if traits.is_kernel else passes
        return Timing(passes * costs.cpu_overhead, passes * nbytes / costs.cpu_rate)
    if traits.inline and not traits.folds and not traits.inline.terms:
        return Timing(0.0, 0.0)
    if traits.terms:  # It shares its launch, and its reads and writes, with its neighbours.
        return Timing(0.0, nbytes / costs.gpu_rate / _PASSES_IN_A_KERNEL)
    seconds = max(passes * nbytes / costs.gpu_rate, traits.serial * _SERIAL_SECONDS)
    return Timing(passes * costs.launch_overhead, seconds)


def step_seconds(step: Step, side: Side, costs: Costs) -> float:
    """A step's time on one side, without its crossings."""
    total = 0.0
    for op in step.operations:
        timing = timing_of(op, side, costs)
        seconds = timing.seconds
        if side == "cpu":
            seconds *= costs.timings.corrections.get((op.id, side), 1.0)
            seconds /= costs.speed_up(costs.threads if op.traits.rules else 1)
        total += timing.per_call + seconds
    return total


def forecast(stage: Stage, machine: Machine) -> Forecast:
    costs = machine.costs
    timings = [_timing(each, stage.side, costs) for each in stage.instructions]
    work = calls = 0.0
    for timing, more in zip(timings, redundancy(stage), strict=True):
        work += timing.seconds * more
        calls += timing.per_call * stage.count
    predict = _on_cpu if stage.side == "cpu" else _on_gpu
    seconds_with, lanes = predict(stage, machine, calls)
    pace, corrections = 1.0, costs.timings.corrections
    if corrections and stage.operations:
        pace = statistics.fmean(
            corrections.get((op.id, stage.side), 1.0) for op in stage.operations
        )
    files, encoding = _storage_seconds(stage, machine) if costs.stored else (0.0, 0.0)
    lanes["compute"] *= work + encoding
    lanes["files"] = files

    def total(work: float) -> float:
        """Codecs take the same cores as the CPU's kernels, and as the staging for the GPU's."""
        seconds = pace * seconds_with(work + encoding)
        return (
            seconds + files if stage.side == "cpu" else max(seconds, files + lanes["host memory"])
        )

    return Forecast(total(work), max(lanes, key=lanes.__getitem__), total(0.0))


def is_encoded(stage: Stage, access: Access, machine: Machine) -> bool:
    """Whether a result for a zstd store is compressed on the device, if there is room for that."""
    can_encode = machine.gpu is not None and machine.gpu.encodes and stage.side == "gpu"
    is_in_rows = len(stage.tilings) == 1 and stage.is_placed(access)
    return can_encode and is_in_rows and access.value.spec.nbytes >= machine.smallest_encoded


def _storage_seconds(stage: Stage, machine: Machine) -> tuple[float, float]:
    """The time that all cores take to read, decode, encode and write, and the device to encode."""
    costs, on_cpu = machine.costs, stage.side == "cpu"
    compressions = {each.id: each.compression for each in costs.stored}
    read = [(a, a.value.spec.nbytes) for a in stage.reads] if on_cpu else []
    read += [(up.access, up.crossing.nbytes) for up in stage.uploads]
    files = encoding = 0.0
    for access, nbytes in read:
        if access.value.id[0] < 0 and (kind := compressions.get(access.value.id)) is not None:
            files += nbytes / costs.file_rate + bool(kind) * nbytes / costs.decoding_rate
    for access in stage.keeps if on_cpu else [down.access for down in stage.downloads]:
        if kind := compressions.get(access.value.id):
            files += (nbytes := access.value.spec.nbytes) / costs.file_rate
            if kind == "zstd" and is_encoded(stage, access, machine):
                encoding += nbytes / costs.gpu_encoding_rate
            else:
                files += nbytes / costs.encoding_rate
    return files / costs.speed_up(costs.threads), encoding


def _timing(instruction: Instruction, side: Side, costs: Costs) -> Timing:
    if not instruction.members:
        return timing_of(instruction.operation, side, costs)
    traffic = _nbytes(instruction.operation) / costs.gpu_rate
    if instruction.is_indexed:
        terms = sum(_arithmetic(member.operation) for member in instruction.members)
        return Timing(
            costs.launch_overhead, max(traffic, terms / _TERMS_FOR_A_BYTE / costs.gpu_rate)
        )
    parts = [timing_of(member.operation, side, costs) for member in instruction.members]
    per_call = max(sum(part.per_call for part in parts), costs.launch_overhead)
    return Timing(per_call, max(sum(part.seconds for part in parts), traffic))


def _arithmetic(operation: Operation) -> int:
    traits = operation.traits
    return (traits.inline.terms if traits.inline else traits.terms) * operation.outputs[0].spec.size


def _on_cpu(stage: Stage, machine: Machine, calls: float) -> _Model:
    costs = machine.costs
    chunks, per_call = stage.count, costs.cpu_chunk_overhead * len(stage.instructions)
    if chunks == 1:
        calls += len(stage.instructions) * costs.cpu_overhead
        return lambda work: work + calls, {"compute": 1.0, "launches": calls}
    read = sum(a.value.spec.nbytes for a in stage.reads if a.axis is not None)
    written = [a.value.spec.nbytes for a in stage.keeps if a.axis is not None]
    memory = costs.copy_seconds(read, chunks) / 2
    memory += sum(costs.copy_seconds(n, chunks, fresh=n >= _FRESH_FROM) for n in written)
    gain, serial = costs.speed_up(chunks), calls + chunks * per_call

    def seconds_with(work: float) -> float:
        return costs.thread_overhead + max(work / gain + memory + serial / gain, serial)

    return seconds_with, {"compute": 1 / gain, "host memory": memory, "launches": serial}


def _on_gpu(stage: Stage, machine: Machine, calls: float) -> _Model:
    costs, pooled = machine.costs, machine.smallest_pooled
    chunks, up, down = stage.count, stage.moved["up"], stage.moved["down"]
    ups = downs = small = whole = 0
    for each in stage.uploads:
        ups += each.crossing.copies
        whole += each.crossing.nbytes * (each.access.axis is None)
    for each in stage.downloads:
        downs += each.crossing.copies
        small += each.crossing.nbytes * (each.access.value.spec.nbytes < pooled)
    is_direct = stage.fits_whole(machine.direct_bytes)
    staging = up and (costs.copy_seconds(up, 1) if is_direct else costs.staging_seconds(up))
    host = staging + (small and costs.copy_seconds(small, 1))
    rising, falling = up / costs.up_rate, down / costs.down_rate
    # Handing chunks between threads also holds up the staging, so it is not hidden.
    handing = costs.stage_overhead + (chunks - 1) * costs.gpu_chunk_overhead
    issuing = calls + (ups + downs) * costs.copy_overhead
    arriving = max(host, rising) + min(host, rising) / max(ups, 1)
    link = max(rising, falling, (up + down) / (2 * costs.link_rate))
    ahead = whole / max(up, 1)

    def seconds_with(work: float) -> float:
        serial = arriving + max(work, issuing) + falling
        busiest = max(link, arriving, ahead * arriving + max(work, issuing, falling))
        return handing + (busiest + (serial - busiest) / chunks if stage.depth > 1 else serial)

    return seconds_with, {
        "link": link if stage.depth > 1 else rising + falling,
        "host memory": host,
        "compute": 1.0,
        "launches": handing + issuing,
    }


def _nbytes(operation: Operation) -> int:
    return sum([value.spec.nbytes for value in (*operation.inputs, *operation.outputs)])
