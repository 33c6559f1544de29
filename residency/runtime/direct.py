"""A stage on the GPU that is too small for the conveyor: whole arrays, one stream, no helpers.

Waking a thread takes about as long as copying a megabyte, and there is nothing to overlap.
"""

from __future__ import annotations

import numpy as np

from residency.core.crossings import Direction
from residency.core.spec import HostArray
from residency.core.units import rounded_up
from residency.devices.protocol import DeviceArray
from residency.io.regions import Hosted, Region
from residency.planner.schedule import Key, Stage, Transfer
from residency.planner.windows import ChunkWindows
from residency.runtime.compute import Computation
from residency.runtime.device_context import DeviceContext
from residency.runtime.sides import DeviceArrays
from residency.runtime.staging import CACHE_LINE
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.trace.trace import Observed


def is_direct(stage: Stage, context: DeviceContext) -> bool:
    return stage.fits_whole(min(context.tuning.direct_bytes, context.tuning.piece_bytes))


class DirectPath:
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        self._stage, self._store, self._context, self._watch = stage, store, context, watch
        self._device = context.device
        self._used = {"up": 0, "down": 0}

    def run(self) -> dict[int, Observed]:
        """Run the stage. However it ends, nothing is in flight afterwards."""
        stage, store, device = self._stage, self._store, self._device
        computation = Computation(stage, DeviceArrays(device), store)
        live: dict[Key, DeviceArray] = {}
        try:
            if stage.uploads:
                self._upload()
            for access in stage.reads:
                live[access.key] = device.contiguous(store.device[access.value.id])
            with self._watch.computing(stage.title):
                computation.chunk(ChunkWindows(stage, 0), live)
            landing = self._download(live) if stage.downloads else []
            store.device.update({a.value.id: live[a.key] for a in stage.keeps if a.key in live})
        finally:
            device.compute.synchronize()
            live.clear()
        for transfer, result, slot in landing:
            if slot is not result:
                self._watch.stage_on_host(result, slot, transfer.crossing.value)
            store.host[transfer.access.value.id] = result
        for value in stage.drops:
            del store.device[value.id]
        return computation.results.observed

    def _upload(self) -> None:
        store, device = self._store, self._device
        values = [transfer.access.value for transfer in self._stage.uploads]
        store.device.update({value.id: device.empty(value.spec) for value in values})
        for transfer, value in zip(self._stage.uploads, values, strict=True):
            if (host := store.host[value.id]).size:
                store.budget.uses_files |= isinstance(host, Region)
                if (slot := self._slot("up", host)) is not host:
                    self._watch.stage_on_host(slot, host, transfer.crossing.value)
                tally = store.meter.tally_for(transfer.crossing)
                self._watch.upload(store.device[value.id], slot, tally, device.compute)

    def _download(
        self, live: dict[Key, DeviceArray]
    ) -> list[tuple[Transfer, HostArray, HostArray]]:
        """Start each download, and give its result with the array in which it lands."""
        device, landing = self._device, []
        for transfer in self._stage.downloads:
            if (source := live.get(transfer.access.key)) is not None:
                result = slot = self._context.results.empty(transfer.access.value.spec)
                if result.size:
                    slot = self._slot("down", result)
                    tally = self._store.meter.tally_for(transfer.crossing)
                    self._watch.download(slot, source, tally, device.compute)
                landing.append((transfer, result, slot))
        return landing

    def _slot(self, direction: Direction, host: Hosted) -> HostArray:
        """Pinned memory for an array: itself if it is pinned, and large enough to ask."""
        stage, context = self._stage, self._context
        is_large = host.nbytes >= context.tuning.smallest_pooled
        if (
            is_large
            and isinstance(host, np.ndarray)
            and host.flags.c_contiguous
            and host.dtype.isnative
            and self._device.is_pinned(host)
        ):
            return host
        padding = CACHE_LINE * (len(stage.uploads) + len(stage.downloads))
        memory = context.staging(direction, stage.moved[direction] + padding)
        start = self._used[direction]
        self._used[direction] += rounded_up(host.nbytes, CACHE_LINE)
        return np.ndarray(host.shape, host.dtype.newbyteorder("="), memory, start)
