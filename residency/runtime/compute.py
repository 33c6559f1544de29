"""Passing one chunk through a stage's operations, and holding each result to the plan."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.errors import KernelError
from residency.core.spec import Spec
from residency.core.trees import leaves, map_leaves
from residency.graph.calls import Body
from residency.graph.inputs import looks_like_array
from residency.graph.nodes import Operation
from residency.graph.recording import Fact
from residency.planner.schedule import Access, Instruction, Key, Stage
from residency.runtime.sides import HOST, Arrays
from residency.runtime.store import Store

_ON_THE_HOST = (
    'If it uses a library that works on the host only, declare it with where="cpu". Pass the '
    "NumPy arrays that it needs as arguments, and make new ones with rs.xp(x)."
)
#: Advice for the usual mistakes in a kernel, by a phrase of the error that they cause.
_ADVICE = {
    "read-only": "A kernel must not write to its inputs. Work on a copy: x = x.copy().",
    "Implicit conversion to a NumPy array": _ON_THE_HOST,
    "numpy.ndarray": _ON_THE_HOST,
    "No module named 'cupy'": 'Its GPU body needs CuPy and a real GPU. strategy="cpu" does not.',
}


class MismatchError(KernelError):
    """A result is not what the plan expected of its operation."""


class Surprise(Exception):
    """A guess about a result was wrong. The result stands, and the rest is planned again."""

    def __init__(self, operation: int, fact: Fact, arrays: list[tuple[Side, Any]]) -> None:
        self.operation, self.fact, self.arrays = operation, fact, arrays


def compute_chunk(
    stage: Stage, chunk: range, live: dict[Key, Any], arrays: Arrays, store: Store
) -> None:
    """Run the stage on the inputs in `live`, and leave there what outlives the chunk."""
    for instruction in stage.instructions:
        store.gate.check()
        outputs = _outputs(
            instruction, chunk, _call(instruction, chunk, live, arrays, store), arrays
        )
        live.update(zip([access.key for access in instruction.outputs], outputs, strict=True))
        del outputs
        for access in instruction.frees:
            del live[access.key]


def call_body(body: Body, side: Side, inputs: list[Any]) -> Any:
    """Call an operation. Compiled code often wants a writable buffer only to read it."""
    try:
        return body.call(side, inputs)
    except ValueError as error:
        if "buffer source array is read-only" not in str(error):
            raise
    return body.call(side, [array.copy() for array in inputs])


def add_advice(error: BaseException, side: Side) -> None:
    for phrase, advice in _ADVICE.items():
        if phrase in str(error) and (side == "gpu" or advice is not _ON_THE_HOST):
            error.add_note(advice)
            return


def describe(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(describe, result))})"
    if isinstance(result, Spec):
        return str(result)
    if looks_like_array(result):
        return f"{result.dtype}[{','.join(map(str, result.shape))}]"
    return "None" if result is None else f"a {type(result).__name__}"


def _call(
    instruction: Instruction, chunk: range, live: dict[Key, Any], arrays: Arrays, store: Store
) -> Any:
    operation = instruction.operation
    traits = operation.traits
    inputs = [live[access.key] for access in instruction.inputs]
    if traits.is_kernel:
        pairs = zip(inputs, instruction.at_risk, strict=True)
        inputs = [arrays.guarded(x, at_risk=at_risk) for x, at_risk in pairs]
    try:
        return call_body(store.bodies[operation.id], arrays.side, inputs)
    except Exception as error:
        what = f"kernel {operation.name}" if traits.is_kernel else operation.name
        error.add_note(
            f"Raised in {what} ({operation.source}), {_place(instruction, chunk, arrays)}."
        )
        add_advice(error, arrays.side)
        raise


def _place(instruction: Instruction, chunk: range, arrays: Arrays) -> str:
    cut = [access for access in instruction.inputs if access.axis is not None]
    if not cut:
        return f"on the {arrays.side.upper()}, on whole arrays"
    access = max(cut, key=lambda access: access.value.spec.ndim)
    where = f"chunk {chunk.start}:{chunk.stop} along axis {access.axis} of {access.value.name}"
    return f"on the {arrays.side.upper()}, on {where}"


def _outputs(instruction: Instruction, chunk: range, result: Any, arrays: Arrays) -> list[Any]:
    operation, planned = instruction.operation, instruction.outputs
    items = result if isinstance(result, tuple | list) else [result]
    if len(items) == len(planned):
        outputs = [
            _as_planned(item, access, len(chunk), arrays, guessed=operation.traits.guessed)
            for item, access in zip(items, planned, strict=True)
        ]
        # A guess of one array is also wrong if that array comes in a tuple.
        wrapped = operation.traits.guessed and items is result and len(items) == 1
        if not wrapped and all(output is not None for output in outputs):
            return outputs
    if operation.traits.guessed:
        raise _surprise(operation, result, arrays)
    raise _mismatch(instruction, chunk, result, arrays)


def _as_planned(item: Any, access: Access, length: int, arrays: Arrays, *, guessed: bool) -> Any:
    """The result as an array of this side if it has the planned shape and dtype, or else None."""
    spec = access.value.spec
    array = arrays.own(item)
    if array is None:
        is_scalar = not guessed and not spec.shape and isinstance(item, Number | np.generic)
        if is_scalar and np.result_type(item, spec.dtype) == spec.dtype:
            return arrays.from_scalar(item, spec)
        return None
    return array if array.shape == access.shape(length) and array.dtype == spec.dtype else None


def _surprise(operation: Operation, result: Any, arrays: Arrays) -> Surprise:
    found: list[tuple[Side, Any]] = []

    def spec_of(leaf: Any) -> Any:
        owners = [arrays] if isinstance(leaf, np.generic) else [arrays, HOST]
        for owner in owners:
            if (array := owner.own(leaf)) is not None:
                found.append((owner.side, array))
                return Spec.of(array)
        if arrays.side == "gpu" and any(arrays.own(part) is not None for part in _parts(leaf)):
            raise KernelError(
                f"{operation.name} ({operation.source}) returned a {type(leaf).__name__} that "
                "holds device arrays, which cannot be downloaded from there.\n"
                'Return them in a tuple, named tuple or dict, or declare it with where="cpu".'
            )
        return leaf

    return Surprise(operation.id, Fact(map_leaves(spec_of, result)), found)


def _parts(holder: object) -> list[Any]:
    """What an object holds in its attributes."""
    slots = [getattr(holder, name, None) for name in getattr(holder, "__slots__", ())]
    return leaves([*getattr(holder, "__dict__", {}).values(), *slots])


def _mismatch(instruction: Instruction, chunk: range, result: Any, arrays: Arrays) -> KernelError:
    operation = instruction.operation
    specs = [access.spec(len(chunk)) for access in instruction.outputs]
    items = result if isinstance(result, tuple | list) else [result]
    strangers = [item for item in items if looks_like_array(item) and arrays.own(item) is None]
    if strangers:
        kind = f"{type(strangers[0]).__module__}.{type(strangers[0]).__name__}"
        fix = (
            f"It is a {kind}, and a kernel must return plain arrays of the side that it runs on. "
            'Make them with rs.xp(x), fill any mask, or declare the kernel with where="cpu".'
        )
    else:
        fix = (
            "A result's shape and dtype must follow from those of the inputs, on both sides, and "
            "not from their values. Check returns, write split={from: to} for an axis that moves, "
            "or fix the dtype with astype."
        )
    return MismatchError(
        f"{operation.name} ({operation.source}) returned {describe(result)} "
        f"{_place(instruction, chunk, arrays)}, where the plan expects "
        f"{describe(specs if len(specs) > 1 else specs[0])}.\n{fix}"
    )
