"""What a call can be of, and what that tells of the call's results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from residency.core.caches import Cache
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
    sampled: bool = False
    """Whether `returns` comes from a sample at all."""
    fixed: bool = False
    """Whether `returns` holds whatever the inputs turn out to be."""
    measured: Memory | None = None
    """Where measurements of its scratch are remembered. None if it may not be sampled."""
    may_alias: bool = False
    """Whether NumPy's result may be a view, though its primitive is none."""
    gives_an_array: bool = False
    keeps_order: bool = False
    """Both are as for a callee, where only the call can tell."""


class Callee(ABC):
    """A kernel or one of NumPy's operations: as it is called, or on a stack or a slab."""

    is_kernel = False
    is_view = False
    """Whether NumPy's result shares the memory of the first operand."""
    keeps_order = False
    """Whether NumPy's result is in C order if the operands are."""
    gives_an_array = False
    """Whether NumPy's result is one, and no scalar, even if it has no axes."""
    checks_values = False
    """Whether some values make it raise, as a singular matrix does."""
    takes_any_arguments = True
    """False if it takes only arrays and numbers."""

    def cache(self) -> tuple[Cache[Hashable, Any], Hashable] | None:
        """Where its descriptions are kept, and its key there. None if they may not be."""
        return None

    @abstractmethod
    def label(self, args: Sequence[Any]) -> str:
        """The name that plans show for this call."""

    @abstractmethod
    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        """Check the call, and work out its results and how it may be cut."""

    @abstractmethod
    def unplanned(self, arguments: Arguments) -> Description:
        """The call as one that runs uncut, and whose result is not known beforehand."""
