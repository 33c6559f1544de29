"""The tracer, which turns calls on symbolic values into a recording."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from residency.core.errors import TraceError, refusals
from residency.core.namespaces import is_on_device
from residency.core.trees import leaves, map_leaves
from residency.graph.calls import Callee, values_in
from residency.graph.context import IN_KERNEL, active, user_line
from residency.graph.labels import is_labelled
from residency.graph.mutations import Change
from residency.graph.nodes import Value, ValueId
from residency.graph.operations.builtin import Builtin
from residency.graph.operations.indexing import Index
from residency.graph.operations.selection import WHERE
from residency.graph.recording import Recording
from residency.graph.symbolic import Storage, Symbol
from residency.graph.witness import Witness
from residency.io.overlap import footprint, overlap


class Tracer:
    """It traces while it is entered."""

    def __init__(self, recording: Recording, pipeline: Sequence[Any]) -> None:
        """`pipeline` has the function and its arguments."""
        self.recording = recording
        self.changes: dict[ValueId, Change] = {}
        """By the argument that is changed in place."""
        self._witness = Witness(pipeline)
        self._arguments: list[Storage] = []
        self._errors = np.geterr()
        self._is_finished = False

    def __enter__(self) -> Self:
        self.recording.samples.watch = self._witness.excusing
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        recording, witness = self.recording, self._witness
        self._is_finished, recording.samples.watch = True, contextlib.nullcontext
        if kind is None:
            witness.check()
            recording.may_be_skipped &= witness.may_be_skipped
            recording.shares_state = witness.is_watching

    def add_argument(self, name: str, array: Any) -> Symbol:
        symbol = Symbol(self, value := self.recording.add_input(name, array), is_array=True)
        symbol._storage.argument = symbol._storage.whole = value
        self._arguments.append(symbol._storage)
        return symbol

    def call(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value_of, recording = self.value_of, self.recording
        given = [value_of(x) if type(x) is Symbol else map_leaves(value_of, x) for x in args]
        named = kwargs and map_leaves(value_of, kwargs)
        number = recording.count
        try:
            result = recording.add_call(callee, (given, named), user_line())
        except Exception as error:
            if callee.is_kernel and (caught := refusals.get()) is not None:
                caught.append(error)  # The kernel has not met its real data.
            raise
        if (errors := np.geterr()) != self._errors:
            recording.set_errors(number, errors)
        if callee.is_kernel:
            self._witness.note(recording.operations[number].name, recording.bodies[number])
        if type(result) is Value:
            return Symbol(self, result)
        return map_leaves(lambda value: Symbol(self, value), result)

    def record(self, operation: Builtin, /, *operands: Any, view: bool = False) -> Any:
        result = self.call(operation, operands, {})
        if isinstance(operation, Index):
            result._is_array = operation.gives_an_array
        elif view or operation is WHERE:
            result._is_array = not view or operands[0]._is_array
        if (
            view
            and result._is_overwritable
            and (result._value.spec.shape or operands[0]._is_overwritable)
        ):
            result._storage = operands[0]._storage
        return result

    def value_of(self, leaf: Any) -> Any:
        """The value behind a symbol that is still usable. Other leaves stay as they are."""
        if type(leaf) is not Symbol:
            is_symbolic = (
                is_labelled(leaf) and type(getattr(leaf, "variable", leaf)._data) is Symbol
            )
            return self.value_of(leaf.data) if is_symbolic else leaf
        name = leaf._value.name
        if active.get() is IN_KERNEL or self._is_finished or leaf._tracer is not self:
            raise TraceError(
                f"{name} is a symbolic value, and is used outside the pipeline call that made it.\n"
                "Pass it to a kernel as an argument (alone, or in a tuple, list or dict), or "
                "return it from the pipeline."
            )
        if leaf._storage.retired:
            raise TraceError(f"{name} {leaf._storage.retired}")
        return leaf._value

    def overwrite(self, old: Symbol, new: Symbol) -> None:
        """NumPy would change the old value too, so that may not be used again."""
        storage, line = old._storage, user_line()
        storage.retired = (
            f"was overwritten in place ({line}), and is used again under another name or through "
            "a view.\nWrite x = x + y instead of x += y, and use whichever of the two you mean."
        )
        if (argument := storage.argument) is None:
            return
        is_whole = storage.whole == old._value
        new._storage.argument, new._storage.whole = argument, new._value if is_whole else None
        change = Change(argument.name, new._value, line, argument if is_whole else None)
        self.changes[argument.id] = change
        if len(self._arguments) > 1:
            self.recording.may_be_skipped = False
            for other in self._arguments:
                if other.argument != argument and self._overlap(argument, other.argument):
                    other.retired = other.retired or storage.retired

    def type_of(self, value: Value) -> type:
        """That of the array which the plain function would have."""
        recording, wanted = self.recording, {value.id}
        for op in reversed(recording.operations.values()) if recording.on_device else ():
            if any(output.id in wanted for output in op.outputs):
                wanted.update(each.id for each in op.inputs)
        on_device = (type(x) for key, x in recording.on_device.items() if key in wanted)
        return next(on_device, np.ndarray)

    def _overlap(self, *values: Value | None) -> bool:
        arrays = self.recording.on_host | self.recording.on_device
        one, other = (arrays.get(value.id) for value in values_in(values))
        if one is None or other is None or is_on_device(one) or is_on_device(other):
            return one is not None and one is other
        return overlap(footprint(one), footprint(other))


def tracer_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Tracer | None:
    """The tracer that a call belongs to, or None if it should just run."""
    current = active.get()
    if isinstance(current, Tracer):
        return current
    symbols = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is Symbol)
    return next((symbol._tracer for symbol in symbols), None)
