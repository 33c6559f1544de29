"""xarray's objects in a pipeline: they stay what they are, with symbolic data inside.

xarray then aligns, broadcasts and skips NaN by itself, and the tracer sees plain operations.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from residency.core.context import active
from residency.core.errors import KernelError, TraceError, refusals
from residency.core.spec import ARRAY_KINDS
from residency.core.trees import Path, keyed_leaves, leaves, replaced
from residency.io.dimensions import Dimension, Dimensions
from residency.io.sources import Source
from residency.ops.primitive import UnsupportedError
from residency.trace.declaration import Declaration

_DATE_ENCODING = ("units", "calendar")


def is_labelled(thing: Any) -> bool:
    xarray = sys.modules.get("xarray")
    kinds = (xarray.DataArray, xarray.Dataset, xarray.Variable) if xarray else ()
    return issubclass(type(thing), kinds)


def has_labels(tree: Any) -> bool:
    return "xarray" in sys.modules and any(map(is_labelled, leaves(tree)))


class Labels:
    """An xarray object without its data."""

    def __init__(self, labelled: Any) -> None:
        def blank(variable: Any) -> Any:
            return np.broadcast_to(np.zeros((), bool), variable.shape)

        self._template = _with_data(labelled, _for_each_array(blank, labelled))

    def around(self, data: Any) -> Any:
        """`data` is an array, or for a `Dataset` a dict of them."""
        if isinstance(data, dict) or data.shape == self._template.shape:
            return _with_data(self._template, data)
        # It is a chunk. Positions stand in for the coordinates of the axes that are cut.
        part = self._template
        for name, own, length in zip(part.dims, part.shape, data.shape, strict=True):
            if own != length:
                part = part.isel({name: np.arange(length) % own})
                if name in getattr(part, "indexes", ()):
                    part = part.assign_coords({name: np.arange(length)})
        return _with_data(part, data)

    def dimensions(self) -> dict[Path, Dimensions]:
        """Those of its array, or of each array of a `Dataset`."""
        found = _for_each_array(_dimensions_of, self._template)
        return (
            {(key,): each for key, each in found.items()}
            if isinstance(found, dict)
            else {(): found}
        )

    def fit(self, result: Any) -> bool:
        """Whether a result has these labels, or those that a chunk of its shape gets."""
        if getattr(result, "dims", None) != self._template.dims:
            return False
        return not _conflict(self.around(result.data), [result])


def stripped(tree: Any) -> tuple[Any, dict[Path, Labels]]:
    """The tree with the bare data of each xarray object, and their labels. Nothing is read."""
    found = {path: leaf for path, leaf in keyed_leaves(tree) if is_labelled(leaf)}
    bare = replaced(tree, {path: _for_each_array(_data_of, leaf) for path, leaf in found.items()})
    return bare, {path: Labels(leaf) for path, leaf in found.items()}


def labelled(tree: Any, labels: Mapping[Path, Labels], path: Path = ()) -> Any:
    """The inverse of `stripped`."""
    if path in labels:
        return labels[path].around(tree)
    if not any(each[: len(path)] == path for each in labels):
        return tree
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    items = [labelled(tree[key], labels, (*path, key)) for key in keys]
    if isinstance(tree, dict):
        return type(tree)(zip(keys, items, strict=True))
    return getattr(tree, "_make", type(tree))(items)


def call_labelled(
    fn: Callable[..., Any], labels: Mapping[Path, Labels], /, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = labelled((args, kwargs), labels)
    return fn(*args, **kwargs)


def call_kernel(
    kernel: Declaration, call: Callable[[Declaration, Any, Any], Any], args: Any, kwargs: Any
) -> Any:
    """A kernel's result for xarray arguments. `call` records a call on bare arrays.

    xarray runs the body: on symbolic data if it can be traced, and else on the CPU's chunks.
    """
    fn, options = kernel.fn, kernel.options
    bare, labels = stripped((args, kwargs))
    if kernel.opaque is None or options.where == "gpu":  # Such code takes the bare values.
        return call(kernel, *bare)
    if options.pure and not options.mutates:
        outer = refusals.set([])
        try:
            with getattr(active.get(), "without_breaks", contextlib.nullcontext)():
                return fn(*args, **kwargs)
        except (TraceError, UnsupportedError):
            pass
        except Exception:  # It is written for plain arrays, and xarray's would fail in it.
            return call(kernel, *bare)
        finally:
            refusals.reset(outer)
    arrays = [leaf for leaf in leaves((args, kwargs)) if is_labelled(leaf)]
    first = max(arrays, key=lambda each: len(each.dims))
    if cause := _conflict(first, arrays):
        raise TraceError(_by_position(kernel.name, cause))
    body = _OnLabelled(kernel.name, fn, labels, Labels(first))
    kernel = kernel.with_bodies(body, body)
    kernel.why_only_cpu = lambda _: "it is given xarray objects"
    result = call(kernel, *bare)
    body.is_labelled = bool(body.is_labelled)
    return _with_data(first, result) if body.is_labelled else result


@dataclass
class _OnLabelled:
    """A kernel's body, which gets its chunks with their labels."""

    name: str
    fn: Callable[..., Any]
    labels: Mapping[Path, Labels]
    first: Labels
    is_labelled: bool | None = None
    """Whether its result is labelled like the `first` argument. A sample may tell."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = call_labelled(self.fn, self.labels, *args, **kwargs)
        is_alike = is_labelled(result) and self.first.fit(result)
        if self.is_labelled is None:
            self.is_labelled = is_alike
        if is_alike != self.is_labelled or (has_labels(result) and not is_alike):
            cause = "returns labels that cannot be known before it runs"
            raise KernelError(_by_position(self.name, cause))
        return result.data if is_alike else result


def _by_position(kernel: str, cause: str) -> str:
    return (
        f"{kernel} is given xarray objects, and {cause}.\nTo work on bare arrays, by "
        f"position, call {kernel}(a.data), or give the pipeline "
        "rs.open(a)."
    )


def _conflict(first: Any, arrays: Sequence[Any]) -> str:
    """Why these do not line up by position as they do by their labels, or ""."""
    for each in arrays:
        if not hasattr(each, "shape"):
            return "one is a Dataset"
        if each.dims != first.dims[len(first.dims) - len(each.dims) :]:
            return f"their dimensions differ: {first.dims} and {each.dims}"
        ours, theirs = (getattr(x, "indexes", {}) for x in (first, each))
        for name in ours.keys() & theirs.keys():
            if not ours[name].equals(theirs[name]):
                return f"their coordinates along {name!r} differ"
    return ""


def _for_each_array(function: Callable[[Any], Any], labelled: Any) -> Any:
    if not hasattr(type(labelled), "data_vars"):
        return function(labelled)
    arrays = labelled.data_vars.items()
    return {name: function(each) for name, each in arrays if each.dtype.kind in ARRAY_KINDS}


def _dimensions_of(array: Any) -> Dimensions:
    def dimension(name: Any) -> Dimension:
        if name not in getattr(array, "coords", ()) or not isinstance(array[name].dtype, np.dtype):
            return Dimension(str(name))
        variable = array[name].variable.to_base_variable()
        variable.encoding = {k: x for k, x in variable.encoding.items() if k in _DATE_ENCODING}
        encoded = sys.modules["xarray"].conventions.encode_cf_variable(variable)
        return Dimension.with_coordinates(str(name), encoded.values, encoded.attrs)

    return list(map(dimension, array.dims))


def _data_of(array: Any) -> Any:
    """Asking for the data of one that is still in its file would read all of it."""
    variable = getattr(array, "variable", array)
    is_symbolic = hasattr(type(variable._data), "__array_function__")
    return array.data if is_symbolic or variable._in_memory else Source(array)


def _with_data(labelled: Any, data: Any) -> Any:
    if not hasattr(type(labelled), "data_vars"):
        return labelled.copy(deep=False, data=data)
    return labelled.assign(
        {k: labelled[k].variable.copy(deep=False, data=x) for k, x in data.items()}
    )
