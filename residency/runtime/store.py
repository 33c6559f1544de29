"""What one run holds while it executes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from residency.devices.protocol import DeviceArray, Meter
from residency.graph.calls import Body
from residency.graph.nodes import ValueId
from residency.io.regions import Hosted
from residency.runtime.homes import Homes
from residency.runtime.threads import Gate


@dataclass(slots=True)
class Store:
    """The whole arrays that live between stages, on each side, and what stages need to run."""

    homes: Homes
    bodies: Mapping[int, Body] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)
    """They last as long as the same bodies recur."""
    host: dict[ValueId, Hosted] = field(default_factory=dict)
    device: dict[ValueId, DeviceArray] = field(default_factory=dict)
    gate: Gate = field(default_factory=Gate)
    meter: Meter = field(default_factory=Meter)

    def clear(self) -> None:
        self.host.clear()
        self.device.clear()
        self.homes.close()
