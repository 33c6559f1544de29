"""Dataclasses that never change, of which a call makes thousands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, slots: bool = True) -> Callable[[type[T]], type[T]]:
    """A dataclass that is frozen for mypy alone. `frozen=True` makes each instance 5× as slow."""
    return dataclass(unsafe_hash=True, slots=slots)


class cached_property(Generic[T]):
    """Without the lock that Python's own takes before 3.12, which costs more than most values."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self._name = function, function.__name__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._function(instance)
        return value
