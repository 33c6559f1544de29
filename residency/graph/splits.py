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
from residency.graph.nodes import Cut, Value

SplitOption = bool | int | Sequence[int] | Mapping[int, int] | None


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis that a call permits cutting."""

    number: int
    length: int
    inputs: tuple[int | None, ...]
    in_output: tuple[int, int]
    """Where it lies in an output: as declared, and else counted from the other end."""


def fitting_places(
    output: Spec, axes: Sequence[Axis], lengths: Sequence[int]
) -> list[tuple[int, ...]]:
    """Each way that the axes may lie in an output of a call that had `lengths` along them."""
    ways: list[tuple[int, ...]] = []
    for way in zip(*(axis.in_output for axis in axes), strict=True):
        if all(-output.ndim <= place < output.ndim for place in way):
            places = tuple(place % output.ndim for place in way)
            found = [output.shape[place] for place in places]
            if found == list(lengths) and len(set(places)) == len(places) and places not in ways:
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
                "A kernel that is cut gives one result slice for each input slice. If the axis "
                "moves, write split={its place in the input: its place in the result}. If the "
                "kernel reduces or resizes an axis, leave it out of split."
            )
        by_output.append(ways[0])
    return tuple(zip(*by_output, strict=True))


def cuts_along(axes: Sequence[Axis], places: Sequence[tuple[int, ...]]) -> tuple[Cut, ...]:
    """The cuts for `axes`, given each one's place in every output."""
    pairs = zip(axes, places, strict=True)
    return tuple(Cut(axis.length, axis.inputs, place) for axis, place in pairs if axis.length > 1)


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
            if all(map(_is_axis, [*option, *option.values()])):
                return cls(tuple((int(axis), int(to)) for axis, to in option.items()))
        elif all(map(_is_axis, listed := option if isinstance(option, Sequence) else [option])):
            return cls(tuple((int(axis), None) for axis in listed))
        raise OptionError(
            f"{kernel} has split={option!r}, which names no axes.\n"
            "Give True (any axis), an axis such as 0, a tuple such as (0, 1), or a dict from "
            "input axis to output axis such as {1: 0}."
        )

    def align(self, kernel: str, inputs: Sequence[Value], whole: Sequence[bool]) -> list[Axis]:
        """The axes that this call may be cut along. `whole` marks the inputs that never are."""
        ranks = [0 if keep else value.spec.ndim for value, keep in zip(inputs, whole, strict=True)]
        rank = max(ranks, default=0)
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
            places = [place if (place := number - rank + own) >= 0 else None for own in ranks]
            length, places = _line_up(kernel, number, inputs, places)
            either = (axis, number - rank if axis >= 0 else number)
            in_output = either if moved is None else (moved, moved)
            axes.append(Axis(number, length, tuple(places), in_output))
        return sorted(axes, key=lambda axis: axis.number)


ELEMENTWISE = Split("any")


def _is_axis(item: Any) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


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
            "Arrays line up from the right, as in broadcasting. Correct the shapes, or, for an "
            "argument of a kernel that should never be cut, name its parameter in whole=."
        )
    cut = [None if length == 1 else place for place, length in zip(places, lengths, strict=True)]
    return next(iter(holders), 1), cut
