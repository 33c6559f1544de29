"""Which arrays a pipeline can take without losing something, and the way out for the others."""

from numbers import Integral
from typing import Any

import numpy as np

from residency.core.namespaces import is_a
from residency.core.spec import ARRAY_KINDS
from residency.io.regions import Region


def objection(name: str, array: Any) -> str:
    """The rest of a sentence about something with a shape and a dtype, or "" if it will do."""
    if isinstance(array, np.ndarray):
        return objection_to_array(name, array)
    if isinstance(array, Region):
        return ""
    kind = _kind(array)
    if is_a(array, "dask.delayed", "Delayed"):
        return f"is delayed.\nPass dask.array.from_delayed({name}, shape, dtype)."
    if kind.startswith("pandas."):
        return (
            f"is a {kind}, whose index and own rules, as for NaN and std, would be lost.\n"
            f"If its plain numbers are what you mean, pass rs.open({name})."
        )
    if hasattr(array, "toarray") or hasattr(array, "todense"):
        dense = "toarray" if hasattr(array, "toarray") else "todense"
        return f"is sparse ({kind}), and pipelines take dense arrays.\nPass {name}.{dense}()."
    if hasattr(type(array), "magnitude"):
        return f"is a {kind}, whose units would be lost.\nPass {name}.magnitude."
    if is_dask(array) and (fault := _objection_to_blocks(name, array)):
        return fault
    try:
        dtype = np.dtype(array.dtype)
    except (TypeError, AttributeError):
        dtype = None
    sliceable = hasattr(type(array), "__getitem__") and _has_lengths(array.shape)
    if dtype is None or not sliceable or hasattr(type(array), "__cuda_array_interface__"):
        return (
            f"is a {kind}, and pipelines take arrays that have a shape, a NumPy dtype and slicing."
            f"\nPass np.asarray({name}). A CUDA tensor must be an argument of the pipeline itself."
        )
    return objection_to_dtype(name, dtype)


def is_dask(array: Any) -> bool:
    return is_a(array, "dask.array", "Array")


def _objection_to_blocks(name: str, array: Any) -> str:
    if "_expr" in type(array).__module__:
        return (
            "is a Dask array with query planning, whose graphs cannot be extended.\n"
            'Set Dask\'s "array.query-planning" to False before dask.array is imported.'
        )
    if not _has_lengths(array.shape):
        return f"is a Dask array with unknown lengths.\nPass {name}.compute_chunk_sizes()."
    if isinstance(array._meta, np.ma.MaskedArray):
        return (
            "is a Dask array of masked arrays, and its mask would be lost.\n"
            f"Fill it first, as in dask.array.ma.filled({name}, np.nan)."
        )
    if not isinstance(array._meta, np.ndarray):
        return (
            f"is a Dask array of {_kind(array._meta)} blocks.\n"
            f"Make them NumPy arrays with {name}.map_blocks. The pipeline uploads them itself."
        )
    return ""


def objection_to_array(name: str, array: np.ndarray[Any, Any]) -> str:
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
            f"is a {_kind(array)}, which has arithmetic of its own that would be lost.\n"
            f"If its plain numbers are what you mean, pass np.asarray({name})."
        )
    return objection_to_dtype(name, array.dtype)


def objection_to_dtype(name: str, dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return f"is a structured array.\nPass each field, as in {name}[{dtype.names[0]!r}]."
    if dtype.kind not in ARRAY_KINDS:
        return (
            f"has dtype {dtype}, and pipelines take numbers.\n"
            f"Convert it, as in {name}.astype(float), or encode it with np.unique."
        )
    return ""


def _has_lengths(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(isinstance(n, Integral) for n in shape)


def _kind(array: Any) -> str:
    return f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}"
