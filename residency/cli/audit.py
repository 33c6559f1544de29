"""`residency audit`: run a script as Python would, and count its copies."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence

from residency.cli import records
from residency.cli.commands import CommandResult
from residency.core.errors import OptionError
from residency.executor.audits import audit


def run_audit(script: str, words: Sequence[str]) -> CommandResult:
    path = os.path.expanduser(script)
    if not os.path.isfile(path):
        raise OptionError(
            f"{path} is not a file that exists.\n"
            "Name a Python script, as in: residency audit train.py"
        )
    argv, search = sys.argv, sys.path.copy()
    sys.argv = [path, *words]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        with audit() as found:
            before = set(threading.enumerate())
            ending = _run(path)
            # Python waits for these before it ends. A pool's threads end only at that point.
            for thread in set(threading.enumerate()) - before:
                if not (thread.daemon or _is_of_a_pool(thread) or ending):
                    thread.join()
    finally:
        sys.argv, sys.path[:] = argv, search
    fault = ending and f"{path} {ending}. The audit covers it up to there."
    return CommandResult(
        str(found), records.of_audit(found) | {"fault": fault or None}, fault, found
    )


def _run(path: str) -> str:
    """How it ended, if not well."""
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as error:
        if error.code not in (None, 0):
            return f"exited with {error.code!r}"
    except KeyboardInterrupt:
        return "was interrupted"
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"raised {type(error).__name__}"
    return ""


def _is_of_a_pool(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith("concurrent.")
