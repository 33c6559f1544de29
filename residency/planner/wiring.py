"""A group's operations as a stage's instructions: what each reads, makes, guards and frees."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from residency.ir.nodes import Graph, Operation, Value, ValueId
from residency.planner.fusion import Launch, launches
from residency.planner.grouping import Group
from residency.planner.replication import expanded
from residency.planner.schedule import Access, Instruction, Key, Rules, Wired


def wire(group: Group, cuts: Sequence[Rules]) -> list[Wired]:
    """Each of `cuts` has a rule for each operation. With none, they work on whole arrays."""
    pairs = (
        pair
        for at, op in enumerate(group.operations)
        for pair in expanded(op, tuple([rules[at] for rules in cuts]))
    )
    return [
        Wired(op, rules, *accesses_of(op, rules))
        for op, rules in {op.id: (op, rules) for op, rules in pairs}.values()
    ]


def accesses_of(op: Operation, rules: Rules) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
    """An operation's inputs and its outputs, each with the axes on which it is cut."""

    def access(value: Value, axes: list[Any]) -> Access:
        while axes and axes[-1] is None:
            axes.pop()
        return Access(value, tuple(axes))

    kept = () if "merge" in [rule.combine for rule in rules if rule] else rules
    inputs = [access(v, [r and r.inputs[at] for r in rules]) for at, v in enumerate(op.inputs)]
    outputs = [access(v, [r and r.outputs[at] for r in kept]) for at, v in enumerate(op.outputs)]
    return tuple(inputs), tuple(outputs)


def is_plain(wired: Sequence[Wired]) -> bool:
    return all(
        not rules or (len(rules) == 1 and rules[0] and rules[0].plain) for _, rules, *_ in wired
    )


def instructions(
    wired: Sequence[Wired],
    outliving: Collection[Key],
    shared: Collection[ValueId],
    callers: Collection[ValueId],
    *,
    fuse: bool,
) -> tuple[Instruction, ...]:
    """No kernel sees one of `callers` itself: a sample cannot prove that it never writes."""
    seen = set(outliving)
    overlapping = not is_plain(wired)
    listed = []
    units = launches(wired, outliving, plain=not overlapping) if fuse else list(map(Launch, wired))
    behind = {unit.wired.outputs[0].key: unit.wired.inputs for unit in units if unit.deferred}
    views = _views_of_new([unit.wired for unit in units])
    for unit in reversed(units):
        op, rules, inputs, outputs = unit.wired
        used = (*inputs, *outputs, *(a for read in inputs for a in behind.get(read.key, ())))
        frees = {access.key: access for access in used if access.key not in seen}
        donates = op.traits.updates and inputs[0].key in views
        donates = donates and seen.isdisjoint(views[inputs[0].key])
        seen.update(frees)
        # Another chunk reads an uncut input too, and so it does a halo.
        reused = [bool(rules) and (overlapping or a.axis is None) for a in inputs]
        at_risk = tuple(
            op.traits.opaque
            and (
                a.value.id in callers
                or (op.traits.may_write and (again or a.value.id in shared))
                or (a.value.id in shared and (not rules or bool(a.axes)))
            )
            for a, again in zip(inputs, reused, strict=True)
        )
        freed = tuple(frees.values())
        fused = unit.members, unit.deferred
        listed.append(Instruction(*unit.wired, at_risk, freed, *fused, donates))
    return tuple(reversed(listed))


def _views_of_new(wired: Sequence[Wired]) -> dict[Key, set[Key]]:
    """For each value in new memory, itself and all that may be views of it."""
    views: dict[Key, set[Key]] = {}
    bases: dict[Key, set[Key]] = {}
    for op, _, inputs, outputs in wired if any(x.operation.traits.updates for x in wired) else ():
        behind = {base for access in inputs for base in bases.get(access.key, ())}
        for key in (access.key for access in outputs):
            bases[key] = {key} if op.traits.allocates else behind
            for base in bases[key]:
                views.setdefault(base, set()).add(key)
    return views


def with_views(values: Collection[ValueId], graph: Graph) -> set[ValueId]:
    """These values, and all that may be views of them, unless a kernel got a copy."""
    found = set(values)
    for op in graph.operations if found else ():
        if not (op.traits.opaque or op.traits.folds) and any(v.id in found for v in op.inputs):
            found.update(value.id for value in op.outputs)
    return found


def shared_values(graph: Graph, groups: Sequence[Group]) -> set[ValueId]:
    """The values whose memory more than one reader may see. A kernel's result may be a view."""
    operations = [op for group in groups for op in group.operations]
    reads = Counter(value.id for op in operations for value in op.inputs)
    shared = {key for key, count in reads.items() if count > 1} | {v.id for v in graph.results}
    shared.update(value.id for value in (*graph.on_device, *graph.kept))
    for op in operations:
        sees_shared = not op.traits.may_write and any(value.id in shared for value in op.inputs)
        if op.traits.is_kernel and (sees_shared or len(op.outputs) > 1):
            shared.update(value.id for value in op.outputs)
    return shared
