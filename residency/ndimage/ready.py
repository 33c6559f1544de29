"""From one of SciPy's filters to a kernel: its halos, its result, and its body on each side."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.errors import OptionError
from residency.core.namespaces import is_cupy, scipy
from residency.core.spec import Spec
from residency.graph.kernel import Kernel
from residency.ndimage import separable, windowed
from residency.ndimage.arguments import (
    WRAPPING,
    Given,
    axes_of,
    by_axis,
    delivered,
    modes_of,
    output_dtype,
)

_ARRAYS = ("input", "mask", "output", "weights", "footprint", "structure")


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
        self._declaration.is_steady = True  # Those options read nothing but the call's arguments.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Sizes and the like decide the halo, so they become plain numbers if given as arrays."""
        bound = self._declaration.bind(*args, **kwargs)
        for name, given in bound.arguments.items():
            if name not in _ARRAYS and isinstance(given, np.ndarray):
                bound.arguments[name] = given.tolist()
            elif name in _ARRAYS and isinstance(given, list | tuple):
                bound.arguments[name] = np.asarray(given)
        return super().__call__(*bound.args, **bound.kwargs)


def run(name: str, given: Given) -> Any:
    if is_cupy(x := given["input"]):
        return (separable if name in separable.FILTERS else windowed).on_gpu(name, given)
    # Older releases of SciPy lack some of the arguments that default to None.
    passed = {key: value for key, value in given.items() if value is not None}
    if name == "median_filter" and "output" in passed:  # SciPy overruns an output of another dtype.
        del passed["output"]
        median = scipy(x).ndimage.median_filter(**passed)
        return delivered(median.astype(output_dtype(name, given), copy=False), given)
    return getattr(scipy(x).ndimage, name)(**passed)


def _halos(name: str, given: Given) -> dict[int, int]:
    """The same on both sides, since a reflection at an edge reads the other side's elements."""
    shape = given["input"].shape
    halos = dict.fromkeys(range(len(shape)), 0)
    if name in separable.FILTERS:
        for each in separable.FILTERS[name](given):
            halos[each.axis] = len(each.weights) // 2 + abs(each.origin)
        return halos
    origins, repeats = by_axis(given, "origin"), given.get("iterations", 1)
    for axis, size in windowed.sizes_of(name, given).items():
        reach = size // 2 + abs(origins[axis])
        halos[axis] = reach * repeats if repeats >= 1 else shape[axis]
    return halos


def _wrapping_axes(name: str, given: Given) -> list[int]:
    modes = modes_of(given) if "mode" in given else {}
    return [axis for axis in axes_of(given) if modes.get(axis) == WRAPPING]


def _returns(name: str, given: Given) -> Spec:
    if isinstance(given["output"], Spec):
        raise OptionError(
            f"{name} cannot write into a given array inside a pipeline.\n"
            "Use its result, and give output a dtype or leave it out."
        )
    return Spec(given["input"].shape, output_dtype(name, given))
