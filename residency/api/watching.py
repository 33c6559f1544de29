"""A kernel under watch, for `verify`: what it writes to, and how large its partial results are."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.api.agreement import largest
from residency.core.trees import leaves, map_leaves
from residency.trace.declaration import Declaration
from residency.trace.inputs import looks_like_array


class WriteError(Exception):
    """A kernel changed the parameter that this names."""


def watched(kernel: Declaration, on_partial: Callable[[float], None]) -> Declaration:
    """The kernel, with bodies that get writable copies, and raise if they change one unasked."""
    fn = _watching(kernel, kernel.fn)
    gpu_fn = fn if kernel.gpu_fn is kernel.fn else _watching(kernel, kernel.gpu_fn)
    watched = kernel.with_bodies(fn, gpu_fn)
    watched.opaque = None  # `verify` makes a fuller check of its own.
    if (merge := kernel.options.reduce) is not None:

        def measuring(*partials: Any) -> Any:
            for leaf in leaves(partials):
                leaf = np.asarray(leaf) if isinstance(leaf, float | np.inexact) else leaf
                if _is_dense(leaf) and leaf.dtype.kind in "fc":
                    on_partial(largest(leaf))
            return merge(*partials)

        watched.options = copy.copy(kernel.options)
        watched.options.reduce = measuring
    return watched


def _watching(kernel: Declaration, body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def watch(*args: Any, **kwargs: Any) -> Any:
        own_args, own_kwargs = map_leaves(lambda x: x.copy() if _is_dense(x) else x, (args, kwargs))
        result = body(*own_args, **own_kwargs)
        after = kernel.bind(*own_args, **own_kwargs).arguments
        for name, before in kernel.bind(*args, **kwargs).arguments.items():
            pairs = zip(leaves(before), leaves(after[name]), strict=False)
            if name not in kernel.options.mutates and any(_changed(*pair) for pair in pairs):
                raise WriteError(name)
        return result

    return watch


def _is_dense(leaf: Any) -> bool:
    return looks_like_array(leaf) and hasattr(leaf, "strides")


def _changed(before: Any, after: Any) -> bool:
    if not _is_dense(before):
        return False
    if before.shape != after.shape:
        return True
    return bool(np.any((before != after) & ((before == before) | (after == after))))
