"""Which operations are shared out over workers, and in which slabs.

Operations that hand slabs to one another, or read the same ones, form a **slab group**. It has one
tiling, so slab 3 of all its phases can run on one worker, and find there what the last one
left. A change of side does not end a slab group, but a change of axis or a reduction does. So do
halos that add up to more than a slab, and an index whose window lies far from the others'.

A slab group too small for two slabs runs on whole arrays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from residency.core.costs import Side
from residency.ir.nodes import Graph, Operation, SplitRule, Value
from residency.ir.steps import leaders
from residency.planner.levels import barriers, cropped, edges_of
from residency.planner.phases import Part
from residency.planner.request import Request
from residency.planner.schedule import ON_WHOLE_ARRAYS, Access, Tiling
from residency.planner.slabs import Resources, blocks_in, by_memory, by_workers, tiling_for
from residency.planner.split_rules import choose_rules
from residency.planner.wiring import accesses_of

#: An index is far if it crops more than this share of a slab.
_FAR = 1 / 4


@dataclass(frozen=True)
class SlabGroups:
    parts: Mapping[int, Part]
    """By operation, in the program's order."""
    broken: Mapping[int, set[Value]]
    """For each operation, the values that must come to it by way of the host."""
    group_of: Mapping[int, int]
    """For the operations that are shared out."""
    tilings: Mapping[int, Tiling]
    """By slab group."""


