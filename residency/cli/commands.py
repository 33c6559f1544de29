"""`run`, `plan`, `compare`, `verify` and `breakeven`, on a pipeline in a file."""

from __future__ import annotations

import contextlib
import re
import sys
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from residency.api.breakeven import breakeven
from residency.api.compare import compare
from residency.api.outputs import Written, keys_of, run_into
from residency.api.running import plan_of
from residency.api.verify import verify
from residency.cli import records
from residency.cli.connecting import connected
from residency.cli.inputs import CommandArguments
from residency.cli.loading import load
from residency.cli.outputs import Outputs
from residency.core.errors import OptionError
from residency.core.spec import Spec
from residency.core.trees import keyed_leaves
from residency.executor.call import Call
from residency.executor.options import Options
from residency.io.sources import FileSource
from residency.report.pictures.page import Displayable
from residency.report.text import sections, table
from residency.runtime.output_targets import is_number
from residency.trace.options import signature_of

_OPTIONS = ("strategy", "device", "memory_limit", "chunk_bytes", "host_limit", "scratch", "fuse")
#: The comma in 1,5GB is none of these, and is left to be refused.
_BETWEEN_SIZES = re.compile(r"(?<!\d),|(?<=\d{4}),|(?<=e\d),|,(?=\s|\d{4})")


class CommandResult(NamedTuple):
    text: str
    record: records.Record
    fault: str = ""
    shown: Displayable | None = None


def carry_out(arguments: Namespace) -> CommandResult:
    command, flags = arguments.command, vars(arguments)
    names = (*_OPTIONS, "audit", "prefetch", "progress", "rtol", "atol")
    given = {name: flags[name] for name in names if flags.get(name) is not None}
    Options().updated(given)  # Before the user's file is imported, which may be slow.
    pipeline = load(arguments.pipeline)
    given = {"progress": pipeline._options.progress or "auto", "output": "host"} | given
    if command == "run" and (arguments.report or pipeline._options.profile is None):
        given["profile"] = True
    pipeline = pipeline.options(**given)
    inputs = CommandArguments(
        pipeline._name, signature_of(pipeline._fn), arguments.inputs, arguments.param
    )
    options = pipeline._options
    outputs = Outputs(flags.get("output", ()), overwrite=flags.get("force") or options.overwrite)
    with contextlib.ExitStack() as stack:
        if arguments.scheduler is not None:
            client = connected(arguments.scheduler, quietly=not arguments.traceback)
            pipeline = pipeline.options(client=stack.enter_context(client))
        args, kwargs = inputs.opened(
            lambda location: stack.enter_context(
                FileSource(location, arguments.raw, options.scratch)
            )
        )
        call = pipeline._call(command, tuple(args), kwargs)
        if not call.arrays():
            raise OptionError(f"None of the inputs of {call.name} is an array.\nName a file.")
        for name, array in call.arrays() if command not in ("plan", "breakeven") else ():
            if isinstance(array, Spec):
                raise OptionError(f"{name} is {array}, with no data.\nName a file, or use plan.")
        try:
            if command == "run":
                return _run(call, outputs, is_saved=bool(arguments.output))
            return _report(command, call, flags.get("sizes"))
        except (TypeError, AttributeError) as error:
            for word in inputs.taken_as_text:
                error.add_note(f"{word} was taken as text, since it names no file.")
            raise


def _report(command: str, call: Call, sizes: str | None) -> CommandResult:
    if command == "plan":
        plan = plan_of(call)
        return CommandResult(str(plan), records.of_plan(plan), shown=plan)
    if command == "compare":
        comparison = compare(call)
        return CommandResult(str(comparison), records.of_comparison(comparison), shown=comparison)
    if command == "breakeven":
        sweep = breakeven(call, sizes and _BETWEEN_SIZES.split(sizes))
        return CommandResult(str(sweep), records.of_breakeven(sweep), shown=sweep)
    verify(call)
    return CommandResult(
        f"{call.title}\nEvery kernel agrees with its plain function.", {"passed": True}
    )


def _run(call: Call, outputs: Outputs, *, is_saved: bool) -> CommandResult:
    if not is_saved:
        print("residency: There is no -o, so the results are not saved.", file=sys.stderr)
    run = run_into(call, outputs, outputs.files)
    names = keys_of(run.result)
    results = [
        _result("/".join(names[p]) or "result", leaf) for p, leaf in keyed_leaves(run.result)
    ]
    rows = [[each["name"], *_shown(each)] for each in results]
    faults = [
        f"There was no array or number to write to {each}." for each in outputs.files.unused or ()
    ]
    if is_saved and (unsaved := [each["name"] for each in results if "type" in each]):
        faults.append(f"Not saved, being no array: {', '.join(unsaved)}.")
    fault = " ".join(faults)
    text = sections(str(run), table(rows) if rows else "")
    return CommandResult(text, records.of_run(run) | {"results": results}, fault, run)


def _result(name: str, leaf: Any) -> records.Record:
    record: records.Record = {"name": name, "file": None}
    if isinstance(leaf, Written):
        spec, record["file"] = leaf.spec, str(leaf)
    elif isinstance(leaf, Spec):
        spec = leaf
    elif isinstance(leaf, np.ndarray) or is_number(leaf):
        spec, record["value"] = Spec.of(np.asarray(leaf)), records.plain(leaf)
    else:
        record["value"] = records.plain(leaf)
        return record if isinstance(leaf, str | None) else record | {"type": type(leaf).__name__}
    return record | {"shape": list(spec.shape), "dtype": str(spec.dtype)}


def _shown(result: records.Record) -> list[str]:
    spec = str(Spec(result["shape"], result["dtype"])) if "shape" in result else ""
    if result["file"]:
        return [spec, f"written to {result['file']}"]
    return [spec, str(result.get("value", "not saved"))]
