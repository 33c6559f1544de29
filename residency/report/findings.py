"""From single copies to what could be saved, and how.

Data is known by its digest, so a finding holds even where a library copies it to a buffer of its
own first. A copy counts towards one finding at most, the first of these that fits.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from residency.core.copies import TINY_BYTES, Copy, Line, PageEvent
from residency.core.costs import Costs
from residency.core.units import MIB, format_bytes, format_rate

Kind = Literal["round trip", "repeated upload", "tiny copies", "pageable", "thrashing"]

#: Less data may be equal by chance.
_TELLING_BYTES = 64
_MANY = 50
#: A page that migrates this often each way is thrashing.
_BOUNCES = 3
_ASSUMED = Costs()


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: Kind
    lines: tuple[Line, ...]
    copies: int
    nbytes: int
    seconds: float
    """The time at stake."""
    text: str
    remedy: str


def findings(copies: Sequence[Copy], page_events: Sequence[PageEvent]) -> list[Finding]:
    """The most time at stake comes first."""
    left = {at: copy for at, copy in enumerate(copies) if copy.direction != "within"}
    found = [*_same_data(left), *_tiny(left), *_pageable(left, copies), *_thrashing(page_events)]
    return sorted(found, key=lambda finding: -finding.seconds)


def _same_data(left: dict[int, Copy]) -> Iterator[Finding]:
    downloads: dict[object, list[int]] = defaultdict(list)
    uploaded: set[bytes] = set()
    trips: dict[tuple[Line, Line], list[Copy]] = defaultdict(list)
    repeats: dict[Line, list[Copy]] = defaultdict(list)
    for at, copy in list(left.items()):
        if copy.digest is None or copy.nbytes < _TELLING_BYTES:
            continue
        if copy.direction == "down":
            downloads[copy.digest].append(at)
            continue
        if downloads[copy.digest]:
            down = left.pop(downloads[copy.digest].pop())
            trips[down.line, copy.line] += [down, left.pop(at)]
        elif copy.digest in uploaded:
            repeats[copy.line].append(left.pop(at))
        uploaded.add(copy.digest)
    for (source, target), both in trips.items():
        text = f"What {source} downloads, {target} uploads again, unchanged."
        remedy = (
            "Keep the array on the device between the two. If they are kernels, call them in one "
            "rs.pipeline. If the host reads the array too, only the upload can go."
        )
        yield _finding("round trip", (source, target), both, _seconds(both), text, remedy)
    for line, again in repeats.items():
        text = f"{line} uploads data that has gone up before."
        remedy = (
            "Upload it once, outside the loop, and keep it. p.map does so for shared arguments."
        )
        yield _finding("repeated upload", (line,), again, _seconds(again), text, remedy)


def _tiny(left: dict[int, Copy]) -> Iterator[Finding]:
    for line, own in _by_line(c for c in left.values() if c.nbytes < TINY_BYTES).items():
        if len(own) >= _MANY:
            text = f"{line} makes many copies of {format_bytes(_nbytes(own) // len(own))} or so."
            remedy = (
                "Gather the values in one array, and copy that. Reading a device array with "
                "float(), if or print makes such a copy, and waits for the GPU."
            )
            seconds = _seconds(own) + len(own) * _ASSUMED.copy_overhead
            yield _finding("tiny copies", (line,), own, seconds, text, remedy)


def _pageable(left: dict[int, Copy], copies: Sequence[Copy]) -> Iterator[Finding]:
    pinned = [c for c in copies if c.pinned and c.direction != "within" and c.nbytes >= MIB]
    rate = _nbytes(pinned) / _seconds(pinned) if _seconds(pinned) else _ASSUMED.link_rate
    basis = "here" if _seconds(pinned) else "by estimate"
    slow = (copy for copy in left.values() if not copy.pinned and copy.nbytes >= TINY_BYTES)
    for line, own in _by_line(slow).items():
        if (seconds := _seconds(own) - _nbytes(own) / rate) > 0:
            text = (
                f"{line} copies pageable memory at {format_rate(_nbytes(own) / _seconds(own))}. "
                f"Pinned memory takes {format_rate(rate)} {basis}."
            )
            remedy = (
                "Use a pinned array again and again, as in x.get(out=cupyx.empty_like_pinned(x)), "
                "or let a pipeline make the copy."
            )
            yield _finding("pageable", (line,), own, seconds, text, remedy)


def _thrashing(events: Sequence[PageEvent]) -> Iterator[Finding]:
    moves = [event for event in events if event.kind in ("up", "down")]
    times = Counter((event.kind, event.address) for event in moves)
    pages = {event.address for event in events if event.kind == "thrashing"}
    pages |= {at for _, at in times if min(times["up", at], times["down", at]) >= _BOUNCES}
    if pages:
        wasted = [event for event in moves if event.address in pages]
        yield Finding(
            kind="thrashing",
            lines=(),
            copies=len(wasted),
            nbytes=sum(event.amount for event in wasted),
            seconds=sum((event.seconds for event in wasted), 0.0),
            text=f"Managed memory goes back and forth, first at address {min(pages):#x}.",
            remedy="Let one side finish with it before the other begins. If both only read it, "
            "advise that it is read mostly. Or else give each side an array of its own.",
        )


def _finding(
    kind: Kind, lines: tuple[Line, ...], own: Sequence[Copy], seconds: float, text: str, remedy: str
) -> Finding:
    figures = {"copies": len(own), "nbytes": _nbytes(own)}
    return Finding(kind=kind, lines=lines, seconds=seconds, text=text, remedy=remedy, **figures)


def _by_line(copies: Iterable[Copy]) -> dict[Line, list[Copy]]:
    found: dict[Line, list[Copy]] = defaultdict(list)
    for copy in copies:
        found[copy.line].append(copy)
    return found


def _nbytes(copies: Iterable[Copy]) -> int:
    return sum(copy.nbytes for copy in copies)


def _seconds(copies: Iterable[Copy]) -> float:
    return sum((copy.seconds for copy in copies), 0.0)
