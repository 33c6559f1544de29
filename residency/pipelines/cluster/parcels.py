"""Sending users' code to workers, as it is now.

Pickle names a module's function, and a worker would then run its own copy, with its own globals, or
fail to import it. So the user's functions go by value, with the globals that they name, and the
attributes that they name of the user's modules. Libraries and classes still go by name.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sysconfig
import threading
import types
from typing import Any, Generic, TypeVar

import cloudpickle

from residency.core.errors import ClusterError
from residency.core.trees import is_among
from residency.graph.context import is_in_package

T = TypeVar("T")

_ABOUT_A_MODULE = ("__name__", "__package__", "__file__", "__path__")
#: Where CuPy's kernels keep what they have compiled, which is valid in one process only.
_COMPILED = ("_elementwise_kernel_memo", "_kernel_memo", "_routine_cache", "_memo")


class Parcel(Generic[T]):
    """It is packed only if it leaves the process, and unpacked only where it is opened."""

    def __init__(self, contents: T | None, packed: bytes | None = None) -> None:
        self._contents, self._packed, self._lock = contents, packed, threading.Lock()

    def open(self) -> T:
        with self._lock:
            if self._contents is None:
                self._contents = _unpacked(self.packed())
        return self._contents

    def packed(self) -> bytes:
        self._packed = self._packed or _packed(self._contents)
        return self._packed

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (None, self.packed())


def _packed(contents: object) -> bytes:
    for by_value in (True, False):  # By name, a function needs none of its globals to be pickled.
        try:
            _Pickler(file := io.BytesIO(), by_value).dump(contents)
            return file.getvalue()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    raise ClusterError(
        f"A kernel, or something that it uses, cannot be sent to the workers ({failure}).\n"
        "Make locks, open files and the like inside the kernel, or in a module that workers import."
    )


def _unpacked(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except ImportError as error:
        raise ClusterError(
            f"A kernel needs a module that the worker cannot import: {error}.\n"
            "Install it on every worker, or send its file with client.upload_file."
        ) from error


class _Module(types.ModuleType):
    """Some attributes of a module, as the client has them. Any other comes from the worker's."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


class _Reduced:
    """Is pickled as a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_value: bool) -> None:
        super().__init__(file)
        self._by_value = by_value
        self._copies: dict[types.FunctionType, types.FunctionType] = {}
        self._globals: dict[int, dict[str, Any]] = {}
        self._modules: dict[types.ModuleType, _Reduced] = {}

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is types.FunctionType and self._by_value:
            is_copy = id(thing.__globals__) in map(id, self._globals.values())
            if not is_copy and _is_users(thing.__globals__):
                return _itself, (self._copy_of(thing),)
        elif type(thing).__module__.startswith("cupy.") and not isinstance(thing, type):
            return _uncompiled(thing)
        return super().reducer_override(thing)

    def _copy_of(self, function: types.FunctionType) -> types.FunctionType:
        """No module holds the copy, so cloudpickle takes it by value."""
        if function not in self._copies:
            code, scope = function.__code__, function.__globals__
            named = self._globals.setdefault(id(scope), {})
            named.update(self._named(scope, _names_in(code), ()))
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
        for name, module in found.items():
            if type(module) is types.ModuleType and _is_users(vars(module)):
                bare = self._modules.setdefault(module, _Reduced(_Module, module.__name__))
                inner = {} if module in within else vars(module)
                found[name] = _Reduced(
                    _extended, bare, self._named(inner, names, (*within, module))
                )
        return found


def _itself(thing: T) -> T:
    return thing


def _extended(module: _Module, attributes: dict[str, Any]) -> _Module:
    vars(module).update(attributes)
    return module


def _uncompiled(thing: Any) -> Any:
    """How CuPy would pickle it, but with empty caches."""
    caches = [found for name in _COMPILED if (found := getattr(thing, name, None))]
    if not caches:
        return NotImplemented

    def emptied(state: Any) -> Any:
        if is_among(state, caches):
            return {}
        if type(state) is dict:
            return {key: emptied(item) for key, item in state.items()}
        return tuple(map(emptied, state)) if type(state) is tuple else state

    return emptied(thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook, or a module that is not installed."""
    path = str(scope.get("__file__"))
    is_installed = "site-packages" in path or "dist-packages" in path
    is_ours = is_in_package(path) or path.startswith(sysconfig.get_path("stdlib"))
    return scope.get("__name__") == "__main__" or (
        path.endswith(".py") and not (is_installed or is_ours)
    )
