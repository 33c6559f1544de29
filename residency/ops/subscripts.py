"""`x[index]` and `x[index] = value`, for every kind of index."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from residency.codegen.indexing import gathered
from residency.core.spec import Spec
from residency.ir.callees import Description
from residency.ir.calls import Arguments
from residency.ir.nodes import Inline
from residency.ir.samples import Samples
from residency.ops.assignment import Update
from residency.ops.creation import Create, array, symbolic
from residency.ops.library import LETTERS, Cut, LibraryCall, labels, library_call
from residency.ops.masks import Compress, Nonzero
from residency.ops.primitive import Primitive, UnsupportedError, binder, has_symbols, is_symbolic
from residency.ops.views import Index, for_every_axis, is_basic

_ALL = slice(None)
#: A larger mask on the host is uploaded as it is, and the result's length is then unknown.
_SMALL_MASK = 2**16


@dataclass(frozen=True)
class Gather(Primitive):
    """An index with arrays of integers, which are its operands after the first."""

    items: tuple[Any, ...]
    """With None in the place of each array."""
    first: int
    """The place of those arrays' axes in the result."""
    dims: tuple[str, ...]
    out: str
    pattern = "{}[...]"
    checks_values = True

    def evaluate(self, *operands: Any) -> Any:
        return gather(operands[0], *self._filled(operands[1:]))

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        def traceable(x: Any, *arrays: Any) -> Any:
            return gathered(self.first, x, *self._filled(arrays))

        rule = self.dims, tuple(self.out), arguments.values[0].spec.dtype
        fused = {"inline": Inline((1,) * len(self.dims), 4), "traceable": traceable}
        call = LibraryCall("an index", self.evaluate, *rule, is_step=False, **fused)  # type: ignore[arg-type]
        return call.describe(arguments, samples)

    def _filled(self, arrays: Sequence[Any]) -> list[Any]:
        supply = iter(arrays)
        return [next(supply) if item is None else item for item in self.items]


def normalized(index: Any) -> tuple[Any, ...]:
    """With arrays for sequences, and plain numbers in slices. Those may take a graph break."""

    def item(each: Any) -> Any:
        if type(each) is slice:
            ends = (each.start, each.stop, each.step)
            return slice(*(None if x is None else operator.index(x) for x in ends))
        if is_symbolic(each):
            return each
        if isinstance(each, str):
            raise IndexError(f"{each!r} is no valid index: this array has no named fields.")
        if type(each) in (list, tuple, range):
            return (
                array(each) if has_symbols(each) else np.asarray(each, None if len(each) else int)
            )
        return each[()] if type(each) is np.ndarray and not each.ndim else each

    return tuple(map(item, index if type(index) is tuple else [index]))


def getitem(x: Any, index: tuple[Any, ...]) -> Any:
    if (masked := _lone_mask(index, x.ndim)) is not None:
        return Compress(masked[0])(x, masked[1])
    if not any(map(_is_array, items := _with_positions(index, x))):
        raise UnsupportedError
    if (slices := _as_slices(items, x.shape)) is not None:
        return Index(slices)(x).copy()
    x, items = _sliced(x, items)
    arrays = [each for each in items if _is_array(each)]
    rank = max(each.ndim for each in arrays)
    own, theirs = LETTERS[rank:], LETTERS[:rank]
    chosen = [at for at, each in enumerate(items) if each is not _ALL and each is not Ellipsis]
    axes = [each for each in items if each is not Ellipsis]
    dims = "".join(own[axis] if each is _ALL else "." for axis, each in enumerate(axes))
    # The axes of the indices take the place of those that they select from, if those are adjacent.
    first = dims.index(".") if chosen[-1] - chosen[0] < len(chosen) else 0
    out = dims[:first] + theirs + dims[first:].replace(".", "")
    own_dims = (theirs[rank - each.ndim :] for each in arrays)
    plain = tuple(None if _is_array(each) else spelled(each) for each in items)
    return Gather(plain, first, (dims, *own_dims), out)(x, *arrays)


