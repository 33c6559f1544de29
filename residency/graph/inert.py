"""Whether calling a function once on stand-ins can stand for calling it again.

It can if the function has no effects, and no way to tell a stand-in from an array. So all that it
can reach by name must be plain data, arithmetic, or more such functions. When in doubt, the answer
is no. A yes comes with guards: it holds, and the function does the same, for as long as they do.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from residency.core.namespaces import xp

Guards = tuple[tuple[Callable[[], object], object], ...]
"""Ways to read what a function depends on, each with the object that it gave."""

_MOST_OBJECTS = 512
_PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_HARMLESS = [
    *(abs, bool, complex, divmod, enumerate, float, int, len, list, max, min, pow, range),
    *(reversed, round, sum, tuple, zip, dict.get, dict.items, dict.keys, dict.values),
    *(np.dtype, np.errstate, np.finfo, np.iinfo, np.result_type, xp),
]
_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")
_BEHAVIOURS = ("__call__", "__iter__", "__getitem__", "__getattr__", "__enter__")
_ABSENT = object()


class _Code(NamedTuple):
    has_effects: bool
    globals: frozenset[str]
    attributes: frozenset[str]


def guards_of(roots: Iterable[Any], also_harmless: Callable[[Any], bool]) -> Guards | None:
    """None unless these functions and arguments, and all that they can name, are harmless."""
    walk, seen = _Walk(), dict[int, Any]()
    waiting = list(roots)
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and not (_is_harmless(thing) or also_harmless(thing)):
            seen[id(thing)] = thing
            if (reached := walk.reached(thing)) is None or len(seen) + len(reached) > _MOST_OBJECTS:
                return None
            waiting += reached
        waiting = waiting or walk.newly_named()
    return tuple(walk.guards)


def hold(guards: Guards) -> bool:
    try:
        for read, then in guards:
            if read() is not then:
                return False
    except (AttributeError, ValueError):  # A variable has been deleted.
        return False
    return True


def _is_harmless(thing: Any) -> bool:
    if isinstance(thing, _PLAIN):
        return isinstance(thing, np.ufunc) or not hasattr(thing, "__dict__")
    if isinstance(thing, type):
        return issubclass(thing, np.generic) or any(thing is each for each in _HARMLESS)
    if isinstance(thing, types.BuiltinFunctionType) and thing.__module__ == "math":
        return True
    return thing is _ABSENT or any(thing is each for each in _HARMLESS)


class _Walk:
    def __init__(self) -> None:
        self.guards: list[tuple[Callable[[], object], object]] = []
        self._attributes: set[str] = set()
        self._holders: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        """Each namespace, whether it may gain names that matter, and the names looked up in it."""

    def reached(self, thing: Any) -> list[Any] | None:
        """What a thing leads to, or None if it may do harm itself."""
        kind = type(thing)
        if isinstance(thing, types.FunctionType):
            return self._read_by(thing)
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, functools.partial):
            return [thing.func, *thing.args, thing.keywords]
        if isinstance(thing, types.ModuleType):
            self._holders.append((vars(thing), False, set()))
            return []
        if kind.__module__.startswith("residency.") and hasattr(thing, "__wrapped__"):
            return [thing.__wrapped__]
        if kind in (tuple, list, dict):
            self._holders.append((vars(kind), False, set()))
            items = _items(thing)
            self._guard(lambda: len(now := _items(thing)) == len(items) and _same(now, items))
            return items
        if not hasattr(thing, "__dict__") or any(
            name in vars(each) for each in kind.__mro__ for name in _BEHAVIOURS
        ):
            return None
        self._guard(functools.partial(type, thing))
        scopes = [self._attribute(thing, "__dict__"), *map(vars, kind.__mro__[:-1])]
        self._holders += [(scope, True, set()) for scope in scopes]
        return []

    def newly_named(self) -> list[Any]:
        """What the attributes that any of the code names are, in any of the namespaces."""
        found = []
        for scope, may_gain, done in self._holders:
            names = (name for name in self._attributes - done if may_gain or name in scope)
            found += [self._entry(scope, name) for name in names]
            done |= self._attributes
        return found

    def _read_by(self, function: types.FunctionType) -> list[Any] | None:
        code = _read(self._attribute(function, "__code__"))
        self._attributes |= code.attributes
        try:
            cells = [self._attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return None
        named = {name: self._entry(function.__globals__, name) for name in code.globals}
        found = [getattr(builtins, n, None) if x is _ABSENT else x for n, x in named.items()]
        defaults = [self._attribute(function, each) for each in ("__defaults__", "__kwdefaults__")]
        return None if code.has_effects else [*cells, *found, *defaults]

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
    pries = any(name.startswith("__") for name in attributes)
    return _Code(
        has_effects or pries or any(each.has_effects for each in inner),
        frozenset(names.union(*(each.globals for each in inner))),
        frozenset(attributes.union(*(each.attributes for each in inner))),
    )
