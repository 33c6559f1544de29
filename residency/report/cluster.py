"""A plan for a cluster: its phases and slabs, and the figures of all workers together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from residency.core.crossings import Crossings
from residency.core.units import counted
from residency.core.words import abridged
from residency.ir.nodes import Graph
from residency.planner.phases import Phase
from residency.planner.request import Request
from residency.planner.schedule import Schedule
from residency.report.plan import Plan, Title


class ClusterForecast(NamedTuple):
    crossings: Crossings
    seconds: float
    peak_device_bytes: int


class ClusterPlan(Plan):
    def __init__(
        self,
        call: Title | str,
        graph: Graph,
        request: Request,
        schedule: Schedule,
        phases: Sequence[Phase],
        workers: int,
        outlook: Callable[[], ClusterForecast],
    ) -> None:
        """`schedule` has the stages of each phase's first slab. The others wait until asked for."""
        super().__init__(call, graph, request, schedule)
        self._phases, self._outlook = phases, functools.cache(outlook)
        self._beside = f", with {counted(workers, 'worker')}"

    @property
    def crossings(self) -> Crossings:
        return self._outlook().crossings

    @property
    def peak_device_bytes(self) -> int:
        """On one worker's device, without the kernels' scratch."""
        return self._outlook().peak_device_bytes

    @property
    def seconds(self) -> float:
        """That of the busiest workers. It leaves out the network, the files and Dask itself."""
        return self._outlook().seconds + self._tracing

    @property
    def most_gain(self) -> float:
        return Plan(self._call, self._graph, self._request, self._schedule).most_gain

    def _rows(self) -> list[list[str]]:
        rows = [["phase", "side", "steps", "slabs"]]
        for phase in self._phases:
            sides = "+".join(sorted({part.side for part in phase.parts}))
            steps = self._named(phase.steps, (part.operation for part in phase.parts))
            rows.append([sides, steps, _slabs(phase)])
        return rows

    def _kept(self) -> str:
        accesses = (
            access for phase in self._phases for kept in phase.keeps.values() for access in kept
        )
        names = abridged(
            [value.name for value in dict.fromkeys(access.value for access in accesses)]
        )
        return names and f"Kept on the workers' devices for a later phase, as room allows: {names}."

    def _prediction(self) -> str:
        return f"{super()._prediction()} The network, files and Dask's own time are left out."


def _slabs(phase: Phase) -> str:
    chunked = [access for part in phase.parts for access in part.inputs if access.axis is not None]
    if not chunked:
        return "whole"
    halos = any(part.rule and part.rule.index_map.halo for part in phase.parts)
    axis = max(chunked, key=lambda access: access.value.spec.ndim).axis
    return f"{phase.slabs} × axis {axis}{', halos' * halos}{', merged' * bool(phase.merging)}"
