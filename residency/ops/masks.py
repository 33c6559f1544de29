"""The primitives whose result has a length that depends on the data."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Cuts, Scratch, SplitRule
from residency.ir.samples import Samples
from residency.ops.primitive import Primitive, described

#: CuPy takes a running count of the mask, in 32 or 64 bits.
_COUNTING = Scratch(per_input=2.0)


@dataclass(frozen=True)
class Compress(Primitive):
    """Indexing by a mask, which starts at this axis."""

    axis: int
    pattern = "{}[{}]"

    def evaluate(self, *operands: Any) -> Any:
        return operands[0][(*[slice(None)] * self.axis, operands[1])]

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        (x, mask), axis = (value.spec for value in arguments.values), self.axis
        before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
        if x.shape != (*before, *mask.shape, *after):
            raise IndexError(f"A mask of shape {mask.shape} does not match axis {axis} of {x}.")
        declared = (Spec((*before, None, *after), x.dtype),)
        body = Body(arguments, self.evaluate, self.evaluate, declared=declared)
        returns = Spec((*before, mask.size, *after), x.dtype)
        return described(returns, _joined(mask, (axis, 0), (axis,)), body, _COUNTING, dynamic=True)


@dataclass(frozen=True)
class Nonzero(Primitive):
    """Of a mask."""

    pattern = "nonzero({})"

    def evaluate(self, *operands: Any, start: int = 0) -> Any:
        first, *others = np.nonzero(operands[0])
        return (first + start if start else first, *others)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        mask, count = arguments.values[0].spec, len(self.trial(arguments))

        def on_chunk(cuts: Cuts) -> Body:
            shifted = functools.partial(self.evaluate, start=cuts[0][1].start)
            return Body(arguments, shifted, shifted)

        declared = (Spec([None], np.intp),) * count
        body = Body(arguments, self.evaluate, self.evaluate, on_chunk=on_chunk, declared=declared)
        returns = (Spec(-(-mask.size // 8), np.intp),) * count
        rules = _joined(mask, (0,), (0,) * count)
        return described(returns, rules, body, Scratch(per_input=8.0), dynamic=True)


@dataclass(frozen=True)
class Bincount(Primitive):
    """Its operands are the data, and any weights in double precision."""

    minlength: int
    pattern = "bincount({})"

    def evaluate(self, *operands: Any) -> Any:
        return np.bincount(operands[0], next(iter(operands[1:]), None), self.minlength)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        dtype, specs = self.trial(arguments).dtype, [value.spec for value in arguments.values]
        if specs[0].shape != specs[-1].shape:
            raise ValueError("The weights and list don't have the same length.")
        length, declared = specs[0].size, (Spec([None], dtype),)
        rules = [SplitRule(length, (0,) * len(specs), (None,), length, combine="merge")]
        body = Body(arguments, self.evaluate, self.evaluate, merge=_added, declared=declared)
        returns = Spec(self.minlength or 256, dtype)
        return described(returns, rules * (length > 1), body, dynamic=True, unproven=True)


def _added(one: Any, other: Any) -> Any:
    shorter, longer = sorted((one, other), key=len)
    return np.concatenate([longer[: len(shorter)] + shorter, longer[len(shorter) :]])


def _joined(mask: Spec, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> list[SplitRule]:
    length = mask.shape[0]
    return [SplitRule(length, inputs, outputs, length, combine="join")] * (length > 1)
