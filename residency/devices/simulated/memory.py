"""The simulated device's memory: finite, separate from the host's, and watched for races."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.copies import Copy, copy_log, running_kernel
from residency.core.costs import Costs
from residency.core.crossings import Direction
from residency.core.errors import OutOfMemoryError
from residency.core.lines import users_line
from residency.core.locks import lasting_lock
from residency.core.spec import HostArray, gpu_holds, storage_of
from residency.core.units import format_bytes
from residency.devices.protocol import Meter
from residency.devices.simulated.pages import Pages
from residency.devices.simulated.races import Actor, Clock, History, RaceError, Span

_EVERYTHING: Span = (0, 2**64)


class Memory:
    """The state that a simulated device's streams and arrays share."""

    def __init__(self, capacity: int, costs: Costs) -> None:
        self.capacity = capacity
        self.costs = costs
        self.used = 0
        self.meter = Meter()
        self.pages = Pages(costs)
        self.is_managed = self.prefetches_new = False
        """Whether what is allocated now is managed memory, and has its pages on the GPU at once."""
        self.lock = lasting_lock()
        self.compute = Actor("the compute stream")
        self.issuer: Actor | None = None
        self.device_history = History("device")
        self.host_history = History("host")
        self._threads = threading.local()
        self._thread_count = 0
        self._allocated: set[int] = set()
        self._bad_frees: list[str] = []

    @property
    def thread(self) -> Actor:
        """The calling host thread."""
        actor: Actor | None = getattr(self._threads, "actor", None)
        if actor is None:
            with self.lock:
                self._thread_count += 1
                actor = self._threads.actor = Actor(f"host thread {self._thread_count}")
        return actor

    def issue(self, stream: Actor, seconds: float) -> None:
        """Start work on a stream. It follows whatever the issuing thread has waited for."""
        stream.clock.merge(self.thread.clock)
        stream.clock.seconds += seconds

    def launch(self, reads: Iterable[HostArray], writes: Iterable[HostArray]) -> None:
        """Account for one array operation on the compute stream."""
        touched = [(array, False) for array in reads] + [(array, True) for array in writes]
        with self.lock:
            seconds = self.costs.gpu_seconds(sum(array.nbytes for array, _ in touched))
            paging = sum(self.pages.touch(a, "gpu", writes=written) for a, written in touched)
            self.issue(self.compute, seconds + paging)
            for array, written in touched:
                self.device_history.access(self.compute, byte_bounds(array), writes=written)

    def note_copy(self, direction: Direction, nbytes: int, *, pinned: bool) -> None:
        """Tell an audit, as CUPTI would."""
        if nbytes and (log := copy_log.get()) is not None:
            copy = Copy(
                direction=direction,
                nbytes=nbytes,
                seconds=self.costs.link_seconds(nbytes),
                pinned=pinned,
                line=users_line(sys._getframe()) or log.line,
                kernel=running_kernel.get(),
            )
            log.copies.append(copy)

    def holds(self, array: HostArray) -> bool:
        return id(storage_of(array)) in self._allocated

    def adopt(self, array: HostArray) -> None:
        """Count an array's storage as device memory, from now until it is collected."""
        if not gpu_holds(array.dtype):
            raise TypeError(f"A GPU has no dtype {array.dtype}.")
        storage = storage_of(array)
        with self.lock:
            self.meter.check(storage.nbytes)
            if self.used + storage.nbytes > self.capacity:
                raise OutOfMemoryError(
                    f"The simulated device has no room for {format_bytes(storage.nbytes)}: "
                    f"{format_bytes(self.used)} of its {format_bytes(self.capacity)} are in use."
                )
            self.used += storage.nbytes
            self.meter.hold(storage.nbytes)
            self._allocated.add(id(storage))
            if self.is_managed:
                self.pages.add(storage)
                if self.prefetches_new:
                    self.issue(self.compute, self.pages.prefetch(storage, "gpu"))
        freed = (id(storage), byte_bounds(storage), storage.nbytes, self.meter)
        weakref.finalize(storage, self._free, *freed).atexit = False

    def settle(self) -> None:
        """Check that nothing is in flight or was freed in flight, and forget the history."""
        with self.lock:
            try:
                if self._bad_frees:
                    raise RaceError(self._bad_frees[0])
                for history in (self.device_history, self.host_history):
                    history.check(self.thread.clock, _EVERYTHING, "the run gives up", writes=True)
            finally:
                self._bad_frees.clear()
                self.device_history.clear()
                self.host_history.clear()

    def _free(self, key: int, span: Span, nbytes: int, meter: Meter) -> None:
        with self.lock:
            self.used -= nbytes
            meter.hold(-nbytes)
            self._allocated.discard(key)
            self.pages.drop(key)
            # The next operation on the compute stream may reuse the block.
            reuse = Clock()
            reuse.merge(self.compute.clock)
            reuse.merge(self.thread.clock)
            # A profiler that holds a frame, as Dask's does, frees it later, and on its own thread.
            reuse.merge(self.issuer.clock if self.issuer else Clock())
            try:
                self.device_history.check(reuse, span, "the run frees", writes=True)
            except RaceError as error:  # A finalizer cannot raise, so `settle` does.
                self._bad_frees.append(str(error))


def poison(array: HostArray) -> HostArray:
    """Fill fresh memory with what stands out: NaNs, -1 or the largest unsigned integer."""
    array[...] = np.nan if array.dtype.kind in "fc" else np.array(-1).astype(array.dtype)
    return array
