"""The arrays that all of a `map`'s items share, kept on the device from their first upload on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from residency.core.buffer_cache import BufferCache
from residency.executor.call import Call
from residency.executor.options import Options
from residency.ir.nodes import Value, ValueId
from residency.runtime.registry import machine_for
from residency.trace.inputs import is_unchanged
from residency.trace.trace import Trace

#: They may take this part of the memory limit, or else of the card.
_SHARE = 1 / 2


@dataclass(frozen=True, eq=False)
class _Origin:
    """The host's array that a device array is a copy of. It is the key, since items overlap."""

    name: str
    array: Any


class SharedInputs:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._cache: BufferCache[_Origin] | None = BufferCache()

    def attached(self, call: Call, trace: Trace, shared: Collection[Value]) -> Call:
        """Give the trace the device's copy of each shared input, or have it keep what it uploads.

        The call that is returned has what is left of the memory limit.
        """
        if (cache := self._cache) is None or trace.breaks:
            return call
        kept = trace.kept = list[Value]()
        for value in shared:
            origin, array = _entry(cache, value.name)
            if origin and is_unchanged(origin.array, trace.on_host[value.id]):
                trace.on_device[value.id] = array
            else:
                _drop(cache, value.name)
                if cache.nbytes + sum(x.spec.nbytes for x in (*kept, value)) <= self._room:
                    kept.append(value)

        def keep(left: BufferCache[ValueId]) -> None:
            for value in (value for value in kept if value.id in left.whole):
                _drop(cache, value.name)
                cache.whole[_Origin(value.name, trace.on_host[value.id])] = left.whole[value.id]

        if (limit := self._options.memory_limit) is not None:
            call = replace(call, options=replace(call.options, memory_limit=limit - cache.nbytes))
        return replace(call, keep=keep) if kept else call

    def give_up(self) -> None:
        if (cache := self._cache) is not None:
            self._cache = None
            cache.clear()

    @property
    def _room(self) -> float:
        gpu = machine_for(self._options.device).gpu
        return _SHARE * (self._options.memory_limit or gpu.memory or float("inf")) if gpu else 0


def _entry(cache: BufferCache[_Origin], name: str) -> tuple[_Origin | None, Any]:
    return next((x for x in list(cache.whole.items()) if x[0].name == name), (None, None))


def _drop(cache: BufferCache[_Origin], name: str) -> None:
    if origin := _entry(cache, name)[0]:
        cache.drop(origin)
