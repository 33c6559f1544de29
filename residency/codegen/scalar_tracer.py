"""Tracing elementwise code into a scalar graph.

A `ScalarExpr` stands for an array and knows only its dtype, so a body that looks at a shape or at
data is refused. NumPy's own rules choose each operation's dtypes. Scalars are set aside as
arguments.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from residency.codegen.promotion import bound_of, loop_of, may_be_negative, promotion_type
from residency.codegen.scalar_graph import Kind, Node, ScalarGraph, kind_of
from residency.codegen.templates import TEMPLATES, TYPES
from residency.core.spec import Spec
from residency.core.trees import is_among

Shape = tuple[int, ...]
_SCALARS = (bool, int, float, complex, np.number, np.bool_)
_BOOL = np.dtype(bool)


class NotElementwiseError(Exception):
    """The code did something that a scalar graph cannot hold."""


class Tape:
    """The nodes recorded so far, with the arrays and scalars that they read."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.scalars: list[Any] = []
        self.arrays: list[int] = []
        """The caller's number for each array that is used."""
        self.shapes: list[Shape] = []
        self.is_indexed = False
        """Whether it is more than elementwise work."""

    def input(self, number: int, spec: Spec) -> ScalarExpr:
        return ScalarExpr(self, ~number, spec.dtype, spec.shape, owned=False)

    def graph(self, outputs: list[ScalarExpr]) -> ScalarGraph:
        numbers = tuple([self.node(term, term.dtype) for term in outputs])
        return _shared(ScalarGraph(tuple(self.nodes), numbers))

    def refuse(self) -> NoReturn:
        raise NotElementwiseError

    def node(self, operand: Any, dtype: np.dtype[Any]) -> int:
        """The node that holds an operand in this dtype."""
        if (kind := _kind(dtype)) is None:
            self.refuse()
        if type(operand) is not ScalarExpr:
            try:
                self.scalars.append(dtype.type(operand))
            except OverflowError:
                self.refuse()
            return self.add("scalar", (), kind, len(self.scalars) - 1)
        if operand._node < 0:
            self.arrays.append(~operand._node)
            self.shapes.append(operand._shape)
            given = _kind(operand.dtype) or self.refuse()
            operand._node = self.add("array", (), given, len(self.arrays) - 1)
        if operand.dtype == dtype:
            return operand._node
        if operand.dtype.kind == "c" and dtype.kind not in "cb":
            return self.node(operand.real, dtype)
        return self.add("cast", (operand._node,), kind)

    def apply(self, name: str, operands: Any, dtypes: Any) -> ScalarExpr:
        """An operation on operands in these dtypes. The last dtype is the result's."""
        if (name, dtypes[-2].kind) not in TEMPLATES or (name, dtypes[-2]) == ("nextafter", "f2"):
            self.refuse()
        shape: Shape = ()
        nodes = []
        for operand, dtype in zip(operands, dtypes, strict=False):
            nodes.append(self.node(operand, dtype))
            if type(operand) is ScalarExpr:
                shape = _broadcast(shape, operand._shape)
        kind = _kind(dtypes[-1]) or self.refuse()
        return ScalarExpr(self, self.add(name, tuple(nodes), kind), dtypes[-1], shape)

    def ufunc(self, ufunc: np.ufunc, operands: Any, dtype: Any = None) -> Any:
        if ufunc is np.divmod:
            return tuple(self.ufunc(u, operands, dtype) for u in (np.floor_divide, np.remainder))
        self.check(operands)
        loop = loop_of(ufunc, tuple(map(promotion_type, operands)), dtype)
        if vars(np).get(ufunc.__name__) is not ufunc or len({*loop[: ufunc.nin]}) > 1:
            self.refuse()
        if (
            ufunc is np.power
            and type(operands[1]) is ScalarExpr
            and may_be_negative(loop, operands[1])
        ):
            self.refuse()
        return self.apply(ufunc.__name__, operands, loop)

    def check(self, operands: Any) -> None:
        for operand in operands:
            if type(operand) is not ScalarExpr and not isinstance(operand, _SCALARS):
                self.refuse()

    def add(self, operation: str, operands: tuple[int, ...], kind: Kind, detail: Any = None) -> int:
        self.nodes.append(Node(operation, operands, kind, detail))
        return len(self.nodes) - 1


