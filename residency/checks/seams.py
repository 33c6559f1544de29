"""Holding a kernel to its `split`, `halo`, `stride` and `reduce`, on real data, as it runs.

A chunk is a valid array in its own right. So the kernel is called again on pieces of one, which
must give the chunk's own result. The pieces end where the data changes, since a blank border hides
a short halo. A chunk that is too short to cut, or blank, is joined to its neighbour.

Only a check in which every input and result varies is a pass, which is remembered for this kind of
call. Until then, each call looks for a chunk in which more of them vary.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from residency.checks.advice import explained
from residency.checks.trials import Trial, Window, on_host, plain_arguments
from residency.core.caches import Cache
from residency.core.copies import unaudited
from residency.core.costs import Side
from residency.core.errors import DeclarationError
from residency.core.namespaces import is_on_device, xp
from residency.core.pieces import Box, chunk_of
from residency.core.spec import HostArray
from residency.core.trees import leaves
from residency.introspection.state import State
from residency.ir.calls import Body
from residency.ir.nodes import SplitRule

_WAYS = {"before", "after"}
#: So many elements of a result should lie at the pieces' ends, since one can agree by chance.
_ENOUGH_ELEMENTS = 128
#: How many chunks may wait for a neighbour. On the CPU, they end in any order.
_MOST_HELD = {"cpu": 256, "gpu": 1}
#: How often a check is tried on other data, if the kernel raises on the pieces.
_MOST_RETRIES = 4

_Held = tuple[range, Window]
"""A chunk's range, and all of it or the start of a blank one, on the host."""

_Evidence = frozenset[str]
"""Which of a window's inputs and results vary along the axis."""
#: Part of it, unless the window is only the rim of data that begins or ends blank.
_FILLED = "filled"
_Tokens = dict[tuple[str, str], object]

#: By kind of call: the tokens of the captured state, and the evidence on which it was checked.
_checked: Cache[object, tuple[_Tokens, set[_Evidence]]] = Cache(4096)
#: How a kernel may refuse a piece that is shorter than any chunk.
_TOO_SHORT = (AssertionError, IndexError, TypeError, ValueError)


class _Candidate(NamedTuple):
    """A window, and how it can be checked."""

    window: Window
    ways: set[str]
    """The sides of a cut whose data it can show to be enough."""
    pieces: Callable[[set[str]], Sequence[range]]
    known: dict[range, Any]


def seam_check(body: Body, rule: SplitRule, side: Side) -> SeamCheck | None:
    """None if the kernel needs no check, or has passed one for this kind of call."""
    if (kernel := body.opaque) is None:
        return None
    across = tuple(
        (value.spec.dtype, *(n for at, n in enumerate(value.spec.shape) if at != axis))
        for value, axis in zip(body.arguments.values, rule.inputs, strict=True)
    )
    kind = (kernel.token, side, rule.inputs, rule.index_map, across, plain_arguments(body))
    check = SeamCheck(Trial(body, rule, side), kind, body.state(contents=False))
    return None if check.full in check.earlier else check


