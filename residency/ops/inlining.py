"""Tracing through NumPy's own Python code.

Functions such as `gradient` and `tensordot` are written in terms of slices and arithmetic, which
have rules. Only their first step, `asarray`, would ask for the data. So their code runs here with
the functions that make arrays replaced.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.introspection.bytecode import all_names
from residency.ops.creation import CREATORS
from residency.ops.primitive import has_symbols

_CONVERTING = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _rebound(function)(*args, **kwargs)


@functools.cache
def _rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    own = inspect.unwrap(function)
    scope = dict(own.__globals__)
    scope |= {name: _stand_in(scope[name]) for name in all_names(own.__code__) & scope.keys()}
    new = types.FunctionType(own.__code__, scope, own.__name__, own.__defaults__, own.__closure__)
    new.__kwdefaults__ = own.__kwdefaults__
    return new


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name))


def _stand_in(thing: Any) -> Any:
    if isinstance(thing, types.ModuleType):
        return _Module(thing) if thing.__name__.startswith("numpy") else thing
    if not isinstance(thing, types.FunctionType | types.BuiltinFunctionType):
        return thing
    if thing in _CONVERTING:
        return lambda x, *args, **kwargs: (CREATORS[thing] if has_symbols(x) else thing)(
            x, *args, **kwargs
        )
    is_helper = thing.__name__.startswith("_") and str(thing.__module__).startswith("numpy")
    is_python = isinstance(thing, types.FunctionType)
    return inlined(thing) if is_helper and is_python else CREATORS.get(thing, thing)
