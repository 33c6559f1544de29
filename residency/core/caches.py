"""What one process remembers, so as not to work it out again."""

from __future__ import annotations

from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(dict[K, V]):
    """A dict that starts afresh when it is full, and in another process."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __setitem__(self, key: K, value: V) -> None:
        self._make_room(key)
        super().__setitem__(key, value)

    def setdefault(self, key: K, default: V, /) -> V:
        self._make_room(key)
        return super().setdefault(key, default)

    def _make_room(self, key: K) -> None:
        if len(self) >= self._most and key not in self:
            self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._most,)
