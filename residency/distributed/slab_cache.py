"""What a run keeps on one worker's device between tasks.

The cache is the result of a task, so Dask frees it when the run ends, fails or is cancelled.
Pickling it sends only its name. If Dask moves or spills it, nothing crosses the link unseen: the
arrays are dropped, and computed again.
"""

from __future__ import annotations

import uuid
import weakref
from typing import Any

from residency.core.buffer_cache import BufferCache
from residency.core.locks import lasting_lock
from residency.planner.schedule import Access

#: The share of the device's room that may be kept. The rest is for chunks.
KEPT_SHARE = 3 / 4

SlabKey = tuple[Access, int]

_caches: weakref.WeakValueDictionary[str, SlabCache] = weakref.WeakValueDictionary()
_lock = lasting_lock()


def cache_for(run: str | None) -> SlabCache:
    """Without a name, it is a new one."""
    run = run or uuid.uuid4().hex
    with _lock:
        return _caches.setdefault(run, SlabCache(run))


class SlabCache:
    """The device's lock guards it."""

    def __init__(self, run: str = "") -> None:
        self._run, self.buffers = run, BufferCache[SlabKey]()

    def __reduce__(self) -> tuple[Any, ...]:
        return cache_for, (self._run,)


def key_of(access: Access, slab: int) -> SlabKey:
    """All slabs share a value that is not cut."""
    return access, -1 if access.axis is None else slab
