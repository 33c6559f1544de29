"""A run: its result, and what the device observed."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from residency.core.crossings import Crossings
from residency.core.units import counted, format_bytes, format_seconds
from residency.report.plan import Plan, beside_naive, crossing_list, heading, placed_on
from residency.report.text import paragraph, sections, table

_log = logging.getLogger("residency")


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One worker's part in a run on a cluster."""

    slabs: int
    crossings: Crossings
    network_bytes: int
    """The arrays that it got from other workers and the client, and sent to the client."""
    peak_device_bytes: int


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
    workers: Mapping[str, Worker] = field(default_factory=dict)
    """On a cluster, by address."""

    @property
    def network_bytes(self) -> int:
        """On a cluster, the arrays sent between processes. `crossings` has none of them."""
        return sum(worker.network_bytes for worker in self.workers.values())

    def __repr__(self) -> str:
        took = f"Took {_time(self)}"
        if self.peak_device_bytes:
            device = "a device" if self.workers else "the device"
            took += f", and held at most {format_bytes(self.peak_device_bytes)} on {device}"
        return sections(
            heading(self.plan),
            beside_naive(self.plan, "observed", self.crossings),
            crossing_list(self.crossings),
            _by_worker(self),
            paragraph(f"{took}."),
        )


def log_run(name: str, run: Run) -> None:
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", _log_line(name, run))


def _log_line(name: str, run: Run) -> str:
    def count(crossings: Crossings) -> str:
        return f"{counted(crossings.count, 'crossing')}, {format_bytes(crossings.nbytes)}"

    naive = f"naive plan: {count(run.plan.naive_crossings)}"
    network = f"; {format_bytes(run.network_bytes)} over the network" * bool(run.workers)
    return f"{name}: {count(run.crossings)} ({naive}){network}; {placed_on(run.plan)}; {_time(run)}"


def _by_worker(run: Run) -> str:
    rows = [["worker", "slabs", "up", "down", "network"]]
    for address, own in run.workers.items():
        sizes = (own.crossings.bytes_up, own.crossings.bytes_down, own.network_bytes)
        rows.append([address, str(own.slabs), *map(format_bytes, sizes)])
    return table(rows, right=(1, 2, 3, 4)) if run.workers else ""


def _time(run: Run) -> str:
    return f"{format_seconds(run.seconds)}{' (modelled)' if run.modelled else ''}"
