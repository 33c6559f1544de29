"""Learning the layout of a call's result by making the call again, on small arrays.

That is put off until something asks for the layout, which most programs never do.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.namespaces import is_on_device
from residency.core.spec import HostArray, Spec, storage_of
from residency.core.trees import is_among, leaves, map_leaves
from residency.core.units import KIB
from residency.ir.nodes import Value
from residency.ops.elementwise import ARITHMETIC
from residency.ops.inference import MOST_ELEMENTS, filled
from residency.ops.primitive import is_symbolic
from residency.trace.layouts import (
    UNKNOWN_ORDER,
    Layout,
    LazyLayout,
    Views,
    strides_like,
    zeros_laid_out_like,
)

#: An array of no more elements may hold axes or counts, so a trial needs its values.
_LARGEST_TABLE = 64
#: A chain of more trials is run, so that a long loop does not keep them all.
_LONGEST_CHAIN = 10_000
_OPERATORS, _SMALLEST_ELIDED = {each.ufunc for each in ARITHMETIC.values()}, 256 * KIB
#: No other argument is kept or passed on, since using it again might have an effect.
_PLAIN = (int, float, complex, str, slice, range, type, np.generic, np.dtype, np.ufunc)


class TrialLayout(NamedTuple):
    """That of one of a trial's results."""

    trial: Trial
    place: int
    otherwise: Layout
    may_alias: bool
    """Whether it may be an operand, whose owner the trial does not show."""

    def resolved(self, spec: Any) -> Layout:
        """That of the real result, which has this spec."""
        if (small := self.trial.results().get(self.place)) is None or not shows(small, spec):
            return self.otherwise
        base = None
        if small.base is not None:
            share = storage_of(small).nbytes / max(small.nbytes, 1)
            base = Spec([round(share * spec.size)], spec.dtype)
        strides = None if small.flags.c_contiguous else strides_like(small, spec.shape)
        if self.may_alias:
            return self.otherwise._replace(is_contiguous=strides is None, strides=strides)
        return Layout(strides is None, strides, base)


class Operand:
    """What a trial keeps of an array, or of a symbol."""

    __slots__ = ("is_guess", "layout", "spec", "views")

    def __init__(self, layout: LazyLayout, spec: Any, views: Views = ()) -> None:
        if type(layout) is Layout and type(layout.base) is np.ndarray:
            layout = layout._replace(base=None)
        self.layout, self.spec, self.views, self.is_guess = layout, spec, views, False

    @property
    def has_known_order(self) -> bool:
        return self.layout.resolved(self.spec).has_known_order(self.spec.shape)

    def assumed(self) -> Any:
        """An array with its strides, taking an unknown order for C's. It must not be read."""
        return self.layout.resolved(self.spec).view(self.spec, self.views)


