"""The plan of a call with graph breaks: those of the stretches between them, end to end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from residency.core.breaks import Break
from residency.core.crossings import Crossings
from residency.ir.nodes import Operation
from residency.planner.schedule import Schedule
from residency.report.pictures.parts import Part
from residency.report.plan import Plan


def joined_plans(plans: Sequence[Plan], breaks: Sequence[Break]) -> Plan:
    plan = plans[0] if len(plans) == 1 else _Joined(plans)
    plan._breaks, plan._has_run = tuple(breaks), True
    return plan


class _Joined(Plan):
    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans, self._longest = plans, max(plans, key=lambda plan: len(plan._graph.ids))
        schedule = _end_to_end([plan._schedule for plan in plans])
        super().__init__(plans[0]._call, self._longest._graph, self._longest._request, schedule)
        self._beside = plans[0]._beside

    @property
    def crossings(self) -> Crossings:
        return Crossings(tuple(each for plan in self._plans for each in plan.crossings))

    @property
    def peak_device_bytes(self) -> int:
        return max(plan.peak_device_bytes for plan in self._plans)

    @property
    def seconds(self) -> float:
        """Without the time that Python takes at the breaks."""
        return sum(plan.seconds for plan in self._plans)

    @property
    def _naive(self) -> Schedule:
        return _end_to_end([plan._naive for plan in self._plans])

    @property
    def _operations(self) -> Iterator[Operation]:
        return (op for plan in self._plans for op in plan._operations)

    def _graphs(self, label: str, crossings: Crossings) -> Part:
        label = "longest stretch between breaks"
        return self._longest._graphs(label, self._longest.crossings)

    def _rows(self) -> list[list[str]]:
        tables = [plan._rows() for plan in self._plans]
        return [tables[0][0], *(row for table in tables for row in table[1:])]


def _end_to_end(schedules: Sequence[Schedule]) -> Schedule:
    return Schedule(
        tuple(dict.fromkeys(placed for each in schedules for placed in each.placement)),
        tuple(stage for each in schedules for stage in each.stages),
        tuple(dict.fromkeys(remark for each in schedules for remark in each.remarks)),
    )
