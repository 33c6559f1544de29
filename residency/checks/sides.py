"""Holding a kernel that has one body for both sides to NumPy's answer, on real data.

On the GPU that body computes as CuPy does, which flushes subnormal values, saturates casts and
wraps indices. So a piece of a chunk, with its least and greatest values, goes through both sides.
A kernel whose answers differ by more than rounding stays on the CPU from then on.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from residency.checks.differences import Bounds, Scale, beyond, described, distance, is_numeric
from residency.checks.trials import on_host, plain_arguments
from residency.core.caches import Cache
from residency.core.copies import running_kernel, unaudited
from residency.core.costs import Side
from residency.core.errors import DeclarationError
from residency.core.namespaces import xp
from residency.core.spec import HostArray
from residency.core.trees import leaves
from residency.introspection.bytecode import WHILE
from residency.introspection.purity import only_computes
from residency.ir.calls import Body
from residency.ir.nodes import Operation
from residency.ir.samples import like_the_last_chunk

#: About so many elements of an input are compared, in at least so many strides.
_ELEMENTS, _STRIDES = 2**14, 6
#: A kernel that cannot be cut gets arrays of up to so many elements whole.
_WHOLE = 2**18
#: Units in the last place by which inputs are moved, to show what rounding can change.
_ULPS = (16, -16, 12, -12, 8, -8, 4, -4)

_Cut = tuple[list[tuple[int, int]], int]
"""The inputs and axes that are shortened together, and their new length."""

_agreeing: Cache[object, bool] = Cache(4096)
_differing: Cache[str, str] = Cache(4096)


def side_fault(body: Body) -> str | None:
    """Why the kernel stays on the CPU, if it has been seen to differ on the GPU."""
    return _differing.get(body.opaque.token) if body.opaque else None


def side_check(operation: Operation, body: Body, side: Side) -> SideCheck | None:
    """None if the kernel cannot be compared, or has agreed for this kind of call."""
    kernel, traits = body.opaque, operation.traits
    if side == "cpu" or not (
        kernel and kernel.runs_on_cpu_too and traits.pure and operation.inputs
    ):
        return None
    dtypes = tuple(value.spec.dtype for value in operation.inputs)
    if _agreeing.get(kind := (kernel.token, dtypes, plain_arguments(body))):
        return None
    # Either way, it is known to take NumPy's arrays, and to give one answer for them.
    state, was_sampled = body.state(contents=False), bool(traits.rules and not traits.may_write)
    if not (only_computes(state) or (was_sampled and not state.is_changed_by_calls)):
        return None
    is_shortened = not traits.rules and any(x.spec.size > _WHOLE for x in operation.inputs)
    # On a piece that its declaration does not vouch for, a loop may never end.
    return None if is_shortened and WHILE in state.names else SideCheck(operation, body, kind)


class SideCheck:
    """The check of one kernel call. It is shown each chunk, until one has data that varies."""

    def __init__(self, operation: Operation, body: Body, kind: object) -> None:
        self._traits, self._body, self._kind = operation.traits, body, kind

    def observe(self, inputs: Sequence[Any]) -> None:
        if _agreeing.get(self._kind) or running_kernel.get() is None:  # As for a sample of a stack.
            return
        with unaudited():
            try:
                piece = self._piece(inputs)
                given = on_host(piece)
                scales = list(map(Scale.of, given))
                largest = max(range(len(inputs)), key=lambda at: inputs[at].size)
                kind = self._kind if scales[largest].spread else (self._kind, *scales)
                fault = "" if _agreeing.get(kind) else self._fault(piece, given, scales)
            except MemoryError:
                return
        if fault:
            kernel = self._body.opaque
            assert kernel is not None
            _differing[kernel.token] = f"the GPU gave another result than NumPy: {fault}"
            raise DeclarationError(
                f"{kernel.name} ({kernel.source}) gives another result on the GPU than with NumPy: "
                f'{fault}.\nDeclare where="cpu", or where="gpu" to accept CuPy\'s result.'
            )
        _agreeing[kind] = True

    def _piece(self, inputs: Sequence[Any]) -> list[Any]:
        """Any slices will do, in their order, since both sides get the same."""
        piece, library = list(inputs), xp(inputs[0])
        extremes = functools.cache(lambda at: _extremes(inputs[at]))
        for places, count in self._cuts(inputs):
            length = inputs[places[0][0]].shape[places[0][1]]
            if count < length:
                wanted = [index[axis] for at, axis in places for index in extremes(at)]
                wanted += np.linspace(0, length - 1, count).astype(int).tolist()
                chosen = library.asarray(sorted(list(dict.fromkeys(wanted))[:count]))
                for at, axis in places:
                    piece[at] = piece[at].take(chosen, axis)
        pairs = zip(piece, inputs, strict=True)
        return [x.copy() if x is whole else x for x, whole in pairs]  # The body may write to it.

    def _cuts(self, inputs: Sequence[Any]) -> list[_Cut]:
        largest = max(inputs, key=lambda x: x.size)
        if not (rules := self._traits.rules):
            large = [at for at, x in enumerate(inputs) if x.size > _WHOLE]
            count = 2 ** math.ceil(math.log2(_ELEMENTS) / max(largest.ndim, 1))
            places = [(at, axis, n) for at in large for axis, n in enumerate(inputs[at].shape)]
            lengths = {n for _, _, n in places}
            return [([(at, axis) for at, axis, n in places if n == own], count) for own in lengths]
        axes = [[(at, x) for at, x in enumerate(rule.inputs) if x is not None] for rule in rules]
        shape = [inputs[at].shape[axis] for (at, axis), *_ in axes]
        share = (_ELEMENTS * math.prod(shape) / max(largest.size, 1)) ** (1 / len(rules))
        return [
            (own, like_the_last_chunk(n, each, max(int(share) // each.take, _STRIDES)))
            for own, n, each in zip(axes, shape, (rule.index_map for rule in rules), strict=True)
        ]

    def _fault(self, piece: list[Any], given: list[HostArray], scales: list[Scale]) -> str:
        try:
            found = _numbers(self._body.call("gpu", piece))
        except MemoryError:
            raise
        except Exception:  # It may refuse so short a piece.
            return ""
        try:
            expected = self._on_cpu(given, 0)
        except Exception as error:
            is_about_values = (isinstance(error, IndexError) and self._traits.rules) or (
                "negative integer powers" in str(error)
            )
            return f"NumPy raises {error!r}" if is_about_values else ""
        for at, (ours, theirs) in enumerate(zip(expected, found, strict=False)):
            if ours.shape != theirs.shape:  # A threshold may select one more.
                continue
            far = beyond(ours, theirs, self._bound(ours, scales))
            for ulps in _ULPS:
                if not far.any():
                    break
                with contextlib.suppress(Exception):  # The moved values may be out of its range.
                    far &= 4 * _gap(ours, self._on_cpu(given, ulps)[at]) < _gap(ours, theirs)
            is_tied = ours.dtype == bool and 4 * np.count_nonzero(far) < np.count_nonzero(ours)
            if far.any() and not is_tied:
                return described(ours[far], theirs[far], far.size)
        return ""

    def _on_cpu(self, given: Sequence[HostArray], ulps: int) -> list[HostArray]:
        """With each float moved by about so many units in the last place."""
        random = np.random.default_rng(abs(ulps) + (ulps > 0))
        moved = [
            (x * (1 + np.finfo(x.dtype).eps * ulps * random.uniform(0, 2, x.shape))).astype(x.dtype)
            if ulps and x.dtype.kind in "fc"
            else x
            for x in given
        ]
        return _numbers(self._body.call("cpu", [np.array(x) for x in moved]))

    def _bound(self, result: HostArray, inputs: Sequence[Scale]) -> float:
        """The sides' sums differ by more than one side's do at other lengths."""
        assert self._body.opaque is not None
        own = Scale.of(result)
        bounds = Bounds.of(result, inputs, self._body.opaque.tolerance, has_halo=True)
        share = 4 * max(own.epsilon, float(np.finfo("f4").eps)) ** 0.5
        return max(bounds.loose, share * own.largest) * (result.dtype != bool)


def _extremes(x: Any) -> list[tuple[int, ...]]:
    """The indices of its least and greatest values, or of a NaN."""
    found = (x.argmin(), x.argmax()) if x.dtype.kind in "fiu" and x.size else ()
    return [tuple(map(int, np.unravel_index(int(at), x.shape))) for at in found]


def _gap(one: HostArray, other: HostArray) -> HostArray:
    apart = np.nan_to_num(distance(one, other), nan=np.inf, posinf=np.inf)
    return np.where(beyond(one, other, 0), apart, 0)


def _numbers(result: Any) -> list[HostArray]:
    return [np.atleast_1d(x) for x in leaves(on_host(result)) if is_numeric(x)]
