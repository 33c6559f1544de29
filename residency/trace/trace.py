"""The calls that a pipeline made, and the graph that follows from them.

An uncut kernel without `returns` is taken to return an array like its first argument, and
unknown lengths are guessed too. When the real result differs, `revised` works through the same
calls again with that fact. The user's function does not run again, and every call and input keeps
its id.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.errors import KernelError, TraceError
from residency.core.spec import HostArray, Spec
from residency.core.trees import Path, leaves, map_leaves, map_named_leaves
from residency.io.regions import HOSTED, Hosted
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body, Memory, values_in
from residency.ir.nodes import Graph, Operation, Traits, Value, ValueId, distinct
from residency.ir.samples import Sampled, Samples, with_tables
from residency.ir.steps import build_graph, numbered
from residency.ops.primitive import Primitive
from residency.trace.guesses import Guesses
from residency.trace.inputs import (
    as_constant,
    is_plain_array,
    is_unchanged,
    looks_like_array,
    snapshot,
)
from residency.trace.labels import Labels
from residency.trace.precedents import Observed, Precedent, TracedCall

_SCALARS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


class Trace:
    def __init__(
        self, samples: Samples, precedent: Precedent | None = None, *, is_revision: bool = False
    ) -> None:
        """A revision goes through calls that were recorded before."""
        self.samples = samples
        self.inputs: list[Value] = []
        self.arguments = 0
        """How many of the inputs are the call's arguments. The rest are constants."""
        self.on_host: dict[ValueId, Hosted] = {}
        self.on_device: dict[ValueId, Any] = {}
        """The inputs' arrays. One that was given as a `Spec` is in neither."""
        self.notes: dict[object, Any] = {}
        """For what later layers work out. They last as long as the same calls recur."""
        self.operations: dict[int, Operation] = {}
        self.bodies: dict[int, Body] = {}
        self.result: Any = None
        """What the pipeline returned, with a `Value` in the place of each array."""
        self.remembered: set[int] = set()
        """The operations whose outputs come from an earlier trace's sample."""
        self.measured: dict[int, Memory] = {}
        """For the kernels whose scratch may be measured, where the answers are remembered."""
        self.guesses = Guesses()
        self.labels: dict[Path, Labels] = {}
        """Those of the xarray objects among the results."""
        self.may_be_skipped = True
        """False if the trace looked at more than the arguments' specs and the function's names."""
        self.shares_state = False
        """Whether tracing again could change what its kernels read."""
        self._calls: list[TracedCall] = []
        #: By id: the object itself, which keeps that id taken; its snapshot; and its value.
        self._constants: dict[int, tuple[object, HostArray, Value]] = {}
        self._names: dict[str, int] = {}
        self._errors: dict[int, Mapping[str, Any]] = {}
        self._is_revision = is_revision
        #: Until this trace parts from it.
        self._precedent = precedent
        self._repeated = 0
        self._graph: Graph | None = None
        #: The array that a kernel really returned for some specs: the best guess for its next call.
        self._returned: dict[object, Spec] = {}

    def add_input(self, name: str, array: Any) -> Value:
        number = len(self.inputs)
        known = self._precedent.inputs[number : number + 1] if self._precedent else ()
        described = [(v.name, v.spec.shape, v.spec.dtype) for v in known]
        if described == [(name, array.shape, array.dtype)]:
            value = known[0]
        else:
            value, self._precedent = Value((-1, number), name, Spec.of(array)), None
        self.inputs.append(value)
        if not isinstance(array, Spec):
            (self.on_host if isinstance(array, HOSTED) else self.on_device)[value.id] = array
        return value

    def add_call(
        self,
        callee: Callee,
        given: tuple[Any, dict[str, Any]],
        source: str,
        observed: Observed | None = None,
        unpacked: int | None = None,
    ) -> Any:
        """Record a call, and give its result with a `Value` in the place of each array."""
        args, kwargs = given
        number, precedent = len(self._calls), self._precedent
        if precedent is not None and number < len(precedent.calls):
            earlier = precedent.calls[number]
            if earlier is not None and earlier.recurs(callee, args, kwargs, source):
                return self._repeat(earlier, precedent.operations[number])
        if isinstance(callee, Primitive):
            if not callee.needs_a_plan(args):
                try:
                    result = callee.evaluate(*args)
                except Exception as error:
                    kinds = ", ".join(type(arg).__name__ for arg in args)
                    error.add_note(f"Raised at {source}, on what kernels returned ({kinds}).")
                    raise
                self._calls.append(TracedCall(callee, Arguments(args, {}), source, result))
                return result
            args = [_operand(arg) for arg in args]
        # In a revision, what is not a plain array is a kernel's result, and passes to the next.
        opaque = self._is_revision and callee.is_kernel

        def lift(leaf: Any) -> Any:
            return leaf if opaque and not is_plain_array(leaf) else self._lift(leaf)

        arguments = Arguments(*map_leaves(lift, (args, kwargs)))
        call = TracedCall(callee, arguments, source, None, observed, unpacked)
        self._add_operation(call, number)
        return call.result

    def add_again(
        self, call: TracedCall, now: Mapping[ValueId, Any], observed: Observed | None = None
    ) -> Any:
        """Record another trace's call, with what its values have become."""
        given = _in_terms_of(now, (call.arguments.args, call.arguments.kwargs))
        observed = observed or call.observed
        count = len(call.result) if observed is None and isinstance(call.result, tuple) else None
        return self.add_call(call.callee, given, call.source, observed, call.unpacked or count)

    @property
    def count(self) -> int:
        """Of the calls so far."""
        return len(self._calls)

    def set_errors(self, number: int, errors: Mapping[str, Any]) -> None:
        """Run a call under this `np.errstate`. Only the CPU can raise floating-point errors."""
        self._errors[number], self._precedent = errors, None
        if (op := self.operations.get(number)) is not None:
            self.bodies[number] = replace(self.bodies[number], errors=errors)
            if op.traits.only is None and not {"raise", "call"}.isdisjoint(errors.values()):
                traits = replace(op.traits, only="cpu", only_reason="it is under np.errstate")
                self.operations[number] = replace(op, traits=traits)

    def finish(self, result: Any) -> None:
        self.result = map_leaves(self._lift, result)
        if self.is_repeat and self._precedent:
            self.notes = self._precedent.notes
        self._keep_unused()

    def _keep_unused(self) -> None:
        """A kernel whose result is not used may be there to raise or to save, so it runs."""
        kernels = [op for op in self.operations.values() if op.traits.is_kernel]
        kept = [op for op in kernels if op.traits.opaque or any(self.bodies[op.id].mutates)]
        used = {value.id[0] for value in values_in(self.result)} if kept else set()
        for op in reversed(self.operations.values()) if kept else ():
            if op.id not in used and op.traits.is_kernel and any(self.bodies[op.id].mutates):
                raise TraceError(discarded(op, "It has mutates, so it works"))
            if op.id not in used and op.traits.opaque:
                traits = replace(op.traits, unused=True, pure=False, rules=())
                if op.traits.pure and op.traits.only is None:
                    traits = replace(traits, only="cpu", only_reason="its result is not used")
                self.operations[op.id], self._precedent = replace(op, traits=traits), None
            if op.id in used or op.traits.opaque:
                used.update(value.id[0] for value in op.inputs)

    def graph(self, delivery: Side = "cpu") -> Graph:
        graph, borrowed = self._graph or self._first_graph(), frozenset(self.on_device)
        self._graph = graph
        if borrowed == graph.borrowed and graph.delivery == delivery and not self._has_copies:
            return graph
        read = sorted({*graph.on_host, *graph.on_device}, key=lambda value: value.id)
        on_host = tuple(v for v in read if v.id in self.on_host or v.id not in borrowed)
        on_device = tuple(value for value in read if value.id in borrowed)
        sides = (on_host, on_device, borrowed, delivery)
        same = sides == (graph.on_host, graph.on_device, graph.borrowed, graph.delivery)
        self._graph = graph if same else Graph(graph.steps, graph.results, *sides)
        return self._graph

    def _first_graph(self) -> Graph:
        results, precedent = tuple(distinct(values_in(self.result))), self._precedent
        if precedent and len(self._calls) == self._expected and results == precedent.graph.results:
            return precedent.graph
        return build_graph(list(self.operations.values()), results)

    @property
    def _has_copies(self) -> bool:
        """Whether an input is on both sides."""
        return not self.on_host.keys().isdisjoint(self.on_device)

    @property
    def is_repeat(self) -> bool:
        """Whether it is all taken over from its precedent."""
        return self._repeated == len(self._calls) == self._expected

    @property
    def _expected(self) -> int | None:
        return None if self._precedent is None else len(self._precedent.calls)

    def as_precedent(self, graph: Graph) -> Precedent | None:
        """None unless a run checks every result, and may start again if one is stale."""
        if self.is_repeat and self._precedent and self._precedent.graph is graph:
            return self._precedent
        operations = tuple(self.operations.values())
        if (
            self.samples.assumed
            or self._errors
            or not self.is_pure
            or sum(1 for _ in graph.operations) < len(self._calls)
        ):
            return None
        calls = tuple(call if call.can_recur else None for call in self._calls)
        return Precedent(tuple(self.inputs), calls, operations, graph, self.notes)

    @property
    def is_pure(self) -> bool:
        return all(operation.traits.pure for operation in self.operations.values())

    def with_arguments(self, arrays: Sequence[Any], samples: Samples | None = None) -> Trace:
        """The same calls, on other arrays of the same specs and sides as its first inputs."""
        new = Trace.__new__(Trace)
        vars(new).update(vars(self))
        # A revision may add constants.
        new.inputs, new._constants = self.inputs.copy(), self._constants.copy()
        new.on_host, new.on_device = self.on_host.copy(), self.on_device.copy()
        for at, array in enumerate(arrays):
            (new.on_host if isinstance(array, HOSTED) else new.on_device)[-1, at] = array
        if samples is not None:
            new.samples, samples.used_memory = samples, self.samples.used_memory
        return new

    def sampled(self, op: Operation, specs: Sequence[Spec]) -> list[Sampled]:
        """The inputs for a sample of an operation, with these specs."""
        rules = [rule.inputs for rule in op.traits.rules if op.traits.is_kernel]
        return with_tables(specs, op.inputs, rules, self.on_host)

    def recorded(self, number: int) -> TracedCall:
        return self._calls[number]

    def kernel_arguments(self) -> list[Arguments]:
        """Those of each kernel call, in order."""
        return [call.arguments for call in self._calls if call.callee.is_kernel]

    def guess_behind(self, value: Value, attribute: str = "shape") -> Operation | None:
        """The operation whose unknown result makes this part of the value's spec a guess."""
        culprit = self.guesses.behind(value, attribute)
        return None if culprit is None else self.operations[culprit]

    def unpack(self, value: Value, count: int) -> tuple[Value, ...] | None:
        """Take a guessed result to be a tuple of `count` arrays, unless it was used as one."""
        number = value.id[0]
        operation, call = self.operations[number], self._calls[number]
        used = any(value in later.arguments.values for later in self._calls[number + 1 :])
        if not operation.traits.guessed or call.unpacked is not None or used:
            return None
        call = self._calls[number] = replace(call, unpacked=count)
        self._precedent = None
        call.result = _values(number, operation.name, (value.spec,) * count)
        traits = _for_outputs(operation.traits, count)
        self.operations[number] = replace(operation, outputs=call.result, traits=traits)
        return tuple(call.result)

    def revised(self, observed: Mapping[int, Observed], ran: Iterable[Operation]) -> Trace:
        """The same calls, given what some of those that ran returned against the plan."""
        # A guess that held must not be made again, from what other calls have returned.
        held = (op.id for op in ran if self.operations[op.id].traits.guessed)
        specs = {at: map_leaves(lambda value: value.spec, self._calls[at].result) for at in held}
        observed = {**{at: Observed(returned) for at, returned in specs.items()}, **observed}
        new = Trace(self.samples, is_revision=True)
        new.inputs, new.on_host, new.on_device = self.inputs, self.on_host, self.on_device
        new.arguments, new._constants = self.arguments, self._constants
        new.guesses, new.labels = Guesses(self.guesses), self.labels
        now: dict[ValueId, Any] = {}
        for number, call in enumerate(self._calls):
            result = new.add_again(call, now, observed.get(number))
            if number in self._errors:
                new.set_errors(number, self._errors[number])
            if call.observed is None and number in self.operations and values_in(call.result):
                now.update(self._matched(number, call.result, result))
        self.guesses.check_reads(now)
        new.result = _in_terms_of(now, self.result)
        new._keep_unused()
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

    def _add_operation(self, call: TracedCall, number: int) -> None:
        inputs = call.arguments.values
        described = call.described = self._describe(
            call, trusted=not self.guesses.behind_any(inputs)
        )
        name = call.callee.label(call.arguments)
        if call.callee.is_kernel:
            name = numbered(name, self._names)
        traits = described.traits
        returns: Any = described.returns
        if call.observed is not None:
            returns = call.observed.returned
            if isinstance(returns, Spec):
                self._returned[_fingerprint(call)] = returns
        elif returns is None:
            like_input = inputs and described.body.merge is None
            returns = inputs[0].spec if like_input else Spec((), np.float64)
            returns = self._returned.get(_fingerprint(call), returns) if self._returned else returns
            returns = returns if call.unpacked is None else (returns,) * call.unpacked
            traits = _for_outputs(replace(traits, guessed=True), call.unpacked or 1)
        call.result = _values(number, name, returns)
        outputs = tuple(values_in(call.result))
        operation = Operation(number, name, call.source, inputs, outputs, traits)
        if self._precedent and self._precedent.operations[number : number + 1] == (operation,):
            operation = self._precedent.operations[number]
            earlier = {value.id: value for value in operation.outputs}
            call.result = map_leaves(lambda value: earlier[value.id], call.result)
        else:
            self._precedent = None
        self._enter(call, operation, remembered=described.remembered)

    def _repeat(self, call: TracedCall, operation: Operation) -> Any:
        self._repeated += 1
        if is_kernel := call.callee.is_kernel:
            numbered(call.callee.label(call.arguments), self._names)
        self.samples.used_memory |= is_kernel
        self._enter(call, operation, remembered=is_kernel)
        return call.result

    def _enter(self, call: TracedCall, operation: Operation, *, remembered: bool) -> None:
        described, number = call.described, operation.id
        assert described is not None
        self._calls.append(call)
        self.operations[number], self.bodies[number] = operation, described.body
        if remembered:
            self.remembered.add(number)
        if described.measured is not None:
            self.measured[number] = described.measured
        if call.observed is None:
            self.guesses.note(operation, described)

    def _describe(self, call: TracedCall, *, trusted: bool) -> Description:
        if call.observed is not None:
            return call.callee.unplanned(call.arguments)
        self.samples.arrays = self.on_host
        try:
            return call.callee.describe(call.arguments, self.samples)
        except Exception:
            if trusted:
                raise
            # The fault may lie in a guess. If it does not, it shows when the call runs.
            return call.callee.unplanned(call.arguments)
        finally:
            self.samples.arrays = {}

    def _lift(self, leaf: Any) -> Any:
        """An array that is not symbolic becomes an input. Other leaves stay as they are."""
        if isinstance(leaf, Value | Spec) or not looks_like_array(leaf):
            return leaf
        name = f"constant{len(self._constants) + 1}"
        array = as_constant(name, leaf, reads=self.samples.reads_data)
        known = self._constants.get(id(leaf))
        if known is None or not is_unchanged(known[1], array):
            held = snapshot(array)
            known = self._constants[id(leaf)] = (leaf, held, self.add_input(name, held))
        return known[2]


def discarded(op: Operation, cause: str) -> str:
    return (
        f"The result of {op.name} ({op.source}) is discarded. {cause} on a copy, and its argument "
        "stays as it was.\nReturn the changed array from the kernel, name the parameter in "
        f"mutates, and use it: x = {op.name}(x)."
    )


def _in_terms_of(now: Mapping[ValueId, Any], tree: Any) -> Any:
    return map_leaves(lambda x: now.get(x.id, x) if isinstance(x, Value) else x, tree)


def _fingerprint(call: TracedCall) -> object:
    specs = tuple(value.spec for value in call.arguments.values)
    return call.callee.is_kernel and call.callee.label(call.arguments), call.source, specs


def _for_outputs(traits: Traits, count: int) -> Traits:
    """A guessed result can be cut only to be merged, however many arrays it has."""
    return replace(
        traits, rules=tuple(replace(rule, outputs=(None,) * count) for rule in traits.rules)
    )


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
