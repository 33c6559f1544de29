"""Kernels: ordinary functions of arrays, with what the planner may assume about them."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np

from residency.core.costs import Side
from residency.core.errors import KernelError, OptionError, choices
from residency.core.spec import Spec, gpu_holds
from residency.core.trees import map_leaves
from residency.graph.calls import Arguments, Body, Description, Returns, values_in
from residency.graph.closures import as_of_now
from residency.graph.context import user_line
from residency.graph.nodes import Traits, Value
from residency.graph.samples import Memory, Outputs, Samples, as_tuple
from residency.graph.splits import Split, SplitOption, cuts_along, locate
from residency.graph.symbolic import tracer_for


class KernelOptions(TypedDict, total=False):
    split: SplitOption
    whole: str | Sequence[str] | None
    where: Side | None
    returns: Returns | Callable[..., Returns] | None


@overload
def kernel(fn: Callable[..., Any], /, **options: Unpack[KernelOptions]) -> Kernel: ...
@overload
def kernel(**options: Unpack[KernelOptions]) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(fn: Callable[..., Any] | None = None, /, **options: Unpack[KernelOptions]) -> Any:
    """Declare a function of arrays as a kernel.

    Args:
        split: The axes that may be cut: True (any), an axis, a tuple of axes, or a dict from
            input axis to output axis. By default the kernel is never cut.
        whole: The names of array parameters that are never cut.
        where: "cpu" or "gpu", for a kernel that runs on one side only.
        returns: A `Spec`, a tuple of them, or a function that gives either. The function
            receives those of the kernel's parameters that it names, arrays as `Spec`s.
    """
    for name in options:
        if name not in KernelOptions.__annotations__:
            known = choices(name, KernelOptions.__annotations__)
            raise OptionError(f"A kernel has no option {name!r}.\n{known}")
    return functools.partial(kernel, **options) if fn is None else Kernel(fn, options)


class Kernel:
    """A declared kernel. Outside a pipeline, calling it just calls its function."""

    def __init__(self, fn: Callable[..., Any], options: KernelOptions) -> None:
        if not callable(fn):
            raise OptionError(
                f"rs.kernel needs a function, and got {fn!r}.\n"
                "Give options by name, as in @rs.kernel(split=0)."
            )
        functools.update_wrapper(self, fn, updated=())
        self._declaration = Declaration(fn, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        declaration = self._declaration
        tracer = tracer_for(args, kwargs)
        if tracer is None:
            return declaration.fn(*args, **kwargs)
        kwargs = declaration.with_array_defaults(args, kwargs)
        return tracer.call(declaration.as_of_now(), args, kwargs)

    def gpu(self, body: Callable[..., Any]) -> Self:
        """Add a second body, with the same parameters, that runs in its place on the GPU."""
        self._declaration.add_gpu_body(body)
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<kernel {self._declaration.name}>"


class Declaration:
    """A kernel's checked options, and their meaning for one call."""

    is_kernel = True

    def __init__(self, fn: Callable[..., Any], options: KernelOptions) -> None:
        self.fn = self._gpu_fn = fn
        self.name = function_name(fn)
        self._source = user_line()
        self._signature = signature_of(fn)
        self._split = Split.parse(self.name, options.get("split"))
        self._whole = self._parameter_names("whole", options.get("whole") or ())
        self._where = options.get("where")
        if self._where not in (None, "cpu", "gpu"):
            known = choices(self._where, ["cpu", "gpu"])
            raise OptionError(f"{self.name} has where={self._where!r}.\n{known}")
        self._returns = options.get("returns")
        self._returns_reads: list[str] = []
        if callable(self._returns):
            self._returns_reads = self._parameters_read_by(self._returns)
        elif self._returns is not None:
            self._check_returns(self._returns)
        self._memory: Memory = {}

    def add_gpu_body(self, body: Callable[..., Any]) -> None:
        if not callable(body):
            raise OptionError(f"@{self.name}.gpu needs a function, and got {body!r}.")
        if self._where == "cpu":
            raise OptionError(
                f'{self.name} has where="cpu", so a GPU body would never run.\n'
                "Remove where: the first body then serves the CPU, and the second the GPU."
            )
        self._gpu_fn = body
        self._memory.clear()

    def as_of_now(self) -> Declaration:
        """This declaration, with its bodies held to what their closures contain now."""
        held = copy.copy(self)
        held.fn = as_of_now(self.fn)
        held._gpu_fn = held.fn if self._gpu_fn is self.fn else as_of_now(self._gpu_fn)
        return held

    def with_array_defaults(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`kwargs`, and any omitted default that is an array, since it must cross like the rest."""
        defaults = {
            name: parameter.default
            for name, parameter in self._signature.parameters.items()
            if isinstance(parameter.default, np.ndarray)
        }
        if not defaults:
            return kwargs
        given = self._signature.bind(*args, **kwargs).arguments
        return kwargs | {name: array for name, array in defaults.items() if name not in given}

    def label(self, arguments: Arguments) -> str:
        return self.name

    def unplanned(self, arguments: Arguments) -> Description:
        traits = Traits(is_kernel=True, may_write=True)
        if self._where is not None:
            reason = f'it has where="{self._where}" ({self._source})'
            traits = replace(traits, only=self._where, only_reason=reason)
        elif not arguments.values and self._gpu_fn is self.fn:
            traits = replace(traits, only="cpu", only_reason="it takes no array")
        described = Description(None, traits, Body(arguments, self.fn, self._gpu_fn))
        return self._within_gpu_dtypes(described, [value.spec for value in arguments.values])

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        described = self.unplanned(arguments)
        traits = described.traits
        if not self._split.axes and self._returns is None:
            return described
        axes = self._split.align(self.name, arguments.values, self._whole_inputs(arguments))
        if self._returns is not None:
            returns = self._declared_returns(arguments)
            lengths = [axis.length for axis in axes]
            outputs = Outputs(returns, locate(self.name, as_tuple(returns), axes, lengths))
            described = replace(described, fixed=not callable(self._returns))
        else:
            side: Side = "gpu" if traits.only == "gpu" else "cpu"
            learned, remembered = samples.learn(self.name, self._memory, described.body, side, axes)
            if learned is None:
                return described
            outputs = learned
            if learned.assumed:
                unseen = "; until a GPU samples it, its result is taken to be like its argument"
                traits = replace(traits, only_reason=traits.only_reason + unseen)
            described = replace(described, remembered=remembered)
            traits = replace(traits, may_write=side == "cpu" and self._gpu_fn is not self.fn)
        traits = replace(traits, cuts=cuts_along(axes, outputs.places))
        described = replace(described, returns=outputs.returns, traits=traits)
        return self._within_gpu_dtypes(described, as_tuple(outputs.returns))

    def _within_gpu_dtypes(self, described: Description, specs: Sequence[Spec]) -> Description:
        for spec in specs:
            if not gpu_holds(spec.dtype):
                reason = f"the GPU has no dtype {spec.dtype}"
                if self._where == "gpu":
                    raise KernelError(
                        f'{self.name} has where="gpu", but {reason}.\n'
                        "Convert the array with astype, or remove where."
                    )
                traits = replace(described.traits, only="cpu", only_reason=reason)
                return replace(described, traits=traits)
        return described

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None

    def _whole_inputs(self, arguments: Arguments) -> list[bool]:
        """For each array argument, whether its parameter is named in `whole`."""
        if not self._whole:
            return [False] * len(arguments.values)
        # One value may be passed twice, so each occurrence is told apart by its position.
        numbered = [replace(value, id=(0, at)) for at, value in enumerate(arguments.values)]
        bound = arguments.call(lambda *args, **kwargs: self._bind(args, kwargs), numbered)
        whole = values_in([bound.arguments.get(name) for name in self._whole])
        return [value in whole for value in numbered]

    def _declared_returns(self, arguments: Arguments) -> Returns:
        if not callable(self._returns):
            return self._check_returns(self._returns)
        bound = self._bind(arguments.args, arguments.kwargs)
        bound.apply_defaults()
        named = {name: bound.arguments[name] for name in self._returns_reads}
        specs = map_leaves(lambda leaf: leaf.spec if isinstance(leaf, Value) else leaf, named)
        return self._check_returns(self._returns(**specs))

    def _check_returns(self, returns: Any) -> Returns:
        if isinstance(returns, Spec):
            return returns
        if isinstance(returns, tuple | list) and {type(spec) for spec in returns} == {Spec}:
            return tuple(returns)
        raise OptionError(
            f"{self.name}'s returns is {returns!r}.\n"
            "Give an rs.Spec(shape, dtype), a tuple of them, or a function that gives either."
        )

    def _parameters_read_by(self, function: Callable[..., Any]) -> list[str]:
        """The kernel's parameters that a function names. Its other ones need defaults."""
        names = [
            name
            for name, parameter in signature_of(function).parameters.items()
            if name in self._signature.parameters or parameter.default is parameter.empty
        ]
        return self._parameter_names("returns", names)

    def _parameter_names(self, option: str, given: Any) -> list[str]:
        names = list(given) if isinstance(given, tuple | list | set | frozenset) else [given]
        for name in names:
            if not isinstance(name, str) or name not in self._signature.parameters:
                raise OptionError(
                    f"{self.name}'s {option} names {name!r}, which is not one of its parameters.\n"
                    f"{choices(name, self._signature.parameters)}"
                )
        return names


def function_name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """A function's signature; one that takes anything, for built-ins that publish none."""
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)
