"""All that a worker needs to know of a call, without its arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from residency.graph.calls import Body, Memory
from residency.graph.nodes import ValueId
from residency.graph.precedents import Recorded
from residency.graph.recording import Recording
from residency.io.sharing import Shared
from residency.pipelines.cluster.seats import Seat
from residency.pipelines.options import Options
from residency.planner.phases import Phase


@dataclass(frozen=True)
class Script:
    name: str
    options: Options
    phases: Sequence[Phase]
    calls: Mapping[int, Recorded]
    bodies: Mapping[int, Body]
    measured: Mapping[int, Memory]
    """Each worker fills in its own copy."""
    results: Set[ValueId]
    stored: Set[ValueId]
    """The exports that tasks return."""
    sources: Mapping[ValueId, Shared] = field(default_factory=dict)
    sinks: Mapping[ValueId, Sequence[Shared]] = field(default_factory=dict)
    """Those that are written as the slabs are computed."""
    errors: Mapping[str, Any] = field(default_factory=np.geterr)

    @classmethod
    def of(
        cls,
        name: str,
        options: Options,
        recording: Recording,
        phases: Sequence[Phase],
    ) -> Script:
        numbers = sorted({part.operation.id for phase in phases for part in phase.parts})
        return cls(
            name,
            replace(options, client=None, progress=False, host_limit=None),
            phases,
            calls={n: replace(recording.recorded(n), described=None) for n in numbers},
            bodies={n: recording.bodies[n].portable() for n in numbers},
            measured={n: {} for n in numbers if n in recording.measured},
            results={value.id for value in recording.graph().results},
            stored={tap.value.id for phase in phases for tap in phase.exports},
        )

    def options_at(self, seat: Seat, uses_gpu: bool, shelved: int) -> Options:
        options, limit = self.options, seat.limit(self.options.memory_limit)
        return replace(
            options,
            strategy=options.strategy if uses_gpu or options.strategy != "auto" else "cpu",
            device=seat.device,
            memory_limit=limit and limit - shelved,
            scratch=options.scratch if os.path.isdir(options.scratch or "") else None,
        )
