"""The matrix product. It may be cut along a batch axis, rows, columns or the summed axis."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.codegen.lowering import cast
from residency.core.errors import PlanError
from residency.core.namespaces import is_cupy
from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Scratch, SplitRule, Value
from residency.ir.samples import Samples
from residency.ir.splits import ELEMENTWISE
from residency.ops.fold import widened
from residency.ops.primitive import Primitive, described


@dataclass(frozen=True)
class Matmul(Primitive):
    pattern = "{} @ {}"
    keeps_order = True

    def evaluate(self, *operands: Any) -> Any:
        return np.matmul(*operands)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        name, values = self.label(arguments.args) or "a matrix product", arguments.values
        if len(values) < 2 or not all(value.spec.ndim for value in values):
            raise PlanError(f"{name} has a scalar operand.\nUse * to scale an array.")
        a, b = (value.spec for value in values)
        summed = (a.ndim - 1, max(b.ndim - 2, 0))
        if a.shape[summed[0]] != b.shape[summed[1]]:
            raise PlanError(
                f"{name} needs as many columns on the left as rows on the right, and has {a} and "
                f"{b}.\nCorrect the shapes, or transpose an operand."
            )
        dtype = self.trial(arguments).dtype
        stacks = [Value(v.id, v.name, Spec(v.spec.shape[:-2], dtype)) for v in values]
        kept = [(axis.length, axis.inputs) for axis in ELEMENTWISE.align(name, stacks)]
        kept += [(a.shape[-2], (a.ndim - 2, None))] if a.ndim > 1 else []
        kept += [(b.shape[-1], (None, b.ndim - 1))] if b.ndim > 1 else []
        rules = [
            SplitRule(length, inputs, (at,), length) for at, (length, inputs) in enumerate(kept)
        ]
        inner = a.shape[-1]
        rules.append(SplitRule(inner, summed, (None,), inner, combine="merge"))

        working = np.dtype(np.single) if dtype == np.half else dtype  # That of NumPy's sums.

        def product(a: Any, b: Any, dtype: np.dtype[Any] = dtype) -> Any:
            a, b = cast(a, dtype), cast(b, dtype)
            # For one row and one column, CuPy has a kernel that flushes subnormal singles to zero.
            if is_cupy(a) and a.size == b.size == a.shape[-1]:
                a, b = cast(a, widened(dtype)), cast(b, widened(dtype))
            return cast(np.matmul(a, b), dtype)

        def partial(a: Any, b: Any) -> Any:
            return cast(product(a, b, working), widened(dtype))

        def on_chunk(cuts: Cuts) -> Body:
            function = partial if any(rule.combine == "merge" for rule, _ in cuts) else product
            return Body(arguments, function, function)

        returns = Spec([length for length, _ in kept], dtype)
        body = Body(
            arguments,
            self.evaluate,
            product,
            on_chunk=on_chunk,
            merge=operator.add,
            finish=lambda total: cast(total, dtype),
            partials=lambda: [Spec(returns.shape, widened(dtype))],
        )
        casts = sum(spec.size * working.itemsize for spec in (a, b) if spec.dtype != working)
        scratch = Scratch(per_input=casts / max(a.nbytes + b.nbytes, 1))
        return described(returns, [rule for rule in rules if rule.length > 1], body, scratch)


MATMUL = Matmul()
