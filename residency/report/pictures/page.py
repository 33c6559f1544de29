"""What every report can do: show in a notebook, and save itself."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

from residency.core.errors import OptionError
from residency.core.files import write_whole
from residency.core.version import VERSION
from residency.report.pictures.markup import Markup, tag
from residency.report.pictures.parts import Part
from residency.report.pictures.style import STYLE

PAGES = (".html", ".htm")
_HEAD = Markup(
    f'<meta charset="utf-8"><meta name="generator" content="Residency {VERSION}">'
    '<meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none';style-src 'unsafe-inline'\">"
)


class _Sweep(Protocol):
    """A `Breakeven`."""

    def _curve(self) -> Markup: ...


class Displayable:
    _SUFFIXES: tuple[str, ...] = PAGES

    def save(self, path: str | os.PathLike[str], *, breakeven: _Sweep | None = None) -> Path:
        """Write one self-contained page, or for a run and a name in .json, a trace for Perfetto.

        `breakeven` adds the curve of one to the page. A file that is there is replaced.
        """
        target = checked(path, self._SUFFIXES)
        if breakeven is not None and not (hasattr(breakeven, "_curve") and _is_page(target)):
            raise OptionError(
                f"breakeven={breakeven!r:.40} cannot go into {target.name}.\n"
                "Give what p.breakeven(...) returns, and a name that ends in .html."
            )
        more = [] if breakeven is None else [breakeven._curve()]
        write_whole(target, self._page(more) if _is_page(target) else self._trace())
        return target

    def _repr_html_(self) -> str:
        return str(self._body())

    def _page(self, more: Iterable[Part]) -> str:
        head = tag("head", _HEAD, tag("title", self._title()[0]))
        return f"<!DOCTYPE html>\n{tag('html', head, tag('body', self._body(more)), lang='en')}\n"

    def _body(self, more: Iterable[Part] = ()) -> Markup:
        title, about = self._title()
        top = tag("style", STYLE), tag("h1", title), tag("p", about, kind="about")
        return tag("div", top, self._parts(), more, kind="residency")

    def _title(self) -> tuple[str, str]:
        """The heading, and a line under it."""
        raise NotImplementedError

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def _trace(self) -> str:
        raise NotImplementedError


def checked(path: object, suffixes: Collection[str]) -> Path:
    """The path of a report, if one can be written there."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f'{path!r} is not a file name.\nGive one, such as "report.html".')
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in suffixes:
        trace = "or in .json for a trace" if ".json" in suffixes else "since only a run has a trace"
        raise OptionError(
            f"A report cannot be saved as {str(target)!r}.\nEnd its name in .html, {trace}."
        )
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        fault = "is a folder" if target.is_dir() else "is in no folder that can be written to"
        raise OptionError(f"{str(target)!r} {fault}.\nCreate the folder, or give another name.")
    return target


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in PAGES
