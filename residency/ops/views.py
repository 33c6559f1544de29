"""The primitives whose result is a view in NumPy: indexing, transposes, reshapes and broadcasts.

On the GPU they are fused into their readers. For any other reader, one that takes a part gives a
copy, since a view would keep its whole base there.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.codegen.indexing import regroupings, reshaped, viewed
from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, IndexMap, Inline, SliceMap, SplitRule, Value
from residency.ir.samples import Samples
from residency.ir.splits import is_whole_number
from residency.ops.primitive import Primitive, chunk_spec, described, is_symbolic

VIEW = Inline((1,))
RESHAPE = Inline((1,), is_free_alone=True)


def is_basic(index: Any) -> bool:
    """Whether an index has only integers, slices of plain integers, None and an ellipsis."""
    for item in index if isinstance(index, tuple) else [index]:
        for part in (item.start, item.stop, item.step) if type(item) is slice else [item]:
            if part is None or item is Ellipsis or type(part) is int:
                continue
            if is_symbolic(part) or not is_whole_number(part):
                return False
    return True


def for_every_axis(items: Sequence[Any], rank: int) -> list[Any]:
    """An index's items, with slices in the place of its ellipsis."""
    at = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


@dataclass(frozen=True)
class Index(Primitive):
    index: Any
    is_view = keeps_order = True

    @property
    def pattern(self) -> str:  # type: ignore[override]
        shown = ", ".join(map(_show, self.items)).replace("{", "{{").replace("}", "}}")
        return f"{{}}[{shown}]"

    @property
    def items(self) -> tuple[Any, ...]:
        return self.index if isinstance(self.index, tuple) else (self.index,)

    @property
    def gives_an_array(self) -> bool:  # type: ignore[override]
        return Ellipsis in self.items

    def evaluate(self, *operands: Any) -> Any:
        return operands[0][self.index]

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]]:
        return Index((slice(None), *self.items)), shape

    def needs_a_plan(self, operands: Sequence[Any]) -> bool:
        """False if a kernel's result turned out to be a tuple or a table, to be picked from."""
        return isinstance(operands[0], Value)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec = arguments.values[0].spec
        shape = np.shape(self.evaluate(_without_data(spec)))
        items = for_every_axis(self.items, spec.ndim)
        selecting = [at for at, item in enumerate(items) if item is not None]
        rules = []
        for axis, (at, length) in enumerate(zip(selecting, spec.shape, strict=True)):
            chosen = range(length)[items[at]]
            if length > 1 and isinstance(chosen, int):  # One chunk has the whole result.
                rules.append(
                    SplitRule(length, (axis,), (None,), 1, IndexMap(offset=chosen), "merge")
                )
            elif length > 1 and chosen:
                place, span = sum(not is_whole_number(item) for item in items[:at]), len(chosen)
                if chosen.step > 0:
                    index_map = IndexMap(take=chosen.step, offset=chosen.start)
                    rules.append(SplitRule(length, (axis,), (place,), span, index_map))
                else:
                    backward = (SliceMap(chosen, range(span)),)
                    rules.append(SplitRule(span, (axis,), (place,), span, slice_maps=backward))

        def on_chunk(cuts: Cuts) -> Body:
            index = items.copy()
            for rule, _ in cuts:
                at = selecting[operator.index(rule.inputs[0] or 0)]
                index[at] = 0 if rule.combine == "merge" else slice(None, None, items[at].step)
            return _copying(arguments, operator.itemgetter((*index, ...)))

        body = _copying(arguments, operator.itemgetter((*items, ...)), on_chunk)
        return described(Spec(shape, spec.dtype), rules, body, inline=VIEW)

    def selection(self, shape: tuple[int, ...]) -> dict[int, tuple[int, range]]:
        """For each axis of the result that is not new: the operand's axis, and its indices."""
        items = for_every_axis(self.items, len(shape))
        kept = [at for at, item in enumerate(items) if not is_whole_number(item)]
        selecting = [at for at, item in enumerate(items) if item is not None]
        return {
            kept.index(at): (axis, range(shape[axis])[items[at]])
            for axis, at in enumerate(selecting)
            if at in kept
        }


