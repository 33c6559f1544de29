"""What a kernel or pipeline call means at this moment: record it, plan it, or just run it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from residency.graph.symbolic import Tracer

IN_KERNEL: Literal["in a kernel"] = "in a kernel"

#: The tracer of the pipeline being traced, `IN_KERNEL` while a run calls a kernel, a function that
#: takes over each kernel call while a pipeline is verified, or None.
active: ContextVar[Tracer | Literal["in a kernel"] | Callable[..., Any] | None] = ContextVar(
    "active", default=None
)

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LAYERS = (
    os.path.dirname(__file__),
    os.path.join(_PACKAGE, "ndimage"),
    os.path.join(_PACKAGE, "pipelines", "verify"),
)


def user_frame() -> FrameType:
    """The innermost frame outside the code that a kernel call passes through."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LAYERS):
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
