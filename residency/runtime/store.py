"""What one run holds while it executes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from residency.core.buffer_cache import BufferCache
from residency.devices.protocol import Meter
from residency.introspection.state import State
from residency.io.regions import Hosted
from residency.ir.calls import Body
from residency.ir.nodes import ValueId
from residency.runtime.host_budget import HostBudget
from residency.runtime.threads import CancelScope
from residency.trace.outcome import Piece


@dataclass(slots=True)
class Store:
    """The whole arrays that live between stages, on each side, and what stages need to run."""

    budget: HostBudget
    meter: Meter = field(default_factory=Meter)
    bodies: Mapping[int, Body] = field(default_factory=dict)
    lowered: dict[Hashable, Any] = field(default_factory=dict)
    """The program's."""
    states: Mapping[int, State] = field(default_factory=dict)
    """While they hold, so does what is lowered."""
    host: dict[ValueId, Hosted] = field(default_factory=dict)
    buffers: BufferCache[ValueId] = field(default_factory=BufferCache)
    pieces: dict[int, dict[Hashable, Piece]] = field(default_factory=dict)
    """What kernels have returned, by their operations' ids."""
    failed_kernel: int | None = None
    """The opaque kernel that raised last, by its operation's id."""
    scope: CancelScope = field(default_factory=CancelScope)

    def clear(self) -> None:
        self.host.clear()
        self.buffers.clear()
