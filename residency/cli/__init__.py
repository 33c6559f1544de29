"""The `residency` command."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from residency.cli.calibrate import run_calibrate
from residency.cli.commands import carry_out
from residency.cli.demo import run_demo
from residency.cli.failures import Signals, described
from residency.cli.parser import parse
from residency.cli.records import VERSION
from residency.core.errors import OptionError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    signals = Signals()
    try:
        with signals:
            return _dispatch(arguments)
    except BrokenPipeError:  # As in `residency plan ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if arguments.traceback:
            raise
        text = described(error)
        print(f"residency: {text}", file=sys.stderr)
        if arguments.json:
            failure = {"type": type(error).__name__, "message": text}
            print(json.dumps({"format": VERSION, "command": arguments.command, "error": failure}))
        if isinstance(error, KeyboardInterrupt):
            return 128 + signals.received
        return 2 if isinstance(error, OptionError) else 1


def _dispatch(arguments: Namespace) -> int:
    if arguments.command == "calibrate":
        run_calibrate(arguments.device)
    elif arguments.command == "demo":
        run_demo(arguments.device, arguments.size)
    else:
        # What the user's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            outcome = carry_out(arguments)
        record = {"format": VERSION, "command": arguments.command, **outcome.record}
        print(json.dumps(record, indent=2) if arguments.json else outcome.text, flush=True)
        if outcome.fault:
            print(f"residency: {outcome.fault}", file=sys.stderr)
            return 1
    return 0
