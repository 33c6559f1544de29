"""What a plan is made for: the machine, the options, and what is known beyond the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from residency.core.costs import Machine, Side
from residency.core.records import cached_property, record
from residency.ir.nodes import Scratch, SplitRule, ValueId
from residency.planner.schedule import Strategy


@dataclass(frozen=True, slots=True)
class MemoryConstraints:
    """What a run has learned from running out of memory."""

    halved: tuple[tuple[int, int], ...] = ()
    """For each halving, an operation and the fewest chunks that its stage may have."""
    too_coarse: frozenset[tuple[int, SplitRule]] = frozenset()
    """The cuts, by operation, along which even one slice was too much."""
    evicted: frozenset[ValueId] = frozenset()
    on_cpu: frozenset[int] = frozenset()


NO_CONSTRAINTS = MemoryConstraints()


@dataclass(frozen=True, slots=True)
class FixedPlacement:
    """A placement that `auto` has already chosen, and keeps to as far as memory allows."""

    sides: tuple[Side, ...]
    reasons: tuple[str, ...]
    """Both have one entry for each step."""

    @classmethod
    def of(cls, sides: Sequence[Side], reason: str = "") -> FixedPlacement:
        return cls(tuple(sides), (reason,) * len(sides))


@record(slots=False)
class Request:
    machine: Machine
    strategy: Strategy
    chunk_bytes: int | None = None
    memory_limit: int | None = None
    fuse: bool = True
    free_bytes: int | None = None
    """What the card can spare now, where that is less than the plan would otherwise use."""
    scratch: tuple[tuple[int, Scratch], ...] = ()
    """Measured, by operation."""
    constraints: MemoryConstraints = NO_CONSTRAINTS
    fixed: FixedPlacement | None = None
    forced: tuple[int, int] | None = None
    """For `verify`: which of its cuts a lone kernel takes, and the chunks' length."""
    prefetch: bool = True
    host_bytes: int | None = None
    """What the host can spare, which bounds the tiles on the CPU."""

    @cached_property
    def limit(self) -> int | None:
        """The device bytes that the plan may hold, if any bound is known."""
        gpu = self.machine.gpu
        bounds = (self.memory_limit, self.free_bytes, gpu.memory if gpu else None)
        return min([bound for bound in bounds if bound is not None], default=None)
