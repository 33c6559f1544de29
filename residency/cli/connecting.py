"""The client for `--scheduler`."""

from __future__ import annotations

import importlib
import json
import logging
import os
import re
from typing import Any

from residency.core.errors import ClusterError, OptionError

_ADDRESS = re.compile(r"((tcp|tls|ucxx?|wss?)://)?[^/\s]+:\d+")
_EXAMPLE = "Give what `dask scheduler` prints, such as tcp://head:8786, or its --scheduler-file."


def connected(address: str, *, quietly: bool) -> Any:
    """Dask's own setting distributed.comm.timeouts.connect says how long it tries."""
    is_file = os.path.isfile(address)
    if not (is_file or _ADDRESS.fullmatch(address)):
        raise OptionError(f"--scheduler {address!r} is not a scheduler's address.\n{_EXAMPLE}")
    client = importlib.import_module("distributed").Client
    if quietly:  # It logs a traceback for each failure that we report ourselves.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return client(_address_in(address) if is_file else address, set_as_default=False)
    except OSError as error:
        raise ClusterError(f"No scheduler answers at {address}: {error}.\n{_EXAMPLE}") from error


def _address_in(path: str) -> str:
    """Given the file itself, Dask would try for ever to read one that is not its own."""
    try:
        with open(path, encoding="utf-8") as file:
            if _ADDRESS.fullmatch(address := json.load(file)["address"]):
                return str(address)
    except (ValueError, KeyError, TypeError):
        pass
    raise OptionError(f"{path} is not a scheduler's file.\n{_EXAMPLE}")
