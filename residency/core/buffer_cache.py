"""Device arrays that wait for their next reader.

That is a later stage, the work after a graph break, `map`'s next item or a worker's next task. Each
owner has a cache, under keys of its own. A run gives back the values in its trace's `kept`, as far
as there was room, and a later trace has them as inputs that cost no crossing.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

from residency.core.spec import Spec

K = TypeVar("K", bound=Hashable)
Other = TypeVar("Other", bound=Hashable)


class Slice(NamedTuple):
    """An array that holds a range of a value along one axis: a prefix, or a slab's window."""

    array: Any
    axis: int
    span: range


class BufferCache(Generic[K]):
    __slots__ = ("slices", "whole")

    def __init__(self, *, weak: bool = False) -> None:
        """If it is `weak`, an entry goes when its key does."""
        self.whole: MutableMapping[K, Any] = weakref.WeakKeyDictionary() if weak else {}
        self.slices: MutableMapping[K, Slice] = weakref.WeakKeyDictionary() if weak else {}

    @property
    def nbytes(self) -> int:
        arrays = [*self.whole.values(), *(each.array for each in list(self.slices.values()))]
        return sum(Spec.of(array).nbytes for array in arrays)

    def fill(self, other: BufferCache[Other], pairs: Iterable[tuple[K, Other]]) -> None:
        """Take what the other has of these. Each pair has the key here, and the key there."""
        for key, old in pairs:
            if old in other.whole:
                self.whole[key] = other.whole[old]
            elif old in other.slices:
                self.slices[key] = other.slices[old]

    def drop(self, key: K) -> None:
        self.whole.pop(key, None)
        self.slices.pop(key, None)

    def clear(self) -> None:
        self.whole.clear()
        self.slices.clear()
