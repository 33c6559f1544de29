"""The relay of a CUDA device: `relay.c`, and the driver's objects that it works with."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_size_t, c_void_p
from typing import Any, NamedTuple

from residency.core.crossings import Direction
from residency.core.errors import DeviceError
from residency.core.spec import HostArray
from residency.devices.protocol import CopyTimes, DeviceArray, Tally

#: For each thread, and for each slot, as in relay.c.
SLOTS, EVENTS = 2, 3

_log = logging.getLogger("residency")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Setup(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "set_context copy record query synchronize elapsed"),
        *_fields(c_void_p, "context stream events slots"),
        *_fields(c_size_t, "burst threads is_up"),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "host device nbytes after is_timed status"),
        *_fields(c_double, "start stop timed_seconds"),
        *_fields(c_size_t, "timed_bytes bursts taken finished next"),
    )


class Handles(NamedTuple):
    """CUDA's side of a relay. The stream and the events have a `ptr`."""

    driver: ctypes.CDLL
    context: int | None
    stream: Any
    events: Sequence[Any]


@functools.cache
def built() -> ctypes.CDLL | None:
    """The library that `setup.py` builds, unless the package was installed without a compiler."""
    if (spec := importlib.util.find_spec("residency.devices._relay")) is None:
        _log.info(
            "Residency was installed without its relay, so large arrays are copied more slowly. "
            "Install a C compiler, and then Residency again."
        )
        return None
    return ctypes.CDLL(spec.origin)


class CudaRelay:
    def __init__(self, direction: Direction, slots: HostArray, threads: int, cuda: Handles) -> None:
        """`slots` is pinned memory. It is an `OSError` if no thread can be started."""
        library = built()
        assert library is not None and len(cuda.events) == threads * SLOTS * EVENTS
        copy = "cuMemcpyHtoDAsync_v2" if direction == "up" else "cuMemcpyDtoHAsync_v2"
        on_events = ("Record", "Query", "Synchronize", "ElapsedTime")
        names = ("cuCtxSetCurrent", copy, *(f"cuEvent{name}" for name in on_events))
        events = (c_void_p * len(cuda.events))(*(event.ptr for event in cuda.events))
        setup = _Setup(
            *(ctypes.cast(getattr(cuda.driver, name), c_void_p) for name in names),
            *(cuda.context, cuda.stream.ptr, ctypes.addressof(events), slots.ctypes.data),
            *(slots.nbytes // (threads * SLOTS), threads, direction == "up"),
        )
        library.relay_open.restype = c_void_p
        if not (handle := c_void_p(library.relay_open(byref(setup)))):
            raise OSError("No thread could be started.")
        self._direction, self._library, self._handle = direction, library, handle
        in_use = (cuda, events, slots)
        weakref.finalize(self, _close, library, handle, os.getpid(), in_use).atexit = False

    def start(
        self, device: DeviceArray, host: HostArray, tally: Tally, after: Any, *, timed: bool
    ) -> _RelayJob:
        job = _Job(host.ctypes.data, device.data.ptr, host.nbytes, after.ptr, timed)
        passage = _RelayJob(self, job, (host, after))
        self._library.relay_start(self._handle, byref(job))
        tally.count(self._direction, host.nbytes)
        return passage


def _close(library: ctypes.CDLL, handle: c_void_p, process: int, in_use: object) -> None:
    if os.getpid() == process:  # A forked child has none of the threads.
        library.relay_close(handle)


class _RelayJob:
    def __init__(self, relay: CudaRelay, job: _Job, in_use: object) -> None:
        self._relay, self._job, self._in_use = relay, job, in_use

    def wait(self) -> None:
        self._relay._library.relay_wait(self._relay._handle, byref(self._job))

    def check(self) -> None:
        if self._job.status:
            raise DeviceError(
                f"A copy over the link failed, with CUDA's error {self._job.status}.\n"
                "That is mostly the late report of a fault in a kernel. To find it, run again "
                "with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."
            )

    def copy_times(self, origin: Any) -> CopyTimes:
        job = self._job
        on_link = job.stop - job.start
        if job.timed_bytes:
            on_link = min(job.timed_seconds * job.nbytes / job.timed_bytes, on_link)
        return CopyTimes(job.start - origin.issued, job.stop - origin.issued, on_link)
