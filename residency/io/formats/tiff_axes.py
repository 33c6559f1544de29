"""The axes and pixel sizes of a TIFF, in OME's metadata, in ImageJ's, or in its own tags."""

from __future__ import annotations

import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from residency.core.spec import Spec
from residency.io.dimensions import LENGTH_UNITS, TIME_UNITS, Dimension, Dimensions

_OME_KEYS = {"T": "TimeIncrement", **{letter: f"PhysicalSize{letter}" for letter in "ZYX"}}
_RESOLUTION_UNITS = {2: "inch", 3: "centimeter"}
#: OME has three axes beyond its five. tifffile wants a kind for each, which is then made "other".
_EXTRA_AXES = "QAP"
EXTRA_KINDS = re.compile('Type="(angle|phase)"')


def dimensions_of_series(file: Any, series: Any) -> Dimensions:
    steps: dict[str, tuple[Any, Any]] = {}
    channels: list[Any] = []
    tags, number = series.keyframe.tags, file.series.index(series)
    per_unit = {x: tags.valueof(f"{x}Resolution", (0, 1)) for x in "XY"}
    in_tags = {letter: count and units / count for letter, (count, units) in per_unit.items()}
    if series.kind == "ome":
        pixels = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")
        if len(pixels) == len(file.series):
            steps = _ome_steps(pixels[number].attrib)
            channels = [each.get("Name") for each in pixels[number].findall("{*}Channel")]
    elif series.kind == "imagej":
        said = file.imagej_metadata
        unit = None if said.get("unit") == "pixel" else said.get("unit")
        steps = {x: (step, said.get(f"{x.lower()}unit", unit)) for x, step in in_tags.items()}
        steps["Z"] = said.get("spacing", unit and 1), said.get("zunit", unit)
        steps = {x: (step, unit) for x, (step, unit) in steps.items() if unit or step != 1}
        steps["T"] = said.get("finterval"), said.get("tunit", "second")
    elif series.kind == "lsm":
        sizes = {x: file.lsm_metadata.get(f"VoxelSize{x}", 0) * 1e6 for x in "ZYX"}
        steps = {x: (float(f"{size:.12g}"), "micrometer") for x, size in sizes.items()}
    elif series.kind == "shaped" and "axes" in file.shaped_metadata[number]:
        steps = _ome_steps(file.shaped_metadata[number])
    elif (unit := _RESOLUTION_UNITS.get(tags.valueof("ResolutionUnit"))) and min(
        in_tags.values()
    ) > 0:
        steps = {x: (step, unit) for x, step in in_tags.items() if 1 / step not in (1, 72, 96)}
    if not steps and series.kind in ("shaped", "generic", "uniform"):
        return [None] * series.ndim

    def dimension(letter: str, length: int) -> Dimension | None:
        if letter == "C" and len(channels) == length and all(channels):
            return Dimension.with_coordinates("c", channels, {})
        known = letter in "TCZYXS"
        return Dimension.with_step(letter.lower(), *steps.get(letter, (0, 0))) if known else None

    return list(map(dimension, series.axes, series.shape))


def _ome_steps(said: Any) -> dict[str, tuple[Any, Any]]:
    return {
        letter: (said.get(key), said.get(f"{key}Unit", "s" if letter == "T" else "µm"))
        for letter, key in _OME_KEYS.items()
    }


def options_for(spec: Spec, dimensions: Dimensions, *, is_ome: bool, is_big: bool) -> Any:
    """The arguments of `imwrite` that describe an array. None if OME is asked for and cannot."""
    last = dimensions[-1] and dimensions[-1].letter
    is_rgb = last in (None, "C") and spec.shape[-1] == 3 and spec.dtype in (np.uint8, np.uint16)
    is_colour = spec.ndim > 2 and (is_rgb or (last == "S" and spec.shape[-1] in (3, 4)))
    options: dict[str, Any] = {"photometric": "rgb" if is_colour else "minisblack"}
    *leading, rows, columns = dimensions[: spec.ndim - is_colour]
    letters = [each.letter if each and each.letter in ("T", "C", "Z") else "Q" for each in leading]
    letters = [x if letters.count(x) == 1 else "Q" for x in letters]
    axes = "".join(map(str, letters)) + "YX" + "S" * is_colour
    by_letter = dict(zip(axes, [*leading, rows, columns], strict=False))
    sized = {
        letter: (abs(each.spacing), each.unit)
        for letter in _OME_KEYS
        if (each := by_letter.get(letter))
        and each.spacing
        and (each.unit in (TIME_UNITS if letter == "T" else LENGTH_UNITS) or not each.attrs)
    }
    if not (is_ome or sized or set(letters) - {"Q"}):
        return options
    units = {unit for letter, (_, unit) in sized.items() if letter != "T"}
    fits_imagej = re.fullmatch("T?Z?C?YXS?", axes) and spec.dtype.char in (
        "B" if is_colour else "BHhf"
    )
    is_sized_alike = not units or (len(units) == 1 and sized.keys() >= set(axes) & set("ZYX"))
    if fits_imagej and is_sized_alike and not (is_ome or is_big or 1 in spec.shape):
        return options | _for_imagej(axes, sized)
    said: dict[str, Any] = {"axes": axes}
    for letter, (step, unit) in sized.items():
        if unit:
            symbol = (LENGTH_UNITS | TIME_UNITS)[unit][0]
            said |= {_OME_KEYS[letter]: step, f"{_OME_KEYS[letter]}Unit": symbol}
    names = getattr(by_letter.get("C"), "coordinates", None)
    if names is not None and names.dtype.kind == "U":
        said["Channel"] = {"Name": names.tolist()}
    fits_ome = spec.dtype.char in "?bBhHiIfdFD" and axes.count("Q") <= len(_EXTRA_AXES)
    if not fits_ome or (1 in spec.shape and not is_ome):  # Its readers drop axes of length 1.
        return None if is_ome else options | {"metadata": said, "ome": False}
    extra = iter(_EXTRA_AXES)
    said["axes"] = re.sub("Q", lambda _: next(extra), axes)
    return options | {"metadata": said, "ome": True}


def _for_imagej(axes: str, sized: dict[str, tuple[float, str | None]]) -> dict[str, Any]:
    said: dict[str, Any] = {"axes": axes}
    options = {"imagej": True, "metadata": said}
    if "T" in sized and (unit := sized["T"][1]):
        said |= {"finterval": sized["T"][0], "tunit": "sec" if unit == "second" else unit}
    if "Z" in sized:
        said["spacing"] = sized["Z"][0]
    if "X" in sized:
        options["resolution"] = (1 / sized["X"][0], 1 / sized["Y"][0])
        if unit := sized["X"][1]:  # The description is ASCII.
            said["unit"] = next((x for x in LENGTH_UNITS[unit] if x.isascii()), unit)
    return options
