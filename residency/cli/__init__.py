"""The `residency` command."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from residency.cli.audit import run_audit
from residency.cli.calibrate import run_calibrate
from residency.cli.commands import carry_out
from residency.cli.demo import run_demo
from residency.cli.failures import Signals, described
from residency.cli.parser import parse
from residency.cli.records import VERSION
from residency.cli.reports import report_paths
from residency.core.errors import OptionError
from residency.core.words import printable


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = parse(argv)
    except SystemExit as error:
        if error.code and "--json" in argv:
            _print_failure(argv[0], OptionError, "The command is malformed. See its --help.")
        raise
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
        print("residency:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
        if arguments.json:
            _print_failure(arguments.command, type(error), text)
        if isinstance(error, KeyboardInterrupt):
            return 128 + signals.received
        return 2 if isinstance(error, OptionError) else 1


def _dispatch(arguments: Namespace) -> int:
    command, force = arguments.command, getattr(arguments, "force", False)
    if command == "calibrate":
        run_calibrate(arguments.device)
        return 0
    reports = report_paths(command, arguments.report, force=force)
    with _output_diverted() if arguments.json else contextlib.nullcontext():
        if command == "demo":
            outcome = run_demo(arguments.device, arguments.size)
        elif command == "audit":
            outcome = run_audit(arguments.script, arguments.words)
        else:
            outcome = carry_out(arguments)
    record = {"format": VERSION, "command": command, **outcome.record}
    print(json.dumps(record, indent=2) if arguments.json else outcome.text, flush=True)
    for path in reports:
        assert outcome.shown is not None
        outcome.shown.save(path)
    if outcome.fault:
        print(f"residency: {printable(outcome.fault)}", file=sys.stderr)
    return 1 if outcome.fault else 0


@contextlib.contextmanager
def _output_diverted() -> Iterator[None]:
    """What the user's code prints, or the programs that it starts, must not end up in the JSON."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _print_failure(command: str, kind: type, text: str) -> None:
    failure = {"type": kind.__name__, "message": text}
    print(json.dumps({"format": VERSION, "command": command, "error": failure}))
