"""A stage on the CPU: its chunks, shared out over threads."""

from __future__ import annotations

import itertools
import threading
from concurrent.futures import wait
from contextlib import nullcontext
from typing import Any

import numpy as np

from residency.core.pieces import box_of, part_of
from residency.core.spans import timed
from residency.core.spec import HostArray, Spec
from residency.io.regions import copy_into
from residency.ir.nodes import Operation
from residency.planner.schedule import Key, Stage
from residency.planner.windows import ChunkWindows
from residency.runtime.blas import blas_threads, openmp_threads
from residency.runtime.compute import Computation
from residency.runtime.sides import HOST, normalized
from residency.runtime.stage_io import RaggedBuffer, StageIO
from residency.runtime.store import Store
from residency.runtime.threads import CORES, chunk_pool, raise_first
from residency.trace.outcome import Observed

#: Chunks for each core.
_MOST_AHEAD = 8


def run_on_host(stage: Stage, store: Store) -> dict[int, Observed]:
    computation = Computation(stage, HOST, store)
    with StageIO(stage, store) as stage_io:
        live = {a.key: stage_io.whole(a.value) for a in stage.reads if not a.axes}
        if stage.count == 1:
            with timed("CPU kernel", stage.title):
                computation.chunk(ChunkWindows(stage, 0), live)
        else:
            _run_chunks(stage, store, computation, stage_io, live)
        live.update(computation.finish())
        stage_io.finish()
    store.host.update({a.value.id: live[a.key] for a in stage.keeps if a.key in live})
    return computation.results.observed


class _InOrder:
    """For results that are joined or merged in the chunks' order, however the chunks finish."""

    def __init__(self, ragged: dict[Key, RaggedBuffer], most_ahead: int) -> None:
        self._ragged_buffers, self._most_ahead = ragged, most_ahead
        self._changed, self._next = threading.Condition(), 0
        self._waiting: dict[int, dict[Key, HostArray]] = {}

    def is_due(self, index: int) -> bool:
        """Wait a while, so that results do not pile up behind a slow chunk."""
        with self._changed:
            return self._changed.wait_for(lambda: index - self._next < self._most_ahead, 0.05)

    def add(self, index: int, live: dict[Key, Any]) -> None:
        with self._changed:
            pieces = {key: live[key] for key in self._ragged_buffers if key in live}
            if index != self._next:  # A piece may be a view that holds all of its chunk.
                pieces = {key: piece.copy() for key, piece in pieces.items()}
            self._waiting[index] = pieces
            while self._next in self._waiting:
                for key, piece in self._waiting.pop(self._next).items():
                    copy_into(self._ragged_buffers[key].place_for(piece), piece)
                self._next += 1
            self._changed.notify_all()


def _run_chunks(
    stage: Stage, store: Store, computation: Computation, stage_io: StageIO, uncut: dict[Key, Any]
) -> None:
    sources = [(a, stage_io.source(a)) for a in stage.reads if a.axes]
    chunked = [access for access in stage.keeps if access.axes]
    targets = [(a, stage_io.target(a, _empty)) for a in chunked if a not in stage.ragged]
    ragged = {a.key: stage_io.ragged_buffer(a) for a in chunked if a in stage.ragged}
    in_order = _InOrder(ragged, _MOST_AHEAD * CORES) if ragged or stage.merges else None
    tickets = itertools.count()
    failures: dict[int, BaseException] = {}

    def run(layout: ChunkWindows) -> None:
        while in_order and not in_order.is_due(layout.index):
            if failures:
                return
        live = dict(uncut)
        store.scope.check()
        for access, array in sources:
            if all(held := layout.held(access)):
                live[access.key] = normalized(box_of(array, access.axes, held))
        with timed("CPU kernel", stage.title):
            computation.chunk(layout, live)
        for access, target in targets:
            if all(owned := layout.owned(access)):
                made = part_of(live[access.key], access.axes, layout.held(access), owned)
                copy_into(box_of(target, access.axes, owned), made)
        if in_order:
            in_order.add(layout.index, live)

    # One more thread keeps the cores busy while another waits for a file.
    workers = min(CORES + stage_io.uses_files, stage.count)
    may_start_threads = any(map(_may_start_threads, stage.operations))
    share = max(CORES // workers, 1) if may_start_threads else None

    def work() -> None:
        with openmp_threads(share) if share else nullcontext():
            while not failures and (index := next(tickets)) < stage.count:
                try:
                    run(ChunkWindows(stage, index))
                except BaseException as error:
                    failures[index] = error
                    computation.abandon()

    store.scope.shield()
    with blas_threads(share) if share else nullcontext():
        helpers = [chunk_pool().submit(store.scope.call, work) for _ in range(workers - 1)]
        work()
        wait([helper for helper in helpers if not helper.cancel()])
        raise_first(failures)  # Chunks start in order, so it is the same whatever the timing.
        computation.finish_checks()


def _empty(spec: Spec) -> HostArray:
    return np.empty(spec.shape, spec.dtype)


def _may_start_threads(operation: Operation) -> bool:
    return not (operation.traits.terms or operation.traits.folds)
