"""Stopping a run's tasks on a worker. Dask only forgets a cancelled task, and lets it run on."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from residency.core.context import stopping
from residency.core.locks import lasting_lock
from residency.distributed.slab_cache import cache_for
from residency.runtime.threads import CancelledError

#: A task may arrive after its scope has been stopped, so that is remembered for a while.
_REMEMBERED = 1024
_POLL_SECONDS = 0.002


@dataclass
class _TaskScope:
    """The tasks that a client submitted together."""

    stop: threading.Event = field(default_factory=threading.Event)
    running: int = 0


_scopes: dict[str, _TaskScope] = {}
_lock = lasting_lock()


@contextlib.contextmanager
def during(name: str) -> Iterator[None]:
    with _lock:
        scope = _named(name)
        if scope.stop.is_set():
            raise CancelledError
        scope.running += 1
    before = stopping.set(scope.stop)
    try:
        yield
    finally:
        stopping.reset(before)
        with _lock:
            scope.running -= 1


async def stop(name: str, ended_run: str | None) -> None:
    """Once it returns, nothing more is written, and a run that has ended holds no memory."""
    with _lock:
        scope = _named(name)
        scope.stop.set()
    while scope.running:
        await asyncio.sleep(_POLL_SECONDS)
    if ended_run is not None:
        cache_for(ended_run).buffers.clear()


def _named(name: str) -> _TaskScope:
    if name not in _scopes:
        for old in [old for old in list(_scopes)[:-_REMEMBERED] if not _scopes[old].running]:
            del _scopes[old]
    return _scopes.setdefault(name, _TaskScope())
