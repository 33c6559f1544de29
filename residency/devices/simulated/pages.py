"""A model of managed memory's pages, with assumed costs.

A page lies on one side, on both if it is read mostly, or nowhere until it is touched. Touching it
from a side that lacks it is a fault, and moves it there. The GPU reads a page in place if that is
preferred on the CPU and accessed by the GPU. A prefetch moves pages without faults.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.copies import Advice, PageEvent, PageEventKind, copy_log
from residency.core.costs import Costs, Side
from residency.core.spec import HostArray, storage_of
from residency.core.units import KIB

PAGE_BYTES = 64 * KIB
#: Faults are served in batches. With the link's time, this makes about 10 GB/s.
FAULT_SECONDS = 4e-6
_BITS: dict[Side, int] = {"cpu": 1, "gpu": 2}
_IN_PLACE: set[Advice] = {"preferred on the CPU", "accessed by the GPU"}


@dataclass(slots=True)
class _Block:
    start: int
    sides: HostArray
    """For each page, the bits of the sides that hold it."""
    advice: set[Advice] = field(default_factory=set)


class Pages:
    """Its methods give the seconds that they take. Other memory than managed takes none."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._blocks: dict[int, _Block] = {}

    def add(self, storage: HostArray) -> None:
        sides = np.zeros(-(-storage.nbytes // PAGE_BYTES), np.uint8)
        self._blocks[id(storage)] = _Block(byte_bounds(storage)[0], sides)

    def drop(self, key: int) -> None:
        self._blocks.pop(key, None)

    def holds(self, array: HostArray) -> bool:
        return id(storage_of(array)) in self._blocks

    def advise(self, array: HostArray, advice: Advice) -> None:
        self._blocks[id(storage_of(array))].advice.add(advice)

    def touch(self, array: HostArray, side: Side, *, writes: bool) -> float:
        if not (self._blocks and self.holds(array) and array.size):
            return 0.0
        if side == "gpu" and self._blocks[id(storage_of(array))].advice >= _IN_PLACE:
            return array.nbytes / self._costs.link_rate
        faults, seconds = self._move(array, side, writes)
        _note("GPU fault" if side == "gpu" else "CPU fault", array, faults, 0.0)
        return faults * FAULT_SECONDS + seconds

    def prefetch(self, array: HostArray, side: Side) -> float:
        return self._costs.copy_overhead + self._move(array, side, False)[1] if array.size else 0.0

    def _move(self, array: HostArray, side: Side, writes: bool) -> tuple[int, float]:
        """The pages that this side lacked, and the time to bring those that had data."""
        block, bit = self._blocks[id(storage_of(array))], _BITS[side]
        low, high = (end - block.start for end in byte_bounds(array))
        sides = block.sides[low // PAGE_BYTES : -(-high // PAGE_BYTES)]
        lacking = sides & bit == 0
        nbytes = np.count_nonzero(sides[lacking]) * PAGE_BYTES
        sides[...] = sides | bit if "read-mostly" in block.advice and not writes else bit
        seconds = nbytes / self._costs.link_rate
        _note("up" if side == "gpu" else "down", array, int(nbytes), float(seconds))
        return int(np.count_nonzero(lacking)), float(seconds)


def _note(kind: PageEventKind, array: HostArray, amount: int, seconds: float) -> None:
    if amount and (log := copy_log.get()) is not None:
        log.page_events.append(PageEvent(kind, byte_bounds(array)[0], amount, seconds))
