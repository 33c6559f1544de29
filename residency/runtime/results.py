"""Holding each result to the plan. Where the plan only guessed, the real result's spec is noted."""

from __future__ import annotations

import threading
from numbers import Number
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.errors import KernelError
from residency.core.pieces import Box, chunk_of
from residency.core.spec import Spec, conforms, resized
from residency.core.trees import attributes_of, leaves, map_leaves
from residency.ir.calls import Body
from residency.ir.nodes import Operation
from residency.ir.samples import as_tuple, shaped_like
from residency.planner.schedule import Access, Instruction, Key
from residency.planner.windows import ChunkWindows
from residency.runtime.sides import HOST, Arrays
from residency.runtime.store import Store
from residency.trace.inputs import looks_like_array
from residency.trace.outcome import Observed, Piece

_WHOLE = range(0)


class MismatchError(KernelError):
    """A result is not what the plan expected of its operation."""


class ResultCheck:
    def __init__(self, arrays: Arrays, store: Store) -> None:
        self.observed: dict[int, Observed] = {}
        """What was guessed wrongly. Unless they were joined, its arrays are in the store."""
        self._arrays, self._store = arrays, store
        self._lock = threading.Lock()
        self._joined: dict[Operation, Spec | tuple[Spec, ...]] = {}

    def accept(
        self,
        instruction: Instruction,
        result: Any,
        layout: ChunkWindows | None = None,
        window: Box = (),
        *,
        is_state: bool = False,
    ) -> dict[Key, Any]:
        """The outputs of one call, or of all chunks merged; none if they differ from a guess."""
        operation, planned = instruction.operation, instruction.outputs
        if instruction.scans:
            planned = tuple(access for access in planned if bool(access.axes) != is_state)
        if len(planned) == 1 and not instruction.joins:  # The usual case, without the rest's cost.
            access, array = planned[0], self._arrays.own(result)
            box = layout.held(access) if layout and access.axes else ()
            if array is not None and _has_spec(array, access, box):
                return {access.key: array}
        traits = operation.traits
        is_unpacked = traits.guessed and len(planned) > 1
        if is_unpacked and looks_like_array(result) and result.shape[:1] == (len(planned),):
            result = tuple(result[row] for row in range(len(planned)))
        items = result if isinstance(result, tuple | list) else [result]
        boxes = [layout.held(access) if layout else () for access in planned]
        # A guess of one array is also wrong if that array comes in a tuple.
        wrapped = traits.guessed and items is result and len(items) == 1
        outputs: list[Any] = [None]
        if len(items) == len(planned) and not wrapped:
            outputs = [
                self._own(*pair, traits.guessed) for pair in zip(items, planned, strict=True)
            ]
        if all(output is not None for output in outputs):
            if instruction.joins:
                as_planned = self._join(instruction, result, outputs)
            else:
                outputs = list(
                    map(self._arrays.own, _without_surplus(instruction, outputs, boxes, window))
                )
                as_planned = all(map(_has_spec, outputs, planned, boxes))
            if as_planned:
                return {access.key: x for access, x in zip(planned, outputs, strict=True)}
            if traits.dynamic and not instruction.joins and self._conforming(operation, outputs):
                return self._record(operation, shaped_like(result, outputs))
        if traits.guessed:
            return self._record(operation, result)
        expected = [access.spec(box) for access, box in zip(planned, boxes, strict=True)]
        expected = list(self._store.bodies[operation.id].declared or expected)
        raise self._mismatch(instruction, result, expected, window)

    def note_strides(self, operation: Operation, result: Any, *, is_merged: bool = False) -> None:
        """Of each of a kernel's results, those of the longest piece are kept."""
        if not operation.traits.is_kernel or operation.traits.terms:
            return
        with self._lock:
            pieces = self._store.pieces.setdefault(operation.id, {})
            for at, x in enumerate(filter(looks_like_array, leaves(result))):
                if (old := pieces.get((at, is_merged))) is None or old.shape < x.shape:
                    pieces[at, is_merged] = Piece.of(x)

    def close(self) -> None:
        """Note the lengths that ragged results came to."""
        for operation, joined in self._joined.items():
            specs = as_tuple(joined)
            if not self._conforming(operation, specs):
                raise MismatchError(
                    f"The pieces from {operation.name} ({operation.source}) come to "
                    f"{describe(joined)}, which is not what its returns says.\n"
                    "Write None for the length along the cut axis."
                )
            if specs != tuple(value.spec for value in operation.outputs):
                self.observed[operation.id] = Observed(joined)

    def _own(self, item: Any, access: Access, guessed: bool) -> Any:
        """An item as an array of this side, or None. A number may stand for a declared one."""
        spec, array = access.value.spec, self._arrays.own(item)
        is_scalar = not guessed and not spec.shape and isinstance(item, Number | np.generic)
        if array is None and is_scalar and np.result_type(item, spec.dtype) == spec.dtype:
            return self._arrays.from_scalar(item, spec)
        return array

    def _conforming(self, operation: Operation, arrays: Any) -> bool:
        return all(map(conforms, map(Spec.of, arrays), self._store.bodies[operation.id].declared))

    def _join(self, instruction: Instruction, result: Any, pieces: list[Any]) -> bool:
        """Add pieces to the running total, if they fit the declaration and the earlier ones."""
        operation, totals = instruction.operation, []
        declared = self._store.bodies[operation.id].declared
        with self._lock:
            so_far = as_tuple(self._joined.get(operation, declared))
            for piece, access, total in zip(pieces, instruction.outputs, so_far, strict=True):
                axis = access.axis
                assert axis is not None
                if piece.ndim != total.ndim:
                    return False
                spec, length = Spec.of(piece), piece.shape[axis]
                if not conforms(spec, resized(total, axis, length)):
                    return False
                before = total.shape[axis] if operation in self._joined else 0
                totals.append(resized(spec, axis, before + length))
            self._joined[operation] = shaped_like(result, totals)
        return True

    def _record(self, operation: Operation, result: Any) -> dict[Key, Any]:
        arrays, store = self._arrays, self._store
        found: list[tuple[Side, Any]] = []

        def spec_of(leaf: Any) -> Any:
            owners = [arrays] if isinstance(leaf, np.generic) else [arrays, HOST]
            for owner in owners:
                if (array := owner.own(leaf)) is not None:
                    found.append((owner.side, array))
                    return Spec.of(array)
            if arrays.side == "gpu" and any(
                arrays.own(part) is not None for part in attributes_of(leaf)
            ):
                raise KernelError(
                    f"{operation.name} ({operation.source}) returned a {type(leaf).__name__} that "
                    "holds device arrays, which cannot be downloaded from there.\n"
                    'Return them in a tuple, named tuple or dict, or declare it with where="cpu".'
                )
            return leaf

        self.observed[operation.id] = Observed(map_leaves(spec_of, result))
        for at, (side, array) in enumerate(found):
            (store.host if side == "cpu" else store.buffers.whole)[operation.id, at] = array
        return {}

    def _mismatch(
        self, instruction: Instruction, result: Any, expected: list[Spec], window: Box
    ) -> KernelError:
        operation, arrays = instruction.operation, self._arrays
        items = result if isinstance(result, tuple | list) else [result]
        strangers = [item for item in items if looks_like_array(item) and arrays.own(item) is None]
        if strangers:
            kind = f"{type(strangers[0]).__module__}.{type(strangers[0]).__name__}"
            fix = (
                f"It is a {kind}, and a kernel must return plain arrays of the side that it runs "
                'on. Make them with rs.xp(x), fill any mask, or declare it with where="cpu".'
            )
        elif instruction.joins:
            fix = "Pieces may differ in length along the cut axis only. Check returns and split."
        else:
            fix = (
                "A result's shape and dtype must follow from those of the inputs, on both sides. "
                "Check returns, stride and trim, write split={from: to} for an axis that moves, or "
                "fix the dtype with astype. For a length that depends on the data, put None in "
                "returns."
            )
        where = place(instruction, window, arrays.side, self._store.bodies[operation.id])
        return MismatchError(
            f"{operation.name} ({operation.source}) returned {describe(result)} "
            f"{where}, where the plan expects "
            f"{describe(expected if len(expected) > 1 else expected[0])}.\n{fix}"
        )


