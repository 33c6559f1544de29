"""What stands for an array's memory in a trace, so that views and writes work as in NumPy.

A write makes a new version of the storage, and a view is computed from the latest.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from residency.codegen.indexing import regroupings
from residency.core.spec import HostArray, same_bits
from residency.core.units import MIB
from residency.ir.nodes import Value
from residency.ops.primitive import Primitive
from residency.ops.views import Index, Reshape, Transpose

Views = tuple[Primitive, ...]
"""The way from a storage to one view of it."""

Order = tuple[int, ...]
"""An array's axes as they lie in memory, the slowest first."""

AN_ARRAY: Any = object()
_SPARE_BYTES = 256 * MIB


class Version:
    """An array that never changes. It is computed at a graph break if something still holds it."""

    __slots__ = (
        "__weakref__",
        "content",
        "host",
        "is_constant",
        "last",
        "recipe",
        "value",
        "was_remade",
    )

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value
        """None while the current trace has not used it."""
        self.last = value
        self.host: Any = None
        self.recipe: Any = None
        """If it was not kept at a break: the calls that make it, and the versions they read."""
        self.was_remade = False
        self.content = AN_ARRAY
        """What a kernel really returned in its place, with a `Version` for each array."""
        self.is_constant = False
        """Whether Python has had it all along, so that looking at it is no graph break."""


class Storage:
    __slots__ = (
        "__weakref__",
        "aliases",
        "argument",
        "base",
        "exports",
        "is_contiguous",
        "is_swapped",
        "is_watched",
        "order",
        "retired",
        "selection",
        "version",
    )

    def __init__(self, version: Version, is_contiguous: bool) -> None:
        self.version = version
        self.is_contiguous = is_contiguous
        """Whether NumPy's array is sure to be in C order, without gaps."""
        self.order: Order | None = None
        """That of NumPy's array, if it is known to have another order and no gaps."""
        self.argument: Value | None = None
        """The caller's array that it stands for."""
        self.base: HostArray | None = None
        """If the real array is a view, an array without data that has the shape of its base."""
        self.is_swapped = False
        """Whether that has the other byte order."""
        self.is_watched = False
        """Whether the function also reaches that by another name."""
        self.exports: Sequence[ExportedView] = ()
        self.aliases: tuple[AliasGroup, ...] = ()
        """Its groups, in each of which all may or may not be the same memory in NumPy."""
        self.retired = ""
        """Why it may not be used any more."""
        self.selection: tuple[Any, tuple[Any, ...]] | None = None
        """The `x` and `i` of `x[i]`, where symbolic integers make a copy of what NumPy views."""

    @classmethod
    def like(cls, version: Version, array: Any) -> Storage:
        """One with the order and the base of an array, a source or a spec."""
        storage = cls(version, getattr(getattr(array, "flags", None), "c_contiguous", True))
        storage.order = None if storage.is_contiguous else order_of(array)
        if type(array) is np.ndarray and (base := array.base) is not None:
            storage.base = np.empty((base if isinstance(base, np.ndarray) else array).shape, [])
        return storage

    @property
    def has_known_order(self) -> bool:
        is_flat = sum(n > 1 for n in self.version.last.spec.shape) < 2 and not self.argument
        return bool(self.is_contiguous or self.order or is_flat)

    def may_be(self, other: Storage) -> None:
        other.aliases = other.aliases or (AliasGroup(other),)
        for group in other.aliases:
            if self not in group.members:
                group.members.add(self)
                self.aliases += (group,)


class AliasGroup:
    def __init__(self, first: Storage) -> None:
        self.members = weakref.WeakSet([first])
        self.exported = {first} if first.exports else set()
        """Those that a library may still write to, though the function has dropped them."""


