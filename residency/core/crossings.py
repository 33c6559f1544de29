"""Counts of the arrays that move over the host-device link."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from residency.core.units import counted, format_bytes

Direction = Literal["up", "down"]


@dataclass(frozen=True, slots=True)
class Crossing:
    """One array moving over the link once, in one direction, in `copies` pieces."""

    value: str
    direction: Direction
    reason: str
    nbytes: int
    copies: int


def combined(first: Crossing | None, later: Crossing) -> Crossing:
    """Both as one crossing, with the first one's reason."""
    if first is None:
        return later
    return replace(first, nbytes=first.nbytes + later.nbytes, copies=first.copies + later.copies)


@dataclass(frozen=True, slots=True, repr=False)
class Crossings:
    """The crossings of a plan or a run. Iterating gives a `Crossing` for each."""

    records: tuple[Crossing, ...] = ()

    @property
    def count(self) -> int:
        return len(self.records)

    @property
    def uploads(self) -> int:
        return sum(record.direction == "up" for record in self)

    @property
    def downloads(self) -> int:
        return self.count - self.uploads

    @property
    def nbytes(self) -> int:
        """Bytes in both directions together."""
        return sum(record.nbytes for record in self)

    @property
    def bytes_up(self) -> int:
        return sum(record.nbytes for record in self if record.direction == "up")

    @property
    def bytes_down(self) -> int:
        return self.nbytes - self.bytes_up

    @property
    def copies(self) -> int:
        return sum(record.copies for record in self)

    def __iter__(self) -> Iterator[Crossing]:
        return iter(self.records)

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        up, down = format_bytes(self.bytes_up), format_bytes(self.bytes_down)
        return f"{counted(self.count, 'crossing')} ({up} up, {down} down)"
