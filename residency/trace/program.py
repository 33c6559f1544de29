"""What is worked out once for all traces that make the same calls."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from residency.core.caches import Cache
from residency.ir.nodes import Graph


@dataclass(eq=False)
class Program:
    """It holds no array, and none of the user's functions."""

    graphs: dict[Hashable, Graph] = field(default_factory=dict)
    """By the sides on which the inputs start and the results end."""
    lowered: dict[Hashable, Any] = field(default_factory=dict)
    """The scalar graph of each bundle of fused operations."""
    autotuners: dict[Hashable, Any] = field(default_factory=dict)
    """By graph and request."""


_programs: Cache[Hashable, Program] = Cache(256)


def program_for(signature: Hashable) -> Program:
    if (program := _programs.get(signature)) is None:
        program = _programs[signature] = Program()
    return program
