"""A comparison: one pipeline call under every strategy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from residency.core.crossings import Crossings
from residency.core.units import format_bytes, format_seconds
from residency.report.plan import Plan
from residency.report.text import paragraph, sections, table


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One strategy's row in a comparison."""

    crossings: Crossings
    seconds: float
    peak_device_bytes: int
    plan: Plan


class Comparison(Mapping[str, Measurement]):
    """Measurements by strategy. A strategy that cannot run the pipeline has none."""

    def __init__(
        self, title: str, rows: Mapping[str, Measurement], remarks: Sequence[str], modelled: bool
    ) -> None:
        self._title, self._rows, self._remarks = title, dict(rows), remarks
        self.modelled = modelled
        """Whether the times come from the simulated device's model instead of a clock."""

    def __getitem__(self, strategy: str) -> Measurement:
        return self._rows[strategy]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        baseline, first = next(iter(self._rows.items()))
        time = "modelled time" if self.modelled else "time"
        rows = [["strategy", "crossings", "bytes", time, f"speed-up over {baseline}"]]
        for strategy, row in self._rows.items():
            speed_up = f"{first.seconds / row.seconds:.1f}×" if row.seconds else "-"
            moved = [str(row.crossings.count), format_bytes(row.crossings.nbytes)]
            rows.append([strategy, *moved, format_seconds(row.seconds), speed_up])
        return sections(
            self._title, table(rows, right=(1, 2, 3, 4)), *map(paragraph, self._remarks)
        )
