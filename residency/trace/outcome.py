"""What running a trace has given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from residency.io.regions import Hosted
from residency.ir.nodes import Prefix, ValueId


@dataclass(frozen=True, slots=True)
class Observed:
    """What an operation really returned, with a `Spec` in the place of each array."""

    returned: Any


class Stored(NamedTuple):
    """Where a run has left a value. It is on one side at least."""

    host: Hosted | None
    device: Any
    prefix: tuple[Prefix, Any] | None = None


class Outcome(NamedTuple):
    result: Any
    kept: list[Any]
    """What each of the trace's kept values turned out to be, with a `Value` for each array."""
    stored: Mapping[ValueId, Stored]
