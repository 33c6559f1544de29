"""For a filter's scalar graph: an element's neighbours, beyond the edges too, and its result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from residency.codegen.indexing import Position, argument, at, positions
from residency.codegen.scalar_tracer import ScalarExpr
from residency.ndimage.arguments import WRAPPING


class Neighbours:
    def __init__(
        self, x: ScalarExpr, reaches: Mapping[int, int], modes: Mapping[int, str], fill: Any
    ) -> None:
        """`reaches` has the furthest offset on each filtered axis. `fill` sets the dtype."""
        self._x, self._reaches, self._modes, self._fill = x, reaches, modes, fill
        self._own = positions(x._tape, x._shape)
        self._last = {axis: argument(x._tape, x._shape[axis] - 1) for axis in reaches}
        self._known: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def at(self, offsets: Mapping[int, Any]) -> Any:
        index, tests = self._own.copy(), []
        for axis, offset in offsets.items():
            if (axis, offset) not in self._known:
                self._known[axis, offset] = self._inside(axis, offset)
            index[axis], is_outside = self._known[axis, offset]
            tests += [is_outside] * (self._modes[axis] == "constant")
        value: Any = at(self._x, index, self._x._shape).astype(self._fill.dtype, copy=False)
        for is_outside in tests:
            value = np.where(is_outside, self._fill, value)
        return value

    def _inside(self, axis: int, offset: Any) -> tuple[Position, Any]:
        """The position that stands for a neighbour's, and whether that is outside the array."""
        mode, length, last = self._modes[axis], self._x._shape[axis], self._last[axis]
        position = self._own[axis] + offset if length > 1 else last + offset
        if mode in ("constant", "nearest") or length == 1:
            return position.apply("maximum", 0).apply("minimum", last), (position < 0) | (
                last < position
            )
        edge = int(mode == "reflect")
        period = length if mode == WRAPPING else 2 * (length - 1 + edge)
        if mode == WRAPPING or self._reaches[axis] >= length - 1:
            turns = argument(self._x._tape, -(-self._reaches[axis] // period) * period)
            position = (position + turns) % (last + 1 if mode == WRAPPING else (last + edge) * 2)
        if mode != WRAPPING:
            position = position.apply("maximum", position * -1 + -edge)
            position = position.apply("minimum", position * -1 + last * 2 + edge)
        return position, None


def stored(x: Any, dtype: np.dtype[Any]) -> Any:
    """A value as SciPy stores it: through float64, and to booleans through a byte."""
    if x.dtype == dtype and dtype.str[1:] not in ("i8", "u8"):
        return x
    through = {"b1": np.uint8, "u4": np.int64}.get(dtype.str[1:], dtype)
    return x.astype(np.float64).astype(through).astype(dtype)
