"""From a call and a worker pool to phases, and to the worker for each slab."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from residency.core.errors import InputError, OptionError
from residency.core.namespaces import is_a
from residency.distributed.cluster import WorkerPool
from residency.distributed.slab_cache import KEPT_SHARE
from residency.distributed.worker_program import WorkerProgram
from residency.executor.call import Call
from residency.io.boxes import Shape
from residency.io.regions import Hosted, Region
from residency.io.suitability import is_dask
from residency.ir.nodes import Graph, ValueId
from residency.planner.partitioning import partition
from residency.planner.phases import Phase
from residency.planner.placement import Placement, sides_of
from residency.planner.request import Request
from residency.planner.slabs import Resources
from residency.planner.strategies import placement_of
from residency.trace.trace import Trace


@dataclass(frozen=True)
class PartitionedCall:
    call: Call
    trace: Trace
    pool: WorkerPool
    filed: Collection[ValueId] = ()
    """The inputs that workers open themselves."""

    def __post_init__(self) -> None:
        if self.call.options.output == "device":
            raise OptionError(
                'output="device" needs one device, and this call is shared out in slabs.\n'
                "Leave it out. To keep data on the devices, make its readers part of the pipeline."
            )
        if self.call.options.strategy == "unified":
            raise OptionError(
                'strategy="unified" needs one device, and this call is shared out in slabs. '
                "Workers on one card could ask for more managed memory than it has.\n"
                "Use another strategy."
            )
        for value in (v for v in self.trace.inputs if v.id in self.trace.on_device):
            raise InputError(
                f"{value.name} is on this process's device, and the call is shared out in slabs.\n"
                "Pass it as a NumPy array, as .get() gives. Each worker uploads what it needs."
            )

    @functools.cached_property
    def inputs(self) -> dict[ValueId, Any]:
        """Each as a Dask array if it is one, or holds one."""
        return {key: _dask_array_in(array) for key, array in self.trace.on_host.items()}

    @functools.cached_property
    def request(self) -> Request:
        given, assignments = self.call.options.memory_limit, self.pool.assignments.values()
        limit = min(
            filter(None, (assignment.limit(given) for assignment in assignments)), default=given
        )
        return replace(self.call.request(), machine=self.pool.machine, memory_limit=limit)

    @functools.cached_property
    def placement(self) -> Placement:
        """It is chosen once, from estimates, so that all slabs are computed alike."""
        return placement_of(self.trace.graph(), self.request)

    @functools.cached_property
    def resources(self) -> Resources:
        pool, limit, inputs = self.pool, self.request.limit, self.inputs.items()
        stored = ((key, x.backend) for key, x in inputs if isinstance(x, Region))
        return Resources(
            workers=max(len(pool.assignments), 1),
            gpu_workers=max(len(pool.workers(True)), 1),
            largest_slab=min(
                filter(None, (s.largest_slab for s in pool.assignments.values())), default=None
            ),
            room=limit and round(KEPT_SHARE * limit),
            filed=self.filed,
            storage_chunks={key: each.chunk_shape for key, each in stored if each.chunk_shape},
            blocks={key: x.chunks for key, x in inputs if is_dask(x)},
        )

    def program(self, graph: Graph, resources: Resources) -> WorkerProgram:
        """`graph` is the trace's, or what is left of it."""
        sides = sides_of(self.trace.graph(), self.placement)
        phases = partition(
            graph, {op.id: sides[op.id] for op in graph.operations}, self.request, resources
        )
        return WorkerProgram.of(self.call.name, self.call.options, self.trace, phases)

    def resources_with_sinks(
        self, filed: Set[ValueId], storage_chunks: Mapping[ValueId, Shape]
    ) -> Resources:
        """With the results that workers write themselves, and the chunks of all sinks."""
        return replace(
            self.resources,
            filed={*self.filed, *filed},
            storage_chunks={**self.resources.storage_chunks, **storage_chunks},
        )


def _dask_array_in(array: Hosted) -> Any:
    origin = array.backend.origin if isinstance(array, Region) else None
    if is_a(origin, "xarray", "DataArray") and origin.chunks:  # type: ignore[union-attr]
        origin = origin.data  # type: ignore[union-attr]
    return origin if is_dask(origin) else array


@dataclass
class SlabAssignment:
    """Neighbouring slabs go to one worker, so that most halos stay there."""

    first: WorkerPool
    turn: int = 0
    """Runs that are under way together start at different workers."""
    now: WorkerPool = field(init=False)
    is_reshuffled: bool = False

    def __post_init__(self) -> None:
        self.now = self.first

    def worker(self, phase: Phase, index: int) -> str:
        first, now = (pool.preferred(phase.needs_gpu_workers) for pool in (self.first, self.now))
        planned = first[(index * len(first) // phase.slabs + self.turn) % len(first)]
        if planned in now and not self.is_reshuffled:
            return planned
        idle = [] if self.is_reshuffled else [each for each in now if each not in first]
        return (idle or now)[index % len(idle or now)]
