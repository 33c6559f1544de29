"""Memory for the blocks of one reader or writer, which is used again as they go out of use."""

from __future__ import annotations

import math
import weakref

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.io.boxes import Shape


class BlockPool:
    """The system clears fresh pages, and that takes about as long as decompressing them."""

    def __init__(self, largest: Spec) -> None:
        self._largest = largest
        self._free: list[HostArray] = []

    def empty(self, shape: Shape) -> HostArray:
        dtype = self._largest.dtype
        if dtype.hasobject:
            return np.empty(shape, dtype)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(self._largest.nbytes, np.uint8)
        # Every view has this array for its base, since what lies under it is no array.
        flat = np.frombuffer(memory.data, dtype, math.prod(shape))
        weakref.finalize(flat, self._free.append, memory)
        return flat.reshape(shape)
