"""Views, joins, gathers and short reductions as scalar graphs: each only rewrites an index.

Lengths and most offsets become the kernel's arguments, so that new ones compile nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from residency.codegen.scalar_graph import INDEX, kind_of
from residency.codegen.scalar_tracer import ScalarExpr, Shape, Tape

#: A shift up to this is part of the source, so that neighbouring outputs can share their loads.
_LARGEST_LITERAL = 8
_BOOL = np.dtype(bool)


def _arithmetic(operation: str) -> Callable[[Position, Any], Position]:
    return lambda self, other: self.apply(operation, other)


class Position:
    """An integer in an index. A Python integer beside it is a literal in the source."""

    def __init__(self, tape: Tape, operation: str, operands: Any = (), detail: Any = None) -> None:
        tape.is_indexed = True
        self.tape, self.node = tape, tape.add(operation, tuple(operands), INDEX, detail)

    def apply(self, operation: str, other: Position | int) -> Position:
        return Position(self.tape, operation, (self.node, _node(self.tape, other)))

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("multiply")
    __floordiv__, __mod__ = _arithmetic("floor_divide"), _arithmetic("remainder")
    """Of positions that are not negative."""

    def __lt__(self, other: Position | int) -> ScalarExpr:
        node = self.tape.add("less", (self.node, _node(self.tape, other)), kind_of(_BOOL))
        return ScalarExpr(self.tape, node, _BOOL, ())

    def __ge__(self, other: Position | int) -> Any:
        return ~(self < other)

    def astype(self, dtype: np.dtype[Any]) -> ScalarExpr:
        return ScalarExpr(self.tape, self.tape.add("cast", (self.node,), kind_of(dtype)), dtype, ())


Positions = Sequence[Position | int]


def _node(tape: Tape, position: Position | int) -> int:
    is_literal = not isinstance(position, Position)
    return Position(tape, "constant", (), int(position)).node if is_literal else position.node  # type: ignore[arg-type,union-attr]


def argument(tape: Tape, number: int) -> Position:
    tape.scalars.append(int(number))
    return Position(tape, "scalar", (), len(tape.scalars) - 1)


def as_position(x: ScalarExpr) -> Position:
    """For integers that are known to be in range."""
    return Position(x._tape, "unchecked", (x._tape.node(x, x.dtype),))


def _shifted(position: Any, tape: Tape, by: int) -> Any:
    if not by:
        return position
    return position + (by if abs(by) <= _LARGEST_LITERAL else argument(tape, by))


def positions(tape: Tape, shape: Shape) -> list[Any]:
    """The index of a value of this shape. On an axis that is broadcast, it stays 0."""
    return [
        Position(tape, "position", (), at - len(shape)) if n != 1 else 0
        for at, n in enumerate(shape)
    ]


def at(x: ScalarExpr, index: Positions, shape: Shape) -> ScalarExpr:
    """The value of this shape whose elements are those of `x` at the index."""
    tape, index = x._tape, [*[0] * len(x._shape), *index][len(index) :]
    operands = (tape.node(x, x.dtype), *(_node(tape, each) for each in index))
    tape.is_indexed = True
    return ScalarExpr(tape, tape.add("at", operands, kind_of(x.dtype)), x.dtype, tuple(shape))


def shaped(x: ScalarExpr, shape: Shape) -> ScalarExpr:
    x._tape.is_indexed = True
    return ScalarExpr(x._tape, x._tape.node(x, x.dtype), x.dtype, tuple(shape))


def guarded(condition: ScalarExpr, x: ScalarExpr) -> ScalarExpr:
    tape = x._tape
    operands = tape.node(condition, _BOOL), tape.node(x, x.dtype)
    return ScalarExpr(tape, tape.add("guarded", operands, kind_of(x.dtype)), x.dtype, x._shape)


def filled(tape: Tape, value: Any, shape: Shape = ()) -> ScalarExpr:
    """From one of NumPy's scalars."""
    return shaped(ScalarExpr(tape, tape.node(value, value.dtype), value.dtype, ()), shape)


