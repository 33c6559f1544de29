"""`map`: one pipeline on many items.

Small items of one kind are stacked, and run as one batch. The rest run one by one. Either way two
runs are under way at once, on separate streams, while the caller draws items and takes results.
Tracing stays on the caller's thread. Whatever goes wrong in a batch, its items then run one by one,
so each gets just the result, or the error, that a call of its own would give.
"""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.crossings import Crossing, Crossings
from residency.core.errors import PlanError
from residency.core.namespaces import is_on_device
from residency.core.trees import leaves, map_leaves
from residency.core.units import MIB
from residency.devices.cuda import on_callers_stream
from residency.graph.calls import values_in
from residency.graph.inputs import looks_like_array
from residency.graph.nodes import Value
from residency.graph.recording import Recording
from residency.graph.stacking import is_same_work, stacked
from residency.pipelines.call import Call
from residency.pipelines.items import Item, is_among
from residency.pipelines.options import Options
from residency.pipelines.residents import Residents
from residency.pipelines.running import execute, run_call
from residency.report.run import Run
from residency.runtime.registry import second_lane
from residency.runtime.results import MismatchError
from residency.runtime.threads import interruptible

#: Copying a larger item into a stack takes longer than a run of its own.
_LARGEST_STACKED = 2 * MIB
#: A larger item overlaps its own chunks, and Ctrl-C should not have to wait for it.
_LARGEST_OVERLAPPED = 512 * MIB

Pending = Callable[[], Any]
"""Waits for an item's result."""


class Results(Iterator[Any]):
    """The results of `Pipeline.map`, in the items' order, computed as they are asked for."""

    def __init__(
        self, windows: Iterable[list[Item]], call_on: Callable[[Item], Call], options: Options
    ) -> None:
        self._totals = _Totals()
        self._results = _Mapper(call_on, options, self._totals.add).results(windows)

    def __next__(self) -> Any:
        return next(self._results)

    @property
    def crossings(self) -> Crossings:
        """Those observed so far. All batches' copies of one value count as one crossing."""
        return self._totals.crossings

    def close(self) -> None:
        """Stop early: wait for the runs under way, and free what is held."""
        self._results.close()


class _Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str], Crossing] = {}

    def add(self, run: Run) -> None:
        with self._lock:
            for each in run.crossings:
                if before := self._records.get((each.value, each.direction)):
                    nbytes, copies = before.nbytes + each.nbytes, before.copies + each.copies
                    each = replace(before, nbytes=nbytes, copies=copies)
                self._records[each.value, each.direction] = each

    @property
    def crossings(self) -> Crossings:
        with self._lock:
            return Crossings(tuple(self._records.values()))


