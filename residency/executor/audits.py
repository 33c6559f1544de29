"""Auditing any code, and guarding a run against copies that its plan does not have."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Iterator

from residency.core.copies import UNKNOWN_LINE, CopyLog
from residency.core.errors import HiddenCopyWarning
from residency.core.lines import callers_depth, users_line
from residency.core.words import printable
from residency.executor.call import Call
from residency.measure.cupti import listening
from residency.report.audit import Audit

_REMEDY = (
    "Keep a kernel's arrays on their side: use rs.xp(x), pass constants as arguments, and declare "
    'work on the host as a kernel with where="cpu".'
)


@contextlib.contextmanager
def audit() -> Iterator[Audit]:
    """Count every copy that this process makes in the block, with any CUDA library.

    It needs the extra "audit". Read the `Audit` after the block.
    """
    found, log, seconds = Audit(), CopyLog(), 0.0
    try:
        with listening(log, hears_all=True) as listener:
            started = time.perf_counter()
            try:
                yield found
            finally:
                seconds = max(time.perf_counter() - started - listener.seconds_lost(), 0.0)
    finally:
        found._end(log, seconds)


def new_log() -> CopyLog:
    return CopyLog(users_line(sys._getframe()) or UNKNOWN_LINE)


def guarded(call: Call, log: CopyLog) -> contextlib.AbstractContextManager[object]:
    """Fill in the log of a run's copies. The simulated device does so by itself."""
    machine = call.machine
    is_real = machine.gpu is not None and not machine.gpu.modelled and not machine.missing
    is_heard = is_real and call.options.strategy != "cpu"
    return listening(log, hears_all=False) if is_heard else contextlib.nullcontext()


def warn_of_faults(name: str, found: Audit | None) -> None:
    if found is not None and (faults := found._faults()):
        lines = [
            f"{name} does not copy as it was planned to.",
            *faults,
            _REMEDY * bool(found.hidden),
        ]
        text = "\n".join(map(printable, filter(None, lines)))
        warnings.warn(text, HiddenCopyWarning, stacklevel=callers_depth())
