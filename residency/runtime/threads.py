"""The threads that runs share, and the gate that lets a run stop them safely."""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from dask.system import CPU_COUNT

from residency.devices.protocol import Device, Event
from residency.graph.context import IN_KERNEL, active

T = TypeVar("T")

#: The cores that affinity and container limits allow.
CORES: int = CPU_COUNT


class CancelledError(Exception):
    """Unwinds work whose run has ended. Nobody is waiting for it, so users never see it."""


class Gate:
    """All of a run's work on other threads passes through here.

    Ctrl-C can strike the caller between any two lines, even before it has stored the future of a
    job that it submitted. So a run waits for the gate to empty rather than for its futures.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._context.run(active.set, IN_KERNEL)
        self._changed = threading.Condition()
        self._inside = 0
        self._closed = False

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the context of the run's caller, such as its `np.errstate`."""
        return self._context.copy().run(function, *args)

    def admit(self, function: Callable[..., T], *args: Any) -> T:
        """Like `call`, for other threads: `close` waits until it returns."""
        with self._changed:
            self.check()
            self._inside += 1
        try:
            return self.call(function, *args)
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def check(self) -> None:
        if self._closed:
            raise CancelledError

    def close(self) -> None:
        """Stop the work at its next check, and wait for that. Another Ctrl-C waits too."""
        self._closed = True
        interrupt = None
        while True:
            try:
                with self._changed:
                    self._changed.wait_for(lambda: not self._inside)
                break
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt


class Job:
    """Host work on a helper thread, ordered after what the submitting thread has done so far."""

    def __init__(
        self, pool: ThreadPoolExecutor, device: Device, function: Callable[..., None], *args: Any
    ) -> None:
        submitted = device.mark()

        def run() -> Event:
            submitted.synchronize()
            function(*args)
            return device.mark()

        self.future = pool.submit(run)

    def join(self) -> None:
        self.future.result().synchronize()


def join_all(jobs: Iterable[Job]) -> None:
    """Wait for every job, even if one has failed, and then raise the first failure."""
    jobs = list(jobs)
    wait([job.future for job in jobs])
    for job in sorted(jobs, key=lambda job: job.future.exception() is not None):
        job.join()


@functools.cache
def task_pool() -> ThreadPoolExecutor:
    """Runs Dask's tasks. They mostly wait, for the chunk pool or a device's issuing thread."""
    return ThreadPoolExecutor(CORES + 1, "residency-task")


@functools.cache
def chunk_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "residency-chunk")


def in_forked_children(function: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


in_forked_children(task_pool.cache_clear)
in_forked_children(chunk_pool.cache_clear)