class ScalarExpr(NDArrayOperatorsMixin):
    __slots__ = ("_node", "_owned", "_shape", "_tape", "dtype")

    def __init__(
        self, tape: Tape, node: int, dtype: np.dtype[Any], shape: Shape, *, owned: bool = True
    ) -> None:
        self._tape, self._shape = tape, shape
        self._node = node
        """Until an input is first used, the complement of its number."""
        self._owned = owned
        """Whether it may be overwritten."""
        self.dtype = dtype

    def astype(self, dtype: Any, copy: bool = True) -> ScalarExpr:
        if not copy and self.dtype == dtype:
            return self
        dtype = np.dtype(dtype)
        return ScalarExpr(self._tape, self._tape.node(self, dtype), dtype, self._shape)

    def copy(self) -> ScalarExpr:
        return self.astype(self.dtype)

    def clip(self, min: Any = None, max: Any = None) -> ScalarExpr:
        tape = self._tape
        limits = [(n, b) for n, b in (("maximum", min), ("minimum", max)) if b is not None]
        tape.check(bound for _, bound in limits)
        dtype = _common(self, *(bound for _, bound in limits))
        term = self.astype(dtype)
        for name, bound in limits:
            limit = bound_of(bound, self.dtype, dtype, is_upper=name == "minimum")
            term = tape.apply(name, (limit, term), (dtype,) * 3)  # A tie gives the second.
        return term

    def conj(self) -> Any:
        return self._tape.ufunc(np.conjugate, [self]) if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> ScalarExpr:
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> ScalarExpr:
        if self.dtype.kind == "c":
            return self._part("imag")
        zeros = self._tape.apply("where", (self, 0, 0), (_BOOL, *[self.dtype] * 3))
        zeros._owned = False
        return zeros

    def __pow__(self, exponent: Any) -> Any:
        if self.dtype == _BOOL:  # Its result's dtype differs between NumPy's releases.
            self._tape.refuse()
        if self.dtype.kind in "fc" and type(exponent) is int and exponent == 2:
            return self._tape.ufunc(np.square, [self])
        return self._tape.ufunc(np.power, [self, exponent])

    def __ipow__(self, exponent: Any) -> Any:
        return self._store(self**exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        dtype, out = kwargs.pop("dtype", None), kwargs.pop("out", None)
        if method != "__call__" or kwargs or ufunc.signature:
            self._tape.refuse()
        if type(inputs[0]) is np.ndarray and not inputs[0].ndim:  # So a compared scalar arrives.
            inputs = (inputs[0][()], *inputs[1:])
        result = self._tape.ufunc(ufunc, inputs, None if dtype is None else np.dtype(dtype))
        if out is not None and (len(out) > 1 or type(out[0]) is not ScalarExpr):
            self._tape.refuse()
        return result if out is None else out[0]._store(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS or (function is not np.where and args[0] is not self):
            self._tape.refuse()
        return FUNCTIONS[function](self, *args, **kwargs)

    def __residency_library__(self, module: types.ModuleType) -> Any:
        return _Library(self._tape) if module is np else self._tape.refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._tape.refuse()

    __getattr__ = __getitem__ = __len__ = __iter__ = __array__ = __repr__ = __format__ = _refuse
    __bool__ = __int__ = __float__ = __complex__ = __index__ = __round__ = _refuse

    def _part(self, name: str) -> ScalarExpr:
        """NumPy gives a view, so from now on neither may be overwritten."""
        part = self._tape.apply(name, [self], (self.dtype, np.finfo(self.dtype).dtype))
        self._owned = part._owned = False
        return part

    def _store(self, result: ScalarExpr) -> ScalarExpr:
        """Without axes it may be a scalar in NumPy, which is replaced instead of overwritten."""
        fits = result._shape == self._shape and np.can_cast(result.dtype, self.dtype, "same_kind")
        if not (self._owned and self._shape and fits):
            self._tape.refuse()
        self._node = self._tape.node(result, self.dtype)
        return self


class _Library:
    """What `rs.xp` gives for a term: as on a GPU, something like NumPy that is not NumPy."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __getattr__(self, name: str) -> Any:
        member = vars(np).get(name)
        return member if is_elementwise(member) else self._tape.refuse()


def _where(term: ScalarExpr, condition: Any, a: Any, b: Any) -> ScalarExpr:
    term._tape.check((condition, a, b))
    dtype = _common(a, b)
    return term._tape.apply("where", (condition, a, b), (_BOOL, dtype, dtype, dtype))


def _clip(
    term: ScalarExpr, a: ScalarExpr, a_min: Any = None, a_max: Any = None, **named: Any
) -> ScalarExpr:
    return a.clip(**{"min": a_min, "max": a_max, **named})


FUNCTIONS: dict[Any, Callable[..., ScalarExpr]] = {
    np.where: _where,
    np.clip: _clip,
    np.real: lambda term, val: val.real,
    np.imag: lambda term, val: val.imag,
    np.copy: lambda term, a: a.copy(),
    np.astype: lambda term, x, dtype, copy=True: x.astype(dtype, copy),
}


def is_elementwise(member: Any) -> bool:
    """Whether this member of NumPy takes terms, or is a constant or a scalar type."""
    if isinstance(member, type):
        return issubclass(member, np.generic)
    return isinstance(member, np.ufunc | float) or is_among(member, FUNCTIONS)


def sealed(result: Any, spec: Spec) -> bool:
    """Whether a call's result is a term of this spec. Its readers may not overwrite it."""
    if type(result) is not ScalarExpr:
        return False
    result._owned = False
    return (result.dtype, result._shape) == (spec.dtype, spec.shape)


@functools.lru_cache(maxsize=1024)
def _shared(graph: ScalarGraph) -> ScalarGraph:
    """One object for all that are equal, such as a loop's turns, so that lookups are quick."""
    return graph


def _common(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(each.dtype if type(each) is ScalarExpr else each for each in operands))


@functools.cache
def _kind(dtype: np.dtype[Any]) -> Kind | None:
    return kind_of(dtype) if dtype.isnative and kind_of(dtype) in TYPES else None


def _broadcast(one: Shape, other: Shape) -> Shape:
    return other if one == other or not one else np.broadcast_shapes(one, other)
