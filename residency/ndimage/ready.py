"""From one of SciPy's filters to a kernel: its halos, its result, and its body on each side."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.errors import OptionError
from residency.core.namespaces import beside, is_cupy, xp
from residency.core.spec import Spec
from residency.ir.nodes import Inline
from residency.ndimage import separable, windowed
from residency.ndimage.arguments import (
    WRAPPING,
    Given,
    axes_of,
    by_axis,
    delivered,
    has_falling_axes,
    modes_of,
    output_dtype,
    sizes_of,
    why_only_scipy,
)
from residency.ndimage.host import on_host
from residency.ops.primitive import has_symbols, is_symbolic
from residency.trace.dispatch import store
from residency.trace.inlining import as_one_step
from residency.trace.kernel import Kernel
from residency.trace.tracer import tracer_for

_ARRAYS = ("input", "mask", "output", "weights", "footprint", "structure")
#: On fewer elements, a kernel for each use of a filter would not repay compiling it.
FEWEST_FUSED = 2**20
_MOST_TAPS = 64


class Filter(Kernel):
    def __init__(self, fn: Callable[..., Any]) -> None:
        signature = inspect.signature(fn)

        def option(function: Callable[[str, Given], Any]) -> Callable[..., Any]:
            def of_all_parameters(**given: Any) -> Any:
                return function(fn.__name__, given)

            vars(of_all_parameters)["__signature__"] = signature
            return of_all_parameters

        super().__init__(
            fn,
            {
                "split": True,
                "whole": [name for name in signature.parameters if name not in ("input", "mask")],
                "halo": option(_halos),
                "periodic": option(_wrapping_axes),
                "returns": option(_returns),
            },
        )
        self._declaration.takes_samples, self._declaration.opaque = True, None
        self._declaration.why_only_cpu = functools.partial(why_only_scipy, fn.__name__)
        self._declaration.fusing = functools.partial(_fusing, fn.__name__, signature)
        self._declaration.is_steady = True  # Those options read nothing but the call's arguments.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Sizes and the like decide the halo, so they become plain numbers if given as arrays."""
        bound = self._declaration.bind(*args, **kwargs)
        for name, given in bound.arguments.items():
            if name not in _ARRAYS and (isinstance(given, np.ndarray) or has_symbols(given)):
                bound.arguments[name] = np.array(given).tolist()
            elif name in _ARRAYS and isinstance(given, list | tuple):
                bound.arguments[name] = np.asarray(given)
        output = bound.arguments.get("output")
        if not (
            tracer_for(args, kwargs) and (is_symbolic(output) or isinstance(output, np.ndarray))
        ):
            result = self._called(bound)
            return result.copy() if is_symbolic(result) else result  # SciPy's is in C order.
        bound.arguments["output"] = output.dtype  # type: ignore[union-attr]
        return store(output, self._called(bound), "unsafe")

    def _called(self, bound: inspect.BoundArguments) -> Any:
        """The last of several passes is a call of its own, so that it can be fused."""
        call, name, x = super().__call__, self._declaration.name, bound.arguments["input"]
        if not (is_symbolic(x) and x.size >= FEWEST_FUSED and (tracer := tracer_for((x,), {}))):
            return call(*bound.args, **bound.kwargs)
        given = {key: each.default for key, each in bound.signature.parameters.items()}
        calls = separable.in_two(name, given | bound.arguments)
        if not (calls and _as_one_graph(name, calls[1])):
            return call(*bound.args, **bound.kwargs)
        with as_one_step(tracer, name):
            return call(**{**calls[1], "input": call(**calls[0])})


def run(name: str, given: Given) -> Any:
    if not is_cupy(x := given["input"]):
        return beside(x, on_host)(name, dict(given))
    if not why_only_scipy(name, given):
        return (separable if name in separable.FILTERS else windowed).on_gpu(name, given)
    # A pipeline keeps such a call on the CPU. This one is made by a kernel, or directly.
    copies = {key: each.get() if is_cupy(each) else each for key, each in given.items()}
    return delivered(xp(x).asarray(on_host(name, copies)), given)


def _as_one_graph(name: str, given: Given) -> tuple[int, Callable[..., Any]] | None:
    x, kind = given["input"], separable if name in separable.FILTERS else windowed
    found = kind.as_one_graph(name, given) if x.size >= FEWEST_FUSED else None
    if found is None or not 0 < found[0] <= _MOST_TAPS or WRAPPING in modes_of(given).values():
        return None
    dtypes = x.dtype, given.get("weights", x).dtype, output_dtype(name, given)
    return found if all(each.kind in "biuf" for each in dtypes) else None


def _fusing(name: str, signature: inspect.Signature, given: Given) -> tuple[Inline, Any] | None:
    """A linear filter on a large array shares its kernel with the work that follows it."""
    if (found := _as_one_graph(name, given)) is None:
        return None
    (taps, graph), arrays = found, [each for each in ("input", "weights") if each in given]

    def traceable(*args: Any, **kwargs: Any) -> Any:
        return graph(*map(signature.bind(*args, **kwargs).arguments.get, arrays))

    return Inline((taps,) * len(arrays), 4 * taps), traceable


def _halos(name: str, given: Given) -> dict[int, int]:
    """The same on both sides, since a reflection at an edge reads the other side's elements."""
    shape = given["input"].shape
    halos = dict.fromkeys(range(len(shape)), 0)
    if name in separable.FILTERS:
        for each in separable.FILTERS[name](given):
            halos[each.axis] = len(each.weights) // 2 + abs(each.origin)
        return halos
    origins, repeats = by_axis(given, "origin"), given.get("iterations", 1)
    sizes = sizes_of(name, given)
    if is_falling := has_falling_axes(name, given):  # Any size may go with any axis.
        sizes = dict.fromkeys(sizes, max(sizes.values()))
        origins = dict.fromkeys(origins, max(map(abs, origins.values())))
    for axis, size in sizes.items():
        if size > 1 and not (is_falling or 0 <= size // 2 + origins[axis] < size):
            raise OptionError(
                f"origin={given['origin']!r} lies outside a window of size {size}.\n"
                f"Give one from {-(size // 2)} to {(size - 1) // 2}."
            )
        reach = size // 2 + abs(origins[axis])
        halos[axis] = reach * repeats if repeats >= 1 else shape[axis]
    return halos


def _wrapping_axes(name: str, given: Given) -> list[int]:
    modes = modes_of(given) if "mode" in given else {}
    return [axis for axis in axes_of(given) if modes.get(axis) == WRAPPING]


def _returns(name: str, given: Given) -> Spec:
    return Spec(given["input"].shape, output_dtype(name, given))
