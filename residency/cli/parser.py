"""The command's arguments, and its help."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any

from residency.core.version import VERSION

_INPUTS = """\
inputs:
  x.npy  x.npz:name  x.h5:/path  x.nc:/name  x.zarr        arrays, in order
  x.tif  x.fits  x.nii  x.mrc
  folder/  'scan/t_*.tif'  '["a.npy", "b.npy"]'            a stack of files
  dark=dark.npy                                            an array, by name
  sigma=1.5  mode=reflect  size=3,3                        plain parameters

Sizes are written as in 2GiB, "2 GB", 512M or 1e9.
The exit status is 0 for success, 2 for a mistake in the command, 130 after
Ctrl-C, and 1 for any other failure."""
_COMMANDS = {
    "run": (
        "run a pipeline on files, and write its results",
        "residency run clean.py:clean scan.h5:/frames dark.npy flat.npy -o clean.zarr",
        "residency run clean.py:clean frames/ dark=dark.tif sigma=2 -o clean.tif --force",
        "residency run split.py:split x.npy -o low=low.npy -o high=out.h5:/high",
        "residency run clean.py:smooth in.zarr -o out.zarr --scheduler tcp://head:8786",
    ),
    "plan": (
        "show what would run where, without reading any data",
        "residency plan clean.py:clean scan.h5:/frames dark.npy flat.npy",
        "residency plan clean.py:smooth 'float32[4096,2048,2048]' --memory-limit 8GiB",
    ),
    "compare": (
        "run a pipeline under every strategy, and tabulate the cost",
        "residency compare clean.py:smooth sample.npy --json",
        "residency compare clean.py:smooth sample.npy --report report.html",
    ),
    "verify": (
        "check each kernel's declaration, on a small input",
        "residency verify clean.py:smooth sample.npy --rtol 1e-4",
    ),
    "breakeven": (
        "find the size from which the GPU is faster",
        "residency breakeven clean.py:smooth sample.npy --sizes 1MiB,64MiB,1GiB",
    ),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Inputs may come between the flags. What follows the script of an audit is the script's."""
    parser, commands = _parsers()
    if argv and argv[0] in commands and argv[0] != "audit":
        command = commands[argv[0]]
        # Before Python 3.14, argparse takes -1e-3 and -1,2 for flags.
        command._negative_number_matcher = re.compile(r"-\.?\d")
        return command.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    raw = argparse.RawDescriptionHelpFormatter
    firsts = ["residency demo", *(lines[1] for lines in _COMMANDS.values())][:3]
    parser = argparse.ArgumentParser(
        prog="residency",
        description="Keep data on the GPU, and count what crosses the link.",
        epilog=f"{_examples(firsts)}\n\nEach command has its own --help.",
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"residency {VERSION}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, about: str, epilog: str | None = None) -> argparse.ArgumentParser:
        description = f"{about[0].upper()}{about[1:]}."
        own = commands.add_parser(
            name, help=about, description=description, epilog=epilog, formatter_class=raw
        )
        own.set_defaults(command=name, json=False, traceback=False, report=[])
        return own

    for name, (about, *examples) in _COMMANDS.items():
        _add_arguments(name, command(name, about, f"{_examples(examples)}\n\n{_INPUTS}"))
    about = "run a Python script, and count every copy that it makes with any CUDA library"
    audit = command(
        "audit", about, _examples(["residency audit --report audit.html train.py -n 3"])
    )
    audit.add_argument("script", metavar="SCRIPT.py")
    audit.add_argument("words", metavar="...", nargs=argparse.REMAINDER, help="its own arguments")
    _add_reporting("audit", audit)
    demo = command("demo", "compare the strategies on a pipeline of five kernels")
    demo.add_argument(
        "--device", default="auto", help="auto (the default), cuda, cuda:N or simulated"
    )
    demo.add_argument("--size", help="the input's size, such as 256MiB; by default, to suit")
    _add_report(demo)
    about = "measure the link, the GPU and the host, and keep the figures for planning"
    calibrate = command("calibrate", about)
    calibrate.add_argument("--device", default="auto", help="auto (the default), cuda or cuda:N")
    return parser, dict(commands.choices)


def _add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pipeline", metavar="FILE.py:PIPELINE", help="a Python file, and a pipeline in it")
    add("inputs", metavar="INPUT", nargs="*", help="its arguments: see below")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    about = "a plain parameter, even if it looks like a file"
    add("-p", "--param", metavar="NAME=VALUE", help=about, **repeated)
    add(
        "--raw", action="store_true", help="leave packed values packed, and fill values as they are"
    )
    if name == "run":
        about = "where to write the results, or with NAME=, one of them; may be repeated"
        add("-o", "--output", "--out", metavar="[NAME=]FILE", help=about, **repeated)
        add("-f", "--force", action="store_true", help="replace output that exists")
    if name == "breakeven":
        add("--sizes", help="the sizes to try, such as 1MiB,64MiB,1GiB")
    _add_reporting(name, parser)

    add = parser.add_argument_group("the pipeline's options").add_argument
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    add("--strategy", help="auto, naive, resident, streamed, cpu or unified")
    add("--device", help="auto, cuda, cuda:N or simulated")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, or its file, to run there")
    add("--memory-limit", metavar="SIZE", help="the device memory that a run may hold")
    add("--chunk-bytes", metavar="SIZE", help="the size of a chunk")
    add("--host-limit", metavar="SIZE", help="the host memory that a run may hold in whole arrays")
    add("--scratch", metavar="FOLDER", help="where to keep what does not fit in memory")
    add("--fuse", help="fuse elementwise work on the GPU", **switch)
    add("--audit", help="hold the run against the copies that really happen", **switch)
    add("--prefetch", help="with --strategy unified, tell the driver what comes next", **switch)
    add("--progress", help="show a bar; by default, on long runs in a terminal", **switch)
    if name == "verify":
        add("--rtol", type=float, help="the relative tolerance")
        add("--atol", type=float, help="the absolute tolerance")


def _add_reporting(name: str, parser: argparse.ArgumentParser) -> None:
    if name != "verify":
        _add_report(parser, ", or with .json, a trace for Perfetto" * (name == "run"))
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    about = "show Python's traceback after an error"
    parser.add_argument("--traceback", action="store_true", help=about)


def _add_report(parser: argparse.ArgumentParser, more: str = "") -> None:
    about = f"write a page with pictures, FILE.html{more}"
    parser.add_argument("--report", metavar="FILE", action="append", help=about)


def _examples(lines: Sequence[str]) -> str:
    return "\n  ".join(["examples:", *lines])
