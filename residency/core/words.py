"""Users' names, as they go into text."""

from collections.abc import Sequence


def abridged(names: Sequence[str], most: int = 12) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 2])}, {len(names) - most + 1} more, {names[-1]}"


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, or would not show."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
