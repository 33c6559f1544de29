"""Holding BLAS and OpenMP to their share of the cores while chunks run on threads."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

from residency.core.forks import in_forked_children
from residency.core.locks import lasting_lock


class _Limits:
    """BLAS has one setting for the process. The first stage to come sets it; the last restores."""

    def __init__(self) -> None:
        self.lock = lasting_lock()
        self.holders = 0
        self.restore = contextlib.ExitStack()


_limits = _Limits()


def _start_afresh() -> None:
    global _limits
    inherited, _limits = _limits, _Limits()
    inherited.restore.close()


in_forked_children(_start_afresh)


@contextlib.contextmanager
def blas_threads(most: int) -> Iterator[None]:
    limits = _limits
    with limits.lock:
        if not limits.holders:
            limits.restore.enter_context(_lowered("blas", most))
        limits.holders += 1
    try:
        yield
    finally:
        with limits.lock:
            limits.holders -= 1
            if not limits.holders:
                limits.restore.close()


def openmp_threads(most: int) -> contextlib.AbstractContextManager[None]:
    """OpenMP has a setting for each thread."""
    return _lowered("openmp", most)


@contextlib.contextmanager
def _lowered(api: str, most: int) -> Iterator[None]:
    """A lower limit of the user's own stays."""
    loaded = (pool for pool in _pools(len(sys.modules)) if pool.user_api == api)
    lowered = [(pool, count) for pool in loaded if (count := pool.num_threads or 0) > most]
    for pool, _ in lowered:
        _set(pool, most)
    try:
        yield
    finally:
        for pool, count in lowered:
            _set(pool, count)


def _set(pool: Any, count: int) -> None:
    """From 3.8, threadpoolctl ignores other threads until the one that set OpenBLAS lets go."""
    pool.set_num_threads(count)
    if let_go := getattr(pool, "clear_controlling_thread", None):
        let_go()


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> list[Any]:
    """Finding the libraries takes milliseconds, and only an import brings a new one."""
    return list(ThreadpoolController().lib_controllers)
