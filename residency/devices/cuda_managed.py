"""CUDA's managed memory. It has not been run on a GPU.

There is no pool: a block that was used again would bring its advice along, and a pool's idle
blocks would hide how much has been asked for.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from residency.core.copies import Advice
from residency.core.costs import Side
from residency.core.errors import DeviceError
from residency.core.spec import HostArray, Spec
from residency.devices.driver import THE_CPU, driver
from residency.devices.protocol import DeviceArray, Tally
from residency.io.regions import Hosted, copy_into

#: The driver's number for each, and the side that it names.
_ADVICE: dict[Advice, tuple[int, Side]] = {
    "read-mostly": (1, "gpu"),
    "preferred on the GPU": (3, "gpu"),
    "preferred on the CPU": (3, "cpu"),
    "accessed by the GPU": (5, "gpu"),
}
#: The driver moves pages in blocks of up to 2 MiB, and others allocate too.
_MOST = 0.8


class CudaManaged:
    def __init__(self, cupy: Any, index: int, stream: Any) -> None:
        self._cupy, self._index, self._stream = cupy, index, stream
        self._prefetches_new = False

    def free_bytes(self) -> int:
        with self._cupy.cuda.Device(self._index) as device:
            if not device.attributes["ConcurrentManagedAccess"]:
                raise DeviceError(
                    "This system cannot move managed memory on demand, as on Windows and WSL.\n"
                    "Use a strategy with explicit copies."
                )
            return int(device.mem_info[0] * _MOST)

    def allocate(self, size: int) -> Any:
        pointer = self._cupy.cuda.malloc_managed(size)
        if size and self._prefetches_new:
            driver().prefetch(pointer.ptr, size, self._index, self._stream.ptr)
        return pointer

    def filled(self, source: Hosted, tally: Tally) -> DeviceArray:
        spec = Spec.of(source)
        array = self._cupy.empty(spec.shape, spec.dtype)
        if spec.size:
            copy_into(_on_the_host(array), source)
            tally.count("up", spec.nbytes)
        return array

    def read(self, target: HostArray, source: DeviceArray, tally: Tally) -> None:
        if target.size:
            np.copyto(target, _on_the_host(source))
            tally.count("down", target.nbytes)

    def adopted(self, array: DeviceArray) -> DeviceArray:
        is_managed = not array.size or driver().kind_of(array.data.ptr) == "managed"
        return array if is_managed and array.flags.c_contiguous else array.copy(order="C")

    def advise(self, array: DeviceArray, advice: Advice) -> None:
        number, side = _ADVICE[advice]
        if array.size:
            driver().advise(array.data.ptr, array.nbytes, number, self._number_of(side))

    def prefetch(self, array: DeviceArray, side: Side) -> None:
        if array.size:
            driver().prefetch(array.data.ptr, array.nbytes, self._number_of(side), self._stream.ptr)

    @contextlib.contextmanager
    def prefetching_new(self) -> Iterator[None]:
        self._prefetches_new = True
        try:
            yield
        finally:
            self._prefetches_new = False

    def _number_of(self, side: Side) -> int:
        return self._index if side == "gpu" else THE_CPU


def _on_the_host(array: DeviceArray) -> HostArray:
    memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    return np.ndarray(array.shape, array.dtype, memoryview(memory))
