"""Holding a schedule to the device's memory, before any work is done."""

from residency.core.costs import Machine
from residency.core.errors import PlanError
from residency.core.units import format_bytes
from residency.graph.nodes import Graph, Operation
from residency.planner.estimates import device_peaks
from residency.planner.schedule import Schedule, Strategy


def fits(schedule: Schedule, machine: Machine) -> bool:
    memory = machine.gpu.memory if machine.gpu else None
    return memory is None or schedule.peak_device_bytes <= memory


def refuse_too_large(
    graph: Graph, schedule: Schedule, machine: Machine, strategy: Strategy
) -> None:
    """Raise for a stage that cannot fit, unless the sizes of its inputs are only guessed."""
    gpu = machine.gpu
    assert gpu is not None and gpu.memory is not None
    guessed: set[int] = set()
    after_a_guess: set[int] = set()
    for op in graph.operations:
        if any(value.id[0] in guessed for value in op.inputs):
            after_a_guess.add(op.id)
        if op.traits.guessed or op.id in after_a_guess:
            guessed.add(op.id)
    peaks = device_peaks(graph, schedule.stages, machine.depth)
    for peak, stage in sorted(zip(peaks, schedule.stages, strict=True), key=lambda pair: -pair[0]):
        operations = [instruction.operation for instruction in stage.instructions]
        if peak > gpu.memory and not any(op.id in after_a_guess for op in operations):
            raise PlanError(
                f"The stage with {', '.join(stage.steps)} needs {format_bytes(peak)} on the "
                f"device, and {gpu.name} has {format_bytes(gpu.memory)}.\n"
                f"{_way_out(operations, strategy)}"
            )


def _way_out(operations: list[Operation], strategy: Strategy) -> str:
    for op in operations:
        if op.traits.is_kernel and not op.traits.cuts:
            less = " If it returns less than its input, declare returns=." * op.traits.guessed
            return (
                f"{op.name} ({op.source}) cannot be cut. If its rows are independent, add split=0. "
                f'To run it on the host, add where="cpu".{less}'
            )
    if strategy in ("naive", "resident"):
        return f'Strategy "{strategy}" works on whole arrays. Use "streamed" or "auto".'
    return (
        "That counts its chunks, and the whole arrays that stay on the device between stages. "
        'Lower chunk_bytes, pass the input in parts, or use strategy="cpu".'
    )
