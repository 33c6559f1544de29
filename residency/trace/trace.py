"""The calls that a pipeline made, and the graph that follows from them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from residency.checks.sides import side_fault
from residency.core.breaks import Break
from residency.core.buffer_cache import BufferCache
from residency.core.costs import Side
from residency.core.errors import TraceError
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.core.trees import Path, leaves, map_leaves, map_named_leaves
from residency.introspection.state import State
from residency.io.regions import HOSTED, Hosted, Region
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body, Memory, values_in
from residency.ir.nodes import Graph, Operation, Prefix, Traits, Value, ValueId, distinct
from residency.ir.samples import Sampled, Samples, with_tables
from residency.ir.steps import build_graph, numbered
from residency.ops.primitive import Primitive
from residency.trace.abstract_eval import Described, abstract_eval
from residency.trace.guesses import Guesses
from residency.trace.inputs import (
    as_constant,
    is_plain_array,
    looks_like_array,
    snapshot,
)
from residency.trace.labels import Labels
from residency.trace.outcome import Observed, Outcome
from residency.trace.program import Program, program_for

_ID, _MUTATES, _IS_PURE, _IS_OPAQUE = map(
    operator.attrgetter, ("id", "mutates", "traits.pure", "traits.opaque")
)
_BARE = {Value, bool, int, float}
_SCALARS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


@dataclass(slots=True)
class TracedCall:
    callee: Callee
    args: Sequence[Any]
    kwargs: dict[str, Any]
    source: str
    result: Any = None
    observed: Observed | None = None
    unpacked: int | None = None
    """How many names the pipeline unpacked the result into."""
    name: str = ""
    """That of the user's variable, or of the kernel that it is inlined from."""
    is_inlined: bool = False
    description: Description | None = None

    @property
    def is_unforeseen(self) -> bool:
        """Whether nothing is known of its result, not even that it is an array."""
        return self.description is not None and self.description.returns is None

    @property
    def arguments(self) -> Arguments:
        return Arguments(self.args, self.kwargs)


class SegmentRunner(Protocol):
    def run(self, trace: Trace) -> Outcome:
        """Run a trace that ends at a graph break."""

    def close(self) -> None: ...


