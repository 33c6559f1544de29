"""The split rule: which axes of a call may be cut, and how its arrays line up along them.

Kernels and NumPy's own operations share it. Axes number the highest-rank argument that may be
cut. Other arguments line up from the right, and arrive uncut where they lack the axis or have
length 1 there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from residency.core.errors import KernelError, OptionError, PlanError
from residency.core.spec import Spec
from residency.core.units import rounded_up
from residency.ir.nodes import ONE_TO_ONE, Combine, IndexMap, SplitRule, Value

SplitOption = bool | int | Sequence[int] | Mapping[int, int] | None
Follows = tuple[int | None, ...] | None
"""The call's axis that each axis of an input follows. None if it lines up from the right."""


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis that a call permits cutting."""

    number: int
    rank: int
    length: int
    inputs: tuple[int | None, ...]
    in_output: tuple[int, int]
    """Where it lies in an output: as declared, and else counted from the other end."""
    index_map: IndexMap = ONE_TO_ONE

    def may_give(self, taken: int, found: int | None) -> bool:
        """Whether `taken` slices may give `found`. An incomplete stride may count or not."""
        index_map = self.index_map
        least, most = taken, taken
        if not index_map.trim:
            least, most = taken - rounded_up(index_map.halo, index_map.take), taken - 1
        if found is None or (not index_map.trim and taken <= index_map.halo):
            return True
        return (
            least // index_map.take * index_map.give
            <= found
            <= -(-most // index_map.take) * index_map.give
        )

    def rule(
        self, outputs: Sequence[int | None], span: int, combine: Combine = "place"
    ) -> list[SplitRule]:
        """Its cut, unless it is too short to have one."""
        shortest = 1 if self.index_map.trim else self.index_map.halo + self.index_map.take
        sees_all = (
            self.index_map.trim and min(self.index_map.before, self.index_map.after) >= self.length
        )
        if self.length <= shortest or span < 1 or sees_all:
            return []
        return [SplitRule(self.length, self.inputs, tuple(outputs), span, self.index_map, combine)]


def fitting_places(
    output: Spec, axes: Sequence[Axis], lengths: Sequence[int]
) -> list[tuple[int, ...]]:
    """Each way that the axes may lie in an output of a call that had `lengths` along them."""
    ways: list[tuple[int, ...]] = []
    for way in zip(*(axis.in_output for axis in axes), strict=True):
        if all(-output.ndim <= place < output.ndim for place in way):
            places = tuple(place % output.ndim for place in way)
            found = map(Axis.may_give, axes, lengths, [output.shape[place] for place in places])
            if all(found) and len(set(places)) == len(places) and places not in ways:
                ways.append(places)
    return ways


def locate(
    kernel: str, outputs: Sequence[Spec], axes: Sequence[Axis], lengths: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """Each axis's place in each output of a call that had `lengths` along those axes."""
    by_output = []
    for output in outputs if axes else ():
        if not (ways := fitting_places(output, axes, lengths)):
            pairs = zip(axes, lengths, strict=True)
            given = ", ".join(f"length {length} along axis {axis.number}" for axis, length in pairs)
            raise KernelError(
                f"{kernel} does not keep the axes in its split: for {given}, it returns {output}.\n"
                f"{_advice(axes)}"
            )
        by_output.append(ways[0])
    return tuple(zip(*by_output, strict=True))


def _advice(axes: Sequence[Axis]) -> str:
    if any(not axis.index_map.trim for axis in axes):
        return (
            "With trim=False, the result is shorter than the input by the halo. Make halo add up "
            "to what the kernel drops, or remove trim=False if it drops nothing."
        )
    return (
        "A kernel that is cut gives one result slice for each input slice, or for each stride. If "
        "the axis moves, write split={its place in the input: its place in the result}. If its "
        "length changes, declare stride=, halo= with trim=False, reduce=, or returns= with None "
        "for a length that depends on the data. Or leave the axis out of split."
    )


def placed_rules(
    axes: Sequence[Axis], places: Sequence[tuple[int, ...]], outputs: Sequence[Spec]
) -> tuple[SplitRule, ...]:
    """The cuts for `axes`, given each one's place in every output."""
    rules: list[SplitRule] = []
    for axis, place in zip(axes, places, strict=True):
        spans = {spec.shape[at] for spec, at in zip(outputs, place, strict=True)}
        rules += axis.rule(place, spans.pop()) if len(spans) == 1 else []
    return tuple(rules)


def merged_rules(axes: Sequence[Axis], outputs: int) -> tuple[SplitRule, ...]:
    """The cuts of a call whose chunks give partial results."""
    spans = ((axis, axis.length - axis.index_map.halo) for axis in axes)
    return tuple(
        rule for axis, span in spans for rule in axis.rule([None] * outputs, span, "merge")
    )


