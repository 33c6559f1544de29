"""Finding all that a function can read besides its array arguments.

The walk starts at functions and plain arguments. It follows globals, closures, defaults, the items
of containers, and the attributes that any of the code names, into the user's helpers and methods.
It stops at a library's functions. Containers that the code only adds to are left out: those are
its logs. This one walk serves the check of a kernel's state, purity, and the keys of costs.
"""

from __future__ import annotations

import argparse
import array
import builtins
import dataclasses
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
from collections import ChainMap, Counter, UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from operator import is_, length_hint
from typing import Any

import numpy as np

from residency.core.lines import is_installed
from residency.core.namespaces import is_a, is_on_device
from residency.core.spec import ARRAY_KINDS, HostArray, Spec, same_bits
from residency.core.units import KIB
from residency.introspection.bytecode import (
    ADDING,
    ADDS,
    ANY,
    IDENTITY,
    RANDOM_MODULE,
    Use,
    read_code,
)
from residency.introspection.state import (
    BY_REPR,
    GENERATORS,
    PAST_FLAGS,
    STATELESS,
    Entry,
    State,
    is_writable,
)

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_OWN_CODE = (types.FunctionType, types.MethodType, type)
_OF_SHAPE = {("attribute", name) for name in ("shape", "dtype", "ndim", "size")}
_BY_CONTENTS = (
    *(np.ndarray, np.void, bytearray, array.array, Iterator),
    *(ContextVar, threading.local, ChainMap, UserDict),
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
#: Code that names one of these can read attributes that it does not name.
_REFLECTIVE = {"getattr", "vars", "__dict__", "asdict", "astuple"}
_ALWAYS_HASHED = 4 * KIB
#: A larger dict of plain values is one entry.
_FEW = 64
_ABSENT = "absent from its scope"


def captured_state(
    roots: Mapping[str, Any],
    package: str,
    *,
    contents: bool,
    ends_at: Callable[[Any], bool] = lambda thing: False,
) -> State:
    """What these named things lead to. Code in `package` is the user's, even if it is installed.

    Without `contents`, a large array is known by its shape and dtype alone.
    """
    return _Walk(package, contents, ends_at).run(roots)


def is_users(module: object, package: str) -> bool:
    """The command's own pipeline counts as a user's."""
    if (own := _package_of(module)) in STATELESS:
        return module == "residency.cli.demo"
    file = getattr(sys.modules.get(own), "__file__", None)
    return own == package or not (isinstance(file, str) and is_installed(file))


def numeric_columns(table: Any) -> list[HostArray]:
    """Those of a pandas `DataFrame`, or a `Series` itself."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    numeric = (np.asarray(each) for each in columns if each.dtype.kind in ARRAY_KINDS)
    return [x for x in numeric if not x.dtype.hasobject]


class _Walk:
    def __init__(self, package: str, contents: bool, ends_at: Callable[[Any], bool]) -> None:
        self._contents, self._ends_at, self._state = contents, ends_at, State(package)
        self._is_users = functools.partial(is_users, package=package)
        self._waiting: deque[tuple[str, str, Any]] = deque()
        self._count = Counter[str]()
        self._attributes: set[tuple[str, Use]] = set()
        self._named: set[str] = set()
        """The attributes that the code names outside its strings."""
        self._partial: set[int] = set()
        """The containers of which it uses only some keys, or that it only adds to."""
        self._seen: dict[int, Entry] = {}
        self._random_modules: set[types.ModuleType] = set()
        """The modules of random numbers that it holds in a variable or an argument."""
        self._holders: list[tuple[str, str, Any, set[tuple[str, Use]]]] = []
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
            state.has_contents = True
        for use in (use for name, use in self._attributes if name == "random"):
            self._note_seed(np.random, use)
        for module, name in itertools.product(self._random_modules, self._named):
            self._note_seed(module, ("attribute", name))
        if "rvs" in state.names:  # SciPy's distributions draw from it.
            self._note_seed(np.random, ("attribute", "random"))
        for _, _, holder, done in self._holders:
            self._watch_attributes(holder, {*self._named, *(name for name, _ in done)})
        self._reach_further()
        return state

    def _note_seed(self, module: types.ModuleType, use: Use) -> None:
        """If this draws from the module's own generator, that is state which the code changes."""
        generator, state = module.random.__self__, self._state
        if use[:1] == ("attribute",) and hasattr(generator, use[1]):
            seed = Entry(generator, zlib.crc32(pickle.dumps(generator)))
            state["", f"{module.__name__}'s seed"], state.has_contents = seed, True
            state.assigned.add("seed")
            state.reseeds |= use[1] == "seed"

    def _reach_further(self) -> None:
        """What only purity asks about: libraries' members, and the fields that `==` compares."""
        state = self._state
        for thing in (things := list(state.reached.values())):
            parts, is_entry = [], id(thing) in self._seen
            is_module = isinstance(thing, types.ModuleType) and not self._has_settings(thing)
            if is_module or type(thing) in (tuple, list, dict):
                scope = vars(thing if is_module else type(thing))
                parts += [self._look_up(scope, name) for name in self._named & scope.keys()]
            if type(thing) in (tuple, list, dict) and not (is_entry or id(thing) in self._partial):
                parts += self._watch(thing)
            elif _is_record(thing):
                parts += [x for x in self._watch(getattr(thing, "__dict__", {})) if not callable(x)]
            state.has_contents |= any(map(_has_contents, parts))
            things += [
                state.reached.setdefault(id(x), x) for x in parts if id(x) not in state.reached
            ]

    def _read(self, read: Callable[[], Any]) -> Any:
        self._state.found.append(found := read())
        self._state.reads.append(read)
        return found

    def _look_up(self, scope: Mapping[Any, Any], name: object) -> Any:
        return self._read(functools.partial(scope.get, name, _ABSENT))

    def _watch(self, container: Any) -> list[Any]:
        """Its keys and items."""
        items = _items(container)

        def is_unchanged() -> bool:
            return len(now := _items(container)) == len(items) and all(map(is_, now, items))

        self._read(is_unchanged if items else container.__len__)
        return items

    def _watch_attributes(self, holder: Any, names: Iterable[str]) -> None:
        """Only these, since the others may be large arrays that are not to be kept alive."""
        kind = holder if isinstance(holder, type) else type(holder)
        if kind is not holder and kind is not types.FunctionType:
            self._read(functools.partial(type, holder))
        scopes = [vars(each) for each in kind.__mro__ if self._is_users(each.__module__)]
        if kind is not holder and type(getattr(holder, "__dict__", None)) is dict:
            scopes.append(self._read(functools.partial(getattr, holder, "__dict__")))
        for scope in scopes:
            self._read(
                functools.partial(_has_length, scope, len(scope)) if scope else scope.__len__
            )
            for name in (
                name for name in names if name in scope or (scope and name in self._named)
            ):
                is_slot = type(self._look_up(scope, name)) is types.MemberDescriptorType
                if is_slot and kind is not holder:
                    self._read(functools.partial(getattr, holder, name, _ABSENT))

    def _visit(self, scope: str, path: str, thing: Any) -> object:
        """Queue what a thing leads to, and give its token."""

        def follow(parts: Iterable[tuple[str, Any]]) -> None:
            self._waiting += ((scope, path + suffix, part) for suffix, part in parts)

        kind, state = type(thing), self._state
        state.reached[id(thing)] = thing
        state.has_contents |= _has_contents(thing)
        if issubclass(kind, BY_REPR) or kind is Spec:
            return repr(thing)
        self._note_origin(thing)
        if (thing is random or thing is np.random) and id(thing) not in self._partial:
            self._random_modules.add(thing)
        has_attributes = callable(thing) and type(getattr(thing, "__dict__", None)) is dict
        if kind is types.FunctionType or (has_attributes and not self._has_settings(thing)):
            self._holders.append((scope, path, thing, set()))
        if self._ends_at(thing):
            return None
        if issubclass(kind, dict | types.MappingProxyType | list | deque | set):
            self._watch(thing)
        if kind is types.FunctionType:
            return self._visit_function(thing)
        if issubclass(kind, np.ndarray) or is_on_device(thing):
            return self._array_token(thing)
        if issubclass(kind, bytearray | array.array):
            return zlib.crc32(thing)
        if thing is np.random.mtrand._rand and path.endswith("._random_state"):
            return None  # Each of SciPy's distributions holds it, and only `rvs` reads it.
        if issubclass(kind, GENERATORS) and kind is not random.SystemRandom:
            return zlib.crc32(pickle.dumps(thing))
        if issubclass(kind, types.MethodType | types.BuiltinMethodType):
            owner = () if thing.__name__ in ADDING else [("", thing.__self__)]
            parts = [(".__func__", getattr(thing, "__func__", None)), *owner]
            self._waiting += ((f"{scope} {path}", path + suffix, x) for suffix, x in parts)
            return thing.__name__
        if self._has_settings(thing) and not is_a(thing, "pandas.core.generic", "NDFrame"):
            self._holders.append((scope, path, thing, set()))
        if issubclass(kind, types.ModuleType | type):
            return thing.__name__
        if issubclass(kind, dict | types.MappingProxyType):
            if len(items := dict(thing)) > _FEW and set(map(type, _items(items))) <= _SCALARS:
                return items
            follow((f"[{key!r}]", item) for key, item in items.items())
            follow((f".keys()[{at}]", x) for at, x in enumerate(items) if type(x) not in _SCALARS)
            return [key if type(key) in _SCALARS else type(key).__name__ for key in items]
        if issubclass(kind, list | tuple | deque | set | frozenset):
            if set(map(type, listed := list(thing))) <= _SCALARS:
                return set(listed) if issubclass(kind, set | frozenset) else listed
            follow((f"[{at}]", item) for at, item in enumerate(listed))
            return len(listed)
        if issubclass(kind, Iterator) and not self._has_settings(thing):
            follow(_parts_of(thing))
            return repr(thing) if kind is itertools.count else length_hint(thing, -1)
        parts = list(_parts_of(thing))
        follow(parts)
        return kind.__name__ if parts or self._is_users(kind.__module__) else None

    def _note_origin(self, thing: Any) -> None:
        module = type(thing).__module__
        if isinstance(thing, types.ModuleType):
            module = thing.__name__
        elif callable(thing):  # Compiled code may name no module.
            is_numpys = isinstance(thing, np.ufunc | types.BuiltinMethodType)
            module = getattr(thing, "__module__", None) or ("numpy" if is_numpys else "unknown")
            self._state.names.update(PAST_FLAGS & {str(getattr(thing, "__name__", ""))})
        code = thing if isinstance(thing, _OWN_CODE) else type(thing).__call__
        if not (self._is_users(module) and (not callable(thing) or isinstance(code, _OWN_CODE))):
            self._state.packages.add(_package_of(module))

    def _visit_function(self, function: types.FunctionType) -> object:
        scope = f"{function.__module__}.{function.__code__.co_qualname}"
        self._count[scope] += 1
        scope += f" {self._count[scope]}"
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        filled = {name: cell for name, cell in cells if cell != types.CellType()}
        read = functools.partial(functools.partial, getattr)
        closure = {name: self._read(read(cell, "cell_contents")) for name, cell in filled.items()}
        if len(filled) < len(function.__code__.co_freevars):  # A variable has no value yet.
            self._state.has_contents = True
            self._state.effects.add("other")
        if not self._is_users(function.__globals__.get("__name__")):
            # It may be a decorator's wrapper around the user's code.
            self._waiting += ((scope, name, x) for name, x in closure.items() if callable(x))
            return function.__code__
        code, state = read_code(self._read(read(function, "__code__"))), self._state
        state.effects |= code.effects
        state.has_contents |= bool(code.imports)
        self._attributes |= code.attributes | {(word, ANY) for word in code.words}
        self._named |= {name for name, _ in code.attributes}
        state.names |= {
            name for name, _ in code.attributes | code.globals | code.cells
        } | code.words
        state.assigned |= code.assigned
        state.packages |= code.imports
        state.names.update(part for name in code.imports for part in name.split("."))
        for name, use in sorted(each for each in code.cells if each[0] in closure):
            self._queue(scope, name, closure[name], use)
        for name, use in sorted(code.globals):
            if (found := self._look_up(function.__globals__, name)) is not _ABSENT:
                self._queue(scope, name, found, use)
            elif hasattr(builtins, name):
                state.reached[id(getattr(builtins, name))] = getattr(builtins, name)
        others: dict[str, Any] = {
            name: sys.modules[name] for name in sorted(code.imports) if name in sys.modules
        }
        if (by_keyword := self._read(read(function, "__kwdefaults__"))) is not None:
            self._watch(by_keyword)
        others |= {"a default": self._read(read(function, "__defaults__")), **(by_keyword or {})}
        self._waiting += ((scope, name, thing) for name, thing in others.items())
        return function.__code__

    def _queue(self, scope: str, path: str, thing: Any, use: Use) -> None:
        self._state.reached[id(thing)] = thing
        self._partial.add(id(thing))
        if use == IDENTITY:
            self._state.compared_by_identity.add(id(thing))
        if thing is random or thing is np.random:
            self._note_seed(thing, use)
            self._random_modules.update([thing] * (use == ANY))
        elif thing is np and use == RANDOM_MODULE:
            self._random_modules.add(np.random)
        if use[:1] == ("key",) and type(thing) is dict:
            self._waiting.append((scope, f"{path}[{use[1]!r}]", self._look_up(thing, use[1])))
        elif use in _OF_SHAPE and type(thing) is np.ndarray:
            self._waiting.append((scope, f"{path}.shape", Spec.of(thing)))
        elif use != ADDS or self._has_settings(thing):
            self._waiting.append((scope, path, thing))

    def _array_token(self, x: Any) -> object:
        if is_on_device(x):
            return x.shape, x.dtype, _DeviceCopy(x.copy()) if self._contents else None
        if x.nbytes > _ALWAYS_HASHED and not (self._contents and is_writable(x)):
            return x.shape, x.dtype, id(x) if self._contents else None
        checksum = 0
        for part in np.nditer(x, ["external_loop", "buffered", "refs_ok", "zerosize_ok"]):
            checksum = zlib.crc32(np.asarray(part).tobytes(), checksum)
        return x.shape, x.dtype, checksum

    def _follow_attributes(self) -> None:
        names = self._state.names
        for scope, path, holder, done in self._holders:
            own, inherited = _attributes_of(holder, self._is_users)
            is_code = isinstance(holder, types.ModuleType | type) or not self._has_settings(holder)
            # A library's methods are not followed, so they may read any of its object's attributes.
            is_librarys = not (self._is_users(type(holder).__module__) or _is_namespace(holder))
            reads_all = not is_code and (is_librarys or not names.isdisjoint(_REFLECTIVE))
            wanted = {
                (name, use) for name, use in self._attributes if name in own or name in inherited
            }
            wanted |= {(name, ANY) for name in own if reads_all}
            wanted |= {(name, ANY) for name, x in inherited.items() if _is_special(name, x)}
            for name, use in sorted(wanted - done):
                done.add((name, use))
                self._queue(scope, f"{path}.{name}", own.get(name, inherited.get(name)), use)
                if isinstance(holder, threading.local) and name in own:
                    self._state.per_thread.append(f"{path}.{name}")
                if name in own and not (is_code or is_librarys):
                    self._state.attributes.add((scope, f"{path}.{name}"))

    def _has_settings(self, thing: Any) -> bool:
        if isinstance(thing, types.ModuleType):
            return _package_of(thing.__name__) not in STATELESS
        if isinstance(thing, type):
            return self._is_users(thing.__module__)
        module = str(type(thing).__module__)  # That of a Cython function is a descriptor.
        is_settings = (
            module.startswith(("configparser", "numpy.polynomial")) or type(thing) is np.poly1d
        )
        return is_settings or _is_namespace(thing) or _package_of(module) not in STATELESS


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
    elif isinstance(thing, types.GeneratorType):
        variables = thing.gi_frame.f_locals if thing.gi_frame else {}
        yield from ((f".{name}", x) for name, x in variables.items())
    elif is_a(thing, "queue", "Queue"):
        yield from ((f".queue[{at}]", x) for at, x in enumerate(list(thing.queue)))
    elif isinstance(thing, np.flatiter):
        yield ".base", thing.base
    elif isinstance(thing, memoryview):
        yield ".obj", thing.obj
    elif isinstance(thing, np.vectorize):
        yield ".pyfunc", thing.pyfunc
    elif isinstance(thing, ContextVar):
        yield ".get()", thing.get(None)
    elif is_a(thing, "pandas", "Series") or is_a(thing, "pandas", "DataFrame"):
        yield ".values", tuple(zlib.crc32(x.tobytes()) for x in numeric_columns(thing))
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


def _is_special(name: str, member: Any) -> bool:
    """Whether it is a method that an operator or a built-in function may call."""
    if not (name.startswith("__") and isinstance(member, types.FunctionType)):
        return False
    is_generated = member.__code__.co_filename in ("<string>", dataclasses.__file__)
    others = r"__(new|(post_)?init|set.*|del.*|repr|eq|hash|annotate.*)__"
    return not (is_generated or re.fullmatch(others, name))


def _has_contents(thing: Any) -> bool:
    """Whether it can change with no assignment that the walk would see."""
    return (
        isinstance(thing, (*_BY_CONTENTS, *GENERATORS))
        or is_on_device(thing)
        or is_a(thing, "pandas.core.generic", "NDFrame")
    )


def _items(container: Any) -> list[Any]:
    is_mapping = isinstance(container, (dict, types.MappingProxyType))
    return [*container, *container.values()] if is_mapping else list(container)


def _has_length(scope: Mapping[str, Any], length: int) -> bool:
    return len(scope) == length


def _is_record(thing: Any) -> bool:
    return _is_namespace(thing) or dataclasses.is_dataclass(type(thing))


def _is_namespace(thing: Any) -> bool:
    return type(thing) in _NAMESPACES


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""
