"""Listening to every copy of this process, through CUPTI.

CUPTI tells of a copy twice. A callback comes on the calling thread, where the line of Python and
the data are known. A record comes later, with the direction, the bytes and the times. One number
ties the two together. CUPTI takes one subscriber, so all audits share it.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from residency.core.copies import (
    UNKNOWN_LINE,
    Copy,
    CopyLog,
    Line,
    PageEvent,
    copy_log,
    open_logs,
    running_kernel,
)
from residency.core.errors import DeviceError
from residency.core.forks import in_forked_children
from residency.core.lines import users_line
from residency.core.locks import lasting_lock
from residency.devices.driver import driver
from residency.measure import records
from residency.measure.digests import Content, Digests

#: CUPTI does not tell of the call that starts the driver, so page counters are set at these.
_NEW_CONTEXT = ("cuDevicePrimaryCtxRetain", "cuCtxCreate")
_CALLS = ("cuMemcpy", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxSynchronize", *_NEW_CONTEXT)
_BUFFER_BYTES = 2**22
#: The offset of `functionParams` in CUPTI's callback data, which its Python package leaves out.
_PARAMETERS = 16
_FORCED = 1
_INSTALL = 'Install Residency with the extra "audit", as in: pip install ".[cuda13,audit]"'


class _Call(NamedTuple):
    line: Line
    kernel: str | None
    content: Content | None
    listeners: tuple[Listener, ...]


class Listener:
    def __init__(self, log: CopyLog, *, hears_all: bool) -> None:
        """Unless it `hears_all`, it gets only the copies of the run whose log this is."""
        self.log, self.hears_all = log, hears_all
        self.heard: list[tuple[records.CopyRecord, _Call]] = []
        self.thread = threading.get_ident()
        self.seconds_lost: Callable[[], float] = float
        """To recognizing data, since it began."""


class _Subscription:
    def __init__(self) -> None:
        self.lock = lasting_lock()
        self._listeners: tuple[Listener, ...] = ()
        self._calls: dict[int, _Call] = {}
        self._is_set_for_pages = False

    def add(self, listener: Listener) -> None:
        if not self._listeners:
            self._open()
        digests, before = self._digests, self._digests.seconds
        listener.seconds_lost = lambda: digests.seconds - before
        self._set_listeners((*self._listeners, listener))

    def remove(self, listener: Listener) -> None:
        cupti, log, dropped = self._cupti, listener.log, ctypes.c_size_t()
        try:
            cupti.activity_flush_all(_FORCED)
            cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
            self._lose(dropped.value)
        finally:
            self._set_listeners(tuple(each for each in self._listeners if each is not listener))
            if not self._listeners:
                self._close()
        log.counts_pages = self._is_set_for_pages
        for moved, call in sorted(listener.heard, key=lambda pair: pair[0].call):
            figures = {key: value for key, value in moved._asdict().items() if key != "call"}
            digest = call.content.digest if call.content else None
            log.copies.append(Copy(**figures, line=call.line, kernel=call.kernel, digest=digest))
        listener.heard.clear()

    def _set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        self._listeners, open_logs[:] = listeners, [each.log for each in listeners]

    def _open(self) -> None:
        self._driver, self._cupti = driver(), (cupti := _imported())
        self._digests = Digests(self._driver)
        with contextlib.ExitStack() as undo:
            try:
                subscriber = cupti.subscribe(self._on_call, None)
                undo.callback(cupti.unsubscribe, subscriber)
                cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._on_records)
                for name, number in cupti.driver_api_trace_cbid.__members__.items():
                    if name.startswith(_CALLS):
                        self._subscribe(subscriber, number)
                for kind in (cupti.ActivityKind.MEMCPY, cupti.ActivityKind.MEMCPY2):
                    cupti.activity_enable(kind)
                    undo.callback(cupti.activity_disable, kind)
            except (cupti.cuptiError, RuntimeError) as error:
                raise DeviceError(
                    f"CUPTI could not start: {error}\nIt serves one tool at a time, so run without "
                    "Nsight or another profiler, and with the CUPTI of the driver's CUDA version."
                ) from error
            self._undo = undo.pop_all()
        if self._driver.is_initialized():
            self._watch_pages()

    def _subscribe(self, subscriber: int, number: int) -> None:
        with contextlib.suppress(self._cupti.cuptiError):  # An older library lacks newer calls.
            self._cupti.enable_callback(
                1, subscriber, self._cupti.CallbackDomain.DRIVER_API, number
            )

    def _close(self) -> None:
        self._undo.close()
        self._calls.clear()

    def _watch_pages(self) -> None:
        """The counters can be set only between the driver's start and the first context.

        So they stay on for later audits. They cost nothing without managed memory.
        """
        cupti = self._cupti
        if self._is_set_for_pages or self._driver.devices_in_use():
            return
        counters = cupti.ActivityUnifiedMemoryCounterConfig(count := len(records.PAGE_COUNTERS))
        kinds = cupti.ActivityUnifiedMemoryCounterKind
        counters.kind = [kinds[name] for name in records.PAGE_COUNTERS]
        counters.scope = cupti.ActivityUnifiedMemoryCounterScope.PROCESS_ALL_DEVICES
        counters.device_id, counters.enable = 0, 1
        with contextlib.suppress(cupti.cuptiError):
            cupti.activity_configure_unified_memory_counter(counters.ptr, count)
            cupti.activity_enable(cupti.ActivityKind.UNIFIED_MEMORY_COUNTER)
            self._is_set_for_pages = True

    def _on_call(self, _: object, domain: int, number: int, data: Any) -> None:
        """Nothing can be raised through CUDA."""
        try:
            if data.callback_site == self._cupti.ApiCallbackSite.API_ENTER:
                self._on_entry(data)
            else:
                self._on_exit(data)
        except KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        except Exception:
            self._lose(1)

    def _on_entry(self, data: Any) -> None:
        log, name = copy_log.get(), data.function_name
        if name.startswith(_NEW_CONTEXT):
            self._watch_pages()
        listeners = tuple(each for each in self._listeners if each.hears_all or each.log is log)
        if not (listeners and name.startswith(("cuMemcpy", "cuGraphLaunch"))):
            return
        # A library's own thread has no line of the user's, and mostly works for the one that waits.
        line = users_line(sys._getframe())
        line = line or users_line(sys._current_frames().get(listeners[-1].thread))
        call = _Call(line or UNKNOWN_LINE, running_kernel.get(), None, listeners)
        self._calls[data.correlation_id] = call
        if any(each.hears_all for each in listeners):
            content = self._digests.begin(name, _parameters(data))
            self._calls[data.correlation_id] = call._replace(content=content)

    def _on_exit(self, data: Any) -> None:
        if (name := data.function_name).startswith("cuStreamSynchronize"):
            self._digests.settle(ctypes.c_uint64.from_address(_parameters(data)).value)
        elif name.startswith("cuCtxSynchronize"):
            self._digests.settle(None)
        elif (call := self._calls.get(data.correlation_id)) and call.content:
            self._digests.end(call.content)

    def _on_records(self, buffered: list[Any]) -> None:
        unknown = _Call(UNKNOWN_LINE, None, None, tuple(x for x in self._listeners if x.hears_all))
        for record in buffered:
            try:
                found = records.read(self._cupti, record)
            except Exception:
                self._lose(1)
                continue
            if isinstance(found, PageEvent):
                for listener in self._listeners:
                    listener.log.page_events.append(found)
            elif found is not None:
                for listener in (call := self._calls.get(found.call, unknown)).listeners:
                    listener.heard.append((found, call))

    def _lose(self, count: int) -> None:
        for listener in self._listeners:
            listener.log.lost += count


#: The last one is current. A forked child starts a new one.
_subscriptions = [_Subscription()]
in_forked_children(lambda: _subscriptions.append(_Subscription()))


@contextlib.contextmanager
def listening(log: CopyLog, *, hears_all: bool) -> Iterator[Listener]:
    """Fill in the log when the block ends. A run's copies must be over by then."""
    listener, subscription = Listener(log, hears_all=hears_all), _subscriptions[-1]
    with subscription.lock:
        subscription.add(listener)
    try:
        yield listener
    finally:
        try:
            if hears_all:
                driver().synchronize()
        finally:
            with subscription.lock:
                subscription.remove(listener)


def _imported() -> Any:
    try:
        return importlib.import_module("cupti.cupti")
    except ImportError as error:
        raise DeviceError(
            f"An audit needs NVIDIA's cupti-python, and importing it failed: {error}\n{_INSTALL}"
        ) from error


def _parameters(data: Any) -> int:
    return ctypes.c_uint64.from_address(data.ptr + _PARAMETERS).value
