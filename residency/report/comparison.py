"""A comparison: one pipeline call under every strategy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from residency.core.crossings import Crossings
from residency.core.units import format_bytes, format_seconds
from residency.report.pictures.markup import tag
from residency.report.pictures.page import Displayable
from residency.report.pictures.parts import Part, by_strategy, prose, titled
from residency.report.plan import Plan
from residency.report.profile import Profile
from residency.report.text import paragraph, sections, table


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One strategy's row in a comparison."""

    crossings: Crossings
    seconds: float
    peak_device_bytes: int
    plan: Plan
    profile: Profile | None = None
    """That of one run."""


class Comparison(Displayable, Mapping[str, Measurement]):
    """Measurements by strategy. A strategy that cannot run the pipeline has none."""

    def __init__(
        self, title: str, rows: Mapping[str, Measurement], remarks: Sequence[str], modelled: bool
    ) -> None:
        self._heading, self._rows, self._remarks = title, dict(rows), remarks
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
            self._heading, table(rows, right=(1, 2, 3, 4)), *map(paragraph, self._remarks)
        )

    def _title(self) -> tuple[str, str]:
        call, _, place = self._heading.partition("\n")
        return call, f"A comparison {place}"

    def _parts(self) -> list[Part]:
        figures = {name: (row.crossings, row.seconds) for name, row in self.items()}
        bars = by_strategy(figures, "modelled time" if self.modelled else "time")
        on_gpu = [row for name, row in self.items() if row.crossings and name != "naive"]
        best = min(on_gpu or self.values(), key=lambda row: row.seconds)
        timelines = [
            [tag("h3", f"{name}: bound by {row.profile._bound_named}"), row.profile._picture()]
            for name, row in self.items()
            if row.profile
        ]
        if len(timelines) > 1:
            timelines.insert(0, [tag("p", "Each has its own time axis.", kind="about")])
        return [
            titled("By strategy", bars, prose(self._remarks)),
            best.plan._graphs("observed", best.crossings),
            titled("Timelines" + " (modelled)" * self.modelled, timelines),
        ]
