"""What a kernel or pipeline call means at this moment: record it, plan it, or just run it."""

from __future__ import annotations

import bisect
import dis
import functools
import os
import sys
from contextvars import Context, ContextVar, copy_context
from threading import Event
from types import CodeType
from typing import Literal

import numpy as np

from residency.core.caches import Cache
from residency.core.lines import PACKAGE, is_in_package, is_installed

IN_KERNEL: Literal["in a kernel"] = "in a kernel"

#: The tracer of the pipeline being traced, `IN_KERNEL` while a run calls a kernel, a function that
#: takes over each kernel call while a pipeline is verified, or None.
active: ContextVar[object] = ContextVar("active", default=None)
#: Once it is set, the runs that started in this context stop.
stopping: ContextVar[Event | None] = ContextVar("stopping", default=None)
(_with_errstate := Context()).run(np.seterr)
#: Where NumPy keeps its `errstate`. While it holds one object, `np.geterr` need not be asked again.
ERRSTATE: ContextVar[object] = next(iter(_with_errstate))

_COMMAND = os.path.join(PACKAGE, "cli")
_TRACED_THROUGH = [f"{os.sep}{name}{os.sep}" for name in ("numpy", "xarray")]
_STORING = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")
#: By the id of the code, which the entry keeps alive, and the instruction.
_sites: Cache[tuple[int, int], tuple[CodeType, tuple[str, str]]] = Cache(8192)


def context_with(activity: object) -> Context:
    """A copy of this context in which `activity` is active. Not even Ctrl-C can make it leak."""
    context = copy_context()
    context.run(active.set, activity)
    return context


def user_line() -> str:
    """The file and line of the innermost call from outside the library. The command is a user."""
    return user_site()[0]


def user_site(own_frames: int = 1) -> tuple[str, str]:
    """That line, and the variable in which the user's code is about to store a result, if any.

    So many of the innermost frames are known to be the library's. Looking at a frame is slow.
    """
    frame = sys._getframe(own_frames + 1)
    while (file := _users_file(frame.f_code.co_filename)) is None and frame.f_back:
        frame = frame.f_back
    code, at = frame.f_code, frame.f_lasti
    if (known := _sites.get((id(code), at))) is None:
        offsets, names = ([], []) if is_installed(code.co_filename) else _stores(code)
        name = "".join(names[bisect.bisect(offsets, at) :][:1])
        known = _sites[id(code), at] = code, (f"{file}:{frame.f_lineno}", name)
    return known[1]


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> tuple[list[int], list[str]]:
    """Each instruction's offset, and the variable that it stores in."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    stored = (step.argval if step.opname.startswith(_STORING) else "" for step in steps)
    return [step.offset for step in steps], [x if type(x) is str else x[0] for x in stored]


def users_package() -> str:
    """The top-level package of the innermost call from outside the library."""
    frame = sys._getframe(1)
    while is_in_package(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _users_file(path: str) -> str | None:
    is_ours = is_in_package(path) and not path.startswith(_COMMAND)
    is_traced_through = is_installed(path) and any(each in path for each in _TRACED_THROUGH)
    return None if is_ours or is_traced_through else os.path.basename(path)
