"""The tracer, which turns calls on symbolic values into a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from residency.core.context import IN_KERNEL, active, user_line
from residency.core.errors import TraceError, refusals
from residency.core.namespaces import is_on_device
from residency.core.trees import leaves, map_leaves
from residency.io.overlap import footprint, overlap
from residency.ir.callees import Callee
from residency.ir.calls import values_in
from residency.ir.nodes import Value, ValueId
from residency.ops.indexing import Index
from residency.ops.primitive import Primitive
from residency.ops.selection import WHERE
from residency.trace.labels import is_labelled
from residency.trace.mutations import Change
from residency.trace.state_check import StateCheck
from residency.trace.symbolic import Storage, Symbol, SymbolTracer
from residency.trace.trace import Trace

_NUMBERS = (int, float)


class Tracer:
    """It traces while it is entered."""

    def __init__(self, trace: Trace, pipeline: Sequence[Any]) -> None:
        """`pipeline` has the function and its arguments."""
        self.trace = trace
        self.changes: dict[ValueId, Change] = {}
        """By the argument that is changed in place."""
        self._state_check = StateCheck(pipeline)
        self._arguments: list[Storage] = []
        self._errors = np.geterr()
        self._is_finished = False

    def __enter__(self) -> Self:
        self.trace.samples.watch = self._state_check.excusing
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        trace, state_check = self.trace, self._state_check
        self._is_finished, trace.samples.watch = True, contextlib.nullcontext
        if kind is None:
            state_check.check()
            trace.may_be_skipped &= state_check.may_be_skipped
            trace.shares_state = state_check.is_watching

    def add_argument(self, name: str, array: Any) -> Symbol:
        symbol = Symbol(self, value := self.trace.add_input(name, array), is_array=True)
        symbol._storage.argument = symbol._storage.whole = value
        self._arguments.append(symbol._storage)
        return symbol

    def call(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value_of, trace = self.value_of, self.trace
        given = [value_of(x) if type(x) is Symbol else self._values_in(x) for x in args]
        named = kwargs and map_leaves(value_of, kwargs)
        number = trace.count
        try:
            result = trace.add_call(callee, (given, named), user_line())
        except Exception as error:
            if callee.is_kernel and (caught := refusals.get()) is not None:
                caught.append(error)  # The kernel has not met its real data.
            raise
        if (errors := np.geterr()) != self._errors:
            trace.set_errors(number, errors)
        if callee.is_kernel:
            self._state_check.note(
                trace.operations[number].name, trace.bodies[number], trace.states.get(number)
            )
        if type(result) is Value:
            return Symbol(self, result)
        return map_leaves(lambda value: Symbol(self, value), result)

    def record(self, operation: Primitive, /, *operands: Any, view: bool = False) -> Any:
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

    def _values_in(self, argument: Any) -> Any:
        return argument if type(argument) in _NUMBERS else map_leaves(self.value_of, argument)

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
            self.trace.may_be_skipped = False
            for other in self._arguments:
                if other.argument != argument and self._overlap(argument, other.argument):
                    other.retired = other.retired or storage.retired

    def type_of(self, value: Value) -> type:
        """That of the array which the plain function would have."""
        trace, wanted = self.trace, {value.id}
        for op in reversed(trace.operations.values()) if trace.on_device else ():
            if any(output.id in wanted for output in op.outputs):
                wanted.update(each.id for each in op.inputs)
        on_device = (type(x) for key, x in trace.on_device.items() if key in wanted)
        return next(on_device, np.ndarray)

    def _overlap(self, *values: Value | None) -> bool:
        arrays = self.trace.on_host | self.trace.on_device
        one, other = (arrays.get(value.id) for value in values_in(values))
        if one is None or other is None or is_on_device(one) or is_on_device(other):
            return one is not None and one is other
        return overlap(footprint(one), footprint(other))


def tracer_for(args: Sequence[Any], kwargs: dict[str, Any]) -> SymbolTracer | None:
    """The tracer that a call belongs to, or None if it should just run."""
    current = active.get()
    if isinstance(current, Tracer):
        return current
    symbols = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is Symbol)
    return next((symbol._tracer for symbol in symbols), None)
