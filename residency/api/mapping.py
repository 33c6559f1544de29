"""`map`: one pipeline on many items.

Small items of one kind are stacked, and run as one batch. The rest run one by one. Either way two
runs are under way at once, on separate streams, while the caller draws items and takes results.
Tracing stays on the caller's thread. Whatever goes wrong in a batch, its items then run one by one,
so each gets just the result, or the error, that a call of its own would give.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import numpy as np

from residency.api.batches import Batch
from residency.api.items import Item
from residency.api.running import execute, for_the_caller
from residency.api.shared_inputs import SharedInputs
from residency.core.context import stopping
from residency.core.crossings import Crossing, Crossings, combined
from residency.core.errors import OutOfMemoryError, PlanError
from residency.core.locks import releasing_locks
from residency.core.progress import Bar
from residency.core.trees import is_among, leaves, map_leaves
from residency.core.units import MIB
from residency.devices.cuda import on_callers_stream
from residency.executor.call import Call
from residency.executor.options import Options
from residency.ir.calls import values_in
from residency.ir.nodes import Value
from residency.planner.capacity import CapacityError
from residency.report.run import Run
from residency.runtime.registry import second_lane
from residency.runtime.results import MismatchError
from residency.runtime.threads import CancelScope, interruptible
from residency.trace.batching import stacked
from residency.trace.inputs import looks_like_array
from residency.trace.revision import with_arguments
from residency.trace.trace import Trace

#: Copying a larger item into a stack takes longer than a run of its own.
_LARGEST_STACKED = 2 * MIB
#: A larger item overlaps its own chunks, and two results of it at once could be too many.
_LARGEST_OVERLAPPED = 512 * MIB

Pending = Callable[[], Any]
"""Waits for an item's result."""


class Results(Iterator[Any]):
    """The results of `Pipeline.map`, in the items' order, computed as they are asked for."""

    def __init__(self, windows: Iterator[list[Batch]], options: Options, bar: Bar | None) -> None:
        self._totals = _Totals()
        results = _Mapper(options, self._totals.add).results(windows)
        self._results = results if bar is None else _counted(results, bar)

    @releasing_locks
    def __next__(self) -> Any:
        return next(self._results)

    @property
    def crossings(self) -> Crossings:
        """Those observed so far. All batches' copies of one value count as one crossing."""
        return self._totals.crossings

    def close(self) -> None:
        """Stop early: end the runs under way, and free what is held."""
        self._results.close()


class _Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str], Crossing] = {}

    def add(self, run: Run) -> None:
        with self._lock:
            for each in run.crossings:
                key = each.value, each.direction
                self._records[key] = combined(self._records.get(key), each)

    @property
    def crossings(self) -> Crossings:
        with self._lock:
            return Crossings(tuple(self._records.values()))


