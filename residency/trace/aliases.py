"""Arguments whose memory a pipeline's function also reaches by another name, such as a global.

A write to an argument does not show through that name. A write through that name reaches work that
was recorded before it, since arguments are read only when the work runs. Both are refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from residency.core.context import user_line
from residency.core.errors import TraceError
from residency.core.namespaces import is_on_device
from residency.core.trees import leaves
from residency.introspection.closures import is_plain_value
from residency.introspection.purity import pipeline_state
from residency.introspection.state import LastState, State
from residency.io.overlap import footprint, overlap
from residency.ir.nodes import Value
from residency.ops.functions import is_traced
from residency.trace.inputs import is_unchanged, looks_like_array, snapshot
from residency.trace.storage import Storage
from residency.trace.trace import Trace


class ArgumentAliases:
    def __init__(self, pipeline: Sequence[Any], last: LastState) -> None:
        """`pipeline` has the function and its arguments, and `last` is for the function alone."""
        function, *given = pipeline
        others = (x for x in leaves(given) if not (looks_like_array(x) or is_plain_value(x)))
        self._roots = [function, *others]
        self._last = LastState() if self._roots[1:] else last

    @contextlib.contextmanager
    def watching(self, trace: Trace) -> Iterator[None]:
        """Raise if the block changes an argument by another name."""
        state = self._last.current(lambda: pipeline_state(self._roots, is_traced))
        watched = [
            (value.name, path, array, snapshot(array))
            for path, named in _arrays_in(state)
            for value in trace.inputs
            if type(array := trace.on_host.get(value.id)) is np.ndarray and _overlap(array, named)
        ]
        yield
        for name, path, array, before in watched:
            if not is_unchanged(before, array):
                raise TraceError(
                    f"The pipeline changes {name} through {path}, and its work on {name} runs "
                    f"later.\nWrite to {name} itself, with the option mutates, or pass a copy."
                )

    def on_write(self, trace: Trace, written: Value, arguments: Sequence[Storage]) -> list[Storage]:
        """The other arguments in its memory. Raise if another name reaches that memory."""
        arrays = trace.first.on_host | trace.first.on_device
        array = arrays.get(written.id)
        others = [(x, x.argument) for x in arguments if x.argument and x.argument != written]
        trace.may_be_skipped &= not (others or self._named)
        for path, named in self._named:
            if _overlap(array, named):
                raise TraceError(
                    f"The pipeline changes {written.name} ({user_line()}), and can also read "
                    f"that memory through {path}, which would not show the change.\n"
                    f"Pass what it needs of {path} as an argument of its own, or pass a copy."
                )
        return [storage for storage, value in others if _overlap(array, arrays.get(value.id))]

    @functools.cached_property
    def _named(self) -> list[tuple[str, Any]]:
        """The arrays that the function or its kernels can read besides its array arguments."""
        return _arrays_in(pipeline_state(self._roots, lambda _: False))


def _arrays_in(state: State) -> list[tuple[str, Any]]:
    return [(path, entry.value) for (_, path), entry in state.arrays.items()]


def _overlap(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return False
    if is_on_device(one) or is_on_device(other):
        return one is other
    return overlap(footprint(one), footprint(other))
