"""Whether two ways of computing gave the same result, to within rounding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from residency.core.errors import VerificationError
from residency.core.namespaces import is_on_device
from residency.core.pieces import pieces
from residency.core.spec import HostArray, Spec
from residency.core.trees import map_leaves, named_leaves
from residency.core.units import MIB
from residency.trace.inputs import is_plain_array

_ULPS = 8
_COMPARED_AT_ONCE = 4 * MIB
#: The share of elements that a different rounding may push over a threshold or a cast's edge.
_STRAYS = 1e-4
_STRAY_CAUSES = "Rounding at a threshold can explain so few, and so can a wrong split."


@dataclass(frozen=True, slots=True)
class Tolerance:
    relative: float
    """Of each value."""
    absolute: float | None = None
    """By default `relative` times the typical value, which is what cancellation leaves."""
    inexact_only: bool = True
    """Whether integers must still be equal."""

    @classmethod
    def of(cls, dtypes: Iterable[np.dtype[Any]]) -> Tolerance:
        """Half the digits of the coarsest float type that the work passes through."""
        epsilons = [float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc"]
        return cls(max(epsilons, default=0.0) ** 0.5)


@dataclass(frozen=True, slots=True)
class _Difference:
    text: str
    share: float | None = 1.0
    """Of an array's elements. None for a value that could not be compared."""
    inexact: bool = False


def on_host(tree: Any) -> Any:
    """`tree`, with a host copy of each device array."""
    return map_leaves(lambda leaf: leaf.get() if is_on_device(leaf) else leaf, tree)


def check_agreement(
    names: tuple[str, str], expected: Any, found: Any, tolerance: Tolerance, *, same_sides: bool
) -> list[str]:
    """Raise unless two strategies agree. Gives a remark on anything short of full agreement."""
    prefix = f'Strategies "{names[0]}" and "{names[1]}"'
    remarks = []

    def at_least_rounding(array: HostArray) -> Tolerance:
        return Tolerance(max(tolerance.relative, Tolerance.of([array.dtype]).relative))

    for difference in _compared(expected, found, at_least_rounding):
        # A few wrong floats on the same sides are what a wrong split leaves at chunk borders.
        excusable = tolerance.relative and not (same_sides and difference.inexact)
        if difference.share is None:
            remarks.append(f"{difference.text}.")
        elif difference.share > (_STRAYS if excusable else 0):
            raise _disagreement(prefix, difference.text)
        else:
            remarks.append(f"{prefix}: {difference.text}. {_STRAY_CAUSES}")
    return remarks


def disagreement(expected: Any, found: Any, tolerance: Callable[[HostArray], Tolerance]) -> str:
    """The first difference between two results, however few elements it concerns."""
    return next((each.text for each in _compared(expected, found, tolerance) if each.share), "")


def rounding_of(expected: HostArray, epsilon: float, scale: float, *, reordered: bool) -> Tolerance:
    """What rounding can do to one kernel's result. `scale` is its largest partial result, if any.

    The same arithmetic on chunks may move a value by a few units in the last place of the largest,
    as an FFT does. A large offset buys no more, or it would hide a short halo. Another order of
    sums, or another library, may cost half the digits.
    """
    if expected.dtype.kind not in "fc":
        return Tolerance(0.0)
    epsilon = max(epsilon, float(np.finfo(expected.dtype).eps))
    some = expected.reshape(-1)[:: max(1, expected.size // 4099)]
    some = some[np.isfinite(some)].astype(np.promote_types(some.dtype, np.float64))
    with np.errstate(all="ignore"):
        typical = (
            float(np.median(abs(some - (0 if reordered else some.mean())))) if some.size else 0.0
        )
    share = epsilon ** (0.5 if reordered else 0.7)
    floor = _ULPS * epsilon * (largest(expected) + _ULPS * scale)
    return Tolerance(share if reordered else 0.0, floor + share * typical)


def largest(array: Any) -> float:
    """The largest finite magnitude in an array of either side."""
    return float(np.where(np.isfinite(array), abs(array), 0).max()) if array.size else 0.0


def _compared(
    expected: Any, found: Any, tolerance: Callable[[HostArray], Tolerance]
) -> Iterator[_Difference]:
    ours, theirs = (dict(named_leaves("result", result)) for result in (expected, found))
    if set(ours) != set(theirs):
        yield _Difference(f"one gives {list(ours)}, and the other {list(theirs)}")
        return
    for name, left in ours.items():
        right = theirs[name]
        if not (_is_numeric(left) and _is_numeric(right)):
            if not isinstance(left, str | bytes | np.dtype | set | Counter | None):
                yield _Difference(f"{name} is a {type(left).__name__}, and was not compared", None)
            elif left != right:
                yield _Difference(f"{name} is {left!r} against {right!r}")
            continue
        if not (hasattr(left, "dtype") and hasattr(right, "dtype")):  # Python's numbers have none.
            left, right = (np.asarray(x, np.result_type(left, right)) for x in (left, right))
        left, right = np.asarray(left), np.asarray(right)
        if (left.shape, left.dtype) != (right.shape, right.dtype):
            yield _Difference(f"{name} is {Spec.of(left)} against {Spec.of(right)}")
            continue
        strays, example = _differences(left, right, tolerance(left))
        if strays:
            text = f"{strays:,} of {left.size:,} elements of {name} differ ({example})"
            yield _Difference(text, strays / left.size, left.dtype.kind in "fc")


def _is_numeric(leaf: Any) -> bool:
    return is_plain_array(np.asarray(leaf) if isinstance(leaf, Number | np.generic) else leaf)


def _differences(left: HostArray, right: HostArray, tolerance: Tolerance) -> tuple[int, str]:
    """How many elements differ, and the first pair. It works in pieces, to bound its memory."""
    count, example = 0, ""
    for index in pieces(Spec.of(left), _COMPARED_AT_ONCE):
        a, b = left[index].reshape(-1), right[index].reshape(-1)
        differs = a != b
        if differs.any():
            differs &= ~(np.isnan(a) & np.isnan(b))
        # Integers must be equal, unless the caller has set a tolerance.
        if differs.any() and a.dtype.kind in ("fc" if tolerance.inexact_only else "iufc"):
            differs &= ~_close(a, b, tolerance)
        if differs.any():
            count += int(np.count_nonzero(differs))
            example = example or f"first {a[differs][0]} against {b[differs][0]}"
    return count, example


def _close(a: HostArray, b: HostArray, tolerance: Tolerance) -> HostArray:
    if a.dtype.kind in "iu":
        a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        absolute = tolerance.absolute
        if absolute is None:
            finite = np.abs(a[np.isfinite(a)][:: max(1, a.size // 1024)])
            absolute = tolerance.relative * float(np.median(finite)) if finite.size else 0.0
            absolute += _ULPS * float(np.finfo(a.dtype).eps) * largest(a)
        close: HostArray = np.abs(a - b) <= tolerance.relative * np.abs(a) + absolute
    return close & np.isfinite(a)


def _disagreement(prefix: str, detail: str) -> VerificationError:
    return VerificationError(
        f"{prefix} disagree: {detail}.\n"
        "The pipeline's verify(...) names a kernel with a wrong split or a short halo, one that is "
        "random or keeps state, or one that computes differently on the CPU and the GPU."
    )
