"""Holding off Python's garbage collector, from any number of threads."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

from residency.core.locks import lasting_lock

_lock = lasting_lock()
_pauses: list[bool] = []
"""One for each pause under way: whether the collector was on before them all."""
_collecting: set[int] = set()
_thread = threading.local()


def _note(phase: str, info: object) -> None:
    (_collecting.add if phase == "start" else _collecting.discard)(threading.get_ident())


def watch_collections() -> None:
    """From now on, a pause also waits for a collection that another thread has begun."""
    if _note not in gc.callbacks:
        gc.callbacks.append(_note)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """One inside another waits for nothing, since its thread may hold what a finalizer needs."""
    is_outermost = not getattr(_thread, "is_pausing", False)
    with _lock:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        _thread.is_pausing = True
        while is_outermost and _collecting - {threading.get_ident()}:
            time.sleep(1e-4)
        yield
    finally:
        _thread.is_pausing = not is_outermost
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()
