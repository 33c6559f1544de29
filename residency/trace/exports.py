"""The real arrays that libraries get for symbols, laid out as NumPy's own would be.

A library shares or copies an array by its strides and its base, so those have to be right.
"""

from __future__ import annotations

import sys
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from residency.core.spec import HostArray, Spec, same_bits
from residency.core.units import MIB
from residency.ops.views import Index, Reshape, Transpose
from residency.trace.layouts import Views, zeros_laid_out_like, zeros_with_strides
from residency.trace.storage import Storage, view_of

_SPARE_BYTES = 256 * MIB


class ExportedMemory:
    """The real array for a whole storage. Views refer to this, and so not to the array itself."""

    def __init__(self, owner: HostArray) -> None:
        self.owner, self.__array_interface__ = owner, owner.__array_interface__
        self._forbids_resizing = weakref.ref(owner)


class ExportedView:
    """A real array that a library was given for a view. A write to either must reach the other."""

    def __init__(
        self, views: Views, array: HostArray, before: HostArray, memory: ExportedMemory | None
    ) -> None:
        """Without a `memory`, the array is a copy that overlaps no other."""
        self.views, self.array, self.before, self.memory = views, array, before, memory
        self._unheld = object()

    @property
    def is_real(self) -> bool:
        """Whether the array came first, and is the one that the plain function has."""
        return self.memory is not None and self.array is self.memory.owner

    @property
    def is_held(self) -> bool:
        """Whether anything else can still reach its memory. Views of it refer to its base."""
        counts = [sys.getrefcount(self.array), sys.getrefcount(self.array.base)]
        if self.memory is not None and not self.views:
            counts.append(sys.getrefcount(self.memory.owner))
        return self.is_real or max(counts) > sys.getrefcount(self._unheld)

    @property
    def is_changed(self) -> bool:
        return not same_bits(self.array, self.before)

    def lent(self, as_owner: bool) -> HostArray:
        """A view, unless the owner is wanted: SciPy would take that for a copy to overwrite."""
        if as_owner and self.memory is not None and not self.views:
            return self.memory.owner
        return self.array[...] if self.array.base is None else self.array


def new_export(storage: Storage, views: Views, content: HostArray) -> ExportedView:
    """Exports are views of one array, so they overlap and have their strides as in NumPy.

    Only the part that is lent is filled in. A small part of a huge array is a copy instead, and so
    is a view that takes more than indexing, transposing and reshaping.
    """
    spec = storage.version.last.spec if views else Spec.of(content)
    own = storage.lazy_layout.resolved(spec)
    size = (spec if own.base is None else own.base).size
    whole, layout = own.view(spec), own.view(spec, views)
    if layout is None or (layout.shape, layout.dtype) != (content.shape, content.dtype):
        return ExportedView(views, _with_own_base(content.copy(), size), content, None)
    memory = next((export.memory for export in storage.exports if export.memory is not None), None)
    is_plain = all(type(view) in (Index, Transpose, Reshape) for view in views)
    low, high = byte_bounds(whole)
    is_bearable = storage.uses_strides or high - low <= max(_SPARE_BYTES, 4 * content.nbytes)
    if is_plain and memory is None and is_bearable:
        memory = ExportedMemory(zeros_with_strides(whole))
    if is_plain and memory is not None and memory.owner.flags.writeable:
        array = view_of(_with_own_base(np.asarray(memory), size), views)
    else:
        compact = zeros_laid_out_like(layout, layout.shape, compact=True)
        array, memory = _with_own_base(compact, size), None
    array[...] = content
    return ExportedView(views, array, content, memory)


def _with_own_base(array: HostArray, size: int) -> HostArray:
    """A view whose base no other has, so that references to that base tell who holds the view.

    The base has about `size` elements, since SciPy copies what is a small part of its base. They
    are raw bytes, so that what was never filled in cannot be taken for numbers.
    """
    repeats = max(round(size / max(array.size, 1)), 1)
    raw = array if array.dtype.hasobject else array.view(f"V{array.itemsize}")
    base = as_strided(raw, (repeats, *array.shape), (0, *array.strides))
    return base[0, ...].view(array.dtype)
