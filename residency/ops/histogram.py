"""`np.histogram`. Chunks give counts, which add up; the edges are made on the side that counts."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.codegen.fused import Fused
from residency.codegen.indexing import as_position, at, filled, repeated
from residency.codegen.kernels import counting
from residency.codegen.lowering import deferred_stencil, generated
from residency.core.errors import PlanError
from residency.core.namespaces import beside, is_cupy, xp
from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Scratch, SplitRule, Value
from residency.ir.samples import Samples
from residency.ops.fold import fold, widened
from residency.ops.primitive import Primitive, described

#: Threads spread their additions over copies of the histogram, so that few wait for one another.
_MOST_COPIES = 256
_MOST_COUNTERS = 2**16


@dataclass(frozen=True)
class Histogram(Primitive):
    """Its operands are the data; the edges, or the range's two ends; and any weights."""

    bins: int | None
    """None if the edges are given."""
    weighted: bool
    density: bool
    pattern = "histogram({})"

    def evaluate(self, *operands: Any) -> Any:
        return self._with_numpy(*operands, density=self.density)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        data, *limits = arguments.args[: 2 if self.bins is None else 3]
        weights = arguments.args[-1] if self.weighted else data
        if not isinstance(weights, Value) or weights.spec.shape != data.spec.shape:
            raise PlanError("np.histogram needs weights of the data's shape. Give one for each.")
        given = getattr(limits[0], "spec", Spec((), int))
        if self.bins is None and (given.ndim != 1 or given.size < 2):
            raise PlanError(
                f"np.histogram's bins is {given}.\nGive a plain whole number, or an array of at "
                "least two edges. For a count that depends on the data, wrap the call as a kernel."
            )
        # With one element, ends that come from the data would leave no room for many bins.
        counts, edges = Histogram(self.bins and 1, self.weighted, self.density).trial_of(arguments)
        bins = self.bins or limits[0].spec.size - 1
        returns = Spec(bins, counts.dtype), Spec(bins + 1, edges.dtype)
        streams = [True, *(False for limit in limits if isinstance(limit, Value))]
        streams += [True] * self.weighted
        rules = [
            SplitRule(
                n,
                tuple(axis if is_cut else None for is_cut in streams),
                (None, None),
                n,
                combine="merge",
            )
            for axis, n in enumerate(data.spec.shape)
            if n > 1
        ]
        partial = functools.partial(self._partial, edges.dtype)
        finish = functools.partial(self._finish, counts.dtype)
        summed = widened(weights.spec.dtype) if self.weighted else np.int64

        def whole(*operands: Any) -> Any:
            return finish(partial(*operands))

        body = Body(
            arguments,
            whole,
            whole,
            on_chunk=lambda cuts: Body(arguments, partial, partial),
            merge=lambda a, b: (a[0] + b[0], a[1]),
            finish=finish,
            partials=lambda: [Spec(bins, summed), returns[1]],
        )
        reason = "its weights add up in a fixed order only there" * self.weighted
        if data.spec.dtype.kind == "c" or np.float16 in (data.spec.dtype, edges.dtype):
            reason = f"only NumPy takes the histogram of {data.spec.dtype}"
        scratch = Scratch(fixed=8 * bins * _copies(bins, data.spec.size))
        return described(returns, rules, body, scratch, reason)

    def trial_of(self, arguments: Arguments) -> Any:
        """NumPy's result for the smallest operands that are valid."""
        specs = [value.spec for value in arguments.values]
        tiny = [np.ones([1] * spec.ndim, spec.dtype) for spec in specs]
        if self.bins is None:
            tiny[1] = np.arange(2).astype(specs[1].dtype)
        given = [isinstance(arg, Value) for arg in arguments.args[1:3]]
        if self.bins is not None and given[0] != given[1]:  # The other end is any number.
            args = [arg if isinstance(arg, Value) else type(arg)(1) for arg in arguments.args]
            arguments = Arguments(args, {})
        with np.errstate(all="ignore"):
            return arguments.call(self.evaluate, tiny)

    def _with_numpy(self, x: Any, *others: Any, density: bool = False) -> Any:
        weights = others[-1] if self.weighted else None
        x = x.astype(np.uint8) if np.result_type(x).kind == "b" else x
        if self.bins is None:
            return np.histogram(x, others[0], weights=weights, density=density)
        ends: list[Any] = [end[()] if isinstance(end, np.ndarray) else end for end in others[:2]]
        ends = [np.uint8(end) if isinstance(end, np.bool_) else end for end in ends]
        return np.histogram(x, self.bins, (ends[0], ends[1]), weights=weights, density=density)

    def _partial(self, edge_type: np.dtype[Any], x: Any, *others: Any) -> Any:
        if self.weighted:
            others = (*others[:-1], others[-1].astype(widened(others[-1].dtype), copy=False))
        if not is_cupy(x):
            counts, edges = beside(x, self._with_numpy)(x, *others)
            return counts, edges.copy()
        cupy = xp(x)
        if self.bins is None:
            edges = others[0].copy()
        else:
            edges = _even_edges(cupy, self.bins, others[0], others[1], edge_type)
        bins = edges.size - 1
        copies = _copies(bins, x.size)
        counts = cupy.zeros(copies * bins, np.int64)
        if x.size:
            work = binned(x.ravel(), edges)
            kernel = counting(work.graph, work.laid_out()[0])
            work.launch(kernel, x.size, counts, copies, bins, x.size)
        return fold(counts.reshape(1, copies, bins), "add", counts.dtype).reshape(bins), edges

    def _finish(self, dtype: np.dtype[Any], partial: Any) -> Any:
        counts, edges = partial
        rising = generated(np.less_equal if self.bins is None else np.less, edges[:-1], edges[1:])
        if isinstance(edges, np.ndarray) and self.bins is None:
            rising |= np.isnan(edges[1:]) | np.isnan(edges[:-1])  # NumPy lets those pass.
        # On a cluster, the host finishes what GPUs have counted.
        if (is_cupy(edges) or isinstance(edges, np.ndarray)) and not bool(rising.all()):
            raise ValueError(
                "The histogram's edges do not rise: its range is not finite, is reversed, or is "
                "too narrow for so many bins."
            )
        if self.density:
            counts = (
                counts
                / generated(lambda a, b: (b - a).astype(float), edges[:-1], edges[1:])
                / counts.sum()
            )
        return counts.astype(dtype, copy=False), edges


