"""Telling arrays from plain arguments, and refusing the arrays that would give wrong answers."""

from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_on_device
from residency.core.spec import ARRAY_KINDS, Spec, gpu_holds, same_bits, storage_of
from residency.core.units import MIB, format_bytes
from residency.io.foreign import backend_of
from residency.io.library_locks import lock_for
from residency.io.regions import Region
from residency.io.sources import Source
from residency.io.suitability import objection

_LARGEST_CONSTANT = 256 * MIB


def looks_like_array(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return True
    if isinstance(leaf, np.generic | type):
        return False
    # Asking its class first runs none of its code, which may not be safe on this thread.
    has_shape = hasattr(type(leaf), "shape") or hasattr(leaf, "shape")
    return has_shape and (hasattr(leaf, "dtype") or hasattr(type(leaf), "is_proxy"))  # nibabel's


def is_plain_array(leaf: Any) -> bool:
    """Whether this is a NumPy array whose elements are all that there is to it."""
    if type(leaf) is np.ndarray:
        return leaf.dtype.kind in ARRAY_KINDS
    return isinstance(leaf, np.ndarray) and not objection("", leaf)


def accepted(name: str, array: Any) -> Any:
    """`array` as a base-class NumPy array, a device array or a region, without reading it."""
    if type(array) is np.ndarray and array.dtype.kind in ARRAY_KINDS:
        return array
    array = array.origin if isinstance(array, Source) else array
    if isinstance(array, Region) or (is_on_device(array) and gpu_holds(array.dtype)):
        return array
    with lock_for(array):
        fault = objection(name, array)
    if fault:
        raise InputError(f"{name} {fault}")
    return (
        np.asarray(array) if isinstance(array, np.ndarray) else Region.of(backend_of(name, array))
    )


def is_source(leaf: Any) -> bool:
    """Whether this is an array on the host that is not in NumPy's hands."""
    return looks_like_array(leaf) and not (
        isinstance(leaf, np.ndarray | Spec) or is_on_device(leaf)
    )


def as_constant(name: str, array: Any, *, reads: bool) -> Any:
    """Like `accepted`. A source is read now, since the function may write to it afterwards."""
    if not isinstance(array := accepted(name, array), Region):
        return array
    if array.nbytes > _LARGEST_CONSTANT:
        raise InputError(
            f"The pipeline uses a source that is none of its arguments ({Spec.of(array)}), and "
            f"would have to read all {format_bytes(array.nbytes)} of it at once.\n"
            "Pass it as an argument."
        )
    return np.asarray(array) if reads else array


def snapshot(array: Any) -> Any:
    """`array` as it is now. Kernels run later, and the pipeline's function may refill it first."""
    if isinstance(array, Region):
        return array
    if is_on_device(array):
        return array.copy()
    can_change = array.flags.writeable or storage_of(array).flags.writeable
    return array.copy() if can_change else array


def is_unchanged(held: Any, array: Any) -> bool:
    """Whether `array` is still as its snapshot has it."""
    if isinstance(held, Region) or isinstance(array, Region):
        return type(held) is type(array) and held.backend.is_same(array.backend)
    on_host = not (is_on_device(held) or is_on_device(array))
    is_itself = on_host and held.__array_interface__ == array.__array_interface__
    return is_itself or same_bits(held, array)
