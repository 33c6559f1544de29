"""Adding up what tasks report. All slabs' copies of one value in one phase are one crossing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from residency.core.copies import CopyLog
from residency.core.crossings import Crossing, Crossings, combined
from residency.distributed.timelines import Timelines
from residency.ir.nodes import ValueId
from residency.planner.phases import Phase
from residency.report.plan import Plan
from residency.report.profile import Profile, Timeline
from residency.report.run import Worker

#: The entry of a task's outcome that holds its report.
REPORT = "report"


class Report(NamedTuple):
    crossings: tuple[Crossing, ...]
    seconds: float
    peak_device_bytes: int
    returned: Mapping[ValueId, Any]
    """What each export really is, with a `Spec` in the place of each array."""
    timeline: Timeline | None = None
    began: float = 0.0
    """By the worker's calendar clock."""
    log: CopyLog | None = None


class _Entry(NamedTuple):
    phase: Phase
    slab: int | None
    """None for a merge."""
    worker: str
    report: Report


class Counts:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._order: dict[Phase, int] = {}
        self._timelines = Timelines()
        self.network: Counter[str] = Counter()

    def expect(self, phases: Iterable[Phase]) -> None:
        """Reports may come in any order, and are listed in this one."""
        self._order |= {phase: at for at, phase in enumerate(phases, len(self._order))}

    def add(self, phase: Phase, slab: int | None, worker: str, report: Report) -> None:
        if report.timeline is not None:
            self._timelines.add(worker, report.timeline, report.began)
        self._entries.append(
            _Entry(phase, slab, worker, report._replace(returned={}, timeline=None))
        )

    @property
    def crossings(self) -> Crossings:
        return self._summed(self._entries)

    @property
    def peak_device_bytes(self) -> int:
        return max((entry.report.peak_device_bytes for entry in self._entries), default=0)

    @property
    def seconds(self) -> float:
        """As if each phase took as long as its busiest worker, and the network no time."""
        busy: dict[Phase, dict[str, float]] = {}
        for phase, _, worker, report in self._entries:
            own = busy.setdefault(phase, {})
            own[worker] = own.get(worker, 0.0) + report.seconds
        return sum(max(own.values()) for own in busy.values())

    @property
    def log(self) -> CopyLog:
        logs = [entry.report.log for entry in self._entries if entry.report.log]
        return CopyLog(
            copies=[c for log in logs for c in log.copies], lost=sum(x.lost for x in logs)
        )

    def workers(self, plan: Plan, seconds: float) -> dict[str, Worker]:
        found = {}
        for address in sorted({*self.network, *(entry.worker for entry in self._entries)}):
            own = [entry for entry in self._entries if entry.worker == address]
            timeline = self._timelines.of(address, seconds)
            found[address] = Worker(
                profile=timeline and Profile(timeline, plan),
                slabs=sum(entry.slab is not None for entry in own),
                crossings=self._summed(own),
                network_bytes=self.network[address],
                peak_device_bytes=max((e.report.peak_device_bytes for e in own), default=0),
            )
        return found

    def _summed(self, entries: Iterable[_Entry]) -> Crossings:
        sums: dict[object, Crossing] = {}
        for entry in sorted(entries, key=lambda e: (self._order[e.phase], e.slab is None, e.slab)):
            seen: Counter[object] = Counter()
            for each in entry.report.crossings:
                seen[key := (self._order[entry.phase], each.value, each.direction)] += 1
                sums[key, seen[key]] = combined(sums.get((key, seen[key])), each)
        return Crossings(tuple(sums.values()))
