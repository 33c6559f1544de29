"""Profiles in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from residency.core.spans import STREAMS
from residency.core.version import VERSION
from residency.core.words import printable
from residency.report.profile import Profile

#: Keys are only ever added within a version.
FORMAT = 1


def trace(profiles: Mapping[str, Profile], about: Mapping[str, Any]) -> str:
    """Each profile is a process, and each of its lanes a thread."""
    events = [
        event
        for process, (name, profile) in enumerate(profiles.items(), 1)
        for event in _events(process, name, profile)
    ]
    other = {"generator": f"Residency {VERSION}", "format": FORMAT, **about}
    whole = {"otherData": other, "displayTimeUnit": "ms", "traceEvents": events}
    return json.dumps(whole, separators=(",", ":"))


def _events(process: int, name: str, profile: Profile) -> Iterator[dict[str, Any]]:
    def about(what: str, thread: int, **args: object) -> dict[str, Any]:
        return {"name": what, "ph": "M", "ts": 0, "pid": process, "tid": thread, "args": args}

    used = {span.lane for span in profile.spans}
    lanes = [*(STREAMS if used & set(STREAMS) else ()), *sorted(used - set(STREAMS))]
    threads = {lane: 1000 * process + number for number, lane in enumerate(lanes)}
    yield about("process_name", 0, name=printable(name) + " (modelled)" * profile.modelled)
    for lane, thread in threads.items():
        yield about("thread_name", thread, name=printable(lane))
        yield about("thread_sort_index", thread, sort_index=thread)
    for span in profile.spans:
        # Whole nanoseconds, so that rounding does not make neighbours overlap.
        start, stop = (round(max(each, 0.0) * 1e9) for each in (span.start, span.stop))
        yield {
            "name": printable(span.name),
            "cat": span.activity,
            "ph": "X",
            "ts": start / 1e3,
            "dur": (stop - start) / 1e3,
            "pid": process,
            "tid": threads[span.lane],
            "args": {"bytes": span.nbytes} if span.nbytes else {},
        }
