"""Forms of the ufuncs for which CuPy's own loops do not give NumPy's answer.

Each takes operands already cast to the types of NumPy's loop, at least one of them on the device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def _float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """CuPy floors `a / b` after rounding, so that 1.0 // 0.1 is 10 and 1.0 % 0.1 is negative.

    `fmod` is exact, so both results are derived from it.
    """
    if a.dtype == np.float16:
        a, b = a.astype(np.float32), b.astype(np.float32)
    zero = a.dtype.type(0)
    rest = np.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) ^ (b < 0))
    whole = np.rint((a - rest) / b - wraps.astype(a.dtype))
    ratio = a / b
    quotient = np.where((b == 0) & np.isnan(rest), ratio, np.copysign(whole, ratio))
    return quotient, np.where(rest == 0, np.copysign(zero, b), np.where(wraps, rest + b, rest))


def _integer_fmod(a: Any, b: Any) -> Any:
    """CuPy takes 64-bit integers through float64, which loses their low digits."""
    rest = np.remainder(a, b)
    return np.where((rest != 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def _on_truth(ufunc: np.ufunc) -> Callable[..., Any]:
    """CuPy has no logical loops for complex numbers."""
    return lambda *operands: ufunc(*(operand != 0 for operand in operands))


_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)

#: By ufunc and the kind of its loop's first type.
CORRECTED: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.divmod, "f"): _float_divmod,
    (np.floor_divide, "f"): lambda a, b: _float_divmod(a, b)[0],
    (np.remainder, "f"): lambda a, b: _float_divmod(a, b)[1],
    (np.fmod, "i"): _integer_fmod,
    (np.fmod, "u"): np.remainder,
    **{(ufunc, "c"): _on_truth(ufunc) for ufunc in _LOGICAL},
}
