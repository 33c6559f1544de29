"""Estimated times and device memory. They follow from sizes alone."""

from collections.abc import Iterable, Sequence
from itertools import compress

from residency.core.costs import Costs, Side
from residency.graph.nodes import Graph, Operation, Step
from residency.planner.schedule import Access, Stage, Transfer

#: A kernel's body is opaque, and is taken to be this many elementwise operations.
_PASSES_IN_A_KERNEL = 3


def step_seconds(step: Step, side: Side, costs: Costs) -> float:
    """A step's time on one side, without its crossings."""
    return sum(
        _operation_seconds(
            op, side, costs, costs.threads if op.traits.cuts and side == "cpu" else 1
        )
        for op in step.operations
    )


def stage_seconds(stage: Stage, costs: Costs) -> float:
    chunks = len(stage.chunks)
    operations = (instruction.operation for instruction in stage.instructions)
    compute = sum(_operation_seconds(op, stage.side, costs, chunks) for op in operations)
    if stage.side == "cpu":
        return compute
    before = _link_seconds((up for up in stage.uploads if up.access.axis is None), costs)
    up = _link_seconds(stage.uploads, costs) - before
    lanes = (up, compute, _link_seconds(stage.downloads, costs))
    # The busiest lane sets the pace. The others add one chunk's worth, at the start or the end.
    return costs.stage_overhead + before + max(lanes) + (sum(lanes) - max(lanes)) / chunks


def device_peaks(graph: Graph, stages: Sequence[Stage], depth: int) -> list[int]:
    """The device bytes that each stage holds at most, leaving out temporaries inside kernels."""
    stored = sum(value.spec.nbytes for value in graph.on_device)
    peaks = []
    for stage in stages:
        if stage.side == "cpu":
            peaks.append(0)
            continue
        stored += sum(up.crossing.nbytes for up in stage.uploads if up.access.axis is None)
        kept = sum(access.value.spec.nbytes for access in stage.keeps)
        peaks.append(stored + _working_bytes(stage, depth) + (kept if len(stage.chunks) > 1 else 0))
        stored += kept - sum(value.spec.nbytes for value in stage.drops)
    return peaks


def _working_bytes(stage: Stage, depth: int) -> int:
    def nbytes(accesses: Iterable[Access]) -> int:
        return sum(access.spec(stage.chunks.chunk_length).nbytes for access in accesses)

    in_flight = min(depth, len(stage.chunks))
    rings = in_flight * nbytes(up.access for up in stage.uploads if up.access.axis is not None)
    leaving = (in_flight - 1) * nbytes(down.access for down in stage.downloads)
    made = {access.key for instruction in stage.instructions for access in instruction.outputs}
    live = most = 0
    for instruction in stage.instructions:
        live += nbytes(instruction.outputs)
        most = max(most, live + nbytes(compress(instruction.inputs, instruction.at_risk)))
        live -= nbytes(access for access in instruction.frees if access.key in made)
    return rings + leaving + most


def _operation_seconds(operation: Operation, side: Side, costs: Costs, chunks: int) -> float:
    passes = _PASSES_IN_A_KERNEL if operation.traits.is_kernel else 1
    nbytes = sum(value.spec.nbytes for value in (*operation.inputs, *operation.outputs))
    if side == "cpu":
        return passes * costs.cpu_seconds(nbytes, threads=chunks)
    return passes * costs.gpu_seconds(nbytes, launches=chunks)


def _link_seconds(transfers: Iterable[Transfer], costs: Costs) -> float:
    return sum(costs.link_seconds(t.crossing.nbytes, t.crossing.copies) for t in transfers)
