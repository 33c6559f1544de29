"""NumPy's operators, ufuncs and `astype` as graph operations.

NumPy decides every dtype. On the GPU, an operation is a generated kernel, even when it runs alone.
The few that have no template are CuPy's, on operands in the types of the loop that NumPy would run.
Floats go through double precision there, since CuPy flushes subnormal singles to zero.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.codegen.lowering import cast, count_terms, generated
from residency.codegen.promotion import loop_of, may_be_negative, promotion_type
from residency.core.caches import Cache
from residency.core.errors import PlanError
from residency.core.namespaces import cupy_has
from residency.core.spec import Spec, gpu_holds
from residency.core.trees import leaves
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body
from residency.ir.nodes import Scratch, Value
from residency.ir.samples import Samples
from residency.ir.splits import ELEMENTWISE, placed_rules
from residency.ops.fold import widened
from residency.ops.primitive import Primitive, described, descriptions

_NOT_IN_CUPY = (np.spacing, np.isnat, np.nextafter)
_LARGEST_EXPONENT = 2**12
#: The exponents for which NumPy's `**` takes an exact and faster route.
_POWERS = {(float, 0.5): np.sqrt, (int, -1): np.reciprocal}


@dataclass(frozen=True, eq=False)
class Elementwise(Primitive):
    function: Callable[..., Any]
    """The operation as the user wrote it. It runs as it is on the host."""
    ufunc: np.ufunc | None
    """What it comes down to. None for a cast or a selection."""
    pattern: str
    dtype: np.dtype[Any] | None = None
    """The dtype that the user asked for."""
    in_place: bool = False
    """Whether the result keeps the first operand's shape and dtype, as with `+=`."""
    is_view: bool = False
    gives_an_array: bool = False
    keeps_order = True

    def cache(self) -> tuple[Cache[Hashable, Any], Hashable]:
        return descriptions, self

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        axes = ELEMENTWISE.align(self.label(arguments.args) or "this operation", arguments.values)
        shape = tuple(axis.length for axis in axes)
        first = arguments.args[0]
        if self.in_place and isinstance(first, Value) and first.spec.shape:
            _check_storable(shape, first.spec.shape)
        result = self.trial(arguments)
        many = isinstance(result, tuple)
        specs = tuple(Spec(shape, item.dtype) for item in (result if many else [result]))
        returns = specs if many else specs[0]
        rules = placed_rules(axes, [(axis.number,) * len(specs) for axis in axes], specs)
        stored = functools.partial(self._stored_as, specs[0].dtype) if self.in_place else None
        on_gpu = functools.partial(generated, stored or self.evaluate)
        body = Body(arguments, self.evaluate, on_gpu, traceable=stored)
        if terms := count_terms(body, specs):
            return described(returns, rules, body, terms=terms, allocates=not self.is_view)
        body = replace(body, gpu=functools.partial(self._with_cupy, specs))
        operands = [arg.spec if isinstance(arg, Value) else arg for arg in arguments.args]
        reason = self._why_not_on_gpu(operands)
        is_scipys = self.ufunc is not None and not _is_numpys(self.ufunc)
        scratch = Scratch() if reason else self._casts(operands, specs)
        return described(returns, rules, body, scratch, reason, unproven=is_scipys)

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

    def _loop(self, operands: Sequence[Any]) -> list[np.dtype[Any]]:
        """The dtypes in which CuPy is to take the operands and give the results."""
        assert self.ufunc is not None
        loop = loop_of(self.ufunc, tuple(map(promotion_type, operands)), self.dtype)
        return list(map(widened, loop))

    def _why_not_on_gpu(self, operands: Sequence[Any]) -> str:
        ufunc = self.ufunc
        if not all(gpu_holds(x.dtype) for x in operands if isinstance(x, Spec | np.generic)):
            return ""  # `described` names the dtype.
        if ufunc is None:
            return "only NumPy takes these operands"
        if ufunc in _NOT_IN_CUPY or not (_is_numpys(ufunc) or _is_special(ufunc, operands)):
            return f"{ufunc.__name__} is not among the ufuncs that CuPy has"
        is_power = ufunc is np.power and isinstance(operands[1], Spec)
        if is_power and may_be_negative(tuple(self._loop(operands)), operands[1]):
            return "only the CPU can refuse a negative power of an integer"
        return ""

    def _casts(self, operands: Sequence[Any], outputs: Sequence[Spec]) -> Scratch:
        """The room for operands that are cast first, and for results that are cast afterwards."""
        specs = [x for x in (*operands, *outputs) if isinstance(x, Spec)]
        if self.ufunc is None or not all(gpu_holds(spec.dtype) for spec in specs):
            return Scratch()
        pairs = zip((*operands, *outputs), self._loop(operands), strict=True)
        nbytes = sum(x.size * t.itemsize for x, t in pairs if isinstance(x, Spec) and x.dtype != t)
        return Scratch(per_output=nbytes / max(sum(spec.nbytes for spec in outputs), 1))

    def _with_cupy(self, outputs: Sequence[Spec], *operands: Any) -> Any:
        ufunc = self.ufunc
        assert ufunc is not None
        if self.function is operator.pow and isinstance(operands[1], int | float):
            shortcut = _POWERS.get((type(operands[1]), operands[1]))
            if shortcut is not None and operands[0].dtype.kind == "c":
                ufunc, operands = shortcut, operands[:1]
        loop = loop_of(ufunc, tuple(map(promotion_type, operands)), self.dtype)
        given = list(map(_widened, operands, loop))
        if ufunc is np.ldexp:  # CuPy would wrap the exponent to 32 bits.
            given[1] = given[1].clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        result = ufunc(*given)
        results = (cast(x, spec.dtype) for x, spec in zip(leaves(result), outputs, strict=True))
        return tuple(results) if isinstance(result, tuple) else next(results)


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


def _is_numpys(ufunc: np.ufunc) -> bool:
    return getattr(np, ufunc.__name__, None) is ufunc


def _is_special(ufunc: np.ufunc, operands: Sequence[Any]) -> bool:
    is_scipys = getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
    return is_scipys and cupy_has(
        "scipy.special", ufunc.__name__, sum(getattr(x, "nbytes", 0) for x in operands)
    )


def _check_storable(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    if shape != target:
        raise PlanError(
            f"A result of shape {shape} cannot be stored in place in an array of shape {target}.\n"
            "Assign the result instead, as in x = x * y."
        )


def _widened(operand: Any, dtype: np.dtype[Any]) -> Any:
    if hasattr(operand, "astype"):
        return cast(cast(operand, dtype), widened(dtype))
    try:
        return dtype.type(operand).astype(widened(dtype))
    except OverflowError:
        # Only comparisons accept an integer outside the dtype's range, and only its sign matters.
        return np.float64(math.inf if operand > 0 else -math.inf)
