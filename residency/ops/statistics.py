"""Each reduction as three steps: a block's partial result, the merge of two, and the answer.

A block is an (outer, n, inner) array that is reduced along n. The same code serves both sides.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from residency.codegen.lowering import generated
from residency.ops.fold import How, fold, widened

_INDEX, _REAL = np.dtype(np.int64), np.dtype(np.float64)

Renumber = Callable[[Any], Any]
"""From positions along a block's n to positions in the whole array."""


class Statistic(Protocol):
    @property
    def words(self) -> int:
        """How many 8-byte numbers it holds for each output while it works."""

    def partial(self, block: Any, renumber: Renumber) -> Any: ...

    def merge(self, a: Any, b: Any) -> Any: ...

    def finish(self, partial: Any) -> Any: ...


@dataclass(frozen=True)
class Folded:
    """A sum, a product, an extreme or a truth test: one fold, merged in the same way."""

    how: How
    dtype: np.dtype[Any]
    nan: int | None = None
    words = 1

    def partial(self, block: Any, renumber: Renumber) -> Any:
        term = self.dtype == bool and block.dtype != bool
        return fold(block, self.how, self.dtype, "nonzero" if term else "value", nan=self.nan)

    def merge(self, a: Any, b: Any) -> Any:
        return generated(getattr(np, self.how), a, b)

    def finish(self, partial: Any) -> Any:
        return partial


@dataclass(frozen=True)
class Mean:
    skips_nan: bool
    words = 2

    def partial(self, block: Any, renumber: Renumber) -> Any:
        dtype = widened(np.promote_types(block.dtype, np.float16))
        total = fold(block, "add", dtype, nan=0 if self.skips_nan else None)
        return fold(block, "add", _REAL, "known") if self.skips_nan else block.shape[1], total

    def merge(self, a: Any, b: Any) -> Any:
        return a[0] + b[0], a[1] + b[1]

    def finish(self, partial: Any) -> Any:
        return partial[1] / partial[0]


@dataclass(frozen=True)
class Variance:
    """Squares are taken about each block's own mean, and merged by Chan, Golub and LeVeque's rule.

    So a large mean never cancels the digits of a small spread.
    """

    skips_nan: bool
    ddof: float
    root: bool
    is_compensated: bool
    """For data of many digits: whether a partial result has what rounding took from its mean."""

    @property
    def words(self) -> int:
        return 3 + self.is_compensated

    def partial(self, block: Any, renumber: Renumber) -> Any:
        count, total = Mean(self.skips_nan).partial(block, renumber)
        mean = total / _at_least(count, 1)
        nan = 0 if self.skips_nan else None
        squares = fold(block, "add", _REAL, "square", mean, nan)
        if not self.is_compensated:
            return count, mean, squares
        rest = fold(block, "add", mean.dtype, "offset", mean, nan) / _at_least(count, 1)
        excess = np.fmin(count * abs(rest) ** 2, np.finfo(_REAL).max)  # An overflow stays one.
        return count, mean, _at_least(squares - excess, 0), rest

    def merge(self, a: Any, b: Any) -> Any:
        count = a[0] + b[0]
        gap, share = b[1] - a[1], b[0] / _at_least(count, 1)
        mean, rests = a[1] + gap * share, []
        if self.is_compensated:
            rests.append(gap * share - (mean - a[1]) + (a[3] + (b[3] - a[3]) * share))
            gap = gap + (b[3] - a[3])
        distance = abs(gap) if gap.dtype.kind == "c" else gap
        return count, mean, a[2] + b[2] + distance * (a[0] * share) * distance, *rests

    def finish(self, partial: Any) -> Any:
        freedom = partial[0] - self.ddof
        variance = partial[2] / _at_least(freedom, 0)
        if self.skips_nan:
            variance = np.where(freedom > 0, variance, np.nan)
        return np.sqrt(variance) if self.root else variance


@dataclass(frozen=True)
class ArgExtreme:
    """Where the first extreme lies. As in NumPy, a NaN is the most extreme unless it is skipped."""

    how: How
    skips_nan: bool
    words = 3

    def partial(self, block: Any, renumber: Renumber) -> Any:
        known = None
        if self.skips_nan:
            known = fold(block, "maximum", np.dtype(bool), "known")
            worst = block.dtype.type(math.inf if self.how == "minimum" else -math.inf)
            block = generated(lambda x: np.where(x != x, worst, x), block)
        extreme = fold(block, self.how, block.dtype)
        return extreme, renumber(fold(block, "minimum", _INDEX, "position", extreme)), known

    def merge(self, a: Any, b: Any) -> Any:
        def better(a: Any, at_a: Any, b: Any, at_b: Any) -> tuple[Any, Any]:
            extreme = getattr(np, self.how)(a, b)
            in_a, in_b = ((x == extreme) | (x != x) for x in (a, b))
            return extreme, np.where(in_a & ~(in_b & (at_b < at_a)), at_a, at_b)

        extreme, position = generated(better, *a[:2], *b[:2])
        return extreme, position, a[2] | b[2] if self.skips_nan else None

    def finish(self, partial: Any) -> Any:
        if self.skips_nan and not bool(partial[2].all()):
            raise ValueError("All-NaN slice encountered")
        return partial[1]


def statistic(
    name: str, given: np.dtype[Any], result: np.dtype[Any], ddof: float
) -> Statistic | None:
    """How to stream NumPy's function of this name. None for dtypes that only NumPy can handle."""
    base = name.removeprefix("nan")
    skips_nan = base != name and given.kind in "fc"
    if given.kind not in "biufc" or given.char in "gG" or result.char in "gG":
        return None
    if base in ("any", "all"):
        return Folded("maximum" if base == "any" else "minimum", result)
    if base in ("min", "max", "argmin", "argmax"):
        hows: tuple[How, How] = ("minimum", "fmin") if "min" in base else ("maximum", "fmax")
        if given.kind == "c":
            return None
        return ArgExtreme(hows[0], skips_nan) if "arg" in base else Folded(hows[skips_nan], given)
    if base in ("var", "std"):
        is_wide = given.itemsize >= {"c": 16, "f": 8}.get(given.kind, 4)
        return Variance(skips_nan, ddof, base == "std", is_wide) if result.kind == "f" else None
    if result.kind == "b" or not np.can_cast(given, result, "same_kind"):
        return None
    if base == "mean":
        return Mean(skips_nan) if result.kind in "fc" else None
    wide = np.dtype(f"{result.kind}8") if result.kind in "iu" else widened(result)
    how: How = "add" if base == "sum" else "multiply"
    return Folded(how, wide, int(base == "prod") if skips_nan else None)


def _at_least(number: Any, least: int) -> Any:
    return max(number, least) if isinstance(number, int | float) else np.maximum(number, least)
