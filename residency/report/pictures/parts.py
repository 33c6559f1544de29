"""The plain parts of a page: figures, tables, bars and prose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from residency.core.crossings import Crossings
from residency.core.units import format_bytes, format_seconds
from residency.report.pictures.markup import Content, Markup, joined, tag

Part = Markup


def titled(title: str, *content: Content) -> Part:
    """Nothing, if there is no content."""
    return tag("section", tag("h2", title), body) if (body := joined(content)) else body


def prose(paragraphs: Iterable[str]) -> Part:
    return joined(tag("p", each.replace("\n", " ")) for each in paragraphs)


def facts(figures: Mapping[str, str]) -> Part:
    cells = (tag("div", tag("b", figure), tag("span", name)) for name, figure in figures.items())
    return tag("div", cells, kind="facts")


def legend(kinds: Mapping[str, str]) -> Part:
    """The words for each class of colour."""
    keys = (tag("span", tag("i", kind=kind), words) for kind, words in kinds.items())
    return tag("div", keys, kind="legend")


def tabled(rows: Sequence[Sequence[Content]], right: Collection[int] = ()) -> Part:
    """The first row is the head. Nothing, if there is no other."""

    def row(name: str, cells: Sequence[Content]) -> Markup:
        kinds = ("right" if at in right else None for at in range(len(cells)))
        return tag("tr", (tag(name, cell, kind=k) for cell, k in zip(cells, kinds, strict=True)))

    whole = tag("table", row("th", rows[0]), (row("td", cells) for cells in rows[1:]))
    return tag("div", whole, kind="scroll") if rows[1:] else joined(None)


def crossing_table(crossings: Crossings) -> Part:
    rows = [
        [c.direction, c.value, format_bytes(c.nbytes), str(c.copies), c.reason] for c in crossings
    ]
    return tabled([["way", "value", "bytes", "copies", "reason"], *rows], right=(2, 3))


def by_strategy(figures: Mapping[str, tuple[Crossings, float]], time: str) -> Part:
    """Bars for each strategy's crossings, bytes and seconds."""

    def bars(values: Sequence[float], shown: Callable[[Any], str]) -> list[Markup]:
        widths = (f"width:{62 * value / (max(values) or 1):.1f}%" for value in values)
        return [
            tag("div", tag("i", style=width), shown(value), kind="bar")
            for value, width in zip(values, widths, strict=True)
        ]

    columns = (
        bars([crossings.count for crossings, _ in figures.values()], str),
        bars([crossings.nbytes for crossings, _ in figures.values()], format_bytes),
        bars([seconds for _, seconds in figures.values()], format_seconds),
    )
    rows = [["strategy", "crossings", "bytes", time], *zip(figures, *columns, strict=True)]
    return tag("div", tabled(rows), kind="bars")
