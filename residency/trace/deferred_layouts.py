"""Layouts that follow from their operands' real strides, once a graph break has told those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.core.trees import leaves
from residency.ir.nodes import Value
from residency.ops.primitive import Primitive
from residency.ops.views import Index
from residency.trace.layout_trials import Trial
from residency.trace.layouts import UNKNOWN, Layout, LazyLayout, are_ordered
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
        given = self._arguments[0]  # A small array is kept as it is.
        if all(type(x) is np.ndarray or (x.has_known_order and not x.is_guess) for x in given):
            arrays = [x if type(x) is np.ndarray else x.assumed() for x in given]
            if all(array is not None for array in arrays):
                self._layout = self._function(*arrays)
        return {}


def of_a_view(view: Primitive, operand: Any, base: Spec) -> LazyLayout:
    """For one that could not be told from a copy."""
    if type(view) is Index and not view.gives_an_array:  # A scalar would be read.
        view = Index((*view.items, ...))

    def layout(array: HostArray) -> Layout:
        found = Layout.of(array).view(array, (view,))  # A copy or a tuple's item has none.
        return Layout.of(found)._replace(base=base)

    return DeferredLayout(layout, [operand], Layout(False, base=base))


class KernelLayout(DeferredLayout):
    """That of a kernel's results. It gets C order, so its run tells nothing of other arguments."""

    __slots__ = ("_returned",)

    def __init__(self, segments: Segments, result: Value, arguments: Any) -> None:
        def receive(spec: Spec, outcome: Outcome) -> None:
            is_contiguous = result.id[0] not in outcome.unordered
            # If it is not, even a line may be a view with gaps.
            self._returned = Layout(is_contiguous, None, None if is_contiguous else spec, False)

        given = (x for x in leaves(arguments) if not are_ordered(x))
        super().__init__(_of_arguments, list(given), UNKNOWN)
        self._returned = UNKNOWN
        self.repeat_after(segments, result, receive)

    def resolved(self, spec: Any) -> Layout:
        is_known = self._returned.is_contiguous and super().resolved(spec).is_contiguous
        return self._returned._replace(is_contiguous=is_known)


def _of_arguments(*arrays: HostArray) -> Layout:
    return Layout(all(map(_has_c_order, arrays)))


def _has_c_order(array: HostArray) -> bool:
    """Perhaps with gaps."""
    steps = [
        abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1 and step
    ]
    return steps == sorted(steps, reverse=True)
