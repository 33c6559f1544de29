"""Whether two strategies gave the same result, to within rounding."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np

from residency.core.errors import VerificationError
from residency.core.pieces import pieces
from residency.core.spec import HostArray, Spec
from residency.core.trees import named_leaves
from residency.core.units import MIB
from residency.graph.inputs import is_plain_array

_COMPARED_AT_ONCE = 4 * MIB
#: The share of elements that a different rounding may push over a threshold or a cast's edge.
_STRAYS = 1e-4
_STRAY_CAUSES = "Rounding at a threshold can explain so few, and so can a wrong split."


def tolerance_for(dtypes: Iterable[np.dtype[Any]]) -> float:
    """Half the digits of the coarsest floating-point type that the work passes through."""
    epsilons = [float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc"]
    return float(np.sqrt(max(epsilons, default=0.0)))


def check_agreement(
    names: tuple[str, str], expected: Any, found: Any, tolerance: float, *, same_sides: bool
) -> list[str]:
    """Raise unless two results agree. Gives a remark on anything short of full agreement."""
    prefix = f'Strategies "{names[0]}" and "{names[1]}"'
    pairs = [dict(named_leaves("result", result)) for result in (expected, found)]
    if list(pairs[0]) != list(pairs[1]):
        raise _disagreement(prefix, f"one gives {list(pairs[0])}, and the other {list(pairs[1])}")
    remarks = []
    for name, left in pairs[0].items():
        right = pairs[1][name]
        if not (_is_numeric(left) and _is_numeric(right)):
            if not (isinstance(left, str | bytes | np.dtype | None) and left == right):
                remarks.append(f"{name} is a {type(left).__name__}, and was not compared.")
            continue
        left, right = np.asarray(left), np.asarray(right)
        if (left.shape, left.dtype) != (right.shape, right.dtype):
            raise _disagreement(prefix, f"{name} is {Spec.of(left)} against {Spec.of(right)}")
        strays, example = _differences(left, right, tolerance)
        summary = f"{strays:,} of {left.size:,} elements of {name} differ ({example})"
        # A few wrong floats on the same sides are what a wrong split leaves at chunk borders.
        excusable = tolerance and not (same_sides and left.dtype.kind in "fc")
        if strays > (_STRAYS * left.size if excusable else 0):
            raise _disagreement(prefix, summary)
        if strays:
            remarks.append(f"{prefix}: {summary}. {_STRAY_CAUSES}")
    return remarks


def _is_numeric(leaf: Any) -> bool:
    return is_plain_array(np.asarray(leaf) if isinstance(leaf, Number | np.generic) else leaf)


def _differences(left: HostArray, right: HostArray, tolerance: float) -> tuple[int, str]:
    """How many elements differ, and the first pair. It works in pieces, to bound its memory."""
    count, example = 0, ""
    tolerance = max(tolerance, tolerance_for([left.dtype]))
    for index in pieces(Spec.of(left), _COMPARED_AT_ONCE):
        a, b = left[index].reshape(-1), right[index].reshape(-1)
        differs = a != b
        if differs.any():
            differs &= ~(np.isnan(a) & np.isnan(b))
        if a.dtype.kind in "fc" and differs.any():
            with np.errstate(all="ignore"):
                # Cancellation leaves errors in proportion to the typical value, not to each one.
                finite = np.abs(a[np.isfinite(a)][:: max(1, a.size // 1024)])
                typical = np.median(finite) if finite.size else 0.0
                close = np.abs(a - b) <= tolerance * (np.abs(a) + typical)
            differs &= ~(close & np.isfinite(a))
        if differs.any():
            count += int(np.count_nonzero(differs))
            example = example or f"first {a[differs][0]} against {b[differs][0]}"
    return count, example


def _disagreement(prefix: str, detail: str) -> VerificationError:
    return VerificationError(
        f"{prefix} disagree: {detail}.\n"
        "Look for a kernel that declares split along an axis whose slices are not independent, one "
        "that is random or keeps state, or one that computes differently on the CPU and the GPU."
    )
