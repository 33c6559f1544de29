"""Refusing a pipeline that changes what a kernel reads, between its call and its run.

Kernels run once the pipeline's function has returned. So each call's captured state is noted, and
must be the same at the end.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.core.errors import TraceError
from residency.core.namespaces import is_on_device
from residency.core.trees import is_among
from residency.introspection.closures import are_alike, are_equal
from residency.introspection.isolation import activity
from residency.introspection.purity import is_pure, pipeline_state
from residency.introspection.state import State, last_name
from residency.ir.calls import Body
from residency.ops.functions import is_traced

#: They change nothing that a kernel reads.
_ONLY_OUTPUT = (print, isinstance, str, repr, time.time, time.perf_counter, time.monotonic)


@dataclass(slots=True)
class _Noted:
    kernel: str
    body: Body
    state: State
    activity: object


class StateCheck:
    """Remembers what kernels could see when they were called."""

    def __init__(self, pipeline: Sequence[Any]) -> None:
        """`pipeline` has the function and its arguments."""
        self._pipeline = pipeline
        self._noted: list[_Noted] = []
        self._states: dict[int, State] = {}
        self.is_watching = False
        """Whether the function could change a kernel's state with no assignment."""
        self.may_be_skipped = True
        """False once a kernel reads what every call must look at again."""

    def note(self, kernel: str, body: Body, state: State) -> None:
        if id(state) in self._states:
            return
        for path in state.per_thread:
            raise TraceError(
                f"{kernel} reads {path}, which belongs to one thread, and kernels run on several."
                f"\nPass {path} to the kernel as an argument."
            )
        self.may_be_skipped &= not state.has_thread_local
        if state.is_mutable and not self._may_change(state):
            return
        self.is_watching |= state.is_mutable
        state = body.state(contents=True) if state.arrays else state
        if state.has_contents and self._noted and _is_same_call(latest := self._noted[-1], body):
            self._compare(latest, state)
        else:
            self._noted.append(_Noted(kernel, body, state, activity()))
            self._states[id(state)] = state

    def check(self) -> None:
        for noted in self._noted:
            if noted.state.has_contents or not noted.state.holds():
                self._compare(noted, noted.body.state(contents=True))

    def restart(self) -> None:
        """At a graph break, where the kernels so far run."""
        self.check()
        self._noted, self._states = [], {}

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """Accept what changes in the block: it is the doing of a kernel, on a sample."""
        self.check()
        try:
            yield
        finally:
            for noted in self._noted:
                noted.state, noted.activity = noted.body.state(contents=True), activity()

    def _compare(self, noted: _Noted, now: State) -> None:
        if now is noted.state or not self._may_change(now):
            return
        if now.assigned and activity() is not noted.activity:
            return  # The kernel keeps a count or a cache, and another thread has run it meanwhile.
        for path in map(_shown, noted.state.changes(now)):
            raise TraceError(
                f"The pipeline changes {path} after calling {noted.kernel}, which reads it. "
                "Kernels run once the pipeline's function has returned, so every call would "
                f"see the last value.\nPass {path} to the kernel as an argument."
            )

    def _may_change(self, state: State) -> bool:
        if "seed" in state.assigned or (named := self._named_arrays) is None:
            return True
        read = [entry.value for entry in state.arrays.values()]
        return any(_may_overlap(ours, theirs) for ours in named for theirs in read)

    @functools.cached_property
    def _named_arrays(self) -> list[Any] | None:
        """The arrays that the function names, if it can change nothing else."""
        named = []

        def is_harmless(thing: Any) -> bool:
            if type(thing) is np.ndarray or is_on_device(thing):
                named.append(thing)
                return True
            return (
                is_traced(thing)
                or isinstance(thing, logging.Logger)
                or is_among(thing, _ONLY_OUTPUT)
            )

        return named if is_pure(pipeline_state(self._pipeline, is_traced), is_harmless) else None


def later_check(kernels: Sequence[tuple[str, Body]]) -> Callable[[], None]:
    """For calls that run long after they were made: it raises if what they read has changed.

    They may have run meanwhile, so their own counters and caches do not count.
    """
    noted = [_Noted(name, body, body.state(contents=True), None) for name, body in kernels]

    def check() -> None:
        for each in noted:
            now = each.body.state(contents=True)
            grown = {key[1] for key, entry in now.items() if isinstance(entry.value, dict)}
            for path in each.state.changes(now):
                if path not in grown and last_name(path) not in now.assigned:
                    raise TraceError(
                        f"{_shown(path)} has changed since the call that made this Dask array, and "
                        f"{each.kernel} reads it.\nPass it to the kernel as an argument, or "
                        "compute the array before you change it."
                    )

    return check


def _shown(path: str) -> str:
    return re.sub(r"^its [\w ]+\.", "", path)


def _is_same_call(noted: _Noted, body: Body) -> bool:
    ours, theirs = (list(each.roots.values()) for each in (noted.body, body))
    return len(ours) == len(theirs) and all(
        are_alike(a, b) or are_equal([a], [b]) for a, b in zip(ours, theirs, strict=True)
    )


def _may_overlap(one: Any, other: Any) -> bool:
    if is_on_device(one) or is_on_device(other):
        return is_on_device(one) and is_on_device(other)
    return bool(np.may_share_memory(one, other))
