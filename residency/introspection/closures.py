"""Holding a function to the values that its closure has now.

Kernels run after the pipeline's function has returned. By then a loop variable that a kernel
closes over has moved on, and every call would see its last value. What cannot be held in this way
is watched by a `StateCheck`.
"""

import contextlib
import struct
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.introspection.bytecode import read_code


class Immutable:
    """The base of our own types whose value is all that there is to them."""

    __slots__ = ()


_BY_VALUE = (type(None), int, float, complex, str, np.generic, np.dtype, Immutable)


def as_of_now(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, unaffected by later assignments to the enclosing variables that it only reads."""
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    code, cells = fn.__code__, list(fn.__closure__)
    for index, name in enumerate(code.co_freevars):
        if name not in read_code(code).rebound:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                cells[index] = types.CellType(cells[index].cell_contents)
    frozen = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    frozen.__kwdefaults__ = fn.__kwdefaults__
    return frozen


def is_plain_value(thing: Any) -> bool:
    """Whether its value is all that there is to it."""
    is_view = isinstance(thing, np.void)
    return isinstance(thing, _BY_VALUE) and not (is_view or hasattr(thing, "__dict__"))


def value_key(thing: Any) -> Any:
    """Equal for plain values that mean the same, unlike 1 and 1.0, or 0.0 and -0.0.

    It raises `TypeError` for anything that could change unseen, or should not be kept alive.
    """
    kind = type(thing)
    if kind is float:
        return kind, struct.pack("d", thing)
    if kind is int or kind is str or kind is bool or thing is None or isinstance(thing, type):
        return kind, thing
    if kind is tuple:
        return kind, *map(value_key, thing)
    if not is_plain_value(thing):
        raise TypeError(kind)
    if isinstance(thing, np.generic | complex):
        return kind, (array := np.asarray(thing)).dtype, array.tobytes()
    return kind, repr(thing)


def are_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Item by item. 1, 1.0 and True differ, as do 0.0 and -0.0, and any two mutable objects."""
    if len(ours) != len(theirs):
        return False
    for a, b in zip(ours, theirs, strict=True):
        if a is not b:
            if type(a) is not type(b) or not (type(a) is tuple or is_plain_value(a)):
                return False
            if not (are_equal(a, b) if isinstance(a, tuple) else a == b and repr(a) == repr(b)):
                return False
    return True


def are_alike(one: Any, other: Any) -> bool:
    """Whether two functions are one, or differ only in when their closures were held."""
    if one is other or not type(one) is type(other) is types.FunctionType:
        return one is other
    parts = ("__code__", "__globals__", "__defaults__", "__kwdefaults__")
    if any(getattr(one, part) is not getattr(other, part) for part in parts):
        return False
    cells = zip(one.__closure__ or (), other.__closure__ or (), strict=True)
    try:
        return all(a is b or are_equal([a.cell_contents], [b.cell_contents]) for a, b in cells)
    except ValueError:  # The variable has no value yet.
        return False


def closed_over(function: types.FunctionType) -> list[Any]:
    """The values in its closure."""
    found = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return found
