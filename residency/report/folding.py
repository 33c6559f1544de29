"""Folding what a loop repeats, so that a plan or a run fits one screen."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from residency.core.breaks import Break
from residency.core.crossings import Crossing
from residency.core.units import format_bytes

#: The longest turn that is looked for.
_LONGEST = 40
#: Fewer are listed one by one.
_FEWEST = 3


def unnumbered(text: str) -> str:
    return re.sub(r"#\d+", "", text)


def repeats(keys: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cover a sequence with runs: each one's start, the length of its turn, and its turns."""
    start = 0
    while start < len(keys):
        best = (1, 1)
        for length in range(1, min(_LONGEST, (len(keys) - start) // _FEWEST) + 1):
            end = start + length
            while end < len(keys) and keys[end] == keys[end - length]:
                end += 1
            turns = (end - start) // length
            if turns >= _FEWEST and length * turns > best[0] * best[1]:
                best = length, turns
        yield start, *best
        start += best[0] * best[1]


def folded_names(names: Sequence[str]) -> list[str]:
    keys, folded = list(map(unnumbered, names)), []
    for start, length, turns in repeats(keys):
        turn = ", ".join(keys[start : start + length])
        folded.append(
            names[start] if turns == 1 else f"{turns} × {turn if length == 1 else f'({turn})'}"
        )
    return folded


def folded_stages(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The rows of stages, each with its number, or with those of all of its loop's turns."""
    keys, folded = [tuple(map(unnumbered, row)) for row in rows], []
    for start, length, turns in repeats(keys):
        if turns == 1:
            folded.append([str(start + 1), *rows[start]])
        for at, (side, steps, chunks) in enumerate(keys[start : start + length] * (turns > 1)):
            numbers = "" if at else f"{start + 1}-{start + length * turns}"
            folded.append([numbers, side, f"{turns} × {steps}", chunks])
    return folded


def crossing_rows(crossings: Iterable[Crossing], guessed: Collection[int] = ()) -> list[list[str]]:
    alike: dict[tuple[str, ...], list[Crossing]] = {}
    for each in crossings:
        size = "?" if id(each) in guessed else format_bytes(each.nbytes)
        key = each.direction, unnumbered(each.value), size, unnumbered(each.reason)
        alike.setdefault(key, []).append(each)
    rows = []
    for (way, name, size, reason), group in alike.items():
        rows += [[way, f"{len(group)} × {name}", size, reason]] * (len(group) >= _FEWEST) or [
            [way, each.value, size, each.reason] for each in group
        ]
    return rows


def break_lines(breaks: Iterable[Break]) -> list[str]:
    alike: dict[tuple[str, str, str], list[int]] = {}
    for each in breaks:
        alike.setdefault((each.line, unnumbered(each.cause), each.remedy), []).append(each.nbytes)
    return [
        f"{f'{len(sizes)} graph breaks' if sizes[1:] else 'A graph break'} at {line}, for {cause}: "
        f"{format_bytes(sum(sizes))}. {remedy}"
        for (line, cause, remedy), sizes in alike.items()
    ]
