"""Assignment as a function: it gives a new version of the base, which is left as it was."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.codegen.indexing import updated
from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Inline, SliceMap, SplitRule, Value
from residency.ir.samples import Samples
from residency.ir.splits import is_whole_number
from residency.ops.elementwise import Elementwise
from residency.ops.primitive import Primitive, described, plain_rules
from residency.ops.views import Index, Reshape, Transpose, for_every_axis


@dataclass(frozen=True)
class Update(Primitive):
    """Its operands are the base, and an array or a scalar of that dtype to put into the view."""

    view: Primitive
    pattern = "an assignment"
    gives_an_array = True

    def label(self, args: Sequence[Any]) -> str:
        """That of its base's variable, unless that is an input's."""
        return str(args[0].name) if args[0].id[0] >= 0 and args[0].name.isidentifier() else ""

    def evaluate(self, *operands: Any) -> Any:
        return _store(self.view, np.array(operands[0]), operands[1])

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        base, new = arguments.values[0], arguments.args[1]
        shape = self.view.describe(Arguments([base], {}), samples).returns.shape  # type: ignore[union-attr]
        given = new.spec.shape if isinstance(new, Value) else ()
        if any(
            n not in (1, own) for n, own in zip(given[::-1], shape[::-1] + (1,) * 64, strict=False)
        ):
            raise ValueError(
                f"could not broadcast input array from shape {given} into shape {shape}"
            )
        rules, on_chunk = [], None
        if isinstance(self.view, Index):
            rules = _rules(self.view, base.spec, given, len(shape), len(arguments.values))
            on_chunk = functools.partial(_on_chunk, self.view, arguments)
        elif isinstance(self.view, Elementwise) and given == shape:
            rules = plain_rules(shape, range(len(shape)), 2)
        body = _storing(self.view, arguments, on_chunk)
        # A small part is quicker to write in place.
        is_fused = _is_box(self.view) and 2 * math.prod(shape) >= base.spec.size
        inline = Inline((0, 1)[: len(arguments.values)], 1) if is_fused else None
        return described(base.spec, rules, body, allocates=True, updates=True, inline=inline)


def through(view: Primitive, base: Any, new: Any) -> Any:
    """What a symbolic base becomes when this view of it becomes `new`."""
    if isinstance(view, Transpose):
        return np.transpose(new, tuple(np.argsort(view.order(base.ndim)).tolist()))
    return new.reshape(base.shape) if isinstance(view, Reshape) else Update(view)(base, new)


def _rules(
    view: Index, base: Spec, given: tuple[int, ...], rank: int, count: int
) -> list[SplitRule]:
    """The new value is cut with the base along each axis on which it is not broadcast."""
    sliced = {axis: (place, chosen) for place, (axis, chosen) in view.selection(base.shape).items()}
    rules = []
    for axis, length in enumerate(base.shape):
        place, chosen = sliced.get(axis, (None, range(0)))
        own = -1 if place is None else place - rank + len(given)
        if own < 0 or given[own] < 2:
            inputs, is_part = (axis, None)[:count], len(chosen) < length
            rules.append(SplitRule(length, inputs, (axis,), length, by_position=is_part))
        elif chosen.step > 0:
            is_all = len(chosen) == length
            maps = SliceMap(range(length), range(length)), SliceMap(range(len(chosen)), chosen)
            rules.append(
                SplitRule(length, (axis, own), (axis,), length, slice_maps=() if is_all else maps)
            )
    return [rule for rule in rules if rule.length > 1]


def _on_chunk(view: Index, arguments: Arguments, cuts: Cuts) -> Body:
    shape = arguments.values[0].spec.shape
    items = for_every_axis(view.items, len(shape))
    selecting = [at for at, item in enumerate(items) if item is not None]
    for rule, window in cuts:
        at = selecting[axis := rule.outputs[0] or 0]
        chosen = range(shape[axis])[items[at]]
        if isinstance(chosen, int):
            items[at], is_met = chosen - window.start, chosen in window
        else:
            rising = chosen if chosen.step > 0 else chosen[::-1]
            _, own = SliceMap(rising, rising).relative(window, window)
            items[at], is_met = slice(own.start, own.stop, own.step), bool(own)
        if not is_met:
            return _storing(None, arguments, None)
    return _storing(Index(tuple(items)), arguments, None)


def _storing(view: Primitive | None, arguments: Arguments, on_chunk: Any) -> Body:
    store, mutates = functools.partial(_store, view), (True, False)[: len(arguments.values)]
    return Body(
        arguments, store, store, mutates, on_chunk, traceable=functools.partial(_fused, view)
    )


def _is_box(view: Primitive) -> bool:
    return isinstance(view, Index) and all(getattr(x, "step", 1) in (None, 1) for x in view.items)


def _fused(view: Any, base: Any, new: Any) -> Any:
    if view is None:
        return base
    shape, items = base._shape, for_every_axis(view.items, len(base._shape))
    chosen = [range(n)[x] for n, x in zip(shape, (x for x in items if x is not None), strict=True)]
    region = [range(part, part + 1) if isinstance(part, int) else part for part in chosen]
    selection, rank = view.selection(shape), sum(not is_whole_number(x) for x in items)
    axes = [selection[place][0] if place in selection else None for place in range(rank)]
    return updated(region, axes, base, new)


def _store(view: Primitive | None, base: Any, new: Any) -> Any:
    if isinstance(view, Index):
        view = Index((*for_every_axis(view.items, base.ndim), ...))
    if view is not None:
        target = view.evaluate(base)
        target[...] = (
            new.reshape(new.shape[new.ndim - target.ndim :]) if np.ndim(new) > target.ndim else new
        )
    return base
