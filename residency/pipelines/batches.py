"""Sorting `map`'s items into batches that do the same work, a bounded window at a time.

If the pipeline's function provably does the same whenever it is called, one trace serves all items
of a kind. Otherwise each item is traced, once and in order, and joins those with the same trace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from residency.core.namespaces import is_on_device
from residency.core.units import MIB
from residency.graph.calls import values_in
from residency.graph.inert import guards_of
from residency.graph.inputs import is_plain_array
from residency.graph.recording import Recording
from residency.graph.replays import is_traced
from residency.graph.stacking import is_same_work
from residency.pipelines.call import Call
from residency.pipelines.items import Item, is_among

_WINDOW_BYTES = 16 * MIB
_WINDOW_ITEMS = 4096
_WINDOW_BATCHES = 64
#: An item's trace is compared with so many of the latest.
_COMPARED = 8


@dataclass(slots=True)
class Batch:
    call: Call
    """That of its first item."""
    recording: Recording | None
    """None for an item that is traced only in its turn."""
    growth: int = 0
    """The bytes that each item's work adds to its own."""
    items: list[Item] = field(default_factory=list)


class Window:
    def __init__(self, call_on: Callable[[Item], Call]) -> None:
        self.batches: list[Batch] = []
        self.is_full = False
        self._call_on = call_on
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
        self.is_full = is_large or batch.recording is None

    def _batch_for(self, item: Item) -> Batch:
        call = self._call_on(item)
        self.batches.append(batch := Batch(call, None))
        if item.kind is None:
            return batch
        try:
            call.check_runnable()
            recording = call.trace(fresh=False)
        except Exception:  # It is raised again in this item's turn.
            return batch
        for other in self.batches[-1 - _COMPARED : -1]:
            earlier = other.recording if other.items[0].kind == item.kind else None
            if earlier and recording.is_pure and is_same_work(earlier, recording):
                self.batches.pop()
                return other
        batch.recording, batch.growth = recording, _growth(recording, len(item.arrays))
        self._nbytes += sum(value.spec.nbytes for value in recording.inputs[recording.arguments :])
        given = [call.fn, *call.args, *call.kwargs.values()]
        if recording.is_pure and guards_of(given, _is_harmless) is not None:
            self._sure[item.kind] = batch
        return batch


def windows(items: Iterable[Item], call_on: Callable[[Item], Call]) -> Iterator[list[Batch]]:
    """If the iterable raises, the items before that still come first."""
    window, before = Window(call_on), None
    try:
        for item in items:
            window.add(item, before)
            before = item
            if window.is_full:
                yield window.batches
                window = Window(call_on)
    except Exception:
        yield window.batches
        raise
    yield window.batches


def _growth(recording: Recording, own: int) -> int:
    """An item's results, or its largest intermediate."""
    follows, largest = {value.id for value in recording.inputs[:own]}, 0
    for op in recording.operations.values():
        if any(value.id in follows for value in op.inputs):
            follows.update(value.id for value in op.outputs)
            largest = max([largest, *(value.spec.nbytes for value in op.outputs)])
    return max(largest, sum(value.spec.nbytes for value in values_in(recording.result)))


def _is_harmless(thing: Any) -> bool:
    """Arrays count too, since the items of one window see them at one moment."""
    return is_traced(thing) or is_on_device(thing) or is_plain_array(thing)
