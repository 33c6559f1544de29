"""What the axes of a stored array mean: their names, coordinates and pixel sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from residency.core.spec import HostArray
from residency.io.boxes import Shape

#: Each unit as OME-Zarr names it, with the symbol of OME-XML, and then its other spellings.
LENGTH_UNITS = {
    "angstrom": ("Å",),
    "nanometer": ("nm",),
    "micrometer": ("µm", "μm", "um", "micron", "\\u00B5m"),
    "millimeter": ("mm",),
    "centimeter": ("cm",),
    "inch": ("in",),
    "meter": ("m", "metre"),
    "kilometer": ("km",),
}
TIME_UNITS = {
    "microsecond": ("µs", "us", "usec"),
    "millisecond": ("ms", "msec"),
    "second": ("s", "sec"),
    "minute": ("min",),
    "hour": ("h", "hr"),
    "day": ("d",),
}
_UNITS = {
    spelling: unit
    for unit, others in (LENGTH_UNITS | TIME_UNITS).items()
    for spelling in (unit, f"{unit}s", *others)
}
_LETTERS = {"time": "T", "channel": "C", **{letter.lower(): letter for letter in "TCZYXS"}}
#: Attributes that belong to a library, or that name other variables.
_NOT_CARRIED = ("_", "CLASS", "NAME", "DIMENSION_", "REFERENCE_", "bounds", "coordinates")


@dataclass(frozen=True, eq=False)
class Dimension:
    """An axis. It has `coordinates`, or a pixel size, or neither."""

    name: str
    coordinates: HostArray | None = None
    """As files hold them: dates are numbers, with their units among the `attrs`."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    step: float | None = None
    start: float | None = 0.0
    """Where the first pixel lies, if that is known."""

    @classmethod
    def with_coordinates(cls, name: str, values: Any, attrs: Mapping[str, Any]) -> Dimension:
        values = np.asarray(values)
        if values.ndim != 1 or values.dtype.kind not in "iufSUOT":
            return cls(name)
        if values.dtype.kind not in "iuf":
            values = np.array([str(plain(each)) for each in values], str)
        kept = {key: plain(each) for key, each in attrs.items() if not key.startswith(_NOT_CARRIED)}
        kept = {key: each for key, each in kept.items() if np.isscalar(each) and each == each}
        kept |= {key: np.int8(x) for key, x in kept.items() if isinstance(x, bool | np.bool_)}
        return cls(name, values.astype(values.dtype.newbyteorder("=")), kept)

    @classmethod
    def with_step(cls, name: str, step: Any, unit: Any = None, start: float = 0.0) -> Dimension:
        if not step or not np.isfinite(float(step)):
            return cls(name)
        attrs = {"units": _UNITS.get(unit, unit)} if unit else {}
        return cls(name, None, attrs, float(str(step)), start)

    @property
    def letter(self) -> str | None:
        """Its name in image formats, if it has one."""
        return _LETTERS.get(self.name.lower())

    @property
    def unit(self) -> str | None:
        return _UNITS.get(self.attrs.get("units", ""))

    @property
    def spacing(self) -> float | None:
        """The pixel size, or the distance between coordinates that are evenly spaced."""
        values = self.coordinates
        if values is None or values.dtype.kind == "U" or "scale_factor" in self.attrs:
            return self.step
        if len(values) < 2:
            return None
        step = (float(values[-1]) - float(values[0])) / (len(values) - 1)
        is_even = step and np.allclose(np.diff(values.astype(float)), step, rtol=1e-3, atol=0)
        return float(f"{step:.12g}") if is_even else None

    def positions(self, length: int) -> HostArray | None:
        if self.step is None or self.start is None:
            return self.coordinates
        return self.start + self.step * np.arange(length)

    def at(self, chosen: range) -> Dimension:
        """The axis that has these of its indices."""
        if self.step is not None:
            start = None if self.start is None else self.start + self.step * chosen.start
            return replace(self, start=start, step=self.step * chosen.step)
        values = self.coordinates
        return self if values is None else replace(self, coordinates=values[np.array(chosen, int)])

    def resampled(self, factor: float) -> Dimension:
        """With pixels so many times as large. Where in each its coordinate lies is not known."""
        if self.step is None:
            return self if self is MIXED else Dimension(self.name)
        return replace(self, step=self.step * factor, start=None if self.start else self.start)


Dimensions = Sequence[Dimension | None]
"""None for an axis of which nothing is known."""

#: An axis that stands for unlike ones, as in `x + x.T`. It stays so, whatever else it meets.
MIXED = Dimension("")


def merged(dimensions: Iterable[Dimension | None], length: int) -> Dimension | None:
    """What holds for an axis along which all of these lie."""
    known = list(dict.fromkeys(filter(None, dimensions)))
    if len(known) < 2:
        return next(iter(known), None)
    if len({each.letter or each.name for each in known}) > 1:
        return MIXED
    placed = [each for each in known if each.step or each.coordinates is not None] or known
    first = placed[0]
    if all(_lie_alike(first, each, length) for each in placed):
        return first
    if first.step and all((e.step, e.unit) == (first.step, first.unit) for e in placed):
        return replace(first, start=None)
    return Dimension(first.name)


def _lie_alike(one: Dimension, other: Dimension, length: int) -> bool:
    ours, theirs = one.positions(length), other.positions(length)
    if ours is None or theirs is None:
        return ours is theirs and one.step == other.step
    meanings = {(x.unit or x.attrs.get("units"), x.attrs.get("calendar")) for x in (one, other)}
    return len(meanings) == 1 and bool(np.array_equal(ours, theirs))


Group = dict[str, tuple[int, Dimension] | None]
"""The names that are taken in a group of a file: each a length and its axis, or another thing."""


def added_to(
    groups: dict[str, Group], inner: str, dimensions: Dimensions, shape: Shape
) -> list[tuple[Dimension, bool]]:
    """The axes of a new array in a file with these groups, and whether each is new to its own.

    Their names mean nothing else there, nor above or below, since groups inherit dimensions.
    """
    parent = inner.rpartition("/")[0]
    group, chosen = groups.setdefault(parent, {}), list[tuple[Dimension, bool]]()
    lineage = [x for at, x in groups.items() if _lies_in(at, parent) or _lies_in(parent, at)]
    for axis, (given, length) in enumerate(zip(dimensions, shape, strict=True)):
        own = given or Dimension(f"dim_{axis}")
        stem = own.name.replace("/", "_")
        for name in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))):
            is_free = group.get(name, True) and all(name != other.name for other, _ in chosen)
            others = filter(None, (each.get(name) for each in lineage))
            if is_free and all(n == length and _lie_alike(x, own, length) for n, x in others):
                chosen.append((replace(own, name=name), name not in group))
                group[name] = length, own
                break
    return chosen


def _lies_in(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group}/") or not group


def plain(attribute: Any) -> Any:
    """A file's attribute as text or a scalar, where it is one."""
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.reshape(-1)[0]
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute
