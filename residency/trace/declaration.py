"""What a kernel's options mean for one call: its results, its cuts and its side."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import operator
import types
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.codegen.lowering import count_terms
from residency.codegen.scalar_tracer import is_elementwise
from residency.core.caches import Cache
from residency.core.context import user_line, users_package
from residency.core.costs import Side
from residency.core.errors import KernelError, OptionError, PlanError
from residency.core.spec import Spec, gpu_holds, is_ragged, resized
from residency.core.trees import map_leaves
from residency.introspection.closures import as_of_now, closed_over, value_key
from residency.introspection.purity import is_pure
from residency.introspection.state import State
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body, Opaque, Returns, new_memory, values_in
from residency.ir.nodes import Inline, SplitRule, Traits, Value
from residency.ir.samples import Samples, as_tuple, shaped_like, without_state
from residency.ir.splits import (
    Axis,
    Follows,
    fitting_places,
    joined_rules,
    locate,
    merged_rules,
    placed_rules,
)
from residency.trace.options import Checked

_MOST_DESCRIPTIONS = 512


class Declaration(Callee):
    is_kernel = True

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.fn = self.gpu_fn = fn
        self.options = Checked(fn, options)
        self.name = self.options.name
        self.source, self.package = user_line(), users_package()
        self.takes_samples = not self.options.has("returns")
        """Whether it may be called on synthetic data."""
        self.opaque: Opaque | None = Opaque(
            token=uuid.uuid4().hex,
            name=self.name,
            source=self.source,
            tolerance=self.options.tolerance,
            runs_on_cpu_too=self.options.where != "gpu",
        )
        """None if its declarations need no check."""
        self.why_only_cpu: Callable[[Mapping[str, Any]], str] | None = None
        """From a call's parameters to what keeps it on the CPU, if anything does."""
        self.fusing: Callable[[dict[str, Any]], tuple[Inline, Any] | None] | None = None
        """For a ready filter: how a call can be part of a generated kernel, if it can."""
        self.may_inline = not any(x is not None for x in options.values())
        self.purity: Cache[None, tuple[State, bool]] = Cache(1)
        """Whether its body may be inlined, for as long as this state holds."""
        self.memory = new_memory()
        self._descriptions: Cache[Hashable, Any] = Cache(_MOST_DESCRIPTIONS)
        self._closed_over: Cache[None, list[Any]] = Cache(1)
        """What its closures hold besides plain values. Its descriptions are for just these."""
        varies = any(map(self.options.varies, ("halo", "stride", "periodic", "returns")))
        self.is_steady = not varies
        """Whether the same arguments always get the same description, samples apart."""
        parameters = self.options.signature.parameters.values()
        self._array_defaults = {
            p.name: p.default for p in parameters if isinstance(p.default, np.ndarray)
        }

    def add_gpu_body(self, body: Callable[..., Any]) -> None:
        if not callable(body):
            raise OptionError(f"@{self.name}.gpu needs a function, and got {body!r}.")
        if self.options.where == "cpu":
            raise OptionError(
                f'{self.name} has where="cpu", so a GPU body would never run.\n'
                "Remove where: the first body then serves the CPU, and the second the GPU."
            )
        self.gpu_fn = body
        self.memory.clear()
        self._descriptions.clear()
        if self.opaque is not None:
            self.opaque = replace(self.opaque, token=uuid.uuid4().hex, runs_on_cpu_too=False)

    def as_of_now(self) -> Declaration:
        """This declaration, with its bodies held to what their closures contain now."""
        fn = as_of_now(self.fn)
        gpu_fn = fn if self.gpu_fn is self.fn else as_of_now(self.gpu_fn)
        if fn is self.fn and gpu_fn is self.gpu_fn:
            return self
        held = copy.copy(self)
        held.fn, held.gpu_fn = fn, gpu_fn
        return held

    def with_bodies(self, fn: Callable[..., Any], gpu_fn: Callable[..., Any]) -> Declaration:
        """A kernel for one call, with these options and nothing that has been learned of this."""
        other = copy.copy(self)
        other.fn, other.gpu_fn, other.memory = fn, gpu_fn, new_memory()
        other.is_steady = other.may_inline = False
        return other

    def cache(self) -> tuple[Cache[Hashable, Any], Hashable] | None:
        if not self.is_steady:
            return None
        if self.gpu_fn is self.fn and not getattr(self.fn, "__closure__", None):
            return self._descriptions, ()
        plain, others = list[Hashable](), []
        for fn in (self.fn,) if self.gpu_fn is self.fn else (self.fn, self.gpu_fn):
            is_held = type(fn) is types.FunctionType and fn.__closure__
            parts = (fn.__code__, fn.__defaults__, fn.__kwdefaults__) if is_held else ()
            for held in (*parts, *closed_over(fn)) if parts else ():  # type: ignore[arg-type]
                try:
                    plain.append(value_key(held))
                except TypeError:
                    others.append(held)
                    plain.append(id(held))
        before = self._closed_over.get(None, [])
        if len(before) != len(others) or not all(map(operator.is_, before, others)):
            self._descriptions.clear()
            self._closed_over[None] = others
        return self._descriptions, tuple(plain)

    def with_array_defaults(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`kwargs`, and any omitted default that is an array, since it must cross like the rest."""
        if not (defaults := self._array_defaults):
            return kwargs
        given = self.bind(*args, **kwargs).arguments
        return kwargs | {name: array for name, array in defaults.items() if name not in given}

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        try:
            return self.options.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None

    def label(self, args: Sequence[Any]) -> str:
        return self.name

    def unplanned(self, arguments: Arguments) -> Description:
        options = self.options
        traits = Traits(is_kernel=True, may_write=True, opaque=bool(self.opaque), pure=options.pure)
        if options.where is not None:
            reason = f'it has where="{options.where}" ({self.source})'
            traits = replace(traits, only=options.where, only_reason=reason)
        elif not arguments.values and self.gpu_fn is self.fn:
            traits = replace(traits, only="cpu", only_reason="it takes no array")
        names = self._parameter_of_each(arguments) if options.mutates else []
        mutates = tuple(name in options.mutates for name in names)
        body = Body(
            arguments,
            self.fn,
            self.gpu_fn,
            mutates,
            merge=options.reduce,
            opaque=self.opaque,
            package=self.package,
        )
        if options.carry is not None:
            body = replace(body, resume=functools.partial(self._resumed, body))
        if self.opaque and (state := body.state(contents=False)).may_be_stateful:
            traits = replace(traits, stateful=True, pure=options.pure and not state.reseeds)
        described = Description(None, traits, body)
        return self._within_gpu_dtypes(described, [value.spec for value in arguments.values])

    def _resumed(self, body: Body, state: Any) -> Body:
        def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            bound = self.bind(*args, **kwargs)
            bound.arguments[str(self.options.carry)] = (
                state.copy() if hasattr(state, "copy") else state
            )
            return function(*bound.args, **bound.kwargs)

        resume = functools.partial(self._resumed, body)
        return replace(body, resume=resume, wrap=lambda each: functools.partial(call, each))

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        described, options = self.unplanned(arguments), self.options
        may_cut = bool(options.split.axes) and described.traits.pure
        parameters = functools.partial(self._parameters_as_specs, arguments)
        if self.why_only_cpu and (reason := self.why_only_cpu(parameters())):
            traits = replace(described.traits, only="cpu", only_reason=reason)
            described = replace(described, traits=traits)
        if not may_cut and not options.has("returns"):
            return described
        axes: list[Axis] = []
        if may_cut:
            axes = options.split.align(self.name, arguments.values, self._follows(arguments))
            axes = options.with_index_maps(axes, parameters)
            described = replace(described, measured=self.memory if self.takes_samples else None)
        if options.has("returns"):
            described = self._declared(described, axes, options.value("returns", parameters))
        else:
            described = self._sampled(described, axes, samples)
        described = self._within_gpu_dtypes(described, as_tuple(described.returns or ()))
        if self.fusing and (fused := self.fusing(parameters())):
            traits = replace(described.traits, inline=fused[0])
            return replace(
                described, traits=traits, body=replace(described.body, traceable=fused[1])
            )
        return self._fusible(described) if may_cut else described

    def _fusible(self, described: Description) -> Description:
        """With the size of the call's scalar graph, if it has one."""
        traits, body = described.traits, described.body
        reaches = any(map(self.options.has, ("halo", "stride", "reduce", "carry")))
        if reaches or traits.dynamic or traits.only == "cpu" or self.gpu_fn is not self.fn:
            return described
        if described.returns is None or not is_pure(body.state(contents=False), is_elementwise):
            return described
        if terms := count_terms(body, as_tuple(described.returns)):
            traits, body = replace(traits, terms=terms, opaque=False), replace(body, opaque=None)
        return replace(described, traits=traits, body=body)

    def _placed(
        self, axes: list[Axis], places: Sequence[tuple[int, ...]], specs: Sequence[Spec]
    ) -> tuple[SplitRule, ...]:
        if self.options.carry is None:
            return placed_rules(axes, places, specs)
        rules = placed_rules(axes, places, specs[:-1]) if specs[1:] else ()
        return tuple(replace(rule, outputs=(*rule.outputs, None), scan=1) for rule in rules)

    def _places(
        self, body: Body, axes: list[Axis], specs: Sequence[Spec]
    ) -> tuple[tuple[int, ...], ...]:
        """Each axis's place in the results. If lengths coincide, `returns` is tried on others."""
        arguments, lengths = body.arguments, [axis.length for axis in axes]
        if self.options.varies("returns") and any(
            len(fitting_places(s, axes, lengths)) > 1 for s in specs
        ):
            lengths = [axis.length + (1 + at) * axis.index_map.take for at, axis in enumerate(axes)]
            values = list(arguments.values)
            for axis, length in zip(axes, lengths, strict=True):
                pairs = zip(values, axis.inputs, strict=True)
                values = [replace(v, spec=resized(v.spec, at, length)) for v, at in pairs]
            longer = arguments.call(lambda *args, **kwargs: Arguments(args, kwargs), values)
            specs = as_tuple(
                self.options.value("returns", lambda: self._parameters_as_specs(longer))
            )
        return locate(self.name, without_state(self.name, body, specs)[0], axes, lengths)

    def _declared(self, described: Description, axes: list[Axis], returns: Returns) -> Description:
        specs, rules = as_tuple(returns), tuple[SplitRule, ...]()
        dynamic = any(map(is_ragged, specs))
        if self.options.reduce is not None:
            rules = merged_rules(axes, len(specs))
        elif dynamic and self.options.carry:
            raise KernelError(
                f"{self.name} has carry, and a result of unknown length.\n"
                "Return a mask, and select by that in the pipeline."
            )
        elif dynamic:
            rules = joined_rules(self.name, axes, specs)
        else:
            rules = self._placed(axes, self._places(described.body, axes, specs), specs)
        traits = replace(described.traits, rules=rules, dynamic=dynamic)
        if self.takes_samples:
            traits = replace(traits, may_write=False)
        if dynamic:
            described = replace(described, body=replace(described.body, declared=specs))
            inputs = described.body.arguments.values
            returns = shaped_like(returns, [_filled_in(spec, inputs) for spec in specs])
        fixed = not self.options.varies("returns")
        return replace(described, returns=returns, traits=traits, fixed=fixed)

    def _sampled(self, described: Description, axes: list[Axis], samples: Samples) -> Description:
        traits, merges = described.traits, self.options.reduce is not None
        side: Side = "gpu" if traits.only == "gpu" else "cpu"
        learned, remembered = samples.learn(self.name, self.memory, described.body, side, axes)
        if learned is None:
            rules = merged_rules(axes, 1) if merges else ()
            return replace(described, traits=replace(traits, rules=rules))
        if learned.assumed:
            unseen = "; until a GPU samples it, its result is taken to be like its argument"
            traits = replace(traits, only_reason=traits.only_reason + unseen)
        specs = as_tuple(learned.returns)
        traits = replace(
            traits,
            rules=merged_rules(axes, len(specs))
            if merges
            else self._placed(axes, learned.places, specs),
            may_write=side == "cpu" and self.gpu_fn is not self.fn,
            stateful=False,  # Its sample has given the same twice.
            dynamic=merges,  # The length of a merged result often depends on the data.
        )
        return replace(
            described, returns=learned.returns, traits=traits, remembered=remembered, sampled=True
        )

    def _within_gpu_dtypes(self, described: Description, specs: Sequence[Spec]) -> Description:
        for spec in specs:
            if not gpu_holds(spec.dtype):
                reason = f"the GPU has no dtype {spec.dtype}"
                if self.options.where == "gpu":
                    raise KernelError(
                        f'{self.name} has where="gpu", but {reason}.\n'
                        "Convert the array with astype, or remove where."
                    )
                traits = replace(described.traits, only="cpu", only_reason=reason)
                return replace(described, traits=traits)
        return described

    def _parameter_of_each(self, arguments: Arguments) -> list[str]:
        """For each array argument, the parameter that it is passed in."""
        # One value may be passed twice, so each occurrence is told apart by its position.
        numbered = [replace(value, id=(0, at)) for at, value in enumerate(arguments.values)]
        bound = arguments.call(self.bind, numbered).arguments
        names = {value: name for name, given in bound.items() for value in values_in(given)}
        return [names[value] for value in numbered]

    def _follows(self, arguments: Arguments) -> list[Follows]:
        options = self.options
        if not (options.whole or options.along or options.carry):
            return []
        follows: list[Follows] = []
        for value, name in zip(arguments.values, self._parameter_of_each(arguments), strict=True):
            axes = () if name in (*options.whole, options.carry) else options.along.get(name)
            if axes and len(axes) != value.spec.ndim:
                raise PlanError(
                    f"{self.name}'s along gives {name!r} the axes {axes}, but {value.name} is "
                    f"{value.spec}.\nGive one entry for each of its axes, with None for any that "
                    "follows no axis."
                )
            follows.append(axes)
        return follows

    def _parameters_as_specs(self, arguments: Arguments) -> dict[str, Any]:
        bound = self.bind(*arguments.args, **arguments.kwargs)
        bound.apply_defaults()
        named = {**arguments.kwargs, **bound.arguments}  # Some may have gone into **kwargs.
        return dict(map_leaves(lambda leaf: leaf.spec if isinstance(leaf, Value) else leaf, named))


def _filled_in(spec: Spec, inputs: Sequence[Value]) -> Spec:
    """A guess to plan with: as many elements as the largest input has."""
    known = math.prod(filter(None, spec.shape))
    guesses = [max([known, *(value.spec.size for value in inputs)]) // known]
    lengths = [(guesses.pop() if guesses else 1) if n is None else n for n in spec.shape]
    return Spec(lengths, spec.dtype)
