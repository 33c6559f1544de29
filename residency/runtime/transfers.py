"""What a stage on the GPU asks of a way to transfer its arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager

from residency.devices.protocol import DeviceArray
from residency.planner.schedule import Access, Key, Stage
from residency.planner.windows import ChunkWindows
from residency.runtime.device_context import DeviceContext
from residency.runtime.stopwatch import Stopwatch
from residency.runtime.store import Store


class Transfers(ABC):
    """The methods are called in this order. A layout of None stands for the merged results."""

    def __init__(
        self, stage: Stage, store: Store, context: DeviceContext, watch: Stopwatch
    ) -> None:
        self._stage, self._store, self._context, self._watch = stage, store, context, watch
        self._device = context.device
        self.live: dict[Key, DeviceArray] = {}
        """The arrays of the chunk in hand."""
        self._leaving: dict[Access, DeviceArray] = {}

    @abstractmethod
    def upload(self) -> Iterator[tuple[ChunkWindows, AbstractContextManager[None]]]:
        """Each chunk, once the compute stream may use its inputs, and a block to compute it in.

        Whole inputs join the store. The block puts the chunk's windows of the others in `live`.
        """

    def take(self, layout: ChunkWindows | None, shares: dict[Access, DeviceArray]) -> None:
        """Hold what is to come down of a chunk. This may still use the compute stream."""
        self._leaving = shares

    @abstractmethod
    def download(self, layout: ChunkWindows | None) -> None:
        """Start the copies of what was last taken."""

    def finish(self, *, has_failed: bool) -> None:
        """Wait for all that is in flight, drop the device arrays, and store the results."""
        self._device.compute.synchronize()
        self._leaving = {}
