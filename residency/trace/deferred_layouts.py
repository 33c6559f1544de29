"""Layouts that follow from their operands' real strides, once a graph break has told those."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.core.trees import leaves
from residency.introspection.purity import only_computes
from residency.ir.calls import Body
from residency.ir.nodes import Operation, Value
from residency.ops.inference import MOST_ELEMENTS, filled
from residency.ops.primitive import Primitive
from residency.ops.views import Index
from residency.trace.layout_trials import Operand, Trial, shows
from residency.trace.layouts import UNKNOWN, Layout, LazyLayout, are_ordered, is_dense, strides_like
from residency.trace.outcome import Outcome, Piece
from residency.trace.segments import Segments

#: The length to which a sample shortens each axis.
_LONGEST = 32
_IN_C_ORDER = Layout(True, has_known_owner=False)


class DeferredLayout(Trial):
    """Its function gives the layout, from arrays that have the real strides and no memory."""

    __slots__ = ("_layout", "base")

    def __init__(
        self, function: Callable[..., LazyLayout], operands: Sequence[Any], meanwhile: Layout
    ) -> None:
        super().__init__(function, operands, {}, ())
        self._layout: LazyLayout = meanwhile
        self.base = meanwhile.base

    @property
    def trial(self) -> Trial:
        return self

    def resolved(self, spec: Any) -> Layout:
        self.results()
        return self._layout.resolved(spec)

    def _run(self) -> dict[int, HostArray]:
        given = self._arguments[0]
        if all(x.has_known_order and not x.is_guess for x in given if type(x) is Operand):
            arrays = [x.assumed() if type(x) is Operand else x for x in given]
            if all(array is not None for array in arrays):
                self._layout = self._function(*arrays)
        return {}


def of_a_view(view: Primitive, operand: Any, base: Spec) -> LazyLayout:
    """For one that could not be told from a copy."""
    if type(view) is Index and not view.gives_an_array:  # A scalar would be read.
        view = Index((*view.items, ...))

    whole: LazyLayout = operand._storage.lazy_layout

    def layout(array: Any) -> LazyLayout:
        if type(array) is not np.ndarray:  # It is one of a kernel's several results.
            return whole
        found = Layout.of(array).view(array, (view,))  # A copy has none.
        return Layout.of(found)._replace(base=base)

    return DeferredLayout(layout, [operand], Layout(False, base=base))


class KernelLayout(DeferredLayout):
    """That of a kernel's results. It gets C order, so its run tells nothing of other arguments."""

    __slots__ = ("_on_the_cpu", "_pieces")

    def __init__(self, segments: Segments, result: Value, arguments: Any) -> None:
        self._pieces: list[Piece] | None = None
        self._on_the_cpu: Callable[[], list[Piece]] | None = None

        def receive(real: object, outcome: Outcome) -> None:
            if outcome.pieces is None:
                return
            self._pieces = list(outcome.pieces.get(number := result.id[0], {}).values())
            op, body = outcome.trace.operations[number], outcome.trace.bodies[number]
            if op.traits.only != "gpu" and any(x.is_on_device for x in self._pieces):
                self._on_the_cpu = functools.partial(_sampled, op, body)

        given = [x for x in leaves(arguments) if not are_ordered(x)]
        super().__init__(lambda *x: Layout(all(map(_has_falling_strides, x))), given, UNKNOWN)
        self.repeat_after(segments, result, receive)

    def resolved(self, spec: Any) -> Layout:
        if self._on_the_cpu is not None:  # CuPy's order counts only if NumPy's is the same.
            sampled, self._on_the_cpu = self._on_the_cpu(), None
            self._pieces = [*(self._pieces or ()), *sampled] if sampled else None
        if self._pieces is None:
            return UNKNOWN
        # Any of the pieces that are like this result may be its own. A fused kernel has none.
        alike = (x for x in self._pieces if (len(x.shape), x.dtype) == (spec.ndim, spec.dtype))
        found = {_of_a_piece(x, spec) for x in alike} if self._pieces else {_IN_C_ORDER}
        if len(found) == 1 and super().resolved(spec).is_contiguous:
            return found.pop()
        return UNKNOWN if found == {_IN_C_ORDER} else UNKNOWN._replace(base=spec)


def _sampled(op: Operation, body: Body) -> list[Piece]:
    """What a kernel returns on the CPU for small arrays, if it is safe to call and takes them."""
    if not (op.traits.rules and op.traits.pure and only_computes(body.state(contents=False))):
        return []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        shapes = [[min(n, _LONGEST) for n in x.spec.shape] for x in op.inputs]
        if max(map(math.prod, shapes)) <= MOST_ELEMENTS:
            arrays = list(map(filled, (x.spec for x in op.inputs), shapes))
            results = leaves(Context().run(body.call, "cpu", arrays))
            return [Piece.of(x) for x in results if type(x) is np.ndarray]
    return []


def _of_a_piece(piece: Piece, spec: Spec) -> Layout:
    """That of the whole. If it is not known, even a line may be a view with gaps."""
    small = Layout(False, piece.strides).view(piece)
    # A result counts as a new array, whose elements cannot overlap.
    if piece.strides is None or not shows(small, spec) or _may_overlap(small):
        return UNKNOWN._replace(base=spec)
    if small.flags.c_contiguous:
        return _IN_C_ORDER
    base = None if is_dense(small) else spec
    return Layout(False, strides_like(small, spec.shape), base, has_known_owner=False)


def _may_overlap(array: HostArray) -> bool:
    pairs = itertools.pairwise([(array.itemsize, 1), *sorted(_axes(array))])
    return any(outer <= step * (length - 1) for (step, length), (outer, _) in pairs)


def _has_falling_strides(array: Any) -> bool:
    """Whether it is in C order, perhaps with gaps."""
    if type(array) is not np.ndarray:
        return np.isscalar(array)
    steps = [step for step, _ in _axes(array) if step]
    return steps == sorted(steps, reverse=True)


def _axes(array: HostArray) -> list[tuple[int, int]]:
    """The step and the length of each that has several elements."""
    return [(abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
