"""The calls that a pipeline made, and the graph that follows from them.

An uncut kernel without `returns` is taken to return an array like its first argument, and
unknown lengths are guessed too. When the real result differs, `revised` works through the same
calls again with that fact. The user's function does not run again, and every call and input keeps
its id.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.core.errors import KernelError, TraceError
from residency.core.spec import HostArray, Spec
from residency.core.trees import leaves, map_leaves, map_named_leaves
from residency.graph.calls import Arguments, Body, Callee, Description, Memory, values_in
from residency.graph.inputs import host_array, is_plain_array, looks_like_array, same_bits, snapshot
from residency.graph.nodes import Graph, Operation, Traits, Value, ValueId
from residency.graph.operations.builtin import Builtin
from residency.graph.samples import Samples
from residency.graph.steps import build_graph, numbered

_SCALARS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


@dataclass(frozen=True, slots=True)
class Fact:
    """What an operation really returned, with a `Spec` in the place of each array."""

    returned: Any


@dataclass(slots=True)
class _Call:
    callee: Callee
    arguments: Arguments
    source: str
    result: Any
    fact: Fact | None
    unpacked: int | None
    """How many names the pipeline unpacked the result into."""


class Recording:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.inputs: dict[ValueId, HostArray | Spec] = {}
        self.operations: dict[int, Operation] = {}
        self.bodies: dict[int, Body] = {}
        self.result: Any = None
        """What the pipeline returned, with a `Value` in the place of each array."""
        self.remembered: set[int] = set()
        """The operations whose outputs come from an earlier trace's sample."""
        self.measured: dict[int, Memory] = {}
        """For the kernels whose scratch may be measured, where the answers are remembered."""
        self._calls: list[_Call] = []
        self._guess_behind: dict[int, int] = {}
        #: The operations of whose outputs not even the dtype and the rank are known.
        self._opaque: set[int] = set()
        #: What the pipeline's function has read of each value's spec.
        self._read: dict[tuple[ValueId, str], Any] = {}
        #: By id: the object itself, which keeps that id taken; its snapshot; and its value.
        self._constants: dict[int, tuple[object, HostArray, Value]] = {}
        self._names: Counter[str] = Counter()
        self._is_revision = False
        #: The array that a kernel really returned for some specs: the best guess for its next call.
        self._precedents: dict[object, Spec] = {}

    def add_input(self, name: str, array: HostArray | Spec) -> Value:
        value = Value((-1, len(self.inputs)), name, Spec.of(array))
        self.inputs[value.id] = array
        return value

    def add_call(
        self,
        callee: Callee,
        given: tuple[Any, dict[str, Any]],
        source: str,
        fact: Fact | None = None,
        unpacked: int | None = None,
    ) -> Any:
        """Record a call, and give its result with a `Value` in the place of each array."""
        args, kwargs = given
        if isinstance(callee, Builtin):
            if not callee.needs_a_plan(args):
                try:
                    result = callee.evaluate(*args)
                except Exception as error:
                    kinds = ", ".join(type(arg).__name__ for arg in args)
                    error.add_note(f"Raised at {source}, on what kernels returned ({kinds}).")
                    raise
                self._calls.append(_Call(callee, Arguments(args, {}), source, result, None, None))
                return result
            args = [_operand(arg) for arg in args]
        # In a revision, what is not a plain array is a kernel's result, and passes to the next.
        opaque = self._is_revision and callee.is_kernel

        def lift(leaf: Any) -> Any:
            return leaf if opaque and not is_plain_array(leaf) else self._lift(leaf)

        arguments = Arguments(*map_leaves(lift, (args, kwargs)))
        call = _Call(callee, arguments, source, None, fact, unpacked)
        self._add_operation(call, len(self._calls))
        self._calls.append(call)
        return call.result

    def finish(self, result: Any) -> None:
        self.result = map_leaves(self._lift, result)
        mutating = [op for op in self.operations.values() if any(self.bodies[op.id].mutates)]
        read = (value for op in self.operations.values() for value in op.inputs)
        used = {value.id[0] for value in (*read, *values_in(self.result))} if mutating else ()
        for op in mutating:
            if op.id not in used:
                raise TraceError(
                    f"The result of {op.name} ({op.source}) is discarded. It has mutates, so it "
                    "works on a copy, and its argument stays as it was.\n"
                    f"Return the changed array from the kernel, and use it: x = {op.name}(x)."
                )

    def graph(self) -> Graph:
        return build_graph(list(self.operations.values()), values_in(self.result))

    @property
    def is_pure(self) -> bool:
        return all(operation.traits.pure for operation in self.operations.values())

    def kernel_arguments(self) -> list[Arguments]:
        """Those of each kernel call, in order."""
        return [call.arguments for call in self._calls if call.callee.is_kernel]

    def guess_behind(self, value: Value, attribute: str = "shape") -> Operation | None:
        """The operation whose unknown result makes this part of the value's spec a guess."""
        culprit = self._guess_behind.get(value.id[0])
        known = attribute in ("dtype", "ndim") and value.id[0] not in self._opaque
        return None if culprit is None or known else self.operations[culprit]

    def read(self, value: Value, attribute: str) -> Any:
        """Part of a value's spec, for the pipeline's function. No revision may then change it."""
        return self._read.setdefault((value.id, attribute), getattr(value.spec, attribute))

    def unpack(self, value: Value, count: int) -> tuple[Value, ...] | None:
        """Take a guessed result to be a tuple of `count` arrays, unless it was used as one."""
        number = value.id[0]
        operation, call = self.operations[number], self._calls[number]
        used = any(value in later.arguments.values for later in self._calls[number + 1 :])
        if not operation.traits.guessed or call.unpacked is not None or used:
            return None
        call.unpacked = count
        call.result = _values(number, operation.name, (value.spec,) * count)
        traits = _for_outputs(operation.traits, count)
        self.operations[number] = replace(operation, outputs=call.result, traits=traits)
        return tuple(call.result)

    def revised(self, facts: Mapping[int, Fact]) -> Recording:
        """The same calls, given what some of them really returned."""
        new = Recording(self.samples)
        new.inputs, new._constants, new._is_revision = self.inputs, self._constants, True
        now: dict[ValueId, Any] = {}

        def current(leaf: Any) -> Any:
            return now.get(leaf.id, leaf) if isinstance(leaf, Value) else leaf

        for number, call in enumerate(self._calls):
            given = map_leaves(current, (call.arguments.args, call.arguments.kwargs))
            fact = facts.get(number, call.fact)
            count = len(call.result) if fact is None and isinstance(call.result, tuple) else None
            result = new.add_call(call.callee, given, call.source, fact, call.unpacked or count)
            if call.fact is None and number in self.operations and values_in(call.result):
                now.update(self._matched(number, call.result, result))
        new._read = self._read
        for (key, attribute), read in self._read.items():
            if isinstance(value := now.get(key), Value) and getattr(value.spec, attribute) != read:
                raise KernelError(
                    f"The pipeline read the {attribute} of {value.name} as {read}, which a sample "
                    f"had suggested, and the real value is {value.spec}.\n"
                    "Declare returns= on the kernel with reduce that it comes from."
                )
        new.result = map_leaves(current, self.result)
        return new

    def _matched(self, number: int, before: Any, after: Any) -> dict[ValueId, Any]:
        """What each value of a call's earlier result has become."""
        if isinstance(before, Value):
            return {before.id: after}
        if not isinstance(after, tuple | list) or len(after) != len(before):
            operation = self.operations[number]
            found = f"{len(after)} results" if isinstance(after, tuple | list) else "one result"
            raise KernelError(
                f"The pipeline unpacks {len(before)} results from {operation.name} "
                f"({operation.source}), which returned {found}.\n"
                f"Return a tuple of {len(before)}, or unpack as many as it returns."
            )
        return {value.id: item for value, item in zip(before, after, strict=True)}

    def _add_operation(self, call: _Call, number: int) -> None:
        inputs = call.arguments.values
        culprits = [self._guess_behind[v.id[0]] for v in inputs if v.id[0] in self._guess_behind]
        described = self._describe(call, trusted=not culprits)
        name = call.callee.label(call.arguments)
        if call.callee.is_kernel:
            name = numbered(name, self._names)
        traits = described.traits
        returns: Any = described.returns
        if call.fact is not None:
            returns = call.fact.returned
            if isinstance(returns, Spec):
                self._precedents[_likeness(call)] = returns
        elif returns is None:
            like_input = inputs and described.body.merge is None
            returns = inputs[0].spec if like_input else Spec((), np.float64)
            returns = (
                self._precedents.get(_likeness(call), returns) if self._precedents else returns
            )
            returns = returns if call.unpacked is None else (returns,) * call.unpacked
            traits = _for_outputs(replace(traits, guessed=True), call.unpacked or 1)
        if call.fact is None and (traits.guessed or described.body.declared):
            culprits.append(number)
        call.result = _values(number, name, returns)
        outputs = tuple(values_in(call.result))
        self.operations[number] = Operation(number, name, call.source, inputs, outputs, traits)
        self.bodies[number] = described.body
        if described.remembered:
            self.remembered.add(number)
        if described.measured is not None:
            self.measured[number] = described.measured
        if culprits and call.fact is None and (traits.unsure or not described.fixed):
            self._guess_behind[number] = culprits[0]
            unknown = any(value.id[0] in self._opaque for value in inputs)
            if traits.guessed or (unknown and not described.fixed):
                self._opaque.add(number)

    def _describe(self, call: _Call, *, trusted: bool) -> Description:
        if call.fact is not None:
            return call.callee.unplanned(call.arguments)
        try:
            return call.callee.describe(call.arguments, self.samples)
        except Exception:
            if trusted:
                raise
            # The fault may lie in a guess. If it does not, it shows when the call runs.
            return call.callee.unplanned(call.arguments)

    def _lift(self, leaf: Any) -> Any:
        """An array that is not symbolic becomes an input. Other leaves stay as they are."""
        if isinstance(leaf, Value | Spec) or not looks_like_array(leaf):
            return leaf
        name = f"constant{len(self._constants) + 1}"
        array = host_array(name, leaf)
        known = self._constants.get(id(leaf))
        if known is None or not (
            np.may_share_memory(known[1], array) or same_bits(known[1], array)
        ):
            held = snapshot(array)
            known = self._constants[id(leaf)] = (leaf, held, self.add_input(name, held))
        return known[2]