class SeamCheck:
    """The check of one kernel call. It is shown each chunk, from any thread."""

    def __init__(self, trial: Trial, kind: object, state: State) -> None:
        rule = trial.rule
        self._inputs = [
            (f"input {at}", at, axis) for at, axis in enumerate(rule.inputs) if axis is not None
        ]
        results = len(rule.outputs) if rule.combine == "place" else 1
        names = (name for name, _, _ in self._inputs)
        self.full = frozenset([*names, *(f"result {at}" for at in range(results)), _FILLED])
        """The evidence for a pass."""
        self._trial, self._rule, self._kind, self._state = trial, trial.rule, kind, state
        self._lock = threading.Lock()
        self._unclaimed, self._unproven = set(_WAYS), set(_WAYS)
        self._retries = 0
        self._held: deque[_Held] = deque(maxlen=_MOST_HELD[trial.side])
        self._reserve: tuple[_Evidence, _Candidate] | None = None
        """The best candidate that cannot pass. It is checked if no better one comes."""

    @property
    def earlier(self) -> set[_Evidence]:
        """The evidence on which this kind of call has been checked, by now."""
        state, (tokens, checked) = self._state, _checked.get(self._kind, ({}, set()))
        holds = all(key in state and state[key].token == token for key, token in tokens.items())
        return checked if holds else set()

    @property
    def is_pending(self) -> bool:
        return bool(self._unclaimed)

    def guarded(self, inputs: Sequence[Any], at_risk: Sequence[bool]) -> Sequence[Any]:
        """On the device, a trial copies only what it cuts, and the body may write to the rest."""
        if not (self.is_pending and self._trial.side == "gpu"):
            return inputs
        triples = zip(inputs, at_risk, self._rule.inputs, strict=True)
        return [x.copy() if risk and axis is None else x for x, risk, axis in triples]

    def observe(
        self,
        start: int,
        inputs: Sequence[Any],
        result: Any,
        line: Box = (),
        body: Body | None = None,
    ) -> None:
        """Raise if the chunk that starts there shows the declaration to be false.

        Tiles are neighbours only in the same `line`. A scan gives the `body` that has its state.
        """
        if not self.is_pending or self.full in self.earlier:  # As in an earlier turn of a loop.
            return
        self._trial = trial = replace(self._trial, library=xp(inputs[0]))
        span, window = range(start, start + trial.length_of(inputs)), Window(inputs, result, line)
        with unaudited():
            if body is not None:
                self._check_scan(replace(trial, body=body), window)
                return
            if len(span) < trial.shortest + self._rule.index_map.take:
                self._consider_across(span, window)
                return
            self._consider_inside(window, changes := self._changes(inputs))
            if (
                len(changes) < len(self._inputs) and not self._rule.index_map.halo
            ):  # It may step at a seam.
                self._consider_across(
                    span, Window(trial.part(inputs, range(trial.shortest)), None, line)
                )

    def finish(self) -> None:
        """After the last chunk."""
        with unaudited():
            reserve, self._reserve = self._reserve, None
            # Blank data is never remembered: other blank data may fail.
            is_new = reserve and not any(reserve[0] and reserve[0] <= x for x in self.earlier)
            if reserve and is_new and self._check(reserve[1]) == _WAYS and reserve[0]:
                self._remember(reserve[0])
        self._held.clear()

    def _check_scan(self, trial: Trial, window: Window) -> None:
        """Chunks come in order, and blank ones are passed over."""
        changes = self._changes(window.inputs)
        if len(changes) == len(self._inputs) and self._filled(window.inputs, changes):
            self._unclaimed = set()
            if fault := trial.scan_fault(window, _spread(_common(changes.values(), 0), 3)):
                raise DeclarationError(explained(trial, fault, window))
            self._remember(self.full)

    def _consider_inside(self, window: Window, varying: dict[str, HostArray]) -> None:
        trial, take = self._trial, self._rule.index_map.take
        shortest, length = trial.shortest, trial.length_of(window.inputs)
        changes = np.array([shortest, (length - shortest) // take * take])
        filled = self._filled(window.inputs, varying)
        if varying:
            varying = varying | self._result_changes(window.result, _common(varying.values(), 0))
            changes = _common(varying.values(), self._rule.index_map.halo + take - 1)
        evidence = filled.union(varying)
        if self._rule.combine != "place":
            tiles = trial.tiles(length, [take, length // 5, *_spread(changes, 1), length * 3 // 4])
            self._consider(_Candidate(window, _WAYS, lambda _: tiles, {}), evidence)
            return
        starts, stops = -(-changes // take) * take, changes // take * take
        starts, stops = starts[starts <= length - shortest], stops[stops >= shortest][::-1]
        width = max(x.size for x in leaves(window.result)) // length
        count = max(min(_ENOUGH_ELEMENTS // max(width, 1) + 3, length // (4 * shortest + 32)), 1)

        def pieces(ways: set[str]) -> list[range]:
            chosen = _spread(starts, count * ("before" in ways))
            return trial.pieces(length, chosen, _spread(stops, count * ("after" in ways)))

        ways = {way for way, places in [("before", starts), ("after", stops)] if places.size}
        self._consider(_Candidate(window, ways, pieces, {}), evidence)

    def _consider_across(self, span: range, window: Window) -> None:
        """Consider this chunk joined to any neighbour that is held, and hold it for the others."""
        own = span, self._kept(window)
        with self._lock:
            in_line = (held for held in self._held if held[1].line == window.line)
            neighbours = [held for held in in_line if self._are_neighbours(held[0], span)]
            self._held.append(own)
        for neighbour in neighbours:
            self._consider_pair(*sorted((neighbour, own), key=lambda held: held[0].start))

    def _consider_pair(self, left: _Held, right: _Held) -> None:
        one, other, axes = left[1], right[1], self._rule.inputs
        first, second = (self._trial.length_of(each.inputs) for each in (one, other))
        are_whole = (first, second) == (len(left[0]), len(right[0]))
        overlap = left[0].stop - right[0].start if are_whole else 0
        rest = range(overlap, second)
        joined = [
            b if axis is None else np.concatenate([a, chunk_of(b, axis, rest)], axis)
            for a, b, axis in zip(one.inputs, other.inputs, axes, strict=True)
        ]
        evidence = self._filled(joined, varying := self._changes(joined)).union(varying)
        if evidence and are_whole and one.result is not None and other.result is not None:
            pairs = zip(leaves(one.result), leaves(other.result), strict=False)
            differing = (at for at, pair in enumerate(pairs) if not np.array_equal(*pair))
            is_placed = self._rule.combine == "place"
            evidence |= {f"result {at * is_placed}" for at in differing}
        spans = [range(first), range(first - overlap, first + len(rest))]
        known = dict(zip(spans, (one.result, other.result), strict=True))
        self._consider(_Candidate(Window(joined), _WAYS, lambda _: spans, known), evidence)

    def _kept(self, window: Window) -> Window:
        """With a copy on the host of all that lasts no longer than its chunk."""
        pairs = zip(window.inputs, self._rule.inputs, strict=True)
        inputs = [x if axis is None else on_host(x) for x, axis in pairs]
        return Window(inputs, on_host(window.result), window.line)

    def _are_neighbours(self, one: range, other: range) -> bool:
        first, second = sorted((one, other), key=lambda span: span.start)
        if self._rule.combine != "place":
            return first.stop - second.start == self._rule.index_map.halo
        return first.start < second.start <= first.stop < second.stop

    def _changes(self, inputs: Sequence[Any]) -> dict[str, HostArray]:
        """For each input that varies, the slices that differ from the one before."""
        found = {name: _changes_in(inputs[at], axis) for name, at, axis in self._inputs}
        return {name: changes for name, changes in found.items() if changes.size}

    def _filled(self, inputs: Sequence[Any], varying: dict[str, HostArray]) -> _Evidence:
        for name, at, axis in self._inputs:
            if name in varying and varying[name].size <= self._trial.shortest:
                x, length = inputs[at], inputs[at].shape[axis]
                ends = (on_host(chunk_of(x, axis, range(n, n + 1))) for n in (0, length - 1))
                if not all((end.astype(bool) & (end == end)).any() for end in ends):
                    return frozenset()
        return frozenset([_FILLED] if varying else [])

    def _result_changes(self, result: Any, changes: HostArray) -> dict[str, HostArray]:
        rule, index_map = self._rule, self._rule.index_map
        if rule.combine != "place":
            return {"result 0": changes} if any(map(_has_content, leaves(result))) else {}
        found = (
            _changes_in(x, axis or 0) for x, axis in zip(leaves(result), rule.outputs, strict=True)
        )
        return {
            f"result {at}": x * index_map.take // index_map.give
            for at, x in enumerate(found)
            if x.size
        }

    def _consider(self, candidate: _Candidate, evidence: _Evidence) -> None:
        if evidence == self.full:
            proven = self._check(candidate)
            with self._lock:
                self._unproven -= proven
                if proven and not self._unproven:
                    self._remember(evidence)
        elif candidate.ways and not any(evidence and evidence <= each for each in self.earlier):
            with self._lock:
                if self._reserve is None or len(evidence) > len(self._reserve[0]):
                    self._reserve = (
                        evidence,
                        candidate._replace(window=self._kept(candidate.window)),
                    )

    def _check(self, candidate: _Candidate) -> set[str]:
        """Check those of its ways that no other chunk has taken, and give them."""
        with self._lock:
            ways = candidate.ways & self._unclaimed
            self._unclaimed -= ways
        if not ways:
            return ways
        trial, window, kernel = self._trial, candidate.window, self._trial.body.opaque
        try:
            try:
                fault = trial.fault(window, candidate.pieces(ways), candidate.known)
            except MemoryError:
                if not (trial.side == "gpu" and kernel and kernel.runs_on_cpu_too):
                    raise
                trial = replace(trial, side="cpu", library=np)
                window = Window(on_host(list(window.inputs)))
                fault = trial.fault(window, candidate.pieces(ways), {})
            except _TOO_SHORT:
                fault = trial.fault(window, trial.halves(trial.length_of(window.inputs)), {})
        except _TOO_SHORT:
            with self._lock:
                self._retries += 1
                self._unclaimed |= ways if self._retries <= _MOST_RETRIES else set()
            return set()
        if fault:
            raise DeclarationError(explained(trial, fault, window))
        return ways

    def _remember(self, evidence: _Evidence) -> None:
        """What the kernel itself has changed meanwhile is no part of the kind of call."""
        then, now = self._state, self._trial.body.state(contents=False)
        same = (key for key in then if key in now and now[key].token == then[key].token)
        _checked[self._kind] = {key: then[key].token for key in same}, {*self.earlier, evidence}


def _common(changes: Iterable[HostArray], distance: int) -> HostArray:
    """Those of the first that lie so near to one of each of the others, as far as any do."""
    common, *others = changes
    for other in others:
        nearest = other[np.searchsorted(other, common - distance).clip(max=other.size - 1)]
        near = common[abs(nearest - common) <= distance]
        common = near if near.size else np.union1d(common, other)
    return common


def _changes_in(x: Any, axis: int) -> HostArray:
    """NaN is like NaN."""
    length, others = x.shape[axis], tuple(at for at in range(x.ndim) if at != axis)
    earlier, later = chunk_of(x, axis, range(length - 1)), chunk_of(x, axis, range(1, length))
    try:
        differs = earlier != later
        if x.dtype.kind in "fcmM":
            differs &= (earlier == earlier) | (later == later)
        return np.flatnonzero(on_host(differs.any(axis=others) if others else differs)) + 1
    except MemoryError:
        if not is_on_device(x):
            raise
        return _changes_in(on_host(x), axis)


def _has_content(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic) or is_on_device(leaf):
        return bool(leaf.any())
    return bool(leaf) if isinstance(leaf, int | float | set | dict) else True


def _spread(places: HostArray, count: int) -> list[int]:
    """So many of the places, evenly spread, in rising order."""
    return sorted({int(places[(2 * n + 1) * places.size // (2 * count)]) for n in range(count)})
