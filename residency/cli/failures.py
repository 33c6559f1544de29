"""How the command ends when it fails or is stopped."""

from __future__ import annotations

import os
import signal
import sysconfig
import threading
import traceback
from typing import Any, Self

from residency.core.errors import ResidencyError
from residency.core.lines import is_in_package
from residency.io.regions import is_from_storage


class Signals:
    """Being told to end acts like Ctrl-C, so that work stops and outputs are removed."""

    def __init__(self) -> None:
        self.received: int = signal.SIGINT
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before[signal.SIGINT] = signal.signal(signal.SIGINT, self._interrupt)
            for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
                if signal.getsignal(number) is signal.SIG_DFL:
                    self._before[number] = signal.signal(number, self._end)
        return self

    def __exit__(self, *failure: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _interrupt(self, number: int, frame: object) -> None:
        if self.received != number or self._before[number] is not signal.SIG_IGN:
            raise KeyboardInterrupt

    def _end(self, number: int, frame: object) -> None:
        self.received = number
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        signal.raise_signal(signal.SIGINT)


def described(error: BaseException) -> str:
    """The error, and the line of the user's code behind it, in place of a traceback."""
    notes = list(getattr(error, "__notes__", ()))
    if isinstance(error, KeyboardInterrupt):
        return "\n".join(["Interrupted.", *notes])
    if isinstance(error, ResidencyError):
        return "\n".join([str(error), *notes])
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    lines = [f"{type(error).__name__}: {error}", *notes]
    libraries = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if os.path.isfile(frame.filename)
        and not (is_in_package(frame.filename) or frame.filename.startswith(libraries))
    ]
    if frames:
        lines.insert(1, f"At {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}")
    if not (is_from_storage(error) or isinstance(error, OSError)):
        lines.append("Add --traceback to see every call.")
    return "\n".join(lines)
