"""Single copies and page migrations, as an audit sees them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from residency.core.units import KIB

Way = Literal["up", "down", "within"]
PageEventKind = Literal["CPU fault", "GPU fault", "up", "down", "thrashing"]
Advice = Literal[
    "read-mostly", "preferred on the GPU", "preferred on the CPU", "accessed by the GPU"
]

#: Starting a smaller copy takes several times as long as moving its bytes.
TINY_BYTES = 64 * KIB


class Line(NamedTuple):
    """A line of Python."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" if self.number else self.file


UNKNOWN_LINE = Line("an unknown line", 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Copy:
    direction: Way
    """Host to device, device to host, or "within" and between devices."""
    nbytes: int
    seconds: float
    pinned: bool
    """False if one end is pageable host memory."""
    line: Line
    kernel: str | None = None
    """The kernel of a pipeline that made it, unknown to the plan."""
    digest: bytes | None = field(default=None, repr=False)
    """Equal for copies of equal data. None if the data was not seen."""


class PageEvent(NamedTuple):
    kind: PageEventKind
    address: int
    amount: int
    """How many faults, or else bytes."""
    seconds: float = 0.0


@dataclass(slots=True)
class CopyLog:
    """What one audit has seen, in the order of the calls."""

    line: Line = UNKNOWN_LINE
    """The line to blame when no other is known."""
    copies: list[Copy] = field(default_factory=list)
    page_events: list[PageEvent] = field(default_factory=list)
    counts_pages: bool = False
    lost: int = 0
    """Records that could not be kept."""


#: Set for the work of a run that is audited.
copy_log: ContextVar[CopyLog | None] = ContextVar("copy_log", default=None)
#: Set while a run calls a kernel, or one of NumPy's operations.
running_kernel: ContextVar[str | None] = ContextVar("running_kernel", default=None)
#: The logs of all audits that are listening to a real GPU.
open_logs: list[CopyLog] = []


@contextlib.contextmanager
def unaudited() -> Iterator[None]:
    """For a check or a trial. Like a sample's, its copies and warnings are no part of the run."""
    audited = copy_log.set(None)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        copy_log.reset(audited)


def is_audited() -> bool:
    return bool(open_logs) or copy_log.get() is not None
