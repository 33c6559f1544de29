"""Which operations are shared out over workers, and in which slabs.

Operations that hand slabs to one another, or read the same ones, form a **family**. It has one set
of edges, so slab 3 of all its phases can run on one worker, and find there what the last one left.
A change of side does not end a family, but a change of axis or a reduction does. So do halos that
add up to more than a slab, and an index whose window lies far from the others'.

A family too small for two slabs runs on whole arrays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from residency.core.costs import Side
from residency.graph.nodes import Cut, Graph, Operation, Value
from residency.planner.cuts import choose_cuts
from residency.planner.grouping import barriers, cropped
from residency.planner.phases import Edges, Part, Tap
from residency.planner.request import Request
from residency.planner.schedule import ON_WHOLE_ARRAYS
from residency.planner.slabs import Fleet, blocks_in, by_memory, by_workers, edges_for
from residency.planner.wiring import with_axes

#: An index is far if it crops more than this share of a slab.
_FAR = 1 / 4


@dataclass(frozen=True)
class Families:
    parts: Mapping[int, Part]
    """By operation, in the program's order."""
    broken: Mapping[int, set[Value]]
    """For each operation, the values that must come to it by way of the host."""
    family_of: Mapping[int, int]
    """For the operations that are shared out."""
    edges: Mapping[int, Edges]
    """By family."""


def families_of(
    graph: Graph, sides: Mapping[int, Side], request: Request, fleet: Fleet
) -> Families:
    operations = sorted(graph.operations, key=lambda op: op.id)
    alike: dict[int, Side] = dict.fromkeys(sides, "gpu" if "gpu" in sides.values() else "cpu")
    cuts = choose_cuts(_following_blocks(operations, fleet), alike, request)
    cuts = {number: cut for number, cut in cuts.items() if number not in fleet.whole}
    hosted = _hosted(graph, sides, cuts, request)
    steps = {op.id: step.name for step in graph.steps for op in step.operations}
    parts = {op.id: _part(op, steps[op.id], sides[op.id], cuts.get(op.id)) for op in operations}

    def count(members: Iterable[Part], at_least: int) -> int:
        members = list(members)
        values = {tap.value for tap in _cut_taps(members)}
        workers = fleet.gpu_workers if any(p.side == "gpu" for p in members) else fleet.workers
        held = (v.spec.nbytes for v in values & hosted if v.id not in fleet.filed)
        largest = max((value.spec.nbytes for value in values), default=0)
        counts = [at_least, by_workers(largest, workers, request.chunk_bytes)]
        return max(*counts, by_memory(max(held, default=0), fleet))

    blocks = _blocks_behind(operations, graph, fleet)
    most = count(parts.values(), max(blocks.values(), default=1))
    broken = barriers(operations, alike, cuts, 1 / most)
    _set_far_ones_apart(parts, broken, graph, _FAR / most)
    family_of, edges = dict[int, int](), dict[int, Edges]()
    for numbers in _related(parts, broken):
        members = [parts[number] for number in numbers]
        taps, length = _cut_taps(members), max(cuts[number].length for number in numbers)
        slabs = count(members, max(blocks.get(tap.value, 1) for tap in taps))
        # A slab must be long enough to be cut in two, so that its kernels can be checked.
        checked = (cuts[number] for number in numbers if parts[number].operation.traits.opaque)
        slabs = min([slabs, *(max(cut.length // (2 * cut.reach.take), 1) for cut in checked)])
        if len(found := edges_for(taps, length, slabs, fleet)) > 2:
            family_of |= dict.fromkeys(numbers, numbers[0])
            edges[numbers[0]] = found
    for number in parts.keys() - family_of.keys():
        parts[number] = _part(parts[number].operation, steps[number], sides[number], None)
    return Families(parts, broken, family_of, edges)


def _hosted(
    graph: Graph, sides: Mapping[int, Side], cuts: Mapping[int, Cut], request: Request
) -> set[Value]:
    """The values of which a worker may hold a whole slab in host memory, unless they are filed."""
    operations = list(graph.operations)
    if request.strategy in ON_WHOLE_ARRAYS:
        return {value for op in operations for value in (*op.inputs, *op.outputs)}
    across = barriers(operations, sides, cuts)
    # What the CPU reads after a barrier may have waited there for it.
    late = {op.id for op in operations if across[op.id]}
    for op in operations:
        late |= {op.id} if any(value.id[0] in late for value in op.inputs) else set()
    waiting = (v for op in operations if op.id in late and sides[op.id] == "cpu" for v in op.inputs)
    return {*graph.on_host, *graph.results, *waiting}.union(*across.values())


def _part(op: Operation, step: str, side: Side, cut: Cut | None) -> Part:
    return Part(op, step, side, cut, *with_axes(Tap, op, cut))


def _cut_taps(parts: Iterable[Part]) -> list[Tap]:
    taps = (tap for part in parts for tap in (*part.inputs, *part.outputs))
    return list(dict.fromkeys(tap for tap in taps if tap.axis is not None))


def _following_blocks(operations: Sequence[Operation], fleet: Fleet) -> list[Operation]:
    """With each one's cuts reordered, so that it keeps to the axis that has the most blocks."""
    axes = {
        key: max(range(len(lengths)), key=lambda axis: len(lengths[axis]))
        for key, lengths in fleet.blocks.items()
        if blocks_in(key, fleet) > 1
    }
    reordered = []
    for op in operations:
        known = [(at, value) for at, value in enumerate(op.inputs) if value.id in axes]
        if known and op.traits.cuts:
            at, value = max(known, key=lambda item: item[1].spec.nbytes)
            cuts = sorted(op.traits.cuts, key=lambda cut: cut.inputs[at] != axes[value.id])
            made = zip(op.outputs, cuts[0].outputs, strict=True)
            axes |= {output.id: axis for output, axis in made if axis is not None}
            op = replace(op, traits=replace(op.traits, cuts=tuple(cuts)))
        reordered.append(op)
    return reordered


def _blocks_behind(operations: Sequence[Operation], graph: Graph, fleet: Fleet) -> dict[Value, int]:
    """For each value that follows from a Dask array, how many blocks of that size it would fill."""
    blocks = {v: max(blocks_in(v.id, fleet), 1) for v in graph.on_host if v.id in fleet.blocks}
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
        if (cut := part.cut) is None:
            continue
        values = {tap.value for tap in part.inputs if tap.axis is not None}
        made = {value for value in values - broken[number] if value.id[0] in parts}
        is_shared = any(readers[v] > 1 or (v in made and v.id[0] in shared) for v in values)
        if is_shared and cut.gather == "place" and cropped(cut) > far * cut.length:
            broken[number].update(made)
            apart = (tap._replace(lane=number) for tap in part.inputs)
            parts[number] = part._replace(inputs=tuple(apart))
        elif is_shared or len(part.outputs) > 1:
            shared.add(number)


def _related(parts: Mapping[int, Part], broken: Mapping[int, set[Value]]) -> list[list[int]]:
    ties: nx.Graph[int | Tap] = nx.Graph()
    for number, part in parts.items():
        for tap in (tap for tap in part.inputs if tap.axis is not None):
            is_handed = tap.value.id[0] in parts and tap.value not in broken[number]
            ties.add_edge(number, tap.value.id[0] if is_handed else tap)
    components = nx.connected_components(ties)
    return sorted(sorted(node for node in nodes if isinstance(node, int)) for nodes in components)
