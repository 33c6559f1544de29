"""Which of a GPU stage's operations share a launch.

Going backward, an elementwise operation joins the first bundle that reads it, or, if nothing in the
stage does, the bundle that follows it. A bundle runs in the place of its last member, so every
other reader comes later still. With halos, a bundle has one result, since it has one window.

A result that only reductions read is deferred: each of them computes it as it goes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from residency.codegen.lowering import MOST_ARRAYS, MOST_TERMS
from residency.ir.nodes import SplitRule, Traits
from residency.planner.schedule import Access, Key, Wired

#: Of the stage's own intermediates. They all stay alive until the bundle runs.
_MOST_HELD = 4


@dataclass(frozen=True, slots=True)
class Launch:
    """One operation as it is, or a bundle of members as one operation."""

    wired: Wired
    members: tuple[Wired, ...] = ()
    deferred: bool = False


@dataclass(slots=True)
class _Bundle:
    last: int
    members: list[Wired] = field(default_factory=list)
    """The last first."""
    inputs: dict[Key, Access] = field(default_factory=dict)
    outputs: list[Access] = field(default_factory=list)
    terms: int = 0


def launches(wired: Sequence[Wired], outliving: Collection[Key], *, plain: bool) -> list[Launch]:
    made = {access.key for each in wired for access in each.outputs}
    readers: dict[Key, set[int]] = {}
    bundles: dict[int, _Bundle] = {}
    following = None
    for position, each in reversed(list(enumerate(wired))):
        read_by = {last for access in each.outputs for last in readers.get(access.key, ())}
        bundle = bundles[min(read_by)] if read_by else following
        alone = read_by and len(read_by) == 1 and not any(a.key in outliving for a in each.outputs)
        if bundle is None or not (plain or alone) or not _has_room(bundle, each, made):
            bundle = bundles[position] = _Bundle(position)
        bundle.members.append(each)
        bundle.terms += each.operation.traits.terms
        bundle.inputs = _inputs_with(bundle, each)
        bundle.outputs[:0] = [
            access
            for access in each.outputs
            if access.key in outliving or readers.get(access.key) != {bundle.last}
        ]
        for access in each.inputs:
            readers.setdefault(access.key, set()).add(bundle.last)
        following = bundle

    def is_deferred(bundle: _Bundle) -> bool:
        key = bundle.outputs[0].key
        read_by = readers.get(key, set())
        folded = all(wired[last].operation.traits.folds for last in read_by)
        few = len(read_by) == 1 or (plain and len(read_by) > 1)
        return len(bundle.outputs) == 1 and key not in outliving and folded and few

    return [
        Launch(_as_one(bundle), tuple(reversed(bundle.members)), is_deferred(bundle))
        if bundle.terms
        else Launch(bundle.members[0])
        for _, bundle in sorted(bundles.items())
    ]


def _has_room(bundle: _Bundle, each: Wired, made: Collection[Key]) -> bool:
    terms = each.operation.traits.terms
    if not (terms and bundle.terms) or bundle.terms + terms > MOST_TERMS:
        return False
    ours, theirs = each.outputs[0], bundle.members[0].outputs[0]
    if (ours.value.spec.shape, ours.axis) != (theirs.value.spec.shape, theirs.axis):
        return False
    inputs = _inputs_with(bundle, each)
    arrays = len(inputs) + len(bundle.outputs) + len(each.outputs)
    one_way = len({value for value, _ in inputs}) == len(inputs)
    return one_way and arrays <= MOST_ARRAYS and sum(key in made for key in inputs) <= _MOST_HELD


def _inputs_with(bundle: _Bundle, each: Wired) -> dict[Key, Access]:
    own = {access.key for access in each.outputs}
    others = {key: access for key, access in bundle.inputs.items() if key not in own}
    return {access.key: access for access in each.inputs} | others


def _as_one(bundle: _Bundle) -> Wired:
    last, inputs, outputs = bundle.members[0], tuple(bundle.inputs.values()), tuple(bundle.outputs)
    rule: SplitRule | None = None
    if last.rule is not None:
        axes = [tuple(access.axis for access in each) for each in (inputs, outputs)]
        rule = replace(last.rule, inputs=axes[0], outputs=axes[1])
    operation = replace(
        last.operation,
        inputs=tuple(access.value for access in inputs),
        outputs=tuple(access.value for access in outputs),
        traits=Traits(False, (rule,) if rule else (), terms=bundle.terms, allocates=True),
    )
    return Wired(operation, rule, inputs, outputs)
