"""Learning what a kernel returns, by calling it on a small synthetic sample.

A sample shrinks every axis that may be cut and keeps the others. Answers are remembered, since one
slice can already be slow. A global or a closure may change behind a remembered answer, so runs
check every result against it, and the pipeline samples afresh when one differs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from residency.core.costs import Side
from residency.core.spec import Spec, resized
from residency.core.trees import named_leaves
from residency.core.units import MIB
from residency.graph.calls import Arguments, Body, Returns
from residency.graph.nodes import Value
from residency.graph.splits import Axis, fitting_places, locate

Sampler = Callable[[str, Body, Side, Sequence[Spec]], Returns | None]
"""Calls a named kernel on arrays of these specs, and describes the result.

It gives None where that side cannot be reached now.
"""

_REMEMBERED_PER_KERNEL = 64
_LENGTHS = (7, 11, 5, 13, 3, 2)


@dataclass(frozen=True, slots=True)
class Outputs:
    returns: Returns
    places: tuple[tuple[int, ...], ...]
    """For each axis that may be cut, its place in each output."""
    assumed: bool = False
    """Whether no sample could be taken, since the kernel's side is out of reach."""


Memory = dict[object, Outputs]


class Samples:
    """The samples of one trace. With `fresh`, it ignores what earlier traces learned."""

    def __init__(self, sampler: Sampler, *, fresh: bool) -> None:
        self._sampler = sampler
        self._fresh = fresh
        self._taken: set[object] = set()
        self.used_memory = False

    def learn(
        self, kernel: str, memory: Memory, body: Body, side: Side, axes: Sequence[Axis]
    ) -> tuple[Outputs | None, bool]:
        """A call's outputs, if a sample can tell, and whether they were only remembered."""
        key = _key(body.arguments)
        taken_here = (id(memory), key) in self._taken
        if (taken_here or not self._fresh) and (known := memory.get(key)):
            self.used_memory |= not taken_here
            return known, not taken_here
        outputs = self._take(kernel, body, side, axes)
        if outputs is not None and not outputs.assumed and key is not None:
            if len(memory) >= _REMEMBERED_PER_KERNEL:
                memory.clear()
            memory[key] = outputs
            self._taken.add((id(memory), key))
        return outputs, False

    def _take(
        self, kernel: str, body: Body, side: Side, axes: Sequence[Axis], avoid: Sequence[int] = ()
    ) -> Outputs | None:
        specs = [value.spec for value in body.arguments.values]
        lengths = _sample_lengths(specs, axes, avoid)
        for axis, length in zip(axes, lengths, strict=True):
            specs = [resized(spec, at, length) for spec, at in zip(specs, axis.inputs, strict=True)]
        if any(spec.size == 0 for spec in specs):
            return None
        result = self._sampler(kernel, body, side, specs)
        if result is None:
            return _assumed(body.arguments.values, axes)
        sampled = as_tuple(result)
        if not avoid and any(len(fitting_places(spec, axes, lengths)) > 1 for spec in sampled):
            # The kernel makes an axis of its own, which happens to be as long as the sample's.
            return self._take(kernel, body, side, axes, avoid=lengths)
        places = locate(kernel, sampled, axes, lengths)
        full = list(sampled)
        for axis, place in zip(axes, places, strict=True):
            full = [resized(spec, at, axis.length) for spec, at in zip(full, place, strict=True)]
        return Outputs(shaped_like(result, full), places)


def _assumed(inputs: Sequence[Value], axes: Sequence[Axis]) -> Outputs | None:
    """A result like the first input that has every axis. It serves a plan that will not run."""
    lengths = [axis.length for axis in axes]
    for value in inputs:
        if fitting_places(value.spec, axes, lengths):
            return Outputs(value.spec, locate(value.name, [value.spec], axes, lengths), True)
    return None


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
        lengths.append(offered if may_grow else min(offered, axis.length))
    return lengths


def _key(arguments: Arguments) -> tuple[object, ...] | None:
    """What a sample's result may depend on, or None if an argument cannot be hashed."""
    key = tuple(
        (name, leaf.spec) if isinstance(leaf, Value) else (name, type(leaf), leaf)
        for name, leaf in named_leaves("", (arguments.args, arguments.kwargs))
    )
    try:
        hash(key)
    except TypeError:
        return None
    return key
