"""What a run keeps on one worker's device between tasks.

A shelf is the result of a task, so Dask frees it when the run ends, fails or is cancelled. Pickling
it sends only its name. If Dask moves or spills it, nothing crosses the link unseen: the arrays are
dropped, and computed again.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from residency.core.locks import lasting_lock
from residency.devices.protocol import DeviceArray
from residency.planner.phases import Tap

#: The share of the device's room that may be kept. The rest is for chunks.
KEPT_SHARE = 3 / 4

_shelves: weakref.WeakValueDictionary[str, Shelf] = weakref.WeakValueDictionary()
_lock = lasting_lock()


def shelf_for(run: str | None) -> Shelf:
    """Without a name, it is a new one."""
    run = run or uuid.uuid4().hex
    with _lock:
        return _shelves.setdefault(run, Shelf(run))


class Shelf:
    """The device's lock guards it."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: dict[tuple[Tap, int], tuple[range, DeviceArray]] = {}

    def __reduce__(self) -> tuple[Callable[[str], Shelf], tuple[Any, ...]]:
        return shelf_for, (self._run,)

    @property
    def nbytes(self) -> int:
        return sum(tap.spec(held).nbytes for (tap, _), (held, _) in self._held.items())

    def has(self, tap: Tap, slab: int, wanted: range) -> bool:
        held, _ = self._held.get(_key(tap, slab), (range(0), None))
        return held.start <= wanted.start < wanted.stop <= held.stop

    def get(self, tap: Tap, slab: int) -> tuple[range, DeviceArray]:
        return self._held[_key(tap, slab)]

    def put(self, tap: Tap, slab: int, held: range, array: DeviceArray) -> None:
        self._held[_key(tap, slab)] = held, array

    def drop(self, tap: Tap, slab: int) -> None:
        self._held.pop(_key(tap, slab), None)

    def clear(self) -> None:
        self._held = {}


def _key(tap: Tap, slab: int) -> tuple[Tap, int]:
    """All slabs share a value that is not cut."""
    return tap, -1 if tap.axis is None else slab
