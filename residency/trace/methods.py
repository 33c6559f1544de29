"""A symbol's operators, and those of its methods that are one of NumPy's functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from residency.ir.nodes import Value
from residency.ops import elementwise
from residency.ops.matmul import MATMUL
from residency.ops.primitive import Primitive
from residency.trace import causes, dispatch
from residency.trace.causes import Cause
from residency.trace.labels import is_labelled

#: Each takes the array as its first argument.
_AS_FUNCTIONS = """
    all any argmax argmin argpartition argsort choose clip cumprod cumsum diagonal dot max mean min
    nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
""".split()
_BARE = (int, float)


def _binary(callee: Primitive, function: Any, *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        if type(other) is type(self) or type(other) in _BARE:
            return self._tracer.bind(callee, operands, {})
        if function is operator.mul and type(other) in (list, tuple) and not self._is_overwritable:
            return other * operator.index(self)
        if dispatch.is_operand(other):
            return self._tracer.bind(callee, operands, {})
        if is_labelled(other) or getattr(other, "__array_ufunc__", 0) is None:
            return NotImplemented
        cause = causes.real_array(f"arithmetic with a {type(other).__name__}")
        return dispatch.on_host(function, operands, {}, cause)

    return method


def _in_place(callee: elementwise.Elementwise, stem: str) -> Callable[..., Any]:
    storing, function = replace(callee, in_place=True), getattr(operator, f"i{stem}")

    def method(self: Any, other: Any) -> Any:
        other = other.data if is_labelled(other) else other
        if not dispatch.is_operand(other):
            return dispatch.on_host(function, (self, other), {})
        other = (
            other._decided() if type(other) is type(self) else other
        )  # That may tell this rank too.
        if not self._decided()._is_overwritable:
            return callee(self, other)
        if type(self._tracer.peek(self)) is not Value:  # A kernel returned a number or a list.
            return function(self._tracer.settled(self, "its value"), other)
        if self._tracer.catches_errors():  # NumPy writes first, and raises afterwards.
            dispatch.write_on_host(function, (self, other), {}, causes.HANDLED)
            return self
        result = storing(self, other)
        if self._is_array and self._known_dtype and not self.ndim:  # It was taken for a scalar.
            result = result.astype(self.dtype, casting="same_kind", copy=False)
        if self._is_array or self._known_dtype:
            self._tracer.write(self, result)
            return self
        return self._write_or_replace(result)

    return method


def _matmul_in_place(self: Any, other: Any) -> Any:
    return dispatch.store(self, MATMUL(self, other))


def _unary(callee: Primitive) -> Callable[..., Any]:
    return lambda self: self._tracer.bind(callee, (self,), {})


def _converting(kind: type, cause: Cause) -> Callable[..., Any]:
    return lambda self: kind(self._tracer.fetch(self, cause))


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch.call(function, (self, *args), kwargs)


def _set_part(function: Any, self: Any, value: Any) -> None:
    function(self)[...] = value


def add_methods(symbol_class: type) -> None:
    methods: dict[str, Callable[..., Any]] = {"imatmul": _matmul_in_place}
    for stem, callee in elementwise.UNREFLECTED.items():
        is_unary = callee.pattern.count("{}") == 1
        methods[stem] = _unary(callee) if is_unary else _binary(callee, callee.function)
    for stem, each in {
        **elementwise.ARITHMETIC,
        "divmod": elementwise.DIVMOD,
        "matmul": MATMUL,
    }.items():
        function = getattr(each, "function", operator.matmul)
        methods[stem] = _binary(each, function)
        methods[f"r{stem}"] = _binary(each, function, is_reflected=True)
    methods |= {
        f"i{stem}": _in_place(callee, stem) for stem, callee in elementwise.ARITHMETIC.items()
    }
    for kind in (float, int, complex):
        methods[kind.__name__] = _converting(kind, causes.number(f"{kind.__name__}()"))
    methods["bool"] = _converting(bool, causes.TRUTH)
    for stem, method in methods.items():
        setattr(symbol_class, f"__{stem}__", method)
    for name in _AS_FUNCTIONS:
        setattr(symbol_class, name, _method(getattr(np, name)))
    views = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real, "imag": np.imag}
    for name, function in views.items():
        setattr(
            symbol_class, name, property(_method(function), functools.partial(_set_part, function))
        )
