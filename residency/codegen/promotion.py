"""The dtypes in which NumPy computes an elementwise operation."""

import functools
from typing import Any

import numpy as np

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


def may_be_negative(loop: Dtypes, exponent: Any) -> bool:
    """Whether NumPy may refuse an array as the exponents of integers. A GPU cannot raise."""
    return bool(loop[0].kind == exponent.dtype.kind == "i")


def bound_of(bound: Any, given: np.dtype[Any], result: np.dtype[Any], *, is_upper: bool) -> Any:
    """A bound of `clip`, which ignores a Python integer at or beyond the end of the given dtype."""
    if type(bound) is not int or given.kind not in "iu":
        return bound
    if bound < np.iinfo(given).max if is_upper else bound > np.iinfo(given).min:
        return bound
    ends = (
        (np.iinfo(result).min, np.iinfo(result).max) if result.kind in "iu" else (-np.inf, np.inf)
    )
    return ends[is_upper]
