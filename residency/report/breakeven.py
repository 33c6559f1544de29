"""A break-even: one pipeline at several sizes, on each side."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from residency.core.units import format_bytes, format_seconds
from residency.report.pictures.curve import curve
from residency.report.pictures.page import Displayable
from residency.report.pictures.parts import Part, prose, tabled, titled
from residency.report.text import paragraph, sections, table


@dataclass(frozen=True, kw_only=True)
class Point:
    """One size. Times are in seconds, for a warm call."""

    nbytes: int
    """Of the largest argument."""
    predicted_cpu: float
    predicted_gpu: float
    measured_cpu: float
    measured_gpu: float


class Breakeven(Displayable):
    """Iterating gives a point for each size, the smallest first."""

    def __init__(
        self, title: str, points: Sequence[Point], remarks: Sequence[str], modelled: bool
    ) -> None:
        self._heading, self._points, self._remarks = title, tuple(points), remarks
        self.modelled = modelled
        """Whether the GPU's times come from the simulated device's model instead of a clock."""

    @property
    def crossover(self) -> int | None:
        """The bytes from which the GPU is measured to be faster. None for never."""
        return _crossover([(p.nbytes, p.measured_cpu / p.measured_gpu) for p in self])

    @property
    def predicted_crossover(self) -> int | None:
        return _crossover([(p.nbytes, p.predicted_cpu / p.predicted_gpu) for p in self])

    def __iter__(self) -> Iterator[Point]:
        return iter(self._points)

    def __len__(self) -> int:
        return len(self._points)

    def __repr__(self) -> str:
        listed = table(self._rows(), right=range(5))
        return sections(self._heading, listed, *map(paragraph, self._verdict()))

    def _title(self) -> tuple[str, str]:
        call, _, place = self._heading.partition("\n")
        return call, f"A break-even {place}"

    def _parts(self) -> list[Part]:
        first, second, *rows = self._rows()
        head = [f"{side} {kind}" for side, kind in zip(first, second, strict=True)]
        return [self._curve(), titled("Sizes", tabled([head, *rows], right=range(5)))]

    def _curve(self) -> Part:
        picture = curve(
            [p.nbytes for p in self],
            {"cpu": [p.measured_cpu for p in self], "gpu": [p.measured_gpu for p in self]},
            {"cpu": [p.predicted_cpu for p in self], "gpu": [p.predicted_gpu for p in self]},
            self.crossover,
        )
        return titled("Break-even", picture, prose(self._verdict()))

    def _rows(self) -> list[list[str]]:
        on_gpu = "modelled" if self.modelled else "measured"
        rows = [["", "CPU", "CPU", "GPU", "GPU", ""]]
        rows.append(["size", "predicted", "measured", "predicted", on_gpu, "faster"])
        for p in self:
            times = (p.predicted_cpu, p.measured_cpu, p.predicted_gpu, p.measured_gpu)
            faster = "GPU" if p.measured_gpu < p.measured_cpu else "CPU"
            rows.append([format_bytes(p.nbytes), *map(format_seconds, times), faster])
        return rows

    def _verdict(self) -> list[str]:
        found, predicted = map(self._named, (self.crossover, self.predicted_crossover))
        return [f"Crossover: {found}. Predicted: {predicted}.", *self._remarks]

    def _named(self, nbytes: int | None) -> str:
        if nbytes is None:
            return f"never, up to {format_bytes(self._points[-1].nbytes)}"
        return format_bytes(nbytes) + " or less" * (nbytes == self._points[0].nbytes)


def _crossover(gains: Sequence[tuple[int, float]]) -> int | None:
    """Where the gain passes 1 for the last time, on a straight line between logarithms."""
    losing = [at for at, (_, gain) in enumerate(gains) if gain <= 1]
    if not losing or losing[-1] == len(gains) - 1:
        return None if losing else gains[0][0]
    (small, low), (large, high) = gains[losing[-1] : losing[-1] + 2]
    return round(small * math.pow(large / small, math.log(low) / math.log(low / high)))
