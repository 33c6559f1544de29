"""Drawing `map`'s items from an iterable."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.spec import HostArray, same_bits
from residency.core.trees import map_named_leaves, structure
from residency.introspection.closures import is_plain_value
from residency.trace.inputs import is_plain_array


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


class ItemReader:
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
        """`others` counts the positional arguments that follow each item."""
        self._items, self._signature = iter(items), signature
        self.given = items
        self._others, self._named = others, named
        self._may_refill = type(items) not in (tuple, list, np.ndarray, np.memmap)
        self._latest: dict[str, tuple[Any, HostArray]] = {}
        self._spreads: dict[int, bool] = {}

    def __iter__(self) -> Iterator[Item]:
        for number, given in enumerate(self._items):
            if type(given) is np.ndarray and is_plain_array(given):
                arrays = (given.copy() if self._may_refill else given,)
                yield Item(number, arrays, arrays, (given.shape, given.dtype))
            else:
                yield self._nested(number, given if self._is_spread(given) else (given,))

    def _nested(self, number: int, args: tuple[Any, ...]) -> Item:
        arrays: list[HostArray] = []
        kind: list[object] = [structure(args)]
        before, self._latest = self._latest, {}

        def take(name: str, leaf: Any) -> Any:
            if not is_plain_array(leaf):
                kind.append((type(leaf), repr(leaf)) if is_plain_value(leaf) else None)
                return leaf
            original, held = before.get(name, (None, leaf))
            if original is not leaf or (self._may_refill and not same_bits(held, leaf)):
                held = np.array(leaf) if self._may_refill else np.asarray(leaf)
            self._latest[name] = leaf, held
            arrays.append(held)
            kind.append((held.shape, held.dtype))
            return held

        args = map_named_leaves(take, "", args)
        return Item(number, args, arrays, tuple(kind) if arrays and None not in kind else None)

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
