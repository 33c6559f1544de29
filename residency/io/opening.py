"""What the readers of all formats share."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from residency.io.locations import FileError
from residency.io.scratch import ScratchFolder
from residency.io.suitability import objection_to_dtype


class OpenFiles(ExitStack):
    """The input files of one command, which it closes at the end."""

    def __init__(self, scratch: str | None, *, reads: bool) -> None:
        super().__init__()
        self.scratch = ScratchFolder(scratch)
        self.callback(self.scratch.close)
        self.reads = reads
        """False if only shapes and dtypes are wanted."""
        self.paths: set[Path] = set()
        self.holders: set[Path] = set()
        """The files and folders of which an input is only a part."""


def check_dtype(location: object, dtype: np.dtype[Any]) -> None:
    if fault := objection_to_dtype("", dtype):
        raise FileError(f"{location} {fault.splitlines()[0]}\nSave its numbers as a plain array.")
