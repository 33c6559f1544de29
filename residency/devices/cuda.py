"""A CUDA GPU, through CuPy. It imports CuPy only when a device opens."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from residency.core.costs import Gpu
from residency.core.crossings import Direction
from residency.core.errors import DeviceError, InputError
from residency.core.namespaces import is_cupy
from residency.core.spec import HostArray, Spec
from residency.devices import nvcomp, relay
from residency.devices.cuda_managed import CudaManaged
from residency.devices.cuda_memory import FftPlans, largest_block, metered, pool_of, unmetered
from residency.devices.cuda_streams import CompletedEvent, CudaStream, NvtxRange
from residency.devices.discovery import cuda_library
from residency.devices.protocol import DeviceArray, Encoder, Event, Meter, Relay, Session, Tally
from residency.io.regions import Hosted, copy_into

T = TypeVar("T")

_REGISTER_PORTABLE = 1
#: DLPack's numbers for ordinary and for managed device memory.
_DLPACK_CUDA = (2, 13)
#: The rest of the free memory is left to libraries that allocate for themselves.
_MOST = 0.9


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        try:
            self._cupy = cupy = importlib.import_module("cupy")
            self._runtime = cupy.cuda.runtime
            with cupy.cuda.Device(index):
                properties = self._runtime.getDeviceProperties(index)
                streams = [CudaStream(cupy.cuda) for _ in range(3)]
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"CuPy could not start GPU {index}: {str(error).strip()}\n"
                "Check that nvidia-smi runs, that CuPy's build (cuda12x or cuda13x) is no newer "
                "than the CUDA version shown there, and that this process was not forked from one "
                "that had already used CUDA."
            ) from error
        self.uploads, self.compute, self.downloads = streams
        self.gpu = Gpu(
            properties["name"].decode(), properties["totalGlobalMem"], encodes=nvcomp.is_installed()
        )
        self._plans = FftPlans(cupy)
        self.managed = CudaManaged(cupy, index, self.compute.native)
        self._nvtx = cupy.cuda.nvtx if cupy.cuda.nvtx.available else None

    def session(self, meter: Meter, *, managed: bool = False) -> Session:
        cuda = self._cupy.cuda
        with (device := cuda.Device(self.index)):
            # A kernel may use a device array that the caller is still computing.
            self.compute.wait(cuda.get_current_stream().record(cuda.Event(disable_timing=True)))
        allocator = self.managed.allocate if managed else cuda.get_allocator()
        return _CudaSession(cuda, device, self.compute.native, self._plans, meter, allocator)

    def spare_bytes(self, wanted: int) -> int:
        with self._cupy.cuda.Device(self.index):
            pool = pool_of(allocator := unmetered(self._cupy.cuda.get_allocator()))
            cached: int = pool.free_bytes() if pool else 0
            if cached >= wanted:  # Asking the driver is slow.
                return cached
            free, total = self._runtime.memGetInfo()
            if pool is None and free * _MOST < wanted:
                free = largest_block(allocator, free, min(math.ceil(wanted / _MOST), total))
            return int((free + cached) * _MOST)

    def make_room(self, wanted: int) -> int:
        pool = pool_of(unmetered(self._cupy.cuda.get_allocator()))
        if pool and self._runtime.memGetInfo()[0] < wanted:
            pool.free_all_blocks()
        return int(self._runtime.memGetInfo()[0])

    def bind_thread(self) -> None:
        self._runtime.setDevice(self.index)

    def mark(self) -> Event:
        return CompletedEvent()

    def named(self, name: str) -> AbstractContextManager[None]:
        return NvtxRange(self._nvtx, name) if self._nvtx else contextlib.nullcontext()

    def empty(self, spec: Spec) -> DeviceArray:
        return self._cupy.empty(spec.shape, spec.dtype)

    def owns(self, array: object) -> bool:
        return isinstance(array, self._cupy.ndarray) and gpu_of(array) == self.index

    def storage(self, array: DeviceArray) -> object:
        return array.data.mem.ptr

    def contiguous(self, array: DeviceArray) -> DeviceArray:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def guarded(self, array: DeviceArray, *, at_risk: bool) -> DeviceArray:
        return array.copy() if at_risk else array  # CuPy has no read-only arrays.

    def upload(self, target: DeviceArray, source: HostArray, tally: Tally, on: Any = None) -> None:
        kind, stream = self._runtime.memcpyHostToDevice, (on or self.uploads).native.ptr
        self._runtime.memcpyAsync(target.data.ptr, source.ctypes.data, source.nbytes, kind, stream)
        tally.count("up", source.nbytes)

    def download(
        self, target: HostArray, source: DeviceArray, tally: Tally, on: Any = None
    ) -> None:
        kind, stream = self._runtime.memcpyDeviceToHost, (on or self.downloads).native.ptr
        self._runtime.memcpyAsync(target.ctypes.data, source.data.ptr, target.nbytes, kind, stream)
        tally.count("down", target.nbytes)

    def relay(
        self, direction: Direction, threads: int, burst: int, pinned: Callable[[int], HostArray]
    ) -> Relay | None:
        if relay.built() is None:
            return None
        cuda, slots = self._cupy.cuda, pinned(threads * relay.SLOTS * burst)
        with cuda.Device(self.index):
            kinds = [{"disable_timing": True}, {}, {}] * (threads * relay.SLOTS)
            events, stream = [cuda.Event(**kind) for kind in kinds], cuda.Stream(non_blocking=True)
            handles = relay.Handles(cuda_library(), cuda.driver.ctxGetCurrent(), stream, events)
        with contextlib.suppress(OSError):
            return relay.CudaRelay(direction, slots, threads, handles)
        return None

    def encoder(self) -> Encoder:
        return nvcomp.NvcompEncoder(self._cupy, self.index)

    def copy_on_host(self, target: Hosted, source: Hosted) -> None:
        copy_into(target, source)

    def pin(self, memory: HostArray) -> bool:
        try:
            self._runtime.hostRegister(memory.ctypes.data, memory.nbytes, _REGISTER_PORTABLE)
        except self._runtime.CUDARuntimeError:
            return False
        return True

    def unpin(self, memory: HostArray) -> None:
        with self._cupy.cuda.Device(self.index):
            self._runtime.hostUnregister(memory.ctypes.data)

    def is_pinned(self, array: HostArray) -> bool:
        low, high = np.lib.array_utils.byte_bounds(array)
        kinds = (self._runtime.pointerGetAttributes(end).type for end in (low, high - 1))
        return all(kind == self._runtime.memoryTypeHost for kind in kinds)


class _CudaSession:
    """Carries the caller's allocator, which CuPy keeps per thread, to the issuing thread."""

    def __init__(
        self, cuda: Any, device: Any, stream: Any, plans: FftPlans, meter: Meter, allocator: Any
    ) -> None:
        self._device, self._allocator = device, allocator
        self._cuda, self._stream, self._plans, self._meter = cuda, stream, plans, meter

    @contextlib.contextmanager
    def issuing(self, work: object = None) -> Iterator[None]:
        with self._plans.counted(work, self._meter), self.visiting():
            yield

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        metering = metered(self._cuda, self._allocator, self._meter, self._plans.drop)
        with self._device, self._stream, metering:
            yield


