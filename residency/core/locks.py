"""The locks that outlast a call, and releasing those that Ctrl-C has left held.

An interrupt can land between taking a lock and arranging its release. On Python 3.14 that is so
even for `with lock:`. Every later call would then hang.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_lasting: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


def lasting_lock() -> threading.RLock:
    _lasting.add(lock := threading.RLock())
    return lock


def releasing_locks(function: Callable[P, T]) -> Callable[P, T]:
    """For an entry point: if it is interrupted, this thread is left holding none of those locks."""

    @functools.wraps(function)
    def entry_point(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            for lock in list(_lasting):
                with contextlib.suppress(RuntimeError):  # Only its owner can release one.
                    while True:
                        lock.release()
            raise

    return entry_point
