"""Telling arrays from plain arguments, and refusing the arrays that would give wrong answers."""

from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_on_device
from residency.core.spec import ARRAY_KINDS, gpu_holds, storage_of


def looks_like_array(leaf: Any) -> bool:
    if isinstance(leaf, np.generic | type):
        return False
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def is_plain_array(leaf: Any) -> bool:
    """Whether this is a NumPy array whose elements are all that there is to it."""
    if type(leaf) is np.ndarray:
        return leaf.dtype.kind in ARRAY_KINDS
    return looks_like_array(leaf) and not _objection("", leaf)


def accepted(name: str, array: Any) -> Any:
    """`array` as a base-class NumPy array, or as the device array that it is, without a copy."""
    if type(array) is np.ndarray and array.dtype.kind in ARRAY_KINDS:
        return array
    if is_on_device(array) and gpu_holds(array.dtype):
        return array
    if objection := _objection(name, array):
        raise InputError(f"{name} {objection}")
    return np.asarray(array)


def _objection(name: str, array: Any) -> str:
    kind = f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}"
    if not isinstance(array, np.ndarray):
        if hasattr(array, "toarray"):
            return f"is sparse ({kind}), and pipelines take dense arrays.\nPass {name}.toarray()."
        return (
            f"is a {kind}, and pipelines take NumPy and CuPy arrays of numbers.\n"
            f"Pass np.asarray({name}). A CUDA tensor must be an argument of the pipeline itself."
        )
    if hasattr(type(array), "filled"):
        return (
            "is a masked array, and its mask would be lost.\n"
            f"Fill it first, as in {name}.filled(np.nan), or pass the mask as another array."
        )
    if (
        isinstance(array, np.matrix)
        or type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__
    ):
        return (
            f"is a {kind}, which has arithmetic of its own that would be lost.\n"
            f"If its plain numbers are what you mean, pass np.asarray({name})."
        )
    if array.dtype.names:
        return f"is a structured array.\nPass each field, as in {name}[{array.dtype.names[0]!r}]."
    if array.dtype.kind not in ARRAY_KINDS:
        return (
            f"has dtype {array.dtype}, and pipelines take numbers.\n"
            f"Convert it, as in {name}.astype(float), or encode it with np.unique."
        )
    return ""


def snapshot(array: Any) -> Any:
    """`array` as it is now. Kernels run later, and the pipeline's function may refill it first."""
    if is_on_device(array):
        return array.copy()
    can_change = array.flags.writeable or storage_of(array).flags.writeable
    return array.copy() if can_change else array


def same_bits(first: Any, second: Any) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(np.array_equal(np.ravel(first).view(np.uint8), np.ravel(second).view(np.uint8)))


def is_unchanged(held: Any, array: Any) -> bool:
    """Whether `array` is still as its snapshot has it."""
    on_host = not (is_on_device(held) or is_on_device(array))
    is_itself = on_host and held.__array_interface__ == array.__array_interface__
    return is_itself or same_bits(held, array)
