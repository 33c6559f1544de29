"""The message for a declaration that has failed its check, with the halo that would match."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from residency.checks.differences import Bounds, beyond
from residency.checks.trials import LARGEST_REPEATED, Trial, Window, host_array, on_host
from residency.core.pieces import chunk_of
from residency.core.spec import HostArray
from residency.core.trees import leaves
from residency.core.units import rounded_up

#: The search for a halo repeats the window up to so many slices.
_LONGEST_SEARCH = 4096


def explained(trial: Trial, fault: str, window: Window) -> str:
    rule, kernel = trial.rule, trial.body.opaque
    assert kernel is not None
    axis = max(axis for axis in rule.inputs if axis is not None)
    uncut = f"leave axis {axis} out of split"
    fix = (
        f"Its slices along axis {axis} are not independent, and no halo was found that makes "
        f"them so. It may use the whole axis or the slices' positions, so {uncut}. If it is "
        "random or keeps state, declare pure=False. If it only rounds badly, give tolerance=."
    )
    if rule.scan:
        fix = f"Its carry does not hold all of its state. Mend that, or {uncut}."
    elif rule.combine == "merge":
        fix = f"Its reduce does not give the result for the whole. Mend reduce, or {uncut}."
    elif rule.combine == "place" and rule.index_map.trim:
        with contextlib.suppress(Exception):  # It may refuse the longer data.
            fix = _halo_advice(trial, window, axis) or fix
    return (
        f"{kernel.name} ({kernel.source}) gives another result in chunks along axis {axis} "
        f"than on the whole, on the {trial.side.upper()}: {fault}.\n{fix}"
    )


def _halo_advice(trial: Trial, window: Window, axis: int) -> str:
    for inputs in _repeated(trial, window.inputs):
        if (found := _reach_in(trial, inputs)) is not None:
            before, after, wraps = found
            if trial.rule.index_map.periodic and not wraps:
                return "It does not wrap around at the ends. Remove periodic."
            halo = before if before == after else (before, after)
            fix = f"Declare halo={{{axis}: {halo}}}" + " and periodic=True" * wraps
            is_wider = before > trial.halos[0] or after > trial.halos[1]
            if is_wider or wraps != trial.rule.index_map.periodic:
                return (
                    f"A halo of {halo} would match on this data. {fix}, or give tolerance= if "
                    "the halo is approximate on purpose."
                )
    return ""


def _repeated(trial: Trial, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The window, then ever more repeats of it."""
    take = trial.rule.index_map.take
    length = trial.length_of(inputs)
    slice_bytes = max(x.nbytes for x in inputs) // length
    longest = max(2 * length, min(_LONGEST_SEARCH, LARGEST_REPEATED // max(slice_bytes, 1)))
    length = max(rounded_up(length, take), 16 * take)
    while True:
        yield trial.part(inputs, range(length))
        if (length := 2 * length) > longest:
            return


def _reach_in(trial: Trial, inputs: Sequence[Any]) -> tuple[int, int, bool] | None:
    """How far a cut's effect goes each way, and whether it shows at the far ends too."""
    index_map, length = trial.rule.index_map, trial.length_of(inputs)
    strides, whole = length // index_map.take, on_host(leaves(trial.call(inputs)))
    width = max(x.size for x in whole) // strides
    found = np.zeros(3, int)
    for stride in np.unique(np.linspace(0.4, 0.6, 3 + 256 // max(width, 8)) * strides // 1):
        place = int(stride) * index_map.take
        for way, span in enumerate([range(place, length), range(place)]):
            differs = _differing(trial, whole, leaves(trial.call(trial.part(inputs, span))), span)
            distances = np.flatnonzero(differs[::-1] if way else differs) + 1
            near, far = np.split(distances, [np.searchsorted(distances, differs.size / 2)])
            if (near > differs.size // 3).any() or (far <= differs.size * 2 // 3).any():
                return None
            found[way] = max(found[way], -(-near.max(initial=0) * index_map.take // index_map.give))
            found[2] |= far.size > 0
    return int(found[0]), int(found[1]), bool(found[2])


def _differing(trial: Trial, whole: list[HostArray], piece: list[Any], span: range) -> HostArray:
    """For each slice of a piece's results, whether it differs from the whole's."""
    index_map, found = trial.rule.index_map, []
    start = span.start // index_map.take * index_map.give
    for ours, theirs, axis in zip(whole, map(host_array, piece), trial.rule.outputs, strict=True):
        ours = chunk_of(ours, axis, range(start, start + theirs.shape[axis or 0]))
        others = tuple(at for at in range(ours.ndim) if at != axis)
        differs = beyond(ours, theirs, 0).any(axis=others)
        if np.mean(differs) > 0.5:  # Its rounding depends on the length.
            bound = Bounds.of(ours, (), 0, has_halo=False).tight
            differs = beyond(ours, theirs, bound).any(axis=others)
        found.append(differs)
    return np.asarray(functools.reduce(np.logical_or, found))
