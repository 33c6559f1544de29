"""Whether a kernel's results on pieces differ from its result on the whole by more than rounding.

Other lengths make libraries sum in another order, and a threshold or a cast can turn that into a
large difference in a few elements. Rounding is scattered, though, and goes both ways. A false
declaration shows as differences that gather at the pieces' ends, all go one way, or are everywhere.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np

from residency.core.namespaces import is_on_device
from residency.core.spec import HostArray
from residency.core.trees import attributes_of

Pair = tuple[HostArray, HostArray]
"""The same slices of the whole's result and of a piece's, along their first axis."""
Control = tuple[HostArray, HostArray, int]
"""A piece's slices of the whole's result, and of one with other data around the piece.

The count is of the elements among them that rounding alone is known to move.
"""

#: Units in the last place that a result's largest value may move by.
_ULPS = 8
#: Of the values' spread: a difference that single precision explains, even inside a kernel.
_SINGLE = 1e-4
#: Of the elements that are not background: more than rounding tips over a threshold.
_MOST_TIPPED = 0.25
#: The log of the odds against chance at which differences count as gathered, or as one-sided.
_SIGNIFICANT = 14
#: Of the noise that a few other calls show. Its size depends on the length.
_MOST_NOISE = 10
_SAMPLED = 2**16


@dataclasses.dataclass(frozen=True, slots=True)
class Scale:
    """The sizes in an array that its rounding depends on."""

    largest: float = 0.0
    spread: float = 0.0
    """From the least value to the greatest."""
    deviation: float = 0.0
    """The mean distance from the median."""
    epsilon: float = 0.0

    @classmethod
    def of(cls, x: HostArray) -> Scale:
        epsilon = float(np.finfo(x.dtype).eps) if x.dtype.kind in "fc" else 0.0
        values = x[np.isfinite(x)] if epsilon else x.reshape(-1)
        if not values.size or x.dtype.kind in "mM":
            return cls(epsilon=epsilon)
        values = np.concatenate([values.real, values.imag]) if x.dtype.kind == "c" else values
        low, high = float(values.min()), float(values.max())
        some = values[:: values.size // _SAMPLED | 1].astype(np.float64)
        deviation = float(np.abs(some - np.median(some)).mean())
        return cls(max(-low, high), high - low, deviation, epsilon)


@dataclasses.dataclass(frozen=True, slots=True)
class Bounds:
    """How far an element of one result may move."""

    tight: float
    """By the rounding of the result's own dtype."""
    loose: float
    """By cancellation and lower precision inside the kernel too."""
    deviation: float

    @classmethod
    def of(
        cls, result: HostArray, inputs: Sequence[Scale], tolerance: float, *, has_halo: bool
    ) -> Bounds:
        own = Scale.of(result)
        declared = tolerance * own.spread
        if not own.epsilon:  # A filter's result may be cast from just below a whole number.
            is_blank = not any(x.spread for x in inputs)  # Then every element may be a tie.
            step = float(has_halo and (is_blank or result.dtype.kind in "iu"))
            return cls(max(declared, step * is_blank), max(declared, step), own.deviation)
        # Half precision stores data. A kernel that computes in it also returns it.
        epsilon = max([own.epsilon, *(x.epsilon for x in inputs if x.epsilon < _SINGLE)])
        tight = _ULPS * epsilon * own.largest + epsilon**0.7 * own.deviation
        loose = tight + _SINGLE * (own.deviation if has_halo else own.spread)
        loose += min(_ULPS * float(np.finfo("f4").eps) * own.largest, own.deviation / 100)
        for x in inputs:
            gain = min(own.deviation / x.deviation, 1.0) if x.deviation else 1.0
            offset = x.largest / x.deviation if x.deviation else 0.0
            squared = min(epsilon * offset * offset, 0.01) * own.deviation
            loose += 4 * _ULPS * epsilon * x.largest * gain + squared
        return cls(max(tight, declared), max(loose, declared), own.deviation)


def beyond(whole: HostArray, piece: HostArray, bound: float) -> HostArray:
    """Which elements differ by more than `bound`. NaNs are equal."""
    differs: HostArray = (whole != piece) & ((whole == whole) | (piece == piece))
    if bound and whole.dtype.kind not in "mM":
        differs[differs] = ~(distance(whole[differs], piece[differs]) <= bound)
    return differs


