"""A stage on the GPU with nothing to overlap: whole arrays, one stream, and no helpers.

Its arrays cross in one of two ways. Small ones are copied directly, since waking a thread takes
about as long as copying a megabyte. In managed memory the host writes and reads, and the driver
moves pages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from residency.core.crossings import Direction
from residency.core.spans import Activity, timed
from residency.core.spec import HostArray
from residency.core.units import rounded_up
from residency.devices.protocol import DeviceArray
from residency.io.regions import Hosted, Region
from residency.planner.schedule import Hint, Key, Paging, Stage, Transfer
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


def run_whole(
    stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
) -> dict[int, Observed]:
    """Run the stage. However it ends, nothing is in flight afterwards."""
    device, live = context.device, dict[Key, DeviceArray]()
    transfers = (_Managed if stage.paging else _Direct)(stage, store, context, watch)
    computation = Computation(stage, DeviceArrays(device), store)
    try:
        transfers.upload()
        for access in stage.reads:
            live[access.key] = device.contiguous(store.device[access.value.id])
        with watch.computing(stage.title), transfers.computing(live):
            computation.chunk(ChunkWindows(stage, 0), live)
        transfers.download(live)
        store.device.update({a.value.id: live[a.key] for a in stage.keeps if a.key in live})
    finally:
        device.compute.synchronize()
        live.clear()
    transfers.deliver()
    for value in stage.drops:
        del store.device[value.id]
    return computation.results.observed


@dataclass
class _Transfers:
    _stage: Stage
    _store: Store
    _context: DeviceContext
    _watch: Stopwatch

    def computing(self, live: dict[Key, DeviceArray]) -> AbstractContextManager[None]:
        return nullcontext()

    def deliver(self) -> None:
        """Once the device is idle."""


class _Managed(_Transfers):
    def upload(self) -> None:
        store, managed = self._store, self._context.device.managed
        for transfer in self._stage.uploads:
            host = store.host[(value := transfer.access.value).id]
            store.budget.uses_files |= (is_stored := isinstance(host, Region))
            tally = store.meter.tally_for(transfer.crossing)
            with timed(None if is_stored else "staging", value.name, host.nbytes):
                store.device[value.id] = managed.filled(host, tally)
        self._follow(self._paging.before, {(k, ()): x for k, x in store.device.items()})

    @contextmanager
    def computing(self, live: dict[Key, DeviceArray]) -> Iterator[None]:
        managed = self._context.device.managed
        with managed.prefetching_new() if self._paging.prefetches_new else nullcontext():
            yield
            # A kernel may hand back an array that it already had, which the host cannot read.
            for key in (access.key for access in self._stage.outliving if access.key in live):
                live[key] = managed.adopted(live[key])

    def download(self, live: dict[Key, DeviceArray]) -> None:
        self._follow(self._paging.after, live)
        self._context.device.compute.synchronize()
        for transfer in (each for each in self._stage.downloads if each.access.key in live):
            value = transfer.access.value
            result = self._store.host[value.id] = np.empty(value.spec.shape, value.spec.dtype)
            tally = self._store.meter.tally_for(transfer.crossing)
            with timed("staging", value.name, result.nbytes):
                self._context.device.managed.read(result, live[transfer.access.key], tally)

    @property
    def _paging(self) -> Paging:
        assert self._stage.paging is not None
        return self._stage.paging

    def _follow(self, hints: Iterable[Hint], arrays: dict[Key, DeviceArray]) -> None:
        device = self._context.device
        for hint in hints:
            if (array := arrays.get((hint.value.id, ()))) is None:
                continue
            for advice in hint.advice:
                device.managed.advise(array, advice)
            if hint.prefetch is not None:
                way: Activity = "copy-in" if hint.prefetch == "gpu" else "copy-out"
                with self._watch.timing(device.compute, way, hint.value.name, array.nbytes):
                    device.managed.prefetch(array, hint.prefetch)


@dataclass
class _Direct(_Transfers):
    _used: dict[Direction, int] = field(default_factory=lambda: {"up": 0, "down": 0})
    _landing: list[tuple[Transfer, HostArray, HostArray]] = field(default_factory=list)
    """Each download's result, with the array in which it lands."""

    def upload(self) -> None:
        store, device = self._store, self._context.device
        values = [transfer.access.value for transfer in self._stage.uploads]
        store.device.update({value.id: device.empty(value.spec) for value in values})
        for transfer, value in zip(self._stage.uploads, values, strict=True):
            if (host := store.host[value.id]).size:
                store.budget.uses_files |= isinstance(host, Region)
                if (slot := self._slot("up", host)) is not host:
                    self._watch.stage_on_host(slot, host, transfer.crossing.value)
                tally = store.meter.tally_for(transfer.crossing)
                self._watch.upload(store.device[value.id], slot, tally, device.compute)

    def download(self, live: dict[Key, DeviceArray]) -> None:
        for transfer in self._stage.downloads:
            if (source := live.get(transfer.access.key)) is not None:
                result = slot = self._context.results.empty(transfer.access.value.spec)
                if result.size:
                    slot = self._slot("down", result)
                    tally = self._store.meter.tally_for(transfer.crossing)
                    self._watch.download(slot, source, tally, self._context.device.compute)
                self._landing.append((transfer, result, slot))

    def deliver(self) -> None:
        for transfer, result, slot in self._landing:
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
