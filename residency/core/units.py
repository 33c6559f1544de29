"""Sizes, times and counts as people write them."""

import re
from decimal import Decimal
from numbers import Real

from residency.core.errors import OptionError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b|b)?", re.ASCII)


def parse_bytes(size: object, option: str) -> int:
    """Read a positive size: a number of bytes, or text such as "32MiB" or "2 GB"."""
    text = str(size).strip().lower() if isinstance(size, str | Real) else ""
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        if nbytes := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise OptionError(
        f"{option}={size!r} is not a positive size.\n"
        'Give a number of bytes, or a number with a unit, such as "32MiB" or "2 GB".'
    )


def format_bytes(nbytes: int) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{nbytes} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e3:.3f} ms"


def rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
