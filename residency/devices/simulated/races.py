"""A happens-before race detector, with a model of time on the side.

Simulated work runs at once, in the order issued, so a missing wait would never change a result.
Instead, every stream and host thread has a vector clock, and waits merge clocks. Two accesses to
the same bytes, one of them a write, race unless the later one's clock has seen the earlier one.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from residency.core.errors import DeviceError

Span = tuple[int, int]
"""Addresses from the first to just past the last."""


class RaceError(DeviceError):
    """On a real GPU, the outcome of this program would depend on timing."""


@dataclass(slots=True)
class Clock:
    """How many accesses of each actor are known to be over, and the modelled time by then."""

    ticks: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0

    def merge(self, other: Clock) -> None:
        for actor, tick in list(other.ticks.items()):
            if tick > self.ticks.get(actor, 0):
                self.ticks[actor] = tick
        self.seconds = max(self.seconds, other.seconds)

    def copy(self) -> Clock:
        return Clock(dict(self.ticks), self.seconds)


@dataclass(slots=True)
class Actor:
    """A stream or a host thread: its accesses happen one after another."""

    name: str
    clock: Clock = field(default_factory=Clock)


@dataclass(frozen=True, slots=True)
class _Access:
    tick: int
    span: Span
    writes: bool


class History:
    """The recent accesses to one address space."""

    def __init__(self, space: str) -> None:
        self._space = space
        self._accesses: dict[str, list[_Access]] = {}

    def access(self, actor: Actor, span: Span, *, writes: bool) -> None:
        verb = "writes" if writes else "reads"
        self.check(actor.clock, span, f"{actor.name} {verb}", writes=writes)
        tick = actor.clock.ticks[actor.name] = actor.clock.ticks.get(actor.name, 0) + 1
        self._accesses.setdefault(actor.name, []).append(_Access(tick, span, writes))

    def check(self, clock: Clock, span: Span, action: str, *, writes: bool) -> None:
        """Raise if `action`, at `clock`, conflicts with an access that may still be under way."""
        for other, accesses in list(self._accesses.items()):
            for access in reversed(accesses):
                if access.tick <= clock.ticks.get(other, 0):
                    break
                overlaps = max(access.span[0], span[0]) < min(access.span[1], span[1])
                if overlaps and (writes or access.writes):
                    doing = "writing" if access.writes else "reading"
                    raise RaceError(
                        f"Race: {action} {self._space} memory that {other} may still be {doing}.\n"
                        "One of them must wait for an event of the other."
                    )

    def clear(self) -> None:
        self._accesses.clear()
