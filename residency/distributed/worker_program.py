"""All that a worker needs to know of a call, without its arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from residency.distributed.gpu_assignment import GpuAssignment
from residency.executor.options import Options
from residency.io.sharing import Shared
from residency.ir.calls import Body, Memory, new_memory
from residency.ir.nodes import ValueId
from residency.planner.phases import Phase
from residency.trace.trace import Trace, TracedCall


@dataclass(frozen=True)
class WorkerProgram:
    name: str
    options: Options
    phases: Sequence[Phase]
    calls: Mapping[int, TracedCall]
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
        trace: Trace,
        phases: Sequence[Phase],
    ) -> WorkerProgram:
        numbers = sorted({part.operation.id for phase in phases for part in phase.parts})
        return cls(
            name,
            replace(options, client=None, progress=False, host_limit=None),
            phases,
            calls={n: replace(trace.calls[n], description=None) for n in numbers},
            bodies={n: trace.bodies[n] for n in numbers},
            measured={n: new_memory() for n in numbers if n in trace.measured},
            results={value.id for value in trace.graph().results},
            stored={access.value.id for phase in phases for access in phase.exports},
        )

    def options_at(self, assignment: GpuAssignment, uses_gpu: bool, cached: int) -> Options:
        options, limit = self.options, assignment.limit(self.options.memory_limit)
        return replace(
            options,
            strategy=options.strategy if uses_gpu or options.strategy != "auto" else "cpu",
            device=assignment.device,
            memory_limit=limit and limit - cached,
            scratch=options.scratch if os.path.isdir(options.scratch or "") else None,
        )
