"""From a call and a crew to phases, and to the worker for each slab."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from residency.core.errors import InputError, OptionError
from residency.core.namespaces import is_a
from residency.graph.nodes import Graph, ValueId
from residency.graph.recording import Recording
from residency.io.boxes import Shape
from residency.io.regions import Hosted, Region
from residency.io.suitability import is_dask
from residency.pipelines.call import Call
from residency.pipelines.cluster.crew import Crew
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.shelves import KEPT_SHARE
from residency.planner.phases import Phase
from residency.planner.placement import Placement, sides_of
from residency.planner.request import Request
from residency.planner.slabs import Fleet
from residency.planner.spreading import spread
from residency.planner.strategies import placement_of


@dataclass(frozen=True)
class Job:
    call: Call
    recording: Recording
    crew: Crew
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
        for value in (v for v in self.recording.inputs if v.id in self.recording.on_device):
            raise InputError(
                f"{value.name} is on this process's device, and the call is shared out in slabs.\n"
                "Pass it as a NumPy array, as .get() gives. Each worker uploads what it needs."
            )

    @functools.cached_property
    def inputs(self) -> dict[ValueId, Any]:
        """Each as a Dask array if it is one, or holds one."""
        return {key: _dask_array_in(array) for key, array in self.recording.on_host.items()}

    @functools.cached_property
    def request(self) -> Request:
        given, seats = self.call.options.memory_limit, self.crew.seats.values()
        limit = min(filter(None, (seat.limit(given) for seat in seats)), default=given)
        return replace(self.call.request(), machine=self.crew.machine, memory_limit=limit)

    @functools.cached_property
    def placement(self) -> Placement:
        """It is chosen once, from estimates, so that all slabs are computed alike."""
        return placement_of(self.recording.graph(), self.request)

    @functools.cached_property
    def fleet(self) -> Fleet:
        crew, limit, inputs = self.crew, self.request.limit, self.inputs.items()
        stored = ((key, x.backend) for key, x in inputs if isinstance(x, Region))
        return Fleet(
            workers=max(len(crew.seats), 1),
            gpu_workers=max(len(crew.workers(True)), 1),
            largest_slab=min(
                filter(None, (s.largest_slab for s in crew.seats.values())), default=None
            ),
            room=limit and round(KEPT_SHARE * limit),
            filed=self.filed,
            storage_chunks={
                key: each.storage_chunk
                for key, each in stored
                if each.is_chunked and each.storage_chunk
            },
            blocks={key: x.chunks for key, x in inputs if is_dask(x)},
        )

    def script(self, graph: Graph, fleet: Fleet) -> Script:
        """`graph` is the recording's, or what is left of it."""
        sides = sides_of(self.recording.graph(), self.placement)
        phases = spread(
            graph, {op.id: sides[op.id] for op in graph.operations}, self.request, fleet
        )
        return Script.of(self.call.name, self.call.options, self.recording, phases)

    def fleet_with_sinks(
        self, filed: Set[ValueId], storage_chunks: Mapping[ValueId, Shape]
    ) -> Fleet:
        """With the results that workers write themselves, and the chunks of all sinks."""
        return replace(
            self.fleet,
            filed={*self.filed, *filed},
            storage_chunks={**self.fleet.storage_chunks, **storage_chunks},
        )


def _dask_array_in(array: Hosted) -> Any:
    origin = array.backend.origin if isinstance(array, Region) else None
    if is_a(origin, "xarray", "DataArray") and origin.chunks:  # type: ignore[union-attr]
        origin = origin.data  # type: ignore[union-attr]
    return origin if is_dask(origin) else array


@dataclass
class Roster:
    """Neighbouring slabs go to one worker, so that most halos stay there."""

    first: Crew
    turn: int = 0
    """Runs that are under way together start at different workers."""
    now: Crew = field(init=False)
    is_reshuffled: bool = False

    def __post_init__(self) -> None:
        self.now = self.first

    def worker(self, phase: Phase, index: int) -> str:
        first, now = (crew.preferred(phase.needs_gpu_workers) for crew in (self.first, self.now))
        planned = first[(index * len(first) // phase.slabs + self.turn) % len(first)]
        if planned in now and not self.is_reshuffled:
            return planned
        idle = [] if self.is_reshuffled else [each for each in now if each not in first]
        return (idle or now)[index % len(idle or now)]
