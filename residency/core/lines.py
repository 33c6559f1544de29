"""Which line of the user's Python is behind what a thread is doing."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from types import FrameType

from residency.core.copies import Line

PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_INSTALLED = ("site-packages", "dist-packages")


def is_in_package(path: str) -> bool:
    return path.startswith(PACKAGE)


def users_line(frame: FrameType | None) -> Line | None:
    """The innermost that is in no installed library."""
    while frame is not None:
        if file := _users_file(frame.f_code.co_filename):
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return None


def callers_depth() -> int:
    """The `stacklevel` at which a warning from the caller points outside this package."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and is_in_package(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return depth


@functools.lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to an installed library or to this package."""
    folders = (PACKAGE, *map(sysconfig.get_path, ("stdlib", "scripts")))
    is_library = path.startswith(("<frozen", *(os.path.join(each, "") for each in folders)))
    return is_library or any(part in _INSTALLED for part in path.split(os.sep))


@functools.lru_cache(maxsize=4096)
def _users_file(path: str) -> str | None:
    if is_installed(path):
        return None
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path
