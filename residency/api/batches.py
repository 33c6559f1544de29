"""Sorting `map`'s items into batches that do the same work, a bounded window at a time.

Each item is traced, once and in order, and joins those with the same trace. Once two of a kind show
that the pipeline's function provably does the same whenever it is called, the rest need no trace.
An item's trace may come before earlier items' kernels have run, unless one could affect the other.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from residency.api.items import Item, ItemReader
from residency.api.running import traced_to_run
from residency.core.namespaces import is_on_device
from residency.core.trees import is_among
from residency.core.units import MIB
from residency.executor.call import Call
from residency.introspection.purity import is_pure, may_change, pipeline_state
from residency.ir.calls import values_in
from residency.ops.functions import is_traced
from residency.trace.batching import is_same_work
from residency.trace.inputs import is_plain_array, is_unchanged, snapshot
from residency.trace.trace import Trace

_WINDOW_BYTES = 16 * MIB
_WINDOW_ITEMS = 4096
_WINDOW_BATCHES = 64
#: An item's trace is compared with so many of the latest.
_COMPARED = 8


@dataclass
class Batch:
    call: Call
    """That of its first item."""
    trace: Trace | None
    """None for an item that is traced only in its turn."""
    growth: int = 0
    """The bytes that each item's work adds to its own."""
    items: list[Item] = field(default_factory=list)
    error: Exception | None = None
    """What tracing its item raised."""

    @functools.cached_property
    def is_in_turn(self) -> bool:
        """Whether its item must have run before the next is drawn."""
        trace = self.trace
        return (
            not trace
            or trace.is_ordered
            or trace.shares_state
            or bool(trace.labels or trace.breaks)
        )


class ItemWindow:
    def __init__(self, call_on: Callable[[Item], Call], may_trace_ahead: bool) -> None:
        self.batches: list[Batch] = []
        self.is_full = False
        self._call_on, self._may_trace_ahead = call_on, may_trace_ahead
        self._first: dict[object, Trace | None] = {}
        """The first trace of each kind, until the function has been examined for that kind."""
        self._sure: dict[object, Batch] = {}
        self._count = self._nbytes = 0

    def add(self, item: Item, before: Item | None) -> None:
        batch = self._sure.get(item.kind) or self._batch_for(item)
        batch.items.append(item)
        self._count += 1
        self._nbytes += batch.growth + (item.arrays[0].nbytes if item.arrays else 0)
        for array in item.arrays[1:]:
            self._nbytes += 0 if before and is_among(array, before.arrays) else array.nbytes
        is_large = self._nbytes >= _WINDOW_BYTES or self._count >= _WINDOW_ITEMS
        # The second item shows which arrays the items share.
        is_large = (is_large and item.number > 0) or len(self.batches) >= _WINDOW_BATCHES
        self.is_full = is_large or batch.is_in_turn

    def _batch_for(self, item: Item) -> Batch:
        call = self._call_on(item)
        self.batches.append(batch := Batch(call, None))
        if item.kind is None or not self._may_trace_ahead:
            return batch
        first = self._first.get(item.kind)
        is_as_before = _examined(call, first) if first else None
        try:
            call.check_runnable()
            trace = traced_to_run(call, time.perf_counter())
        except Exception as error:
            batch.error = error
            return batch
        self._first[item.kind] = None if item.kind in self._first else trace
        for other in self.batches[-1 - _COMPARED : -1]:
            earlier = other.trace if other.items[0].kind == item.kind else None
            is_alone = other.is_in_turn or trace.breaks or trace.is_ordered
            if earlier and not is_alone and is_same_work(earlier, trace):
                self.batches.pop()
                if is_as_before and is_as_before() and trace.may_be_skipped:
                    self._sure[item.kind] = other
                return other
        batch.trace, batch.growth = trace, _growth(trace, len(item.arrays))
        self._nbytes += _constant_bytes(trace)
        return batch


def windows(
    fn: Callable[..., Any], items: ItemReader, call_on: Callable[[Item], Call]
) -> Iterator[list[Batch]]:
    """If the iterable raises, the items before that still come first."""
    may_trace_ahead = not (
        "assigns" in pipeline_state([fn], is_traced).effects or may_change(items.given, fn)
    )
    window, before = ItemWindow(call_on, may_trace_ahead), None
    try:
        for item in items:
            window.add(item, before)
            before = item
            if window.is_full:
                yield window.batches
                window = ItemWindow(call_on, may_trace_ahead)
    except Exception:
        yield window.batches
        raise
    yield window.batches


def _growth(trace: Trace, own: int) -> int:
    """An item's results, or its largest intermediate."""
    follows, largest = {value.id for value in trace.inputs[:own]}, 0
    for op in trace.operations.values():
        if any(value.id in follows for value in op.inputs):
            follows.update(value.id for value in op.outputs)
            largest = max([largest, *(value.spec.nbytes for value in op.outputs)])
    return max(largest, sum(value.spec.nbytes for value in values_in(trace.result)))


def _constant_bytes(trace: Trace) -> int:
    return sum(value.spec.nbytes for value in trace.inputs[trace.arguments :])


def _examined(call: Call, earlier: Trace) -> Callable[[], bool] | None:
    """If the function is pure but for the arrays that it names: whether all is still as now."""
    named, symbolic = list[Any](), [array for _, array in call.arrays()]

    def is_harmless(thing: Any) -> bool:
        is_array = is_on_device(thing) or is_plain_array(thing)
        named.extend([thing] if is_array and not is_among(thing, symbolic) else [])
        return is_array or is_traced(thing)

    state = pipeline_state([call.fn, *call.args, *call.kwargs.values()], is_traced)
    if not is_pure(state, is_harmless):
        return None
    # Copying a large array of which it takes a small part would cost more than tracing each item.
    if sum(x.nbytes for x in named) > _constant_bytes(earlier) + _WINDOW_BYTES:
        return None
    held = list(map(snapshot, named))
    return lambda: state.holds() and all(map(is_unchanged, held, named))
