"""A stage on the CPU: its chunks, shared out over threads."""

from __future__ import annotations

import itertools
from concurrent.futures import wait
from contextlib import nullcontext
from typing import Any

import numpy as np

from residency.core.pieces import chunk_of, part_of, window_of
from residency.graph.nodes import Operation
from residency.graph.precedents import Fact
from residency.planner.schedule import Access, Key, Stage
from residency.planner.windows import Layout
from residency.runtime.blas import blas_threads, openmp_threads
from residency.runtime.compute import Computation
from residency.runtime.sides import HOST, normalized
from residency.runtime.store import Store
from residency.runtime.threads import CORES, chunk_pool, raise_first


def run_on_host(stage: Stage, store: Store) -> dict[int, Fact]:
    computation = Computation(stage, HOST, store)
    live = {a.key: normalized(store.host[a.value.id]) for a in stage.reads if a.axis is None}
    if len(stage.chunks) == 1:
        computation.chunk(Layout(stage, 0), live)
    else:
        live = _run_chunks(stage, store, computation, live)
    live.update(computation.finish())
    store.host.update({a.value.id: live[a.key] for a in stage.keeps if a.key in live})
    return computation.results.facts


def _run_chunks(
    stage: Stage, store: Store, computation: Computation, uncut: dict[Key, Any]
) -> dict[Key, Any]:
    """The whole arrays that the chunks make."""
    sources = [(a, a.axis, store.host[a.value.id]) for a in stage.reads if a.axis is not None]
    pieces: dict[Access, dict[int, Any]] = {a: {} for a in stage.keeps if a in stage.ragged}
    placed = [(a, a.axis) for a in stage.keeps if a.axis is not None and a not in pieces]
    targets = {a.key: np.empty(a.value.spec.shape, a.value.spec.dtype) for a, _ in placed}
    tickets = itertools.count()
    failures: dict[int, BaseException] = {}

    def run(layout: Layout) -> None:
        live = dict(uncut)
        for access, axis, array in sources:
            if held := layout.held(access):
                live[access.key] = normalized(window_of(array, axis, held))
        computation.chunk(layout, live)
        for access, axis in placed:
            if owned := layout.owned(access):
                made = part_of(live[access.key], axis, layout.held(access), owned)
                np.copyto(chunk_of(targets[access.key], axis, owned), made)
        for access, collected in pieces.items():
            if access.key in live:
                collected[layout.index] = live[access.key].copy()

    workers = min(CORES, len(stage.chunks))
    share = CORES // workers if any(map(_may_start_threads, stage.operations)) else None

    def work() -> None:
        with openmp_threads(share) if share else nullcontext():
            while not failures and (index := next(tickets)) < len(stage.chunks):
                try:
                    run(Layout(stage, index))
                except BaseException as error:
                    failures[index] = error

    store.gate.shield()
    with blas_threads(share) if share else nullcontext():
        helpers = [chunk_pool().submit(store.gate.call, work) for _ in range(workers - 1)]
        work()
        wait([helper for helper in helpers if not helper.cancel()])
    raise_first(failures)  # Chunks start in order, so it is the same whatever the timing.
    for access, collected in pieces.items():
        ordered = [collected[index] for index in sorted(collected)]
        targets[access.key] = np.concatenate(ordered, access.axis)
    return targets


def _may_start_threads(operation: Operation) -> bool:
    return not (operation.traits.terms or operation.traits.folds)
