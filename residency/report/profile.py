"""A profile: where a run's time went, what bound it, and what would help.

The bound is whatever was busy for longest. Helpers that feed a full link are busy for nearly as
long as it is, so in a close race the device wins.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from residency.core.costs import LinkRate
from residency.core.intervals import Intervals, length, overlap, union
from residency.core.spans import Activity, Span
from residency.core.units import format_rate, format_seconds
from residency.planner.schedule import ON_WHOLE_ARRAYS, Stage
from residency.report.pictures.markup import tag
from residency.report.pictures.parts import Part, prose, tabled
from residency.report.pictures.style import STYLE
from residency.report.pictures.timeline import timeline
from residency.report.plan import Plan
from residency.report.text import paragraph, sections, table

Bound = Literal["link", "compute", "launches", "host memory", "files", "CPU", "overhead"]

_ON_THE_HOST: dict[Bound, Activity] = {
    "files": "file I/O",
    "CPU": "CPU kernel",
    "host memory": "staging",
}
_CLOSE = 0.85
#: With this many seconds of work queued, it is the launches that wait for the GPU.
_FULL_QUEUE = 0.01
_NAMES = {"link": "the link", "CPU": "kernels on the CPU", "compute": "kernels on the GPU"}
_REMEDIES: dict[Bound, str] = {
    "link": "Faster kernels would gain little. Move fewer bytes: use a narrower dtype, reduce on "
    'the device, or leave results there with output="device".',
    "compute": "Faster copies would gain little. Make the kernels faster: use float32, write "
    "elementwise work so that it fuses, or look into them with Nsight.",
    "launches": "The host takes as long to issue the kernels as the GPU to run them. A first call "
    "also compiles them. Otherwise raise chunk_bytes, use fewer and larger operations, or find "
    "the copies that they wait for with audit=True.",
    "host memory": "Copying to and from pinned memory holds the link back. Keep inputs in pinned "
    "memory, as cupyx.empty_pinned gives, and let go of each result before the next call.",
    "files": "Use faster storage or lighter compression, and store arrays in chunks along the "
    "axis that is cut.",
    "CPU": "The plan says why each of those steps is on the CPU. Give the slowest a GPU body, or "
    "declare split, so that it uses every core.",
    "overhead": "Most of the time went to planning, setting up memory or waiting for a turn. Time "
    "a second call. If that is the same, give each call more data, or use map.",
}
_ROUND_TRIPS = 'Keep intermediates on the device, with strategy="auto" or "streamed".'
_PAGED = (
    "Pages that move on demand count as the time of the kernel, or of the host, that touches them. "
    "Use compare to see this beside explicit copies."
)
_IN_TURN = (
    "Whole arrays go up, are computed and come down in turn. To overlap those, declare split on "
    'each kernel, and use strategy="auto" or "streamed".'
)


class Timeline(NamedTuple):
    spans: Sequence[Span]
    seconds: float
    until: float
    """From this time on, spans are missing."""
    modelled: bool
    link: Callable[[], LinkRate | None]


class Profile:
    """Each time is the seconds during which any such work was under way, so they overlap."""

    def __init__(self, timeline: Timeline, plan: Plan) -> None:
        self._timeline, self._plan = timeline, plan

    @property
    def seconds(self) -> float:
        """The time that it covers: the whole run, unless that had too many spans."""
        return min(self._timeline.seconds, self._timeline.until)

    @property
    def modelled(self) -> bool:
        return self._timeline.modelled

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        """Each has an `activity`, a `lane`, a `name`, a `start`, a `stop` and `nbytes`."""
        kept = (span for span in self._timeline.spans if span.stop <= self._timeline.until)
        return tuple(sorted(kept, key=lambda span: span.start))

    @property
    def copy_in(self) -> float:
        return length(self._during("copy-in"))

    @property
    def kernel(self) -> float:
        return length(self._during("kernel"))

    @property
    def copy_out(self) -> float:
        return length(self._during("copy-out"))

    @property
    def waiting(self) -> float:
        """The device did none of those three. It is 0 for a run that did not use it."""
        busy = self._during("copy-in", "kernel", "copy-out")
        return max(self.seconds - length(busy), 0.0) if busy else 0.0

    @property
    def staging(self) -> float:
        return length(self._during("staging"))

    @property
    def file_io(self) -> float:
        return length(self._during("file I/O"))

    @property
    def cpu_kernel(self) -> float:
        return length(self._during("CPU kernel"))

    @property
    def up_rate(self) -> float:
        """Bytes a second, while an upload was under way."""
        return _share(self._moved("copy-in"), self.copy_in)

    @property
    def down_rate(self) -> float:
        return _share(self._moved("copy-out"), self.copy_out)

    @property
    def link_rate(self) -> float | None:
        """What the link can move each way, with the two ways overlapping as much as they did."""
        if (link := self._link) is None:
            return None
        both = overlap(self._during("copy-in"), self._during("copy-out"))
        shared = _share(2 * both, self.copy_in + self.copy_out)
        return link.alone + shared * (link.both - link.alone)

    @property
    def hidden_copying(self) -> float:
        """The share of the time spent copying during which a kernel ran too."""
        return self._hidden(("copy-in", "copy-out"), ("kernel",))

    @property
    def hidden_compute(self) -> float:
        """The share of the kernels' time during which a copy ran too."""
        return self._hidden(("kernel",), ("copy-in", "copy-out"))

    @functools.cached_property
    def bound(self) -> Bound:
        is_launching = length(self._during("launching")) >= _CLOSE * self.kernel
        is_held_up = is_launching and self._backlog < _FULL_QUEUE
        on_device: dict[Bound, float] = {
            "link": length(self._during("copy-in", "copy-out")),
            "launches" if is_held_up else "compute": self.kernel,
        }
        on_host = {bound: length(self._during(each)) for bound, each in _ON_THE_HOST.items()}
        longest = max(*on_device.values(), *on_host.values())
        if self.seconds - self._busy >= longest:
            return "overhead"
        if max(on_device.values()) >= _CLOSE * longest:
            return max(on_device, key=on_device.__getitem__)
        close = (bound for bound, seconds in on_host.items() if seconds >= _CLOSE * longest)
        return max(close, key=lambda bound: self._thread_seconds(_ON_THE_HOST[bound]))

    @property
    def remedy(self) -> str:
        strategy, stages = self._plan.strategy, self._plan._schedule.stages
        if self.bound in ("link", "host memory") and strategy == "naive":
            return _ROUND_TRIPS
        if self.bound in ("link", "host memory", "compute") and strategy == "unified":
            return _PAGED
        is_streaming = strategy not in ON_WHOLE_ARRAYS

        def is_held_whole(stage: Stage) -> bool:
            """One that could be cut, and is not, is too small to gain by it."""
            could_be_cut = is_streaming and all(op.traits.rules for op in stage.operations)
            return stage.count == 1 and not could_be_cut

        whole = sum(sum(s.moved.values()) * (1 if is_held_whole(s) else -1) for s in stages)
        return _IN_TURN if self.bound == "link" and whole > 0 else _REMEDIES[self.bound]

    def __repr__(self) -> str:
        return sections(table(self._rows(), right=(1, 2, 3)), *map(paragraph, self._remarks()))

    def _repr_html_(self) -> str:
        return str(
            tag("div", tag("style", STYLE), self._picture(), self._account(), kind="residency")
        )

    def _picture(self) -> Part:
        return timeline(self.spans, self.seconds, "timeline" + " (modelled)" * self.modelled)

    def _account(self) -> Part:
        return tag("div", tabled(self._rows(), right=(1, 2, 3)), prose(self._remarks()))

    def _portable(self) -> Timeline:
        """Its timeline, for a process that has another device, or none."""
        return self._timeline._replace(link=functools.partial(_known, self._link))

    def __reduce__(self) -> tuple[object, ...]:
        return Profile, (self._portable(), self._plan)

    def _rows(self) -> list[list[str]]:
        on_device = {"copy-in": self.copy_in, "kernel": self.kernel, "copy-out": self.copy_out}
        on_host = {"staging": self.staging, "file I/O": self.file_io, "CPU kernel": self.cpu_kernel}
        times = {**on_device, "waiting": self.waiting} if any(on_device.values()) else {}
        times |= {name: seconds for name, seconds in on_host.items() if seconds}
        rates = {"copy-in": self.up_rate, "copy-out": self.down_rate}
        time = "modelled time" if self.modelled else "time"
        rows = [["", time, "of the run", "rate" * any(rates.values())]]
        for name, seconds in times.items():
            rate = format_rate(rates[name]) if rates.get(name) else ""
            rows.append(
                [name, format_seconds(seconds), f"{_share(seconds, self.seconds):.0%}", rate]
            )
        return rows

    def _remarks(self) -> list[str]:
        remarks = []
        if self._timeline.until < self._timeline.seconds:
            remarks.append(f"Only the first {format_seconds(self.seconds)} were recorded.")
        if copying := self.copy_in + self.copy_out:
            rate = self._moved("copy-in", "copy-out") / copying
            against = ""
            if self._link and (most := self.link_rate):
                against = f", {rate / most:.0%} of the link's {format_rate(most)}"
                against += f" ({self._link.basis})"
            remarks.append(
                f"Copies ran at {format_rate(rate)}{against}. {self.hidden_copying:.0%} of the "
                f"copying was hidden behind kernels, and {self.hidden_compute:.0%} of the kernels "
                "behind copying."
            )
        return [*remarks, f"Bound by {self._bound_named}. {self.remedy}"]

    @property
    def _bound_named(self) -> str:
        return _NAMES.get(self.bound, self.bound)

    @property
    def _backlog(self) -> float:
        """How long the GPU typically still works on a chunk once all its kernels are launched."""
        launched, done = (
            sorted(span.stop for span in self.spans if span.activity == activity)
            for activity in ("launching", "kernel")
        )
        return statistics.median([b - a for a, b in zip(launched, done, strict=False)] or [0.0])

    @property
    def _busy(self) -> float:
        return length(_union(self.spans))

    @functools.cached_property
    def _link(self) -> LinkRate | None:
        return self._timeline.link() if self._moved("copy-in", "copy-out") else None

    @functools.cached_property
    def _intervals(self) -> dict[Activity, Intervals]:
        found: dict[Activity, list[Span]] = {}
        for span in self.spans:
            found.setdefault(span.activity, []).append(span)
        return {activity: _union(spans) for activity, spans in found.items()}

    def _during(self, *activities: Activity) -> Intervals:
        return union(each for one in activities for each in self._intervals.get(one, ()))

    def _moved(self, *activities: Activity) -> int:
        return sum(span.nbytes for span in self.spans if span.activity in activities)

    def _hidden(self, these: Sequence[Activity], behind: Sequence[Activity]) -> float:
        during = self._during(*these)
        return _share(overlap(during, self._during(*behind)), length(during))

    def _thread_seconds(self, activity: Activity) -> float:
        return sum(span.seconds for span in self.spans if span.activity == activity)


def _union(spans: Iterable[Span]) -> Intervals:
    return union((span.start, span.stop) for span in spans)


def _share(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def _known(link: LinkRate | None) -> LinkRate | None:
    return link
