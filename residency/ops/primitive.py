"""What NumPy's operations have in common in a graph."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.caches import Cache
from residency.core.spec import gpu_holds
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body, Returns
from residency.ir.nodes import Scratch, SplitRule, Traits, Value
from residency.ir.samples import Samples, as_tuple

_LONGEST_LABEL = 40
_NO_SCRATCH = Scratch()
descriptions: Cache[Hashable, Any] = Cache(8192)


class Primitive(ABC):
    is_kernel = False
    pattern: str
    """Its label, with {} for each operand."""

    @abstractmethod
    def evaluate(self, *operands: Any) -> Any:
        """The operation as NumPy does it."""

    @abstractmethod
    def describe(self, arguments: Arguments, samples: Samples) -> Description: ...

    def needs_a_plan(self, operands: Sequence[Any]) -> bool:
        """False if its operands turned out to be plain Python, so that it can run at once."""
        return bool(Arguments(operands, {}).values)

    def cache(self) -> tuple[Cache[Hashable, Any], Hashable]:
        return descriptions, repr(self)

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]] | None:
        """The same for each item along a new first axis, and the shape that items must have."""
        return None

    def label(self, args: Sequence[Any]) -> str:
        names = [arg.name if type(arg) is Value else _show(arg) for arg in args]
        return _label(self.pattern, *names)

    def unplanned(self, arguments: Arguments) -> Description:
        traits = Traits(is_kernel=False)
        return Description(None, traits, Body(arguments, self.evaluate, self.evaluate))

    def trial(self, arguments: Arguments) -> Any:
        """NumPy's result for operands of at most one element. It shows dtypes and mistakes."""
        specs = [value.spec for value in arguments.values]
        tiny = [np.ones([min(length, 1) for length in spec.shape], spec.dtype) for spec in specs]
        with np.errstate(all="ignore"):
            return arguments.call(self.evaluate, tiny)


def described(
    returns: Returns,
    rules: Sequence[SplitRule],
    body: Body,
    scratch: Scratch = _NO_SCRATCH,
    not_on_gpu: str = "",
    terms: int = 0,
    folds: bool = False,
) -> Description:
    """A call's description. It stays on the CPU for the given reason, or for its dtypes."""
    arguments = body.arguments
    dtypes = [spec.dtype for spec in (*(v.spec for v in arguments.values), *as_tuple(returns))]
    dtypes += [arg.dtype for arg in arguments.args if isinstance(arg, np.generic)]
    lacking = (f"the GPU has no dtype {dtype}" for dtype in dtypes if not gpu_holds(dtype))
    traits = Traits(is_kernel=False, rules=tuple(rules), scratch=scratch, terms=terms, folds=folds)
    if reason := not_on_gpu or next(lacking, ""):
        traits = replace(traits, only="cpu", only_reason=reason)
    return Description(returns, traits, body)


@functools.lru_cache(maxsize=8192)
def _label(pattern: str, *operands: str) -> str:
    names = [f"({x})" if "({" not in pattern and _is_compound(x) else x for x in operands]
    while len(label := pattern.format(*names)) > _LONGEST_LABEL:
        longest = max(names, key=len)
        if len(longest) <= len("..."):
            break
        names[names.index(longest)] = "..."
    return label


def _show(scalar: Any) -> str:
    return f"{scalar:.6g}" if isinstance(scalar, float | np.floating) else str(scalar)


def _is_compound(name: str) -> bool:
    """Whether a label has an operator outside all brackets."""
    depth = 0
    for character in name:
        depth += (character in "([") - (character in ")]")
        if character == " " and depth == 0:
            return True
    return name.startswith(("-", "+", "~")) and not name[1:2].isdigit()
