"""Aligned text."""

import textwrap
from collections.abc import Collection, Sequence

from residency.core.words import printable

WIDTH = 80


def table(
    rows: Sequence[Sequence[str]], *, right: Collection[int] = (), wrap: int | None = None
) -> str:
    """Indented columns. Those in `right` align right, and column `wrap` folds to fit the width."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if wrap is not None:
        others = sum(width + 2 for width in widths) - widths[wrap]
        widths[wrap] = min(widths[wrap], max(WIDTH - others, 24))
    lines = []
    for row in rows:
        folded = [] if wrap is None else textwrap.wrap(row[wrap], widths[wrap] or 1)
        for depth, part in enumerate(folded or [None]):
            cells = [
                part if column == wrap and part else "" if depth else cell
                for column, cell in enumerate(row)
            ]
            aligned = (
                cell.rjust(width) if column in right else cell.ljust(width)
                for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
            )
            lines.append(f"  {'  '.join(aligned)}".rstrip())
    return "\n".join(lines)


def paragraph(text: str) -> str:
    text = printable(text.replace("\n", " "))
    return textwrap.indent(textwrap.fill(text, WIDTH - 2, break_on_hyphens=False), "  ")


def sections(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)
