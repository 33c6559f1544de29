"""The files of `--report`, which are checked before any work is done."""

from collections.abc import Iterable
from pathlib import Path

from residency.core.errors import OptionError
from residency.report.pictures.page import Displayable, checked
from residency.report.run import Run

#: A page and a trace both name their generator near their start.
_MARK, _START = b'"Residency ', 256


def report_paths(command: str, names: Iterable[str], *, force: bool) -> list[Path]:
    """They are absolute, since a script may change folder. An earlier report may be replaced."""
    paths = [
        Path.cwd() / checked(name, (Run if command == "run" else Displayable)._SUFFIXES)
        for name in names
    ]
    for path in (path for path in paths if path.exists() and not force):
        with path.open("rb") as file:
            start = file.read(_START)
        if start and _MARK not in start:
            raise OptionError(f"{path} exists, and is no report.\nRemove it, or give another name.")
    return paths
