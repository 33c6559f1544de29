"""Users' code on its way to a worker. The scheduler passes it on without importing any of it."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from residency.core.errors import ClusterError
from residency.distributed.pickling import dumps

T = TypeVar("T")


class Serialized(Generic[T]):
    """It is packed only if it leaves the process, and unpacked only where it is opened."""

    def __init__(self, contents: T | None, packed: bytes | None = None) -> None:
        self._contents, self._packed, self._lock = contents, packed, threading.Lock()
        self.check: Callable[[], None] = lambda: None
        """Raises if the contents no longer mean what they did."""

    def __reduce__(self) -> tuple[Any, ...]:
        self.check()
        return Serialized, (None, self._packed or _packed(self._contents))

    def seal(self) -> None:
        """Pack it now, so that any error is ours, and not Dask's."""
        self._packed = _packed(self._contents)

    def open(self) -> T:
        self.check()
        with self._lock:
            if self._contents is None:
                assert self._packed is not None
                self._contents = _unpacked(self._packed)
        return self._contents


def _packed(contents: object) -> bytes:
    try:
        return dumps(contents)
    except Exception as error:
        raise ClusterError(
            f"A kernel, or something that it uses, cannot be sent to the workers: {error}.\n"
            "Make locks, open files and the like inside the kernel, or as globals of a module that "
            "the workers can import."
        ) from error


def _unpacked(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except (ImportError, AttributeError) as error:
        raise ClusterError(
            f"A kernel uses a class, a library or an object that the worker cannot import: {error}."
            "\nInstall its module on every worker, or send the file with client.upload_file."
        ) from error
