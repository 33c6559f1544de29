"""Checking each kernel of a pipeline against its own plain function.

The pipeline's function runs on real NumPy arrays, so every kernel meets the data that it would in a
run, and the first to fail is the first faulty one. Each call is then repeated as a pipeline of its
own: cut along every permitted axis at two uneven sizes, on the CPU and on any device.
"""

from __future__ import annotations

import contextvars
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.errors import (
    DeviceError,
    InputError,
    KernelError,
    OptionError,
    PlanError,
    TraceError,
    VerificationError,
)
from residency.core.trees import leaves, map_leaves, map_named_leaves, named_leaves
from residency.graph.calls import Arguments
from residency.graph.context import IN_KERNEL, active, user_line
from residency.graph.declaration import Declaration
from residency.graph.inputs import is_plain_array, looks_like_array
from residency.graph.nodes import Cut, Value
from residency.graph.steps import numbered
from residency.graph.symbolic import tracer_for
from residency.pipelines.agreement import Tolerance, disagreement
from residency.pipelines.call import Call
from residency.runtime.registry import machine_for, try_station
from residency.runtime.sides import normalized

#: The shares of a float's digits that must agree: where the same code should do the same
#: arithmetic, and where sums run in another order or another library computes.
_SAME_ARITHMETIC, _OTHER_ARITHMETIC = 0.7, 0.5


class _WriteError(Exception):
    """A kernel changed the parameter that this names."""


def verify(call: Call) -> None:
    call.check_runnable()
    device = call.options.device
    has_device = machine_for(device).gpu is not None and try_station(device) is not None
    try:
        traced = call.trace(fresh=True).kernel_arguments()
    except (InputError, TraceError):
        raise
    except Exception:  # The kernel at fault is found below, on real data.
        traced = []
    context = contextvars.copy_context()
    context.run(active.set, _Verifier(call, has_device, iter(traced)))
    args, kwargs = _copies((list(call.args), call.kwargs))
    context.run(call.fn, *args, **kwargs)


