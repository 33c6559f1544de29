"""Holding a function to the values that its closure has now.

Kernels run after the pipeline's function has returned. By then a loop variable that a kernel
closes over has moved on, and every call would see its last value.
"""

import contextlib
import dis
import functools
import types
from collections.abc import Callable
from typing import Any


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


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType) -> frozenset[str]:
    """The variables that code, or a function inside it, may assign through `nonlocal`."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    inner = (_assigned(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own.union(*inner))
