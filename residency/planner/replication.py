"""Small work that each reader's kernel does for itself, such as coordinates from an `arange`.

It follows from next to nothing, and its readers take it uncut. As a stage of its own it would be a
barrier, and in a loop there would be one for each turn. So it leaves the graph before stages are
formed, and goes with each operation that reads it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from residency.core.costs import Side
from residency.core.units import KIB
from residency.ir.nodes import Graph, Operation, SplitRule, Value, distinct
from residency.planner.schedule import Rules

_LARGEST_SOURCE = 64 * KIB
#: Its readers' results have at least so many times its elements.
SPREAD = 8
_LONGEST_CHAIN = 64


def from_little(operations: Iterable[Operation]) -> set[int]:
    """The light operations that follow from small arrays alone, by a short chain."""
    depths: dict[int, int] = {}
    for op in operations:
        traits, inline = op.traits, op.traits.inline
        is_light = (
            max(inline.taps, default=0) < 2 and not inline.is_along_rows if inline else traits.terms
        )
        is_simple = is_light and traits.pure and len(op.outputs) == 1 and not traits.unsure
        are_small = (v.id[0] in depths or v.spec.nbytes <= _LARGEST_SOURCE for v in op.inputs)
        if is_simple and all(are_small):
            depth = 1 + max([depths.get(v.id[0], 0) for v in op.inputs], default=0)
            depths.update([(op.id, depth)] * (depth <= _LONGEST_CHAIN))
    return set(depths)


def with_replicas(
    graph: Graph, sides: Mapping[int, Side], rules: Mapping[int, SplitRule]
) -> tuple[list[Operation], Mapping[int, SplitRule]]:
    """The operations that are left, of which the readers have `parts`, and their rules."""
    operations = list(graph.operations)
    if not any(op.traits.inline for op in operations):
        return operations, rules
    replicated = from_little(op for op in operations if sides[op.id] == "gpu")
    replicated -= {value.id[0] for value in (*graph.results, *graph.kept)}
    for op in reversed(operations):
        rule = rules.get(op.id)
        if op.id not in replicated:
            is_fused = sides[op.id] == "gpu" and (op.traits.terms or op.traits.inline)
            room = (
                op.outputs[0].spec.size // SPREAD
                if is_fused and rule and rule.combine == "place"
                else -1
            )
            for at, value in enumerate(op.inputs):
                if value.spec.size > room or (rule and rule.inputs[at] is not None):
                    replicated.discard(value.id[0])
    by_id, left, changed = {op.id: op for op in operations}, [], dict(rules)
    for op in operations:
        if op.id in replicated:
            changed.pop(op.id, None)
        elif parts := _behind(op, by_id, replicated):
            sources = distinct(
                v for each in parts for v in each.inputs if v.id[0] not in replicated
            )
            whole = [at for at, value in enumerate(op.inputs) if value.id[0] in replicated]
            possible = (r for r in op.traits.rules if all(r.inputs[at] is None for at in whole))
            traits = replace(op.traits, rules=tuple(_with_more(r, sources) for r in possible))
            changed[op.id] = _with_more(rules[op.id], sources)
            left.append(
                replace(op, inputs=(*op.inputs, *sources), traits=traits, parts=(*parts, op))
            )
        else:
            left.append(op)
    return left, changed


def _with_more(rule: SplitRule, inputs: Sequence[Value]) -> SplitRule:
    more = (None,) * len(inputs)
    return replace(
        rule, inputs=rule.inputs + more, slice_maps=rule.slice_maps and rule.slice_maps + more
    )


def expanded(op: Operation, rules: Rules) -> list[tuple[Operation, Rules]]:
    """What such a reader stands for."""
    if not op.parts:
        return [(op, rules)]
    n = len(op.parts[-1].inputs)
    own = tuple(r and replace(r, inputs=r.inputs[:n], slice_maps=r.slice_maps[:n]) for r in rules)
    return [*((part, ()) for part in op.parts[:-1]), (op.parts[-1], own)]


def _behind(op: Operation, by_id: Mapping[int, Operation], among: set[int]) -> list[Operation]:
    found, waiting = set[int](), list[Value](op.inputs)
    while waiting:
        if (number := waiting.pop().id[0]) in among and number not in found:
            found.add(number)
            waiting += by_id[number].inputs
    return [by_id[number] for number in sorted(found)]