def setitem(x: Any, index: tuple[Any, ...], value: Any) -> None:
    if is_basic(index) and _may_be_refused(value, x.dtype):
        rule = {"out": (), "dtype": x.dtype, "why_cpu": "only NumPy refuses what does not fit"}
        store = functools.partial(_as_stored_scalar, x.dtype)
        value = library_call(store, [Cut(value, "")], {}, name="a cast", is_step=False, **rule)
    value = _as_stored(value, x.dtype)
    if is_basic(index):
        is_all = all(item is Ellipsis or item == _ALL for item in index) and x._is_known
        if is_all and Index(index).evaluate(np.broadcast_to(0, x.shape)).shape == x.shape:
            new = _spread(value, x.shape)
        else:
            new = Update(Index(index))(x, value)
    elif (masked := _lone_mask(index, x.ndim)) and (
        not value.ndim or (value._is_known and value.size == 1)
    ):
        axis, mask = masked
        if x._is_known and x.shape[axis : axis + mask.ndim] != mask.shape:
            raise IndexError(
                f"A mask of shape {mask.shape} does not match axis {axis} of {x.shape}."
            )
        mask = mask[(..., *[None] * (x.ndim - axis - mask.ndim))]
        new = np.where(mask, value.reshape(()) if value.ndim else value, x)
    else:
        items = [symbolic(each) if _is_array(each) else each for each in index]
        may_repeat = any(_is_array(each) and each.dtype != bool for each in items) and value.ndim
        why_cpu = "only there do repeated indices keep their order" if may_repeat else ""
        new = changed(_scatter, x, value, *map(spelled, items), name=x._name, why_cpu=why_cpu)
    binder(x).write(x, new)


def changed(function: Any, x: Any, /, *args: Any, **fields: Any) -> Any:
    """A call, on whole arrays, whose result has the spec of its first operand."""
    dims = LETTERS[: x.ndim].upper()
    return library_call(
        function, [Cut(x, dims), *args], {}, out=tuple(dims), dtype=x.dtype, is_step=False, **fields
    )


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a, indices = symbolic(a), normalized((indices,))[0]
    if axis is None or not a.ndim:
        a, axis = a.reshape(-1), 0
    if np.result_type(indices).kind not in "iu":
        raise UnsupportedError
    if mode != "raise":
        length = a.shape[axis]
        indices = {"clip": np.clip(indices, 0, length - 1), "wrap": indices % np.intp(length)}[mode]
    return a[(*[_ALL] * normalize_axis_index(axis, a.ndim), indices)].copy()


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, indices = symbolic(arr), symbolic(indices)
    if axis is None or arr.ndim != indices.ndim or indices.dtype.kind not in "iu":
        raise UnsupportedError
    axis, out = normalize_axis_index(axis, arr.ndim), labels(arr.ndim)
    operands = Cut(arr, labels(arr.ndim, [axis])), Cut(indices, out), axis
    return library_call(
        _along_axis, operands, {}, name="take_along_axis", out=tuple(out), dtype=arr.dtype
    )


def nonzero(a: Any) -> Any:
    return Nonzero()(a.astype(bool, copy=False))


def _as_stored(value: Any, dtype: np.dtype[Any]) -> Any:
    if has_symbols(value) or np.ndim(value):
        return array(value, dtype, copy=None if is_symbolic(value) else True)
    stored = np.empty((), dtype)
    stored[...] = value
    return stored[()]


def _may_be_refused(value: Any, dtype: np.dtype[Any]) -> bool:
    """NumPy casts an array, but raises for a scalar that a signed integer cannot hold."""
    is_scalar = is_symbolic(value) and not value._is_overwritable
    return is_scalar and dtype.kind == "i" and not np.can_cast(value.dtype, dtype)


def _as_stored_scalar(dtype: np.dtype[Any], value: Any) -> Any:
    return _as_stored(value[()], dtype)


def _spread(value: Any, shape: tuple[int, ...]) -> Any:
    if not is_symbolic(value):
        return Create(Spec(shape, value.dtype), value)()
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return value if value.shape == shape else np.broadcast_to(value, shape)


def _is_array(item: Any) -> bool:
    return is_symbolic(item) or (hasattr(item, "ndim") and not isinstance(item, np.generic))


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == bool


def _lone_mask(index: Sequence[Any], rank: int) -> tuple[int, Any] | None:
    """The axis at which a mask starts, and the mask, if the index selects by nothing else."""
    masks = [at for at, item in enumerate(index) if _is_mask(item)]
    others = (item for at, item in enumerate(index) if at not in masks)
    if len(masks) != 1 or not all(
        x is Ellipsis or (type(x) is slice and x == _ALL) for x in others
    ):
        return None
    mask, at = index[masks[0]], masks[0]
    if not mask.ndim or not (is_symbolic(mask) or mask.size > _SMALL_MASK):
        return None
    is_from_the_end = any(item is Ellipsis for item in index[:at])
    return rank - mask.ndim - len(index[at + 1 :]) if is_from_the_end else at, symbolic(mask)


