"""How NumPy's own array for a symbol would lie in memory: its strides, and whether it has a base.

Those decide whether a reshape or a library shares an array or copies it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from residency.core.spec import HostArray
from residency.core.trees import leaves
from residency.ops.primitive import Primitive, is_symbolic
from residency.ops.views import Reshape

Views = tuple[Primitive, ...]
"""The way from a storage to one view of it."""

_WIDEST_GAP = 8


class LazyLayout(Protocol):
    @property
    def trial(self) -> Any:
        """The `Trial` that tells it, if it takes one."""

    def resolved(self, spec: Any) -> Layout:
        """That of the array, which has this spec. Finding it may take a trial."""


class Layout(NamedTuple):
    is_contiguous: bool
    """Whether the array is sure to be in C order, without gaps."""
    strides: tuple[int, ...] | None = None
    """If it is known to have others."""
    base: Any = None
    """If it does not own its memory, something with the size of its base."""
    has_known_owner: bool = True

    @classmethod
    def of(cls, array: Any) -> Layout:
        """That of an array, a source or a spec."""
        is_contiguous = getattr(getattr(array, "flags", None), "c_contiguous", True)
        base = array.base if type(array) is np.ndarray else None
        is_own = base is None or isinstance(base, np.ndarray)
        return cls(
            is_contiguous, None if is_contiguous else array.strides, base if is_own else array
        )

    @property
    def trial(self) -> None:
        return None

    @property
    def has_known_strides(self) -> bool:
        return self.is_contiguous or self.strides is not None

    def has_known_order(self, shape: Sequence[int]) -> bool:
        """A line has only one order, unless it may be a view with gaps."""
        return self.has_known_strides or (sum(n > 1 for n in shape) < 2 and self.base is None)

    def resolved(self, spec: Any) -> Layout:
        return self

    def view(self, spec: Any, views: Views = ()) -> Any:
        """An array with these strides, or else C's. It has no memory, and must not be read.

        None if the views do not fit it.
        """
        steps = itertools.accumulate(spec.shape[:0:-1], mul, initial=spec.dtype.itemsize)
        strides = self.strides or list(steps)[: len(spec.shape)][::-1]
        found = as_strided(np.empty(1, spec.dtype), spec.shape, strides)
        try:
            for view in views:  # A copy would read it.
                if type(view) is Reshape:
                    found = found.reshape(view.shape, copy=False)
                else:
                    found = view.evaluate(found)
        except (ValueError, IndexError):
            return None
        return found


CONTIGUOUS = Layout(True)
UNKNOWN_ORDER = Layout(False)
UNKNOWN = Layout(False, has_known_owner=False)


def are_ordered(tree: Any) -> bool:
    """Whether all of its arrays and symbols are plainly in C order."""
    return all(
        x.flags.c_contiguous if type(x) is np.ndarray else not is_symbolic(x) or x._is_ordered
        for x in leaves(tree)
    )


def strides_like(
    array: HostArray, shape: Sequence[int], *, compact: bool = False
) -> tuple[int, ...]:
    """For another shape: the same order, directions and broadcast axes, and gaps where it has.

    From the fastest axis on, each stride is the one before, times that axis's length and its gap.
    So bytes of shape (5, 4) with strides (-6, 1) give (-102, 1) for the shape (300, 100).
    If `compact`, each gap is of one step, and so is each overlap.
    """
    strides, old, new, old_length, new_length = [0] * array.ndim, 1, 1, 1, 1
    for at in sorted(range(array.ndim), key=lambda axis: (abs(array.strides[axis]), -axis)):
        step = abs(array.strides[at]) // array.itemsize
        if step and array.shape[at] > 1:
            gap = min(math.ceil(step / old) - old_length, _WIDEST_GAP) or int(step % old > 0)
            gap = int(gap != 0) if compact else gap
            old, new = step, new * (new_length + gap if gap >= 0 else 1)  # Windows overlap.
            strides[at] = int(math.copysign(new * array.itemsize, array.strides[at]))
            old_length, new_length = array.shape[at], int(shape[at])
    return tuple(strides)


def is_dense(array: HostArray) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return array.transpose(np.argsort(np.negative(array.strides), stable=True)).flags.c_contiguous


def zeros_laid_out_like(
    like: HostArray, shape: Sequence[int], *, compact: bool = False
) -> HostArray:
    strides = strides_like(like, shape, compact=compact)
    return zeros_with_strides(as_strided(np.empty(1, like.dtype), shape, strides))


def zeros_with_strides(layout: HostArray) -> HostArray:
    if layout.flags.c_contiguous:  # These take no memory until they are written.
        return np.zeros(layout.shape, layout.dtype)
    if is_dense(layout):
        return np.zeros_like(layout)
    low, high = byte_bounds(layout)
    flat, offset = np.zeros(high - low, np.uint8), layout.ctypes.data - low
    return np.ndarray(layout.shape, layout.dtype, flat, offset, layout.strides)