class _Mapper:
    def __init__(self, options: Options, on_run: Callable[[Run], None]) -> None:
        self._on_run = on_run
        self._shared_inputs = SharedInputs(options)
        # A memory limit is for one run at a time.
        lanes = [options.device, second_lane(options.device)][: 1 if options.memory_limit else 2]
        if options.client is not None:  # Each item is a run of its own there.
            lanes = [options.device] * len(lanes)
            self._shared_inputs.give_up()
        self._lanes = [(lane, ThreadPoolExecutor(1, "residency-map")) for lane in lanes]
        self._turns = itertools.cycle(self._lanes)
        self._stop = threading.Event()
        self._may_stack = options.client is None
        self._has_waited = False
        self._shared: list[Any] = []
        """The arrays that neighbouring items have in common."""

    def results(self, windows: Iterator[list[Batch]]) -> Generator[Any, None, None]:
        pending: deque[Pending] = deque()
        latest: list[Item] = []
        try:
            while True:
                try:
                    batches = next(windows, None)
                except Exception:
                    yield from _taken(pending, len(pending))
                    raise
                if batches is None:
                    break
                items = sorted((i for b in batches for i in b.items), key=lambda item: item.number)
                pairs = itertools.pairwise([*latest, *items])
                common = (x for a, b in pairs for x in b.arrays[1:] if is_among(x, a.arrays[1:]))
                self._shared, latest = list({id(x): x for x in common}.values()), items[-1:]
                started: dict[int, Pending] = {}
                for batch in batches:
                    each = self._together(batch) or (self._alone(batch, i) for i in batch.items)
                    started.update(zip((item.number for item in batch.items), each, strict=True))
                pending.extend(started.pop(item.number) for item in items)
                ahead = 0 if any(batch.is_in_turn for batch in batches) else len(items)
                yield from _taken(pending, len(pending) - ahead)
            yield from _taken(pending, len(pending))
        finally:
            self._stop.set()
            for _, worker in self._lanes:
                worker.shutdown(cancel_futures=True)
            self._shared_inputs.give_up()

    def _together(self, batch: Batch) -> list[Pending] | None:
        one, items = batch.trace, batch.items
        if one is None or len(items) < 2 or not self._may_stack:
            return None
        columns = list(zip(*(item.arrays for item in items), strict=True))
        own = [at for at, xs in enumerate(columns) if not at or any(x is not xs[0] for x in xs)]
        if max(sum(columns[at][0].nbytes for at in own), batch.growth) > _LARGEST_STACKED:
            return None
        try:
            many = stacked(one, {one.inputs[at].id: np.array(columns[at]) for at in own})
            if many is None:
                return None
            running = self._submitted(batch.call, many, items[0])
        except Exception:
            self._may_stack = False
            return None
        shapes, planned = [value.spec.shape for value in values_in(one.result)], many.result

        def results() -> Iterator[Any]:
            split = None
            try:
                split = deque(_unstacked(running(), planned, shapes, len(items)))
            except Exception:
                self._may_stack = False
            for item in items:
                yield self._alone(batch, item)() if split is None else split.popleft()

        # The items share one object. With one each, the garbage collector would run far more.
        return [results().__next__] * len(items)

    def _alone(self, batch: Batch, item: Item) -> Pending:
        call = batch.call
        if batch.trace is not None:
            call = replace(call, args=(*item.args, *call.args[len(item.args) :]))
        trace = batch.trace
        if trace and not trace.breaks:
            trace = with_arguments(trace, item.arrays)
        running = None
        nbytes = batch.growth + sum(x.nbytes for x in item.arrays)
        if trace and not batch.is_in_turn and nbytes <= _LARGEST_OVERLAPPED:
            with contextlib.suppress(Exception):  # It is raised again in this item's turn.
                running = self._submitted(call, trace, item)

        def shares(traced: Trace) -> Call:
            nonlocal trace
            trace = traced
            return self._with_shared_inputs(call, traced, item)

        def in_turn(trace: Trace | None) -> Any:
            if batch.error is not None:
                raise batch.error
            run = for_the_caller(call, trace, shares)
            self._on_run(run)
            return run.result

        def result() -> Any:
            try:
                try:
                    return running() if running else in_turn(trace)
                except (MismatchError, PlanError, OutOfMemoryError) as error:
                    is_full = isinstance(error, CapacityError | OutOfMemoryError)
                    if not (running or is_full) or (trace and (trace.breaks or not trace.is_pure)):
                        raise
                    if is_full:  # The shared arrays may have taken the room that it needs.
                        self._shared_inputs.give_up()
                return in_turn(batch.trace and with_arguments(batch.trace, item.arrays))
            except Exception as error:
                error.add_note(f"Raised on item {item.number} of the map.")
                raise

        return result

    def _submitted(self, call: Call, trace: Trace, item: Item) -> Pending:
        started, (lane, worker) = time.perf_counter(), next(self._turns)
        call = self._with_shared_inputs(call, trace, item)
        call = replace(call, options=replace(call.options, device=lane))

        def work() -> Any:
            stopping.set(self._stop)
            run = execute(call, trace, started)
            self._on_run(run)
            return run.result

        with CancelScope() as scope:
            scope.shield()
            running = worker.submit(copy_context().run, on_callers_stream(work))
        if call.keep is not None and not self._has_waited:
            self._has_waited = True
            with contextlib.suppress(Exception):  # The next run is to find what this one uploads.
                interruptible(running)
        return functools.partial(interruptible, running)

    def _with_shared_inputs(self, call: Call, trace: Trace, item: Item) -> Call:
        """The inputs that come from no item, or from all, are shared."""
        own = sum(map(looks_like_array, leaves(item.args)))
        shared = [
            value
            for value in trace.inputs
            if (array := trace.on_host.get(value.id)) is not None
            and (value.id[1] >= own or is_among(array, self._shared))
        ]
        return self._shared_inputs.attached(call, trace, shared)


def _counted(results: Generator[Any, None, None], bar: Bar) -> Generator[Any, None, None]:
    with contextlib.closing(bar), contextlib.closing(results):
        for result in results:
            bar.advance(1)
            yield result


def _taken(pending: deque[Pending], count: int) -> Iterator[Any]:
    for _ in range(count):
        yield pending.popleft()()


def _unstacked(
    result: Any, planned: Any, shapes: Sequence[tuple[int, ...]], count: int
) -> list[Any]:
    """Each item's own result. It is a copy, which does not hold the whole batch."""
    columns, unused = [], iter(shapes)
    for leaf, value in zip(leaves(result), leaves(planned), strict=True):
        if not isinstance(value, Value):
            columns.append([leaf] * count)
        elif (shape := next(unused)) == value.spec.shape:  # It follows from shared inputs alone.
            columns.append([leaf.copy() for _ in range(count)])
        else:
            rows = leaf.reshape((count, *shape))
            columns.append([row.copy() for row in rows])
    if isinstance(planned, Value):
        return columns[0]
    rows = (iter([column[at] for column in columns]) for at in range(count))
    return [map_leaves(lambda _, row=row: next(row), planned) for row in rows]  # type: ignore[misc]
