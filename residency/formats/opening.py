"""What the readers of all formats share."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from residency.formats.locations import FileError
from residency.storage.scratch import ScratchFolder
from residency.storage.suitability import objection_to_dtype


class Opening(ExitStack):
    """The input files of one command, which it closes at the end."""

    def __init__(self, scratch: str | None, *, reads: bool) -> None:
        super().__init__()
        self.scratch = ScratchFolder(scratch)
        self.callback(self.scratch.close)
        self.reads = reads
        """False if only shapes and dtypes are wanted."""


def check_dtype(location: object, dtype: np.dtype[Any]) -> None:
    if fault := objection_to_dtype("", dtype):
        pickled = " Its contents were not loaded, since that would unpickle them." * dtype.hasobject
        raise FileError(
            f"{location} {fault.splitlines()[0]}{pickled}\nSave its numbers as a plain array."
        )
