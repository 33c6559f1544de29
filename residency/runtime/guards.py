"""The inputs as a kernel gets them: read-only, or copied where that does not stop all writes."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from residency.ir.calls import Body
from residency.ir.nodes import Operation
from residency.planner.schedule import Instruction, Key
from residency.runtime.sides import Arrays


class Guard:
    def __init__(self, arrays: Arrays, bodies: Mapping[int, Body]) -> None:
        self._arrays, self._bodies, self._lock = arrays, bodies, threading.Lock()
        self._ignores_flags: dict[int, bool] = {}
        self._private: dict[tuple[int, Key], Any] = {}
        """On the host, each kernel's own copy of the inputs that all chunks read whole."""

    def clear(self) -> None:
        self._private.clear()

    def inputs(self, instruction: Instruction, inputs: list[Any], *, is_pending: bool) -> list[Any]:
        """`is_pending` says that its check will read them again."""
        arrays, op = self._arrays, instruction.operation
        on_host = arrays.side == "cpu"
        if on_host and not (op.traits.opaque and self._may_ignore_flags(op)):
            return [arrays.guarded(x, at_risk=False) for x in inputs]
        is_read_again = op.traits.unused or (op.traits.may_write and is_pending)
        copies_all = bool(op.traits.opaque and (on_host or is_read_again))
        copied = self._bodies[op.id].mutates or [False] * len(inputs)
        guarded = []
        for x, access, at_risk, is_copied in zip(
            inputs, instruction.inputs, instruction.at_risk, copied, strict=True
        ):
            at_risk = (at_risk or copies_all) and not is_copied
            if at_risk and on_host and instruction.rules and not access.axes:
                with self._lock:
                    if (key := (op.id, access.key)) not in self._private:
                        self._private[key] = x.copy()
                x, at_risk = self._private[key], False
            guarded.append(arrays.guarded(x, at_risk=at_risk))
        return guarded

    def _may_ignore_flags(self, op: Operation) -> bool:
        if op.id not in self._ignores_flags:
            body = self._bodies[op.id]
            ignores = body.opaque is None or body.state(contents=False).may_ignore_flags
            self._ignores_flags[op.id] = ignores
        return self._ignores_flags[op.id]
