"""Captured state: all that a kernel can read besides its array arguments.

The walk starts at functions and plain arguments. It follows globals, closures, defaults, the items
of containers, and the attributes that any of the code names, into the user's helpers and methods.
It stops at a library's functions. Containers that the code only adds to are left out: those are
its logs.
"""

from __future__ import annotations

import argparse
import array
import dis
import functools
import itertools
import os
import pickle
import random
import re
import sys
import threading
import types
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from residency.core.lines import is_installed
from residency.core.namespaces import is_a, is_on_device
from residency.core.spec import Spec, storage_of
from residency.core.units import KIB
from residency.graph.inert import is_kernel
from residency.graph.inputs import same_bits

_BY_REPR = (type(None), Number, str, bytes, np.generic, np.dtype, range, slice, PurePath, Enum)
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_OWN_CODE = (types.FunctionType, types.MethodType, type)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
#: Packages whose modules and objects hold no settings that a kernel's result depends on.
_STATELESS = frozenset([*sys.stdlib_module_names, "numpy", "cupy", "cupyx", "residency", "tqdm"])
#: Code that names one of these can read attributes that it does not name.
_REFLECTIVE = {"getattr", "vars", "__dict__", "asdict", "astuple", "replace", "copy", "deepcopy"}
_ADDING = {"append", "appendleft", "add", "extend", "put", "write"}
#: Libraries that honour an array's read-only flag, and the ways in which they do not.
_HEEDING_FLAGS = _STATELESS - {"ctypes", "_ctypes", "importlib", "sys"}
_PAST_FLAGS = {"at", "base", "ctypes", "flags", "scipy", "setflags", "__array_interface__"}
_ALWAYS_HASHED = 4 * KIB


class Entry(NamedTuple):
    value: Any
    token: object
    """Equal for equal contents, in any process. None if only the object's identity can tell."""

    def differs_from(self, other: Entry) -> bool:
        return self.token != other.token or (self.token is None and self.value is not other.value)


class State(dict[tuple[str, str], Entry]):
    """Each entry's key is the function that leads to it, and an expression for it there."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """The attributes and globals that the code names."""
        self.packages: set[str] = set()
        """The libraries whose code it can call."""
        self.assigned: set[str] = set()
        """The variables, attributes and keys that it assigns."""
        self.attributes: set[tuple[str, str]] = set()
        """The keys of the attributes that the user's objects have of their own."""
        self.per_thread: list[str] = []
        """The expressions for values that it only reads, and that other threads do not see."""

    def changes(self, later: State) -> list[str]:
        """The expressions whose values differ. A new attribute counts, if the code names it."""
        changed = [key[1] for key in self if key in later and self[key].differs_from(later[key])]
        return changed + [key[1] for key in later.attributes - self.keys() if not changed]

    @property
    def arrays(self) -> dict[tuple[str, str], Entry]:
        """Those that can be written to."""
        return {key: entry for key, entry in self.items() if _is_writable(entry.value)}

    @property
    def may_ignore_flags(self) -> bool:
        """Whether it can call code that writes to an array even if that is read-only."""
        return not (self.packages <= _HEEDING_FLAGS and self.names.isdisjoint(_PAST_FLAGS))

    @property
    def has_thread_local(self) -> bool:
        return any(isinstance(entry.value, threading.local) for entry in self.values())

    @property
    def is_mutable(self) -> bool:
        """Whether it can change with no assignment to a variable."""
        fixed = (*_BY_REPR, tuple, frozenset, type, types.ModuleType, np.ndarray)
        values = (entry.value for entry in self.values())
        return bool(self.arrays) or not all(isinstance(x, fixed) or callable(x) for x in values)


def captured_state(
    roots: Mapping[str, Any], package: str, *, contents: bool, into_kernels: bool = True
) -> State:
    """What these named things lead to. Code in `package` is the user's, even if it is installed.

    Without `contents`, a large array is known by its shape and dtype alone.
    """
    return _Walk(package, contents, into_kernels).run(roots)


