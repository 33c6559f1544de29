"""A NumPy array as a backend, be it in memory or mapped from a file."""

from __future__ import annotations

import contextlib
import mmap
import operator
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from residency.core.spec import HostArray, Spec
from residency.io.boxes import Box, flat_chunk, whole, within
from residency.io.mappings import Mapped, mapped
from residency.io.regions import Backend


class InMemory(Backend):
    """A mapped file's pages are let go after each copy, so that the process does not grow."""

    def __init__(self, name: str, array: HostArray) -> None:
        super().__init__(name, Spec.of(array))
        self.origin, self._array = array, np.asarray(array)
        self._shared: Mapped | None = None
        if (found := mapped(array)) is None:
            self.activity = "staging"
        else:
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            self.storage_chunk = flat_chunk(self.spec, order)
            if found.is_shared and hasattr(mmap, "MADV_DONTNEED"):  # Others would lose changes.
                self._shared = found

    def view(self, box: Box) -> HostArray | None:
        return None if self._shared else self._part(box)

    def lend(self, box: Box) -> HostArray:
        part = self._part(box)
        if self._shared:
            weakref.finalize(part, self._let_go, self._part(box)).atexit = False
        return part

    def _read(self, box: Box, target: HostArray) -> None:
        np.copyto(target, part := self._part(box))
        self._let_go(part)

    def _write(self, box: Box, source: HostArray) -> None:
        np.copyto(part := self._part(box), source)
        self._let_go(part)

    def _part(self, box: Box) -> HostArray:
        part: HostArray = self._array[within(box, whole(self.shape))]
        return part

    def _let_go(self, part: HostArray) -> None:
        """The pages of a thinner part are soon needed for the next."""
        if (
            self._shared
            and self.storage_chunk
            and all(map(operator.ge, part.shape, self.storage_chunk))
        ):
            mapping, address, *_ = self._shared
            low, high = (end - address for end in byte_bounds(part))
            low -= low % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # Locked pages stay.
                mapping.madvise(mmap.MADV_DONTNEED, low, high - low)
