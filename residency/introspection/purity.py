"""Whether calling a function once on stand-ins can stand for calling it again.

It can if the function has no effects, and no way to tell a stand-in from an array. So all that it
can reach by name must be plain data, arithmetic, or more such functions. When in doubt, the answer
is no. A yes comes with guards: it holds, and the function does the same, for as long as they do.
"""

from __future__ import annotations

import argparse
import builtins
import dataclasses
import dis
import functools
import itertools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from residency.core.namespaces import xp
from residency.core.trees import is_among

Guards = tuple[tuple[Callable[[], object], object], ...]
"""Ways to read what a function depends on, each with the object that it gave."""

_MOST_OBJECTS = 512
_PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_HARMLESS = [
    *(abs, bool, complex, divmod, enumerate, float, int, len, list, max, min, pow, range),
    *(reversed, round, sum, tuple, zip, dict.get, dict.items, dict.keys, dict.values),
    *(np.dtype, np.errstate, np.finfo, np.iinfo, np.result_type, xp),
]
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
_EFFECTS = (*_ASSIGNMENTS, "DELETE_", "IMPORT_")
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
#: Special methods that merely using an object never calls.
_UNCALLED = re.compile(
    r"__(new|(post_)?init|[gs]etstate|reduce.*|replace|del.*|setattr|annotate.*)__"
)
#: Those that a plain record is given, and which depend on its fields alone.
_BY_FIELDS = re.compile(r"__(eq|ne|[lg][te]|hash|repr|contains|getattribute)__")
_ABSENT = object()


class _Code(NamedTuple):
    has_effects: bool
    assigns: bool
    globals: frozenset[str]
    attributes: frozenset[str]


def guards_of(roots: Iterable[Any], also_harmless: Callable[[Any], bool]) -> Guards | None:
    """None unless these functions and arguments, and all that they can name, are harmless."""
    walk = _Walk(lambda thing: _is_harmless(thing) or also_harmless(thing))
    return None if any(True for _ in walk.harms(roots)) else tuple(walk.guards)


def assigns(function: Any, is_apart: Callable[[Any], bool]) -> bool:
    """Whether it, or code of the user's that it names, assigns to a global, attribute or item."""
    walk = _Walk(lambda thing: is_apart(thing) or _is_a_librarys(thing))
    harmful = (thing for thing in walk.harms([function]) if isinstance(thing, types.FunctionType))
    return any(_read(thing.__code__).assigns for thing in harmful)


def is_kernel(thing: Any) -> bool:
    return _is_ours(type(thing)) and "_declaration" in getattr(thing, "__dict__", ())


def hold(guards: Guards) -> bool:
    try:
        for read, then in guards:
            if read() is not then:
                return False
    except (AttributeError, ValueError):  # A variable has been deleted.
        return False
    return True


def _is_ours(kind: type) -> bool:
    return any(each.__module__.startswith("residency.") for each in kind.__mro__)


def _is_harmless(thing: Any) -> bool:
    if isinstance(thing, _PLAIN):
        return isinstance(thing, np.ufunc) or not hasattr(thing, "__dict__")
    if isinstance(thing, type):
        return issubclass(thing, np.generic) or is_among(thing, _HARMLESS)
    if isinstance(thing, types.BuiltinFunctionType) and thing.__module__ == "math":
        return True
    return thing is _ABSENT or is_among(thing, _HARMLESS)


def _has_hidden_state(thing: Any) -> bool:
    """A view of a record, the type that can read the clock, and a ufunc around Python code."""
    if isinstance(thing, np.ufunc):
        return all("O" in loop for loop in thing.types)
    return isinstance(thing, np.void) or thing is np.datetime64


def _is_a_librarys(thing: Any) -> bool:
    name = getattr(thing, "__name__" if isinstance(thing, types.ModuleType) else "__module__", None)
    package = name.partition(".")[0] if isinstance(name, str) else ""
    is_code = isinstance(thing, types.FunctionType | types.ModuleType)
    return is_code and package in (*sys.stdlib_module_names, "numpy", "scipy", "cupy", "residency")


