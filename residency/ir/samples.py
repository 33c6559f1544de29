"""Learning what a kernel returns, by calling it on a small synthetic sample.

A sample shrinks every axis that may be cut and keeps the others. Answers are remembered, since one
slice can already be slow. A global or a closure may change behind a remembered answer, so runs
check every result against it, and the pipeline samples afresh when one differs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from residency.core.costs import Side
from residency.core.errors import KernelError
from residency.core.spec import HostArray, Spec, resized
from residency.core.trees import named_leaves
from residency.core.units import MIB, rounded_up
from residency.ir.calls import Arguments, Body, Memory, Returns
from residency.ir.nodes import ONE_TO_ONE, IndexMap, Value, ValueId
from residency.ir.splits import Axis, fitting_places, locate

Sampled = Spec | HostArray
"""An input of a sample: a spec to fill with synthetic data, or a real array."""
Sampler = Callable[[str, Body, Side, Sequence[Sampled]], Returns | None]
"""Calls a named kernel on these inputs, and describes the result.

It gives None where that side cannot be reached now.
"""

_LENGTHS = (7, 11, 5, 13, 3, 2)


class EffectError(KernelError):
    """A kernel wrote to an input that it does not name in `mutates`, or has state."""


@dataclass(frozen=True, slots=True)
class SampledOutputs:
    returns: Returns
    places: tuple[tuple[int, ...], ...]
    """For each axis that may be cut, its place in each output."""
    assumed: bool = False
    """Whether no sample could be taken, since the kernel's side is out of reach."""


class Samples:
    """The samples of one trace. With `fresh`, it ignores what earlier traces learned."""

    def __init__(self, sampler: Sampler, *, fresh: bool, reads_data: bool = True) -> None:
        self.reads_data = reads_data
        """False in a trace for a plan, which has only samples to go on."""
        self._sampler = sampler
        self.fresh = fresh
        self._taken: set[object] = set()
        self.described: set[int] = set()
        """The numbers of the descriptions that were made with them."""
        self.used_memory = False
        self.assumed = False
        self.arrays: Mapping[ValueId, Any] = {}
        """The inputs that are on the host."""
        self.room: Callable[[], float] = lambda: math.inf
        """The memory that a run may have. A rule may choose its way by that."""
        self.watch: Callable[[], AbstractContextManager[None]] = nullcontext
        """Is entered around each sample."""

    def learn(
        self, kernel: str, memory: Memory, body: Body, side: Side, axes: Sequence[Axis]
    ) -> tuple[SampledOutputs | None, bool]:
        """A call's outputs, if a sample can tell, and whether they were only remembered."""
        key = key_of(body.arguments, *(axis.index_map for axis in axes))
        taken_here = (id(memory), key) in self._taken
        if (taken_here or not self.fresh) and (known := memory.get(key)):
            self.used_memory |= not taken_here
            return known, not taken_here
        with self.watch():
            outputs = self._take(kernel, body, side, axes)
        self.assumed |= outputs is None or outputs.assumed
        if outputs is not None and not outputs.assumed and key is not None:
            memory[key] = outputs
            self._taken.add((id(memory), key))
        return outputs, False

    def _take(
        self, kernel: str, body: Body, side: Side, axes: Sequence[Axis], avoid: Sequence[int] = ()
    ) -> SampledOutputs | None:
        specs = [value.spec for value in body.arguments.values]
        lengths = _sample_lengths(specs, axes, avoid)
        for axis, length in zip(axes, lengths, strict=True):
            specs = [resized(spec, at, length) for spec, at in zip(specs, axis.inputs, strict=True)]
        if any(spec.size == 0 for spec in specs):
            return None
        given = with_tables(specs, body.arguments.values, [a.inputs for a in axes], self.arrays)
        if body.merge is not None:
            return self._take_partial(kernel, body, side, given)
        result = self._sampler(kernel, body, side, given)
        if result is None:
            return _assumed(body.arguments.values, axes)
        sampled, state = without_state(kernel, body, as_tuple(result))
        if not avoid and any(len(fitting_places(spec, axes, lengths)) > 1 for spec in sampled):
            # The kernel makes an axis of its own, which happens to be as long as the sample's.
            return self._take(kernel, body, side, axes, avoid=lengths)
        places = locate(kernel, sampled, axes, lengths)
        full = list(sampled)
        for axis, length, place in zip(axes, lengths, places, strict=True):
            more = (axis.length - length) // axis.index_map.take * axis.index_map.give
            pairs = zip(full, place, strict=True)
            full = [resized(spec, at, spec.shape[at] + more) for spec, at in pairs]
        return SampledOutputs(shaped_like(result, [*full, *state]), places)

    def _take_partial(
        self, kernel: str, body: Body, side: Side, specs: Sequence[Sampled]
    ) -> SampledOutputs | None:
        """A partial result may be any object, and then only the real one can tell."""
        try:
            result = self._sampler(kernel, body, side, specs)
        except EffectError:
            raise
        except Exception:
            return None
        return None if result is None else SampledOutputs(result, ())


