"""Whether calling a function once on stand-ins can stand for calling it again.

It can if the function has no effects, and no way to tell a stand-in from an array. So all that it
reaches must be plain data, arithmetic, or more such functions. When in doubt, the answer is no. A
yes stands for as long as the function's state `holds`.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from residency.core.namespaces import scipy, xp
from residency.core.trees import is_among
from residency.introspection.state import State
from residency.introspection.walk import captured_state, is_users

_PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_HARMLESS = [
    *(abs, bool, complex, divmod, enumerate, float, int, len, list, max, min, pow, range),
    *(reversed, round, sum, tuple, zip, dict.get, dict.items, dict.keys, dict.values),
    *(np.dtype, np.errstate, np.finfo, np.iinfo, np.result_type, xp),
]
_ALSO_IN_KERNELS = (all, any, isinstance, map, next, slice, sorted, str, scipy)
#: They only hold other things, which the walk has reached too.
_HOLDERS = (tuple, list, dict, types.MethodType, functools.partial)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
#: Ways to change a container or an array without an assignment.
_CHANGING = {"update", "append", "extend", "pop", "clear", "fill", "copyto", "setattr", "out"}
_MOST_ZIPPED = 8
#: Special methods that the walk does not follow, though using an object may call them.
_UNFOLLOWED = ("__eq__", "__hash__")


def is_pure(state: State, also_harmless: Callable[[Any], bool]) -> bool:
    return not state.effects and _reaches_only_harmless(state, also_harmless)


def only_computes(state: State) -> bool:
    """Whether it only calls NumPy and SciPy. It may assign to items if it can reach none."""
    has_items = (hasattr(type(thing), "__setitem__") for thing in state.reached.values())
    if state.effects - {"assigns"} or (state.effects and any(has_items)):
        return False
    return _reaches_only_harmless(state, is_arithmetic)


def is_arithmetic(thing: Any) -> bool:
    """Whether it is one of NumPy's functions, or of the drop-in modules."""
    if is_among(thing, _ALSO_IN_KERNELS) or thing is np.ndarray:
        return True
    if isinstance(thing, type) and issubclass(thing, BaseException):
        return True
    module = (
        thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", "")
    )
    parts = str(module).split(".")
    is_ours = parts[0] == "residency" and parts[1:2] != ["cli"]
    is_code = callable(thing) or isinstance(thing, types.ModuleType)
    return is_code and (is_ours or parts[0] in ("numpy", "scipy")) and "random" not in parts


def _reaches_only_harmless(state: State, also_harmless: Callable[[Any], bool]) -> bool:
    return not state.may_draw and all(
        not _has_hidden_state(thing) and (also_harmless(thing) or _is_harmless(thing, state))
        for thing in state.reached.values()
    )


def pipeline_state(roots: Iterable[Any], is_traced: Callable[[Any], bool]) -> State:
    """That of a pipeline's function, the first of `roots`. The walk ends at what is traced."""
    named = {str(at): each for at, each in enumerate(roots)}
    package = str(getattr(named["0"], "__module__", "")).partition(".")[0]
    return captured_state(named, package, contents=False, ends_at=is_traced)


def may_change(iterable: Any, function: Callable[..., Any]) -> bool:
    """Whether drawing an item could change what a pipeline's function or its kernels read."""
    if type(iterable) in (tuple, list, np.ndarray):
        return False
    drawing = pipeline_state(_code_behind(iterable) or [None], is_kernel)
    if not drawing.assigned and drawing.names.isdisjoint(_CHANGING):
        return False
    read = pipeline_state([function], lambda _: False)
    shared = (x for key, x in drawing.reached.items() if key in read.reached)
    return not drawing.assigned.isdisjoint(read.names) or any(
        isinstance(x, list | dict | set | np.ndarray) for x in shared
    )


def _code_behind(iterable: Any) -> list[Any]:
    """The functions and objects that make its items, behind such wrappers as `zip` too."""
    found, waiting = [], [iterable]
    while waiting:
        if isinstance(thing := waiting.pop(), types.GeneratorType) and (frame := thing.gi_frame):
            known = dict(frame.f_locals)
            cells = tuple(types.CellType(known.get(name)) for name in thing.gi_code.co_freevars)
            found.append(types.FunctionType(thing.gi_code, frame.f_globals, closure=cells))
            found += [x for x in known.values() if not isinstance(x, tuple | list | Iterator)]
            waiting += [x for x in known.values() if isinstance(x, Iterator)]
        elif isinstance(thing, Iterator) and type(thing).__module__ in ("builtins", "itertools"):
            parts = (x for each in gc.get_referents(thing) for x in _iterators_in(each))
            waiting += [x for x in parts if x is not iterable]
        else:
            found.append(thing)
    return found


def _iterators_in(part: Any) -> list[Any]:
    items = part[:_MOST_ZIPPED] if type(part) is tuple else [part]
    return [x for x in items if isinstance(x, Iterator | types.FunctionType)]


def is_kernel(thing: Any) -> bool:
    return _is_ours(type(thing)) and "_declaration" in getattr(thing, "__dict__", ())


def _is_ours(kind: type) -> bool:
    return any(str(each.__module__).startswith("residency.") for each in kind.__mro__)


def _is_harmless(thing: Any, state: State) -> bool:
    kind = type(thing)
    if isinstance(thing, _PLAIN):
        return kind is np.ufunc or not hasattr(thing, "__dict__")
    if is_among(thing, _HARMLESS) or kind in (*_HOLDERS, *_NAMESPACES):
        return True
    if isinstance(thing, type):
        return issubclass(thing, np.generic)
    if isinstance(thing, types.BuiltinFunctionType):
        return thing.__module__ == "math"
    if isinstance(thing, types.FunctionType):
        return is_users(thing.__globals__.get("__name__"), state.package)
    if isinstance(thing, types.ModuleType):
        is_lazy = kind is not types.ModuleType or "__getattr__" in vars(thing)
        return not is_lazy or thing.__name__.partition(".")[0] == "numpy"
    if _is_ours(kind):
        return hasattr(thing, "__wrapped__")
    classes = [each for each in kind.__mro__[:-1] if each.__module__ not in ("abc", "typing")]
    has_own_rules = any(name in vars(each) for each in classes for name in _UNFOLLOWED)
    return (
        bool(classes)
        and all(is_users(each.__module__, state.package) for each in classes)
        and (dataclasses.is_dataclass(kind) or not has_own_rules)
    )


def _has_hidden_state(thing: Any) -> bool:
    """A view of a record, the type that can read the clock, and a ufunc around Python code."""
    if isinstance(thing, np.ufunc):
        return all("O" in loop for loop in thing.types)
    return isinstance(thing, np.void) or thing is np.datetime64