class _Code(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    """With the words in its strings, which `format` and `attrgetter` may look up."""
    assigned: frozenset[str]
    imports: frozenset[str]
    read: frozenset[str]
    """The variables and attributes that it uses otherwise than to add to them."""


class _Walk:
    def __init__(self, package: str, contents: bool, into_kernels: bool) -> None:
        self._package, self._contents, self._into_kernels = package, contents, into_kernels
        self._state = State()
        self._waiting: deque[tuple[str, str, Any]] = deque()
        self._count = Counter[str]()
        self._seen: dict[int, Entry] = {}
        self._holders: list[tuple[str, str, Any, set[str]]] = []
        """Each object with attributes, and the names that have been looked up in it."""

    def run(self, roots: Mapping[str, Any]) -> State:
        state, waiting = self._state, self._waiting
        waiting += (("", name, thing) for name, thing in roots.items())
        while waiting:
            scope, path, thing = waiting.popleft()
            if id(thing) not in self._seen:
                self._seen[id(thing)] = Entry(thing, self._visit(scope, path, thing))
            state[scope, path] = self._seen[id(thing)]
            if not waiting:
                self._follow_attributes()
        state.per_thread = [x for x in state.per_thread if x.split(".")[-1] not in state.assigned]
        if not state.names.isdisjoint(("environ", "getenv")):
            state["", "os.environ"] = Entry(os.environ, dict(os.environ))
        return state

    def _visit(self, scope: str, path: str, thing: Any) -> object:
        """Queue what a thing leads to, and give its token."""

        def follow(parts: Iterable[tuple[str, Any]]) -> None:
            self._waiting += ((scope, path + suffix, part) for suffix, part in parts)

        kind = type(thing)
        if issubclass(kind, _BY_REPR) or kind is Spec:
            return repr(thing)
        self._note_origin(thing)
        if kind is types.FunctionType:
            return self._visit_function(thing)
        if issubclass(kind, np.ndarray) or is_on_device(thing):
            return self._array_token(thing)
        if issubclass(kind, bytearray | array.array):
            return zlib.crc32(thing)
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            return zlib.crc32(pickle.dumps(thing))
        if issubclass(kind, types.MethodType | types.BuiltinMethodType):
            owner = () if thing.__name__ in _ADDING else [("", thing.__self__)]
            parts = [(".__func__", getattr(thing, "__func__", None)), *owner]
            self._waiting += ((f"{scope} {path}", path + suffix, x) for suffix, x in parts)
            return thing.__name__
        if self._has_settings(thing):
            self._holders.append((scope, path, thing, set()))
        if issubclass(kind, types.ModuleType | type):
            return thing.__name__
        if issubclass(kind, dict | types.MappingProxyType):
            items = dict(thing)
            follow((f"[{key!r}]", item) for key, item in items.items())
            return [key if type(key) in _SCALARS else type(key).__name__ for key in items]
        if issubclass(kind, list | tuple | deque | set | frozenset):
            if set(map(type, listed := list(thing))) <= _SCALARS:
                return set(listed) if issubclass(kind, set | frozenset) else listed
            follow((f"[{at}]", item) for at, item in enumerate(listed))
            return len(listed)
        parts = [] if is_kernel(thing) and not self._into_kernels else list(_parts_of(thing))
        follow(parts)
        return kind.__name__ if parts or self._is_users(kind.__module__) else None

    def _note_origin(self, thing: Any) -> None:
        module = type(thing).__module__
        if isinstance(thing, types.ModuleType):
            module = thing.__name__
        elif callable(thing):  # Compiled code may name no module.
            is_numpys = isinstance(thing, np.ufunc | types.BuiltinMethodType)
            module = getattr(thing, "__module__", None) or ("numpy" if is_numpys else "unknown")
            self._state.names.update(_PAST_FLAGS & {str(getattr(thing, "__name__", ""))})
        code = thing if isinstance(thing, _OWN_CODE) else type(thing).__call__
        if not (self._is_users(module) and (not callable(thing) or isinstance(code, _OWN_CODE))):
            self._state.packages.add(_package_of(module))

    def _visit_function(self, function: types.FunctionType) -> object:
        scope = f"{function.__module__}.{function.__code__.co_qualname}"
        self._count[scope] += 1
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        found = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if self._is_users(function.__globals__.get("__name__")):
            code = _read(function.__code__)
            self._state.names |= code.attributes | code.globals
            self._state.assigned |= code.assigned
            self._state.packages |= code.imports
            found |= {
                n: function.__globals__[n] for n in code.globals & function.__globals__.keys()
            }
            found = {n: x for n, x in found.items() if n in code.read}
            found |= {name: sys.modules[name] for name in code.imports & sys.modules.keys()}
            found |= {"a default": function.__defaults__, **(function.__kwdefaults__ or {})}
            if vars(function):
                self._holders.append((scope, function.__name__, function, set()))
        else:  # It may be a decorator's wrapper around the user's code.
            found = {name: part for name, part in found.items() if callable(part)}
        scope += f" {self._count[scope]}"
        self._waiting += ((scope, name, found[name]) for name in sorted(found))
        return function.__code__

    def _array_token(self, x: Any) -> object:
        if is_on_device(x):
            return x.shape, x.dtype, _DeviceCopy(x.copy()) if self._contents else None
        if x.nbytes > _ALWAYS_HASHED and not (self._contents and _is_writable(x)):
            return x.shape, x.dtype, id(x) if self._contents else None
        checksum = 0
        for part in np.nditer(x, ["external_loop", "buffered", "refs_ok", "zerosize_ok"]):
            checksum = zlib.crc32(np.asarray(part).tobytes(), checksum)
        return x.shape, x.dtype, checksum

    def _follow_attributes(self) -> None:
        names = self._state.names
        for scope, path, holder, done in self._holders:
            own, inherited = _attributes_of(holder, self._is_users)
            is_code = isinstance(holder, types.ModuleType | types.FunctionType | type)
            # A library's methods are not followed, so they may read any of its object's attributes.
            is_librarys = not (self._is_users(type(holder).__module__) or _is_namespace(holder))
            reads_all = not is_code and (is_librarys or not names.isdisjoint(_REFLECTIVE))
            wanted = set(own) if reads_all else names & own.keys()
            wanted |= {name for name in inherited if name in names or _is_special(name)}
            for name in sorted(wanted - done):
                done.add(name)
                self._waiting.append((scope, f"{path}.{name}", own.get(name, inherited.get(name))))
                if isinstance(holder, threading.local) and name in own:
                    self._state.per_thread.append(f"{path}.{name}")
                if name in own and not (is_code or is_librarys):
                    self._state.attributes.add((scope, f"{path}.{name}"))

    def _has_settings(self, thing: Any) -> bool:
        if isinstance(thing, types.ModuleType):
            return _package_of(thing.__name__) not in _STATELESS
        if isinstance(thing, type):
            return self._is_users(thing.__module__)
        return _is_namespace(thing) or _package_of(type(thing).__module__) not in _STATELESS

    def _is_users(self, module: object) -> bool:
        if (package := _package_of(module)) in _STATELESS:
            return False
        file = getattr(sys.modules.get(package), "__file__", None)
        return package == self._package or not (isinstance(file, str) and is_installed(file))


class _DeviceCopy:
    def __init__(self, copy: Any) -> None:
        self._copy = copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DeviceCopy) and same_bits(self._copy, other._copy)


