"""Building HTML and SVG, so that any plain string stays text."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

from residency.core.words import printable


class Markup(str):
    """Finished markup. Only this module makes it from text."""

    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """In an attribute's name, `_` stands for `-`, and `kind` for `class`."""
    given = (
        f' {"class" if key == "kind" else key.replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{''.join(given)}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(printable(content)))
    return Markup("".join(map(joined, content or ())))


def svg(width: float, height: float, label: str, *content: Content) -> Markup:
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", content, viewBox=box, width=width, role="img", aria_label=label)


def text(x: float, y: float, words: str, kind: str | None = None) -> Markup:
    return tag("text", words, x=x, y=y, kind=kind)


def line(x1: float, y1: float, x2: float, y2: float, kind: str) -> Markup:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, kind=kind)


def cut_short(words: str, columns: int) -> str:
    """No wider than so many letters of a fixed width. The end of a name often tells it apart."""
    words = printable(words)
    if _columns(words) <= columns:
        return words
    head, tail = words[:columns], words[-4:]
    while _columns(head + tail) >= columns:
        head = head[:-1]
    return f"{head}…{tail}"


def _columns(words: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in words)


def _value(value: str | float) -> str:
    return joined(value) if isinstance(value, str) else f"{round(value, 2):.8g}"