def _likeness(call: _Call) -> object:
    specs = tuple(value.spec for value in call.arguments.values)
    return call.callee.is_kernel and call.callee.label(call.arguments), call.source, specs


def _for_outputs(traits: Traits, count: int) -> Traits:
    """A guessed result can be cut only to be merged, however many arrays it has."""
    return replace(traits, cuts=tuple(replace(cut, outputs=(None,) * count) for cut in traits.cuts))


def _operand(arg: Any) -> Any:
    """An expression's operand as a value, a scalar or an array."""
    if type(arg) is np.ndarray and arg.ndim == 0:
        arg = arg[()]  # The scalar promotes in the same way, and does not cross.
    if isinstance(arg, (Value, *_SCALARS)) or looks_like_array(arg):
        return arg
    if isinstance(arg, list | tuple | range) and not any(isinstance(x, Value) for x in leaves(arg)):
        return np.asarray(arg)
    raise TraceError(
        f"An expression in a pipeline takes arrays and numbers, and got a {type(arg).__name__}.\n"
        "Do this part in a function, and wrap that with @rs.kernel."
    )


def _values(number: int, name: str, returns: Any) -> Any:
    """`returns` with a new `Value` for each `Spec`."""
    places = itertools.count()

    def value(path: str, leaf: Any) -> Any:
        return Value((number, next(places)), path, leaf) if isinstance(leaf, Spec) else leaf

    return map_named_leaves(value, name, returns)
