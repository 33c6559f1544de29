"""Joining the timelines of a worker's tasks into one."""

from __future__ import annotations

import time

from residency.core.spans import Recorder
from residency.report.profile import Timeline


class Timelines:
    """Tasks are placed by the machines' calendar clocks. Modelled ones are laid end to end."""

    def __init__(self) -> None:
        self._began = time.time()
        self._recorders: dict[str, Recorder] = {}
        self._latest: dict[str, Timeline] = {}

    def add(self, worker: str, timeline: Timeline, began: float) -> None:
        recorder = self._recorders.setdefault(worker, Recorder(0.0, modelled=timeline.modelled))
        latest = self._latest.get(worker, timeline._replace(seconds=0.0))
        offset = latest.seconds if timeline.modelled else max(began - self._began, 0.0)
        for span in timeline.spans:
            recorder.add(span._replace(start=span.start + offset, stop=span.stop + offset))
        recorder.until = min(recorder.until, offset + timeline.until)
        link = timeline.link if timeline.link() else latest.link
        stop = max(latest.seconds, offset + timeline.seconds)
        self._latest[worker] = timeline._replace(spans=(), seconds=stop, link=link)

    def of(self, worker: str, seconds: float) -> Timeline | None:
        if (latest := self._latest.get(worker)) is None:
            return None
        recorder, seconds = self._recorders[worker], max(seconds, latest.seconds)
        return latest._replace(spans=recorder.spans, seconds=seconds, until=recorder.until)
