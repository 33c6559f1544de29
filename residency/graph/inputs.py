"""Telling arrays from plain arguments, and refusing the arrays that would give wrong answers."""

from typing import Any

import numpy as np

from residency.core.errors import InputError, TraceError
from residency.core.spec import ARRAY_KINDS, HostArray
from residency.core.units import MIB

_LARGEST_SNAPSHOT = 1 * MIB
#: Where a large constant is probed, as fractions of its size. A regular stride could miss columns.
_PROBES = np.modf(np.arange(1024) * (5**0.5 - 1) / 2)[0]


def looks_like_array(leaf: Any) -> bool:
    if isinstance(leaf, np.generic | type):
        return False
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def is_plain_array(leaf: Any) -> bool:
    """Whether this is a NumPy array whose elements are all that there is to it."""
    return looks_like_array(leaf) and not _objection("", leaf)


def host_array(name: str, array: Any) -> HostArray:
    """`array` as a base-class NumPy array, without a copy."""
    if objection := _objection(name, array):
        raise InputError(f"{name} {objection}")
    return np.asarray(array)


def _objection(name: str, array: Any) -> str:
    kind = f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}"
    if not isinstance(array, np.ndarray):
        if hasattr(array, "toarray"):
            return f"is sparse ({kind}), and pipelines take dense arrays.\nPass {name}.toarray()."
        fix = f"{name}.get()" if kind.startswith("cupy") else f"np.asarray({name})"
        return f"is a {kind}, and pipelines take NumPy arrays.\nPass {fix}."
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


class Constant:
    """An array that a pipeline uses without taking it as an argument.

    Kernels run after the pipeline's function has returned, and the function may refill the array
    in between. A small one is therefore copied. Copying a large one would cost more than the run,
    so it is only probed for changes.
    """

    def __init__(self, name: str, original: Any) -> None:
        self._name = name
        self._original = original
        self._live = host_array(name, original)
        self._copied = self._live.nbytes <= _LARGEST_SNAPSHOT
        self._seen = self._look()
        self.array = self._live.copy() if self._copied else self._live

    def is_current(self) -> bool:
        """Whether `array` still has the original's contents. Raises if those are lost."""
        current = self._look() == self._seen
        if not current and not self._copied:
            raise TraceError(
                f"The pipeline changed {self._name} after using it, and kernels run only once the "
                "pipeline's function has returned.\nMake a new array instead of writing into it."
            )
        return current

    def _look(self) -> bytes:
        if self._copied:
            return self._live.tobytes()
        return self._live.flat[(_PROBES * self._live.size).astype(np.intp)].tobytes()