def with_tables(
    specs: Sequence[Spec],
    values: Sequence[Value],
    rules: Iterable[Sequence[int | None]],
    arrays: Mapping[ValueId, Any],
) -> list[Sampled]:
    """The real array for each input that is never cut, if it is in memory.

    It may be a footprint or a table of offsets, and compiled code can crash on a made-up one.
    """
    chunked = {at for axes in rules for at, axis in enumerate(axes) if axis is not None}
    return [
        x
        if chunked and at not in chunked and isinstance(x := arrays.get(value.id), np.ndarray)
        else spec
        for at, (spec, value) in enumerate(zip(specs, values, strict=True))
    ]


def _assumed(inputs: Sequence[Value], axes: Sequence[Axis]) -> SampledOutputs | None:
    """A result like the first input that has every axis. It serves a plan that will not run."""
    lengths = [axis.length for axis in axes]
    for value in inputs:
        plain = [replace(axis, index_map=ONE_TO_ONE) for axis in axes]
        for places in fitting_places(value.spec, plain, lengths):
            spec = value.spec
            for axis, at in zip(axes, places, strict=True):
                kept = max(axis.length - (0 if axis.index_map.trim else axis.index_map.halo), 0)
                spec = resized(spec, at, -(-kept * axis.index_map.give // axis.index_map.take))
            return SampledOutputs(spec, tuple((at,) for at in places), assumed=True)
    return None


def without_state(
    kernel: str, body: Body, specs: Sequence[Spec]
) -> tuple[Sequence[Spec], Sequence[Spec]]:
    """The results that are cut, and then any state that the kernel carries."""
    if body.resume is None:
        return specs, ()
    if len(specs) < 2:
        raise KernelError(
            f"{kernel} has carry, and returns only {specs[0]}.\n"
            "Return its results and then the state, in a tuple."
        )
    return specs[:-1], specs[-1:]


def as_tuple(returns: Returns) -> tuple[Spec, ...]:
    return returns if isinstance(returns, tuple) else (returns,)


def shaped_like(result: object, specs: Sequence[Spec]) -> Returns:
    """`specs` as one spec, a tuple or a named tuple, whichever `result` is."""
    if not isinstance(result, tuple | list):
        return specs[0]
    make: Callable[[Sequence[Spec]], tuple[Spec, ...]] = getattr(result, "_make", tuple)
    return make(specs)


def _sample_lengths(specs: Sequence[Spec], axes: Sequence[Axis], avoid: Sequence[int]) -> list[int]:
    """Short lengths unlike any other in the call, so that each axis is recognized in the result."""
    used = {length for spec in specs for length in spec.shape} | set(avoid)
    slices = list(specs)
    for axis in axes:
        slices = [resized(spec, at, 1) for spec, at in zip(slices, axis.inputs, strict=True)]
    costly = len(axes) > 4 or any(spec.nbytes > MIB for spec in slices)
    unused = [length for length in (sorted(_LENGTHS) if costly else _LENGTHS) if length not in used]
    lengths = []
    for axis, offered in zip(axes, itertools.chain(unused, itertools.repeat(2)), strict=False):
        may_grow = axis.length == 0 or (axis.length > 1 and (bool(avoid) or not costly))
        if axis.index_map == ONE_TO_ONE:
            lengths.append(offered if may_grow else min(offered, axis.length))
        else:
            lengths.append(like_the_last_chunk(axis.length, axis.index_map, offered))
    return lengths


def like_the_last_chunk(length: int, index_map: IndexMap, strides: int) -> int:
    """A length of both halos and `strides` strides, which ends as the whole axis does."""
    return min(
        rounded_up(index_map.halo, index_map.take)
        + strides * index_map.take
        + length % index_map.take,
        length,
    )


def key_of(arguments: Arguments, *more: object, floats: bool = True) -> tuple[object, ...] | None:
    """What a sample may depend on, or None if an argument cannot be hashed."""
    key = tuple(
        (name, leaf.spec) if isinstance(leaf, Value) else (name, type(leaf), leaf)
        for name, leaf in named_leaves("", (arguments.args, arguments.kwargs))
        if floats or not isinstance(leaf, float | np.floating)
    )
    try:
        hash(key)
    except TypeError:
        return None
    return (*key, *more)
