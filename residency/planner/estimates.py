"""Estimated times. They follow from sizes alone."""

from collections.abc import Iterable

from residency.core.costs import Costs, Side
from residency.graph.nodes import Operation, Step
from residency.planner.schedule import Stage, Transfer
from residency.planner.windows import redundancy

#: A kernel's body is opaque, and is taken to be this many elementwise operations.
_PASSES_IN_A_KERNEL = 3


def step_seconds(step: Step, side: Side, costs: Costs) -> float:
    """A step's time on one side, without its crossings."""
    return sum(
        operation_seconds(op, side, costs, costs.threads if op.traits.cuts and side == "cpu" else 1)
        for op in step.operations
    )


def stage_seconds(stage: Stage, costs: Costs) -> float:
    chunks = len(stage.chunks)
    pairs = zip(stage.operations, redundancy(stage), strict=True)
    compute = sum(operation_seconds(op, stage.side, costs, chunks, more) for op, more in pairs)
    if stage.side == "cpu":
        return compute
    before = _link_seconds((up for up in stage.uploads if up.access.axis is None), costs)
    up = _link_seconds(stage.uploads, costs) - before
    lanes = (up, compute, _link_seconds(stage.downloads, costs))
    if stage.depth == 1:
        return costs.stage_overhead + before + sum(lanes)
    # The busiest lane sets the pace. The others add one chunk's worth, at the start or the end.
    return costs.stage_overhead + before + max(lanes) + (sum(lanes) - max(lanes)) / chunks


def operation_seconds(
    operation: Operation, side: Side, costs: Costs, chunks: int = 1, redundancy: float = 1.0
) -> float:
    passes = _PASSES_IN_A_KERNEL if operation.traits.is_kernel else 1
    nbytes = sum(value.spec.nbytes for value in (*operation.inputs, *operation.outputs))
    nbytes = round(nbytes * redundancy)
    if side == "cpu":
        return passes * costs.cpu_seconds(nbytes, threads=chunks)
    return passes * costs.gpu_seconds(nbytes, launches=chunks)


def _link_seconds(transfers: Iterable[Transfer], costs: Costs) -> float:
    return sum(costs.link_seconds(t.crossing.nbytes, t.crossing.copies) for t in transfers)