class Trial:
    __slots__ = (
        "_arguments",
        "_depth",
        "_function",
        "_lengths",
        "_results",
        "_specs",
        "_waiting",
        "is_pending",
    )

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, lengths: Sequence[int]
    ) -> None:
        """Axes are shortened to the first of the `lengths` that works."""
        self._function, self._lengths, self._depth = function, lengths, 1
        self.is_pending = False
        """Whether it is to be repeated after the next graph break."""
        self._waiting: list[Trial] = []
        self._specs: dict[int, Any] = {}
        self._results: dict[int, HostArray] | None = None
        self._arguments: list[Any] = []  # `repeat_after` takes hold of it while it is filled.
        self._arguments += list(map(self._kept, args)), kwargs and self._kept(kwargs)

    def layout(
        self, place: int, spec: Any, otherwise: Layout, *, may_alias: bool = False
    ) -> TrialLayout:
        """For the result's leaf at that place."""
        self._specs[place] = spec
        return TrialLayout(self, place, otherwise, may_alias)

    def results(self) -> dict[int, HostArray]:
        """By their places. There are none if it fails."""
        stack = [self]
        while stack:
            if (trial := stack[-1])._waiting:
                stack.append(trial._waiting.pop())
            elif stack.pop()._results is None:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    trial._results, trial._arguments, trial._depth = trial._run(), [], 0
        return self._results or {}

    def repeat_after(self, segments: Any, value: Value, receive: Callable[..., None]) -> None:
        """Once a graph break has made this value, and `receive` has been told, it may show more."""
        arguments, self.is_pending = self._arguments, True

        def restart(real: Any, outcome: object) -> None:
            self._arguments, self._results, self.is_pending = arguments, None, False
            receive(real, outcome)

        segments.awaiting.append((value, restart))

    def _kept(self, x: Any) -> Any:
        if is_symbolic(x):
            return self._operand_for(x)
        if x is None or x is Ellipsis or isinstance(x, _PLAIN):
            return x
        if type(x) in (list, tuple, dict):
            return map_leaves(self._kept, x)
        if type(x) is np.ndarray and x.size <= _LARGEST_TABLE:
            return _laid_out_like(x, x)
        if isinstance(x, np.ndarray) or is_on_device(x):
            return Operand(Layout.of(x), Spec.of(x))
        self._lengths = ()
        return None

    def _operand_for(self, symbol: Any) -> Operand:
        is_guess, storage = not symbol._is_known, symbol._storage
        layout, version = storage.lazy_layout, storage.version
        operand = Operand(layout, version.last.spec, symbol._views)
        if earlier := layout.trial:
            if earlier._depth > _LONGEST_CHAIN:
                earlier.results()
            self._waiting.append(earlier)
            self._depth = max(self._depth, earlier._depth + 1)
        if is_guess and not symbol._is_ordered:  # A length of 1 would hide any order but C's.
            operand.layout = UNKNOWN_ORDER
        operand.is_guess = is_guess

        def receive(real: Any, outcome: object) -> None:
            operand.layout, operand.spec, operand.is_guess = layout, real, False
            self._waiting += [earlier] if earlier else []
            if type(real) is not Spec:  # A kernel has returned no array.
                self._arguments[:] = map_leaves(
                    lambda x: real if x is operand else x, self._arguments
                )

        if version.value and (is_guess or (earlier and earlier.is_pending)):
            self.repeat_after(symbol._tracer.segments, version.value, receive)
        return operand

    def _run(self) -> dict[int, HostArray]:
        """Operands of unknown order are tried in C's and in Fortran's, which must not matter."""
        operands = [x for x in leaves(self._arguments) if type(x) is Operand]
        if any(x.is_guess and min(x.spec.shape, default=2) < 2 for x in operands):
            return {}  # The real length may show an order that this one hides.
        orders = "C" if all(x.has_known_order for x in operands) else "CF"
        found: dict[int, HostArray] = {}
        for length in self._lengths:
            with contextlib.suppress(Exception):
                if not self._is_small(operands, length):
                    break
                first, *others = (self._call(length, order) for order in orders)
                pairs = ((at, x, [each[at] for each in others]) for at, x in first.items())
                found = {at: x for at, x, rest in pairs if all(_lie_alike(x, y) for y in rest)}
                if all(shows(first.get(at), spec) for at, spec in self._specs.items()):
                    break
        return found

    def _is_small(self, operands: Sequence[Operand], length: int) -> bool:
        """A result is taken to shrink as much as any operand does."""
        shapes = [x.assumed().shape for x in operands]
        sizes = [(math.prod(min(n, length) for n in x), max(math.prod(x), 1)) for x in shapes]
        share = min((small / size for small, size in sizes), default=0)
        results = (spec.size * share for spec in self._specs.values())
        return bool(max([*results, *(small for small, _ in sizes)]) <= MOST_ELEMENTS)

    def _call(self, length: int, unknown_order: Any) -> dict[int, HostArray]:
        def shortened(x: Any) -> Any:
            if type(x) is Operand:
                real = x.assumed()
                content = filled(Spec.of(real), [min(n, length) for n in real.shape])
                is_known = x.has_known_order
                return _laid_out_like(real, content) if is_known else content.copy(unknown_order)
            if type(x) is np.ndarray and x.ndim and x.dtype.kind not in "iu":
                return _laid_out_like(x, x[tuple(map(slice, [length] * x.ndim))])
            # A large integer is a length, a count or an index.
            return length - 1 if isinstance(x, int | np.integer) and x > 2 * length else x

        args, kwargs = map_leaves(shortened, self._arguments)
        given = [x for x in leaves((args, kwargs)) if type(x) is np.ndarray]
        return {
            place: np.array(x) if np.isscalar(x) else x
            for place, x in enumerate(leaves(self._function(*args, **kwargs)))
            # A view's gaps may depend on the lengths, where an operand's own are known.
            if is_among(x, given) or not any(np.may_share_memory(x, each) for each in given)
        }


