"""A stage on the GPU: computing each chunk, and keeping what stays there.

Its arrays cross by the conveyor, directly if they are small, or as pages of managed memory.
"""

from __future__ import annotations

import numpy as np

from residency.core.buffer_cache import Slice
from residency.core.pieces import box_of, part_of
from residency.devices.protocol import DeviceArray
from residency.ir.nodes import ValueId
from residency.planner.schedule import Access, Stage
from residency.planner.windows import ChunkWindows
from residency.runtime.compute import Computation
from residency.runtime.conveyor import Conveyor
from residency.runtime.device_context import DeviceContext
from residency.runtime.direct import Direct
from residency.runtime.managed import Managed
from residency.runtime.sides import DeviceArrays
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.transfers import Transfers
from residency.trace.outcome import Observed


def transfers_for(stage: Stage, context: DeviceContext) -> type[Transfers]:
    is_small = stage.fits_whole(min(context.tuning.direct_bytes, context.tuning.piece_bytes))
    return Managed if stage.paging else Direct if is_small else Conveyor


class DeviceStage:
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        self._stage, self._store, self._device, self._watch = stage, store, context.device, watch
        self._transfers = transfers_for(stage, context)(stage, store, context, watch)
        self._computation = Computation(stage, DeviceArrays(context.device), store)
        self._live = self._transfers.live
        self._kept: dict[Access, list[DeviceArray]] = {}
        """What stays: one whole array each, or a ragged value's pieces."""
        self._caching: dict[ValueId, Slice] = {}

    def run(self) -> dict[int, Observed]:
        """However it ends, nothing is in flight afterwards."""
        stage, store, has_failed = self._stage, self._store, True
        try:
            self._run_chunks()
            has_failed = False
        finally:
            try:
                self._transfers.finish(has_failed=has_failed)
            finally:
                for held in (self._live, self._kept, self._caching, self._computation):
                    held.clear()
        for value in stage.drops:
            del store.buffers.whole[value.id]
        for prefix in stage.uncached:
            store.buffers.slices.pop(prefix.value.id, None)
        return self._computation.results.observed

    def _run_chunks(self) -> None:
        stage, store, device, transfers = self._stage, self._store, self._device, self._transfers
        for access in filter(stage.is_placed, stage.keeps):
            self._kept[access] = [device.empty(access.value.spec)]
        self._caching = {
            x.value.id: Slice(device.empty(x.spec), x.axis, range(x.length)) for x in stage.caching
        }
        for layout, computing in transfers.upload():
            with self._watch.computing(stage.title):
                with computing:
                    self._compute(layout)
                self._share_out(layout)
            transfers.download(layout)
        self._live.update(self._computation.finish())
        if self._live:
            self._share_out(None)
            transfers.download(None)
        for access, parts in self._kept.items():
            whole = parts[0] if len(parts) == 1 else np.concatenate(parts, access.axis)
            store.buffers.whole[access.value.id] = whole
        store.buffers.slices.update(self._caching)

    def _compute(self, layout: ChunkWindows) -> None:
        self._fill_prefixes(self._stage.host_reads, layout)
        for access in self._stage.reads:
            if all(held := layout.held(access)):
                window = box_of(self._store.buffers.whole[access.value.id], access.axes, held)
                self._live[access.key] = self._device.contiguous(window)
        self._computation.chunk(layout, self._live)

    def _share_out(self, layout: ChunkWindows | None) -> None:
        """Keep or hand on this chunk's share of each value, or else the merged results."""
        stage, live = self._stage, self._live
        shares: dict[Access, DeviceArray] = {}
        for access in (a for a in stage.outliving if a.key in live):
            if layout is None or not stage.is_placed(access):
                shares[access] = live[access.key]
            elif all(owned := layout.owned(access)):
                shares[access] = part_of(live[access.key], access.axes, layout.held(access), owned)
        if layout is not None:
            self._fill_prefixes(stage.outliving, layout)
        for access in (a for a in stage.keeps if a in shares):
            if layout is not None and stage.is_placed(access):
                target = box_of(self._kept[access][0], access.axes, layout.owned(access))
                target[...] = shares[access]
            else:  # A ragged piece may be a view of a buffer in the conveyor's ring.
                kept = shares[access].copy() if access in stage.ragged else shares[access]
                self._kept.setdefault(access, []).append(kept)
        self._transfers.take(layout, shares)
        live.clear()

    def _fill_prefixes(self, accesses: list[Access], layout: ChunkWindows) -> None:
        for access in (a for a in accesses if a.value.id in self._caching and a.key in self._live):
            array, axis, span = self._caching[access.value.id]
            if axis == access.axis:
                own, *others = layout.owned(access)
                if all(box := (range(own.start, min(own.stop, span.stop)), *others)):
                    part = part_of(self._live[access.key], access.axes, layout.held(access), box)
                    box_of(array, access.axes, box)[...] = part
