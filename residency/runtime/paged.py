"""A stage on the GPU in managed memory. The host writes and reads, and the driver moves pages."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np

from residency.core.spans import Activity, timed
from residency.devices.protocol import DeviceArray
from residency.io.regions import Region
from residency.planner.schedule import Hint, Key, Stage
from residency.planner.windows import ChunkWindows
from residency.runtime.compute import Computation
from residency.runtime.device_context import DeviceContext
from residency.runtime.sides import DeviceArrays
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store
from residency.trace.trace import Observed


class Paged:
    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        assert stage.paging is not None
        self._stage, self._paging, self._store, self._watch = stage, stage.paging, store, watch
        self._device, self._managed = context.device, context.device.managed

    def run(self) -> dict[int, Observed]:
        """Run the stage. However it ends, nothing is in flight afterwards."""
        stage, store, device = self._stage, self._store, self._device
        computation = Computation(stage, DeviceArrays(device), store)
        live: dict[Key, DeviceArray] = {}
        try:
            self._write()
            live |= {a.key: device.contiguous(store.device[a.value.id]) for a in stage.reads}
            self._follow(self._paging.before, {(k, None): x for k, x in store.device.items()})
            new = self._managed.prefetching_new() if self._paging.prefetches_new else nullcontext()
            with self._watch.computing(stage.title), new:
                computation.chunk(ChunkWindows(stage, 0), live)
                # A kernel may hand back an array that it already had, which the host cannot read.
                for key in (access.key for access in stage.outliving if access.key in live):
                    live[key] = self._managed.adopted(live[key])
            self._follow(self._paging.after, live)
            device.compute.synchronize()
            self._read(live)
            store.device.update({a.value.id: live[a.key] for a in stage.keeps if a.key in live})
        finally:
            device.compute.synchronize()
            live.clear()
        for value in stage.drops:
            del store.device[value.id]
        return computation.results.observed

    def _write(self) -> None:
        store = self._store
        for transfer in self._stage.uploads:
            host = store.host[(value := transfer.access.value).id]
            store.budget.uses_files |= (is_stored := isinstance(host, Region))
            tally = store.meter.tally_for(transfer.crossing)
            with timed(None if is_stored else "staging", value.name, host.nbytes):
                store.device[value.id] = self._managed.filled(host, tally)

    def _read(self, live: dict[Key, DeviceArray]) -> None:
        for transfer in (each for each in self._stage.downloads if each.access.key in live):
            value = transfer.access.value
            result = self._store.host[value.id] = np.empty(value.spec.shape, value.spec.dtype)
            tally = self._store.meter.tally_for(transfer.crossing)
            with timed("staging", value.name, result.nbytes):
                self._managed.read(result, live[transfer.access.key], tally)

    def _follow(self, hints: Iterable[Hint], arrays: dict[Key, DeviceArray]) -> None:
        for hint in hints:
            if (array := arrays.get((hint.value.id, None))) is None:
                continue
            for advice in hint.advice:
                self._managed.advise(array, advice)
            if hint.prefetch is not None:
                way: Activity = "copy-in" if hint.prefetch == "gpu" else "copy-out"
                with self._watch.timing(self._device.compute, way, hint.value.name, array.nbytes):
                    self._managed.prefetch(array, hint.prefetch)