def index_small(x: Any, *items: Any) -> Any:
    """What a trial calls for `x[items]`, since its `x` is too short for the real index."""

    def item(each: Any) -> Any:
        if type(each) is slice:
            return slice(None, None, -1 if (each.step or 1) < 0 else 1)
        if each is None or each is Ellipsis:
            return each
        return np.full_like(each, np.asarray(each).dtype == bool)

    return x[tuple(map(item, items))]


def as_optimized(args: Sequence[Any]) -> Callable[..., Any]:
    """What a trial calls for `einsum` with `optimize`, given the real arguments.

    The real lengths choose the path, and their ranking orders the axes along the way.
    """
    shapes = [x.shape if is_symbolic(x) or type(x) is np.ndarray else None for x in args]

    def einsum(*small: Any, optimize: Any, **options: Any) -> Any:
        lengths, blank, ranked = (
            sorted({0, 1}.union(*filter(None, shapes))),
            list(small),
            list(small),
        )
        for at, shape in enumerate(shapes):
            if shape:
                blank[at] = np.broadcast_to(0, shape)
                ranked[at] = zeros_laid_out_like(small[at], list(map(lengths.index, shape)))
        return np.einsum(*ranked, optimize=np.einsum_path(*blank, optimize=optimize)[0], **options)

    return einsum


def without_elision(callee: Any, args: Sequence[Any], spec: Spec | None) -> Any:
    """What a trial calls for a primitive. It gives None where elision would change the order.

    NumPy's operators may put a large result in an operand that is a temporary. `spec` is that
    of the result, unless it is a guess.
    """
    is_small = spec is not None and spec.nbytes < _SMALLEST_ELIDED
    if is_small or getattr(callee, "ufunc", None) not in _OPERATORS:
        return callee.evaluate
    may_be_temporary = list(map(_may_be_temporary, args))

    def evaluate(*operands: Any) -> Any:
        result = callee.evaluate(*operands)
        for x in map(np.asarray, itertools.compress(operands, may_be_temporary)):
            fits = (x.shape, x.dtype) == (result.shape, result.dtype) and x.base is None
            if fits and x.strides != result.strides:
                return None
        return result

    return evaluate


def _may_be_temporary(x: Any) -> bool:
    if is_symbolic(x):
        return not (x._views or x._storage.argument)
    return type(x) is np.ndarray and x.base is None


def _laid_out_like(like: HostArray, content: HostArray) -> HostArray:
    if like.flags.c_contiguous:
        return content.copy()
    (array := zeros_laid_out_like(like, content.shape))[...] = content
    return array


def _lie_alike(one: HostArray, other: HostArray) -> bool:
    return (one.strides, one.base is None) == (other.strides, other.base is None)


def shows(small: Any, spec: Any) -> bool:
    """Whether the strides of a trial's result tell those of the real one."""
    if type(small) is not np.ndarray or (small.ndim, small.dtype) != (spec.ndim, spec.dtype):
        return False
    return all(min(n, 2) <= m for m, n in zip(small.shape, spec.shape, strict=True))
