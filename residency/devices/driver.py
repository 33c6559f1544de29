"""The few calls that are made to CUDA's driver itself, where CuPy is absent or lacks them."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Literal

from residency.core.errors import DeviceError

MemoryKind = Literal["pageable", "pinned", "device", "managed"]

#: In the place of a device's number.
THE_CPU = -1
_NOT_INITIALIZED = 3
_MEMORY_TYPE, _IS_MANAGED = 2, 8
_KINDS: dict[int, MemoryKind] = {0: "pageable", 1: "pinned"}


class CudaDriver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._cuda = library

    @property
    def library(self) -> ctypes.CDLL:
        return self._cuda

    def is_initialized(self) -> bool:
        return bool(self._cuda.cuCtxGetCurrent(byref(c_void_p())) != _NOT_INITIALIZED)

    def devices_in_use(self) -> list[int]:
        """Those on which this process has started CUDA."""
        count, active, found = c_int(), c_int(), []
        self._cuda.cuDeviceGetCount(byref(count))
        for device in range(count.value):
            self._cuda.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(active))
            found += [device] * bool(active.value)
        return found

    def synchronize(self) -> None:
        """Wait for all the work of this process. A fault in that work is left to its owner."""
        cuda, context = self._cuda, c_void_p()
        cuda.cuCtxSynchronize()
        for device in self.devices_in_use():
            if not cuda.cuDevicePrimaryCtxRetain(byref(context), device):
                cuda.cuCtxPushCurrent_v2(context)
                cuda.cuCtxSynchronize()
                cuda.cuCtxPopCurrent_v2(byref(context))
                cuda.cuDevicePrimaryCtxRelease_v2(device)

    def kind_of(self, address: int) -> MemoryKind | None:
        """None if the driver cannot tell."""
        kind, is_managed = c_uint(), c_uint()
        wanted = (c_int * 2)(_MEMORY_TYPE, _IS_MANAGED)
        places = (c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(is_managed))
        if self._cuda.cuPointerGetAttributes(2, wanted, places, c_uint64(address)):
            return None
        return "managed" if is_managed.value else _KINDS.get(kind.value, "device")

    def advise(self, address: int, nbytes: int, advice: int, device: int) -> None:
        """CuPy cannot name the CPU under CUDA 13. The driver keeps the entry that can."""
        self._call("cuMemAdvise", c_uint64(address), c_size_t(nbytes), advice, device)

    def prefetch(self, address: int, nbytes: int, device: int, stream: int) -> None:
        place = c_uint64(address), c_size_t(nbytes)
        self._call("cuMemPrefetchAsync", *place, device, c_void_p(stream))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            raise DeviceError(
                f"The driver refused {name}, with error {status}.\n"
                "Use prefetch=False, or a strategy with explicit copies."
            )


@functools.cache
def driver() -> CudaDriver:
    """Loading it starts nothing."""
    try:
        return CudaDriver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError:
        raise DeviceError(
            "No NVIDIA driver was found, so there are no real copies to see.\n"
            'Without a GPU, run a pipeline with device="simulated" and audit=True.'
        ) from None
