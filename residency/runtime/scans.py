"""Handing a scan's state from each chunk to the next, whichever threads they are on."""

from __future__ import annotations

import threading
from typing import Any

from residency.core.errors import KernelError
from residency.ir.calls import Body
from residency.runtime.results import describe
from residency.runtime.threads import CancelledError, CancelScope


class ScanState:
    def __init__(self, scope: CancelScope) -> None:
        self.body: Body | None = None
        """The next chunk's, unless that is the first."""
        self.state: Any = None
        self._scope, self._changed = scope, threading.Condition()
        self._next, self._is_abandoned = 0, False

    def wait_for(self, index: int, *, is_first: bool) -> None:
        """Until all chunks before this one have been through."""
        with self._changed:
            while self._next != index:
                if self._is_abandoned:
                    raise CancelledError
                self._changed.wait(0.05)
                self._scope.check()
        if is_first:
            self.body = None

    def take(self, body: Body, result: Any) -> Any:
        """A chunk's result, without the state at its end."""
        if not isinstance(result, tuple | list) or len(result) < 2:
            raise KernelError(
                f"A kernel with carry returned {describe(result)}.\n"
                "Return its results and then the state, in a tuple."
            )
        assert body.resume is not None
        *outputs, state = result
        self.state = state.copy() if hasattr(state, "shape") else state  # It may be a view.
        self.body = body.resume(self.state)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def hand_on(self) -> None:
        with self._changed:
            self._next += 1
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
