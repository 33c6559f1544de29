"""The metadata of OME-Zarr images. Every version from 0.3 is read, and 0.5 is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from residency.io.dimensions import LENGTH_UNITS, TIME_UNITS, Dimension, Dimensions, added_to

_KINDS = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}


def levels_of(attrs: Mapping[str, Any]) -> list[str]:
    """The paths of a group's image, from the full resolution down."""
    return [str(level["path"]) for level in _image(attrs).get("datasets", ())]


def _image(attrs: Mapping[str, Any]) -> Any:
    images = attrs.get("ome", attrs).get("multiscales")
    return images[0] if isinstance(images, list) and images else {}


def dimensions_of_level(attrs: Mapping[str, Any], path: str) -> Dimensions:
    image = _image(attrs)
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", ())]
    level = image["datasets"][levels_of(attrs).index(path)]
    steps, starts = [1.0] * len(axes), [0.0] * len(axes)
    for each in (x for part in (level, image) for x in part.get("coordinateTransformations", ())):
        for at, factor in enumerate(each.get("scale", [])[: len(axes)]):
            steps[at], starts[at] = steps[at] * factor, starts[at] * factor
        for at, shift in enumerate(each.get("translation", [])[: len(axes)]):
            starts[at] += shift
    return [
        Dimension.with_step(axis["name"], step, axis.get("unit"), start)
        if axis.get("unit") or step != 1
        else Dimension(axis["name"])
        for axis, step, start in zip(axes, steps, starts, strict=True)
    ]


def described(dimensions: Dimensions, shape: tuple[int, ...]) -> tuple[list[int], Any] | None:
    """The order in which an image stores these axes, and its attributes. None if it cannot.

    The format wants time, then one other axis, then two or three of space. Unknown axes take
    the kinds that are left, from the last one back, under their neutral names.
    """
    chosen = [each for each, _ in added_to({}, "", dimensions, shape)]
    kinds = [_KINDS.get(x.letter or "", "space" * (x.unit in LENGTH_UNITS)) for x in chosen]
    for axis in (axis for axis in reversed(range(len(shape))) if not kinds[axis]):
        is_free = {"other": not {"other", "channel"} & set(kinds), "time": "time" not in kinds}
        rest = [kind for kind, free in is_free.items() if free]
        must_be_space = kinds.count("space") < 2 or kinds.count("") > len(rest)
        kinds[axis] = "space" if must_be_space else rest[0]
    ranks = [{"time": 0, "space": 2}.get(kind, 1) for kind in kinds]
    if ranks.count(0) > 1 or ranks.count(1) > 1 or ranks.count(2) not in (2, 3):
        return None
    order = sorted(range(len(shape)), key=ranks.__getitem__)
    axes, steps, starts = [], [], []
    for dimension, kind in ((chosen[axis], kinds[axis]) for axis in order):
        units = {"space": LENGTH_UNITS, "time": TIME_UNITS}.get(kind, {})
        step = dimension.spacing if dimension.unit in units or not dimension.attrs else None
        axes.append({"name": dimension.name, "type": kind})
        if step and dimension.unit:
            axes[-1]["unit"] = dimension.unit
        steps.append(abs(step or 1.0))
        first = dimension.positions(1) if step and step > 0 else None
        starts.append(0.0 if first is None else float(first[0]))
    moves = [{"type": "scale", "scale": steps}, {"type": "translation", "translation": starts}]
    level = {"path": "0", "coordinateTransformations": moves[: 1 + any(starts)]}
    return order, {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}}
