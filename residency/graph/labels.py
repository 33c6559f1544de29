"""xarray's objects in a pipeline: they stay what they are, with symbolic data inside.

xarray then aligns, broadcasts and skips NaN by itself, and the tracer sees plain operations.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from residency.core.errors import KernelError, TraceError, refusals
from residency.core.spec import ARRAY_KINDS
from residency.core.trees import Path, keyed_leaves, leaves, map_leaves, replaced
from residency.graph.inputs import looks_like_array
from residency.graph.state import captured_state
from residency.storage.sources import Source

if TYPE_CHECKING:
    from residency.graph.declaration import Declaration

#: xarray skips NaN in these.
_SKIPPING_NAN = re.compile(r"(cum)?(sum|prod)|(arg)?(min|max)|mean|median|std|var")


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
        return _with_data(self._template, data)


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

    If its body can be traced, xarray runs it. Otherwise it gets the bare data, where the labels
    can make no difference.
    """
    fn, options = kernel.fn, kernel.options
    bare = stripped((args, kwargs))[0]
    if kernel.opaque is None:  # SciPy takes the bare values, and gives a bare result.
        return call(kernel, *bare)
    if options.pure and not (options.where or options.mutates) and fn is kernel.gpu_fn:
        with _attempt():
            return fn(*args, **kwargs)
    names = captured_state({"": fn}, kernel.opaque.package, contents=False).names
    arrays = [leaf for leaf in leaves((args, kwargs)) if is_labelled(leaf)]
    first = max(arrays, key=lambda each: len(each.dims))
    if cause := _conflict(first, arrays) or "transposes" * bool(names & {"T", "transpose"}):
        raise TraceError(_by_position(kernel.name, cause))
    for name in sorted(filter(_SKIPPING_NAN.fullmatch, names))[:1]:
        kernel = copy.copy(kernel)
        message = _by_position(kernel.name, f"they hold NaN, which xarray's {name} would skip")
        bodies = (functools.partial(_without_nan, message, each) for each in (fn, kernel.gpu_fn))
        kernel.fn, kernel.gpu_fn = bodies

    def relabel(leaf: Any) -> Any:
        with _attempt():  # Its shape may not be known.
            return _with_data(first, leaf) if leaf.shape == first.shape else leaf
        return leaf

    return map_leaves(relabel, call(kernel, *bare))


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    """The block may fail, even by a refusal."""
    outer = refusals.set([])
    try:
        with contextlib.suppress(Exception):
            yield
    finally:
        refusals.reset(outer)


def _without_nan(message: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for x in filter(looks_like_array, leaves((args, kwargs))):
        if x.dtype.kind in "fc" and np.isnan(x).any():
            raise KernelError(message)
    return fn(*args, **kwargs)


def _by_position(kernel: str, cause: str) -> str:
    return (
        f"{kernel} is given xarray objects, and {cause}. A kernel works on bare arrays, by "
        f"position.\nIf that is what you mean, call {kernel}(a.data), or give the pipeline "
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
