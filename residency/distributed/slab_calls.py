"""Operations as one slab sees them: each is a callee with one fixed description.

To a slab's own plan, the window of an array is all of it. An operation's first cut is the one that
the slabs follow, so that its chunks run along the same axis if they can.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.spec import Spec, resized
from residency.core.trees import leaves, map_leaves
from residency.distributed.worker_program import WorkerProgram
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, SplitRule, Traits, Value
from residency.ir.samples import Samples
from residency.ir.splits import Axis
from residency.ops.views import Index
from residency.planner.phases import Part, SlabStep
from residency.trace.inputs import looks_like_array

NO_SAMPLES = Samples(lambda *_: None, fresh=False)
_PLACED = "the cluster's plan puts it there"


@dataclass(frozen=True, eq=False)
class SlabCall(Callee):
    name: str
    description: Description

    def label(self, args: Sequence[Any]) -> str:
        return self.name

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        return self.description

    def unplanned(self, arguments: Arguments) -> Description:
        return self.description


class Packing:
    """A partial result of one of NumPy's reductions as bare arrays, which a plan can expect."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs, self._rest = specs, None

    def pack(self, partial: Any) -> Any:
        self._rest = map_leaves(lambda leaf: ... if _is_array(leaf) else leaf, partial)
        pairs = zip(filter(_is_array, leaves(partial)), self.specs, strict=True)
        arrays = tuple(array.reshape(spec.shape) for array, spec in pairs)
        return arrays if len(arrays) > 1 else arrays[0]

    def unpack(self, packed: Any) -> Any:
        arrays = iter(leaves(packed))
        return map_leaves(lambda leaf: next(arrays) if leaf is ... else leaf, self._rest)


def slab_call_for(task: SlabStep, program: WorkerProgram) -> tuple[SlabCall, Packing | None]:
    part, (op, rule) = task.part, (task.part.operation, task.part.rule)
    body, packing = program.bodies[op.id], None
    traits = _on(op.traits, part.side)
    specs = {access.value: access.spec((task.made,)) for access in part.outputs}
    if rule is not None:
        others = _other_rules(task)
        body = _on_slab(body, rule, task.window, others)
        traits = replace(traits, rules=(*_rule_of(task), *others))
        if not all(task.reads):
            body, traits = _without_unread(body, task.reads), replace(traits, inline=None)
    if rule is not None and rule.combine == "join":
        pairs = zip(body.declared, rule.outputs, strict=True)
        body = replace(body, declared=tuple(resized(s, axis, None) for s, axis in pairs))  # type: ignore[arg-type]
    returns = map_leaves(lambda value: specs.get(value, value), program.calls[op.id].result)
    if rule is not None and rule.combine == "merge":
        if body.partials is not None:
            packing = Packing(body.partials())
            returns = tuple(packing.specs) if len(packing.specs) > 1 else packing.specs[0]
            body = replace(_then(body, packing.pack), finish=packing.pack)
        outputs, traits = (None,) * len(leaves(returns)), replace(traits, inline=None)
        rules = tuple(replace(own, outputs=outputs) for own in traits.rules)
        # Only all of a kernel's partial results together need be as it declares.
        traits = replace(
            traits, rules=rules, guessed=traits.is_kernel or traits.dynamic, dynamic=False
        )
    description = Description(returns, traits, body, measured=program.measured.get(op.id))
    return SlabCall(op.name, description), packing


def crop(value: Value, axis: int, held: range, wanted: range, side: Side) -> SlabCall:
    index = slice(wanted.start - held.start, wanted.stop - held.start)
    described = Index((*[slice(None)] * axis, index)).describe(Arguments([value], {}), NO_SAMPLES)
    return SlabCall(value.name, replace(described, traits=_on(described.traits, side)))