class Trace:
    def __init__(self, samples: Samples, *, is_revision: bool = False) -> None:
        """A revision goes through calls that were recorded before."""
        self.samples = samples
        self.inputs: list[Value] = []
        self.arguments = 0
        """How many of the inputs are the call's arguments. The rest are constants."""
        self.on_host: dict[ValueId, Hosted] = {}
        self.on_device: dict[ValueId, Any] = {}
        """The inputs' arrays. One that was given as a `Spec` is in neither."""
        self.buffers: BufferCache[ValueId] = BufferCache()
        """What an earlier stretch has left of them on the device, until the run takes it over."""
        self.resident: set[ValueId] = set()
        """Those that it has left there whole."""
        self.kept: list[Any] = []
        """The values that are wanted after the run, on either side."""
        self.ends_at_break = False
        self.breaks: list[Break] = []
        """Those of the whole call, so far."""
        self.earlier: Trace | None = None
        """The call's first trace, if a graph break has ended that."""
        self.runner: SegmentRunner | None = None
        """The one that has run the earlier traces."""
        self.constant: Callable[[Any], Value] | None = None
        """While a function is traced, it gives the input for an array that is not symbolic."""
        self.check_arguments: Callable[[], None] | None = None
        """After each run. It raises if a kernel has changed one by another name."""
        self.program = Program()
        """Once it is finished, the one that it shares with all traces of the same calls."""
        self.operations: dict[int, Operation] = {}
        self.bodies: dict[int, Body] = {}
        self.result: Any = None
        """What the pipeline returned, with a `Value` in the place of each array."""
        self.remembered: set[int] = set()
        """The operations whose outputs come from an earlier trace's sample."""
        self.measured: dict[int, Memory] = {}
        """For the kernels whose scratch may be measured, where the answers are remembered."""
        self.states: dict[int, State] = {}
        """For each fused kernel, the state in which its program's scalars were read."""
        self.guesses = Guesses()
        self.labels: dict[Path, Labels] = {}
        """Those of the xarray objects among the results."""
        self.may_be_skipped = True
        """False if the trace looked at more than the arguments' specs and the function's names."""
        self.shares_state = False
        """Whether tracing again could change what its kernels read."""
        self.calls: list[TracedCall] = []
        self.names: dict[str, int] = {}
        self.errors: dict[int, Mapping[str, Any]] = {}
        self.on_cpu: dict[int, str] = {}
        self._is_revision = is_revision
        #: What tells it from other traces. A None in it makes it unlike all.
        self._signature: list[Hashable] = []
        #: The array that a kernel really returned for some specs: the best guess for its next call.
        self._returned: dict[object, Spec] = {}

    def add_input(self, name: str, array: Any) -> Value:
        value = Value((-1, len(self.inputs)), name, Spec.of(array))
        self._signature += name, value.spec.shape, value.spec.dtype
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
        name: str = "",
        is_inlined: bool = False,
    ) -> Any:
        """Record a call, and give its result with a `Value` in the place of each array."""
        args, kwargs = given
        # In the usual call, every argument is a value or a number, and there is nothing to lift.
        inputs = tuple([arg for arg in args if type(arg) is Value])
        if kwargs or not (inputs and _BARE.issuperset(map(type, args))):
            if isinstance(callee, Primitive):
                if not callee.needs_a_plan([*args, *kwargs.values()]):
                    return self._evaluated(callee, args, kwargs, source)
                args = args if callee.takes_any_arguments else [_operand(arg) for arg in args]
            # In a revision, what is no plain array is a kernel's result, and passes to the next.
            opaque = self._is_revision and callee.is_kernel

            def lift(leaf: Any) -> Any:
                return leaf if opaque and not is_plain_array(leaf) else self._lift(leaf)

            args, kwargs = map_leaves(lift, (args, kwargs))
            inputs = tuple(values_in((args, kwargs)))
        call = TracedCall(callee, args, kwargs, source, None, observed, unpacked, name, is_inlined)
        self._add_operation(call, inputs)
        return call.result

    def _evaluated(
        self, callee: Primitive, args: Sequence[Any], kwargs: dict[str, Any], source: str
    ) -> Any:
        try:
            result = callee.evaluate(*args, **kwargs)
        except Exception as error:
            kinds = ", ".join(type(arg).__name__ for arg in args)
            error.add_note(f"Raised at {source}, on what kernels returned ({kinds}).")
            raise
        self.calls.append(TracedCall(callee, args, kwargs, source, result))
        self._signature.append(None)
        return result

    def set_errors(self, number: int, errors: Mapping[str, Any]) -> None:
        """Run a call under this `np.errstate`. Only the CPU can raise floating-point errors."""
        self.errors[number] = errors
        self._signature.append((number, *errors.items()))
        if (op := self.operations.get(number)) is not None:
            self.bodies[number] = replace(self.bodies[number], errors=errors)
            if op.traits.only is None and not {"raise", "call"}.isdisjoint(errors.values()):
                self.hold_to_cpu({number: "it is under np.errstate"})

    def hold_to_cpu(self, reasons: Mapping[int, str]) -> None:
        for op in filter(None, map(self.operations.get, reasons)):
            traits = replace(op.traits, only="cpu", only_reason=reasons[op.id])
            self.operations[op.id] = replace(op, traits=traits)

    def copy(self) -> Trace:
        new = Trace.__new__(Trace)
        vars(new).update(vars(self))
        return new

    @property
    def first(self) -> Trace:
        """The one that has the call's arguments."""
        return self.earlier or self

    @property
    def parameters(self) -> list[Value]:
        return self.inputs[: self.arguments]

    def finish(self, result: Any) -> None:
        # A result that is no plain array, such as a table, is returned as it is.
        if type(result) is not Value:
            result = map_leaves(lambda x: self._lift(x) if _is_plain(x) else x, result)
        self.result = result
        if None not in self._signature:
            results = [value.id for value in values_in(self.result)]
            kept = self.kept and tuple([value.id for value in values_in(self.kept)])
            self.program = program_for((*self._signature, *results, kept or ()))
        self.keep_unused()

    def keep_unused(self) -> None:
        """A kernel whose result is not used may be there to raise or to save, so it runs."""
        is_opaque = any(map(_IS_OPAQUE, self.operations.values()))
        if not (is_opaque or any(map(any, map(_MUTATES, self.bodies.values())))):
            return
        used = {value.id[0] for value in values_in((self.result, self.kept))}
        for op in reversed(self.operations.values()):
            if op.id not in used and op.traits.is_kernel and any(self.bodies[op.id].mutates):
                raise TraceError(discarded(op, "It has mutates, so it works"))
            if op.id not in used and op.traits.opaque:
                traits = replace(op.traits, unused=True, pure=False, rules=())
                if op.traits.pure and op.traits.only is None:
                    traits = replace(traits, only="cpu", only_reason="its result is not used")
                self.operations[op.id] = replace(op, traits=traits)
            if op.id in used or op.traits.opaque:
                used.update(value.id[0] for value in op.inputs)

    def graph(self, delivery: Side = "cpu") -> Graph:
        graphs, borrowed = self.program.graphs, frozenset(self.on_device)
        on_device = borrowed.union(self.resident) if self.resident else borrowed
        kept = tuple(distinct(values_in(self.kept))) if self.kept else ()
        prefixes = self._prefixes() if self.buffers.slices else ()
        key = (
            prefixes,
            delivery,
            borrowed,
            on_device,
            on_device and on_device.intersection(self.on_host),
            kept,
            self.ends_at_break,
        )
        if (graph := graphs.get(key)) is None:
            results = tuple(distinct(values_in(self.result)))
            graph = next(iter(graphs.values()), None)
            graph = graph or build_graph(list(self.operations.values()), results, kept)
            read = sorted({*graph.on_host, *graph.on_device}, key=lambda value: value.id)
            graph = graphs[key] = replace(
                graph,
                on_host=tuple(v for v in read if v.id in self.on_host or v.id not in on_device),
                on_device=tuple(value for value in read if value.id in on_device),
                borrowed=borrowed,
                delivery=delivery,
                ends_at_break=self.ends_at_break,
                prefixes=tuple(prefix for prefix in prefixes if prefix.value in read),
                kept=tuple(v for v in kept if v.id[0] >= 0 or v in read),
            )
        return graph

    def _prefixes(self) -> tuple[Prefix, ...]:
        slices = self.buffers.slices.items()
        return tuple(Prefix(self.inputs[at], x.axis, len(x.span)) for (_, at), x in slices)

    @property
    def is_pure(self) -> bool:
        return all(map(_IS_PURE, self.operations.values()))

    @property
    def is_ordered(self) -> bool:
        return any(operation.traits.ordered for operation in self.operations.values())

    def sampled(self, op: Operation, specs: Sequence[Spec]) -> list[Sampled]:
        """The inputs for a sample of an operation, with these specs."""
        rules = [
            rule.inputs for rule in op.traits.rules if op.traits.is_kernel or op.traits.unproven
        ]
        return with_tables(specs, op.inputs, rules, self.on_host)

    def successor(self) -> Trace:
        """An empty trace, for what comes after a graph break."""
        new = Trace(self.samples)
        new.breaks, new.earlier, new.runner = self.breaks, self.first, self.runner
        return new

    def is_unchecked(self, delivery: Side) -> bool:
        """Whether a sample that it relies on may be stale, and its run could not start again."""
        remembered = self.remembered
        return bool(remembered) and not (self.is_pure and remembered <= self.graph(delivery).ids)

    def kernel_arguments(self) -> list[Arguments]:
        """Those of each kernel call, in order."""
        return [call.arguments for call in self.calls if call.callee.is_kernel]

    def guess_behind(self, value: Value, attribute: str = "shape") -> Operation | None:
        """The operation whose unknown result makes this part of the value's spec a guess."""
        culprit = self.guesses.behind(value, attribute)
        return None if culprit is None else self.operations[culprit]

    def is_a_line(self, value: Value) -> bool:
        """Whether it is known to have at most one axis, and so only one order in memory."""
        return len(value.spec.shape) < 2 and self.guesses.behind(value, "ndim") is None

    def unpack(self, value: Value, count: int) -> tuple[Value, ...] | None:
        """Take a guessed result to be a tuple of `count` arrays, unless it was used as one."""
        number = value.id[0]
        operation, call = self.operations[number], self.calls[number]
        used = any(value in later.arguments.values for later in self.calls[number + 1 :])
        if not call.is_unforeseen or call.unpacked is not None or used:
            return None
        call = self.calls[number] = replace(call, unpacked=count)
        self._signature.append((number, count))
        call.result = _values(number, operation.name, (value.spec,) * count)
        traits = _for_outputs(operation.traits, count)
        self.operations[number] = replace(operation, outputs=call.result, traits=traits)
        return tuple(call.result)

    def _add_operation(self, call: TracedCall, inputs: tuple[Value, ...]) -> None:
        number, callee = len(self.calls), call.callee
        described, known, state = (
            abstract_eval(callee, call.args, call.kwargs, self.samples, self.guesses, self.on_host)
            if call.observed is None
            else Described(callee.unplanned(call.arguments))
        )
        if callee.is_kernel and not call.is_inlined:
            name = numbered(callee.label(call.args), self.names)
        else:
            name = call.name or callee.label(call.args) or call.source
        call.description, traits = described, described.traits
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
        if type(returns) is Spec:
            outputs: tuple[Value, ...] = (Value((number, 0), name, returns),)
            call.result = outputs[0]
        else:
            call.result = _values(number, name, returns)
            outputs = tuple(values_in(call.result))
        operation = Operation(number, name, call.source, inputs, outputs, traits, call.is_inlined)
        self.calls.append(call)
        self.operations[number], self.bodies[number] = operation, described.body
        is_alike = known is not None and not self._is_revision
        self._signature.append(
            (known, call.source, call.name, *map(_ID, inputs)) if is_alike else None
        )
        if traits.opaque and traits.only is None and (fault := side_fault(described.body)):
            self.hold_to_cpu({number: fault})
            self._signature.append((number, fault))
        is_new = known is None or known in self.samples.described
        if described.remembered if is_new else described.sampled:
            self.remembered.add(number)
            self.samples.used_memory = True
        if state is not None:
            self.states[number] = state
        if described.measured is not None:
            self.measured[number] = described.measured
        if call.observed is None:
            self.guesses.note(operation, described)

    def _lift(self, leaf: Any) -> Any:
        """An array that is not symbolic becomes an input. Other leaves stay as they are."""
        if isinstance(leaf, Value | Spec) or not looks_like_array(leaf):
            return leaf
        if self.constant is not None:
            return self.constant(leaf)
        return self.add_input("constant", snapshot(as_constant("constant", leaf, reads=True)))


def discarded(op: Operation, cause: str) -> str:
    return (
        f"The result of {op.name} ({op.source}) is discarded. {cause} on a copy, and its argument "
        "stays as it was.\nReturn the changed array from the kernel, name the parameter in "
        f"mutates, and use it: x = {op.name}(x)."
    )


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is not Value and (
        is_plain_array(leaf) or is_on_device(leaf) or type(leaf) is Region
    )


def _fingerprint(call: TracedCall) -> object:
    specs = tuple(value.spec for value in call.arguments.values)
    return call.callee.is_kernel and call.callee.label(call.args), call.source, specs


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
