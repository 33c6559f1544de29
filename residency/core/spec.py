"""An array's shape and dtype, without its data."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from residency.core.errors import OptionError

HostArray = NDArray[Any]
_Length = SupportsIndex | None

#: Dtype kinds that a pipeline carries: booleans, numbers, dates and durations.
ARRAY_KINDS = "biufcmM"


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Spec:
    """Stands for an array of this shape and dtype. Byte order is always native.

    In a kernel's `returns`, a length of None is one that is known only at run time.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: _Length | Iterable[_Length], dtype: DTypeLike) -> None:
        try:
            # A tuple is recognized far faster than an `Iterable`.
            given = shape if isinstance(shape, (tuple, Iterable)) else [shape]
            lengths = tuple([None if n is None else operator.index(n) for n in given])
            kind = np.dtype(dtype)
        except TypeError as error:
            raise OptionError(
                f"Spec({shape!r}, {dtype!r}) is not valid: {error}.\n"
                "Give whole-number lengths and a NumPy dtype, as in Spec((512, 512), 'float32')."
            ) from None
        if min([0, *filter(None, lengths)]) < 0:
            raise OptionError(
                f"Spec's shape {lengths} has a negative length.\n"
                "Give every length, or None for one that is known only at run time."
            )
        if kind.kind not in ARRAY_KINDS:
            raise OptionError(f"Spec's dtype {kind} is not supported. Use a numeric or bool dtype.")
        object.__setattr__(self, "shape", lengths)
        object.__setattr__(self, "dtype", kind if kind.isnative else kind.newbyteorder("="))

    @classmethod
    def of(cls, array: Any) -> Spec:
        """The spec of anything with `shape` and `dtype`."""
        return cls(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {str(self.dtype)!r})"


def is_ragged(spec: Spec) -> bool:
    """Whether some length is known only at run time."""
    return None in spec.shape


def conforms(spec: Spec, declared: Spec) -> bool:
    """Whether `spec` has the dtype, and every length, that `declared` states."""
    lengths = zip(spec.shape, declared.shape, strict=False)
    alike = (spec.dtype, spec.ndim) == (declared.dtype, declared.ndim)
    return alike and all(stated in (None, length) for length, stated in lengths)


def resized(spec: Spec, axis: int | None, length: int) -> Spec:
    """`spec` with another length along `axis`. An axis of None leaves it as it is."""
    if axis is None:
        return spec
    return Spec((*spec.shape[:axis], length, *spec.shape[axis + 1 :]), spec.dtype)


def gpu_holds(dtype: np.dtype[Any]) -> bool:
    """Whether CuPy has this dtype. It lacks extended precision, dates and durations."""
    return dtype.char in "?bBhHiIlLqQnNpPefdFD"


def storage_of(array: HostArray) -> HostArray:
    """The outermost array behind a view."""
    storage = array
    link: Any = array
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, np.ndarray):
            storage = link
    return storage


def same_bits(first: Any, second: Any) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(np.array_equal(np.ravel(first).view(np.uint8), np.ravel(second).view(np.uint8)))
