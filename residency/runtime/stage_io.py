"""The host's end of one stage: what it reads from, and what it writes to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from residency.core.pieces import chunk_of
from residency.core.spec import HostArray, Spec, resized
from residency.core.units import MIB
from residency.io.boxes import grown, whole, within
from residency.io.flat import FlatFile
from residency.io.mappings import is_mapped
from residency.io.memory import InMemory
from residency.io.pool import IOPool, Order
from residency.io.regions import Backend, Hosted, Region, copy_into
from residency.io.writing import Fork
from residency.ir.nodes import Value
from residency.planner.schedule import Access, Stage
from residency.runtime.sides import normalized
from residency.runtime.store import Store
from residency.runtime.threads import CORES

#: A smaller mapped file is treated like any array.
_LARGE_MAPPING = 32 * MIB
#: A scratch file that is written along one axis and read along another has columns of this size.
_COLUMN_BYTES = 128 * MIB
_COLUMNS_IN_MEMORY = 32
#: Waiting for a disk or a network takes no core.
_FEWEST_THREADS, _MOST_THREADS = 4, 16


def io_pool_for(store: Store) -> IOPool:
    budget, threads = store.budget, min(max(CORES, _FEWEST_THREADS), _MOST_THREADS)
    budget.uses_files = True
    store.scope.shield()
    return IOPool(
        threads, store.scope.unless_ended, lambda: budget.room, budget.scratch, budget.bar
    )


class StageIO:
    """Leaving the `with` block ends its reading and writing. Only `finish` stores what was made."""

    def __init__(self, stage: Stage, store: Store) -> None:
        self._stage, self._store, self._budget = stage, store, store.budget
        self._made: dict[Value, Callable[[], Hosted]] = {}
        self.sunk: list[Value] = []
        self._order: Order = "tiles" if stage.tilings[1:] else "rows"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self.uses_files:
            self.pool.close()
        self._budget.release(access.value for access in self._stage.outliving)
        self._made.clear()

    @property
    def uses_files(self) -> bool:
        return "pool" in vars(self)

    @functools.cached_property
    def pool(self) -> IOPool:
        return io_pool_for(self._store)

    def source(self, access: Access) -> Hosted:
        """A value, to be gone through along its axis, or else in C order."""
        held, value = self._store.host[access.value.id], access.value
        if not isinstance(held, Region):
            if held.nbytes < _LARGE_MAPPING or not is_mapped(held):
                return held
            held = Region.of(InMemory(value.name, held))
        return replace(held, backend=self.pool.reader(held.backend, access.axis or 0, self._order))

    def whole(self, value: Value) -> HostArray:
        held = self._store.host[value.id]
        if isinstance(held, Region):
            held = self.pool.load(held.backend)[within(held.box, whole(held.backend.shape))]
        return normalized(held)

    def target(self, access: Access, empty: Callable[[Spec], HostArray]) -> Hosted:
        """Where to write each element of a value once. `empty` makes an array for it."""
        value, axis, output_targets = access.value, access.axis or 0, self._budget.output_targets
        if output_targets is None or not (sinks := output_targets.sinks_for(value, axis)):
            return self._stored(value, axis, empty)
        self.sunk.append(value)
        targets = [self._writer(sink, access) for sink in sinks]
        if not output_targets.takes_all_of(value) or self._budget.is_read_after(value, self._stage):
            kept = self._stored(value, axis, empty)
            targets.append(kept.backend if isinstance(kept, Region) else InMemory(value.name, kept))
        return Region.of(targets[0] if len(targets) == 1 else Fork(targets))

    def frame_sink(self, access: Access) -> Backend | None:
        """The value's one sink, if that takes zstd's frames and nothing else needs the value."""
        value, targets = access.value, self._budget.output_targets
        if not (targets and (target := targets.target_of(value)) and target.compression == "zstd"):
            return None
        if not targets.takes_all_of(value) or self._budget.is_read_after(value, self._stage):
            return None
        sink, *others = targets.sinks_for(value, access.axis or 0)
        return sink if sink.frames and sink.storage_chunk and not others else None

    def ragged_buffer(self, access: Access) -> RaggedBuffer:
        ragged_buffer = RaggedBuffer(access, self._store)
        self._made[access.value] = ragged_buffer.whole
        return ragged_buffer

    def finish(self) -> None:
        if self.uses_files:
            self.pool.flush()
        self._store.host.update({value.id: made() for value, made in self._made.items()})
        for value in self.sunk:
            assert self._budget.output_targets is not None
            self._budget.output_targets.note_written(value)

    def _writer(self, sink: Backend, access: Access) -> Backend:
        """A thread of the CPU writes a whole tile at once."""
        stage, pool, chunk = self._stage, self.pool, sink.chunk_shape
        is_in_tiles = stage.side == "cpu" and self._order == "tiles"
        if is_in_tiles and chunk and stage.is_aligned(access, chunk):
            return sink
        return pool.writer(sink, access.axis or 0, self._order)

    def _stored(self, value: Value, axis: int, empty: Callable[[Spec], HostArray]) -> Hosted:
        budget, spec = self._budget, value.spec
        if not (spec.ndim and spec.size) or budget.admits(value, self._store.host):
            array = empty(spec)
            self._made[value] = lambda: array
            return array
        column, nbytes = list(spec.shape), min(_COLUMN_BYTES, budget.room // _COLUMNS_IN_MEMORY)
        for other in budget.axes_read(value) - {None, axis}:
            assert other is not None
            column[other] = grown(resized(spec, other, 1).shape, spec, nbytes, [other])[other]
        scratch = budget.scratch.array(value.name, spec, axis, tuple(column))
        self._made[value] = lambda: Region.of(scratch)
        return Region.of(self.pool.writer(scratch, axis, self._order, may_detour=False))


class RaggedBuffer:
    """A ragged value's pieces, in order. Once memory has no room for them, they go to scratch."""

    def __init__(self, access: Access, store: Store) -> None:
        assert access.axis is not None
        self._value, self._axis, self._store = access.value, access.axis, store
        self._pieces: list[HostArray] = []
        self._length = self._nbytes = 0
        self._scratch: FlatFile | None = None

    def place_for(self, piece: Any) -> Hosted:
        """Where to copy the next piece."""
        start, axis, budget = self._length, self._axis, self._store.budget
        self._length += piece.shape[axis]
        self._nbytes += piece.nbytes
        # Joining the pieces takes as much again.
        if self._scratch is None and budget.admits(self._value, self._store.host, 2 * self._nbytes):
            self._pieces.append(np.empty(piece.shape, piece.dtype))
            return self._pieces[-1]
        if self._scratch is None:
            budget.uses_files = True
            self._scratch = budget.scratch.array(self._value.name, Spec.of(piece), axis)
        self._scratch.lengthen(self._length)
        place: Region = chunk_of(Region.of(self._scratch), axis, range(start, self._length))
        return place

    def whole(self) -> Hosted:
        if self._scratch is None:
            pieces = self._pieces
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self._axis)
        region, start = Region.of(self._scratch), 0
        for piece in self._pieces:
            stop = start + piece.shape[self._axis]
            copy_into(chunk_of(region, self._axis, range(start, stop)), piece)
            start = stop
        return region