def joined_rules(
    kernel: str, axes: Sequence[Axis], outputs: Sequence[Spec]
) -> tuple[SplitRule, ...]:
    """The cuts of a call with results of unknown length.

    Where several axes run into one of the result, only the outermost keeps the order of the
    elements. A halo cannot be trimmed from a piece of unknown length.
    """
    fitting = [a for a in axes if all(fitting_places(spec, [a], [a.length]) for spec in outputs)]
    rules: list[SplitRule] = []
    taken: set[tuple[int, int]] = set()
    for axis in fitting or axes:
        (place,) = locate(kernel, outputs, [axis], [axis.length])
        if taken.isdisjoint(enumerate(place)) and not (axis.index_map.halo and axis.index_map.trim):
            rules += axis.rule(place, axis.length - axis.index_map.halo, "join")
        taken.update(enumerate(place))
    return tuple(rules)


@dataclass(frozen=True, slots=True)
class Split:
    axes: Literal["any"] | tuple[tuple[int, int | None], ...]
    """Each input axis, with the output axis that it becomes where that was declared."""

    @classmethod
    def parse(cls, kernel: str, option: Any) -> Split:
        if option is True:
            return cls("any")
        if option is None or option is False:
            return cls(())
        if isinstance(option, Mapping):
            if all(map(is_whole_number, [*option, *option.values()])):
                return cls(tuple((int(axis), int(to)) for axis, to in option.items()))
        elif all(
            map(is_whole_number, listed := option if isinstance(option, Sequence) else [option])
        ):
            return cls(tuple((int(axis), None) for axis in listed))
        raise OptionError(
            f"{kernel} has split={option!r}, which names no axes.\n"
            "Give True (any axis), an axis such as 0, a tuple such as (0, 1), or a dict from "
            "input axis to output axis such as {1: 0}."
        )

    def align(
        self, kernel: str, inputs: Sequence[Value], follows: Sequence[Follows] = ()
    ) -> list[Axis]:
        """The axes that this call may be cut along."""
        pairs = list(zip(inputs, follows or [None] * len(inputs), strict=True))
        named = [a + 1 if a >= 0 else -a for own in follows for a in own or () if a is not None]
        ranks = [value.spec.ndim for value, own in pairs if own is None]
        rank = max(ranks, default=0) or max(named, default=0)
        if max(named, default=0) > rank:
            raise PlanError(
                f"{kernel}'s along names an axis that its other arguments lack: they have {rank}.\n"
                "Axes number the highest-rank argument outside whole and along."
            )
        declared = [(axis, None) for axis in range(rank)] if self.axes == "any" else self.axes
        axes: list[Axis] = []
        for axis, moved in declared:
            if not -rank <= axis < rank:
                raise PlanError(
                    f"{kernel} may be cut along axis {axis}, but the arguments that may be cut "
                    f"have at most {rank} axes.\nCorrect split, or pass an array with that axis."
                )
            number = axis % rank
            if any(number == other.number for other in axes):
                raise PlanError(f"{kernel}'s split names axis {number} twice. Name it once.")
            places = [_place(kernel, value, own, number, rank) for value, own in pairs]
            length, places = _line_up(kernel, number, inputs, places)
            either = (axis, number - rank if axis >= 0 else number)
            in_output = either if moved is None else (moved, moved)
            axes.append(Axis(number, rank, length, tuple(places), in_output))
        return sorted(axes, key=lambda axis: axis.number)


ELEMENTWISE = Split("any")


def is_whole_number(item: Any) -> bool:
    return type(item) is int or (isinstance(item, Integral) and not isinstance(item, bool))


def _place(kernel: str, value: Value, follows: Follows, number: int, rank: int) -> int | None:
    """Where an axis of the call lies in one input."""
    if follows is None:
        return place if (place := number - rank + value.spec.ndim) >= 0 else None
    found = [at for at, axis in enumerate(follows) if axis is not None and axis % rank == number]
    if len(found) > 1:
        raise PlanError(f"{kernel}'s along names axis {number} twice for {value.name}.")
    return found[0] if found else None


def _line_up(
    kernel: str, number: int, inputs: Sequence[Value], places: list[int | None]
) -> tuple[int, list[int | None]]:
    """The common length of an axis, and its place in each input that is cut along it."""
    lengths = [
        1 if place is None else value.spec.shape[place]
        for value, place in zip(inputs, places, strict=True)
    ]
    holders = {length: value for length, value in zip(lengths, inputs, strict=True) if length != 1}
    if len(holders) > 1:
        found = " and ".join(f"{value.name} is {value.spec}" for value in holders.values())
        raise PlanError(
            f"{kernel} needs equal lengths along axis {number}, but {found}.\n"
            "Arrays line up from the right, as in broadcasting. Correct the shapes. For a kernel's "
            "argument that should never be cut, name its parameter in whole=; for one that lines "
            "up in another way, use along=."
        )
    chunked = [
        None if length == 1 else place for place, length in zip(places, lengths, strict=True)
    ]
    return next(iter(holders), 1), chunked
