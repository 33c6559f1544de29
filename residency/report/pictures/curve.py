"""Time against size on each side, with both axes logarithmic."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from residency.core.costs import Side
from residency.core.units import format_bytes, format_seconds
from residency.report.pictures.markup import line, svg, tag, text
from residency.report.pictures.parts import Part, legend

_LEFT, _TOP, _WIDTH, _HEIGHT = 84, 32, 640, 260
_LABEL_WIDTH = 80

Times = Mapping[Side, Sequence[float]]


def curve(sizes: Sequence[int], measured: Times, predicted: Times, crossover: int | None) -> Part:
    logs = [_log(t) for times in (*measured.values(), *predicted.values()) for t in times]
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1

    def x(nbytes: int) -> float:
        reach = math.log(sizes[-1] / sizes[0])
        return _LEFT + _WIDTH * (math.log(nbytes / sizes[0]) / reach if reach else 0.5)

    def y(seconds: float) -> float:
        return _TOP + _HEIGHT * (high - _log(seconds)) / (high - low)

    drawn, bottom, labelled = [], _TOP + _HEIGHT, -math.inf
    for seconds in (10.0**power for power in range(low, high + 1)):
        drawn.append(line(_LEFT, y(seconds), _LEFT + _WIDTH, y(seconds), "grid"))
        drawn.append(text(_LEFT - 10, y(seconds), format_seconds(seconds), "end"))
    for nbytes in sizes:
        drawn.append(line(x(nbytes), _TOP, x(nbytes), bottom, "grid"))
        if x(nbytes) - labelled >= _LABEL_WIDTH:
            drawn.append(text(labelled := x(nbytes), bottom + 14, format_bytes(nbytes), "middle"))
    if crossover is not None:
        at, words = x(crossover), f"GPU faster from {format_bytes(crossover)}"
        drawn.append(line(at, _TOP - 8, at, bottom, "mark dashed"))
        drawn.append(text(at, _TOP - 20, words, "end" if at > _LEFT + _WIDTH / 2 else None))
    for side in measured:
        for times, kind in ((predicted[side], " dashed"), (measured[side], "")):
            points = " ".join(f"{x(n):.1f},{y(t):.1f}" for n, t in zip(sizes, times, strict=True))
            drawn.append(tag("polyline", points=points, kind=f"series {side}{kind}"))
        for nbytes, seconds in zip(sizes, measured[side], strict=True):
            tip = tag("title", f"{side.upper()}, {format_bytes(nbytes)}: {format_seconds(seconds)}")
            drawn.append(tag("circle", tip, cx=x(nbytes), cy=y(seconds), r=3.5, kind=side))
    keys = legend({"cpu": "CPU", "gpu": "GPU", "dashed": "predicted"})
    return tag("div", keys, svg(_LEFT + _WIDTH + 60, bottom + 28, "time by size", drawn))


def _log(seconds: float) -> float:
    return math.log10(max(seconds, 1e-9))
