"""Layouts that follow from their operands' real strides, once a graph break has told those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.core.trees import leaves
from residency.ir.nodes import Value
from residency.ops.primitive import Primitive, is_symbolic
from residency.trace.layout_trials import Trial
from residency.trace.layouts import UNKNOWN, Layout, LazyLayout
from residency.trace.outcome import Outcome
from residency.trace.segments import Segments


class DeferredLayout(Trial):
    """Its function gives the layout, from arrays that have the real strides and no memory."""

    __slots__ = ("_layout", "base")

    def __init__(
        self, function: Callable[..., Layout], operands: Sequence[Any], meanwhile: Layout
    ) -> None:
        super().__init__(function, operands, {}, ())
        self._layout, self.base = meanwhile, meanwhile.base

    @property
    def trial(self) -> Trial:
        return self

    def resolved(self, spec: Any) -> Layout:
        self.results()
        return self._layout

    def _run(self) -> dict[int, HostArray]:
        operands = self._arguments[0]
        if all(x.has_known_order and not x.is_guess for x in operands):
            arrays = [x.assumed() for x in operands]
            if all(array is not None for array in arrays):
                self._layout = self._function(*arrays)
        return {}


def of_a_view(view: Primitive, operand: Any, base: Spec) -> LazyLayout:
    """For one that could not be told from a copy."""

    def layout(array: HostArray) -> Layout:
        found = Layout.of(array).view(array, (view,))  # Only a copy has none.
        return Layout.of(found)._replace(base=base)

    return DeferredLayout(layout, [operand], Layout(False, base=base))


def of_a_kernel(segments: Segments, result: Value, arguments: Any) -> LazyLayout:
    """A kernel is given C order, so its run tells nothing of a plain call with another."""
    given, returned = leaves(arguments), UNKNOWN
    if not all(_has_c_order(x) for x in given if type(x) is np.ndarray):
        return UNKNOWN

    def layout(*arrays: HostArray) -> Layout:
        return returned if all(map(_has_c_order, arrays)) else UNKNOWN

    def receive(spec: Spec, outcome: Outcome) -> None:
        nonlocal returned
        returned = UNKNOWN._replace(is_contiguous=result.id[0] not in outcome.unordered)

    unordered = [x for x in given if is_symbolic(x) and not x._is_ordered]
    deferred = DeferredLayout(layout, unordered, UNKNOWN)
    deferred.repeat_after(segments, result, receive)
    return deferred


def _has_c_order(array: HostArray) -> bool:
    """Perhaps with gaps."""
    steps = [
        abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1 and step
    ]
    return steps == sorted(steps, reverse=True)
