"""NumPy's operators, ufuncs and `astype` as graph operations.

NumPy decides every dtype. On the GPU, operands are first cast to the types of the loop that NumPy
would run, so CuPy's own promotion rules never come into play.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.core.errors import PlanError
from residency.core.spec import Spec
from residency.graph.calls import Arguments, Body, Description
from residency.graph.fusion.promotion import loop_of, promotion_type
from residency.graph.fusion.runs import count_terms
from residency.graph.nodes import Scratch, Value
from residency.graph.operations.builtin import Builtin, described
from residency.graph.operations.corrections import CORRECTED
from residency.graph.samples import Samples, as_tuple
from residency.graph.splits import ELEMENTWISE, placed_cuts

_NOT_IN_CUPY = (np.spacing, np.isnat)
#: The exponents for which NumPy's `**` takes an exact and faster route.
_POWERS = {(int, 2): np.square, (float, 0.5): np.sqrt, (int, -1): np.reciprocal}


@dataclass(frozen=True)
class Elementwise(Builtin):
    function: Callable[..., Any]
    """The operation as the user wrote it. It runs as it is on the host."""
    ufunc: np.ufunc | None
    """What it comes down to. None for a plain cast, or if it has `on_gpu`."""
    pattern: str
    dtype: np.dtype[Any] | None = None
    """The dtype that the user asked for."""
    in_place: bool = False
    """Whether the result keeps the first operand's shape and dtype, as with `+=`."""
    on_gpu: Callable[..., Any] | None = None
    """Takes the results' specs, then the operands."""
    orders: bool = False
    """Whether it compares its operands, which only NumPy does for complex numbers."""

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        axes = ELEMENTWISE.align(self.label(arguments), arguments.values)
        shape = tuple(axis.length for axis in axes)
        first = arguments.args[0]
        if self.in_place and isinstance(first, Value) and first.spec.shape:
            _check_storable(shape, first.spec.shape)
        result = self.trial(arguments)
        many = isinstance(result, tuple)
        specs = tuple(Spec(shape, item.dtype) for item in (result if many else [result]))
        returns = specs if many else specs[0]
        cuts = placed_cuts(axes, [(axis.number,) * len(specs) for axis in axes], specs)
        on_gpu = functools.partial(self.on_gpu or self._evaluate_on_gpu, as_tuple(returns))
        stored = functools.partial(self._stored_as, specs[0].dtype)
        body = Body(arguments, self.evaluate, on_gpu, traceable=stored if self.in_place else None)
        reason = self._why_not_on_gpu(specs)
        scratch = Scratch() if reason else self._casts(arguments, specs[0])
        return described(returns, cuts, body, scratch, reason, terms=count_terms(body, specs))

    def evaluate(self, *operands: Any) -> Any:
        result, target = self.function(*operands), operands[0]
        if not self.in_place or not getattr(target, "ndim", 0):
            return result
        _check_storable(result.shape, target.shape)
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise PlanError(
                f"A result of dtype {result.dtype} cannot be stored in place in an array of "
                f"{target.dtype}.\nAssign the result instead, as in x = x * y."
            )
        return result.astype(target.dtype, copy=False)

    def _stored_as(self, dtype: np.dtype[Any], *operands: Any) -> Any:
        return self.function(*operands).astype(dtype)

    def _why_not_on_gpu(self, outputs: Sequence[Spec]) -> str:
        ufunc = self.ufunc
        if ufunc and (ufunc in _NOT_IN_CUPY or getattr(np, ufunc.__name__, None) is not ufunc):
            return f"{ufunc.__name__} is not among the NumPy ufuncs that CuPy has"
        if ufunc is np.nextafter and outputs[0].dtype == np.float16:
            return "CuPy's nextafter is wrong for float16"
        return "CuPy orders complex numbers differently" * (
            self.orders and outputs[0].dtype.kind == "c"
        )

    def _casts(self, arguments: Arguments, output: Spec) -> Scratch:
        """The room for operands that are cast first."""
        operands = [arg.spec if isinstance(arg, Value) else arg for arg in arguments.args]
        loop: Sequence[np.dtype[Any]] = [output.dtype] * len(operands)
        if self.ufunc is not None:
            loop = loop_of(self.ufunc, tuple(map(promotion_type, operands)), self.dtype)
        elif len(operands) == 1:
            return Scratch()
        cast = sum(
            operand.size * dtype.itemsize
            for operand, dtype in zip(operands, loop, strict=False)
            if isinstance(operand, Spec)
            and operand.dtype not in (dtype, bool if self.on_gpu else dtype)
        )
        return Scratch(per_output=cast / max(output.nbytes, 1))

    def _evaluate_on_gpu(self, outputs: Sequence[Spec], *operands: Any) -> Any:
        ufunc = self.ufunc
        if ufunc is None:
            return operands[0].astype(outputs[0].dtype)
        if self.function is operator.pow and isinstance(operands[1], int | float):
            shortcut = _POWERS.get((type(operands[1]), operands[1]))
            if shortcut is not None and operands[0].dtype.kind in "fc":
                ufunc, operands = shortcut, operands[:1]
        loop = loop_of(ufunc, tuple(map(promotion_type, operands)), self.dtype)
        result = CORRECTED.get((ufunc, loop[0].kind), ufunc)(*map(_cast, operands, loop))
        if isinstance(result, tuple):
            pairs = zip(result, outputs, strict=True)
            return tuple(item.astype(spec.dtype, copy=False) for item, spec in pairs)
        return result.astype(outputs[0].dtype, copy=False)


