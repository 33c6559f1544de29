"""A call's description, worked out once for each callee, specs and plain values."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from residency.introspection.closures import value_key
from residency.introspection.state import State
from residency.io.regions import Hosted
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, values_in
from residency.ir.nodes import Value, ValueId
from residency.ir.samples import Samples
from residency.trace.guesses import Guesses

_numbers = itertools.count()


class Described(NamedTuple):
    description: Description
    number: int | None = None
    """No other has it. None if it is not kept."""
    state: State | None = None
    """That of a fused kernel. The description is good while it holds."""


def abstract_eval(
    callee: Callee,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    samples: Samples,
    guesses: Guesses,
    arrays: Mapping[ValueId, Hosted],
) -> Described:
    """`arrays` has the inputs that a sample may read."""
    cache, key = callee.cache() or (None, None)
    try:
        key = key, *map(_key_of, args), _key_of(tuple(kwargs.items())) if kwargs else None
    except TypeError:
        cache = None
    if cache is not None and (known := cache.get(key)) is not None:
        is_stale = (
            samples.fresh and known.description.sampled and known.number not in samples.described
        )
        if not is_stale and (known.state is None or known.state.holds()):
            return known  # type: ignore[no-any-return]
    samples.arrays, arguments = arrays, Arguments(args, kwargs)
    try:
        described = callee.describe(arguments, samples)
    except Exception:
        if not guesses.behind_any(arguments.values):
            raise
        # The fault may lie in a guess. If it does not, it shows when the call runs.
        return Described(callee.unplanned(arguments))
    finally:
        samples.arrays = {}
    if cache is None or (samples.assumed and callee.is_kernel):
        return Described(described)
    is_fused = callee.is_kernel and described.traits.terms
    state = described.body.state(contents=False) if is_fused else None
    samples.described.add(number := next(_numbers))
    cache[key] = known = Described(described, number, state)
    return known


def _key_of(argument: Any) -> Hashable:
    if (kind := type(argument)) is Value:
        return argument.spec.shape, argument.spec.dtype
    if kind is tuple or (kind is list and values_in(argument)):
        return kind, *map(_key_of, argument)
    key: Hashable = value_key(argument)
    return key
