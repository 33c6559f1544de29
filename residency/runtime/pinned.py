"""Pinned host memory, and the pool that recycles it for results.

A download into a pinned result lands in place. One into fresh memory needs a second copy and a
page fault per page, which costs more than the link does. Pinning is slow too, so it pays only for
a block that is used again: the first blocks of a size are pinned at once, and further ones, which
suggest that the caller is keeping its results, only when they come back.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections import deque
from concurrent.futures import Executor

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.core.units import MIB, rounded_up
from residency.devices.protocol import Device

_TOUCHED_AT_ONCE = 16 * MIB
#: `y = p(x)` in a loop holds the last result while it makes the next.
_PINNED_AT_ONCE = 2
#: Once the caller keeps this many results, only those this many times larger are worth a block.
_FEW = 16


class PinnedBlock:
    """Whole pages of private host memory, which are unpinned before they are freed."""

    def __init__(self, nbytes: int) -> None:
        page = mmap.PAGESIZE
        self.nbytes = rounded_up(nbytes, page)
        raw = np.empty(self.nbytes + page, np.uint8)
        start = -raw.ctypes.data % page
        self.memory = raw[start : start + self.nbytes]
        self.pinned = False

    def pin(self, device: Device, helpers: Executor) -> None:
        """Pin the block if the system allows. Threads fault its pages in faster than the driver."""
        if self.pinned:
            return
        starts = range(0, self.nbytes, _TOUCHED_AT_ONCE)
        pages = [self.memory[start : start + _TOUCHED_AT_ONCE : mmap.PAGESIZE] for start in starts]
        list(helpers.map(lambda part: part.fill(0), pages))
        self.pinned = device.pin(self.memory)
        if self.pinned:
            weakref.finalize(self, _unpin, device, self.memory, os.getpid()).atexit = False


def _unpin(device: Device, memory: HostArray, process: int) -> None:
    if os.getpid() == process:
        device.unpin(memory)


class _Lease:
    """The base of a result. It dies with the last view of it, unlike the array itself."""

    def __init__(self, block: PinnedBlock, spec: Spec, returned: deque[PinnedBlock]) -> None:
        self.__array_interface__ = np.ndarray(
            spec.shape, spec.dtype, block.memory
        ).__array_interface__
        self._block, self._returned = block, returned

    def __del__(self) -> None:
        self._returned.append(self._block)


class ResultPool:
    """Not thread-safe: its device's lock guards it. Only returning a block may happen anywhere."""

    def __init__(self, device: Device, helpers: Executor, cap: int, smallest: int) -> None:
        self._device, self._helpers = device, helpers
        self._cap, self._smallest = cap, smallest
        self._returned: deque[PinnedBlock] = deque()
        self._idle: list[PinnedBlock] = []
        self._leased: set[PinnedBlock] = set()
        self._most_leased = 0

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in (*self._idle, *self._leased))

    @property
    def idle_bytes(self) -> int:
        """It may be asked without the lock."""
        return sum(block.nbytes for block in (*self._idle.copy(), *self._returned.copy()))

    def empty(self, spec: Spec) -> HostArray:
        """An array to download into: from the pool if it is large and the cap allows."""
        self._collect()
        smallest = self._smallest * (1 if len(self._leased) < _FEW else _FEW)
        block = self._take(nbytes) if (nbytes := spec.nbytes) >= smallest else None
        if block is None:
            return np.empty(spec.shape, spec.dtype)
        self._leased.add(block)
        return np.asarray(_Lease(block, spec, self._returned))

    def release(self) -> None:
        """Free every block that no result is using."""
        self._collect()
        self._idle.clear()
        self._most_leased = 0

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._leased.remove(self._idle[-1])

    def _take(self, nbytes: int) -> PinnedBlock | None:
        def fits(block: PinnedBlock) -> bool:
            return nbytes <= block.nbytes <= 2 * nbytes + mmap.PAGESIZE

        if fitting := list(filter(fits, self._idle)):
            block = min(fitting, key=lambda block: (not block.pinned, block.nbytes))
            self._idle.remove(block)
            block.pin(self._device, self._helpers)
            return block
        leased = sum(block.nbytes for block in self._leased) + nbytes
        if leased > self._cap:
            return None
        # Idle blocks of other sizes go, oldest first, so that the pool stays near its use.
        self._most_leased = max(self._most_leased, leased)
        while self._idle and self.nbytes + nbytes > min(self._cap, 2 * self._most_leased):
            del self._idle[0]
        block = PinnedBlock(nbytes)
        if sum(map(fits, self._leased)) < _PINNED_AT_ONCE:
            block.pin(self._device, self._helpers)
        return block
