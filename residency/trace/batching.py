"""From the trace of one item to that of many, stacked along a new first axis.

Every stacked value is padded with axes of length 1 to one rank, so that it broadcasts against the
others, and against the values that all items share, just as a single item does. Each operation then
takes the first way that suits it:

    elementwise                  it is called on the stacks as they are
    it has `on_stacks`           its axes move up by one, as for a reduction or an index
    independent along an axis    the items are joined along that axis
    anything else                it is called on each item in turn

So the planner sees an ordinary graph that may be cut between items.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.checks.seams import seam_check
from residency.checks.sides import side_check
from residency.codegen.lowering import count_terms
from residency.core.context import stopping
from residency.core.costs import Side
from residency.core.errors import KernelError
from residency.core.namespaces import is_on_device, xp
from residency.core.spec import HostArray, Spec, resized
from residency.core.trees import leaves, map_leaves, structure
from residency.introspection.closures import are_alike, are_equal
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Operation, SplitRule, Value, ValueId
from residency.ir.samples import Samples
from residency.ops.elementwise import Elementwise
from residency.ops.primitive import Primitive
from residency.trace.inputs import is_plain_array, is_unchanged
from residency.trace.trace import Trace

OnStacks = Callable[..., Sequence[Any]]
"""Takes the side, then the inputs. It gives each output as (items, *an item's shape)."""


def stacked(trace: Trace, stacks: Mapping[ValueId, HostArray]) -> Trace | None:
    """The same work on all items at once. `stacks` has the inputs that differ between them."""
    operations = list(trace.graph().operations)
    values = [*trace.inputs, *(value for op in operations for value in op.outputs)]
    if not trace.is_pure or not all(value.spec.size for value in values):
        return None
    count, rank = len(next(iter(stacks.values()))), max(value.spec.ndim for value in values)
    new, now, own = Trace(trace.samples), dict[ValueId, Value](), set(stacks)
    for value in trace.inputs:
        array = trace.on_host.get(value.id, trace.on_device.get(value.id))
        if value.id in own:
            array = stacks[value.id].reshape(_padded(value.spec, count, rank).shape)
        now[value.id] = new.add_input(value.name, array)
    new.arguments = trace.arguments
    for op in operations:
        differs = tuple(value.id in own for value in op.inputs)
        if op.traits.unsure and not any(differs):
            return None
        given = ([now[value.id] for value in op.inputs], dict[str, Any]())
        made = new.add_call(Stacked(op, trace, differs, count, rank), given, op.source)
        now.update(zip((value.id for value in op.outputs), made, strict=True))
        own.update(value.id for value in op.outputs if any(differs))
    new.finish(map_leaves(lambda x: now[x.id] if isinstance(x, Value) else x, trace.result))
    return new


@dataclass(frozen=True, eq=False)
class Stacked(Callee):
    """One operation of a single item's trace, as a callee on stacks."""

    operation: Operation
    trace: Trace
    differs: tuple[bool, ...]
    """For each input, whether it is a stack."""
    count: int
    rank: int

    def label(self, args: Sequence[Any]) -> str:
        return self.operation.name

    def unplanned(self, arguments: Arguments) -> Description:
        return self.describe(arguments, self.trace.samples)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        op, body = self.operation, self._body
        measured = self.trace.measured.get(op.id)
        if not any(self.differs):
            specs = tuple(value.spec for value in op.outputs)
            return Description(specs, op.traits, body, measured=measured)
        specs = tuple(_padded(value.spec, self.count, self.rank) for value in op.outputs)
        axes = tuple(0 if differs else None for differs in self.differs)
        rules = (SplitRule(self.count, axes, (0,) * len(specs), self.count),)
        traits = replace(
            op.traits,
            rules=rules,
            guessed=False,
            dynamic=False,
            terms=0,
            inline=None,
            updates=False,
        )
        callee = self.trace.calls[op.id].callee
        if op.traits.terms or isinstance(callee, Elementwise):
            on_gpu = functools.partial(body.call, "gpu")
            direct = Body(arguments, lambda *xs: body.on_terms(xs), lambda *xs: on_gpu(xs))
            terms = count_terms(direct, specs) if op.traits.terms else 0
            if terms or isinstance(callee, Elementwise):
                return Description(specs, replace(traits, terms=terms), direct, measured=measured)
        work = self._shifted(callee, samples) or self._joined() or self._in_turn

        def on(side: Side, *arrays: Any) -> tuple[Any, ...]:
            outputs = zip(work(side, *arrays), specs, strict=True)
            return tuple(x.reshape((x.shape[0], *spec.shape[1:])) for x, spec in outputs)

        both = Body(arguments, functools.partial(on, "cpu"), functools.partial(on, "gpu"))
        return Description(specs, traits, both, measured=measured)

    @property
    def _body(self) -> Body:
        return self.trace.bodies[self.operation.id]

    def _shifted(self, callee: Callee, samples: Samples) -> OnStacks | None:
        spec = self.operation.inputs[0].spec
        if not isinstance(callee, Primitive) or (found := callee.on_stacks(spec.shape)) is None:
            return None
        shifted, shape = found
        stack = Value((0, 0), "", Spec((self.count, *shape), spec.dtype))
        body = shifted.describe(Arguments([stack], {}), samples).body
        return lambda side, x: [body.call(side, [x.reshape((x.shape[0], *shape))])]

    def _joined(self) -> OnStacks | None:
        op = self.operation
        is_by_position = self._body.on_chunk is not None and not op.traits.folds
        for rule in () if op.traits.unsure or is_by_position else op.traits.rules:
            all_cut = all(
                a is not None for a, d in zip(rule.inputs, self.differs, strict=True) if d
            )
            if rule.plain and rule.combine == "place" and all_cut and not rule.scan:
                return functools.partial(self._along, rule)
        return None

    def _along(self, rule: SplitRule, side: Side, *arrays: Any) -> list[Any]:
        op, count = self.operation, self._count_in(arrays)
        inputs = list(arrays)
        for at, (value, axis) in enumerate(zip(op.inputs, rule.inputs, strict=True)):
            if axis is not None:
                shape, x = (count, *value.spec.shape), arrays[at]
                x = x.reshape(shape) if self.differs[at] else np.broadcast_to(x, shape)
                x = xp(x).ascontiguousarray(np.moveaxis(x, 0, axis))
                inputs[at] = x.reshape(resized(value.spec, axis, count * rule.length).shape)
        pairs = [
            (value.spec, axis or 0) for value, axis in zip(op.outputs, rule.outputs, strict=True)
        ]
        if comparison := side_check(op, self._body, side):
            comparison.observe(inputs)
        outputs = self._call(side, inputs, [resized(s, a, count * rule.length) for s, a in pairs])
        if count > 1 and (check := seam_check(self._body, rule, side)):
            check.observe(0, inputs, outputs)
            check.finish()
        return [
            np.moveaxis(x.reshape((*spec.shape[:axis], count, *spec.shape[axis:])), axis, 0)
            for x, (spec, axis) in zip(outputs, pairs, strict=True)
        ]

    def _in_turn(self, side: Side, *arrays: Any) -> list[Any]:
        op, results = self.operation, []
        comparison = side_check(op, self._body, side)
        for item in range(self._count_in(arrays)):
            if (stop := stopping.get()) is not None and stop.is_set():
                raise KernelError(f"{op.name} was stopped in the middle of a batch.")
            triples = zip(arrays, op.inputs, self.differs, strict=True)
            inputs = [x[item, ...].reshape(v.spec.shape) if d else x for x, v, d in triples]
            if comparison:
                comparison.observe(inputs)
            outputs = self._call(side, inputs, [value.spec for value in op.outputs])
            results.append([x.copy() for x in outputs])  # It may use one workspace for them all.
        return [np.stack(outputs) for outputs in zip(*results, strict=True)]

    def _call(self, side: Side, inputs: Sequence[Any], specs: Sequence[Spec]) -> Sequence[Any]:
        result = self._body.call(side, inputs)
        outputs = result if len(specs) > 1 or not self.operation.traits.guessed else [result]
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        found = [(x.shape, x.dtype) if _is_array(x) else None for x in outputs]
        if found != [(spec.shape, spec.dtype) for spec in specs]:
            raise KernelError(f"{self.operation.name} did not return what a batch expects of it.")
        return outputs

    def _count_in(self, arrays: Sequence[Any]) -> int:
        return int(arrays[self.differs.index(True)].shape[0])


def _is_array(x: Any) -> bool:
    return isinstance(x, np.generic) or is_plain_array(x) or is_on_device(x)


def _padded(spec: Spec, count: int, rank: int) -> Spec:
    return Spec((count, *[1] * (rank - spec.ndim), *spec.shape), spec.dtype)


def is_same_work(one: Trace, other: Trace) -> bool:
    """Whether two traces made the same calls. A function that draws random numbers does not."""
    if one.graph() != other.graph() or not _are_equal_trees(one.result, other.result):
        return False
    for op in one.graph().operations:
        ours, theirs = one.bodies[op.id], other.bodies[op.id]
        calls = one.calls[op.id], other.calls[op.id]
        given = [(call.arguments.args, call.arguments.kwargs) for call in calls]
        if op.traits.is_kernel:
            pairs = ((ours.cpu, theirs.cpu), (ours.gpu, theirs.gpu), (ours.merge, theirs.merge))
            is_same_callee = all(itertools.starmap(are_alike, pairs))
        else:
            is_same_callee = calls[0].callee == calls[1].callee
        if not (is_same_callee and _are_equal_trees(*given)):
            return False
    constants = [
        [(r.on_host | r.on_device)[value.id] for value in r.inputs[r.arguments :]]
        for r in (one, other)
    ]
    return all(map(is_unchanged, *constants))


def _are_equal_trees(one: Any, other: Any) -> bool:
    return structure(one) == structure(other) and are_equal(leaves(one), leaves(other))
