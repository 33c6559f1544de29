"""What a recorded call is made of: a callee, its arguments, and what is known of its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from residency.core.caches import Cache
from residency.core.costs import Side
from residency.core.spec import Spec
from residency.core.trees import leaves, map_leaves
from residency.introspection.isolation import call_isolated
from residency.introspection.state import State, StateCache
from residency.introspection.walk import captured_state
from residency.ir.nodes import Cuts, SplitRule, Value

Returns = Spec | tuple[Spec, ...]
Memory = Cache[object, Any]
"""What samples have shown of one kernel."""


def new_memory() -> Memory:
    return Cache(64)


class Arguments:
    """A call's arguments, with a `Value` in the place of each array."""

    __slots__ = ("_are_arrays", "_holds_values", "_is_flat", "args", "kwargs", "values")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), kwargs
        found = [values_in(argument) for argument in (*args, *kwargs.values())]
        self.values = tuple([value for group in found for value in group])
        self._holds_values = [bool(group) for group in found]
        pairs = zip(args, found, strict=False)
        self._is_flat = not kwargs and all(type(x) is Value or not held for x, held in pairs)
        self._are_arrays = not kwargs and all(type(argument) is Value for argument in args)

    def call(self, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """Call `function` with one of `arrays` for each of `values`."""
        if self._are_arrays:
            return function(*arrays)
        supply = iter(arrays)
        if self._is_flat:
            return function(*[next(supply) if type(x) is Value else x for x in self.args])

        def fill(leaf: Any) -> Any:
            return next(supply) if isinstance(leaf, Value) else leaf

        given = (*self.args, *self.kwargs.values())
        filled = [
            map_leaves(fill, argument) if holds_values else argument
            for argument, holds_values in zip(given, self._holds_values, strict=True)
        ]
        count = len(self.args)
        return function(*filled[:count], **dict(zip(self.kwargs, filled[count:], strict=True)))


def values_in(tree: Any) -> list[Value]:
    if type(tree) is Value:
        return [tree]
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


@dataclass(frozen=True, slots=True)
class Opaque:
    """A kernel whose body cannot be seen into, so that what it does must be checked."""

    token: str
    """It tells the kernel from all others, in any process."""
    name: str
    source: str
    tolerance: float
    runs_on_cpu_too: bool
    """Whether the body that the GPU runs may also run on the CPU."""
    rule: SplitRule | None = None
    """As it was declared, where the body is called on a slab that is cut in its own way."""


class Check(NamedTuple):
    """A test of each chunk's result. It is read at the end, so that no chunk waits for it."""

    holds: Callable[[Any], Any]
    fault: str


@dataclass(frozen=True, slots=True)
class Body:
    """The functions and plain arguments of one operation. They are bound anew on every call."""

    arguments: Arguments
    cpu: Callable[..., Any]
    gpu: Callable[..., Any]
    mutates: tuple[bool, ...] = ()
    """For each array, whether the function overwrites it, and so gets a copy."""
    on_chunk: Callable[[Cuts], Body] | None = None
    """The body for one window, where that differs from the body for whole arrays."""
    resume: Callable[[Any], Body] | None = None
    """For a scan, whose chunks' results end with a state: the body that goes on from one."""
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    """Gives either side's function the state of a kernel's `carry`."""
    check: Check | None = None
    merge: Callable[[Any, Any], Any] | None = None
    finish: Callable[[Any], Any] | None = None
    """From the merged partial results to the result."""
    partials: Callable[[], Sequence[Spec]] | None = None
    """The dtype and size of each array in a partial result, where there is a `finish`."""
    declared: tuple[Spec, ...] = ()
    """What a result with unknown lengths must conform to."""
    traceable: Callable[..., Any] | None = None
    """The function to trace for fusion, where that is not `cpu`."""
    package: str = ""
    """The one that declared it, if it is a kernel."""
    slab: tuple[int, range] | None = None
    """The axis and the range of the user's array that it gets, if that is only a part."""
    opaque: Opaque | None = None
    errors: Mapping[str, Any] | None = None
    """The `np.errstate` that the pipeline's function had set."""
    _states: StateCache = field(init=False, compare=False, default_factory=StateCache)

    def call(self, side: Side, arrays: Sequence[Any]) -> Any:
        function = self.cpu if side == "cpu" else self.gpu
        function = function if self.wrap is None else self.wrap(function)
        if self.errors is None and self.opaque is None and not self.mutates:
            return self.arguments.call(function, arrays)
        call = functools.partial(self._call, function, arrays)
        if self.errors is not None:
            call = np.errstate(**self.errors)(call)
        if self.opaque is None:
            return call()
        return call_isolated(f"{self.opaque.token} {side}", self.state, call, arrays)

    @property
    def roots(self) -> dict[str, Any]:
        """Its functions and plain arguments, by the names that messages give them."""
        given = leaves((self.arguments.args, self.arguments.kwargs))
        plain = {f"its argument {at + 1}": x for at, x in enumerate(given) if type(x) is not Value}
        return {"its body": self.cpu, "its GPU body": self.gpu, "its reduce": self.merge, **plain}

    def state(self, *, contents: bool) -> State:
        return self._states.current(
            lambda: captured_state(self.roots, self.package, contents=contents)
        )

    def on_terms(self, terms: Sequence[Any]) -> Any:
        return self._call(self.traceable or self.cpu, terms)

    def _call(self, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        if self.mutates:
            arrays = [x.copy() if own else x for x, own in zip(arrays, self.mutates, strict=True)]
        return self.arguments.call(function, arrays)
