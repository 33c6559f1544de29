"""Pickling users' code as it is now.

Pickle names a module's function, and a worker would then run its own copy, with its own globals, or
fail to import it. So the user's functions go by value, with the globals that they name, and the
attributes that they name of the user's modules. A class must stay the same class, so it goes by
name, and brings the plain data that its methods name. Libraries go by name alone.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np

from residency.core.lines import is_in_package
from residency.core.trees import is_among, leaves
from residency.introspection.bytecode import all_names
from residency.introspection.closures import is_plain_value
from residency.introspection.state import CACHED_FUNCTION

_ABOUT_A_MODULE = ("__name__", "__package__", "__file__", "__path__")
#: Where CuPy's kernels keep what they have compiled, which is valid in one process only.
_COMPILED = (
    *("_elementwise_kernel_memo", "_kernel_memo", "_routine_cache", "_memo"),
    *("_cache", "_cached_codes"),
)
_LARGEST_SETTING = 1000


def dumps(thing: object) -> bytes:
    try:
        return _dumped(thing, None)
    except Exception:
        return _dumped(thing, {})


def _dumped(thing: object, verdicts: dict[int, bool] | None) -> bytes:
    _Pickler(file := io.BytesIO(), verdicts).dump(thing)
    return file.getvalue()


class _GlobalError(Exception):
    """A script's global cannot be pickled, and no worker has one of its own."""


class _Module(types.ModuleType):
    """Some attributes of a module, as the client has them. Any other comes from the worker's."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _imported(self.__name__, name)


class _Reduced:
    """Is pickled as a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, verdicts: dict[int, bool] | None) -> None:
        """With `verdicts`, each global is tried alone. For a lock, say, a worker uses its own."""
        super().__init__(file)
        self._verdicts = verdicts
        self._copies: dict[types.FunctionType, types.FunctionType] = {}
        self._globals: dict[int, dict[str, Any]] = {}
        self._modules: dict[types.ModuleType, _Reduced] = {}

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is types.FunctionType:
            is_copy = is_among(thing.__globals__, self._globals.values())
            if not is_copy and (_is_users(thing.__globals__) or _is_users(_home_of(thing))):
                return _itself, (self._copy_of(thing),)
        elif type(thing) is CACHED_FUNCTION and _is_users(_home_of(thing)):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        elif type(thing) is types.ModuleType and _is_users(vars(thing)):
            return self._stand_in(thing, frozenset(), ()).__reduce__()
        elif isinstance(thing, type):
            reduced = super().reducer_override(thing)
            is_named = reduced is NotImplemented and _is_users(_home_of(thing))
            return (
                (_refreshed, (thing.__module__, thing.__qualname__, *_data_of(thing)))
                if is_named
                else reduced
            )
        elif str(type(thing).__module__).startswith(("cupy.", "cupyx.jit.")):
            return _uncompiled(thing)
        return super().reducer_override(thing)

    def _copy_of(self, function: types.FunctionType) -> types.FunctionType:
        """No module holds the copy, so cloudpickle takes it by value."""
        if function not in self._copies:
            code, scope = function.__code__, function.__globals__
            named = self._globals.setdefault(id(scope), {})
            named.update(self._named(scope, all_names(code), ()))
            named.update({key: scope[key] for key in _ABOUT_A_MODULE if key in scope})
            copy = types.FunctionType(
                code, named, None, function.__defaults__, function.__closure__
            )
            copy.__kwdefaults__, self._copies[function] = function.__kwdefaults__, copy
            for attribute in ("__name__", "__qualname__", "__module__", "__dict__"):
                setattr(copy, attribute, getattr(function, attribute))
        return self._copies[function]

    def _named(
        self, scope: dict[str, Any], names: frozenset[str], within: tuple[object, ...]
    ) -> dict[str, Any]:
        found = {name: scope[name] for name in sorted(names) if name in scope}
        for name, value in found.items():
            if type(value) is types.ModuleType and _is_users(vars(value)):
                found[name] = self._stand_in(value, names, within)
            elif not self._travels(value):
                if scope.get("__name__") == "__main__":
                    raise _GlobalError(f"the global {name} is a {type(value).__name__}")
                found[name] = _Reduced(_imported, scope["__name__"], name)
        return found

    def _stand_in(
        self, module: types.ModuleType, names: frozenset[str], within: tuple[object, ...]
    ) -> _Reduced:
        """It has the module's settings too, since code may get at them without naming them."""
        bare = self._modules.setdefault(module, _Reduced(_Module, module.__name__))
        scope = {} if module in within else vars(module)
        settings = {k: v for k, v in scope.items() if not k.startswith("__") and _is_setting(v)}
        return _Reduced(_extended, bare, settings | self._named(scope, names, (*within, module)))

    def _travels(self, value: object) -> bool:
        if (verdicts := self._verdicts) is not None and id(value) not in verdicts:
            verdicts[id(value)] = True  # It may lead back to itself.
            try:
                _dumped(value, verdicts)
            except _GlobalError:
                raise
            except Exception:
                verdicts[id(value)] = False
        return verdicts is None or verdicts[id(value)]


def _itself(thing: Any) -> Any:
    return thing


def _imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _extended(module: _Module, attributes: dict[str, Any]) -> _Module:
    vars(module).update(attributes)
    return module


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _refreshed(module: str, name: str, attributes: dict[str, Any], named: dict[str, Any]) -> Any:
    kind = _imported(module, name)
    vars(sys.modules[module]).update(named)
    for key, value in attributes.items():
        setattr(kind, key, value)
    return kind


def _data_of(kind: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain data among a class's attributes, and among the globals that its methods reach."""
    scope, names = _home_of(kind), set[str]()
    left = [member for base in kind.__mro__ for member in vars(base).values()]
    while left:
        for function in _functions_in(left.pop()):
            new = all_names(function.__code__) - names if function.__globals__ is scope else ()
            names.update(new)
            left += [scope[name] for name in new if name in scope]
    own = {key: value for key, value in vars(kind).items() if not key.startswith("_")}
    named = {name: scope[name] for name in sorted(names) if name in scope}
    return {k: v for k, v in own.items() if _is_data(v)}, {
        k: v for k, v in named.items() if _is_data(v)
    }


def _functions_in(member: Any) -> Iterator[types.FunctionType]:
    inner = (getattr(member, name, None) for name in ("__func__", "__wrapped__", "fget", "func"))
    return (each for each in (member, *inner) if type(each) is types.FunctionType)


def _is_data(value: Any) -> bool:
    return all(is_plain_value(leaf) or type(leaf) is np.ndarray for leaf in leaves(value))


def _is_setting(value: Any) -> bool:
    return len(found := leaves(value)) <= _LARGEST_SETTING and all(map(is_plain_value, found))


def _uncompiled(thing: Any) -> Any:
    """How CuPy would pickle it, but with empty caches."""
    caches = [found for name in _COMPILED if (found := getattr(thing, name, None))]

    def emptied(state: Any) -> Any:
        if is_among(state, caches):
            return {}
        if type(state) is dict:
            return {key: emptied(item) for key, item in state.items()}
        return tuple(map(emptied, state)) if type(state) is tuple else state

    return emptied(thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)) if caches else NotImplemented


def _home_of(thing: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(getattr(thing, "__module__", "")), "__dict__", {})


def _is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook, or a module that is not installed."""
    path = str(scope.get("__file__"))
    is_installed = "site-packages" in path or "dist-packages" in path
    is_ours = is_in_package(path) or path.startswith(sysconfig.get_path("stdlib"))
    return scope.get("__name__") == "__main__" or (
        path.endswith(".py") and not (is_installed or is_ours)
    )