def viewed(view: Callable[[Any], Any], x: ScalarExpr) -> ScalarExpr:
    """Any of NumPy's views that only sets strides. Those show how it moves along each axis."""
    tape, index, own = x._tape, list[Any](), None
    for axis, length in enumerate(x._shape or (1,)):
        strides = [int(each == axis) for each in range(len(x._shape))]
        seen = view(base := as_strided(np.empty(1, np.uint8), x._shape, strides))
        own = own or positions(tape, seen.shape)
        start = seen.__array_interface__["data"][0] - base.__array_interface__["data"][0]
        steps = zip(own, seen.strides, seen.shape, strict=True)
        moves = [p * (s if abs(s) < 2 else argument(tape, s)) for p, s, n in steps if s and n > 1]
        if length == 1 or not moves:  # In a loop, a lone integer differs from turn to turn.
            index.append(0 if length == 1 else argument(tape, start))
        else:
            index.append(_shifted(sum(moves[1:], moves[0]), tape, start))
    return at(x, index, seen.shape)


def regroupings(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same elements in two shapes, without those of length 1."""
    left = [[axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new)]
    groups = []
    while 0 not in old and left[0]:
        axes, sizes = (list[int](), list[int]()), [1, 1]
        while not axes[0] or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            axes[side].append(left[side].pop(0))
            sizes[side] *= (old, new)[side][axes[side][-1]]
        groups.append(axes)
    return groups


def reshaped(lengths: Shape, x: ScalarExpr) -> ScalarExpr:
    tape, shape = x._tape, np.broadcast_to(0, x._shape).reshape(lengths).shape
    own, index = positions(tape, shape), [0] * len(x._shape)
    for old, new in regroupings(x._shape, shape):
        flat = own[new[0]]
        for axis in new[1:]:
            flat = flat * argument(tape, shape[axis]) + own[axis]
        for axis in old[:0:-1]:
            length = argument(tape, x._shape[axis])
            index[axis], flat = flat % length, flat // length
        index[old[0]] = flat
    return at(x, index, shape)


def concatenated(axis: int, *parts: ScalarExpr) -> ScalarExpr:
    tape, shape, start = parts[0]._tape, list(parts[0]._shape), 0
    shape[axis] = sum(part._shape[axis] for part in parts)
    own = positions(tape, tuple(shape))
    result: Any = None
    for part in parts:
        index = own.copy()
        index[axis] = moved = _shifted(own[axis], tape, -start)
        piece, start = at(part, index, tuple(shape)), start + part._shape[axis]
        if len(parts) > 1:
            is_here = (moved >= 0) & (moved < argument(tape, part._shape[axis]))
            piece = guarded(is_here, piece)
        result = piece if result is None else np.where(is_here, piece, result)
    return result  # type: ignore[no-any-return]


def updated(
    region: Sequence[range], axes: Sequence[int | None], base: ScalarExpr, new: Any
) -> ScalarExpr:
    """With `new` in a box. `axes` has the base's axis behind each of the view's, or None."""
    tape, shape = base._tape, base._shape
    index, tests = positions(tape, shape), []
    for axis, (part, length) in enumerate(zip(region, shape, strict=True)):
        if not part:
            return base
        if len(part) < length:
            index[axis] = moved = _shifted(index[axis], tape, -part.start)
            tests += [moved >= 0, moved < argument(tape, len(part))]
    if isinstance(new, ScalarExpr):
        new = at(new, [0 if axis is None else index[axis] for axis in axes], shape)
    else:
        new = filled(tape, new, shape)
    if not tests:
        return new  # type: ignore[no-any-return]
    is_inside = functools.reduce(np.logical_and, tests)
    return np.where(is_inside, guarded(is_inside, new), base)  # type: ignore[return-value]


def gathered(first: int, x: ScalarExpr, *items: Any) -> ScalarExpr:
    """Each item is integers, or a whole axis. In the result, their axes start at `first`."""
    tape, items = x._tape, tuple(item for item in items if not isinstance(item, str))
    common = np.broadcast_shapes(*(item._shape for item in items if type(item) is ScalarExpr))
    kept = [n for item, n in zip(items, x._shape, strict=True) if type(item) is tuple]
    shape = (*kept[:first], *common, *kept[first:])
    own, end, index = positions(tape, shape), first + len(common), []
    others = iter([*own[:first], *own[end:]])
    for item, length in zip(items, x._shape, strict=True):
        if type(item) is tuple:
            index.append(next(others))
            continue
        chosen = at(item, own[first:end], shape) if type(item) is ScalarExpr else np.intp(item)
        operands = tape.node(chosen, chosen.dtype), argument(tape, length).node
        index.append(Position(tape, "checked", operands))
    return at(x, index, shape)


def element(x: ScalarExpr, axes: Sequence[int], keepdims: bool, number: Any) -> ScalarExpr:
    """The value of the other axes, at one of the elements along these, in C order."""
    shape = tuple(
        1 if a in axes else n for a, n in enumerate(x._shape) if keepdims or a not in axes
    )
    index, chosen = positions(x._tape, shape), []
    for axis in axes[:0:-1]:
        chosen.append(number % x._shape[axis])
        number = number // x._shape[axis]
    for axis, position in zip(axes, [number, *reversed(chosen)], strict=False):
        index[axis : axis + keepdims] = [position]
    return at(x, index, shape)


def along_rows(how: str, x: ScalarExpr) -> ScalarExpr:
    """A reduction along the last axis, for a kernel whose result has the shape of `x`."""
    tape = x._tape
    tape.is_indexed = True
    node = tape.add("reduce", (tape.node(x, x.dtype),), kind_of(x.dtype), how)
    return ScalarExpr(tape, node, x.dtype, (*x._shape[:-1], 1))


def reinterpreted(x: ScalarExpr, dtype: Any) -> ScalarExpr:
    node = x._tape.add("bits", (x._tape.node(x, x.dtype),), kind_of(np.dtype(dtype)))
    return ScalarExpr(x._tape, node, np.dtype(dtype), x._shape)


def repeated(
    step: Callable[..., Any], starts: Sequence[Any], turns: range, *, is_unrolled: bool
) -> Sequence[Any]:
    """`step` takes the turn's number and the values so far, which have one shape."""
    if is_unrolled:
        return functools.reduce(lambda values, turn: step(turn, *values), turns, starts)
    tape, shape = starts[0]._tape, starts[0]._shape

    def like(x: Any, operation: str, operands: tuple[int, ...], detail: int) -> ScalarExpr:
        return ScalarExpr(
            tape, tape.add(operation, operands, kind_of(x.dtype), detail), x.dtype, shape
        )

    so_far = [like(x, "position", (), -len(shape) - 2 - at) for at, x in enumerate(starts)]
    results = step(Position(tape, "position", (), -len(shape) - 1), *so_far)
    operands = tuple(tape.node(x, x.dtype) for x in (*starts, *results))
    loop = tape.add("loop", operands, INDEX, (turns, len(shape)))
    return [like(x, "item", (loop,), at) for at, x in enumerate(starts)]


def entry(numbers: Sequence[float], position: Position | int) -> Any:
    """They are part of the source: an upload would queue behind the chunks on the link."""
    if not isinstance(position, Position):
        return np.float64(numbers[position])
    node = position.tape.add("table", (position.node,), "f8", tuple(numbers))
    return ScalarExpr(position.tape, node, np.dtype(np.float64), ())


def ordered(values: Sequence[Any]) -> list[Any]:
    """By Batcher's merge exchange. A NaN reaches every result, and unused ones cost nothing."""
    found = list(values)
    top = bit = 1 << max(math.ceil(math.log2(len(found))) - 1, 0)
    while bit:
        above, wanted, gap = top, 0, bit
        while gap:
            for low in range(len(found) - gap):
                if low & bit == wanted:
                    pair = found[low], found[low + gap]
                    found[low], found[low + gap] = np.minimum(*pair), np.maximum(*pair)
            above, wanted, gap = above // 2, bit, above - bit
        bit //= 2
    return found