def merger(part: Part, program: WorkerProgram, partials: Arguments, is_last: bool) -> SlabCall:
    """Folds partial results from left to right. Only a kernel for the GPU alone does so there."""
    op, body = part.operation, program.bodies[part.operation.id]

    def merge(*given: Any) -> Any:
        # A reduce may change its first argument, and a task must leave its inputs alone.
        own = map_leaves(lambda x: x.copy() if _is_array(x) else copy.deepcopy(x), given)
        (merged,) = own if body.merge is None else [functools.reduce(body.merge, own)]
        return body.finish(merged) if is_last and body.finish else merged

    traits = Traits(op.traits.is_kernel, guessed=op.traits.guessed, dynamic=op.traits.dynamic)
    traits = _on(traits if is_last else replace(traits, guessed=True), op.traits.only or "cpu")
    returns = map_leaves(lambda value: value.spec, program.calls[op.id].result)
    body_of_all = Body(partials, merge, merge, declared=body.declared)
    return SlabCall(
        op.name, Description(returns if is_last else Spec((), bool), traits, body_of_all)
    )


def _on(traits: Traits, side: Side) -> Traits:
    return traits if traits.only == side else replace(traits, only=side, only_reason=_PLACED)


def _on_slab(body: Body, rule: SplitRule, window: range, others: Collection[SplitRule]) -> Body:
    """One chunk of the operation, which can itself be cut, also under the `others`."""
    slab = max((axis for axis in rule.inputs if axis is not None), default=0), window
    if (on_chunk := body.on_chunk) is None:
        return replace(body, slab=slab, opaque=body.opaque and replace(body.opaque, rule=rule))

    def shifted(cuts: Cuts) -> Body:
        inside = next((side for own, side in cuts if own not in others), range(len(window)))
        own = range(window.start + inside.start, window.start + inside.stop)
        return on_chunk([(rule, own), *(cut for cut in cuts if cut[0] in others)])

    whole = on_chunk([(rule, window)])
    return replace(
        body,
        cpu=whole.cpu,
        gpu=whole.gpu,
        check=whole.check,
        traceable=whole.traceable,
        on_chunk=shifted,
        slab=slab,
    )


def _other_rules(task: SlabStep) -> tuple[SplitRule, ...]:
    """Those that still hold for the slab: they leave its own axis alone, and combine alike."""
    rule, (op, inputs) = task.part.rule, (task.part.operation, task.part.inputs)
    if rule is None or rule.combine == "join" or not all(task.reads):
        return ()
    taken = {(at, access.axis) for at, access in enumerate(inputs) if access.axes}
    return tuple(
        each
        for each in op.traits.rules
        if each.combine == rule.combine
        and each != rule
        and taken.isdisjoint(enumerate(each.inputs))
    )


def _without_unread(body: Body, reads: Sequence[range]) -> Body:
    """The body on just those inputs of which the slab takes something."""

    def on(side: Side, *given: Any) -> Any:
        arrays = iter(given)
        return body.call(side, [next(arrays) if read else None for read in reads])

    arguments = Arguments(list(itertools.compress(body.arguments.values, reads)), {})
    inner = body.on_chunk
    on_chunk = inner and (lambda cuts: _without_unread(inner(cuts), reads))
    both = functools.partial(on, "cpu"), functools.partial(on, "gpu")
    return Body(arguments, *both, on_chunk=on_chunk, slab=body.slab)


def _then(body: Body, after: Callable[[Any], Any]) -> Body:
    return replace(body, cpu=lambda *x: after(body.cpu(*x)), gpu=lambda *x: after(body.gpu(*x)))


def _rule_of(task: SlabStep) -> tuple[SplitRule, ...]:
    """A window that wraps around has been put together, and has two ends like any other."""
    rule, length = task.part.rule, len(task.window)
    assert rule is not None
    if rule.slice_maps:
        read = [
            each for each in zip(rule.inputs, rule.slice_maps, task.reads, strict=True) if each[2]
        ]
        maps = tuple(each and each.relative(held, task.made) for _, each, held in read)
        axes = tuple(axis for axis, _, _ in read)
        return (SplitRule(length, axes, rule.outputs, length, slice_maps=maps),) * (length > 1)
    index_map = replace(rule.index_map, offset=0, periodic=False)
    span = len(task.made) if rule.combine == "place" else length - index_map.halo
    return tuple(
        Axis(0, 1, length, rule.inputs, (0, 0), index_map).rule(rule.outputs, span, rule.combine)
    )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.generic) or looks_like_array(leaf)