def placed_fault(pairs: Sequence[Pair], bounds: Bounds, control: Callable[[], Control]) -> str:
    """How pieces contradict the whole, or "". `control` costs a call."""
    tight = [beyond(whole, piece, bounds.tight) for whole, piece in pairs]
    if not any(mask.any() for mask in tight):
        return ""
    loose = [beyond(whole, piece, bounds.loose) for whole, piece in pairs]
    wholes, pieces = (np.concatenate(each) for each in zip(*pairs, strict=True))
    far = np.concatenate(loose)
    shown = far if far.any() else np.concatenate(tight)
    fault = described(wholes[shown], pieces[shown], wholes.size)
    if _is_widespread(wholes, far, bounds, least=min(4, (far.size + 1) // 2)):
        return fault
    each = [(whole, piece, mask) for (whole, piece), mask in zip(pairs, loose, strict=True)]
    is_gathered = _is_gathered(tight) or _is_gathered(loose)
    is_patterned = is_gathered or any(
        _is_widespread(whole, mask, bounds, least=_SIGNIFICANT)
        or _is_one_sided(whole[mask], piece[mask])
        for whole, piece, mask in each
    )
    may_be_ties = wholes.dtype.kind in "biu" and not beyond(wholes, pieces, 1).any()
    is_at_ends = not any(mask[1:-1].any() for mask in loose) and any(
        2 * np.mean(mask[end]) >= 1 for mask in loose for end in (0, -1)
    )
    if not may_be_ties and (is_patterned or is_at_ends):
        return fault
    if not (far.any() or is_patterned):
        return ""
    whole, again, unstable = control()
    moved = np.count_nonzero(beyond(whole, again, bounds.tight))
    return fault if moved > (0 if is_gathered else unstable) else ""


def without_noise(pair: Pair, noise: HostArray, bounds: Bounds) -> Pair:
    """The piece takes the whole's value wherever rounding is known to move an element so far."""
    whole, piece = pair
    allowed = noise + np.minimum(_MOST_NOISE * noise, bounds.deviation / 100)
    return whole, np.where(distance(whole, piece) <= allowed, whole, piece)


def exact_fault(whole: HostArray, again: HostArray, bounds: Bounds) -> str:
    """For two calls of one length. Only sums in no fixed order may tip a few elements."""
    far = beyond(whole, again, bounds.loose)
    is_many = np.count_nonzero(far) > far.size // 10_000
    return described(whole[far], again[far], far.size) if is_many else ""


def merged_fault(whole: Any, merged: Any, partials: Sequence[Any], rounding: Merging) -> str:
    """How a merged result contradicts the whole one, or "". It may be any Python object."""
    whole, merged = (x.get() if is_on_device(x) else x for x in (whole, merged))
    if is_numeric(whole) and is_numeric(merged):
        numeric = [np.asarray(each) for each in partials if is_numeric(each)]
        return _merged_array_fault(np.asarray(whole), np.asarray(merged), numeric, rounding)
    if isinstance(whole, str | bytes | Set):
        return "" if whole == merged else f"{merged!r:.60} against {whole!r:.60}"
    ours, theirs = _parts(whole), _parts(merged)
    if ours.keys() != theirs.keys():
        return f"a result with {len(theirs)} parts against one with {len(ours)}, or other keys"
    others = list(map(_parts, partials))
    faults = (
        merged_fault(part, theirs[key], [each.get(key) for each in others], rounding)
        for key, part in ours.items()
    )
    return next(filter(None, faults), "")


@dataclasses.dataclass(frozen=True, slots=True)
class Merging:
    """What the rounding of a reduction depends on."""

    inputs: Sequence[Scale]
    length: int
    tolerance: float
    has_halo: bool

    @property
    def may_tip(self) -> bool:
        """Whether a count may depend on rounding."""
        return self.has_halo or any(x.epsilon for x in self.inputs)


def _merged_array_fault(
    whole: HostArray, merged: HostArray, partials: Sequence[HostArray], rounding: Merging
) -> str:
    if whole.shape != merged.shape:
        return f"a result of shape {merged.shape} against {whole.shape}"
    whole, merged = np.atleast_1d(
        *(x.astype(np.result_type(whole, merged)) for x in (whole, merged))
    )
    own, inputs = Scale.of(whole), rounding.inputs
    bound = rounding.tolerance * own.largest
    if own.epsilon:
        epsilon = max([own.epsilon, *(x.epsilon for x in inputs if x.epsilon < _SINGLE)])
        # A plain sum's error grows with its length, and fastest if every term rounds alike.
        growth = rounding.length ** (0.75 if any(x.spread for x in inputs) else 1)
        largest = max(each.largest for each in (own, *map(Scale.of, partials)))
        bound += largest * min(max(epsilon**0.5, _SINGLE / 10) + epsilon * growth, 0.1)
        bound += _ULPS * epsilon * max((x.largest for x in inputs), default=0.0)
    elif rounding.may_tip and whole.dtype.kind in "iu":
        bound += int(own.largest / 1000 + (own.largest > _SIGNIFICANT))
    far = beyond(whole, merged, bound)
    count = int(np.count_nonzero(far))
    tipped = far.size // 1000 if rounding.may_tip else 0
    return described(whole[far], merged[far], far.size) if count > tipped else ""


def _is_widespread(whole: HostArray, differs: HostArray, bounds: Bounds, *, least: int) -> bool:
    if (count := int(np.count_nonzero(differs))) < least:
        return False
    some = whole.reshape(-1)[:: whole.size // _SAMPLED | 1]
    background = np.full_like(whole, np.sort(some)[some.size // 2])
    active = differs | beyond(whole, background, bounds.loose)
    return bool(count > _MOST_TIPPED * np.count_nonzero(active))


def _is_gathered(masks: Sequence[HostArray]) -> bool:
    """Whether differences lie nearer to the pieces' ends than chance would put them."""
    counts = np.concatenate([m.reshape(len(m), -1).sum(axis=1) for m in masks])
    ends = np.concatenate([np.minimum(r := np.arange(len(m)), r[::-1]) for m in masks])
    total = int(counts.sum())
    for power in range(int(ends.max()).bit_length() if total else 0):
        near = ends < 2**power
        share, found = float(near.mean()), int(counts[near].sum())
        rest = total - found
        if not rest and found >= max(2, near.sum() * masks[0][0].size / 100) and share < 0.25:
            return True
        if found * (1 - share) > 16 * rest * share:
            odds = found * math.log(found / total / share)
            odds += rest and rest * math.log(rest / total / (1 - share))
            if odds > _SIGNIFICANT:
                return True
    return False


def _is_one_sided(whole: HostArray, piece: HostArray) -> bool:
    ups, downs = (
        int(np.count_nonzero(a.real < b.real)) for a, b in [(whole, piece), (piece, whole)]
    )
    return max(ups, downs) > 2 * _SIGNIFICANT + 100 * min(ups, downs)


def distance(one: HostArray, other: HostArray) -> HostArray:
    wide = np.promote_types(one.dtype, np.longdouble if one.dtype.kind in "iu" else np.float64)
    found: HostArray = np.abs(one.astype(wide) - other.astype(wide))
    return found


def described(whole: HostArray, pieced: HostArray, size: int) -> str:
    worst = 0 if whole.dtype.kind in "mM" else int(np.argmax(distance(whole, pieced)))
    example = f"{pieced[worst]!s} for {whole[worst]!s}"
    return f"{whole.size:,} of {size:,} elements differ, such as {example}"


def is_numeric(thing: Any) -> bool:
    is_array = isinstance(thing, np.ndarray | np.generic | Number)
    return is_array and np.asarray(thing).dtype.kind in "biufcmM"


def _parts(thing: Any) -> Mapping[Any, Any]:
    if isinstance(thing, Mapping):
        return +thing if isinstance(thing, Counter) else thing
    if hasattr(thing, "toarray") or hasattr(thing, "to_numpy"):
        return {0: thing.toarray() if hasattr(thing, "toarray") else thing.to_numpy()}
    if isinstance(thing, tuple | list):
        return dict(enumerate(thing))
    return {} if callable(thing) else dict(enumerate(attributes_of(thing)))
