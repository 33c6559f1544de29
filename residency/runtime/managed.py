"""In managed memory the host writes and reads, and the driver moves pages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from residency.core.spans import Activity, timed
from residency.devices.protocol import DeviceArray
from residency.io.regions import Region
from residency.ir.nodes import ValueId
from residency.planner.schedule import Hint, Paging
from residency.planner.windows import ChunkWindows
from residency.runtime.transfers import Transfers


class Managed(Transfers):
    def upload(self) -> Iterator[tuple[ChunkWindows, AbstractContextManager[None]]]:
        store, managed = self._store, self._device.managed
        for transfer in self._stage.uploads:
            host = store.host[(value := transfer.access.value).id]
            store.budget.uses_files |= (is_stored := isinstance(host, Region))
            tally = store.meter.tally_for(transfer.crossing)
            with timed(None if is_stored else "staging", value.name, host.nbytes):
                store.buffers.whole[value.id] = managed.filled(host, tally)
        self._follow(self._paging.before, store.buffers.whole)
        yield ChunkWindows(self._stage, 0), self._computing()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        managed, live = self._device.managed, self.live
        with managed.prefetching_new() if self._paging.prefetches_new else nullcontext():
            yield
            # A kernel may hand back an array that it already had, which the host cannot read.
            for key in (access.key for access in self._stage.outliving if access.key in live):
                live[key] = managed.adopted(live[key])

    def download(self, layout: ChunkWindows | None) -> None:
        self._follow(self._paging.after, {a.value.id: x for a, x in self._leaving.items()})
        self._device.compute.synchronize()
        for transfer in (each for each in self._stage.downloads if each.access in self._leaving):
            value = transfer.access.value
            result = self._store.host[value.id] = np.empty(value.spec.shape, value.spec.dtype)
            tally = self._store.meter.tally_for(transfer.crossing)
            with timed("staging", value.name, result.nbytes):
                self._device.managed.read(result, self._leaving[transfer.access], tally)

    @property
    def _paging(self) -> Paging:
        assert self._stage.paging is not None
        return self._stage.paging

    def _follow(self, hints: Iterable[Hint], arrays: Mapping[ValueId, DeviceArray]) -> None:
        device = self._device
        for hint in hints:
            if (array := arrays.get(hint.value.id)) is None:
                continue
            for advice in hint.advice:
                device.managed.advise(array, advice)
            if hint.prefetch is not None:
                way: Activity = "copy-in" if hint.prefetch == "gpu" else "copy-out"
                with self._watch.timing(device.compute, way, hint.value.name, array.nbytes):
                    device.managed.prefetch(array, hint.prefetch)
