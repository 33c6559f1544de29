"""A stage on the CPU: its chunks, shared out over threads."""

from __future__ import annotations

import itertools
from concurrent.futures import wait
from typing import Any

import numpy as np

from residency.core.pieces import chunk_of
from residency.planner.schedule import Key, Stage
from residency.runtime.compute import compute_chunk
from residency.runtime.sides import HOST, normalized
from residency.runtime.store import Store
from residency.runtime.threads import CORES, chunk_pool, raise_first


def run_on_host(stage: Stage, store: Store) -> None:
    uncut = {a.key: normalized(store.host[a.value.id]) for a in stage.reads if a.axis is None}
    if len(stage.chunks) == 1:
        compute_chunk(stage, stage.chunks[0], uncut, HOST, store)
        store.host.update({access.value.id: uncut[access.key] for access in stage.keeps})
    else:
        _run_chunks(stage, store, uncut)


def _run_chunks(stage: Stage, store: Store, uncut: dict[Key, Any]) -> None:
    sources = {a: store.host[a.value.id] for a in stage.reads if a.axis is not None}
    targets = {a: np.empty(a.value.spec.shape, a.value.spec.dtype) for a in stage.keeps}
    tickets = itertools.count()
    failures: dict[int, BaseException] = {}

    def run(chunk: range) -> None:
        live = {a.key: normalized(chunk_of(array, a.axis, chunk)) for a, array in sources.items()}
        live.update(uncut)
        compute_chunk(stage, chunk, live, HOST, store)
        for access, target in targets.items():
            np.copyto(chunk_of(target, access.axis, chunk), live[access.key])

    def work() -> None:
        while not failures and (index := next(tickets)) < len(stage.chunks):
            try:
                run(stage.chunks[index])
            except BaseException as error:
                failures[index] = error

    workers = range(min(CORES, len(stage.chunks)))
    wait([chunk_pool().submit(store.gate.call, work) for _ in workers])
    raise_first(failures)  # Chunks start in order, so it is the same whatever the timing.
    store.host.update({access.value.id: target for access, target in targets.items()})
