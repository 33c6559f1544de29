"""A primitive: one of NumPy's operations, with its parameters and its rules."""

from __future__ import annotations

import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from residency.core.caches import Cache
from residency.core.context import active
from residency.core.errors import ResidencyError
from residency.core.spec import Spec, gpu_holds, resized
from residency.core.trees import leaves
from residency.ir.callees import Callee, Description
from residency.ir.calls import Arguments, Body, Returns
from residency.ir.nodes import Cuts, Scratch, SplitRule, Traits, Value
from residency.ir.samples import as_tuple

_log = logging.getLogger("residency")

_LONGEST_LABEL = 40
_NO_SCRATCH = Scratch()
descriptions: Cache[Hashable, Any] = Cache(8192)


class UnsupportedError(Exception):
    """A rule does not cover this call, which then takes a more general way."""


class Binder(Protocol):
    """What rules need of the tracer."""

    def bind(self, primitive: Primitive, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def write(self, target: Any, value: Any) -> None:
        """Give a symbol, and all that it shares memory with, a value of its own spec."""

    def lay_out(self, result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Give the new arrays in a call's result the layouts that they have from that function."""

    def room(self) -> float:
        """The bytes that a run may hold at once."""

    def known(self, symbol: Any) -> Any:
        """Its array, if that takes no run to find, and else None."""

    def lift(self, array: Any, *, shares: bool = False) -> Any:
        """A real array as a symbol. With `shares`, a write to either shows in the other."""


def is_symbolic(thing: Any) -> bool:
    return hasattr(type(thing), "_tracer")


def has_symbols(tree: Any) -> bool:
    return is_symbolic(tree) or any(map(is_symbolic, leaves(tree)))


def binder(*things: Any) -> Binder:
    """The tracer of the first symbol, or else the one that is active."""
    found: Binder = next((x._tracer for x in things if is_symbolic(x)), None) or active.get()  # type: ignore[assignment]
    return found


def attempted(
    tracer: Any, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """A rule's result in a list, which is empty if the rule does not cover the call."""
    try:
        with tracer.without_breaks():
            return [rule(*args, **kwargs)]
    except ResidencyError:
        raise
    except (UnsupportedError, TypeError, AttributeError, KeyError):
        _log.debug("A rule does not cover this call.", exc_info=True)
        return []


def order_letter(order: Any, default: str = "C") -> str:
    """NumPy takes either case, and None."""
    np.empty(0).copy(order)  # For NumPy's error, if it is no order.
    return default if order is None else str(order.upper())


class Primitive(Callee):
    pattern: str
    """Its label, with {} for each operand."""
    is_writable = True
    """For a view."""
    takes_any_arguments = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Record it, and give its result as symbols."""
        return binder(*args).bind(self, args, kwargs)

    @abstractmethod
    def evaluate(self, *operands: Any) -> Any:
        """The operation as NumPy does it."""

    def needs_a_plan(self, operands: Sequence[Any]) -> bool:
        """False if its operands turned out to be plain Python, so that it can run at once."""
        return bool(Arguments(operands, {}).values)

    def cache(self) -> tuple[Cache[Hashable, Any], Hashable]:
        if "<symbolic " in (key := repr(self)):  # A parameter must be known before the work runs.
            raise UnsupportedError
        return descriptions, key

    def on_stacks(self, shape: tuple[int, ...]) -> tuple[Primitive, tuple[int, ...]] | None:
        """The same for each item along a new first axis, and the shape that items must have."""
        return None

    def label(self, args: Sequence[Any]) -> str:
        """Empty if it would be too long to read."""
        names = [arg.name if type(arg) is Value else _show(arg) for arg in args]
        return _label(self.pattern, *names)

    def unplanned(self, arguments: Arguments) -> Description:
        traits = Traits(False, only="cpu", only_reason="its result is not known until it has run")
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
    **traits: Any,
) -> Description:
    """A call's description. It stays on the CPU for the given reason, or for its dtypes."""
    arguments = body.arguments
    specs = (*(v.spec for v in arguments.values), *as_tuple(returns))
    dtypes = [spec.dtype for spec in specs]
    dtypes += [arg.dtype for arg in arguments.args if isinstance(arg, np.generic)]
    lacking = (f"the GPU has no dtype {dtype}" for dtype in dtypes if not gpu_holds(dtype))
    if reason := not_on_gpu or next(lacking, ""):
        traits |= {"only": "cpu", "only_reason": reason}
    if not all(spec.size for spec in specs):
        traits["inline"] = None
    return Description(returns, Traits(False, tuple(rules), scratch=scratch, **traits), body)


def plain_rules(shape: Sequence[int], axes: Sequence[int], operands: int = 1) -> list[SplitRule]:
    """The cuts along those axes that have the same place in every operand and in the result."""
    return [
        SplitRule(shape[axis], (axis,) * operands, (axis,), shape[axis])
        for axis in axes
        if shape[axis] > 1
    ]


def chunk_spec(whole: Spec, cuts: Cuts) -> Spec:
    """That of a window's result, for an operation with no halo."""
    for rule, window in cuts:
        length = len(window) // rule.index_map.take * rule.index_map.give
        whole = resized(whole, rule.outputs[0], length)
    return whole


@functools.lru_cache(maxsize=8192)
def _label(pattern: str, *operands: str) -> str:
    names = [f"({x})" if "({" not in pattern and _is_compound(x) else x for x in operands]
    return label if len(label := pattern.format(*names)) <= _LONGEST_LABEL else ""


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
