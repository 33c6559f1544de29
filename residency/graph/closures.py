"""Holding a function to the values that its closure has now.

Kernels run after the pipeline's function has returned. By then a loop variable that a kernel
closes over has moved on, and every call would see its last value. Globals and objects' attributes
cannot be held in that way, so changing one after a kernel's call is refused.
"""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from residency.core.errors import TraceError
from residency.graph.nodes import Value

_BY_VALUE = (type(None), int, float, complex, str, np.generic, np.dtype, Value)


def as_of_now(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, unaffected by later assignments to the enclosing variables that it only reads."""
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    code, cells = fn.__code__, list(fn.__closure__)
    for index, name in enumerate(code.co_freevars):
        if name not in _assigned(code):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                cells[index] = types.CellType(cells[index].cell_contents)
    frozen = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    frozen.__kwdefaults__ = fn.__kwdefaults__
    return frozen


def is_plain_value(thing: Any) -> bool:
    """Whether its value is all that there is to it."""
    is_view = isinstance(thing, np.void)
    return isinstance(thing, _BY_VALUE) and not (is_view or hasattr(thing, "__dict__"))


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


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType) -> frozenset[str]:
    """The variables that code, or a function inside it, may assign through `nonlocal`."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    inner = (_assigned(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own.union(*inner))


@functools.lru_cache(maxsize=1024)
def only_read(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that code names and never assigns, as a counter of calls would."""
    stores = ("STORE_GLOBAL", "STORE_ATTR")
    assigned = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    return frozenset(code.co_names) - assigned


class Witness:
    """Remembers the globals and attributes that kernels could see when they were called."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str], tuple[str, dict[str, Any], Any]] = {}

    def excuse(self) -> None:
        """Accept what has changed since the last check: it is the doing of a sample."""
        self._seen = {k: (by, scope, scope.get(k[1])) for k, (by, scope, _) in self._seen.items()}

    def note(self, kernel: str, fn: Callable[..., Any], arguments: Iterable[Any]) -> None:
        function = getattr(fn, "__func__", fn)
        if not isinstance(function, types.FunctionType):
            return
        names = only_read(function.__code__)
        if not names:
            return
        holders = [*arguments, getattr(fn, "__self__", None), *map(function.__globals__.get, names)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                holders.append(cell.cell_contents)
        self._note(kernel, function.__globals__, names)
        for holder in holders:
            if holder is not None and type(attributes := getattr(holder, "__dict__", None)) is dict:
                self._note(kernel, attributes, names)

    def check(self) -> None:
        for (_, name), (kernel, scope, then) in self._seen.items():
            now = scope.get(name)
            if now is not then and not (isinstance(now, Number | str) and repr(now) == repr(then)):
                raise TraceError(
                    f"The pipeline changes {name} after calling {kernel}, which reads it. Kernels "
                    "run once the pipeline's function has returned, so every call would see the "
                    f"last value.\nPass {name} to the kernel as an argument."
                )

    def _note(self, kernel: str, scope: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if name in scope:
                self._seen.setdefault((id(scope), name), (kernel, scope, scope[name]))
