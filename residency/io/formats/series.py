"""Which files a folder or a glob stands for, and their order. What is ambiguous is refused."""

from __future__ import annotations

import contextlib
import datetime
import glob
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from residency.core.errors import FileError
from residency.io.locations import check_exists, is_glob, kind_of, split_ending

#: A hyphen may be a minus sign only where it separates nothing.
_WHOLE = r"((?<![^\s_=])-\d+|\d+)"
_DECIMAL = r"((?<![^\s_=])-\d+(?:\.\d+)?|\d+(?:\.\d+)?)"
_DATE = re.compile(
    r"(?<!\d)([12]\d{3})([-_.]?)(\d\d)(?:\2(\d\d)(?:[T _-]?(\d\d)(?:[-_:]?(\d\d)){0,1}"
    r"(?:[-_:]?(\d\d))?)?)?(?!\d)"
)
_YEAR_LAST = re.compile(
    r"(?<!\d)(\d\d?[-_.]|\d?\d?[-_. ]?(?=[a-z]))"
    r"(\d\d?(?=[-_.])|jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[-_. ]?([12]\d{3})(?!\d)"
)


def files_of(place: Path) -> list[Path]:
    """A folder must be one complete series. A glob says what is meant, but for stray copies."""
    if is_glob(place):
        if not (paths := list(map(Path, glob.glob(str(place), recursive=True)))):
            raise FileError(f"No file matches {place}.\nCheck the pattern, and the current folder.")
        paths = _in_natural_order(paths)
        _check_strangers(paths, only_copies=True)
        return paths
    check_exists(place)
    paths = arrays_in(place)
    kinds = Counter(map(kind_of, paths)).most_common()
    if not kinds:
        raise FileError(
            f"{place} is a folder with no file of a known format, and is no Zarr store.\n"
            "Name the folder that has the files."
        )
    if len(kinds) > 1 and (kinds[0][0] != "TIFF" or kinds[0][1] == kinds[1][1]):
        ending = next(split_ending(x.name)[1] for x in paths if kind_of(x) == kinds[0][0])
        raise FileError(
            f"{place} holds files of several formats: {', '.join(str(x) for x, _ in kinds)}.\n"
            f"Choose with a glob, as in {_quoted(place, f'*{ending}')}"
        )
    paths = _in_natural_order([path for path in paths if kind_of(path) == kinds[0][0]])
    _check_strangers(paths, only_copies=False)
    _check_gaps(paths)
    return paths


def arrays_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [x for x in visible if (kind := kind_of(x)) and (kind == "Zarr" or not x.is_dir())]


def _stem(path: Path) -> str:
    return split_ending(str(path))[0].casefold()


def _in_natural_order(paths: list[Path]) -> list[Path]:
    def ordered(number: str, kind: type) -> list[Path]:
        split = {path: re.split(number, _stem(path)) for path in paths}
        separators = {at for at in _all_negative(split) if is_separator(at, split)}

        def key(path: Path) -> tuple[list[object], Path]:
            parts = (x.lstrip("-") if at in separators else x for at, x in enumerate(split[path]))
            return [kind(part) if at % 2 else part for at, part in enumerate(parts)], path

        return sorted(paths, key=key)

    def is_separator(at: int, split: dict[Path, list[str]]) -> bool:
        """Nobody writes minus zero."""
        numbers = {parts[at] for parts in split.values() if len(parts) > at}
        if len(numbers) > 1 and all(map(Decimal, numbers)):
            raise FileError(
                f"The hyphen in {min(paths)} may be a minus sign or not, so the order is open.\n"
                "Give a list of the files in their order, or rename them."
            )
        return True

    _check_is_sortable(paths)
    natural = ordered(_WHOLE, int)
    for one, other in zip(natural, ordered(_DECIMAL, Decimal), strict=True):
        if one != other:
            raise FileError(
                f"Either {one} or {other.name} could come first, since a dot may be a decimal "
                "point.\nGive a list of the files in their order, or give their numbers equal "
                "lengths."
            )
    return natural


def _check_is_sortable(paths: Sequence[Path]) -> None:
    dates = [match.groups() for path in paths if (match := _YEAR_LAST.search(_stem(path)))]
    varying = [column[0] for column in zip(*dates, strict=True) if len(set(column)) > 1]
    patterns = set(map(_pattern, paths))
    if len(dates) == len(paths) and (len(varying) > 1 or any(map(str.isalpha, varying))):
        cause = "has a date that does not begin with its year"
    elif len({pattern.replace("-#", "#") for pattern in patterns}) < len(patterns):
        cause = "is among names with and without a hyphen, which may be a minus sign"
    else:
        return
    raise FileError(
        f"{min(paths)} {cause}, so the order is open.\n"
        "Give a list of the files in their order, or rename them."
    )