class _Verifier:
    """Takes over each kernel call, checks it, and gives the plain function's result."""

    def __init__(self, call: Call, has_device: bool, traced: Iterator[Arguments]) -> None:
        self._call, self._has_device, self._traced = call, has_device, traced
        self._names: Counter[str] = Counter()

    def __call__(self, kernel: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        where = kernel.options.where
        if where == "gpu" and not self._has_device:
            missing = machine_for(self._call.options.device).missing
            raise DeviceError(f'{kernel.name} has where="gpu", so it needs a GPU.\n{missing}')
        sides: list[Side] = [where] if where else ["cpu", "gpu"] if self._has_device else ["cpu"]
        name = f"{numbered(kernel.name, self._names)} ({user_line()})"
        args, kwargs = _as_in_a_run((tuple(args), kwargs), next(self._traced, None))
        check = _Check(name, _watched(kernel), args, kwargs, self._call)
        context = contextvars.copy_context()
        context.run(active.set, None)
        return context.run(check.run, sides)


@dataclass(frozen=True)
class _Check:
    name: str
    kernel: Declaration
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outer: Call

    def run(self, sides: list[Side]) -> Any:
        try:
            expected = self._plain() if sides[0] == "cpu" else self._as_call("gpu").run().result
        except _WriteError as error:
            raise self._wrote(error, sides[0]) from None
        arrays = filter(looks_like_array, leaves((self.args, self.kwargs)))
        # Only an uncut kernel can be handed another's sparse matrix or table.
        if self.kernel.options.pure and all(map(is_plain_array, arrays)):
            for side in sides:
                self._compare(expected, side, None, 0, other_side=side != sides[0])
                for number, cut in enumerate(self._cuts(side)):
                    for length in _uneven(cut):
                        self._compare(expected, side, number, length, other_side=side != sides[0])
        return expected

    def _plain(self) -> Any:
        args, kwargs = _copies((list(self.args), self.kwargs))
        context = contextvars.copy_context()
        context.run(active.set, IN_KERNEL)
        return context.run(self.kernel.fn, *args, **kwargs)

    def _as_call(self, side: Side, forced: tuple[int, int] | None = None) -> Call:
        """The kernel as a pipeline of its own, on whole arrays unless a cut is forced."""

        def alone(*args: Any, **kwargs: Any) -> Any:
            tracer = tracer_for(args, kwargs)
            assert tracer is not None
            return tracer.call(self.kernel, args, kwargs)

        options = replace(
            self.outer.options,
            strategy="cpu" if side == "cpu" else "streamed",
            chunk_bytes=None if forced else 2**62,
            memory_limit=None,
        )
        names = [*self.kernel.options.signature.parameters, *["argument"] * len(self.args)]
        call = (self.kernel.name, alone, names[: len(self.args)], self.args, self.kwargs)
        return Call(*call, options, forced)

    def _cuts(self, side: Side) -> tuple[Cut, ...]:
        (operation,) = self._as_call(side).trace(fresh=False).operations.values()
        return operation.traits.cuts

    def _compare(
        self, expected: Any, side: Side, number: int | None, length: int, *, other_side: bool
    ) -> None:
        cut = None if number is None else self._cuts(side)[number]
        how = f"on the {side.upper()}, {_described(cut, length)}"
        try:
            found = self._as_call(side, None if number is None else (number, length)).run().result
        except _WriteError as error:
            raise self._wrote(error, side) from None
        except (MemoryError, OptionError):
            raise
        except Exception as error:
            if cut is None and isinstance(error, PlanError) and side == "gpu":
                return  # It fits the device only in chunks.
            text = str(error) if isinstance(error, KernelError | PlanError) else repr(error)
            notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
            raise VerificationError(f"{self.name} fails {how}: {text}{notes}") from error
        reordered = other_side or (cut is not None and cut.gather == "merge")
        arrays = filter(looks_like_array, leaves((self.args, self.kwargs, expected)))
        digits = _OTHER_ARITHMETIC if reordered else _SAME_ARITHMETIC
        tolerance = Tolerance.of((array.dtype for array in arrays), digits)
        options = self.outer.options
        if options.rtol is not None or options.atol is not None:
            tolerance = Tolerance(options.rtol or 0.0, options.atol or 0.0)
        if found := disagreement(expected, found, tolerance):
            raise VerificationError(
                f"{self.name} differs from its plain function {how}: {found}.\n{_cause(cut)} If "
                "the difference is only rounding, pass rtol= and atol= to verify."
            )

    def _wrote(self, error: _WriteError, side: Side) -> VerificationError:
        return VerificationError(
            f"{self.name} writes to its argument {error} on the {side.upper()}.\n"
            f'Declare it with mutates="{error}", or work on a copy.'
        )


def _uneven(cut: Cut) -> Iterator[int]:
    """Two lengths of chunk that, where the axis allows, do not divide it."""
    for parts in (2, 5):
        lengths = range(min(cut.length // parts + 1, cut.length - 1), cut.length)
        yield next((length for length in lengths if cut.length % length), lengths[0])


def _described(cut: Cut | None, length: int) -> str:
    if cut is None:
        return "on whole arrays"
    axis = max(axis for axis in cut.inputs if axis is not None)
    return f"in chunks of {length} along axis {axis}"


def _cause(cut: Cut | None) -> str:
    if cut is None:
        return (
            "It computes differently on the CPU and the GPU (a cast out of range does), or it is "
            'random or keeps state. Mend the body, or declare where="cpu" or pure=False.'
        )
    if cut.gather == "merge":
        return "Its reduce does not merge the chunks' results into the whole one."
    if cut.reach.halo:
        return (
            "Its halo is too short there, or it wraps around without periodic, or it depends on "
            "the whole axis. Widen halo, or leave the axis out of split."
        )
    return "Its slices are not independent there. Add a halo, or leave the axis out of split."


def _as_in_a_run(given: Any, traced: Arguments | None) -> Any:
    """A reduction gives NumPy a scalar, but it gives a kernel in a run an array without axes."""
    named = named_leaves("", (traced.args, traced.kwargs)) if traced else ()
    arrays = {name for name, leaf in named if isinstance(leaf, Value)}

    def convert(name: str, leaf: Any) -> Any:
        return np.asarray(leaf) if name in arrays and isinstance(leaf, np.generic) else leaf

    return map_named_leaves(convert, "", given)


def _copies(tree: Any) -> Any:
    return map_leaves(lambda x: normalized(x).copy() if is_plain_array(x) else x, tree)


def _watched(kernel: Declaration) -> Declaration:
    """The kernel, with bodies that get writable copies, and raise if they change one unasked."""

    def watching(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def watch(*args: Any, **kwargs: Any) -> Any:
            copied = map_leaves(lambda x: x.copy() if _is_dense(x) else x, (args, kwargs))
            result = body(*copied[0], **copied[1])
            before, after = kernel.bind(*args, **kwargs), kernel.bind(*copied[0], **copied[1])
            for name in (name for name in before.arguments if name not in kernel.options.mutates):
                pairs = zip(
                    *(named_leaves(name, each.arguments[name]) for each in (before, after)),
                    strict=True,
                )
                if any(_is_dense(old) and _changed(old, new) for (_, old), (_, new) in pairs):
                    raise _WriteError(name)
            return result

        return watch

    watched = copy.copy(kernel)
    watched.fn = watching(kernel.fn)
    watched.gpu_fn = watched.fn if kernel.gpu_fn is kernel.fn else watching(kernel.gpu_fn)
    watched.memory = {}
    return watched


def _is_dense(leaf: Any) -> bool:
    return looks_like_array(leaf) and hasattr(leaf, "strides")


def _changed(before: Any, after: Any) -> bool:
    if before.shape != after.shape:
        return True
    return bool(np.any((before != after) & ((before == before) | (after == after))))
