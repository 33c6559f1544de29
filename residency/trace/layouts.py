"""How NumPy's own array for a symbol would lie in memory: its strides, and whether it has a base.

Those decide whether a reshape or a library shares an array or copies it. Where they are not plain,
the call that made the array is made again on small arrays, once something asks.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from residency.core.context import IN_KERNEL, context_with
from residency.core.namespaces import is_on_device
from residency.core.spec import HostArray, Spec, storage_of
from residency.core.trees import leaves, map_leaves
from residency.ops.inference import filled
from residency.ops.primitive import Primitive, is_symbolic
from residency.ops.views import Reshape

Views = tuple[Primitive, ...]
"""The way from a storage to one view of it."""

#: A trial shortens axes to the first of these that works.
_LENGTHS = (5, 64)
_MOST_ELEMENTS = 2**20
#: An array of no more elements may hold axes or counts, so a trial needs its values.
_LARGEST_TABLE = 64
_WIDEST_GAP = 8
#: A chain of more trials is run, so that a long loop does not keep them all.
_LONGEST_CHAIN = 10_000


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
    def has_known_strides(self) -> bool:
        return self.is_contiguous or self.strides is not None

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


CONTIGUOUS, UNORDERED, UNKNOWN = Layout(True), Layout(False), Layout(False, has_known_owner=False)


class TrialLayout(NamedTuple):
    """That of one of a trial's results."""

    trial: Trial
    place: int
    otherwise: Layout

    def resolved(self, spec: Any) -> Layout:
        if (small := self.trial.results().get(self.place)) is None or not _shows(small, spec):
            return self.otherwise
        base = None
        if small.base is not None:
            share = storage_of(small).nbytes / max(small.nbytes, 1)
            base = Spec([round(share * spec.size)], spec.dtype)
        strides = None if small.flags.c_contiguous else _strides_like(small, spec.shape)
        return Layout(strides is None, strides, base)


class _Operand(NamedTuple):
    layout: Layout | TrialLayout
    spec: Any
    views: Views = ()


class Trial:
    """A call, to be made on small arrays that lie as its own do. It keeps none of those alive."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._operands = function, list[_Operand]()
        self._arguments = map_leaves(self._set_aside, (args, kwargs))
        self._specs: dict[int, Any] = {}
        self._results: dict[int, HostArray] | None = None
        self._depth: int = 1 + max((each._depth for each in self._waiting()), default=0)

    def layout(self, place: int, spec: Any, otherwise: Layout) -> TrialLayout:
        """For the result's leaf at that place."""
        self._specs[place] = spec
        return TrialLayout(self, place, otherwise)

    def results(self) -> dict[int, HostArray]:
        """By their places. There are none if it fails."""
        stack = [self]
        while stack:
            if waiting := stack[-1]._waiting():
                stack += waiting
            elif (trial := stack.pop())._results is None:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    trial._results = context_with(IN_KERNEL).run(trial._run)
                trial._operands, trial._arguments = [], None
        return self._results or {}

    def _waiting(self) -> list[Trial]:
        trials = (x.layout.trial for x in self._operands if type(x.layout) is TrialLayout)
        return [each for each in trials if each._results is None]

    def _set_aside(self, x: Any) -> Any:
        if is_symbolic(x):
            operand = _Operand(x._storage.source, x._storage.version.last.spec, x._views)
            if type(own := operand.layout) is TrialLayout and own.trial._depth > _LONGEST_CHAIN:
                own.trial.results()
        elif type(x) is np.ndarray and x.size <= _LARGEST_TABLE:
            return _copied(x, x.shape, x)
        elif isinstance(x, np.ndarray) or is_on_device(x):
            operand = _Operand(Layout.of(x)._replace(base=None), Spec.of(x))
        else:
            return x
        self._operands.append(operand)
        return _Operand

    def _run(self) -> dict[int, HostArray]:
        """Operands of unknown order are tried in C's and in Fortran's, which must not matter."""
        found: dict[int, HostArray] = {}
        for length in _LENGTHS:
            with contextlib.suppress(Exception):
                made = [_small(operand, length) for operand in self._operands]
                found = self._call([x for x, _ in made], length)
                is_long_enough = all(_shows(found.get(at), x) for at, x in self._specs.items())
                if not all(is_known for _, is_known in made):
                    first, found = found, {}
                    other = self._call([x if sure else x.copy("F") for x, sure in made], length)
                    found = {at: x for at, x in first.items() if _lie_alike(x, other[at])}
                if is_long_enough:
                    break
        return found

    def _call(self, arrays: Sequence[HostArray], length: int) -> dict[int, HostArray]:
        remaining = iter(arrays)

        def shortened(x: Any) -> Any:
            if type(x) is np.ndarray and x.dtype.kind not in "iu" and x.ndim:
                return _copied(x, shape := np.minimum(x.shape, length), x[(*map(slice, shape),)])
            is_long = isinstance(x, int | np.integer) and x > 2 * length
            return next(remaining) if x is _Operand else length - 1 if is_long else x

        args, kwargs = map_leaves(shortened, self._arguments)
        given = [x for x in leaves((args, kwargs)) if type(x) is np.ndarray]
        return {
            place: np.array(x) if np.isscalar(x) else x
            for place, x in enumerate(leaves(self._function(*args, **kwargs)))
            if not any(np.may_share_memory(x, each) for each in given)
        }