class ExportedView:
    """A real array that a library was given for a view. A write to either must reach the other."""

    def __init__(
        self,
        views: Views,
        array: HostArray,
        before: HostArray,
        memory: HostArray | None,
        *,
        is_real: bool = False,
    ) -> None:
        """With `is_real`, the array came first, and is the one that the plain function has."""
        self.views, self.array, self.before, self.is_real = views, array, before, is_real
        self.memory = memory
        """The real array for the whole storage, if this is a view of one."""
        self._unheld: object = object()

    @property
    def is_held(self) -> bool:
        """Whether anything else can still reach its memory. Views of it refer to its base."""
        most = max(sys.getrefcount(self.array), sys.getrefcount(self.array.base))
        return most > sys.getrefcount(self._unheld)

    def as_view(self) -> HostArray:
        """SciPy overwrites what a conversion gives, if that is a new object without a base."""
        return self.array[...] if self.array.base is None else self.array

    def as_owner(self) -> HostArray:
        """The array for the whole storage. It counts as held from now on."""
        assert self.memory is not None and not self.views
        self.array = self.memory
        self._no_resizing = weakref.ref(self.memory)  # Other exports would be left dangling.
        return self.memory

    @property
    def is_changed(self) -> bool:
        return not same_bits(self.array, self.before)


def new_export(storage: Storage, views: Views, content: HostArray) -> ExportedView:
    """Exports are views of one array, so they overlap and have their strides as in NumPy.

    Only the part that is lent is filled in. A small part of a huge array is a copy instead.
    """
    spec = storage.version.last.spec
    memory = next((export.memory for export in storage.exports if export.memory is not None), None)
    is_bearable = memory is not None or spec.nbytes <= max(_SPARE_BYTES, 4 * content.nbytes)
    whole = spec.shape if views else content.shape
    size = math.prod(whole) if storage.base is None else storage.base.size
    if is_bearable and all(type(view) in (Index, Transpose, Reshape) for view in views):
        if memory is None:
            memory = np.empty_like(_layout(whole, storage.order), content.dtype)
        view = view_of(_with_own_base(memory, size), views)
        if isinstance(view, np.ndarray) and view.flags.writeable and view.shape == content.shape:
            view[...] = content
            return ExportedView(views, view, content, memory)
    return ExportedView(views, _with_own_base(content.copy(), size), content, None)


def _with_own_base(array: HostArray, size: int) -> HostArray:
    """A view whose base no other has, so that references to that base tell who holds the view.

    The base has about `size` elements, since SciPy copies what is a small part of its base. They
    are raw bytes, so that what was never filled in cannot be taken for numbers.
    """
    repeats = max(round(size / max(array.size, 1)), 1)
    raw = array if array.dtype.hasobject else array.view(f"V{array.itemsize}")
    base = as_strided(raw, (repeats, *array.shape), (0, *array.strides))
    return base[0, ...].view(array.dtype)


def aliasing(
    reshape: Reshape, storage: Storage, views: Views, shapes: Sequence[tuple[int, ...]]
) -> Literal["view", "copy", "unknown"]:
    """What NumPy's reshape gives. `shapes` has those of the base, the operand and the result."""
    base, old, new = shapes
    merges = any(len(axes) > 1 for axes, _ in regroupings(old, new))
    if not (merges or reshape.needs_contiguous) or (storage.is_contiguous and not views):
        return "view"
    if (layout := layout_of(storage, views, base)) is None:
        return "unknown"
    try:
        layout.reshape(new, copy=False)
    except ValueError:
        return "copy"
    return "copy" if reshape.needs_contiguous and not layout.flags.c_contiguous else "view"


def layout_of(storage: Storage, views: Views, base: tuple[int, ...]) -> Any:
    """An array with NumPy's strides, if those are known. It has no memory, and must not be read."""
    is_known = storage.is_contiguous or storage.order
    if not (is_known and all(type(x) in (Index, Transpose, Reshape) for x in views)):
        return None
    return view_of(_layout(base, storage.order), views)


def _layout(shape: tuple[int, ...], order: Order | None) -> HostArray:
    axes = order or range(len(shape))
    lengths = [shape[at] for at in axes]
    strides = [*np.cumprod(lengths[:0:-1])[::-1], 1][: len(shape)]
    return as_strided(np.empty(1, np.uint8), lengths, strides).transpose(np.argsort(axes))


def view_of(array: Any, views: Views) -> Any:
    for view in views:
        array = view.evaluate(array)
    return array


def order_of(array: HostArray) -> Order | None:
    """None if it has gaps, or runs backward."""
    order = tuple(np.argsort(np.negative(array.strides), stable=True).tolist())
    return order if array.transpose(order).flags.c_contiguous else None