def gpu_of(array: Any) -> int:
    """The number of the GPU that holds a CuPy array."""
    return int(array.data.device_id)


def is_started() -> bool:
    """Whether this thread already uses CUDA through CuPy, so that opening a device costs little."""
    try:
        return "cupy" in sys.modules and bool(sys.modules["cupy"].cuda.driver.ctxGetCurrent())
    except (AttributeError, RuntimeError):
        return False


def on_callers_stream(work: Callable[[], T]) -> Callable[[], T]:
    """`work`, to be called on another thread with this one's stream and allocator."""
    if not is_started():
        return work
    cuda = sys.modules["cupy"].cuda
    device, stream, allocator = cuda.Device().id, cuda.get_current_stream(), cuda.get_allocator()

    def carried() -> T:
        with cuda.Device(device), stream, cuda.using_allocator(allocator):
            return work()

    return carried


def as_cupy(name: str, leaf: Any) -> Any:
    """Another library's CUDA tensor as a CuPy array on the same memory. Others stay as they are.

    DLPack makes CuPy's current stream wait for the tensor's pending work, and runs follow that.
    """
    if (
        not hasattr(type(leaf), "__dlpack_device__")
        or isinstance(leaf, np.ndarray)
        or is_cupy(leaf)
    ):
        return leaf
    try:
        kind, index = leaf.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            return leaf
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(index):
            return cupy.from_dlpack(leaf)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is a {type(leaf).__name__} that CuPy cannot take through DLPack: {error}\n"
            "Detach it from any gradient, give it a dtype that NumPy has, and install CuPy."
        ) from error
