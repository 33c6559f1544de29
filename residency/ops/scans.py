"""Scans: each slice of the result follows from the data up to it, by way of a small state.

Along its own axis, a scan is cut in chunks that hand that state on, so it is exact at any size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from residency.codegen.lowering import cast
from residency.core.pieces import chunk_of
from residency.core.spec import Spec, resized
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Scratch, SplitRule
from residency.ir.samples import Samples
from residency.ops.primitive import Primitive, described


@dataclass(frozen=True)
class Scan(Primitive):
    """Its operands are the data, any tables, and last the first state if it `takes_state`."""

    name: str
    step: Callable[..., tuple[Any, Any]]
    """From the axis, the dtype, a state or None, the data and the tables: the result and a state.

    A state is shaped like the data, but along the axis.
    """
    axis: int
    dtype: np.dtype[Any]
    takes_state: bool = False
    gives_state: int = 0
    """The length of the final state, if that is its second result."""
    direction: Literal[-1, 1] = 1
    shortest: int = 1
    why_cpu: str = ""
    is_serial: bool = False
    """Whether one of the GPU's threads goes along each whole line."""
    keeps_order: bool = False

    @property
    def pattern(self) -> str:  # type: ignore[override]
        return self.name

    def label(self, args: Any) -> str:
        return self.name

    def evaluate(self, *operands: Any) -> Any:
        result = self._stepped(None, *operands)
        return result if self.gives_state else result[0]

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        count, made = len(arguments.values), Spec(arguments.values[0].spec.shape, self.dtype)
        rules = []
        for axis, length in ((axis, n) for axis, n in enumerate(made.shape) if n > 1):
            of_state = [None if axis == self.axis else axis]
            inputs = (axis, *[None] * (count - 1 - self.takes_state), *of_state * self.takes_state)
            rule = SplitRule(length, inputs, (axis, *of_state * bool(self.gives_state)), length)
            is_own = axis == self.axis
            rules.append(
                replace(rule, scan=self.direction, shortest=self.shortest) if is_own else rule
            )

        def resumed(state: Any) -> Body:
            function = functools.partial(self._stepped, state)
            return Body(arguments, function, function, resume=resumed)

        def on_chunk(cuts: Cuts) -> Body:
            return resumed(None) if any(rule.scan for rule, _ in cuts) else body

        body = Body(arguments, self.evaluate, self.evaluate, on_chunk=on_chunk)
        returns = (made, resized(made, self.axis, self.gives_state)) if self.gives_state else made
        traits = {
            "is_step": True,
            "unproven": True,
            "serial": made.shape[self.axis] * self.is_serial,
        }
        return described(returns, rules, body, Scratch(per_output=2.0), self.why_cpu, **traits)

    def _stepped(self, state: Any, x: Any, *tables: Any) -> tuple[Any, Any]:
        if self.takes_state:
            state, tables = tables[-1] if state is None else state, tables[:-1]
        if self.direction > 0:
            return self.step(self.axis, self.dtype, state, x, *tables)
        result, state = self.step(self.axis, self.dtype, state, np.flip(x, self.axis), *tables)
        return np.flip(result, self.axis), state


def accumulation(function: Callable[..., Any], name: str, why_cpu: str = "") -> Callable[..., Any]:
    """The rule for `cumsum`, or a ufunc's `accumulate`."""
    step = _accumulating(function)

    def rule(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        if axis is None or not a.ndim:
            a, axis = a if a.ndim == 1 else a.reshape(-1), 0
        dtype = function(np.ones(1, a.dtype), axis=0, dtype=dtype).dtype
        axis = normalize_axis_index(axis, a.ndim)
        return Scan(name, step, axis, dtype, why_cpu=why_cpu, keeps_order=True)(a)

    return rule


@functools.cache
def _accumulating(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    def step(axis: int, dtype: np.dtype[Any], state: Any, x: Any) -> tuple[Any, Any]:
        """The state goes in front of the data, so that the order of the terms is NumPy's."""
        length, x = x.shape[axis], cast(x, dtype)
        x = x if state is None else np.concatenate([state, x], axis)
        result = function(x, axis=axis, dtype=None if dtype.kind in "mM" else dtype)
        end = x.shape[axis]
        return chunk_of(result, axis, range(end - length, end)), chunk_of(
            result, axis, range(end - 1, end)
        )

    return step
