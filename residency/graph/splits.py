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
    in_output: tuple[int, ...]
    """Where it may lie in an output, likeliest first. Negatives count from the right."""

    def locate(self, kernel: str, output: Spec, length: int) -> int:
        """This axis in an output of a call whose inputs had `length` along it."""
        for place in self.in_output:
            if -output.ndim <= place < output.ndim and output.shape[place] == length:
                return place % output.ndim
        raise KernelError(
            f"{kernel} may be cut along axis {self.number}, but for length {length} there it "
            f"returns {output}, whose axis {self.in_output[0]} does not have that length.\n"
            "A kernel that is cut gives one result slice for each input slice. If the axis moves, "
            f"write split={{{self.number}: its place in the result}}. If the kernel reduces or "
            "resizes that axis, leave it out of split."
        )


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
            axes.append(Axis(number, length, tuple(places), either if moved is None else (moved,)))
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
