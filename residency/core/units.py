"""Sizes, times and counts as people write them."""

import re
from decimal import Decimal
from numbers import Real

from residency.core.errors import OptionError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_PREFIXES = "kmgt"
_WORDS = {"kilo": "k", "mega": "m", "giga": "g", "tera": "t", "bytes": "b", "byte": "b"}
_WORDS |= {"kibi": "ki", "mebi": "mi", "gibi": "gi", "tebi": "ti"}
_NUMBER = r"\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+"
_SIZE = re.compile(rf"\+?({_NUMBER})\s*(?:([kmgt])(i?))?b?", re.ASCII)
#: Thousands, unless a single comma could as well be a decimal one.
_GROUPED = re.compile(r"\d{1,3}(?:(?:[_' ]\d{3})+|(?:,\d{3}){2,})(?![\d,])")
_AMBIGUOUS = {
    r"\d,\d": "its comma could mark decimals or thousands",
    r"%": "it does not say of what it is a percentage",
    r"bits?$": "it counts bits, where bytes are wanted",
    r"^0?\.\d+$": "it could be a share of the memory, or lack its unit",
}


def parse_bytes(size: object, option: str) -> int:
    """Read a positive size: a number of bytes, or text such as "32MiB", "2 GB" or "512M"."""
    text = " ".join(str(size).lower().split()) if isinstance(size, str | Real) else ""
    text = re.sub("|".join(_WORDS), lambda word: _WORDS[word[0]], text)
    if grouped := _GROUPED.match(text):
        text = re.sub(r"\D", "", grouped[0]) + text[grouped.end() :]
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        if nbytes := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return nbytes
    causes = (f"is ambiguous: {why}" for mark, why in _AMBIGUOUS.items() if re.search(mark, text))
    raise OptionError(
        f"{option}={size!r} {next(causes, 'is not a positive size')}.\n"
        'Give a number of bytes, or a number with a unit, such as "32MiB" or "1.5 GB".'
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


def format_rate(rate: float) -> str:
    return f"{rate / 1e9:.1f} GB/s" if rate >= 1e8 else f"{rate / 1e6:.1f} MB/s"


def rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"