@dataclass(frozen=True)
class Transpose(Primitive):
    function: Callable[..., Any]
    """Any of NumPy's ways to reorder axes."""
    pattern: str
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    is_view = True

    def evaluate(self, *operands: Any) -> Any:
        if type(operands[0]) in (bool, int, float, complex):  # It would be taken for a scalar.
            raise TypeError("A kernel's result is a Python number, which has no axes to reorder.")
        return self.function(operands[0], *self.args, **dict(self.kwargs))

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]]:
        order = (0, *(axis + 1 for axis in self.order(len(shape))))
        return Transpose(np.transpose, self.pattern, (order,)), shape

    def order(self, rank: int) -> Any:
        return self.evaluate(_without_data(Spec(range(rank), bool))).shape

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec = arguments.values[0].spec
        order = self.order(spec.ndim)
        rules = [
            SplitRule(length, (axis,), (order.index(axis),), length)
            for axis, length in enumerate(spec.shape)
            if length > 1
        ]
        body = _copying(arguments, operator.methodcaller("transpose", order))
        return described(
            Spec([spec.shape[axis] for axis in order], spec.dtype), rules, body, inline=VIEW
        )


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: tuple[int, ...]
    """One length may be -1."""
    needs_contiguous: bool = False
    """Whether NumPy copies any operand with gaps, as `ravel` does."""
    pattern = "{}.reshape(...)"
    is_view = keeps_order = gives_an_array = True

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].reshape(self.shape)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec = arguments.values[0].spec
        shape, rules = self.evaluate(_without_data(spec)).shape, []
        for old, new in regroupings(spec.shape, shape):
            before, after = spec.shape[old[0]], shape[new[0]]
            if (parts := math.gcd(before, after)) > 1:
                index_map = IndexMap(take=before // parts, give=after // parts)
                rules.append(SplitRule(before, (old[0],), (new[0],), after, index_map))

        def on_chunk(cuts: Cuts) -> Body:
            return body(chunk_spec(returns, cuts).shape)

        def body(lengths: tuple[int, ...], **more: Any) -> Body:
            view, traceable = Reshape(lengths).evaluate, functools.partial(reshaped, lengths)
            return Body(arguments, view, view, traceable=traceable, **more)

        returns = Spec(shape, spec.dtype)
        return described(returns, rules, body(shape, on_chunk=on_chunk), inline=RESHAPE)


@dataclass(frozen=True)
class Broadcast(Primitive):
    shape: tuple[int, ...]
    pattern = "broadcast({})"
    is_view = gives_an_array = True
    is_writable = False

    def evaluate(self, *operands: Any) -> Any:
        return np.broadcast_to(operands[0], self.shape)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec, rules = arguments.values[0].spec, []
        self.evaluate(_without_data(spec))
        for axis, length in enumerate(self.shape):
            own = axis - len(self.shape) + spec.ndim
            is_cut = own >= 0 and spec.shape[own] > 1
            rules += [SplitRule(length, (own if is_cut else None,), (axis,), length)] * (length > 1)
        returns = Spec(self.shape, spec.dtype)

        def on_chunk(cuts: Cuts) -> Body:
            return _copying(arguments, Broadcast(chunk_spec(returns, cuts).shape).evaluate)

        return described(returns, rules, _copying(arguments, self.evaluate, on_chunk), inline=VIEW)


def _copying(
    arguments: Arguments,
    view: Callable[[Any], Any],
    on_chunk: Callable[[Cuts], Body] | None = None,
) -> Body:
    copy, traceable = lambda x: view(x).copy(order="C"), functools.partial(viewed, view)
    return Body(arguments, view, copy, on_chunk=on_chunk, traceable=traceable)


def _without_data(spec: Spec) -> Any:
    return np.broadcast_to(np.zeros((), bool), spec.shape)


def _show(item: Any) -> str:
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        return ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    return "..." if item is Ellipsis else repr(item) if isinstance(item, str) else str(item)
