"""NumPy's reductions. Cut along a reduced axis, their chunks give partial results to merge."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.codegen.lowering import cast
from residency.core.spec import Spec
from residency.core.trees import leaves
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Scratch, SplitRule
from residency.ir.samples import Samples
from residency.ops.fold import lanes_for
from residency.ops.fused_reductions import fused_reduction
from residency.ops.primitive import Primitive, described
from residency.ops.statistics import ArgExtreme, Statistic, statistic

_WITH_NAN_FORMS = ("sum", "prod", "mean", "min", "max", "argmin", "argmax", "var", "std")
NAMES = (*_WITH_NAN_FORMS, *(f"nan{name}" for name in _WITH_NAN_FORMS), "any", "all")


@dataclass(frozen=True)
class Reduction(Primitive):
    name: str
    options: dict[str, Any]
    """Those of axis, keepdims, dtype and ddof that were given."""
    if_empty: int | None = None
    """The extreme of no elements, where that is not to be an error."""
    keeps_order = True

    @property
    def pattern(self) -> str:  # type: ignore[override]
        axis = self.options.get("axis")
        return f"{self.name}({{}}{'' if axis is None else f', axis={axis}'})"

    def evaluate(self, *operands: Any) -> Any:
        if self.if_empty is not None and not np.size(operands[0]):
            return np.array(self.if_empty, np.asarray(operands[0]).dtype)
        return getattr(np, self.name)(operands[0], **self.options)

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]]:
        axis = self.options.get("axis")
        if axis is None or not shape:
            axis, shape = 0, (math.prod(shape),)
        axes = tuple(each + 1 for each in normalize_axis_tuple(axis, len(shape)))
        options = self.options | {"axis": axes[0] if len(axes) == 1 else axes}
        return replace(self, options=options), shape

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        spec, axis = arguments.values[0].spec, self.options.get("axis")
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            dtype = self.trial(arguments).dtype
        axes = list(range(spec.ndim))
        if axis is not None and axes:
            axes = sorted(normalize_axis_tuple(axis, spec.ndim))
        method = statistic(self.name, spec.dtype, dtype, float(self.options.get("ddof", 0)))
        shapes = _Shapes(spec.shape, axes, bool(self.options.get("keepdims")))
        returns = Spec(shapes.result(spec.shape), dtype)
        rules = [shapes.rule(axis) for axis, length in enumerate(spec.shape) if length > 1]
        if method is None or not spec.size:
            body = Body(arguments, self.evaluate, self.evaluate)
            reason = f"only NumPy takes the {self.name} of {spec} as {dtype}"
            placed = [rule for rule in rules if rule.combine == "place"]
            return described(returns, placed, body, not_on_gpu=reason)
        inline, traceable = fused_reduction(method, spec, axes, shapes.keepdims, dtype)
        body = _body(arguments, method, shapes, dtype, traceable)
        folds = shapes.adjacent and not (isinstance(method, ArgExtreme) and method.skips_nan)
        return described(
            returns, rules, body, _scratch(method, shapes, spec, dtype), folds=folds, inline=inline
        )


@dataclass(frozen=True)
class _Shapes:
    """How an array, or a chunk of it, becomes a block and then a result."""

    whole: tuple[int, ...]
    axes: list[int]
    keepdims: bool

    @property
    def adjacent(self) -> bool:
        return not self.axes or self.axes[-1] - self.axes[0] < len(self.axes)

    def result(self, shape: tuple[int, ...]) -> list[int]:
        lengths = (None if axis in self.axes else length for axis, length in enumerate(shape))
        return [1 if n is None else n for n in lengths if n is not None or self.keepdims]

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        n = math.prod(shape[axis] for axis in self.axes)
        inner = math.prod(shape[self.axes[-1] + 1 :]) if self.axes else 1
        return math.prod(shape) // (n * inner), n, inner

    def block(self, x: Any) -> Any:
        shape = self.block_shape(x.shape)
        if not self.adjacent:
            before = [axis for axis in range(self.axes[-1]) if axis not in self.axes]
            x = x.transpose([*before, *self.axes, *range(self.axes[-1] + 1, x.ndim)])
        return x.reshape(shape)

    def rule(self, axis: int) -> SplitRule:
        length = self.whole[axis]
        if axis in self.axes:
            return SplitRule(length, (axis,), (None,), length, combine="merge")
        place = axis if self.keepdims else axis - sum(other < axis for other in self.axes)
        return SplitRule(length, (axis,), (place,), length)

    def renumber(self, windows: Mapping[int | None, range], positions: Any) -> Any:
        """Positions among the reduced elements of a chunk, as positions among all of them."""
        inner = 1
        for axis in reversed(self.axes):
            if (window := windows.get(axis)) is not None:
                if axis != self.axes[0]:
                    skipped = (self.whole[axis] - len(window)) * inner
                    positions = positions + positions // (len(window) * inner) * skipped
                positions = positions + window.start * inner
            inner *= self.whole[axis]
        return positions


def _body(
    arguments: Arguments, method: Statistic, shapes: _Shapes, dtype: np.dtype[Any], traceable: Any
) -> Body:
    def finish(partial: Any, shape: tuple[int, ...] = shapes.whole) -> Any:
        with np.errstate(invalid="ignore", divide="ignore"):  # No elements give a NaN.
            result = method.finish(partial)
        return cast(result, dtype).reshape(shapes.result(shape))

    def partial(x: Any, renumber: Callable[[Any], Any] = lambda positions: positions) -> Any:
        return method.partial(shapes.block(x), renumber)

    def whole(x: Any) -> Any:
        return finish(partial(x), x.shape)

    def on_chunk(cuts: Cuts) -> Body:
        if all(rule.combine == "place" for rule, _ in cuts):
            return Body(arguments, whole, whole, traceable=traceable)
        windows = {rule.inputs[0]: window for rule, window in cuts}
        function = functools.partial(partial, renumber=functools.partial(shapes.renumber, windows))
        shape = tuple(len(windows.get(axis, range(n))) for axis, n in enumerate(shapes.whole))
        own = functools.partial(finish, shape=shape)
        return Body(arguments, function, function, finish=own, traceable=traceable)

    def partials() -> list[Spec]:
        one = method.partial(np.ones((1, 1, 1), arguments.values[0].spec.dtype), lambda at: at)
        shape = shapes.result(shapes.whole)
        return [Spec(shape, x.dtype) for x in leaves(one) if isinstance(x, np.ndarray)]

    merging: dict[str, Any] = {"merge": method.merge, "finish": finish, "partials": partials}
    return Body(arguments, whole, whole, on_chunk=on_chunk, traceable=traceable, **merging)


def _scratch(method: Statistic, shapes: _Shapes, spec: Spec, dtype: np.dtype[Any]) -> Scratch:
    outer, n, inner = shapes.block_shape(spec.shape)
    lanes = 8 * outer * inner * (lanes_for(outer, n, inner) - 1)
    copies = (not shapes.adjacent) + 2 * (isinstance(method, ArgExtreme) and method.skips_nan)
    return Scratch(
        per_input=copies + lanes / spec.nbytes, per_output=8 * method.words / dtype.itemsize
    )
