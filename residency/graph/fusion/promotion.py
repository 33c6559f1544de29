"""The dtypes in which NumPy computes an elementwise operation."""

import functools
from typing import Any

import numpy as np

#: The exponents for which NumPy's `**` takes an exact and faster route.
POWERS = {(int, 2): np.square, (float, 0.5): np.sqrt, (int, -1): np.reciprocal}

Dtypes = tuple[np.dtype[Any], ...]


def promotion_type(operand: Any) -> Any:
    """An operand as NumPy's promotion sees it: Python's own numbers have no width."""
    if type(operand) in (int, float, complex):
        return type(operand)
    return operand.dtype if hasattr(operand, "dtype") else np.asarray(operand).dtype


def loop_of(ufunc: np.ufunc, types: tuple[Any, ...], dtype: np.dtype[Any] | None) -> Dtypes:
    """The dtypes of a ufunc's operands, and then of its results."""
    return _loop(ufunc, dtype, *types)


@functools.lru_cache(maxsize=1024, typed=True)  # A dtype of float64 equals both float and None.
def _loop(ufunc: np.ufunc, dtype: np.dtype[Any] | None, *types: Any) -> Dtypes:
    signature = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature)


def within(bound: Any, dtype: np.dtype[Any]) -> Any:
    """A bound of `clip`, which ignores a Python integer that lies beyond the dtype's range."""
    if type(bound) is not int or dtype.kind not in "iu":
        return bound
    return min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)
