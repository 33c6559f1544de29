"""A race's figures, as a table with a chart beside it, and against the targets."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from bench.checking import judged
from residency.core.units import GIB

FLOOR = "floor: the link alone"
STAGING = "the link, and a copy"
ORDINARY = "Residency"
PINNED = "Residency, pinned input"
KEPT = "Residency, every result kept"
NAIVE = "CuPy, naive round trips"
RESIDENT = "CuPy, resident"
RESIDENT_PINNED = "CuPy, resident, pinned result"
STREAMS = "CuPy, three streams, all pinned"
DASK = "dask.array with CuPy"
JAX = "jax.jit"
TORCH = "torch.compile"
TORCH_PINNED = "torch.compile, pinned result"
NUMPY = "NumPy"

#: The most time from an ordinary array, as a multiple of the floor. The examples have no targets.
OVER_THE_FLOOR = {"chain5": 1.3, "spectra": 1.3, "volume": 1.2, "standardize": 1.3}
_BAR = 24


@dataclass
class Entry:
    seconds: list[float] = field(default_factory=list)
    first: float | None = None
    device: int | None = None
    host: int | None = None
    share: int = 1
    """The time is scaled up from so small a part of the data."""
    is_wrong: bool = False

    @property
    def median(self):
        return statistics.median(self.seconds)


@dataclass
class Standings:
    name: str
    title: str
    uploaded: float
    entries: dict[str, Entry]

    @classmethod
    def of(cls, name, figures):
        entries = {who: Entry(**entry) for who, entry in figures["entries"].items()}
        ranked = dict(sorted(entries.items(), key=lambda item: item[1].median))
        return cls(name, figures["title"], figures["uploaded"], ranked)

    def rows(self):
        floor = self.entries[FLOOR].median
        rows = [
            ["", "median ms", "min", "max", "runs", "× floor", "first", "GiB on GPU", "on host"]
        ]
        for who, entry in self.entries.items():
            about = "~" * (entry.share > 1)
            times = (entry.median, min(entry.seconds), max(entry.seconds))
            row = [who, *(f"{about}{1e3 * each:,.0f}" for each in times), str(len(entry.seconds))]
            row += [
                f"{entry.median / floor:,.2f}",
                f"{1e3 * entry.first:,.0f}" if entry.first else "",
            ]
            row += ["" if n is None else f"{n / GIB:.1f}" for n in (entry.device, entry.host)]
            rows.append(row)
        return rows

    def targets(self):
        if self.name not in OVER_THE_FLOOR:
            return []
        times = {who: entry.median for who, entry in self.entries.items()}
        limits = [(ORDINARY, OVER_THE_FLOOR[self.name]), (KEPT, 2.3)]
        targets = [
            (
                f"{who}: within {most}× of the floor",
                ratio := times[who] / times[FLOOR],
                ratio <= most,
            )
            for who, most in limits
            if who in times
        ]
        return [*targets, ("uploads at most 1.05× the input", self.uploaded, self.uploaded <= 1.05)]

    def chart(self):
        """Each contender's speed, as a share of the floor's."""
        fastest = min(entry.median for entry in self.entries.values())
        own, width = self.entries[ORDINARY].median, max(map(len, self.entries))
        lines = ["  Speed (longer is faster)"]
        for who, entry in self.entries.items():
            bar = "█" * round(2 * _BAR * fastest / entry.median) or "▏"
            beats = entry.median < own and who not in (FLOOR, STAGING, PINNED, KEPT)
            remarks = "  beats Residency" * beats + "  OUTSIDE THE TOLERANCE" * entry.is_wrong
            lines.append(f"  {who:{width}}  {bar}{remarks}")
        return "\n".join(lines)

    def report(self):
        """Print it all. True if every target is met."""
        print(f"\n{self.name}, {self.title}\n\n{self.chart()}\n")
        return judged(self.rows(), self.targets())


def raced(name, nbytes, repeats, baselines):
    """The figures of one race, as plain data."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        given = [name, str(nbytes), str(repeats), path, *["--baselines"] * baselines]
        subprocess.run([sys.executable, "-m", "bench.race", *given], check=True)
        return json.loads(path.read_text())
