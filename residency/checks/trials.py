"""Calling a kernel on pieces of a window, and comparing what they give with the window's result."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.checks.differences import (
    Bounds,
    Control,
    Merging,
    Pair,
    Scale,
    beyond,
    distance,
    exact_fault,
    merged_fault,
    placed_fault,
    without_noise,
)
from residency.core.costs import Side
from residency.core.namespaces import is_on_device
from residency.core.pieces import Box, window_of
from residency.core.spec import HostArray
from residency.core.trees import leaves, map_leaves
from residency.core.units import MIB, rounded_up
from residency.ir.calls import Body
from residency.ir.nodes import SplitRule

#: Rounding is measured by shuffles of slices this far from a window, at up to so many lengths.
_SHUFFLES, _FAR_SLICES, _MOST_LENGTHS = 3, 64, 16
#: A window that is lengthened with repeats of itself grows to about this size at most.
LARGEST_REPEATED = 16 * MIB


@dataclass(frozen=True, slots=True)
class Window:
    inputs: Sequence[Any]
    result: Any = None
    """None if the kernel has yet to be called on it."""
    line: Box = ()
    """Where it lies along the other axes, if it is a tile."""


def on_host(tree: Any) -> Any:
    """A copy, which the kernel and its `reduce` cannot change."""
    return map_leaves(lambda x: x.get() if is_on_device(x) else copy.deepcopy(x), tree)


def plain_arguments(body: Body) -> str:
    """It tells one kind of call of a kernel from another."""
    names = [name for name in body.roots if "argument" in name]
    state = body.state(contents=False) if names else {}
    return repr([state["", name].token for name in names])


@dataclass(frozen=True, slots=True)
class Trial:
    """One way to cut one kernel call, on one side."""

    body: Body
    rule: SplitRule
    side: Side
    library: Any = np
    """NumPy, or the device's counterpart."""

    @property
    def halos(self) -> tuple[int, int]:
        """What a window has before and after its own slices, in whole strides."""
        index_map = self.rule.index_map
        before, after = (
            (index_map.before, index_map.after) if index_map.trim else (0, index_map.halo)
        )
        return rounded_up(before, index_map.take), rounded_up(after, index_map.take)

    @property
    def shortest(self) -> int:
        return sum(self.halos) + self.rule.index_map.take

    def pieces(self, length: int, starts: Sequence[int], stops: Sequence[int]) -> list[range]:
        """Short pieces that start or stop at these places, and at the window's own ends."""
        take, shortest = self.rule.index_map.take, self.shortest
        each = max(length // (4 * max(len(starts), len(stops))) // take * take, shortest)
        spans = [range(max(stop - each, 0), stop) for stop in stops]
        spans += [range(start, min(start + each, length)) for start in starts]
        if length < 4 * shortest:
            return [
                range(
                    0 if at < len(stops) else span.start, span.stop if at < len(stops) else length
                )
                for at, span in enumerate(spans)
            ]
        # The shortest piece's mean and the like differ most from the whole's.
        return [*spans, range(shortest), range((length - shortest) // take * take, length)]

    def tiles(self, length: int, places: Sequence[int]) -> list[range]:
        """Pieces that share out a window, for a result that is merged or joined."""
        take, halo = self.rule.index_map.take, self.rule.index_map.halo
        last = (length - halo - take) // take * take
        edges = sorted({0, *(min(place // take * take, last) for place in places), length - halo})
        return [range(start, stop + halo) for start, stop in itertools.pairwise(edges)]

    def halves(self, length: int) -> list[range]:
        if self.rule.combine != "place":
            return self.tiles(length, [length // 2 + 1])
        middle = length // 2 // self.rule.index_map.take * self.rule.index_map.take
        start = min(
            middle, (length - self.shortest) // self.rule.index_map.take * self.rule.index_map.take
        )
        return [range(max(middle, self.shortest)), range(start, length)]

    def part(self, inputs: Sequence[Any], span: range) -> list[Any]:
        pairs = zip(inputs, self.rule.inputs, strict=True)
        return [x if axis is None else window_of(x, axis, span) for x, axis in pairs]

    def length_of(self, inputs: Sequence[Any]) -> int:
        pairs = zip(inputs, self.rule.inputs, strict=True)
        return int(next(x.shape[axis] for x, axis in pairs if axis is not None))

    def fault(self, window: Window, spans: Sequence[range], known: Mapping[range, Any]) -> str:
        """How these pieces contradict the window's result, or "". Some results may be `known`."""
        rule, inputs = self.rule, window.inputs
        whole = on_host(self.call(inputs) if window.result is None else window.result)

        @functools.cache
        def scales() -> list[Scale]:
            axes = zip(inputs, rule.inputs, strict=True)
            return [Scale.of(host_array(x)) for x, axis in axes if axis is not None]

        def result_on(span: range) -> Any:
            return self.call(self.part(inputs, span)) if known.get(span) is None else known[span]

        if rule.combine == "merge":
            return self._merged_fault(window, whole, list(map(result_on, spans)), scales())
        length, (before, after) = self.length_of(inputs), self.halos
        if rule.index_map.periodic and length % rule.index_map.take == 0:
            spans = [*spans, range(-before - rule.index_map.take, after + rule.index_map.take)]
        pieces = [list(map(host_array, leaves(result_on(span)))) for span in spans]
        for at, (output, axis) in enumerate(zip(leaves(whole), rule.outputs, strict=True)):
            ours = np.moveaxis(output, axis or 0, 0)
            theirs = [np.moveaxis(piece[at], axis or 0, 0) for piece in pieces]
            if rule.combine == "join":
                pairs = {range(length): (ours, np.concatenate(theirs))}
            else:
                pairs = {
                    s: self._paired(ours, x, s, length) for x, s in zip(theirs, spans, strict=True)
                }
            if all(np.array_equal(*pair) for pair in pairs.values()):
                continue
            bounds = Bounds.of(ours, scales(), self._tolerance, has_halo=bool(rule.index_map.halo))
            if fault := (
                _joined_fault(*pairs[range(length)], bounds)
                if rule.combine == "join"
                else self._placed_fault(
                    inputs, ours, dict(zip(spans, theirs, strict=True)), at, bounds
                )
            ):
                return fault
        is_independent = (
            rule.combine == "place" and not rule.index_map.halo and window.result is not None
        )
        return self._interleaved_fault(inputs, whole, spans[0], scales) if is_independent else ""

    def scan_fault(self, window: Window, places: Sequence[int]) -> str:
        """The same for pieces that meet at these places, and hand on their state."""
        trial, pieces = self, []
        for start, stop in itertools.pairwise([0, *places, self.length_of(window.inputs)]):
            *outputs, state = trial.call(self.part(window.inputs, range(start, stop)))
            assert trial.body.resume is not None
            trial = replace(self, body=trial.body.resume(state))
            pieces.append(on_host(outputs))
        axes = zip(window.inputs, self.rule.inputs, strict=True)
        scales = [Scale.of(host_array(x)) for x, axis in axes if axis is not None]
        for whole, axis, *parts in zip(
            window.result[:-1], self.rule.outputs, *pieces, strict=False
        ):
            ours, theirs = (
                np.moveaxis(x, axis, 0) for x in (host_array(whole), np.concatenate(parts, axis))
            )
            bounds = Bounds.of(ours, scales, self._tolerance, has_halo=True)
            if fault := exact_fault(ours, theirs, bounds):
                return fault
        return ""

    @property
    def _tolerance(self) -> float:
        return self.body.opaque.tolerance if self.body.opaque else 0.0

    def call(self, inputs: Sequence[Any]) -> Any:
        pairs = zip(inputs, self.rule.inputs, strict=True)
        own = [self._on_side(x) if axis is None else self._own(x) for x, axis in pairs]
        return self.body.call(self.side, own)

    def _own(self, x: Any) -> Any:
        return self.library.array(x if self.side == "gpu" else host_array(x), order="C")

    def _on_side(self, x: Any) -> Any:
        if isinstance(x, np.ndarray) or (self.side == "cpu" and is_on_device(x)):
            return self._own(x)
        return x

    def _merged_fault(
        self, window: Window, whole: Any, partials: list[Any], scales: list[Scale]
    ) -> str:
        assert self.body.merge is not None
        before = on_host(partials)
        if len(partials) > 2 and _has_nan(before[0]) and not _has_nan(whole):
            raise ValueError("The kernel has no answer for so few slices.")
        merged = on_host(functools.reduce(self.body.merge, map_leaves(self._on_side, partials)))
        length, has_halo = self.length_of(window.inputs), bool(self.rule.index_map.halo)
        return merged_fault(
            whole, merged, before, Merging(scales, length, self._tolerance, has_halo)
        )

    def _paired(self, whole: HostArray, piece: HostArray, span: range, length: int) -> Pair:
        """The slices of a piece's result that its declaration vouches for, after the whole's."""
        index_map, (before, after) = self.rule.index_map, self.halos
        first, last = (
            end // index_map.take * index_map.give for end in (before, len(span) - after)
        )
        if not index_map.periodic:
            first, last = first if span.start else 0, last if span.stop < length else len(piece)
        places = np.arange(first, last) + span.start // index_map.take * index_map.give
        if (ours := whole[places]).shape != (theirs := piece[first:last]).shape:
            raise ValueError("The kernel's result on a piece has another shape.")
        return ours, theirs

    def _interleaved_fault(
        self, inputs: Sequence[Any], whole: Any, near: range, scales: Callable[[], list[Scale]]
    ) -> str:
        """Without a halo, replacing every other stride may not change the rest at all."""
        index_map, length = self.rule.index_map, self.length_of(inputs)
        if (size := length // (4 * index_map.take) * index_map.take) >= 4 * index_map.take:
            start = (
                min(max(near.stop - size // 2, 0), length - size) // index_map.take * index_map.take
            )
            inputs = self.part(inputs, range(start, start + size))
            whole, length = on_host(self.call(inputs)), size
        again = self.call(self._replaced(inputs, np.arange(length) // index_map.take % 2 == 0))
        for ours, theirs, axis in zip(leaves(whole), leaves(again), self.rule.outputs, strict=True):
            kept = np.flatnonzero(np.arange(ours.shape[axis or 0]) // index_map.give % 2 == 0)
            pair = ours.take(kept, axis), host_array(theirs).take(kept, axis)
            if not np.array_equal(*pair):
                bounds = Bounds.of(ours, scales(), self._tolerance, has_halo=False)
                if fault := exact_fault(*pair, bounds):
                    return fault
        return ""

    def _replaced(self, inputs: Sequence[Any], kept: HostArray) -> list[Any]:
        """With the slice that holds the greatest value in the place of all that are not kept."""
        pairs = zip(inputs, self.rule.inputs, strict=True)
        first = next(np.moveaxis(host_array(x), axis, 0) for x, axis in pairs if axis is not None)
        greatest = np.unravel_index(np.argmax(first), first.shape)[0]
        if np.count_nonzero(~kept) == 1 and not kept[greatest]:  # That would change nothing.
            greatest = np.argmax(kept)
        return self._taken(inputs, np.where(kept, np.arange(len(kept)), greatest))

    def _taken(self, inputs: Sequence[Any], order: HostArray) -> list[Any]:
        pairs = zip(inputs, self.rule.inputs, strict=True)
        return [x if axis is None else host_array(x).take(order, axis) for x, axis in pairs]

    def _placed_fault(
        self,
        inputs: Sequence[Any],
        whole: HostArray,
        pieces: Mapping[range, HostArray],
        output: int,
        bounds: Bounds,
    ) -> str:
        """A fault stands unless rounding is shown to move the elements that differ."""
        length = self.length_of(inputs)
        surrounded = functools.cache(lambda span: self._surrounded(inputs, span, output))

        def fault(noise: HostArray | None) -> str:
            def paired(piece: HostArray, span: range) -> Pair:
                pair = self._paired(whole, piece, span, length)
                own = noise is not None and self._paired(noise, piece, span, length)[0]
                return pair if own is False else without_noise(pair, own, bounds)

            def control() -> Control:
                span = max(pairs, key=lambda x: np.count_nonzero(beyond(*pairs[x], bounds.tight)))
                own = 0 if noise is None else self._paired(noise, pieces[span], span, length)[0]
                return *paired(surrounded(span), span), int(np.count_nonzero(own > bounds.tight))

            pairs = {span: paired(piece, span) for span, piece in pieces.items()}
            return placed_fault([pair for pair in pairs.values() if pair[0].size], bounds, control)

        found = fault(None)
        may_mix = found and self.rule.index_map.halo and whole.dtype.kind not in "mM"
        for noise in self._noise(inputs, len(whole), output) if may_mix else ():
            if not fault(noise):
                return ""
        return found

    def _noise(self, inputs: Sequence[Any], count: int, output: int) -> Iterator[HostArray]:
        """Ever better bounds on how far rounding moves each element of the window's result.

        An FFT or a running sum mixes all of its input into the rounding. So the window is
        lengthened at one end with repeats of itself, and the middle third of those is shuffled.
        That leaves its neighbours, its position, the far end and any total as they were.
        """
        index_map, length = self.rule.index_map, self.length_of(inputs)
        ample = min(_FAR_SLICES, LARGEST_REPEATED * length // max(x.nbytes for x in inputs))
        least = rounded_up(max(ample, 2 * self.shortest), index_map.take)
        random, noise = np.random.default_rng(0), np.zeros(())
        for third in range(least, least + _MOST_LENGTHS * index_map.take, index_map.take):
            for before in (0, 3 * third):
                order, results = np.arange(length + 3 * third) - before, []
                start = before // index_map.take * index_map.give
                for _ in range(_SHUFFLES):
                    random.shuffle(order[third if before else length + third :][:third])
                    result = self._result_on(self._taken(inputs, order % length), output)
                    results.append(result[start : start + count])
                    noise = np.fmax(noise, distance(results[0], results[-1]))
            if not noise.any():
                return
            yield noise

    def _surrounded(self, inputs: Sequence[Any], span: range, output: int) -> HostArray:
        """A piece's result if all around it is one slice, repeated.

        The length stays the window's, and so does the order of a library's sums.
        """
        length, index_map = self.length_of(inputs), self.rule.index_map
        kept = np.isin(np.arange(length), np.arange(span.start, span.stop) % length)
        result = self._result_on(self._replaced(inputs, kept), output)
        start = span.start // index_map.take * index_map.give
        return np.roll(result, -start, axis=0)[: len(result) - max(start, 0)]

    def _result_on(self, inputs: Sequence[Any], output: int) -> HostArray:
        result = host_array(leaves(self.call(inputs))[output])
        return np.moveaxis(result, self.rule.outputs[output] or 0, 0)


def _joined_fault(whole: HostArray, joined: HostArray, bounds: Bounds) -> str:
    """Rounding at a threshold may add or drop a few elements, and so move all the rest."""
    if whole.shape == joined.shape:
        return placed_fault(
            [(whole, joined)] if whole.size else [], bounds, lambda: (whole, whole, 0)
        )
    if abs(len(whole) - len(joined)) <= (len(whole) + 9_000) // 10_000:
        return ""
    return f"its pieces come to {len(joined):,} slices against {len(whole):,}"


def _has_nan(tree: Any) -> bool:
    numbers = (x for x in leaves(tree) if isinstance(x, np.ndarray | np.generic | float))
    return any(np.any(x != x) for x in numbers)


def host_array(x: Any) -> HostArray:
    return np.asarray(x.get() if is_on_device(x) else x)
