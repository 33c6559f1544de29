"""CUPTI, the driver and a little of CuPy, imitated so that the audit's own code runs with no GPU.

The calls and records are laid out as on an H100 with CUDA 13. Those of managed memory follow
CUPTI's documentation only.
"""

import contextlib
import ctypes
import enum
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from residency.core import lines
from residency.measure import cupti

PINNED_RATE, PAGEABLE_RATE = 50e9, 5e9


def _enum(names):
    return enum.IntEnum("Enum", names)


class Rig:
    """It is both the module `cupti.cupti` and the driver."""

    cuptiError = type("cuptiError", (Exception,), {})
    ActivityKind = _enum("MEMCPY MEMCPY2 UNIFIED_MEMORY_COUNTER KERNEL")
    ActivityMemcpyKind = _enum("HTOD DTOH HTOA ATOH ATOA ATOD DTOA DTOD HTOH PTOP")
    ActivityMemoryKind = _enum("PAGEABLE PINNED DEVICE")
    ActivityUnifiedMemoryCounterKind = _enum(
        "BYTES_TRANSFER_HTOD BYTES_TRANSFER_DTOH CPU_PAGE_FAULT_COUNT GPU_PAGE_FAULT THRASHING "
        "THROTTLING"
    )
    ActivityUnifiedMemoryCounterScope = _enum("PROCESS_SINGLE_DEVICE PROCESS_ALL_DEVICES")
    ApiCallbackSite = _enum("API_ENTER API_EXIT")
    CallbackDomain = _enum("DRIVER_API")
    driver_api_trace_cbid = _enum(
        "cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemcpyAsync "
        "cuMemcpy2D_v2 cuDevicePrimaryCtxRetain cuStreamSynchronize cuCtxSynchronize cuLaunchKernel"
    )

    def __init__(self):
        self.subscriber, self.calls, self.kinds = None, set(), set()
        self.is_started, self.in_use, self.counters, self.dropped = False, [], None, 0
        self.memory, self._records, self._numbers = {}, [], itertools.count(1)

    def subscribe(self, callback, _):
        if self.subscriber:
            raise self.cuptiError("ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED (39)")
        self.subscriber = callback

    def unsubscribe(self, _):
        self.subscriber, self.calls = None, set()

    def enable_callback(self, enable, subscriber, domain, number):
        self.calls.add(number.name)

    def activity_register_callbacks(self, requested, completed):
        self._completed = completed

    def activity_enable(self, kind):
        self.kinds.add(kind)

    def activity_disable(self, kind):
        self.kinds.remove(kind)

    def activity_flush_all(self, _):
        records, self._records = self._records, []
        self._completed(records[::-1])  # Their order is not promised.

    def activity_get_num_dropped_records(self, context, stream, address):
        ctypes.c_size_t.from_address(address).value, self.dropped = self.dropped, 0

    def ActivityUnifiedMemoryCounterConfig(self, count):
        counters = SimpleNamespace()
        counters.ptr = counters
        return counters

    def activity_configure_unified_memory_counter(self, counters, count):
        if not self.is_started or self.in_use:
            raise self.cuptiError("not between cuInit and the first context")
        self.counters = counters

    def is_initialized(self):
        return self.is_started

    def devices_in_use(self):
        return self.in_use

    def synchronize(self):
        with self.call("cuCtxSynchronize"):
            pass

    def kind_of(self, address):
        holding = (k for x, k in self.memory.values() if 0 <= address - x.ctypes.data < x.nbytes)
        return next(holding, "pageable")

    def allocate(self, like, kind):
        self.is_started = True
        if not self.in_use:
            with self.call("cuDevicePrimaryCtxRetain"):
                self.in_use = [0]
        array = np.array(like)
        self.memory[id(array)] = array, kind
        return array

    @contextlib.contextmanager
    def call(self, name, *words):
        parameters = (ctypes.c_uint64 * 4)(*words)
        fields = (ctypes.c_uint64 * 3)(0, 0, ctypes.addressof(parameters))
        data = SimpleNamespace(
            function_name=name, correlation_id=next(self._numbers), ptr=ctypes.addressof(fields)
        )
        for data.callback_site in self.ApiCallbackSite:
            if name in self.calls:
                self.subscriber(None, 1, 0, data)
            if data.callback_site.name == "API_ENTER":
                yield data.correlation_id

    def copy(self, target, source, stream=0, name=None, *, lands=True):
        """Unless it `lands`, the caller moves the data later."""
        kinds = [self.kind_of(x.ctypes.data).upper() for x in (source, target)]
        way = "TO".join("D" if kind == "DEVICE" else "H" for kind in kinds)
        name = name or f"cuMemcpy{way.replace('TO', 'to')}Async_v2"
        with self.call(
            name, target.ctypes.data, source.ctypes.data, source.nbytes, stream
        ) as number:
            if lands:
                target[...] = source
        rate = PAGEABLE_RATE if "PAGEABLE" in kinds else PINNED_RATE
        self.record(
            "MEMCPY",
            copy_kind=self.ActivityMemcpyKind[way],
            src_kind=self.ActivityMemoryKind[kinds[0]],
            dst_kind=self.ActivityMemoryKind[kinds[1]],
            bytes=source.nbytes,
            correlation_id=number,
            end=1000 + round(1e9 * source.nbytes / rate),
        )

    def page(self, counter, address, value, nanoseconds=0):
        kind = self.ActivityUnifiedMemoryCounterKind[counter]
        fields = {"address": address, "value": value, "end": nanoseconds and 1000 + nanoseconds}
        self.record("UNIFIED_MEMORY_COUNTER", counter_kind=kind, **fields)

    def record(self, kind, **fields):
        if self.ActivityKind[kind] in self.kinds:
            self._records.append(
                SimpleNamespace(kind=self.ActivityKind[kind], start=1000, **fields)
            )


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, rig, data):
        self.rig, self.data = rig, rig.allocate(data, "device")

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Array(self.rig, ufunc(*(x.data if type(x) is Array else x for x in inputs)))

    def __getitem__(self, index):
        return Array(self.rig, self.data[index])

    def __float__(self):
        return float(self.get())

    def get(self, out=None):
        self.rig.copy(out := np.empty_like(self.data) if out is None else out, self.data)
        with self.rig.call("cuStreamSynchronize", 0):
            return out

    def set(self, array):
        self.rig.copy(self.data, array)


