"""Stopping a run's tasks on a worker. Dask only forgets a cancelled task, and lets it run on."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from residency.core.locks import lasting_lock
from residency.graph.context import stopping
from residency.pipelines.cluster.shelves import shelf_for
from residency.runtime.threads import CancelledError

#: A task may arrive after its shift has been stopped, so that is remembered for a while.
_REMEMBERED = 1024
_POLL_SECONDS = 0.002


@dataclass
class _Shift:
    """The tasks that a client submitted together."""

    stop: threading.Event = field(default_factory=threading.Event)
    running: int = 0


_shifts: dict[str, _Shift] = {}
_lock = lasting_lock()


@contextlib.contextmanager
def during(name: str) -> Iterator[None]:
    with _lock:
        shift = _named(name)
        if shift.stop.is_set():
            raise CancelledError
        shift.running += 1
    before = stopping.set(shift.stop)
    try:
        yield
    finally:
        stopping.reset(before)
        with _lock:
            shift.running -= 1


async def stop(name: str, ended_run: str | None) -> None:
    """Once it returns, nothing more is written, and a run that has ended holds no memory."""
    with _lock:
        shift = _named(name)
        shift.stop.set()
    while shift.running:
        await asyncio.sleep(_POLL_SECONDS)
    if ended_run is not None:
        shelf_for(ended_run).clear()


def _named(name: str) -> _Shift:
    if name not in _shifts:
        for old in [old for old in list(_shifts)[:-_REMEMBERED] if not _shifts[old].running]:
            del _shifts[old]
    return _shifts.setdefault(name, _Shift())
