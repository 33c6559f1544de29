"""Elementwise operations that are not ufuncs: `where`, `clip`, `real` and `imag`."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from residency.ops.elementwise import Elementwise


@functools.cache
def clip(has_min: bool, has_max: bool) -> Elementwise:
    """`np.clip`, whose operands are the array and the bounds that are given."""

    def function(x: Any, *bounds: Any) -> Any:
        return np.clip(x, bounds[0] if has_min else None, bounds[-1] if has_max else None)

    shown = ", ".join("{}" if given else "None" for given in (True, has_min, has_max))
    return Elementwise(function, None, f"clip({shown})")


WHERE = Elementwise(np.where, None, "where({}, {}, {})", gives_an_array=True)
REAL, IMAG = (
    Elementwise(operator.attrgetter(part), None, f"{{}}.{part}", is_view=True)
    for part in ("real", "imag")
)
