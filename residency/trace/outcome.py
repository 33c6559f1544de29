"""What running a trace has given."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from residency.core.buffer_cache import BufferCache
from residency.core.namespaces import is_on_device
from residency.io.regions import Hosted
from residency.ir.nodes import ValueId


@dataclass(frozen=True, slots=True)
class Observed:
    """What an operation really returned, with a `Spec` in the place of each array."""

    returned: Any


class Piece(NamedTuple):
    """An array that a kernel returned, for one chunk or for all."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...] | None
    is_on_device: bool

    @classmethod
    def of(cls, array: Any) -> Piece:
        return cls(array.shape, array.dtype, getattr(array, "strides", None), is_on_device(array))


class Outcome(NamedTuple):
    result: Any
    kept: list[Any]
    """What each of the trace's kept values turned out to be, with a `Value` for each array."""
    host: Mapping[ValueId, Hosted]
    buffers: BufferCache[ValueId]
    """Each of those values is on one side at least."""
    trace: Any
    """The `Trace`, after any revisions."""
    pieces: Mapping[int, Mapping[Hashable, Piece]] | None
    """What each kernel that is not elementwise has returned. None where workers ran them."""
