"""Managed memory on the simulated device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.copies import Advice
from residency.core.costs import Side
from residency.core.spec import HostArray, Spec
from residency.devices.protocol import Tally
from residency.devices.simulated.arrays import SimulatedArray, data_of
from residency.devices.simulated.memory import Memory
from residency.io.regions import Hosted, copy_into


class SimulatedManaged:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def free_bytes(self) -> int:
        return self._memory.capacity - self._memory.used

    def filled(self, source: Hosted, tally: Tally) -> SimulatedArray:
        spec = Spec.of(source)
        self._memory.adopt(data := np.empty(spec.shape, spec.dtype))
        if spec.size:
            self._touch(data, writes=True)
            copy_into(data, source)
            tally.count("up", spec.nbytes)
        return SimulatedArray(self._memory, data)

    def read(self, target: HostArray, source: SimulatedArray, tally: Tally) -> None:
        data = data_of(source)
        assert self._memory.pages.holds(data)
        if target.size:
            self._touch(data, writes=False)
            np.copyto(target, data)
            tally.count("down", target.nbytes)

    def adopted(self, array: SimulatedArray) -> SimulatedArray:
        is_managed = self._memory.pages.holds(data_of(array))
        return array if is_managed and array.flags.c_contiguous else array.copy(order="C")

    def advise(self, array: SimulatedArray, advice: Advice) -> None:
        self._memory.pages.advise(data_of(array), advice)

    def prefetch(self, array: SimulatedArray, side: Side) -> None:
        with (memory := self._memory).lock:
            memory.issue(memory.compute, memory.pages.prefetch(data_of(array), side))

    @contextlib.contextmanager
    def prefetching_new(self) -> Iterator[None]:
        self._memory.prefetches_new = True
        try:
            yield
        finally:
            self._memory.prefetches_new = False

    def _touch(self, data: HostArray, *, writes: bool) -> None:
        with (memory := self._memory).lock:
            memory.device_history.access(memory.thread, byte_bounds(data), writes=writes)
            memory.thread.clock.seconds += memory.pages.touch(data, "cpu", writes=writes)
