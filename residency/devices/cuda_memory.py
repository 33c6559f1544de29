"""Counting and limiting a run's device memory, on top of whatever allocator CuPy has been given."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from residency.core.costs import UNKNOWN_GPU
from residency.core.errors import OutOfMemoryError
from residency.core.units import format_bytes, rounded_up
from residency.devices.protocol import Meter

_ALLOCATION_FAILED = 2
#: Caches go at this share of the limit, since the driver also counts their code and blocks' rests.
_NEARLY = 0.9
#: One stage may need so many for each of its chunks.
_FEW_PLANS = 4


class _Lease:
    """Owns one allocation, and tells the meter when it goes."""

    __slots__ = ("_meter", "_nbytes", "_pointer")

    def __init__(self, pointer: Any, meter: Meter, nbytes: int) -> None:
        self._pointer, self._meter, self._nbytes = pointer, meter, nbytes

    def __del__(self) -> None:
        self._meter.hold(-self._nbytes)


def pool_of(allocator: Any) -> Any:
    """The pool behind an allocator, if it is one of CuPy's."""
    pool = getattr(allocator, "__self__", None)
    return pool if hasattr(pool, "free_bytes") and hasattr(pool, "free_all_blocks") else None


def unmetered(allocator: Any) -> Any:
    """The user's own allocator, where this is a run's."""
    return getattr(allocator, "unmetered", allocator)


def largest_block(allocator: Any, least: int, most: int) -> int:
    """About the most that an allocator gives at once. It may hide a pool, as RMM's does."""
    size = most
    while most - least > most // 64:
        try:
            allocator(size)
        except (MemoryError, RuntimeError):
            most = size
        else:
            least = size
        size = (least + most) // 2
    return least


@contextlib.contextmanager
def metered(
    cuda: Any, allocator: Any, meter: Meter, drop_caches: Callable[[bool], None]
) -> Iterator[None]:
    """Send this thread's allocations to `allocator`, through the meter."""

    def allocate(size: int) -> Any:
        if not size:
            return allocator(size)
        nbytes = rounded_up(size, UNKNOWN_GPU.granule)
        if meter.limit is not None and meter.held_bytes + nbytes > _NEARLY * meter.limit:
            drop_caches(meter.held_bytes + nbytes > meter.limit)
        meter.check(nbytes)
        try:
            pointer = allocator(size)
        except cuda.runtime.CUDARuntimeError as error:  # Only a pool raises a MemoryError.
            if error.status != _ALLOCATION_FAILED:
                raise
            raise OutOfMemoryError(f"The driver has no room for {format_bytes(size)}.") from None
        meter.hold(nbytes)
        lease = _Lease(pointer, meter, nbytes)
        return cuda.MemoryPointer(
            cuda.UnownedMemory(pointer.ptr, size, lease, pointer.device_id), 0
        )

    vars(allocate)["unmetered"] = unmetered(allocator)
    with cuda.using_allocator(allocate), _trimming(cuda, pool_of(allocator), meter):
        yield


def _trimming(cuda: Any, pool: Any, meter: Meter) -> Any:
    """A pool keeps freed blocks, which the driver still counts. They go before it grows too far."""
    if pool is None or meter.limit is None:
        return contextlib.nullcontext()
    most = _NEARLY * meter.limit

    class Trimming(cuda.MemoryHook):  # type: ignore[misc]
        name = "residency"

        def alloc_preprocess(self, *, mem_size: int, **_: int) -> None:
            if meter.held_bytes + pool.free_bytes() + mem_size > most:
                pool.free_all_blocks()

    return Trimming()


class FftPlans:
    """The issuing thread's cached FFT plans, whose work areas are device memory.

    They are kept while the same work repeats, and then count as held. Other work drops them.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._work: object = None
        self._meter: Meter | None = None

    @contextlib.contextmanager
    def counted(self, work: object, meter: Meter) -> Iterator[None]:
        repeats, self._work = work is not None and work is self._work, work
        nbytes = 0
        if "cupy.cuda.cufft" in sys.modules:  # Loading it is slow, and without it there are none.
            cache = self._cupy.fft.config.get_plan_cache()
            if not repeats and cache.get_curr_memsize():
                cache.clear()
            nbytes = cache.get_curr_memsize()
        self._meter, self._inherited = meter, nbytes
        meter.hold(nbytes)
        try:
            yield
        finally:
            meter.hold(-self._inherited)
            self._meter = None

    def drop(self, is_urgent: bool) -> None:
        """Make room. Windows of many shapes would otherwise fill it with their plans."""
        if self._meter is not None and "cupy.cuda.cufft" in sys.modules:
            cache = self._cupy.fft.config.get_plan_cache()
            if is_urgent or cache.get_curr_size() > _FEW_PLANS:
                cache.clear()
                self._meter.hold(-self._inherited)
                self._inherited = 0
