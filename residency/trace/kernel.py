"""Kernels: ordinary functions of arrays, with what the planner may assume about them."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack, overload

from residency.core.context import IN_KERNEL, active
from residency.core.errors import OptionError, choices
from residency.trace.declaration import Declaration
from residency.trace.inlining import inlined_call
from residency.trace.labels import call_kernel, has_labels
from residency.trace.options import KernelOptions
from residency.trace.tracer import tracer_for

_OF_PIPELINES = ("run", "plan", "compare", "verify", "breakeven", "map", "options")


@overload
def kernel(fn: Callable[..., Any], /, **options: Unpack[KernelOptions]) -> Kernel: ...
@overload
def kernel(**options: Unpack[KernelOptions]) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(fn: Callable[..., Any] | None = None, /, **options: Unpack[KernelOptions]) -> Any:
    """Declare a function of arrays as a kernel.

    Args:
        split: The axes that may be cut: True (any), an axis, a tuple of axes, or a dict from
            input axis to output axis. A kernel with no options is inlined if it can be, and
            otherwise never cut.
        whole: The names of array parameters that are never cut.
        along: For parameters that do not line up from the right, the axis that each of their
            axes follows, as in {"labels": 0, "darks": (None, 1, 2)}.
        halo: The neighbours read on each side along a cut axis: a number, or a dict from axis to
            a number or to (before, after).
        trim: False for a kernel that drops its own halo.
        periodic: True, or the axes on which the halo wraps around.
        stride: Inputs for each output along a cut axis, or (inputs, outputs), or a dict by axis.
        reduce: A function that merges the results of two chunks.
        where: "cpu" or "gpu", for a kernel that runs on one side only.
        mutates: The names of parameters that the kernel overwrites.
        pure: False for a random or stateful kernel, which then runs once per call, uncut.
        tolerance: For a halo that is approximate on purpose: how far chunks may differ from the
            whole, relative to the values' spread.
        returns: A `Spec` or a tuple of them. None in a shape is a length known only at run time.

    `halo`, `periodic`, `stride` and `returns` may be functions. They receive those of the kernel's
    parameters that they name, arrays as `Spec`s.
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
        if active.get() not in (None, IN_KERNEL) and has_labels((args, kwargs)):
            return call_kernel(self._declaration, _call, args, kwargs)
        return _call(self._declaration, args, kwargs)

    def gpu(self, body: Callable[..., Any]) -> Self:
        """Add a second body, with the same parameters, that runs in its place on the GPU."""
        self._declaration.add_gpu_body(body)
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    if not TYPE_CHECKING:  # A type checker would then accept every name.

        def __getattr__(self, name: str) -> NoReturn:
            message = f"A kernel has no attribute {name!r}."
            if name in _OF_PIPELINES:
                message += f"\nMake a pipeline of it, as in rs.pipeline({self._declaration.name})"
                message += f".{name}(...)."
            raise AttributeError(message, name=name, obj=self)

    def __repr__(self) -> str:
        return f"<kernel {self._declaration.name}>"


def _call(declaration: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if callable(stand_in := active.get()):
        return stand_in(declaration, args, declaration.with_array_defaults(args, kwargs))
    if (tracer := tracer_for(args, kwargs)) is None:
        return declaration.fn(*args, **kwargs)
    kwargs = declaration.with_array_defaults(args, kwargs)
    if declaration.may_inline and (inlined := inlined_call(tracer, declaration, args, kwargs)):
        return inlined[0]
    return tracer.bind(declaration.as_of_now(), args, kwargs)
