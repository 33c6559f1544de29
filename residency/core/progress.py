"""A progress bar that any thread may advance."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, Literal

from residency.core.words import printable

Progress = bool | Literal["auto"]

#: With "auto", shorter work shows no bar.
_LONG_SECONDS = 1.0


@functools.cache
def _tqdm() -> Any:
    from tqdm.auto import tqdm

    # Left alone, it would start a thread that never ends, and make a lock shared between processes.
    kind: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})
    kind.set_lock(threading.RLock())
    return kind


def _has_no_width() -> bool:
    """A terminal that a program made may claim that, and tqdm would show nothing in it."""
    return os.isatty(2) and not os.get_terminal_size(2).columns


class Bar:
    """It appears once it knows what to expect."""

    def __init__(self, title: str, progress: Progress, *, unit: str = "B") -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        self._start = functools.partial(
            _tqdm(),
            desc=printable(title),
            unit=unit,
            unit_scale=unit == "B",
            unit_divisor=1024,
            miniters=1,
            smoothing=0.1,
            **({"ncols": 80, "nrows": 24} if _has_no_width() else {"dynamic_ncols": True}),
            delay=0 if progress is True else _LONG_SECONDS,
            disable=False if progress is True else None,
        )

    def expect(self, left: int | None, *, more: bool = False) -> None:
        """Set how much is still to come, or with `more`, add to that."""
        with self._lock:
            if self._bar is None:
                self._bar = self._start(total=left)
            elif left is not None:
                self._bar.total = ((self._bar.total or 0) if more else self._bar.n) + left

    def advance(self, done: int) -> None:
        with self._lock:
            self._bar.update(done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
