"""What stands for an array's memory in a trace, so that views and writes work as in NumPy.

A write makes a new version of the storage, and a view is computed from the latest.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Literal

from residency.codegen.indexing import regroupings
from residency.ir.nodes import Value
from residency.ops.views import Reshape
from residency.trace.layouts import Layout, LazyLayout, Views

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
        "exports",
        "is_swapped",
        "is_watched",
        "lazy_layout",
        "owner_asked_at",
        "retired",
        "selection",
        "successor",
        "uses_strides",
        "version",
    )

    def __init__(self, version: Version, layout: LazyLayout) -> None:
        self.version = version
        self.lazy_layout = layout
        """Reading this runs no trial, where reading `layout` may."""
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
        self.owner_asked_at = ""
        """The line that was told that it owns its memory, though that is not known."""
        self.selection: tuple[Any, tuple[Any, ...]] | None = None
        """The `x` and `i` of `x[i]`, where symbolic integers make a copy of what NumPy views."""
        self.successor: Any = None
        """The symbol after `+=`, if that may have changed an array or replaced a scalar."""

    @property
    def layout(self) -> Layout:
        return self.lazy_layout.resolved(self.version.last.spec)

    @property
    def has_known_order(self) -> bool:
        return self.layout.has_known_order(self.version.last.spec.shape)

    def strided(self, views: Views) -> Any:
        """An array with NumPy's strides, if those are known. It must not be read."""
        layout = self.layout
        return layout.view(self.version.last.spec, views) if layout.has_known_strides else None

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
    reshape: Reshape, storage: Storage, views: Views, old: tuple[int, ...], new: tuple[int, ...]
) -> Literal["view", "copy", "unknown"]:
    """What NumPy's reshape gives, from the shape `old` to `new`."""
    merges = any(len(axes) > 1 for axes, _ in regroupings(old, new))
    if not (merges or reshape.needs_contiguous) or (not views and storage.layout.is_contiguous):
        return "view"
    if (layout := storage.strided(views)) is None:
        return "unknown"
    try:
        layout.reshape(new, copy=False)
    except ValueError:
        return "copy"
    return "copy" if reshape.needs_contiguous and not layout.flags.c_contiguous else "view"


def view_of(array: Any, views: Views) -> Any:
    for view in views:
        array = view.evaluate(array)
    return array
