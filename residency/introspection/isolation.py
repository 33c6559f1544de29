"""Calling a kernel so that the buffers it keeps reach no result, and no other thread.

A kernel may return, or work in, an array that it uses again on its next call. Such a result is
copied, and such a kernel is called by one thread at a time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from residency.core.caches import Cache
from residency.core.forks import in_forked_children
from residency.core.locks import lasting_lock
from residency.core.namespaces import is_cupy, is_on_device
from residency.core.trees import is_among, leaves, map_leaves
from residency.introspection.state import State


class _Usage:
    """What this process has seen of one kernel."""

    def __init__(self) -> None:
        self.lock = lasting_lock()
        self.keeps_buffers: bool | None = None
        """None until its first call has ended."""


_usages: Cache[str, _Usage] = Cache(4096)
_running: set[object] = set()
_latest = [object()]
in_forked_children(_usages.clear)
in_forked_children(_running.clear)


def activity() -> object:
    """It differs between two moments if any kernel ran between them."""
    return object() if _running else _latest[0]


def call_isolated(
    kernel: str, state: Callable[..., State], call: Callable[[], Any], inputs: Sequence[Any]
) -> Any:
    """`kernel` identifies the kernel, and `state` gives its captured state."""
    _running.add(mark := object())
    try:
        return _call(kernel, state, call, inputs)
    finally:
        _latest[0] = mark
        _running.discard(mark)


def _call(
    kernel: str, state: Callable[..., State], call: Callable[[], Any], inputs: Sequence[Any]
) -> Any:
    if (usage := _usages.get(kernel)) is None:
        usage = _usages.setdefault(kernel, _Usage())
    if usage.keeps_buffers is None and not state(contents=False).is_mutable:
        usage.keeps_buffers = False
    if usage.keeps_buffers is not False:
        with usage.lock:
            if usage.keeps_buffers in (None, True):  # Another thread may have found out.
                return _in_turn(usage, state, call, inputs)
    result, is_kept = _counted(call, inputs)
    if is_kept:
        usage.keeps_buffers = True
    return _copied(result) if is_kept else result


def _in_turn(
    usage: _Usage, state: Callable[..., State], call: Callable[[], Any], inputs: Sequence[Any]
) -> Any:
    before = None if usage.keeps_buffers else state(contents=True).arrays
    result, is_kept = _counted(call, inputs)
    if before is not None:
        after = state(contents=True).arrays.items()
        changed = (key not in before or entry.differs_from(before[key]) for key, entry in after)
        usage.keeps_buffers = is_kept or any(changed)
    if usage.keeps_buffers:
        result = _copied(result)
        if any(map(is_cupy, leaves(result))):  # The next call may be on another stream.
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    return result


def _counted(call: Callable[[], Any], inputs: Sequence[Any]) -> tuple[Any, bool]:
    """The result, and whether anything else refers to the memory of an array in it."""
    result, counts = _references(call, inputs)
    return result, any(count > _ALONE[is_base] for is_base, count in counts)


def _references(
    call: Callable[[], Any], inputs: Sequence[Any]
) -> tuple[Any, list[tuple[int, int]]]:
    """The result, and the references to its arrays (0) and to those that they are views of (1)."""
    result = map_leaves(lambda leaf: leaf, call())  # The kernel may keep the tuple.
    given = [*inputs, *(x.base for x in inputs if getattr(x, "base", None) is not None)]
    counts = []
    for array in leaves(result):
        if _is_array(array) and not is_among(array, given):
            counts.append((0, sys.getrefcount(array)))
            if (base := getattr(array, "base", None)) is not None and not is_among(base, given):
                views = sum(getattr(x, "base", None) is base for x in leaves(result))
                counts.append((1, sys.getrefcount(base) - views))
    return result, counts


def _copied(result: Any) -> Any:
    return map_leaves(lambda leaf: leaf.copy() if _is_array(leaf) else leaf, result)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or is_on_device(leaf)


#: The counts for a view of a new array. They differ between versions of Python.
_ALONE = dict(_references(lambda: np.empty(2)[1:], ())[1])
