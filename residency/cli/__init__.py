"""The `residency` command."""

import argparse
import sys
from collections.abc import Sequence

from residency.cli.calibrate import run_calibrate
from residency.cli.demo import run_demo
from residency.core.errors import OptionError, ResidencyError
from residency.core.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="residency", description="Keep data on the GPU, and count what crosses the link."
    )
    parser.add_argument("--version", action="version", version=f"residency {VERSION}")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")
    about = "compare the strategies on a pipeline of five kernels"
    demo = commands.add_parser("demo", help=about, description=f"{about.capitalize()}.")
    demo.add_argument(
        "--device", default="auto", help="auto (the default), cuda, cuda:N or simulated"
    )
    demo.add_argument("--size", help="the input's size, such as 256MiB; by default, to suit")
    about = "measure the link, the GPU and the host, and keep the figures for planning"
    calibrate = commands.add_parser("calibrate", help=about, description=f"M{about[1:]}.")
    calibrate.add_argument("--device", default="auto", help="auto (the default), cuda or cuda:N")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "calibrate":
            run_calibrate(arguments.device)
        else:
            run_demo(arguments.device, arguments.size)
    except (ResidencyError, MemoryError) as error:
        print(f"residency: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