def _even_edges(library: Any, bins: int, low: Any, high: Any, dtype: np.dtype[Any]) -> Any:
    """NumPy's edges, to the last bit, for ends that may be on the device."""
    working = np.result_type(
        *(np.result_type(x.dtype, 0.0) if hasattr(x, "dtype") else 0.0 for x in (low, high))
    )

    def edge(number: Any, low: Any, high: Any) -> Any:
        low, high = (
            x.astype(working) if hasattr(x, "dtype") else working.type(x) for x in (low, high)
        )
        margin = (low == high).astype(working) / 2
        low, high = low - margin, high + margin
        inner = number.astype(working) * ((high - low) / working.type(bins)) + low
        return np.where(number == bins, high, inner).astype(dtype)

    return generated(edge, library.arange(bins + 1), low, high)


def _copies(bins: int, size: int) -> int:
    return max(min(_MOST_COPIES, min(_MOST_COUNTERS, size // 64) // bins), 1)


def binned(x: Any, edges: Any) -> Fused:
    """The bin of each element of a flat array, or -1."""
    return deferred_stencil(_by_bisection, x, edges)


def _by_bisection(x: Any, edges: Any) -> Any:
    dtype, bins = np.promote_types(x.dtype, edges.dtype), edges._shape[0] - 1
    x, ends = x.astype(dtype), [filled(x._tape, np.int64(n), x._shape) for n in (0, bins)]

    def edge(number: Any) -> Any:
        return at(edges, [as_position(number)], x._shape).astype(dtype)

    def halve(_: Any, low: Any, high: Any) -> list[Any]:
        is_above = edge(middle := (low + high) >> 1) <= x
        return [np.where(is_above, middle, low), np.where(is_above, high, middle)]

    low, _ = repeated(halve, ends, range(max((bins - 1).bit_length(), 1)), is_unrolled=False)
    return np.where((edge(ends[0]) <= x) & (x <= edge(ends[1])), low, -1)
