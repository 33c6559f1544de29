"""Basic indexing and transposes.

On the GPU each gives a copy, since a view would keep its whole base on the device.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import IndexMap, SplitRule, Value
from residency.ir.samples import Samples
from residency.ir.splits import is_whole_number
from residency.ops.primitive import Primitive, described


def is_basic(index: Any) -> bool:
    """Whether an index has only integers, slices of plain integers, None and an ellipsis."""

    def basic(item: Any) -> bool:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        return item is Ellipsis or all(part is None or is_whole_number(part) for part in parts)

    return all(map(basic, index if isinstance(index, tuple) else [index]))


def as_slices(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """The index with slices in the place of its arrays, if slices select the same.

    That takes evenly spaced integers, which lie along axes of their own, as from `np.ix_`.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    items = items[:-1] if items and items[-1] is Ellipsis else items
    arrays = [at for at, item in enumerate(items) if type(item) is np.ndarray]
    others = (item for item in items if type(item) is not np.ndarray)
    if not (arrays and len(items) <= len(shape) and arrays[-1] - arrays[0] < len(arrays)):
        return None
    if not all(isinstance(item, slice) and is_basic(item) for item in others):
        return None
    for place, at in enumerate(arrays):
        array = items[at]
        own = tuple(array.size if axis == place else 1 for axis in range(len(arrays)))
        if array.dtype.kind not in "iu" or array.shape != own or not array.size:
            return None
        if not -shape[at] <= array.min() <= array.max() < shape[at]:
            return None
        chosen = array.reshape(-1).astype(int) % shape[at]
        step = int(chosen[1] - chosen[0]) if array.size > 1 else 1
        if not step or (np.diff(chosen) != step).any():
            return None
        stop = int(chosen[-1]) + (1 if step > 0 else -1)
        items[at] = slice(int(chosen[0]), stop if stop >= 0 else None, step)
    return tuple(items)


@dataclass(frozen=True)
class Index(Primitive):
    index: Any

    @property
    def pattern(self) -> str:  # type: ignore[override]
        shown = ", ".join(map(_show, self._items)).replace("{", "{{").replace("}", "}}")
        return f"{{}}[{shown}]"

    @property
    def _items(self) -> tuple[Any, ...]:
        return self.index if isinstance(self.index, tuple) else (self.index,)

    @property
    def gives_an_array(self) -> bool:
        """Whether NumPy's result is one even if it has no axes."""
        return Ellipsis in self._items

    def evaluate(self, *operands: Any) -> Any:
        return operands[0][self.index]

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]]:
        return Index((slice(None), *self._items)), shape

    def needs_a_plan(self, operands: Sequence[Any]) -> bool:
        """False if a kernel's result turned out to be a tuple or a table, to be picked from."""
        return isinstance(operands[0], Value)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec = arguments.values[0].spec
        shape = np.shape(self.evaluate(_without_data(spec)))
        items = self._for_every_axis(spec.ndim)
        selecting = [at for at, item in enumerate(items) if item is not None]
        rules = []
        for axis, (at, length) in enumerate(zip(selecting, spec.shape, strict=True)):
            chosen = range(length)[items[at]]
            if length > 1 and isinstance(chosen, int):  # One chunk has the whole result.
                rules.append(
                    SplitRule(length, (axis,), (None,), 1, IndexMap(offset=chosen), "merge")
                )
            elif length > 1 and chosen and chosen.step > 0:
                place = sum(not is_whole_number(item) for item in items[:at])
                index_map = IndexMap(take=chosen.step, offset=chosen.start)
                rules.append(SplitRule(length, (axis,), (place,), len(chosen), index_map))

        def on_chunk(rule: SplitRule, window: range) -> Body:
            at = selecting[operator.index(rule.inputs[0] or 0)]
            within = 0 if rule.combine == "merge" else slice(None, None, rule.index_map.take)
            return _copying(arguments, operator.itemgetter((*items[:at], within, *items[at + 1 :])))

        body = _copying(arguments, self.evaluate, on_chunk)
        return described(Spec(shape, spec.dtype), rules, body)

    def selection(self, shape: tuple[int, ...]) -> dict[int, tuple[int, range]]:
        """For each axis of the result that is not new: the operand's axis, and its indices."""
        items = self._for_every_axis(len(shape))
        kept = [at for at, item in enumerate(items) if not is_whole_number(item)]
        selecting = [at for at, item in enumerate(items) if item is not None]
        return {
            kept.index(at): (axis, range(shape[axis])[items[at]])
            for axis, at in enumerate(selecting)
            if at in kept
        }

    def _for_every_axis(self, rank: int) -> list[Any]:
        items = list(self._items) + [Ellipsis] * (Ellipsis not in self._items)
        at = items.index(Ellipsis)
        missing = rank - sum(item is not None for item in items) + 1
        return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


@dataclass(frozen=True)
class Transpose(Primitive):
    function: Callable[..., Any]
    """Any of NumPy's ways to reorder axes."""
    pattern: str
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    def evaluate(self, *operands: Any) -> Any:
        return self.function(operands[0], *self.args, **dict(self.kwargs))

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]]:
        order = (0, *(axis + 1 for axis in self._order(len(shape))))
        return Transpose(np.transpose, self.pattern, (order,)), shape

    def _order(self, rank: int) -> Any:
        return self.evaluate(_without_data(Spec(range(rank), bool))).shape

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec = arguments.values[0].spec
        order = self._order(spec.ndim)
        rules = [
            SplitRule(length, (axis,), (order.index(axis),), length)
            for axis, length in enumerate(spec.shape)
            if length > 1
        ]
        body = _copying(arguments, operator.methodcaller("transpose", order))
        return described(Spec([spec.shape[axis] for axis in order], spec.dtype), rules, body)


def _copying(
    arguments: Arguments,
    view: Callable[[Any], Any],
    on_chunk: Callable[[SplitRule, range], Body] | None = None,
) -> Body:
    return Body(arguments, view, lambda x: view(x).copy(order="C"), on_chunk=on_chunk)


def _without_data(spec: Spec) -> Any:
    return np.broadcast_to(np.zeros((), bool), spec.shape)


def _show(item: Any) -> str:
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        return ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    return "..." if item is Ellipsis else repr(item) if isinstance(item, str) else str(item)
