"""A graph, with each step coloured by its side and its crossings marked.

Each step has a row of its own, in the order of the graph, so two plans of one graph line up and
any number of steps can be read. Inputs and results stand to the right of the line from one step to
the next. Other edges that skip rows run in tracks on the left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from residency.core.costs import Side
from residency.core.crossings import Crossing, Crossings
from residency.core.units import format_bytes
from residency.ir.nodes import Graph, Value
from residency.planner.transfer_insertion import upload_reason
from residency.report.pictures.markup import Markup, cut_short, svg, tag, text
from residency.report.pictures.parts import Part, legend

_ROW, _BOX_HEIGHT, _BOX_WIDTH, _LETTER = 36, 22, 200, 8
_GUTTER, _TRACK, _MARK, _INDENT = 72, 9, 108, 48
_ARROWS = {"up": "↑", "down": "↓"}


class PlacementView(NamedTuple):
    title: str
    sides: Mapping[str, Side]
    crossings: Crossings


class _Row(NamedTuple):
    name: str
    about: str
    reads: Sequence[Value] = ()
    makes: Sequence[Value] = ()
    is_step: bool = False


def graphs(graph: Graph, placings: Sequence[PlacementView]) -> Part:
    rows = list(_rows(graph))
    heads = tag("div", (tag("h3", each.title) for each in placings), kind="pair heads")
    panels = tag("div", (tag("div", _panel(rows, each)) for each in placings), kind="pair")
    keys = {"gpu": "on the GPU", "cpu": "on the CPU", "crossing": "crosses the link"}
    keys |= {"up": "↑ upload", "down": "↓ download"}
    return tag("div", legend(keys), tag("div", heads, panels, kind="scroll"))


def _rows(graph: Graph) -> Iterator[_Row]:
    """An input comes just before its first reader, and a result just after its maker."""
    seen: set[Value] = set()

    def inputs(values: Sequence[Value]) -> Iterator[_Row]:
        for value in (value for value in values if value not in seen):
            yield from (_Row(value.name, f"input: {value.spec}", makes=[value]), *results([value]))

    def results(values: Sequence[Value]) -> Iterator[_Row]:
        seen.update(values)
        for value in filter(returned.__contains__, values):
            yield _Row("result", f"{value.name}: {value.spec}", reads=[value])

    returned = set(graph.results)
    for step in graph.steps:
        yield from inputs(step.inputs)
        about = f"{step.operations[-1].source}: {step.outputs[-1].spec if step.outputs else ''}"
        yield _Row(step.name, about, step.inputs, step.outputs, is_step=True)
        yield from results(step.outputs)
    yield from inputs(graph.results)


def _panel(rows: Sequence[_Row], placing: PlacementView) -> Markup:
    marks = _marks(rows, placing.crossings)
    sides = [placing.sides.get(row.name, "cpu") if row.is_step else None for row in rows]
    drawn = list(_edges(rows, sides, marks))
    for at, (row, side) in enumerate(zip(rows, sides, strict=True)):
        left = _left(row)
        width = _GUTTER + _BOX_WIDTH - left
        box = {"x": left, "y": _y(at) - _BOX_HEIGHT / 2, "width": width}
        shape = tag("rect", **box, height=_BOX_HEIGHT, rx=4 if side else 11)
        name = text(left + width / 2, _y(at), cut_short(row.name, width // _LETTER), "middle")
        tip = tag("title", f"{row.name} ({row.about})")
        drawn.append(tag("g", tip, shape, name, kind=f"node {side or 'data'}"))
        for column, way in enumerate(_ARROWS):
            if own := [each for each in marks[at] if each.direction == way]:
                drawn.append(_mark(_GUTTER + _BOX_WIDTH + 8 + column * _MARK, _y(at), own))
    return svg(_GUTTER + _BOX_WIDTH + 12 + 2 * _MARK, len(rows) * _ROW, placing.title, drawn)


def _mark(x: float, y: float, crossings: Sequence[Crossing]) -> Markup:
    way, nbytes = crossings[0].direction, format_bytes(sum(each.nbytes for each in crossings))
    words = f"{len(crossings) if crossings[1:] else ''}{_ARROWS[way]} {nbytes}"
    tip = "; ".join(f"{c.value}, {format_bytes(c.nbytes)}: {c.reason}" for c in crossings)
    return tag("g", tag("title", tip), text(x, y, words, way))


def _marks(rows: Sequence[_Row], crossings: Crossings) -> dict[int, list[Crossing]]:
    """An upload stands at the step that it is for, and a download at the one that made it."""
    readers: dict[str, list[int]] = defaultdict(list)
    makers: dict[str, int] = {}
    for at, row in enumerate(rows):
        makers |= {value.name: at for value in row.makes}
        for value in row.reads:
            readers[value.name].append(at)
    marks: dict[int, list[Crossing]] = defaultdict(list)
    for each in crossings:
        places = readers[each.value] if each.direction == "up" else []
        named = [at for at in places if each.reason == upload_reason(rows[at].name)]
        for at in [*named, *places, makers.get(each.value, len(rows) - 1)][:1]:
            marks[at].append(each)
    return marks


def _edges(
    rows: Sequence[_Row], sides: Sequence[Side | None], marks: Mapping[int, Sequence[Crossing]]
) -> Iterator[Markup]:
    def crosses(value: Value, maker: int, reader: int) -> bool:
        way, at = ("up", reader) if sides[reader] == "gpu" else ("down", maker)
        return any((c.value, c.direction) == (value.name, way) for c in marks.get(at, ()))

    makers = {value: at for at, row in enumerate(rows) for value in row.makes}
    links = [(v, makers[v], at) for at, row in enumerate(rows) for v in row.reads]
    straight = {link: _straight(rows[link[1] : link[2] + 1]) for link in links}
    tracks = _tracks({link[0]: link[1:] for link in links if not straight[link]})
    gap = min(_TRACK, (_GUTTER - 16) / (max(tracks.values(), default=0) + 1))
    for value, maker, reader in sorted(links, key=lambda link: crosses(*link)):
        if x := straight[value, maker, reader]:
            path = f"M{x:g} {_y(maker):g}V{_y(reader):g}"
        else:
            x, start, end = (
                _GUTTER - 12 - gap * tracks[value],
                _left(rows[maker]),
                _left(rows[reader]),
            )
            path = f"M{start + 4} {_y(maker) + 4:g}H{x:.1f}V{_y(reader) - 4:g}H{end + 4}"
        kind = "edge crossing" if crosses(value, maker, reader) else "edge"
        yield tag("path", tag("title", f"{value.name}: {value.spec}"), d=path, kind=kind)


def _left(row: _Row) -> int:
    return _GUTTER + (0 if row.is_step else _INDENT)


def _straight(rows: Sequence[_Row]) -> float:
    """Where a line can run straight down from the first row to the last, or 0."""
    if rows[0].is_step and rows[-1].is_step and not any(row.is_step for row in rows[1:-1]):
        return _GUTTER + _INDENT / 2
    return _GUTTER + (_INDENT + _BOX_WIDTH) / 2 if len(rows) == 2 else 0


def _tracks(spans: Mapping[Value, tuple[int, int]]) -> dict[Value, int]:
    """For each value, the innermost track that is free from its first row to its last."""
    busy_until: list[int] = []
    tracks = {}
    for value, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
        free = (track for track, until in enumerate(busy_until) if until <= first)
        tracks[value] = track = next(free, len(busy_until))
        busy_until[track : track + 1] = [last]
    return tracks


def _y(row: int) -> float:
    return (row + 0.5) * _ROW
