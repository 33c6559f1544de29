"""An audit: every copy that really happened, by the line that caused it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from residency.core.copies import Copy, CopyLog, Line, PageEventKind, Way
from residency.core.crossings import Crossings
from residency.core.errors import DeviceError
from residency.core.units import counted, format_bytes, format_rate, format_seconds
from residency.report.findings import Finding, findings
from residency.report.pictures.page import Displayable
from residency.report.pictures.parts import Part, facts, prose, tabled, titled
from residency.report.text import paragraph, sections, table

_MOST_LINES, _MOST_FINDINGS = 20, 8


@dataclass(frozen=True, kw_only=True)
class CopyGroup:
    """The copies that one line made in one direction, with one kind of host memory."""

    line: Line
    kernel: str | None
    direction: Way
    pinned: bool
    copies: int
    nbytes: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.nbytes / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class PageCounts:
    """What managed memory did."""

    cpu_faults: int
    gpu_faults: int
    bytes_up: int
    bytes_down: int
    is_thrashing: bool


class Audit(Displayable):
    """That of `rs.audit()` is filled in when its block ends."""

    def __init__(self) -> None:
        self._ended: CopyLog | None = None
        self._counted: Crossings | None = None
        self.seconds = 0.0
        """The time that it covers, without the time taken to recognize data."""
        self.modelled = False
        """Whether the simulated device stood in for CUPTI."""

    def _end(
        self, log: CopyLog, seconds: float, modelled: bool = False, counted: Crossings | None = None
    ) -> Audit:
        """`counted` is what a run's device says that it copied."""
        self._ended, self.seconds, self.modelled, self._counted = log, seconds, modelled, counted
        return self

    @property
    def _log(self) -> CopyLog:
        if self._ended is None:
            raise DeviceError("The audit is still under way.\nRead it after its with block.")
        return self._ended

    @property
    def copies(self) -> tuple[Copy, ...]:
        return tuple(self._log.copies)

    @property
    def crossings(self) -> int:
        """The copies over the link. An audit cannot tell which are pieces of one array."""
        return sum(copy.direction != "within" for copy in self._log.copies)

    @property
    def avoidable(self) -> int:
        """Those of them that are halves of round trips, or repeated uploads."""
        return sum(f.copies for f in self.findings if f.kind in ("round trip", "repeated upload"))

    @property
    def bytes_up(self) -> int:
        return _moved(self._log.copies, "up")

    @property
    def bytes_down(self) -> int:
        return _moved(self._log.copies, "down")

    @property
    def bytes_within(self) -> int:
        """From device to device."""
        return _moved(self._log.copies, "within")

    @functools.cached_property
    def lines(self) -> tuple[CopyGroup, ...]:
        """The most time comes first."""
        alike: dict[object, list[Copy]] = defaultdict(list)
        for copy in self._log.copies:
            alike[copy.line, copy.kernel, copy.direction, copy.pinned].append(copy)
        return tuple(sorted(map(_group, alike.values()), key=lambda group: -group.seconds))

    @property
    def hidden(self) -> tuple[CopyGroup, ...]:
        """What the kernels of a pipeline copied over the link, unknown to its plan."""
        return tuple(g for g in self.lines if g.kernel is not None and g.direction != "within")

    @functools.cached_property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(findings(self._log.copies, self._log.page_events))

    @functools.cached_property
    def paging(self) -> PageCounts | None:
        """None if it could not be counted."""

        def total(kind: PageEventKind) -> int:
            return sum(event.amount for event in self._log.page_events if event.kind == kind)

        if not self._log.counts_pages:
            return None
        return PageCounts(
            cpu_faults=total("CPU fault"),
            gpu_faults=total("GPU fault"),
            bytes_up=total("up"),
            bytes_down=total("down"),
            is_thrashing=any(finding.kind == "thrashing" for finding in self.findings),
        )

    def __repr__(self) -> str:
        if self._ended is None:
            return "<an audit under way>"
        head, *rows = self._rows()
        if len(rows) > _MOST_LINES:
            rows[_MOST_LINES - 1 :] = [[f"{len(rows) - _MOST_LINES + 1} more", *[""] * 6]]
        listed = table([head, *rows], right=range(3, 7)) if rows else ""
        remarks = [*self._remarks(), *self._advice(self.findings[:_MOST_FINDINGS])]
        if (more := len(self.findings) - _MOST_FINDINGS) > 0:
            remarks.append(f"{counted(more, 'more finding')} with less at stake.")
        return sections(paragraph(self._summary()), listed, *map(paragraph, remarks))

    def _title(self) -> tuple[str, str]:
        return "Audit", self._summary()

    def _parts(self) -> list[Part]:
        figures = {"crossings": str(self.crossings), "avoidable": str(self.avoidable)}
        figures |= {"up": format_bytes(self.bytes_up), "down": format_bytes(self.bytes_down)}
        return [
            facts(figures),
            prose(self._remarks()),
            titled("Findings", prose(self._advice(self.findings))),
            titled("Copies by line", tabled(self._rows(), right=range(3, 7))),
        ]

    def _summary(self) -> str:
        up, down = format_bytes(self.bytes_up), format_bytes(self.bytes_down)
        crossing = (copy for copy in self._log.copies if copy.direction != "within")
        took = format_seconds(sum(copy.seconds for copy in crossing))
        return (
            f"{counted(self.crossings, 'crossing')} ({up} up, {down} down), of which "
            f"{self.avoidable} avoidable. They took {took}, in {format_seconds(self.seconds)}"
            f"{' (modelled)' * self.modelled}."
        )

    def _rows(self) -> list[list[str]]:
        rows = [["line", "way", "memory", "copies", "bytes", "time", "rate"]]
        for g in self.lines:
            memory = "device" if g.direction == "within" else "pinned" if g.pinned else "pageable"
            figures = [format_bytes(g.nbytes), format_seconds(g.seconds), format_rate(g.rate)]
            place = f"{g.line} ({g.kernel})" if g.kernel else str(g.line)
            rows.append([place, g.direction, memory, str(g.copies), *figures])
        return rows

    def _advice(self, found: Sequence[Finding]) -> list[str]:
        """Findings of one kind stand together, before their remedy."""
        texts = []
        for kind in dict.fromkeys(finding.kind for finding in found):
            own = [finding for finding in found if finding.kind == kind]
            texts += [
                f"{kind.capitalize()}: {f.text} At stake: {format_seconds(f.seconds)}, in "
                f"{counted(f.copies, 'copy', 'copies')} of {format_bytes(f.nbytes)} in all."
                for f in own
            ]
            texts.append(f"Remedy: {own[0].remedy}")
        return texts

    def _remarks(self) -> list[str]:
        """What is amiss comes first."""
        remarks, paging = self._faults(), self.paging
        if self._counted is not None and not remarks:
            state_check = "The simulated device" if self.modelled else "CUPTI"
            remarks.append(f"{state_check} saw no copy over the link that the run did not count.")
        if paging is not None and self._log.page_events:
            remarks.append(
                f"Managed memory{' (modelled)' * self.modelled}: "
                f"{counted(paging.cpu_faults, 'page fault')} on the CPU and {paging.gpu_faults} on "
                f"the GPU. {format_bytes(paging.bytes_up)} migrated up, and "
                f"{format_bytes(paging.bytes_down)} down."
            )
        if paging is None and self._counted is None:
            remarks.append(
                "Managed memory was not watched. That needs an audit that begins before CUDA "
                "starts, on a system with the counters."
            )
        return remarks

    def _faults(self) -> list[str]:
        faults = [
            f"Hidden in {g.kernel} ({g.line}): {counted(g.copies, f'{g.direction}load')}, of "
            f"{format_bytes(g.nbytes)} in all."
            for g in self.hidden
        ]
        if self._log.lost:
            faults.append(f"{counted(self._log.lost, 'record')} got lost, so the counts are low.")
        if self._counted is not None:
            ours = [copy for copy in self._log.copies if copy.kernel is None]
            seen = _moved(ours, "up"), _moved(ours, "down")
            if seen != (count := (self._counted.bytes_up, self._counted.bytes_down)):
                faults.append(
                    "Outside kernels, {:,} bytes went up and {:,} down. The run counted {:,} and "
                    "{:,}.".format(*seen, *count)
                )
        return faults


def _moved(copies: Iterable[Copy], direction: Way) -> int:
    return sum(copy.nbytes for copy in copies if copy.direction == direction)


def _group(copies: Sequence[Copy]) -> CopyGroup:
    first = copies[0]
    return CopyGroup(
        line=first.line,
        kernel=first.kernel,
        direction=first.direction,
        pinned=first.pinned,
        copies=len(copies),
        nbytes=sum(copy.nbytes for copy in copies),
        seconds=sum(copy.seconds for copy in copies),
    )