@functools.lru_cache(maxsize=1024, typed=True)
def ufunc_call(ufunc: np.ufunc, dtype: np.dtype[Any] | None = None) -> Elementwise:
    function = ufunc if dtype is None else functools.partial(ufunc, dtype=dtype)
    return Elementwise(function, ufunc, f"{ufunc.__name__}({', '.join(['{}'] * ufunc.nin)})", dtype)


@functools.lru_cache(maxsize=64)
def cast_to(dtype: np.dtype[Any]) -> Elementwise:
    return Elementwise(operator.methodcaller("astype", dtype), None, f"{{}}.astype({dtype})")


#: Python's operators by the stem of their special methods.
ARITHMETIC = {
    "add": Elementwise(operator.add, np.add, "{} + {}"),
    "sub": Elementwise(operator.sub, np.subtract, "{} - {}"),
    "mul": Elementwise(operator.mul, np.multiply, "{} * {}"),
    "truediv": Elementwise(operator.truediv, np.true_divide, "{} / {}"),
    "floordiv": Elementwise(operator.floordiv, np.floor_divide, "{} // {}"),
    "mod": Elementwise(operator.mod, np.remainder, "{} % {}"),
    "pow": Elementwise(operator.pow, np.power, "{} ** {}"),
    "lshift": Elementwise(operator.lshift, np.left_shift, "{} << {}"),
    "rshift": Elementwise(operator.rshift, np.right_shift, "{} >> {}"),
    "and": Elementwise(operator.and_, np.bitwise_and, "{} & {}"),
    "or": Elementwise(operator.or_, np.bitwise_or, "{} | {}"),
    "xor": Elementwise(operator.xor, np.bitwise_xor, "{} ^ {}"),
}
DIVMOD = Elementwise(divmod, np.divmod, "divmod({}, {})")
UNREFLECTED = {
    "lt": Elementwise(operator.lt, np.less, "{} < {}"),
    "le": Elementwise(operator.le, np.less_equal, "{} <= {}"),
    "gt": Elementwise(operator.gt, np.greater, "{} > {}"),
    "ge": Elementwise(operator.ge, np.greater_equal, "{} >= {}"),
    "eq": Elementwise(operator.eq, np.equal, "{} == {}"),
    "ne": Elementwise(operator.ne, np.not_equal, "{} != {}"),
    "neg": Elementwise(operator.neg, np.negative, "-{}"),
    "pos": Elementwise(operator.pos, np.positive, "+{}"),
    "abs": Elementwise(abs, np.absolute, "abs({})"),
    "invert": Elementwise(operator.invert, np.invert, "~{}"),
}


def _check_storable(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    if shape != target:
        raise PlanError(
            f"A result of shape {shape} cannot be stored in place in an array of shape {target}.\n"
            "Assign the result instead, as in x = x * y."
        )


def _cast(operand: Any, dtype: np.dtype[Any]) -> Any:
    if hasattr(operand, "astype"):
        return operand.astype(dtype, copy=False)
    try:
        return dtype.type(operand)
    except OverflowError:
        # Only comparisons accept an integer outside the dtype's range, and only its sign matters.
        return np.float64(math.inf if operand > 0 else -math.inf)
