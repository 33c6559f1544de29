"""What a kernel or pipeline call means at this moment: record it, plan it, or just run it."""

from __future__ import annotations

import functools
import os
import sys
from contextvars import Context, ContextVar, copy_context
from threading import Event
from typing import Literal

from residency.core.lines import PACKAGE, is_in_package

IN_KERNEL: Literal["in a kernel"] = "in a kernel"

#: The tracer of the pipeline being traced, `IN_KERNEL` while a run calls a kernel, a function that
#: takes over each kernel call while a pipeline is verified, or None.
active: ContextVar[object] = ContextVar("active", default=None)
#: Once it is set, the runs that started in this context stop.
stopping: ContextVar[Event | None] = ContextVar("stopping", default=None)

_COMMAND = os.path.join(PACKAGE, "cli")


def context_with(activity: object) -> Context:
    """A copy of this context in which `activity` is active. Not even Ctrl-C can make it leak."""
    context = copy_context()
    context.run(active.set, activity)
    return context


def user_line() -> str:
    """The file and line of the innermost call from outside the library. The command is a user."""
    frame = sys._getframe(1)
    while (name := _users_file(frame.f_code.co_filename)) is None and frame.f_back:
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}"


def users_package() -> str:
    """The top-level package of the innermost call from outside the library."""
    frame = sys._getframe(1)
    while is_in_package(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _users_file(path: str) -> str | None:
    is_ours = is_in_package(path) and not path.startswith(_COMMAND)
    return None if is_ours else os.path.basename(path)
