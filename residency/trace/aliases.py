"""Arguments whose memory a pipeline's function also reaches by another name, such as a global.

A write to an argument does not show through that name. A write through that name reaches work that
was recorded before it, since arguments are read only when the work runs. Both are refused.
"""

from __future__ import annotations

import array
import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from residency.core.context import user_line
from residency.core.errors import TraceError
from residency.core.namespaces import is_a, is_on_device
from residency.core.trees import is_among, leaves
from residency.introspection.bytecode import IS
from residency.introspection.closures import is_plain_value
from residency.introspection.memory_order import use_of_order
from residency.introspection.purity import is_arithmetic, only_computes, pipeline_state
from residency.introspection.state import CACHED_FUNCTION, State, StateCache
from residency.introspection.walk import numeric_columns
from residency.io.overlap import footprint, overlap
from residency.ir.nodes import Value
from residency.ops.functions import is_traced
from residency.trace.inputs import is_unchanged, looks_like_array, snapshot
from residency.trace.storage import Storage
from residency.trace.trace import Trace


class ArgumentAliases:
    def __init__(self, pipeline: Sequence[Any], cache: StateCache | None) -> None:
        """`pipeline` has the function and its arguments, and `cache` is for the function alone."""
        function, *given = pipeline
        others = [x for x in leaves(given) if not (looks_like_array(x) or is_plain_value(x))]
        self._roots = roots = [function, *others]
        cache = StateCache() if cache is None or roots[1:] else cache
        self._own = cache.current(lambda: pipeline_state(roots, is_traced))
        self.names = self._own.names
        """The attributes and globals that the function names."""
        self.compares_identities = not self.names.isdisjoint((IS, "id"))
        self.may_test_owners = not self.names.isdisjoint(("owndata", "require")) or (
            "base" in self.names and not self.compares_identities
        )
        """Whether it may test a real array's ownership. With `is`, it may be testing for a copy."""
        self.uses_strides = "as_strided" in self.names or id(as_strided) in self._own.reached
        self._watched: dict[Value, tuple[str, Any, Any]] = {}
        """For each such argument: the other name, its array, and a snapshot."""

    def watch(
        self, trace: Trace, arguments: Sequence[Storage], kernel: State | None = None
    ) -> None:
        """Watch the arguments that the function itself reaches, or else a kernel."""
        state = self._own if kernel is None else kernel
        if not (state.has_contents or state.has_caches) or (kernel and only_computes(kernel)):
            return
        for path, named in _arrays_in(state):
            for storage in arguments:
                value = storage.argument
                assert value is not None
                given = trace.first.on_host.get(value.id)
                if kernel is None and id(given) in state.compared_by_identity and named is given:
                    raise TraceError(
                        f"The pipeline compares identities, and gets a symbolic value in the place "
                        f"of {value.name}, which is {path}.\nPass {path} as an argument too."
                    )
                is_new = type(given) is np.ndarray and value not in self._watched
                if is_new and _overlap(given, named):
                    self._watched[value] = path, given, snapshot(given)
                    storage.is_watched = kernel is None
                    trace.first.check_arguments = self.check
                    trace.may_be_skipped = False

    def check(self) -> None:
        for value, (path, given, before) in self._watched.items():
            if not is_unchanged(before, given):
                raise TraceError(
                    f"The pipeline changes {value.name} through {path}, and its work on "
                    f"{value.name} runs later.\nWrite to {value.name} itself, with the option "
                    "mutates, or pass a copy."
                )

    def check_base(self, trace: Trace, storage: Storage, arguments: Sequence[Storage]) -> None:
        """A stand-in for an argument's base is not identical to another argument, or its base."""
        for other in arguments if self.compares_identities and storage.argument else ():
            given = other.argument and trace.first.on_host.get(other.argument.id)
            if other is not storage and is_among(storage.layout.base, (given, other.layout.base)):
                raise TraceError(
                    "The pipeline compares identities, and reads the base of an argument that "
                    f"shares it with another ({user_line()}).\nUse np.shares_memory, or "
                    "x.flags.owndata."
                )

    def on_write(self, trace: Trace, written: Value, arguments: Sequence[Storage]) -> list[Storage]:
        """The other arguments in its memory. Raise if another name reaches that memory."""
        arrays = trace.first.on_host | trace.first.on_device
        own = arrays.get(written.id)
        others = [(x, x.argument) for x in arguments if x.argument and x.argument != written]
        trace.may_be_skipped &= not (others or self._named)
        for path, named in self._named:
            if _overlap(own, named):
                raise TraceError(
                    f"The pipeline changes {written.name} ({user_line()}), and can also read "
                    f"that memory through {path}, which would not show the change.\n"
                    f"Pass what it needs of {path} as an argument of its own, or pass a copy."
                )
        return [storage for storage, value in others if _overlap(own, arrays.get(value.id))]

    @functools.cached_property
    def use_of_order(self) -> str:
        """Something in the function's code that depends on an array's order in memory."""
        reached = (x for x in self._own.reached.values() if callable(x) and is_arithmetic(x))
        return use_of_order({*self.names, *(getattr(x, "__name__", "") for x in reached)})

    @functools.cached_property
    def _named(self) -> list[tuple[str, Any]]:
        """The arrays that the function or its kernels can read besides its array arguments."""
        return list(_arrays_in(pipeline_state(self._roots, lambda _: False)))


def _arrays_in(state: State) -> Iterator[tuple[str, Any]]:
    """Those that can be written to, in whatever holds them."""
    for key, (thing, _) in state.items():
        found: Any = ()
        if key in state.arrays and thing.dtype == object:
            found = [x for x in thing.flat if type(x) is np.ndarray]
        elif key in state.arrays:
            found = [thing]
        elif type(thing) is CACHED_FUNCTION:
            found = [x for x in leaves(gc.get_referents(thing)) if type(x) is np.ndarray]
        elif isinstance(thing, bytearray | array.array):
            found = [np.frombuffer(thing, np.uint8)]
        elif is_a(thing, "pandas.core.generic", "NDFrame"):
            found = numeric_columns(thing)
        yield from ((key[1], each) for each in found)


def _overlap(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return False
    if is_on_device(one) or is_on_device(other):
        return one is other
    return overlap(footprint(one), footprint(other))
