"""Dataclasses that never change, of which a call makes thousands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, slots: bool = True) -> Callable[[type[T]], type[T]]:
    """A dataclass that is frozen for mypy alone. `frozen=True` makes each instance 5× as slow."""
    return dataclass(unsafe_hash=True, slots=slots)
