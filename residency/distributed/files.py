"""Which of a run's files the workers can open for themselves. The client serves the others."""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import Collection
from contextlib import ExitStack

from residency.distributed.cluster import Cluster
from residency.io.regions import Backend, Hosted, Region
from residency.io.sharing import Shared, shared

_log = logging.getLogger("residency")


def source_for(
    name: str, array: Hosted, cluster: Cluster, workers: Collection[str]
) -> Shared | None:
    return _if_reached(shared(name, array), cluster, workers)


def sink_for(
    sink: Backend, cluster: Cluster, workers: Collection[str], stack: ExitStack
) -> Shared | None:
    """A worker with a copy of the store at the same path must not write to that copy.

    So a new file lies in the store until the stack closes, and a worker must see it.
    """
    found = shared(sink.name, Region.of(sink), writing=True)
    if found is not None and found.marker is not None:
        folder = os.path.dirname(found.marker)
        marker = tempfile.NamedTemporaryFile(prefix=".zmarker", dir=folder)  # noqa: SIM115
        found = found.marked_by(stack.enter_context(marker).name)
    return _if_reached(found, cluster, workers)


def _if_reached(found: Shared | None, cluster: Cluster, workers: Collection[str]) -> Shared | None:
    answers = {} if found is None else cluster.ask(workers, _try_to_open, found)
    for address, error in answers.items():
        if found is not None and error is not None:
            _log.warning(
                "%s goes through the client, which is slower, because the worker %s cannot open "
                "it: %s",
                *(found.name, address, str(error).partition("\n")[0]),
            )
            return None
    return found


async def _try_to_open(file: Shared) -> None:
    def open_and_close() -> None:
        with ExitStack() as stack:
            file.open(stack)

    await asyncio.to_thread(open_and_close)
