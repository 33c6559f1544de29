"""The arrays that all of a `map`'s items share, kept on the device from their first upload on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from residency.api.running import run_call
from residency.executor.call import Call
from residency.executor.options import Options
from residency.executor.planning import prepare
from residency.io.regions import Hosted
from residency.ir.nodes import Value
from residency.report.run import Run
from residency.runtime.registry import machine_for
from residency.trace.inputs import is_unchanged
from residency.trace.trace import Trace

#: They may take this part of the memory limit, or else of the card.
_SHARE = 1 / 2


class SharedInputs:
    def __init__(self, options: Options, on_run: Callable[[Run], None]) -> None:
        self._options, self._on_run = options, on_run
        self._has_given_up = False
        self._held: dict[str, tuple[Hosted, Any]] = {}
        """By name: the array on the host, and its copy on the device."""

    def attached(self, call: Call, trace: Trace, shared: Collection[Value]) -> Call:
        """Give the trace a device copy of each shared input that it would upload.

        The call that is returned has what is left of the memory limit.
        """
        if self._has_given_up:
            return call
        for value in shared:
            array = trace.on_host[value.id]
            if (held := self._held.get(value.name)) and is_unchanged(held[0], array):
                trace.on_device[value.id] = held[1]
        if absent := {value for value in shared if value.id not in trace.on_device}:
            graph = trace.graph(call.delivery)
            stages = prepare(self._beside(call), trace, graph).schedule.stages
            uploaded = {up.access.value for stage in stages for up in stage.uploads}
            for value in sorted(absent & uploaded, key=lambda value: value.id):
                self._held.pop(value.name, None)
                if self._nbytes + value.spec.nbytes <= self._room:
                    trace.on_device[value.id] = self._upload(call, value, trace)
        return self._beside(call)

    def give_up(self) -> None:
        self._has_given_up = True
        self._held.clear()

    @property
    def _nbytes(self) -> int:
        return sum(array.nbytes for array, _ in self._held.values())

    @property
    def _room(self) -> float:
        gpu = machine_for(self._options.device).gpu
        return _SHARE * (self._options.memory_limit or (gpu and gpu.memory) or float("inf"))

    def _beside(self, call: Call) -> Call:
        if (limit := self._options.memory_limit) is None:
            return call
        return replace(call, options=replace(call.options, memory_limit=limit - self._nbytes))

    def _upload(self, call: Call, value: Value, trace: Trace) -> Any:
        array = trace.on_host[value.id]
        options = replace(call.options, strategy="resident", output="device")
        run = run_call(Call(call.name, lambda x: x, [value.name], [array], {}, options))
        self._on_run(run)
        self._held[value.name] = array, run.result
        return run.result
