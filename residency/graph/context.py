"""What a kernel or pipeline call means at this moment: record it, plan it, or just run it."""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from residency.graph.symbolic import Tracer

IN_KERNEL: Literal["in a kernel"] = "in a kernel"

#: The tracer of the pipeline being traced, `IN_KERNEL` while a run calls a kernel, or None.
active: ContextVar[Tracer | Literal["in a kernel"] | None] = ContextVar("active", default=None)

_LAYER = os.path.dirname(__file__)


def user_frame() -> FrameType:
    """The innermost frame outside this layer."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LAYER):
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
