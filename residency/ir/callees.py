"""What a call can be of, and what that tells of the call's results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from residency.ir.calls import Arguments, Body, Memory, Returns
from residency.ir.nodes import Traits
from residency.ir.samples import Samples


@dataclass(frozen=True, slots=True)
class Description:
    """A callee's account of one call."""

    returns: Returns | None
    """None if only the real result can tell."""
    traits: Traits
    body: Body
    remembered: bool = False
    """Whether `returns` comes from a sample that an earlier call took."""
    fixed: bool = False
    """Whether `returns` holds whatever the inputs turn out to be."""
    measured: Memory | None = None
    """Where measurements of its scratch are remembered. None if it may not be sampled."""


class Callee(Protocol):
    """A kernel or one of NumPy's operations: as it is called, or on a stack or a slab."""

    @property
    def is_kernel(self) -> bool: ...

    @property
    def is_steady(self) -> bool:
        """Whether the same arguments always get the same description, samples apart."""

    def repeats(self, earlier: Callee, body: Body) -> bool:
        """Whether it would do just what an earlier callee does with this body."""

    def label(self, arguments: Arguments) -> str:
        """The name that plans show for this call."""

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        """Check the call, and work out its results and how it may be cut."""

    def unplanned(self, arguments: Arguments) -> Description:
        """The call as one that runs uncut, and whose result is not known beforehand."""
