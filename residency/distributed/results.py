"""The client's end of a run's results: where each block goes, and which have arrived."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.distributed.blocks import Block, Key
from residency.distributed.graphs import TaskGraph
from residency.distributed.halo_exchange import HaloExchange
from residency.distributed.phase_tasks import Reporter
from residency.distributed.tasks import write
from residency.io import boxes
from residency.io.boxes import Box, Shape
from residency.io.regions import Backend
from residency.io.sharing import Shared
from residency.io.sinks import Sink
from residency.ir.nodes import Value, ValueId
from residency.runtime.store import Store


class Delivery(NamedTuple):
    value: Value
    box: Box
    key: Key
    owner: str | None
    is_written: bool
    """Whether the task writes the block itself. If not, its result is the block."""


class ResultCollector:
    def __init__(self, store: Store, share: Callable[[Backend], Shared | None]) -> None:
        self.finished: set[ValueId] = set()
        self._store, self._output_targets, self._share = store, store.budget.output_targets, share
        self._sinks: dict[ValueId, list[Sink]] = {}
        self._shared: dict[ValueId, list[Shared]] = {}
        self._arrived: set[tuple[ValueId, Box]] = set()

    def is_sunk(self, value: Value) -> bool:
        return self._output_targets is not None and self._output_targets.takes_all_of(value)

    def open(self, value: Value, axis: int | None) -> list[Shared]:
        """The sinks of a result, if workers can write to all, and the caller wants no array."""
        if value.id not in self._shared:
            sinks = self._output_targets.sinks_for(value, axis or 0) if self._output_targets else []
            found = [self._share(sink) for sink in sinks] if self.is_sunk(value) else []
            self._sinks[value.id] = sinks
            self._shared[value.id] = list(filter(None, found)) if all(found) else []
        return self._shared[value.id]

    def storage_chunk(self, value: Value) -> Shape:
        """The smallest box that is whole chunks of all its sinks."""
        storage_chunks = filter(None, (sink.chunk_shape for sink in self._sinks[value.id]))
        return tuple(map(math.lcm, [1] * value.spec.ndim, *storage_chunks))

    def is_aligned(self, value: Value, axis: int | None, edges: Sequence[int]) -> bool:
        if axis is None:
            return True
        step = self.storage_chunk(value)[axis]
        return all(edge % step == 0 or edge == value.spec.shape[axis] for edge in edges)

    def as_written(
        self, value: Value, exchange: HaloExchange, reporters: Sequence[Reporter]
    ) -> list[Delivery]:
        """For a result that its slabs write as they go."""
        axis, outcomes, _ = exchange.distributions[value.id]
        reports = {each.outcome.key: each.report for each in reporters}
        return self._due(
            value, axis, [each._replace(key=reports[each.key]) for each in outcomes], True
        )

    def from_blocks(
        self, value: Value, exchange: HaloExchange, graph: TaskGraph, scope_id: str
    ) -> list[Delivery]:
        axis, blocks = exchange.as_it_lies(value)
        sinks, stops = self.open(value, axis), tuple(block.span.stop for block in blocks)
        if axis is not None and not self.is_aligned(value, axis, stops):
            # Two writers to one of the sink's chunks would lose data.
            shape, storage_chunk = value.spec.shape, self.storage_chunk(value)
            across = max(range(len(shape)), key=lambda each: -(-shape[each] // storage_chunk[each]))
            step = -(-shape[across] // storage_chunk[across] // len(blocks)) * storage_chunk[across]
            edges = [*range(0, shape[across], step), shape[across]]
            shares = [(span, None) for span in itertools.starmap(range, itertools.pairwise(edges))]
            axis, blocks = across, exchange.rechunked(value, axis, blocks, across, shares)
            for sink in self._sinks[value.id]:
                sink.start(axis)
        if not sinks:
            return self._due(value, axis, blocks, False)
        name = graph.name(f"write {value.name}")
        for at, block in enumerate(blocks):
            graph.add(
                (name, at), block.owner, write, scope_id, sinks, _box(value, axis, block), block
            )
        return self._due(
            value, axis, [b._replace(key=(name, at)) for at, b in enumerate(blocks)], True
        )

    def submitted(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in (each for each in deliveries if each.is_written):
            for sink in self._sinks[delivery.value.id]:
                sink.is_touched = True

    def receive(self, delivery: Delivery, block: Any) -> None:
        value, box = delivery.value, delivery.box
        for sink in self._sinks[value.id]:
            if delivery.is_written:
                sink.wrote(box)
            else:
                sink.write(box, np.asarray(block))
        if not self.is_sunk(value):
            if value.id not in self._store.host:
                self._store.host[value.id] = np.empty(value.spec.shape, value.spec.dtype)
            whole = np.asarray(self._store.host[value.id])
            np.copyto(whole[boxes.within(box, boxes.whole(whole.shape))], block)
        self._arrived.add((value.id, box))

    def finish(self, value: Value) -> None:
        self.finished.add(value.id)
        if self._output_targets is not None:
            self._output_targets.note_written(value)

    def _due(
        self, value: Value, axis: int | None, blocks: Sequence[Block], is_written: bool
    ) -> list[Delivery]:
        every = (Delivery(value, _box(value, axis, b), b.key, b.owner, is_written) for b in blocks)
        return [each for each in every if (value.id, each.box) not in self._arrived]


def _box(value: Value, axis: int | None, block: Block) -> Box:
    whole = boxes.whole(value.spec.shape)
    return whole if axis is None else boxes.along(whole, axis, block.span)
