"""The client for `--scheduler`."""

from __future__ import annotations

import importlib
from typing import Any

from residency.core.errors import ClusterError, OptionError

_EXAMPLE = "Give the address that `dask scheduler` prints, such as tcp://head:8786."


def connected(address: str) -> Any:
    """Dask's own setting distributed.comm.timeouts.connect says how long it tries."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not (host and port.isdecimal()) or address.startswith(("http://", "https://")):
        raise OptionError(f"--scheduler {address!r} is not a scheduler's address.\n{_EXAMPLE}")
    try:
        return importlib.import_module("distributed").Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ClusterError(f"No scheduler answers at {address}: {error}.\n{_EXAMPLE}") from error