class _Mapper:
    def __init__(
        self, call_on: Callable[[Item], Call], options: Options, on_run: Callable[[Run], None]
    ) -> None:
        self._call_on, self._on_run = call_on, on_run
        self._residents = Residents(options, on_run)
        # A memory limit is for one run at a time.
        lanes = [options.device, second_lane(options.device)][: 1 if options.memory_limit else 2]
        self._lanes = [(lane, ThreadPoolExecutor(1, "residency-map")) for lane in lanes]
        self._turns = itertools.cycle(self._lanes)
        self._may_stack = True
        self._shared: list[Any] = []
        """The arrays that neighbouring items have in common."""

    def results(self, windows: Iterable[list[Item]]) -> Generator[Any, None, None]:
        pending: deque[Pending] = deque()
        source, latest = iter(windows), list[Item]()
        try:
            while True:
                try:
                    window = next(source, None)
                except Exception:
                    yield from _taken(pending, len(pending))
                    raise
                if window is None:
                    break
                pairs = itertools.pairwise([*latest, *window])
                common = (x for a, b in pairs for x in b.arrays[1:] if is_among(x, a.arrays[1:]))
                self._shared, latest = list({id(x): x for x in common}.values()), window[-1:]
                pending.extend(self._start(window))
                ahead = len(window) if window and window[-1].kind is not None else 0
                yield from _taken(pending, len(pending) - ahead)
            yield from _taken(pending, len(pending))
        finally:
            for _, worker in self._lanes:
                worker.shutdown(cancel_futures=True)
            self._residents.clear()

    def _start(self, window: list[Item]) -> list[Pending]:
        groups: dict[object, list[Item]] = {}
        for item in window:
            groups.setdefault(item.kind, []).append(item)
        started: dict[int, Pending] = {}
        for group in groups.values():
            numbers = (item.number for item in group)
            each = self._as_batch(group) or map(self._alone, group)
            started.update(zip(numbers, each, strict=True))
        return [started[item.number] for item in window]

    def _as_batch(self, group: list[Item]) -> list[Pending] | None:
        first, count = group[0], len(group)
        if count < 2 or first.kind is None or not self._may_stack:
            return None
        columns = list(zip(*(item.arrays for item in group), strict=True))
        own = [at for at, xs in enumerate(columns) if not at or any(x is not xs[0] for x in xs)]
        if sum(first.arrays[at].nbytes for at in own) > _LARGEST_STACKED:
            return None
        try:
            call, started = self._call_on(first), time.perf_counter()
            call.check_runnable()
            one, other = call.trace(fresh=True), self._call_on(group[1]).trace(fresh=False)
            stacks = {one.inputs[at].id: np.array(columns[at]) for at in own}
            many = stacked(one, stacks) if is_same_work(one, other) else None
            if many is not None:
                self._residents.attach(call, many, self._shared_in(many, first))
        except Exception:
            many = None
        if many is None:
            self._may_stack = False
            return None
        running = self._submit(call, lambda: self._execute(call, many, started))
        shapes = [value.spec.shape for value in values_in(one.result)]

        @functools.cache
        def split() -> list[Any] | None:
            try:
                return _unstacked(interruptible(running), many.result, shapes, count)
            except Exception:
                self._may_stack = False
                return None

        def result(at: int) -> Any:
            if (results := split()) is None:
                return self._now(group[at])
            taken, results[at] = results[at], None
            return taken

        return [functools.partial(result, at) for at in range(count)]

    def _alone(self, item: Item) -> Pending:
        now = functools.partial(self._now, item)
        if item.kind is None or sum(x.nbytes for x in item.arrays) > _LARGEST_OVERLAPPED:
            return now
        try:
            call, started = self._call_on(item), time.perf_counter()
            call.check_runnable()
            recording = call.trace(fresh=False)
            self._residents.attach(call, recording, self._shared_in(recording, item))
        except Exception:  # It is raised again when this item's turn comes.
            return now
        work = functools.partial(self._execute, call, recording, started)
        if recording.is_pure:
            work = functools.partial(interruptible, self._submit(call, work))

        def result() -> Any:
            try:
                return work()
            except (MismatchError, PlanError) as error:
                if not recording.samples.used_memory:
                    raise _noted(error, item) from error.__cause__
            except Exception as error:
                raise _noted(error, item) from error.__cause__
            return now()

        return result

    def _now(self, item: Item) -> Any:
        try:
            call = self._call_on(item)
            run = run_call(
                call, lambda r: self._residents.attach(call, r, self._shared_in(r, item))
            )
        except Exception as error:
            raise _noted(error, item) from error.__cause__
        self._on_run(run)
        return run.result

    def _submit(self, call: Call, work: Callable[[], Any]) -> Future[Any]:
        lane, worker = next(self._turns)
        call.options = replace(call.options, device=lane)
        return worker.submit(copy_context().run, on_callers_stream(work))

    def _execute(self, call: Call, recording: Recording, started: float) -> Any:
        run = execute(call, recording, started)
        self._on_run(run)
        return run.result

    def _shared_in(self, recording: Recording, item: Item) -> list[Value]:
        """Its inputs that come from no item, or from all."""
        own = sum(map(looks_like_array, leaves(item.args)))
        return [
            value
            for value in recording.inputs
            if (array := recording.on_host.get(value.id)) is not None
            and (value.id[1] >= own or is_among(array, self._shared))
        ]


def _taken(pending: deque[Pending], count: int) -> Iterator[Any]:
    for _ in range(count):
        yield pending.popleft()()


def _noted(error: Exception, item: Item) -> Exception:
    error.add_note(f"Raised on item {item.number} of the map.")
    return error


def _unstacked(
    result: Any, planned: Any, shapes: Sequence[tuple[int, ...]], count: int
) -> list[Any]:
    """Each item's own result. On the host it is a copy, which does not hold the whole batch."""
    columns, unused = [], iter(shapes)
    for leaf, value in zip(leaves(result), leaves(planned), strict=True):
        if not isinstance(value, Value):
            columns.append([leaf] * count)
        elif (shape := next(unused)) == value.spec.shape:  # It follows from shared inputs alone.
            columns.append([leaf.copy() for _ in range(count)])
        else:
            rows = leaf.reshape((count, *shape))
            columns.append(list(rows) if is_on_device(rows) else [row.copy() for row in rows])
    if isinstance(planned, Value):
        return columns[0]
    rows = (iter([column[at] for column in columns]) for at in range(count))
    return [map_leaves(lambda _, row=row: next(row), planned) for row in rows]  # type: ignore[misc]
