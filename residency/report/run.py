"""A run: its result, and what the device observed."""

from dataclasses import dataclass
from typing import Any

from residency.core.crossings import Crossings
from residency.core.units import counted, format_bytes, format_seconds
from residency.report.plan import Plan, beside_naive, crossing_list, heading, placed_on
from residency.report.text import paragraph, sections


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run:
    result: Any
    crossings: Crossings
    """Counted by the device as it copied."""
    seconds: float
    modelled: bool
    """Whether `seconds` comes from the simulated device's model instead of a clock."""
    peak_device_bytes: int
    plan: Plan

    def __repr__(self) -> str:
        took = f"Took {_time(self)}"
        if self.peak_device_bytes:
            took += f", and held at most {format_bytes(self.peak_device_bytes)} on the device"
        return sections(
            heading(self.plan),
            beside_naive(self.plan, "observed", self.crossings),
            crossing_list(self.crossings),
            paragraph(f"{took}."),
        )


def log_line(name: str, run: Run) -> str:
    def count(crossings: Crossings) -> str:
        return f"{counted(crossings.count, 'crossing')}, {format_bytes(crossings.nbytes)}"

    naive = f"naive plan: {count(run.plan.naive_crossings)}"
    return f"{name}: {count(run.crossings)} ({naive}); {placed_on(run.plan)}; {_time(run)}"


def _time(run: Run) -> str:
    return f"{format_seconds(run.seconds)}{' (modelled)' if run.modelled else ''}"
