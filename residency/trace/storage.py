"""What stands for an array's memory in a trace, so that views and writes work as in NumPy.

A write makes a new version of the storage, and a view is computed from the latest.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from operator import mul
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from residency.codegen.indexing import regroupings
from residency.core.spec import HostArray
from residency.ir.nodes import Value
from residency.ops.primitive import Primitive
from residency.ops.views import Reshape

Views = tuple[Primitive, ...]
"""The way from a storage to one view of it."""

Order = tuple[int, ...]
"""An array's axes as they lie in memory, the slowest first."""

AN_ARRAY: Any = object()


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
        "strides",
        "uses_strides",
        "version",
    )

    def __init__(self, version: Version, is_contiguous: bool) -> None:
        self.version = version
        self.is_contiguous = is_contiguous
        """Whether NumPy's array is sure to be in C order, without gaps."""
        self.order: Order | None = None
        """That of NumPy's array, if it is known to have another order and no gaps."""
        self.strides: tuple[int, ...] | None = None
        """Those of NumPy's array, if it is known to have gaps or to run backward."""
        self.base: Any = None
        """If NumPy's array does not own its memory, something with the shape of its base."""
        self.argument: Value | None = None
        """The caller's array that it stands for."""
        self.is_swapped = False
        """Whether that has the other byte order."""
        self.is_watched = False
        """Whether the function also reaches that by another name."""
        self.exports: Sequence[Any] = ()
        """Each `ExportedView` of it."""
        self.uses_strides = False
        """Whether the function has read its strides, and so may reach beyond a view."""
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
        if not storage.is_contiguous:
            storage.order = order_of(array)
            storage.strides = None if storage.order else array.strides
        if type(array) is np.ndarray and (base := array.base) is not None:
            storage.base = base if isinstance(base, np.ndarray) else array
        return storage

    @property
    def has_known_strides(self) -> bool:
        return bool(self.is_contiguous or self.order or self.strides)

    @property
    def has_known_order(self) -> bool:
        is_flat = sum(n > 1 for n in self.version.last.spec.shape) < 2 and self.base is None
        return self.has_known_strides or is_flat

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
    return assumed_layout(storage, views, base) if storage.has_known_strides else None


def assumed_layout(storage: Storage, views: Views, base: tuple[int, ...]) -> Any:
    """As `layout_of`, with an unknown order taken to be C's. None if the views do not fit it."""
    dtype, axes = storage.version.last.spec.dtype, storage.order or range(len(base))
    steps = itertools.accumulate((base[at] for at in axes[:0:-1]), mul, initial=dtype.itemsize)
    by_axis = dict(zip(axes[::-1], steps, strict=False))
    strides = storage.strides or [by_axis[at] for at in range(len(base))]
    layout = as_strided(np.empty(1, dtype), base, strides)
    try:
        for view in views:  # A copy would read it.
            is_reshape = type(view) is Reshape
            layout = layout.reshape(view.shape, copy=False) if is_reshape else view.evaluate(layout)  # type: ignore[attr-defined]
    except (ValueError, IndexError):
        return None
    return layout


def view_of(array: Any, views: Views) -> Any:
    for view in views:
        array = view.evaluate(array)
    return array


def order_of(array: HostArray) -> Order | None:
    """None if it has gaps, or runs backward."""
    order = tuple(np.argsort(np.negative(array.strides), stable=True).tolist())
    return order if array.transpose(order).flags.c_contiguous else None
