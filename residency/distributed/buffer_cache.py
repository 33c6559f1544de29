"""What a run keeps on one worker's device between tasks.

A buffer cache is the result of a task, so Dask frees it when the run ends, fails or is cancelled.
Pickling it sends only its name. If Dask moves or spills it, nothing crosses the link unseen: the
arrays are dropped, and computed again.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from residency.core.locks import lasting_lock
from residency.devices.protocol import DeviceArray
from residency.planner.schedule import Access

#: The share of the device's room that may be kept. The rest is for chunks.
KEPT_SHARE = 3 / 4

_caches: weakref.WeakValueDictionary[str, BufferCache] = weakref.WeakValueDictionary()
_lock = lasting_lock()


def cache_for(run: str | None) -> BufferCache:
    """Without a name, it is a new one."""
    run = run or uuid.uuid4().hex
    with _lock:
        return _caches.setdefault(run, BufferCache(run))


class BufferCache:
    """The device's lock guards it."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: dict[tuple[Access, int], tuple[range, DeviceArray]] = {}

    def __reduce__(self) -> tuple[Callable[[str], BufferCache], tuple[Any, ...]]:
        return cache_for, (self._run,)

    @property
    def nbytes(self) -> int:
        return sum(access.spec(len(held)).nbytes for (access, _), (held, _) in self._held.items())

    def has(self, access: Access, slab: int, wanted: range) -> bool:
        held, _ = self._held.get(_key(access, slab), (range(0), None))
        return held.start <= wanted.start < wanted.stop <= held.stop

    def get(self, access: Access, slab: int) -> tuple[range, DeviceArray]:
        return self._held[_key(access, slab)]

    def put(self, access: Access, slab: int, held: range, array: DeviceArray) -> None:
        self._held[_key(access, slab)] = held, array

    def drop(self, access: Access, slab: int) -> None:
        self._held.pop(_key(access, slab), None)

    def clear(self) -> None:
        self._held = {}


def _key(access: Access, slab: int) -> tuple[Access, int]:
    """All slabs share a value that is not cut."""
    return access, -1 if access.axis is None else slab