def slab_groups_of(
    graph: Graph, sides: Mapping[int, Side], request: Request, resources: Resources
) -> SlabGroups:
    operations = sorted(graph.operations, key=lambda op: op.id)
    alike: dict[int, Side] = dict.fromkeys(sides, "gpu" if "gpu" in sides.values() else "cpu")
    rules = choose_rules(
        _following_blocks(map(_without_scans, operations), resources), alike, request
    )
    rules = {number: rule for number, rule in rules.items() if number not in resources.whole}
    hosted = _hosted(graph, sides, rules, request)
    steps = {op.id: step.name for step in graph.steps for op in step.operations}
    parts = {op.id: _part(op, steps[op.id], sides[op.id], rules.get(op.id)) for op in operations}

    def count(members: Iterable[Part], at_least: int) -> int:
        members = list(members)
        values = {access.value for access in _cut_accesses(members)}
        workers = (
            resources.gpu_workers if any(p.side == "gpu" for p in members) else resources.workers
        )
        held = (v.spec.nbytes for v in values & hosted if v.id not in resources.filed)
        largest = max((value.spec.nbytes for value in values), default=0)
        counts = [at_least, by_workers(largest, workers, request.chunk_bytes)]
        return max(*counts, by_memory(max(held, default=0), resources))

    blocks = _blocks_behind(operations, graph, resources)
    most = count(parts.values(), max(blocks.values(), default=1))
    broken = barriers(edges_of(operations, alike, rules, (), 1 / most))
    _set_far_ones_apart(parts, broken, graph, _FAR / most)
    group_of, tilings = dict[int, int](), dict[int, Tiling]()
    for numbers in _related(parts, broken):
        members = [parts[number] for number in numbers]
        accesses, length = _cut_accesses(members), max(rules[number].length for number in numbers)
        slabs = count(members, max(blocks.get(access.value, 1) for access in accesses))
        # A slab must be long enough to be cut in two, so that its kernels can be checked.
        checked = (rules[number] for number in numbers if parts[number].operation.traits.opaque)
        slabs = min(
            [slabs, *(max(rule.length // (2 * rule.index_map.take), 1) for rule in checked)]
        )
        if len(found := tiling_for(accesses, length, slabs, resources)) > 1:
            group_of |= dict.fromkeys(numbers, numbers[0])
            tilings[numbers[0]] = found
    for number in parts.keys() - group_of.keys():
        parts[number] = _part(parts[number].operation, steps[number], sides[number], None)
    return SlabGroups(parts, broken, group_of, tilings)


def _hosted(
    graph: Graph, sides: Mapping[int, Side], rules: Mapping[int, SplitRule], request: Request
) -> set[Value]:
    """The values of which a worker may hold a whole slab in host memory, unless they are filed."""
    operations = list(graph.operations)
    if request.strategy in ON_WHOLE_ARRAYS:
        return {value for op in operations for value in (*op.inputs, *op.outputs)}
    across = barriers(edges_of(operations, sides, rules))
    # What the CPU reads after a barrier may have waited there for it.
    late = {op.id for op in operations if across[op.id]}
    for op in operations:
        late |= {op.id} if any(value.id[0] in late for value in op.inputs) else set()
    waiting = (v for op in operations if op.id in late and sides[op.id] == "cpu" for v in op.inputs)
    return {*graph.on_host, *graph.results, *waiting}.union(*across.values())


def _part(op: Operation, step: str, side: Side, rule: SplitRule | None) -> Part:
    return Part(op, step, side, rule, *accesses_of(op, (rule,)))


def _cut_accesses(parts: Iterable[Part]) -> list[Access]:
    accesses = (access for part in parts for access in (*part.inputs, *part.outputs))
    return list(dict.fromkeys(access for access in accesses if access.axis is not None))


def _without_scans(op: Operation) -> Operation:
    """Slabs along a scan's own axis could only wait for one another."""
    rules = tuple(rule for rule in op.traits.rules if not rule.scan)
    return op if rules == op.traits.rules else replace(op, traits=replace(op.traits, rules=rules))


def _following_blocks(operations: Iterable[Operation], resources: Resources) -> list[Operation]:
    """With each one's cuts reordered, so that it keeps to the axis that has the most blocks."""
    axes = {
        key: max(range(len(lengths)), key=lambda axis: len(lengths[axis]))
        for key, lengths in resources.blocks.items()
        if blocks_in(key, resources) > 1
    }
    reordered = []
    for op in operations:
        known = [(at, value) for at, value in enumerate(op.inputs) if value.id in axes]
        if known and op.traits.rules:
            at, value = max(known, key=lambda item: item[1].spec.nbytes)
            rules = sorted(op.traits.rules, key=lambda rule: rule.inputs[at] != axes[value.id])
            made = zip(op.outputs, rules[0].outputs, strict=True)
            axes |= {output.id: axis for output, axis in made if axis is not None}
            op = replace(op, traits=replace(op.traits, rules=tuple(rules)))
        reordered.append(op)
    return reordered


def _blocks_behind(
    operations: Sequence[Operation], graph: Graph, resources: Resources
) -> dict[Value, int]:
    """For each value that follows from a Dask array, how many blocks of that size it would fill."""
    blocks = {
        v: max(blocks_in(v.id, resources), 1) for v in graph.on_host if v.id in resources.blocks
    }
    for op in operations:
        if known := [value for value in op.inputs if value in blocks and value.spec.size]:
            source = max(known, key=blocks.__getitem__)
            for value in op.outputs:
                share = min(value.spec.size / source.spec.size, 1)
                blocks[value] = max(round(blocks[source] * share), 1)
    return blocks


def _set_far_ones_apart(
    parts: dict[int, Part], broken: Mapping[int, set[Value]], graph: Graph, far: float
) -> None:
    """One window would have to span all that lies between theirs and those of other readers."""
    readers = Counter([*(v for op in graph.operations for v in set(op.inputs)), *graph.results])
    shared: set[int] = set()
    for number, part in parts.items():
        if (rule := part.rule) is None:
            continue
        values = {access.value for access in part.inputs if access.axis is not None}
        made = {value for value in values - broken[number] if value.id[0] in parts}
        is_shared = any(readers[v] > 1 or (v in made and v.id[0] in shared) for v in values)
        if is_shared and rule.combine == "place" and cropped(rule) > far * rule.length:
            broken[number].update(made)
            apart = (replace(access, lane=number) for access in part.inputs)
            parts[number] = part._replace(inputs=tuple(apart))
        elif is_shared or len(part.outputs) > 1:
            shared.add(number)


def _related(parts: Mapping[int, Part], broken: Mapping[int, set[Value]]) -> list[list[int]]:
    ties: list[tuple[object, object]] = []
    for number, part in parts.items():
        for access in (access for access in part.inputs if access.axis is not None):
            is_handed = access.value.id[0] in parts and access.value not in broken[number]
            ties.append((number, access.value.id[0] if is_handed else access))
    leader, groups = leaders(ties), dict[object, list[int]]()
    for number in (number for number, part in parts.items() if part.rule):
        groups.setdefault(leader(number), []).append(number)
    return list(groups.values())