def as_cupy(rig):
    def asarray(array):
        """Like CuPy's, it goes through pinned memory of its own."""
        (made := Array(rig, 0 * array)).set(rig.allocate(array, "pinned"))
        return made

    return SimpleNamespace(
        asarray=asarray,
        empty=lambda shape, dtype: Array(rig, np.empty(shape, dtype)),
        pinned=lambda like: rig.allocate(like, "pinned"),
        copy_within=lambda target, source: rig.copy(target.data, source.data),
    )


@pytest.fixture
def rig(monkeypatch):
    rig, users_file = Rig(), lines._users_file
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "cupti.cupti", rig)
    monkeypatch.setattr(cupti, "driver", lambda: rig)
    monkeypatch.setattr(cupti, "_subscriptions", [cupti._Subscription()])
    monkeypatch.setattr(lines, "_users_file", lambda path: path != __file__ and users_file(path))
    return rig


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda(request):
    """The few functions of CuPy that the tests of the audit use."""
    if request.param == "imitated":
        return as_cupy(request.getfixturevalue("rig"))
    pytest.importorskip("cupti")
    import cupy
    import cupyx

    def pinned(like):
        (array := cupyx.empty_like_pinned(like))[...] = like
        return array

    return SimpleNamespace(
        asarray=cupy.asarray,
        empty=cupy.empty,
        pinned=pinned,
        copy_within=lambda target, source: target.data.copy_from_device(source.data, source.nbytes),
    )
