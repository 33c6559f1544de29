"""What an earlier trace leaves for the next, so that a repeated call is not worked out again.

Each call that the pipeline's function makes is compared with the one in the same place last
time: the callee, its closure, and every argument. Only if all are the same is
the earlier operation taken over. Bodies read their globals when they run, so only a fused one,
which may not run at all, has those compared too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from residency.introspection.closures import are_equal, is_plain_value
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments
from residency.ir.nodes import Graph, Operation, Value


@dataclass(frozen=True, slots=True)
class Observed:
    """What an operation really returned, with a `Spec` in the place of each array."""

    returned: Any


@dataclass(slots=True)
class TracedCall:
    """One call in a trace."""

    callee: Callee
    arguments: Arguments
    source: str
    result: Any = None
    observed: Observed | None = None
    unpacked: int | None = None
    """How many names the pipeline unpacked the result into."""
    described: Description | None = None

    @property
    def can_recur(self) -> bool:
        """Whether it holds nothing that could change unseen, or should not be kept alive."""
        given = (*self.arguments.args, *self.arguments.kwargs.values())
        return self.unpacked is None and self.callee.is_steady and _is_immutable(given)

    def recurs(self, callee: Callee, args: Any, kwargs: dict[str, Any], source: str) -> bool:
        before = self.arguments
        if source != self.source or self.described is None or not are_equal(args, before.args):
            return False
        if (kwargs or before.kwargs) and not are_equal([*kwargs.items()], [*before.kwargs.items()]):
            return False
        return callee.repeats(self.callee, self.described.body)


@dataclass(frozen=True, slots=True)
class Precedent:
    """It holds no array."""

    inputs: tuple[Value, ...]
    calls: tuple[TracedCall | None, ...]
    operations: tuple[Operation, ...]
    graph: Graph
    notes: dict[object, Any] = field(default_factory=dict)
    """What later layers have worked out for just these calls."""


def _is_immutable(leaf: Any) -> bool:
    if type(leaf) is tuple:
        return all(map(_is_immutable, leaf))
    return isinstance(leaf, type) or is_plain_value(leaf)
