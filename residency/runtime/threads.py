"""The threads that runs share, and the cancel scope that lets a run stop them safely."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from traceback import clear_frames
from typing import Any, Self, TypeVar

from dask.system import CPU_COUNT

from residency.core.context import IN_KERNEL, context_with, stopping
from residency.core.forks import in_forked_children
from residency.devices.protocol import Device, Event

T = TypeVar("T")

#: The cores that affinity and container limits allow.
CORES: int = CPU_COUNT

_SIGNAL_POLL_SECONDS = 0.05
_MOST_CONCURRENT_RUNS = 256


class CancelledError(Exception):
    """Unwinds work whose run has ended. Nobody is waiting for it, so users never see it."""


class CancelScope:
    """All of a run's work on other threads passes through here, so that it can be stopped.

    Leaving the `with` block stops that work at its next check, and waits for it.
    """

    def __init__(self, *, stoppable: bool = True) -> None:
        """If it is `stoppable`, its work also stops with that of the context."""
        self._context = context_with(IN_KERNEL)
        self._stop = stopping.get() if stoppable else None
        self._changed: threading.Condition | None = None
        """Made by `shield`, before any work goes to another thread."""
        self._inside = 0
        self._closed = False
        self._handler: Any = None
        self._interrupts: list[BaseException] = []
        self._held: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.cancel()
        try:
            if self._changed is not None:
                with self._changed:
                    self._changed.wait_for(lambda: not self._inside)
        finally:
            while self._held:
                self._held.pop()()
            if self._handler is not None:
                signal.signal(signal.SIGINT, self._handler)
        if self._interrupts:
            raise self._interrupts.pop() from None

    def shield(self) -> None:
        """From now on Ctrl-C stops the work, and is raised only when the block ends.

        Raised at once, it could land between taking a lock and arranging to release it, here or
        inside a thread pool, and every later run would hang.
        """
        self._changed = self._changed or threading.Condition()
        if self._handler is None and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._on_interrupt)

    def hold(self, lock: threading.RLock) -> None:
        """Wait for `lock`, and keep it until the run's work has stopped."""
        self.shield()
        while not lock.acquire(timeout=_SIGNAL_POLL_SECONDS):
            self.check()
        self._held.append(lock.release)

    def set(self, variable: ContextVar[T], value: T) -> None:
        """Give a variable this value in all of the run's work, and nowhere else."""
        self._context.run(variable.set, value)

    def on_exit(self, function: Callable[[], object]) -> None:
        """Call `function` once the run's work has stopped."""
        self._held.append(function)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the context of the run's caller, such as its `np.errstate`."""
        return self._context.copy().run(function, *args)

    def unless_ended(self, function: Callable[..., T], *args: Any) -> T:
        """Like `call`, for a helper whose stage waits for it."""
        self.check()
        return self.call(function, *args)

    def admit(self, function: Callable[..., T], *args: Any) -> T:
        """Like `call`, for other threads: the block does not end until it has returned."""
        assert self._changed is not None
        with self._changed:
            self.check()
            self._inside += 1
        try:
            return self.call(function, *args)
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def cancel(self) -> None:
        self._closed = True

    def check(self) -> None:
        if self._closed or (self._stop is not None and self._stop.is_set()):
            raise CancelledError

    def _on_interrupt(self, number: int, frame: object) -> None:
        try:
            self._handler(number, frame)
        except BaseException as interrupt:
            self._interrupts[:] = [interrupt]
            self.cancel()


def raise_first(failures: dict[int, BaseException]) -> None:
    """Raise the earliest failure by position, and forget them all, so that no cycle holds one."""
    try:
        if failures:
            raise failures[min(failures, key=lambda at: (type(failures[at]) is CancelledError, at))]
    finally:
        failures.clear()


def interruptible(future: Future[T]) -> T:
    """A future's result. Ctrl-C may land on any thread, and then only a timeout wakes this one."""
    with CancelScope(stoppable=False) as scope:
        scope.shield()
        while not wait([future], timeout=_SIGNAL_POLL_SECONDS).done:
            scope.check()
        return future.result()


class Job:
    """Host work on a helper thread, ordered after what the submitting thread has done so far."""

    def __init__(
        self, pool: ThreadPoolExecutor, device: Device, function: Callable[..., None], *args: Any
    ) -> None:
        self._ended: list[Event] = []
        self.future = pool.submit(_as_job, device, device.mark(), self._ended, function, *args)

    def wait(self) -> None:
        self.future.exception()
        for event in self._ended:
            event.synchronize()

    def join(self) -> None:
        self.wait()
        self.future.result()


def _as_job(
    device: Device, submitted: Event, ended: list[Event], function: Callable[..., None], *args: Any
) -> None:
    """A closure would tie a failure's traceback to the arguments, even with its frames cleared."""
    submitted.synchronize()
    try:
        function(*args)
    finally:
        ended.append(device.mark())


def join_all(jobs: list[Job], *, quietly: bool) -> None:
    """Wait for every job, and then raise the first failure, unless another is on its way up."""
    for job in jobs:
        job.wait()
    for job in jobs:
        if not quietly:
            job.join()
        elif error := job.future.exception():
            clear_frames(error.__traceback__)  # They hold arrays, and point back at the job.


@functools.cache
def scheduler_pool() -> ThreadPoolExecutor:
    """Runs Dask's scheduler, whose own waits would keep the caller from seeing Ctrl-C."""
    return ThreadPoolExecutor(_MOST_CONCURRENT_RUNS, "residency-scheduler")


@functools.cache
def task_pool() -> ThreadPoolExecutor:
    """Runs Dask's tasks. They mostly wait, for the chunk pool or a device's issuing thread."""
    return ThreadPoolExecutor(CORES + 1, "residency-task")


@functools.cache
def chunk_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "residency-chunk")


in_forked_children(scheduler_pool.cache_clear)
in_forked_children(task_pool.cache_clear)
in_forked_children(chunk_pool.cache_clear)
