"""Small arrays are copied directly: waking a thread takes as long as copying a megabyte."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from residency.core.crossings import Direction
from residency.core.spec import HostArray
from residency.core.units import rounded_up
from residency.io.regions import Hosted, Region
from residency.planner.schedule import Stage, Transfer
from residency.planner.windows import ChunkWindows
from residency.runtime.device_context import DeviceContext
from residency.runtime.staging import CACHE_LINE
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.runtime.transfers import Transfers


class Direct(Transfers):
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        super().__init__(stage, store, context, watch)
        self._used: dict[Direction, int] = {"up": 0, "down": 0}
        self._landing: list[tuple[Transfer, HostArray, HostArray]] = []
        """Each download's result, with the array in which it lands."""

    def upload(self) -> Iterator[tuple[ChunkWindows, AbstractContextManager[None]]]:
        store, device = self._store, self._device
        values = [transfer.access.value for transfer in self._stage.uploads]
        store.buffers.whole.update({value.id: device.empty(value.spec) for value in values})
        for transfer, value in zip(self._stage.uploads, values, strict=True):
            if (host := store.host[value.id]).size:
                store.budget.uses_files |= isinstance(host, Region)
                if (slot := self._slot("up", host)) is not host:
                    self._watch.stage_on_host(slot, host, transfer.crossing.value)
                tally = store.meter.tally_for(transfer.crossing)
                self._watch.upload(store.buffers.whole[value.id], slot, tally, device.compute)
        yield ChunkWindows(self._stage, 0), nullcontext()

    def download(self, layout: ChunkWindows | None) -> None:
        for transfer in self._stage.downloads:
            if (source := self._leaving.get(transfer.access)) is not None:
                result = slot = self._context.results.empty(transfer.access.value.spec)
                if result.size:
                    slot = self._slot("down", result)
                    tally = self._store.meter.tally_for(transfer.crossing)
                    self._watch.download(slot, source, tally, self._device.compute)
                self._landing.append((transfer, result, slot))

    def finish(self, *, has_failed: bool) -> None:
        super().finish(has_failed=has_failed)
        for transfer, result, slot in () if has_failed else self._landing:
            if slot is not result:
                self._watch.stage_on_host(result, slot, transfer.crossing.value)
            self._store.host[transfer.access.value.id] = result

    def _slot(self, direction: Direction, host: Hosted) -> HostArray:
        """Pinned memory for an array: itself if it is pinned, and large enough to ask."""
        stage, context = self._stage, self._context
        is_large = host.nbytes >= context.tuning.smallest_pooled
        if (
            is_large
            and isinstance(host, np.ndarray)
            and host.flags.c_contiguous
            and host.dtype.isnative
            and context.device.is_pinned(host)
        ):
            return host
        padding = CACHE_LINE * (len(stage.uploads) + len(stage.downloads))
        memory = context.staging(direction, stage.moved[direction] + padding)
        start = self._used[direction]
        self._used[direction] += rounded_up(host.nbytes, CACHE_LINE)
        return np.ndarray(host.shape, host.dtype.newbyteorder("="), memory, start)
