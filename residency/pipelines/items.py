"""Drawing `map`'s items from an iterable, a bounded window at a time."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.spec import HostArray
from residency.core.trees import map_named_leaves
from residency.core.units import MIB
from residency.graph.inputs import is_plain_array, is_unchanged, snapshot

_WINDOW_BYTES = 16 * MIB
_WINDOW_ITEMS = 4096


class Item(NamedTuple):
    number: int
    args: tuple[Any, ...]
    """The pipeline's first arguments."""
    arrays: Sequence[HostArray]
    """The host arrays among them, in order."""
    kind: object
    """Equal for items that differ only in the contents of those.

    None for one that holds anything else that could change, and so runs before the next is drawn.
    """


class Drawer:
    """An iterator may refill one buffer for every item, so its arrays are copied as they come.

    An array that comes again, unchanged and in the same place, is the same copy.
    """

    def __init__(
        self,
        items: Iterable[Any],
        signature: inspect.Signature,
        others: int,
        named: Mapping[str, Any],
    ) -> None:
        self._named = named
        self._items, self._signature, self._others = iter(items), signature, others
        self._may_refill = not isinstance(items, tuple | list | np.ndarray)
        self._latest: dict[str, tuple[Any, HostArray]] = {}
        self._spreads: dict[int, bool] = {}

    def windows(self) -> Iterator[list[Item]]:
        """If the iterable raises, the items before that still come first."""
        window: list[Item] = []
        nbytes = 0
        try:
            for number, given in enumerate(self._items):
                before = window[-1].arrays if window else ()
                window.append(item := self._item(number, given))
                nbytes += sum([x.nbytes for x in item.arrays if not is_among(x, before)])
                # The second item shows which arrays the items share.
                is_full = number and (nbytes >= _WINDOW_BYTES or len(window) >= _WINDOW_ITEMS)
                if is_full or item.kind is None:
                    yield window
                    window, nbytes = [], 0
        except Exception:
            yield window
            raise
        yield window

    def _item(self, number: int, given: Any) -> Item:
        if type(given) is np.ndarray and is_plain_array(given):
            array = snapshot(given) if self._may_refill else given
            return Item(number, (array,), (array,), (array.shape, array.dtype))
        arrays: list[HostArray] = []
        kind: list[object] = []

        def take(name: str, leaf: Any) -> Any:
            if not is_plain_array(leaf):
                is_scalar = isinstance(leaf, int | float | complex | str | np.generic | None)
                kind.append((name, type(leaf), repr(leaf)) if is_scalar else None)
                return leaf
            original, held = self._latest.get(name, (None, leaf))
            if original is not leaf or (self._may_refill and not is_unchanged(held, leaf)):
                held = snapshot(leaf) if self._may_refill else leaf
            self._latest[name] = leaf, held
            arrays.append(held)
            kind.append((name, held.shape, held.dtype))
            return held

        args = given if self._is_spread(given) else (given,)
        args = map_named_leaves(take, "", args)
        is_held = len(arrays) > 0 and None not in kind
        return Item(number, args, arrays, tuple(kind) if is_held else None)

    def _is_spread(self, given: Any) -> bool:
        """A plain tuple is several arguments, if the function has room for them."""
        if type(given) is not tuple:
            return False
        if len(given) not in self._spreads:
            try:
                self._signature.bind_partial(*given, *[None] * self._others, **self._named)
                self._spreads[len(given)] = True
            except TypeError:
                self._spreads[len(given)] = False
        return self._spreads[len(given)]


def is_among(array: Any, arrays: Iterable[Any]) -> bool:
    return any(array is each for each in arrays)
