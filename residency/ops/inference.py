"""What a library's function returns, from calls on small arrays.

Each long axis is shortened, and then lengthened by one step in a call of its own. The result's
lengths must be linear in those of the operands, which a last call checks by changing all at once.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.spec import HostArray, Spec, storage_of
from residency.core.trees import leaves
from residency.ir.calls import Returns
from residency.ir.samples import shaped_like

MOST_ELEMENTS = 2**22


class Inferred(NamedTuple):
    returns: Returns
    places: Mapping[str, tuple[int, ...]]
    """For each label whose axis every result keeps, its place in each."""
    may_alias: bool = False
    gives_an_array: bool = False
    keeps_order: bool = False
    trial: Callable[[], tuple[Any, list[HostArray]]] | None = None
    """Makes the smallest call again, and gives its result and its operands."""


def infer(
    call: Callable[[Sequence[HostArray]], Any],
    operands: Sequence[Spec | HostArray],
    dims: Sequence[str],
    lengths: Mapping[str, int],
    shortest: int | None,
    *,
    is_guess: bool = False,
) -> Inferred | None:
    """None if the call fails, or gives anything but arrays.

    `dims` has a label for each axis that may be cut, and a dot for each other. Those others
    keep a length up to `shortest`. An operand that is an array is used as it is. A guess is left
    unchecked, since the real result corrects it.
    """
    kept = {n for x in operands if not isinstance(x, Spec) for n in x.shape}
    keys: list[list[Any]] = [
        [label if label != "." and n > 1 else n for label, n in zip(own, x.shape, strict=True)]
        for own, x in zip(dims, operands, strict=True)
    ]
    whole = {key for own in keys for key in own if isinstance(key, int)}
    long = sorted(n for n in whole - kept if shortest is not None and n > shortest)
    # The lengths keep their order and their parity, and a step apart they still differ.
    small: dict[Hashable, int] = {
        n: (shortest or 0) + 2 + 4 * at + n % 2 for at, n in enumerate(long)
    }
    small |= {label: 2 for label, n in lengths.items() if n > 1}

    def attempt(sizes: Mapping[Any, int]) -> tuple[Any, list[HostArray]]:
        shapes = [[sizes.get(key, key) for key in own] for own in keys]
        if shortest and max(map(math.prod, shapes), default=0) > MOST_ELEMENTS:
            raise MemoryError
        pairs = zip(operands, shapes, strict=True)
        arrays = [filled(x, shape) if isinstance(x, Spec) else x.copy() for x, shape in pairs]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return call(arrays), arrays

    try:
        result, arrays = attempt(small)
        parts = result if isinstance(result, tuple) else [result]
        if not all(type(x) is np.ndarray or isinstance(x, np.generic) for x in parts):
            return None
        shapes, places = [np.array(x.shape, int) for x in parts], {}
        other = {key: n + (1 if isinstance(key, str) else 4) for key, n in small.items()}
        expected = shapes
        for key, length in small.items():
            step, real = (1, lengths[key]) if isinstance(key, str) else (2, key)
            longer = leaves(attempt(small | {key: length + step})[0])
            growth = [
                np.subtract(a.shape, b.shape).astype(int)
                for a, b in zip(longer, parts, strict=True)
            ]
            shapes = [s + g * (real - length) // step for s, g in zip(shapes, growth, strict=True)]  # type: ignore[operator]
            steps = (other[key] - length) // step
            expected = [s + g * steps for s, g in zip(expected, growth, strict=True)]
            if isinstance(key, str) and all(abs(g).sum() == g.sum() == 1 for g in growth):
                places[key] = tuple(int(g.argmax()) for g in growth)
        if small and not is_guess:
            found = [x.shape for x in leaves(attempt(other)[0])]
            if found != [tuple(shape) for shape in expected]:
                return None
        specs = [Spec(shape.clip(0), x.dtype) for shape, x in zip(shapes, parts, strict=True)]
    except Exception:  # If the fault is real, the call raises it again on the real data.
        return None
    # A view or its operand may be empty here, and not for the real data.
    may_alias = any(
        storage_of(x) is storage_of(y) or np.may_share_memory(x, y) for x in parts for y in arrays
    )
    # An axis of length 1 hides its place in the order.
    hides_order = is_guess and any(x.ndim > 1 and min(x.shape) < 2 for x in parts)
    keeps_order = not hides_order and all(x.flags.c_contiguous for x in parts)
    traits = may_alias, type(result) is np.ndarray, keeps_order
    return Inferred(shaped_like(result, specs), places, *traits, lambda: attempt(small))


def filled(spec: Spec, shape: Sequence[int]) -> HostArray:
    """Integers are valid indices, a line of floats rises, and a matrix is positive definite."""
    size = math.prod(shape)
    x = np.linspace(0.25, 0.75, size).reshape(shape) * (spec.dtype.kind in "fcb")
    if len(shape) > 1 and shape[-1] * shape[-2] <= MOST_ELEMENTS:
        x = x / max(shape[-1], 1) + np.eye(shape[-2], shape[-1])
    return np.asarray(x).astype(spec.dtype)
