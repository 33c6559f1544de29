"""Put saved tables, and their chart, in the manual: `python -m bench.publish FILE ...`.

Each takes the place of what lies between `<!-- NAME -->` and the next `<!-- end -->`.
"""

import json
import re
import sys
from html import escape
from pathlib import Path

from bench import standings
from bench.workloads import LINK_BOUND

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/benchmarks.md")
HEADLINE = (
    *(standings.FLOOR, standings.ORDINARY, standings.KEPT),
    *(standings.STREAMS, standings.RESIDENT_PINNED, standings.TORCH_PINNED, standings.DASK),
)
SIZES = ("2^8", "2^16", "2^20", "2^23")
LABELS, BARS, LINE = 240, 420, 18


def side_by_side(tables, title, cell, contenders=None):
    """`cell` takes a contender's figures in one workload, by their headings."""
    races = [
        {row[0]: dict(zip(tables[name][0], row, strict=True)) for row in tables[name][1:]}
        for name in LINK_BOUND
    ]
    rows = (
        [who, *(cell(race[who]) for race in races)]
        for who in contenders or races[0]
        if who in races[0]
    )
    return [[title, *LINK_BOUND], *(row for row in rows if any(row[1:]))]


def by_size(rows):
    """A few rows and columns of the table of `sizes`."""
    found = {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}
    picked = [[n, *(found[n][who] for who in ("NumPy", "CuPy", "auto"))] for n in SIZES]
    return [["µs, by elements", "NumPy", standings.RESIDENT, standings.ORDINARY], *picked]


def with_summaries(tables):
    if "sizes" in tables:
        tables = tables | {"sizes": by_size(tables["sizes"])}
    if not tables.keys() >= set(LINK_BOUND):
        return tables

    def times(x):
        spread = f" ({x['min']}–{x['max']})"  # noqa: RUF001
        return x["median ms"] + spread * (x["runs"] != "1")

    def first(x):
        return x["first"] and f"{x['first']}; {x['GiB on GPU']}; {x['on host']}"

    return tables | {
        "headline": side_by_side(tables, "ms", lambda x: x["median ms"], HEADLINE),
        "link": side_by_side(tables, "ms: median (range)", times),
        "footprint": side_by_side(tables, "First call, ms; GiB on the GPU; on the host", first),
    }


def markdown(rows):
    lines = (f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
    return "\n".join(lines)


def chart(headline):
    """A bar for each time, on one scale."""
    times = [[float(x.replace(",", "")) for x in row[1:]] for row in headline[1:]]
    scale, parts, y = BARS / max(map(max, times)), [], 0
    for column, name in enumerate(headline[0][1:]):
        y += LINE + 6
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{name}</text>')
        for row, own in zip(headline[1:], times, strict=True):
            y, width = y + LINE, round(scale * own[column])
            colour = "#1f6feb" if row[0].startswith(standings.ORDINARY) else "#9aa4af"
            parts += [
                f'<text x="16" y="{y}">{escape(row[0])}</text>',
                f'<rect x="{LABELS}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>',
                f'<text x="{LABELS + width + 6}" y="{y}">{row[column + 1]} ms</text>',
            ]
    size = f'width="{LABELS + BARS + 80}" height="{y + 12}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def with_tables(text, tables):
    def filled(found):
        rows = tables.get(found[1])
        return f"<!-- {found[1]} -->\n{markdown(rows)}\n<!-- end -->" if rows else found[0]

    return re.sub(r"(?s)<!-- ([\w-]+) -->\n.*?<!-- end -->", filled, text)


def main(*files):
    saved = (json.loads(Path(file).read_text("utf-8"))["tables"] for file in files)
    tables = with_summaries({name: rows for each in saved for name, rows in each.items()})
    for path in (ROOT / page for page in PAGES):
        path.write_text(with_tables(path.read_text("utf-8"), tables), "utf-8")
    if "headline" in tables:
        (ROOT / "docs/speed.svg").write_text(chart(tables["headline"]), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
