"""A run: its result, and what the device observed."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from residency.core.breaks import Break
from residency.core.crossings import Crossings
from residency.core.errors import OptionError
from residency.core.units import counted, format_bytes, format_seconds
from residency.core.words import printable
from residency.report.audit import Audit
from residency.report.folding import break_lines
from residency.report.pictures.markup import tag
from residency.report.pictures.page import PAGES, Displayable
from residency.report.pictures.parts import Part, facts, prose, tabled, titled
from residency.report.plan import Plan, beside_naive, crossing_list, heading, placed_on
from residency.report.profile import Profile
from residency.report.text import paragraph, sections, table
from residency.report.trace import trace

_log = logging.getLogger("residency")
_MOST_TIMELINES = 8


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One worker's part in a run on a cluster."""

    slabs: int
    crossings: Crossings
    network_bytes: int
    """The arrays that it got from other workers and the client, and sent to the client."""
    peak_device_bytes: int
    profile: Profile | None = None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run(Displayable):
    _SUFFIXES = (*PAGES, ".json")

    result: Any
    crossings: Crossings
    """Counted by the device as it copied."""
    seconds: float
    modelled: bool
    """Whether `seconds` comes from the simulated device's model instead of a clock."""
    peak_device_bytes: int
    plan: Plan
    workers: Mapping[str, Worker] = field(default_factory=dict)
    """On a cluster, by address."""
    profile: Profile | None = None
    """None with `profile=False`. On a cluster it is that of the busiest worker."""
    audit: Audit | None = None
    """With `audit=True`, the copies that really happened."""

    @property
    def breaks(self) -> tuple[Break, ...]:
        """Each time that Python needed real data, in order."""
        return self.plan.breaks

    @property
    def network_bytes(self) -> int:
        """On a cluster, the arrays sent between processes. `crossings` has none of them."""
        return sum(worker.network_bytes for worker in self.workers.values())

    def __repr__(self) -> str:
        workers = table(self._by_worker(), right=(1, 2, 3, 4)) if self.workers else ""
        return sections(
            heading(self.plan),
            beside_naive(self.plan, "observed", self.crossings),
            crossing_list(self.crossings),
            *map(paragraph, break_lines(self.breaks)),
            *map(paragraph, self.audit._remarks() if self.audit else ()),
            workers,
            paragraph(self._took()),
            str(self.profile or ""),
        )

    def _title(self) -> tuple[str, str]:
        return str(self.plan._call), f"A run: {placed_on(self.plan)}"

    def _parts(self) -> list[Part]:
        plan, time = self.plan, "modelled time" if self.modelled else "time"
        figures = plan._figures(self.crossings) | {time: format_seconds(self.seconds)}
        if self.profile is not None:
            figures["is the bound"] = self.profile.bound
        shown = list(self._profiles().items())[:_MOST_TIMELINES]
        pictures = [
            [tag("h3", name) if self.workers else None, each._picture()] for name, each in shown
        ]
        account = self.profile._account() if self.profile else None
        return [
            facts(figures),
            titled("Audit", prose(self.audit._remarks() if self.audit else ())),
            titled(
                "Timeline" + " (modelled)" * self.modelled, pictures, prose([self._took()]), account
            ),
            titled("Workers", tabled(self._by_worker(), right=(1, 2, 3, 4))),
            plan._against_naive(
                "observed", self.crossings, self.seconds, f"{time} (naive: estimated)"
            ),
            plan._graphs("observed", self.crossings),
            *plan._details(self.crossings),
        ]

    def _trace(self) -> str:
        if self.profile is None and self.plan._schedule.stages:
            raise OptionError(
                "This run has no timeline to save, because it had profile=False.\n"
                "Run it again without that option."
            )
        about = {"call": str(self.plan._call), "strategy": self.plan.strategy}
        return trace(
            self._profiles(), {**about, "seconds": self.seconds, "modelled": self.modelled}
        )

    def _profiles(self) -> dict[str, Profile]:
        found = {name: worker.profile for name, worker in self.workers.items()}
        named = found or {placed_on(self.plan): self.profile}
        return {name: profile for name, profile in named.items() if profile}

    def _took(self) -> str:
        took = f"Took {_time(self)}"
        if self.peak_device_bytes:
            device = "a device" if self.workers else "the device"
            took += f", and held at most {format_bytes(self.peak_device_bytes)} on {device}"
        return f"{took}." + " The busiest worker's times follow." * bool(
            self.workers and self.profile
        )

    def _by_worker(self) -> list[list[str]]:
        rows = [["worker", "slabs", "up", "down", "network"]]
        for address, own in self.workers.items():
            sizes = (own.crossings.bytes_up, own.crossings.bytes_down, own.network_bytes)
            rows.append([address, str(own.slabs), *map(format_bytes, sizes)])
        return rows


def log_run(name: str, run: Run) -> None:
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", printable(_log_line(name, run)))


def _log_line(name: str, run: Run) -> str:
    def count(crossings: Crossings) -> str:
        return f"{counted(crossings.count, 'crossing')}, {format_bytes(crossings.nbytes)}"

    naive = f"naive plan: {count(run.plan.naive_crossings)}"
    network = f"; {format_bytes(run.network_bytes)} over the network" * bool(run.workers)
    line = f"{name}: {count(run.crossings)} ({naive}){network}; {placed_on(run.plan)}; {_time(run)}"
    return ". ".join([line, *break_lines(run.breaks)])


def _time(run: Run) -> str:
    return f"{format_seconds(run.seconds)}{' (modelled)' if run.modelled else ''}"
