"""Device arrays that outlive their run: for `map`'s next item, or for a worker's next task.

A run leaves the values in its trace's `kept` on the device, as far as there is room. A later trace
takes them from here, as inputs that cost no crossing.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from residency.devices.protocol import DeviceArray
from residency.ir.nodes import Value, ValueId
from residency.trace.outcome import Stored


class Buffer(NamedTuple):
    origin: Any
    """What it is a copy of: an array on the host, or a range of a value."""
    array: DeviceArray
    nbytes: int


Claims = Mapping[Hashable, tuple[Any, Value]]
"""By key: the origin, and the value that a run is to leave."""


class BufferCache(dict[Hashable, Buffer]):
    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in list(self.values()))

    def fill(self, claims: Claims, stored: Mapping[ValueId, Stored]) -> None:
        for key, (origin, value) in claims.items():
            if value.id in stored and (array := stored[value.id].device) is not None:
                self[key] = Buffer(origin, array, value.spec.nbytes)
