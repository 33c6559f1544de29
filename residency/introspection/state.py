"""Captured state: all that a function can read besides its array arguments, as `walk` finds it."""

from __future__ import annotations

import functools
import random
import re
import sys
import threading
import types
from collections.abc import Callable
from enum import Enum
from numbers import Number
from operator import call, is_
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from residency.core.caches import Cache
from residency.core.namespaces import is_on_device
from residency.core.spec import storage_of
from residency.introspection.bytecode import ADDING

BY_REPR = (type(None), Number, str, bytes, np.generic, np.dtype, range, slice, PurePath, Enum)
GENERATORS = (
    *(random.Random, np.random.Generator, np.random.RandomState),
    *(np.random.BitGenerator, np.random.SeedSequence),
)
#: Ways to move an object on to its next value.
_ADVANCING = {
    *(ADDING - {"add"}),
    *"next send pop popleft setdefault update read readline sample resample".split(),
}
#: Packages whose modules and objects hold no settings that a kernel's result depends on.
STATELESS = frozenset([*sys.stdlib_module_names, "numpy", "cupy", "cupyx", "residency", "tqdm"])
#: Libraries that honour an array's read-only flag, and the ways in which they do not.
_HEEDING_FLAGS = STATELESS - {"ctypes", "_ctypes", "importlib", "sys"}
PAST_FLAGS = {"at", "base", "ctypes", "flags", "scipy", "setflags", "__array_interface__"}
CACHED_FUNCTION = type(functools.cache(print))


class Entry(NamedTuple):
    value: Any
    token: object
    """Equal for equal contents, in any process. None if only the object's identity can tell."""

    def differs_from(self, other: Entry) -> bool:
        return self.token != other.token or (self.token is None and self.value is not other.value)


class State(dict[tuple[str, str], Entry]):
    """Each entry's key is the function that leads to it, and an expression for it there."""

    def __init__(self, package: str) -> None:
        self.package = package
        """Its code is the user's, even if it is installed."""
        self.reached: dict[int, Any] = {}
        """By id: the entries' values, and also logs and what the code names of libraries."""
        self.effects: set[str] = set()
        """What the code does besides computing, as in `Code.effects`."""
        self.reads: list[Callable[[], object]] = []
        self.found: list[object] = []
        """Each lookup of the walk, and the object that it gave. Every call repeats them."""
        self.has_contents = False
        """Whether it has something, such as an array, that can change while it `holds`."""
        self.names: set[str] = set()
        """The attributes and globals that the code names."""
        self.packages: set[str] = set()
        """The libraries whose code it can call."""
        self.assigned: set[str] = set()
        """The variables, attributes and keys that it assigns, and "" if it assigns to an item."""
        self.attributes: set[tuple[str, str]] = set()
        """The keys of the attributes that the user's objects have of their own."""
        self.per_thread: list[str] = []
        """The expressions for values that it only reads, and that other threads do not see."""
        self.compared_by_identity: set[int] = set()
        """The ids of what it compares with `is`."""
        self.reseeds = False
        """Whether it can set NumPy's or Python's global seed."""

    def holds(self) -> bool:
        """Whether a walk would reach the same objects now."""
        try:
            return all(map(is_, map(call, self.reads), self.found))
        except (AttributeError, ValueError):  # A variable has been deleted.
            return False

    def changes(self, later: State) -> list[str]:
        """The expressions whose values differ. A new attribute counts, if the code names it."""
        changed = [key[1] for key in self if key in later and self[key].differs_from(later[key])]
        return changed + [key[1] for key in later.attributes - self.keys() if not changed]

    @functools.cached_property
    def arrays(self) -> dict[tuple[str, str], Entry]:
        """Those that can be written to."""
        return {key: entry for key, entry in self.items() if is_writable(entry.value)}

    @functools.cached_property
    def may_ignore_flags(self) -> bool:
        """Whether it can call code that writes to an array even if that is read-only."""
        return not (self.packages <= _HEEDING_FLAGS and self.names.isdisjoint(PAST_FLAGS))

    @property
    def is_changed_by_calls(self) -> bool:
        """Whether the code may keep a count or a log, or draw random numbers."""
        return bool(self.assigned - {""} or self.names & _ADVANCING or self.may_draw)

    @functools.cached_property
    def may_draw(self) -> bool:
        """Whether it can reach a generator of random numbers."""
        return "random" in self.names or any(
            isinstance(x, GENERATORS) or x is np.random or x is random
            for x in self.reached.values()
        )

    @functools.cached_property
    def may_be_stateful(self) -> bool:
        """Whether one call may change what the next one gives, as a counter or a generator does."""
        is_changed = "" in self.assigned or not self.names.isdisjoint(_ADVANCING)
        is_rebound = any(last_name(path) in self.assigned for _, path in self)
        return self.may_draw or is_rebound or (is_changed and self.is_mutable)

    @functools.cached_property
    def has_caches(self) -> bool:
        """Whether it calls a function that keeps its results, which the walk does not follow."""
        return any(type(entry.value) is CACHED_FUNCTION for entry in self.values())

    @functools.cached_property
    def has_thread_local(self) -> bool:
        return any(isinstance(entry.value, threading.local) for entry in self.values())

    @functools.cached_property
    def is_mutable(self) -> bool:
        """Whether it can change with no assignment to a variable."""
        fixed = (*BY_REPR, tuple, frozenset, type, types.ModuleType, np.ndarray)
        values = (entry.value for entry in self.values())
        is_keyed = any(path.endswith("]") for _, path in self)
        return (
            bool(self.arrays)
            or is_keyed
            or not all(isinstance(x, fixed) or callable(x) for x in values)
        )


class StateCache(Cache[None, State]):
    """The latest walk from one set of roots, unless that would keep an array alive."""

    def __init__(self, most: int = 1) -> None:
        super().__init__(most)

    def current(self, walk: Callable[[], State]) -> State:
        """It is the same object for as long as nothing in it can have changed."""
        if (known := self.get(None)) is not None and known.holds():
            return known
        self.clear()
        if not (state := walk()).has_contents:
            self[None] = state
        return state


def last_name(path: str) -> str:
    """The variable, attribute or key in which an entry's expression ends."""
    return str(re.findall(r"\w+", path)[-1])


def is_writable(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return bool(x.flags.writeable or storage_of(x).flags.writeable)
    return is_on_device(x)
