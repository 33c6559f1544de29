"""What running a trace has given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from residency.core.buffer_cache import BufferCache
from residency.core.spec import Spec
from residency.io.regions import Hosted
from residency.ir.nodes import Value, ValueId


@dataclass(frozen=True, slots=True)
class Observed:
    """What an operation really returned, with a `Spec` in the place of each array."""

    returned: Any


class Outcome(NamedTuple):
    result: Any
    kept: list[Any]
    """What each of the trace's kept values turned out to be, with a `Value` for each array."""
    host: Mapping[ValueId, Hosted]
    buffers: BufferCache[ValueId]
    """Each of those values is on one side at least."""
    real_spec: Callable[[Value], Spec | None]
    """That of any array that the run made, kept or not."""
    unordered: Collection[int]
    """The calls of kernels that may have returned an array in another order than C's."""
