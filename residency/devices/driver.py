"""The few calls that are made to CUDA's driver itself, where CuPy is absent or lacks them."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Literal

from residency.core.errors import DeviceError

MemoryKind = Literal["pageable", "pinned", "device", "managed"]

#: In the place of a device's number.
THE_CPU = -1
_KINDS: dict[int, MemoryKind] = {0: "pageable", 1: "pinned"}


class CudaDriver:
    """Each function of NVIDIA's bindings returns a status, which is 0 if it worked, and results."""

    def __init__(self, bindings: Any) -> None:
        self._cuda = bindings

    def is_initialized(self) -> bool:
        status, _ = self._cuda.cuCtxGetCurrent()
        return bool(status != self._cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED)

    def devices_in_use(self) -> list[int]:
        """Those on which this process has started CUDA."""
        devices = range(self._cuda.cuDeviceGetCount()[1] or 0)
        return [each for each in devices if self._cuda.cuDevicePrimaryCtxGetState(each)[2]]

    def synchronize(self) -> None:
        """Wait for all the work of this process. A fault in that work is left to its owner."""
        cuda = self._cuda
        cuda.cuCtxSynchronize()
        for device in self.devices_in_use():
            status, context = cuda.cuDevicePrimaryCtxRetain(device)
            if not status:
                cuda.cuCtxPushCurrent(context)
                cuda.cuCtxSynchronize()
                cuda.cuCtxPopCurrent()
                cuda.cuDevicePrimaryCtxRelease(device)

    def kind_of(self, address: int) -> MemoryKind | None:
        """None if the driver cannot tell."""
        names = self._cuda.CUpointer_attribute
        wanted = [names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, names.CU_POINTER_ATTRIBUTE_IS_MANAGED]
        status, found = self._cuda.cuPointerGetAttributes(len(wanted), wanted, address)
        return None if status else "managed" if found[1] else _KINDS.get(int(found[0]), "device")

    def advise(self, address: int, nbytes: int, advice: int, device: int) -> None:
        """CuPy cannot name the CPU under CUDA 13."""
        what = self._cuda.CUmem_advise(advice)
        self._call("cuMemAdvise", address, nbytes, what, self._location(device))

    def prefetch(self, address: int, nbytes: int, device: int, stream: int) -> None:
        self._call("cuMemPrefetchAsync", address, nbytes, self._location(device), 0, stream)

    def _location(self, device: int) -> Any:
        location, kind = self._cuda.CUmemLocation(), "HOST" if device == THE_CPU else "DEVICE"
        location.type = getattr(self._cuda.CUmemLocationType, f"CU_MEM_LOCATION_TYPE_{kind}")
        location.id = max(device, 0)
        return location

    def _call(self, name: str, *arguments: object) -> None:
        """The bindings for CUDA 12 have the form that takes a location under another name."""
        (status,) = getattr(self._cuda, f"{name}_v2", getattr(self._cuda, name))(*arguments)
        if status:
            raise DeviceError(
                f"The driver refused {name}, with error {int(status)}.\n"
                "Use prefetch=False, or a strategy with explicit copies."
            )


@functools.cache
def driver() -> CudaDriver:
    """Loading it starts nothing."""
    try:
        (found := CudaDriver(importlib.import_module("cuda.bindings.driver"))).is_initialized()
    except (ImportError, RuntimeError):
        raise DeviceError(
            "No NVIDIA driver was found, so there are no real copies to see.\n"
            'Without a GPU, run a pipeline with device="simulated" and audit=True.'
        ) from None
    return found