def _with_positions(index: Sequence[Any], x: Any) -> list[Any]:
    """With arrays of integers in the place of masks."""
    items, lengths = list[Any](), list[Any]()
    for item in index:
        kind = item.dtype.kind if _is_array(item) else ""
        if kind not in "iu" and not (kind == "b" and item.ndim):
            raise UnsupportedError
        if not kind and isinstance(item, bool | np.bool_):
            raise UnsupportedError
        items += np.nonzero(item) if kind == "b" else [item]
        lengths += item.shape if kind == "b" else [item if item is None or item is ... else _ALL]
    stated = [n for n in for_every_axis(lengths, x.ndim) if n is not None]
    if len(stated) != x.ndim or any(n != _ALL and n != x.shape[at] for at, n in enumerate(stated)):
        raise IndexError(f"The index does not match an array of shape {x.shape}.")
    return items


def _as_slices(items: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """The index with slices in the place of its arrays, if slices select the same.

    That takes evenly spaced integers, which lie along axes of their own, as from `np.ix_`.
    """
    items = list(items[:-1] if items[-1] is Ellipsis else items)
    arrays = [at for at, item in enumerate(items) if type(item) is np.ndarray]
    others = (item for item in items if type(item) is not np.ndarray)
    if not (
        arrays and arrays[-1] - arrays[0] < len(arrays) and all(type(x) is slice for x in others)
    ):
        return None
    for place, at in enumerate(arrays):
        given = items[at]
        own = tuple(given.size if axis == place else 1 for axis in range(len(arrays)))
        if given.shape != own or not (
            given.size and -shape[at] <= given.min() <= given.max() < shape[at]
        ):
            return None
        chosen = given.reshape(-1).astype(int) % shape[at]
        step = int(chosen[1] - chosen[0]) if given.size > 1 else 1
        if not step or (np.diff(chosen) != step).any():
            return None
        stop = int(chosen[-1]) + (1 if step > 0 else -1)
        items[at] = slice(int(chosen[0]), stop if stop >= 0 else None, step)
    return tuple(items)


def _sliced(x: Any, items: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Apply the slices and new axes, and give what is left of the index."""
    every = for_every_axis(items, x.ndim)
    every = list(items) if len(every) < len(items) else every  # An empty ellipsis still separates.
    is_plain = [item is None or type(item) is slice for item in every]
    basic = tuple(
        x if plain or x is ... else _ALL for x, plain in zip(every, is_plain, strict=True)
    )
    left = [_ALL if plain else item for item, plain in zip(every, is_plain, strict=True)]
    return x if all(item == _ALL for item in basic) else Index(basic)(x), left


def spelled(item: Any) -> Any:
    """As a plain value, by which a call can be known again."""
    if type(item) is slice:
        return item.start, item.stop, item.step
    return "..." if item is Ellipsis else item


def _checked(x: Any, given: Sequence[Any]) -> tuple[Any, ...]:
    """The index again. CuPy would wrap one that is out of bounds around."""
    items: list[Any] = [
        slice(*i) if type(i) is tuple else ... if type(i) is str else i for i in given
    ]
    if not isinstance(x, np.ndarray | np.generic):
        flat = [each for i in items for each in ([_ALL] * i.ndim if _is_mask(i) else [i])]
        for item, n in zip(
            (i for i in for_every_axis(flat, x.ndim) if i is not None), x.shape, strict=True
        ):
            if (
                type(item) is not slice
                and np.size(item)
                and not -n <= int(np.min(item)) <= int(np.max(item)) < n
            ):
                raise IndexError(f"An index is out of bounds for an axis with size {n}.")
    return tuple(items)


def gather(x: Any, *index: Any) -> Any:
    return x[_checked(x, index)]


def _scatter(x: Any, value: Any, *index: Any) -> Any:
    x = x.copy()
    x[_checked(x, index)] = value
    return x


def _along_axis(x: Any, indices: Any, axis: int) -> Any:
    _checked(x, [*[spelled(_ALL)] * axis, indices])
    return np.take_along_axis(x, indices, axis)