def _all_negative(split: dict[Path, list[str]]) -> Iterator[int]:
    """The places at which every name has a number behind a hyphen, or none."""
    for at, column in enumerate(itertools.zip_longest(*split.values(), fillvalue="-")):
        if at % 2 and all(number.startswith("-") for number in column):
            yield at


def _pattern(path: Path) -> str:
    return re.sub(_WHOLE, "#", _stem(path))


def _check_strangers(paths: Sequence[Path], *, only_copies: bool) -> None:
    patterns = {path: _pattern(path) for path in paths}
    counts = Counter(patterns.values())
    usual = max(counts, key=lambda pattern: (counts[pattern], -len(pattern)))
    members = [path for path in paths if patterns[path] == usual]
    strangers = [path for path in paths if patterns[path] != usual]
    for path in strangers if len(members) > 1 else ():
        if patterns[path].startswith(usual) or not only_copies:
            raise FileError(
                f"{path} does not fit the series of {members[0].name} to {members[-1].name}.\n"
                f"To leave it out, give {_glob_for(members, strangers)}. A list may take it in."
            )


def _glob_for(members: Sequence[Path], strangers: Sequence[Path] = ()) -> str:
    stem, ending = split_ending(members[0].name)
    has_alike_names = len({re.sub(r"\d+", "", path.name) for path in members}) == 1
    texts = re.split(r"\d+", stem) if has_alike_names else ["", ""]
    names = [form.join(map(glob.escape, texts)) + ending for form in ("*", "*[0-9]", "[0-9]*")]
    names.append(re.sub(r"\d", "[0-9]", glob.escape(stem)) + ending)
    for name in names:
        if all(x.match(name) for x in members) and not any(x.match(name) for x in strangers):
            return _quoted(members[0].parent, name)
    return "a list of the files"


def _quoted(folder: Path, pattern: str) -> str:
    return f"'{os.path.join(glob.escape(str(folder)), pattern)}'"


def _check_gaps(paths: Sequence[Path]) -> None:
    if len(set(map(_pattern, paths))) > 1:
        return
    rows = _numbers([_stem(Path(path.name)) for path in paths])
    columns = [sorted(set(column)) for column in zip(*rows, strict=True)]
    missing = [
        at
        for at, column in enumerate(columns)
        if all(_first_gap(each) is not None for each in _readings(column))
    ]
    if missing:
        before = _first_gap(columns[missing[0]])
        last = max(at for at, row in enumerate(rows) if row[missing[0]] == before)
    elif len(rows) < math.prod(map(len, columns)) < 2 * len(rows):  # A grid, such as t by z.
        pairs = enumerate(zip(itertools.product(*columns), [*rows, None], strict=False))
        last = max(next(at for at, (due, row) in pairs if due != row) - 1, 0)
    else:
        return
    raise FileError(
        f"The numbered series in {paths[0].parent} has a gap next to {paths[last].name}.\n"
        f"Add the missing file. To stack those that are there, give {_glob_for(paths)}"
    )


def _readings(numbers: Sequence[int]) -> Iterator[Sequence[int]]:
    """As they are, and as times of day or as days of years, if all can be that."""
    yield numbers
    for width, form in ((6, "%H%M%S"), (7, "%Y%j")):
        with contextlib.suppress(ValueError):
            times = [datetime.datetime.strptime(f"{x:0{width}}", form) for x in numbers]
            if [int(time.strftime(form)) for time in times] == list(numbers):
                yield [int((time - times[0]).total_seconds()) for time in times]


def _first_gap(numbers: Sequence[int]) -> int | None:
    """The number before a gap, if most of them are evenly spaced."""
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    least = min(steps, default=1)
    is_dense = 2 * len(numbers) > (numbers[-1] - numbers[0]) // least
    if any(step % least for step in steps) or not (is_dense or 2 * steps.count(least) > len(steps)):
        return None
    return next((x for x, step in zip(numbers, steps, strict=False) if step > least), None)


def _numbers(names: Sequence[str]) -> list[tuple[int, ...]]:
    """Those in each name. A date counts as one, in months or in seconds."""
    with contextlib.suppress(ValueError):
        found = [match for name in names if (match := _DATE.search(name.upper()))]
        parts = ([m[1], m[3], m[4] or 1, *(x or 0 for x in m.groups()[4:])] for m in found)
        dates = [datetime.datetime(*map(int, each)) for each in parts]  # type: ignore[arg-type]
        if len(dates) == len(names):
            is_monthly = len({(each.day, each.time()) for each in dates}) == 1
            seconds = (int((each - datetime.datetime.min).total_seconds()) for each in dates)
            counts = [12 * each.year + each.month for each in dates] if is_monthly else seconds
            names = [
                f"{m.string[: m.start()]} {count} {m.string[m.end() :]}"
                for m, count in zip(found, counts, strict=True)
            ]
    return [tuple(map(int, re.findall(_WHOLE, name))) for name in names]