def _small(operand: _Operand, length: int) -> tuple[HostArray, bool]:
    """And whether its order is known."""
    layout = operand.layout.resolved(operand.spec)
    view = layout.view(operand.spec, operand.views)
    if math.prod(shape := [min(n, length) for n in view.shape]) > _MOST_ELEMENTS:
        raise MemoryError
    content = filled(Spec.of(view), shape)
    is_known = layout.has_known_strides or is_flat(operand.spec.shape)
    return _copied(view, shape, content) if is_known else content.copy(), is_known


def _lie_alike(one: HostArray, other: HostArray) -> bool:
    return (one.strides, one.base is None) == (other.strides, other.base is None)


def _copied(like: HostArray, shape: Any, content: HostArray) -> HostArray:
    if like.flags.c_contiguous:
        return np.array(content, order="C")
    layout = as_strided(np.empty(1, like.dtype), shape, _strides_like(like, shape))
    (array := zeros_with_strides(layout))[...] = content
    return array


def _shows(small: Any, spec: Any) -> bool:
    """Whether the strides of a trial's result tell those of the real one."""
    if type(small) is not np.ndarray or (small.ndim, small.dtype) != (spec.ndim, spec.dtype):
        return False
    return all(min(n, 2) <= m for m, n in zip(small.shape, spec.shape, strict=True))


def _strides_like(array: HostArray, shape: Sequence[int]) -> tuple[int, ...]:
    """For another shape: the same order, directions and broadcast axes, and gaps where it has."""
    strides, old, new = [0] * array.ndim, 1, 1
    lengths = (1, 1)
    for at in np.argsort(np.abs(array.strides), stable=True).tolist():
        step = abs(array.strides[at]) // array.itemsize
        if step and array.shape[at] > 1:
            gap = min(-(-step // old) - lengths[0], _WIDEST_GAP)
            old, new = step, new * (lengths[1] + gap if gap >= 0 else 1)
            strides[at] = int(math.copysign(new * array.itemsize, array.strides[at]))
            lengths = array.shape[at], int(shape[at])
    return tuple(strides)


def is_flat(shape: Sequence[int]) -> bool:
    return sum(n > 1 for n in shape) < 2


def is_dense(array: HostArray) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return array.transpose(np.argsort(np.negative(array.strides), stable=True)).flags.c_contiguous


def zeros_with_strides(layout: HostArray) -> HostArray:
    if layout.flags.c_contiguous:  # These take no memory until they are written.
        return np.zeros(layout.shape, layout.dtype)
    if is_dense(layout):
        return np.zeros_like(layout)
    low, high = byte_bounds(layout)
    flat, offset = np.zeros(high - low, np.uint8), layout.ctypes.data - low
    return np.ndarray(layout.shape, layout.dtype, flat, offset, layout.strides)
