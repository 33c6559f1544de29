"""The arrays that all of a `map`'s items share, kept on the device from their first upload on."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

from residency.executor.call import Call
from residency.executor.options import Options
from residency.ir.nodes import Value
from residency.runtime.buffer_cache import BufferCache
from residency.runtime.registry import machine_for
from residency.trace.inputs import is_unchanged
from residency.trace.trace import Trace

#: They may take this part of the memory limit, or else of the card.
_SHARE = 1 / 2


class SharedInputs:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._cache: BufferCache | None = BufferCache()

    def attached(self, call: Call, trace: Trace, shared: Collection[Value]) -> Call:
        """Give the trace the device's copy of each shared input, or have it keep what it uploads.

        The call that is returned has what is left of the memory limit.
        """
        if (cache := self._cache) is None or trace.breaks:
            return call
        claims: dict[Hashable, tuple[Any, Value]] = {}
        for value in shared:
            array = trace.on_host[value.id]
            if (held := cache.get(value.name)) and is_unchanged(held.origin, array):
                trace.on_device[value.id] = held.array
            else:
                cache.pop(value.name, None)
                wanted = sum(each.spec.nbytes for _, each in (*claims.values(), (array, value)))
                claims |= (
                    {value.name: (array, value)} if cache.nbytes + wanted <= self._room else {}
                )
        trace.kept = [value for _, value in claims.values()]
        if (limit := self._options.memory_limit) is not None:
            call = replace(call, options=replace(call.options, memory_limit=limit - cache.nbytes))
        return replace(call, keep=functools.partial(cache.fill, claims)) if claims else call

    def give_up(self) -> None:
        if (cache := self._cache) is not None:
            self._cache = None
            cache.clear()

    @property
    def _room(self) -> float:
        gpu = machine_for(self._options.device).gpu
        return _SHARE * (self._options.memory_limit or gpu.memory or float("inf")) if gpu else 0