def describe(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(describe, result))})"
    if looks_like_array(result):
        return f"{result.dtype}[{','.join(map(str, result.shape))}]"
    return "None" if result is None else f"a {type(result).__name__}"


def place(instruction: Instruction, window: Box, side: Side, body: Body) -> str:
    chunked = [access for access in instruction.inputs if access.axes]
    axis, slab = body.slab or (None, _WHOLE)
    if chunked and window:
        access = max(chunked, key=lambda access: access.value.spec.ndim)
        sides = [
            f"{each.start + start}:{each.stop + start} along axis {own}"
            for own, each in zip(access.axes, window, strict=False)
            if own is not None
            for start in [slab.start * (own == axis)]
        ]
        return f"on the {side.upper()}, on chunk {' and '.join(sides)} of {access.value.name}"
    if slab:
        return f"on the {side.upper()}, on chunk {slab.start}:{slab.stop} along axis {axis}"
    return f"on the {side.upper()}, {'from its chunks merged' if chunked else 'on whole arrays'}"


def _has_spec(array: Any, access: Access, box: Box) -> bool:
    return bool(array.shape == access.shape(box) and array.dtype == access.value.spec.dtype)


def _without_surplus(
    instruction: Instruction, outputs: list[Any], boxes: list[Box], window: Box
) -> list[Any]:
    """A kernel that drops its own halo may give more than was asked of it, but for the end."""
    for dim, (rule, side) in enumerate(zip(instruction.rules, window, strict=False)):
        if rule and not rule.index_map.trim and rule.combine == "place" and side.stop < rule.length:
            outputs = [
                chunk_of(x, a.along(dim), range(len(box[dim])))
                if x.ndim == a.value.spec.ndim
                else x
                for x, a, box in zip(outputs, instruction.outputs, boxes, strict=True)
            ]
    return outputs