class _Walk:
    def __init__(self, is_harmless: Callable[[Any], bool]) -> None:
        self.guards: list[tuple[Callable[[], object], object]] = []
        self._is_harmless = is_harmless
        self._attributes: set[str] = set()
        self._holders: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        """Each namespace, whether it may gain names that matter, and the names looked up in it."""
        self._waiting: list[Any] = []

    def harms(self, roots: Iterable[Any]) -> Iterator[Any]:
        """Visit all that can be reached, and give each thing that may do harm."""
        seen, waiting = dict[int, Any](), self._waiting
        waiting += roots
        while waiting:
            if id(thing := waiting.pop()) not in seen:
                seen[id(thing)] = thing
                if not self._visit(thing):
                    yield thing
            if len(seen) + len(waiting) > _MOST_OBJECTS:
                yield _ABSENT
                return
            waiting += () if waiting else self._newly_named()

    def _visit(self, thing: Any) -> bool:
        """Queue what a thing leads to. False if it may do harm itself."""
        kind = type(thing)
        if callable(thing) and type(attributes := getattr(thing, "__dict__", None)) is dict:
            self._holders.append((attributes, False, set()))
        if _has_hidden_state(thing):
            return False
        if self._is_harmless(thing):
            return True
        if isinstance(thing, types.FunctionType):
            return self._visit_function(thing)
        if isinstance(thing, types.ModuleType):
            self._holders.append((vars(thing), False, set()))
            is_lazy = kind is not types.ModuleType or "__getattr__" in vars(thing)
            return not is_lazy or thing.__name__.partition(".")[0] == "numpy"
        if isinstance(thing, types.MethodType):
            self._waiting += [thing.__func__, thing.__self__]
        elif kind is functools.partial:
            self._waiting += [thing.func, *thing.args, thing.keywords]
        elif _is_ours(kind) and hasattr(thing, "__wrapped__"):
            self._waiting.append(thing.__wrapped__)
        elif kind in (tuple, list, dict):
            self._holders.append((vars(kind), False, set()))
            self._waiting += self._contents(thing)
        elif hasattr(thing, "__dict__") and not isinstance(thing, type):
            self._visit_object(thing)
        else:
            return False
        return True

    def _visit_object(self, thing: Any) -> None:
        kind = self._guard(functools.partial(type, thing))
        fields = self._attribute(thing, "__dict__")
        classes = [vars(each) for each in kind.__mro__[:-1]]
        self._holders += [(scope, True, set()) for scope in (fields, *classes)]
        is_record = dataclasses.is_dataclass(kind) or kind in _NAMESPACES
        if is_record:  # Functions compare by identity, which is guarded.
            self._waiting += [each for each in self._contents(fields) if not callable(each)]
        for scope in classes:
            for name, member in scope.items():
                is_special = name.startswith("__") and callable(member)
                is_known = _UNCALLED.fullmatch(name) or (is_record and _BY_FIELDS.fullmatch(name))
                if is_special and not is_known:
                    self._waiting.append(self._entry(scope, name))

    def _newly_named(self) -> list[Any]:
        """What the attributes that any of the code names are, in any of the namespaces."""
        found = []
        for scope, may_gain, done in self._holders:
            names = (name for name in self._attributes - done if may_gain or name in scope)
            found += [self._entry(scope, name) for name in names]
            done |= self._attributes
        return found

    def _visit_function(self, function: types.FunctionType) -> bool:
        code = _read(self._attribute(function, "__code__"))
        self._attributes |= code.attributes
        try:
            cells = [self._attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return False
        named = {name: self._entry(function.__globals__, name) for name in code.globals}
        found = [getattr(builtins, n, None) if x is _ABSENT else x for n, x in named.items()]
        defaults = [self._attribute(function, each) for each in ("__defaults__", "__kwdefaults__")]
        self._waiting += [*cells, *found, *defaults]
        return not code.has_effects

    def _contents(self, container: Any) -> list[Any]:
        items = _items(container)
        self._guard(lambda: len(now := _items(container)) == len(items) and _same(now, items))
        return items

    def _entry(self, scope: Mapping[str, Any], name: str) -> Any:
        return self._guard(functools.partial(scope.get, name, _ABSENT))

    def _attribute(self, thing: Any, name: str) -> Any:
        return self._guard(functools.partial(getattr, thing, name))

    def _guard(self, read: Callable[[], Any]) -> Any:
        self.guards.append((read, found := read()))
        return found


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return all(map(operator.is_, ours, theirs))


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    inner = [_read(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    has_effects = any(
        step.opname.startswith(_EFFECTS)
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        # An except clause could take a stand-in's refusal for an error of its own.
        or (step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START")
        for step, following in itertools.pairwise(steps)
    )
    # A format string can look up attributes that the code does not name.
    pries = any(name.startswith(("__", "format")) for name in attributes)
    return _Code(
        has_effects or pries or any(each.has_effects for each in inner),
        any(step.opname in _ASSIGNMENTS for step in steps) or any(each.assigns for each in inner),
        frozenset(names.union(*(each.globals for each in inner))),
        frozenset(attributes.union(*(each.attributes for each in inner))),
    )
