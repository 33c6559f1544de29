"""Checking each kernel of a pipeline against its own plain function.

The pipeline's function runs on real NumPy arrays, so every kernel meets the data that it would in a
run, and the first to fail is the first faulty one. Each call is then repeated as a pipeline of its
own: cut along every permitted axis at two uneven sizes, on the CPU and on any device.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.api.agreement import Tolerance, disagreement, on_host, rounding_of
from residency.api.running import run_call
from residency.api.watching import WriteError, watched
from residency.checks.differences import Scale
from residency.core.context import IN_KERNEL, context_with, user_line
from residency.core.costs import Side
from residency.core.errors import (
    DeviceError,
    InputError,
    KernelError,
    OptionError,
    OutOfMemoryError,
    PlanError,
    TraceError,
    VerificationError,
)
from residency.core.spec import HostArray, Spec
from residency.core.trees import leaves, map_leaves, map_named_leaves, named_leaves
from residency.core.units import format_bytes
from residency.distributed.cluster import cluster_of
from residency.distributed.remote import on_one_worker
from residency.executor.call import Call
from residency.io.suitability import objection
from residency.ir.calls import Arguments
from residency.ir.nodes import SplitRule, Value
from residency.ir.steps import numbered
from residency.planner.capacity import CapacityError
from residency.runtime.host_budget import HostMemoryError
from residency.runtime.memory import free_memory
from residency.runtime.registry import machine_for, try_context
from residency.runtime.sides import normalized
from residency.trace.declaration import Declaration
from residency.trace.inputs import accepted, is_plain_array, is_source, looks_like_array
from residency.trace.tracer import tracer_for

#: The least that it holds at once: of the arguments, and of one kernel's.
_COPIES = 2
_NO_ROOM = (CapacityError, OutOfMemoryError)


def verify(call: Call) -> None:
    call.check_runnable()
    if cluster := cluster_of(call):
        _check_room(call)
        on_one_worker(verify, call, cluster, np.asarray)
        return
    device = call.options.device
    has_device = machine_for(device).gpu is not None and try_context(device) is not None
    try:
        traced = call.trace(fresh=True, inlines=False).kernel_arguments()
    except (InputError, TraceError):
        raise
    except Exception:  # The kernel at fault is found below, on real data.
        traced = []
    context = context_with(_Verifier(call, has_device, iter(traced)))
    _check_room(call)
    args, kwargs = _copies(on_host(map_leaves(_loaded, (list(call.args), call.kwargs))))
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
        traced = next(self._traced, None)
        args, kwargs = _as_in_a_run(on_host((tuple(args), kwargs)), traced)
        return context_with(None).run(_Check(name, kernel, args, kwargs, self._call).run, sides)


@dataclass(frozen=True, slots=True)
class _Chunks:
    """One way to cut a call: its cut of this number, in chunks of this length."""

    number: int
    rule: SplitRule
    length: int


class _Check:
    """One kernel call."""

    def __init__(
        self,
        name: str,
        kernel: Declaration,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outer: Call,
    ) -> None:
        self.name, self.args, self.kwargs, self.outer = name, args, kwargs, outer
        self._partials: list[float] = []
        self.kernel = watched(kernel, self._partials.append)
        self._arrays = list(filter(looks_like_array, leaves((args, kwargs))))

    def run(self, sides: list[Side]) -> Any:
        # Only an uncut kernel can be handed another's sparse matrix or table.
        if not all(map(is_plain_array, self._arrays)):
            return self._plain()
        if not self.kernel.options.pure:  # Its one call is made as a run would make it.
            return self._result(sides[-1])
        expected = self._plain() if sides[0] == "cpu" else self._result("gpu")
        for side in sides:
            with contextlib.suppress(*_NO_ROOM):  # It may fit the device only in chunks.
                self._compare(expected, side, None, other_side=side != sides[0])
            for number, rule in enumerate(self._rules(side)):
                for length in _uneven(rule.length):
                    chunks = _Chunks(number, rule, length)
                    self._compare_cut(expected, side, chunks, other_side=side != sides[0])
        return expected

    def _plain(self) -> Any:
        args, kwargs = _copies((list(self.args), self.kwargs))
        try:
            return _copies(context_with(IN_KERNEL).run(self.kernel.fn, *args, **kwargs))
        except WriteError as error:
            raise self._wrote(error, "cpu") from None

    def _as_call(self, side: Side, chunks: _Chunks | None = None) -> Call:
        """The kernel as a pipeline of its own, on whole arrays unless `chunks` is given."""

        def alone(*args: Any, **kwargs: Any) -> Any:
            tracer = tracer_for(args, kwargs)
            assert tracer is not None
            return tracer.bind(self.kernel, args, kwargs)

        options = replace(
            self.outer.options,
            strategy="cpu" if side == "cpu" else "streamed" if chunks else "resident",
            chunk_bytes=None if chunks else 2**62,
            output="host",
            mutates=False,
            host_limit=None,
            progress=False,
        )
        names = [*self.kernel.options.signature.parameters, *["argument"] * len(self.args)]
        call = (self.kernel.name, alone, names[: len(self.args)], self.args, self.kwargs)
        return Call(*call, options, forced=(chunks.number, chunks.length) if chunks else None)

    def _rules(self, side: Side) -> tuple[SplitRule, ...]:
        (operation,) = self._as_call(side).trace(fresh=False).operations.values()
        return operation.traits.rules

    def _result(self, side: Side, chunks: _Chunks | None = None) -> Any:
        try:
            return run_call(self._as_call(side, chunks)).result
        except WriteError as error:
            raise self._wrote(error, side) from None
        except (*_NO_ROOM, MemoryError, OptionError):
            raise
        except Exception as error:
            text = str(error) if isinstance(error, KernelError | PlanError) else repr(error)
            notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
            how = _described(side, chunks)
            raise VerificationError(f"{self.name} fails {how}: {text}{notes}") from error

    def _compare_cut(self, expected: Any, side: Side, chunks: _Chunks, *, other_side: bool) -> None:
        """In these chunks, or in shorter ones if the device has no room."""
        while chunks.length > 1:
            with contextlib.suppress(*_NO_ROOM):
                return self._compare(expected, side, chunks, other_side=other_side)
            chunks = replace(chunks, length=chunks.length // 2)
        return self._compare(expected, side, chunks, other_side=other_side)

    def _compare(
        self, expected: Any, side: Side, chunks: _Chunks | None, *, other_side: bool
    ) -> None:
        found = self._result(side, chunks)
        rule = chunks.rule if chunks else None
        reordered = other_side or (rule is not None and rule.combine == "merge")
        options = self.outer.options

        def tolerance(array: HostArray) -> Tolerance:
            if options.rtol is not None or options.atol is not None:
                return Tolerance(options.rtol or 0.0, options.atol or 0.0, inexact_only=False)
            # Half precision stores data. A kernel that computes in it also returns it.
            dtypes = {x.dtype for x in self._arrays if x.dtype.kind in "fc"} - {np.dtype("f2")}
            epsilon = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0.0)
            scale = max(self._partials, default=0.0)
            rounding = rounding_of(array, epsilon, scale, reordered=reordered)
            if not (share := self.kernel.options.tolerance):
                return rounding
            sizes = Scale.of(array)
            declared = share * (sizes.largest if rule and rule.combine == "merge" else sizes.spread)
            return Tolerance(rounding.relative, (rounding.absolute or 0) + declared, False)

        if difference := disagreement(expected, found, tolerance):
            raise VerificationError(
                f"{self.name} differs from its plain function {_described(side, chunks)}: "
                f"{difference}.\n{_cause(rule)} If the difference is only rounding, pass rtol= and "
                "atol= to verify."
            )

    def _wrote(self, error: WriteError, side: Side) -> VerificationError:
        return VerificationError(
            f"{self.name} writes to its argument {error} on the {side.upper()}.\n"
            f'Declare it with mutates="{error}", or work on a copy.'
        )


def _uneven(total: int) -> Iterator[int]:
    """Two lengths of chunk that, where the axis allows, share no factor and do not divide it."""
    previous = 1
    for parts in (2, 5):
        lengths = range(min(total // parts + 1, total - 1), total)
        suitable = (n for n in lengths if total % n and math.gcd(n, previous) == 1)
        yield (previous := next(suitable, lengths[0]))


def _described(side: Side, chunks: _Chunks | None) -> str:
    if chunks is None:
        return f"on the {side.upper()}, on whole arrays"
    axis = max(axis for axis in chunks.rule.inputs if axis is not None)
    return f"on the {side.upper()}, in chunks of {chunks.length} along axis {axis}"


def _cause(rule: SplitRule | None) -> str:
    if rule is None:
        return (
            "It computes differently on the CPU and the GPU (a cast out of range does), or it is "
            'random or keeps state. Mend the body, or declare where="cpu" or pure=False.'
        )
    if rule.combine == "merge":
        return "Its reduce does not merge the chunks' results into the whole one."
    if rule.index_map.halo:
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
        if name not in arrays:
            return leaf
        return np.asarray(leaf) if isinstance(leaf, np.generic) else _loaded(leaf)

    return map_named_leaves(convert, "", given)


def _check_room(call: Call) -> None:
    nbytes = sum(Spec.of(array).nbytes for _, array in call.arrays())
    if _COPIES * nbytes > (free := free_memory(with_swap=True)):
        raise HostMemoryError(
            f"verify works on copies of whole arrays. These are {format_bytes(nbytes)}, and only "
            f"{format_bytes(free)} of host memory is free.\nVerify on a small part of the data."
        )


def _loaded(leaf: Any) -> Any:
    """Only an uncut kernel can be handed a sparse matrix, and it stays one."""
    is_stored = is_source(leaf) and not objection("", leaf)
    return np.asarray(accepted("a source", leaf)) if is_stored else leaf


def _copies(tree: Any) -> Any:
    return map_leaves(lambda x: normalized(x).copy() if is_plain_array(x) else x, tree)
