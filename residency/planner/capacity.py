"""Holding a schedule to the device's memory: before any work, and after running out of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from residency.core.errors import PlanError
from residency.core.units import format_bytes
from residency.ir.nodes import Graph, Operation, Value
from residency.planner.request import MemoryConstraints, Request
from residency.planner.schedule import ON_WHOLE_ARRAYS, Schedule, Stage
from residency.planner.transfer_insertion import evictable

_MOST_HALVINGS = 12
#: After this many, the values stored beside the stage are the likelier cause.
_HALVINGS_BEFORE_EVICTING = 4


class CapacityError(PlanError):
    """A plan does not fit the device's memory."""


def too_large(graph: Graph, schedule: Schedule, request: Request) -> list[Stage]:
    """The stages that cannot fit, but for those whose sizes are only guessed."""
    limit = request.limit
    if limit is None or schedule.peak_device_bytes <= limit:
        return []
    unsure: set[int] = set()
    excused: set[int] = set()
    for op in graph.operations:
        if op.traits.dynamic or any(value.id[0] in unsure for value in op.inputs):
            excused.add(op.id)
        if op.traits.unsure or op.id in excused:
            unsure.add(op.id)
    over = (stage for stage in schedule.stages if stage.peak_bytes > limit)
    return [stage for stage in over if excused.isdisjoint(op.id for op in stage.operations)]


def refusal(stages: Sequence[Stage], request: Request) -> CapacityError:
    stage = max(stages, key=lambda stage: stage.peak_bytes)
    return CapacityError(
        f"{subject(stage)} needs {format_bytes(stage.peak_bytes)} on the device, and "
        f"{bound(request)}.\n{way_out(stage, request)}"
    )


def subject(stage: Stage) -> str:
    if not stage.steps:
        return "The result"
    steps = stage.steps if len(stage.steps) <= 6 else (*stage.steps[:4], "...", stage.steps[-1])
    return steps[0] if len(steps) == 1 else f"The stage with {', '.join(steps)}"


def bound(request: Request) -> str:
    gpu, limit = request.machine.gpu, request.limit
    assert gpu is not None
    if limit is None:
        return f"{gpu.name} is full"
    if limit == request.memory_limit:
        return f"memory_limit is {format_bytes(limit)}"
    return f"{gpu.name} has {format_bytes(limit)}{' to spare' * (limit == request.free_bytes)}"


def way_out(stage: Stage, request: Request) -> str:
    more = "Raise memory_limit" if request.limit == request.memory_limit else "Free some memory"
    if not stage.steps:
        return f'{more}, or use output="host".'
    for op in stage.operations:
        if op.traits.is_kernel and not op.traits.rules:
            why = "it has pure=False" if not op.traits.pure else "no axis of it may be cut"
            split = "If its rows are independent, add split=0. " * op.traits.pure
            less = " If it returns less than its input, declare returns=." * op.traits.guessed
            return (
                f"{op.name} ({op.source}) runs on whole arrays, because {why}. {split}"
                f'To run it on the host, add where="cpu".{less}'
            )
    if request.strategy in ON_WHOLE_ARRAYS:
        return f'Strategy "{request.strategy}" works on whole arrays. Use "streamed" or "auto".'
    largest = max(stage.operations, key=lambda op: sum(value.spec.nbytes for value in op.inputs))
    has_split = any(op.traits.opaque for op in stage.operations)
    return (
        "That is with the smallest tiles, their halos and scratch, and the arrays that arrive "
        f"uncut or must stay. Its largest operation is {largest.name} ({largest.source}). "
        f'{more}, {"let split name more axes, " * has_split}or use strategy="cpu".'
    )


def after_exhaustion(
    graph: Graph, stage: Stage, stored: Iterable[Value], request: Request
) -> MemoryConstraints | None:
    """What to plan with after a stage ran out of memory. None if nothing is left to try."""
    constraints, operations = request.constraints, stage.operations
    if not all(op.traits.pure for op in operations):
        return None
    own = {op.id for op in operations}
    halvings = len({fewest for number, fewest in constraints.halved if number in own})
    rule = [op.id for op in operations if op.traits.rules]
    # A loop would otherwise run out in the same way on every turn.
    kernels = {_fingerprint(op) for op in operations if op.traits.is_kernel}
    rule += [op.id for op in graph.operations if op.id not in own and _fingerprint(op) in kernels]
    can_shrink = stage.count == 1 or any(len(t[0]) > 1 for t in stage.tilings) or stage.depth > 1
    fewest = 2 * stage.count
    halves = (
        bool(rule and can_shrink)
        and request.strategy in ("auto", "streamed")
        and halvings < _MOST_HALVINGS
        and (rule[0], fewest) not in constraints.halved
    )
    if halves:
        constraints = replace(
            constraints, halved=(*constraints.halved, *((n, fewest) for n in rule))
        )
    if not halves or halvings >= _HALVINGS_BEFORE_EVICTING:
        values = {value.id for value in evictable(stage, stored)}
        constraints = replace(constraints, evicted=constraints.evicted | values)
    if constraints == request.constraints:
        constraints = _along_other_axes(stage, constraints)
    if constraints == request.constraints and request.strategy == "auto":
        movable = {op.id for op in operations if op.traits.only is None}
        constraints = replace(constraints, on_cpu=constraints.on_cpu | movable)
    return None if constraints == request.constraints else constraints


def _fingerprint(op: Operation) -> object:
    return op.name.partition("#")[0], op.source, op.traits, tuple(v.spec for v in op.inputs)


def _along_other_axes(stage: Stage, constraints: MemoryConstraints) -> MemoryConstraints:
    """Rule out the stage's cuts, where an operation has another, and start halving afresh."""
    parts = (part for instruction in stage.instructions for part in instruction.parts)
    tried = {(p.operation.id, rule) for p in parts for rule in p.rules[:1] if rule}
    tried |= constraints.too_coarse
    movable = {
        op.id for op in stage.operations if any((op.id, c) not in tried for c in op.traits.rules)
    }
    ruled_out = {pair for pair in tried if pair[0] in movable} - constraints.too_coarse
    if not ruled_out:
        return constraints
    halved = tuple(pair for pair in constraints.halved if pair[0] not in movable)
    return replace(constraints, halved=halved, too_coarse=constraints.too_coarse | ruled_out)