def _parts_of(thing: Any) -> Iterator[tuple[str, Any]]:
    """What a wrapper holds, with the way to select each part."""
    if isinstance(thing, functools.partial):
        yield from ((f".{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    elif isinstance(thing, property):
        yield ".fget", thing.fget
    elif isinstance(thing, functools.cached_property | functools.partialmethod):
        yield ".func", thing.func
    elif isinstance(thing, staticmethod | classmethod):
        yield ".__func__", thing.__func__
    elif isinstance(thing, np.vectorize):
        yield ".pyfunc", thing.pyfunc
    elif isinstance(thing, ContextVar):
        yield ".get()", thing.get(None)
    elif is_a(thing, "pandas", "Series") or is_a(thing, "pandas", "DataFrame"):
        yield ".values", int(sys.modules["pandas"].util.hash_pandas_object(thing).sum())
    elif is_a(thing, "collections", "ChainMap") or is_a(thing, "collections", "UserDict"):
        yield ".items()", dict(thing)
    elif callable(thing) and "__wrapped__" in (own := getattr(thing, "__dict__", {})):
        yield ".__wrapped__", own["__wrapped__"]


def _attributes_of(
    holder: Any, is_users: Callable[[str], bool]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own attributes, and those of the user's classes behind it. No property is called."""
    own = {} if isinstance(holder, type) else dict(getattr(holder, "__dict__", {}))
    inherited: dict[str, Any] = {}
    for kind in reversed((holder if isinstance(holder, type) else type(holder)).__mro__[:-1]):
        for name, member in vars(kind).items():
            if type(member) is types.MemberDescriptorType and not isinstance(holder, type):
                if "__slots__" in vars(kind) and hasattr(holder, name):
                    own[name] = getattr(holder, name)
            elif is_users(kind.__module__):
                inherited[name] = member
                if isinstance(member, functools.cached_property):  # Reading it fills it in.
                    own.pop(name, None)
    return own, inherited


def _is_special(name: str) -> bool:
    """Whether it is a method that an operator or a built-in function calls."""
    return bool(
        re.fullmatch(r"__(call|get(item|attr)?|iter|array|float|r?(add|sub|\w*mul))__", name)
    )


def _is_namespace(thing: Any) -> bool:
    return type(thing) in _NAMESPACES


def _is_writable(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return bool(x.flags.writeable or storage_of(x).flags.writeable)
    return is_on_device(x)


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    steps = list(dis.get_instructions(code))

    def named(*opnames: str) -> set[str]:
        return {step.argval for step in steps if step.opname in opnames}

    loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    read = {
        step.argval
        for step, after in itertools.pairwise(steps)
        if step.opname in loads and not (after.opname in loads[2:] and after.argval in _ADDING)
    }
    strings = " ".join(each for each in code.co_consts if isinstance(each, str))
    keys = {
        step.argval
        for step, after in itertools.pairwise(steps)
        if isinstance(step.argval, str) and after.opname in ("STORE_SUBSCR", "COPY")
    }
    stored = named("STORE_GLOBAL", "STORE_ATTR") | named("STORE_DEREF") & {*code.co_freevars}
    own = _Code(
        frozenset(named("LOAD_GLOBAL") & read),
        frozenset(named(*loads[2:]) & read | set(re.findall(r"\w+", strings))),
        frozenset(stored | keys),
        frozenset(named("IMPORT_NAME")),
        frozenset(read),
    )
    inner = (_read(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return _Code(*(frozenset().union(*column) for column in zip(own, *inner, strict=True)))
