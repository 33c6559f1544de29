"""Calling a kernel on synthetic arrays, to learn what it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from residency.checks.differences import Bounds, beyond, is_numeric
from residency.checks.trials import on_host
from residency.core.costs import Side
from residency.core.errors import KernelError
from residency.core.namespaces import xp
from residency.core.spec import HostArray, Spec, same_bits
from residency.core.trees import leaves
from residency.devices.protocol import Meter
from residency.ir.calls import Body, Returns
from residency.ir.samples import EffectError, Sampled, Sampler, shaped_like
from residency.runtime.compute import add_advice, call_body
from residency.runtime.device_context import DeviceContext
from residency.runtime.results import describe
from residency.runtime.sides import HOST, Arrays, DeviceArrays, normalized
from residency.runtime.threads import CancelScope

T = TypeVar("T")

Fill = tuple[int, float | None]
"""The value of a sample's integers, and of its floats unless they vary."""

#: Ones divide safely, zeros index safely, and a filter's coefficients must begin with 1.
_FILLS: tuple[Fill, ...] = ((1, None), (0, None), (1, 1.0))
_PATTERN_LENGTH = 1021


def sampler(context: Callable[[], DeviceContext | None]) -> Sampler:
    """A sampler that asks for a device context only for a kernel that cannot run on the host."""

    def sample(kernel: str, body: Body, side: Side, specs: Sequence[Sampled]) -> Returns | None:
        if side == "cpu":
            return CancelScope().call(_sample, kernel, body, specs, HOST)
        if (opened := context()) is None:
            return None
        return on_device(opened, Meter(), _sample, kernel, body, specs, DeviceArrays(opened.device))

    return sample


def on_device(context: DeviceContext, meter: Meter, function: Callable[..., T], *args: Any) -> T:
    """Call `function` as a run of its own on the device, and wait for its work."""

    def then_wait() -> T:
        try:
            return function(*args)
        finally:
            context.device.compute.synchronize()

    with CancelScope() as scope:
        scope.hold(context.lock)
        return context.issue(scope, context.device.session(meter), then_wait)


def synthetic_inputs(specs: Sequence[Sampled], arrays: Arrays, fill: Fill = _FILLS[0]) -> list[Any]:
    library = xp(arrays.from_scalar(0, Spec((), bool)))
    return [library.array(normalized(synthetic(spec, fill))) for spec in specs]


def _sample(kernel: str, body: Body, specs: Sequence[Sampled], arrays: Arrays) -> Returns:
    try:
        result = _on_any_fill(kernel, body, specs, arrays)
    except Exception as error:
        error.add_note(
            f"Raised in kernel {kernel}, on the {arrays.side.upper()}, on a synthetic sample "
            f"{describe(list(specs))} that was to show what it returns. If only real data will do, "
            "declare the result with returns=, and no sample is taken."
        )
        add_advice(error, arrays.side)
        raise
    if body.opaque and body.state(contents=False).may_be_stateful:
        _check_repeats(
            f"{kernel} ({body.opaque.source})", result, _on_any_fill(kernel, body, specs, arrays)
        )
    if (
        (many := isinstance(result, tuple | list))
        and body.resume
        and isinstance(result[-1], Number)
    ):
        result = (*result[:-1], arrays.from_scalar(result[-1], Spec.of(np.asarray(result[-1]))))
    outputs = [arrays.own(item) for item in (result if many else [result])]
    if not outputs or any(output is None for output in outputs):
        raise KernelError(
            f"{kernel} declares split, so it must return a plain array of the side that it runs "
            f"on, or a tuple of them. On the {arrays.side.upper()} it returned {describe(result)} "
            f"({type(result).__module__}.{type(result).__name__}).\n"
            "Return arrays, with any mask filled, or remove split."
        )
    return shaped_like(result, [Spec.of(output) for output in outputs])


def _check_repeats(kernel: str, first: Any, second: Any) -> None:
    for one, other in zip(*(leaves(on_host(x)) for x in (first, second)), strict=False):
        if is_numeric(one) and is_numeric(other):
            one, other = np.atleast_1d(one, other)
            bound = Bounds.of(one, (), 0, has_halo=False).loose
            if one.shape != other.shape or beyond(one, other, bound).any():
                raise EffectError(
                    f"{kernel} gave two results for one sample, so it is random or keeps state, "
                    "and its chunks would not give the plain function's result.\n"
                    "Declare pure=False, or pass it the numbers that it needs."
                )


def _on_any_fill(kernel: str, body: Body, specs: Sequence[Sampled], arrays: Arrays) -> Any:
    """The result on the first fill that the kernel accepts. Failing all, the first error."""
    try:
        return _call(kernel, body, specs, _FILLS[0], arrays)
    except (IndexError, ValueError) as error:
        for fill in () if "read-only" in str(error) else _FILLS[1:]:
            with contextlib.suppress(IndexError, ValueError):
                return _call(kernel, body, specs, fill, arrays)
        raise


def _call(kernel: str, body: Body, specs: Sequence[Sampled], fill: Fill, arrays: Arrays) -> Any:
    inputs = synthetic_inputs(specs, arrays, fill)
    with np.errstate(all="ignore"):
        result = call_body(body, arrays.side, [arrays.guarded(x, at_risk=False) for x in inputs])
    after = (x if arrays is HOST else x.get() for x in inputs)
    if not all(map(same_bits, after, (normalized(synthetic(spec, fill)) for spec in specs))):
        raise EffectError(f"{kernel} wrote to an input, and a kernel's inputs are read-only.")
    return result


def synthetic(spec: Sampled, fill: Fill = _FILLS[0]) -> HostArray:
    if not isinstance(spec, Spec):
        return spec
    integer, real = fill
    if spec.dtype.kind == "b":  # A mask that selects nothing is seldom valid.
        return np.ones(spec.shape, bool)
    if spec.dtype.kind not in "fc" or real is not None:
        return np.full(spec.shape, np.array(real or integer).astype(spec.dtype))
    if spec.ndim == 1:  # It may hold bin edges or coordinates, which must rise.
        return np.linspace(0.25, 0.75, spec.size).astype(spec.dtype)
    pattern = np.random.default_rng(0).uniform(0.25, 0.75, _PATTERN_LENGTH)
    return np.resize(pattern.astype(spec.dtype), spec.shape)
