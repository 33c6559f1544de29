"""Whether calling a function once on terms can stand for calling it on every chunk.

It can if the function has no effects, and no way to tell a term from an array. So all that it can
reach by name must be plain data, arithmetic, or more such functions. When in doubt, the answer is
no, and the kernel runs as it is.
"""

from __future__ import annotations

import builtins
import dis
import functools
import types
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from residency.core.namespaces import xp
from residency.graph.fusion.terms import is_elementwise

_MOST_OBJECTS = 512
_PLAIN = (type(None), Number, str, bytes, range, np.generic, np.dtype)
_HARMLESS = [
    *(abs, bool, complex, divmod, enumerate, float, int, len, list, max, min, pow, range),
    *(reversed, round, sum, tuple, zip, dict.get, dict.items, dict.keys, dict.values),
    *(np.dtype, np.errstate, np.finfo, np.iinfo, np.result_type, xp),
]
_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")


class _Code(NamedTuple):
    has_effects: bool
    globals: frozenset[str]
    attributes: frozenset[str]


def is_inert(roots: Iterable[Any]) -> bool:
    """Whether these functions and arguments, and all that they can name, are harmless."""
    waiting, seen = list(roots), dict[int, Any]()
    holders: list[Mapping[str, Any]] = []
    attributes: set[str] = set()
    while waiting:
        while waiting:
            thing = waiting.pop()
            if id(thing) not in seen and not _is_harmless(thing):
                seen[id(thing)] = thing
                reached = _reached(thing, holders, attributes)
                if reached is None or len(seen) + len(reached) > _MOST_OBJECTS:
                    return False
                waiting += reached
        named = (holder[name] for holder in holders for name in attributes if name in holder)
        waiting = [each for each in named if id(each) not in seen and not _is_harmless(each)]
    return True


def _is_harmless(thing: Any) -> bool:
    if isinstance(thing, _PLAIN) or is_elementwise(thing):
        return True
    if isinstance(thing, types.BuiltinFunctionType) and thing.__module__ == "math":
        return True
    return any(thing is each for each in _HARMLESS)


def _reached(
    thing: Any, holders: list[Mapping[str, Any]], attributes: set[str]
) -> list[Any] | None:
    """What a thing leads to, or None if it may do harm itself. It adds to the two collections."""
    if isinstance(thing, types.FunctionType):
        code = _read(thing.__code__)
        attributes |= code.attributes
        scope = thing.__globals__
        try:
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            named = [scope[n] if n in scope else vars(builtins)[n] for n in code.globals]
        except (KeyError, ValueError):  # A variable has no value yet.
            return None
        defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        return None if code.has_effects else [*cells, *named, *defaults]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, types.ModuleType):
        holders.append(vars(thing))
        return []
    kind = type(thing)
    if kind.__module__.startswith("residency.") and hasattr(thing, "__wrapped__"):
        return [thing.__wrapped__]
    if kind in (tuple, list, dict):
        holders.append(vars(kind))
        return [*thing, *thing.values()] if kind is dict else list(thing)
    special = ("__call__", "__iter__", "__getitem__", "__getattr__", "__enter__")
    if not hasattr(thing, "__dict__") or any(n in vars(c) for c in kind.__mro__ for n in special):
        return None
    holders += [vars(thing), *map(vars, kind.__mro__)]
    return []


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    inner = [_read(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    has_effects = any(
        step.opname.startswith(_EFFECTS)
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in steps
    )
    pries = any(name.startswith("__") for name in attributes)
    return _Code(
        has_effects or pries or any(each.has_effects for each in inner),
        frozenset(names.union(*(each.globals for each in inner))),
        frozenset(attributes.union(*(each.attributes for each in inner))),
    )
