"""The array libraries that go with an array, so that one kernel body serves both sides."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.errors import ResidencyError


class MissingLibraryError(ResidencyError, ImportError):
    """An optional library is needed and not installed."""


def xp(x: Any) -> Any:
    """`cupy` for an array on the GPU, and `numpy` for one on the host."""
    return sys.modules["cupy"] if is_cupy(x) else _adapted(x, np)


def scipy(x: Any) -> Any:
    """`cupyx.scipy` for an array on the GPU, and `scipy` for one on the host."""
    if is_cupy(x):
        return importlib.import_module("cupyx.scipy")
    try:
        module = importlib.import_module("scipy")
    except ImportError as error:
        raise MissingLibraryError(
            "rs.scipy needs SciPy, which is not installed. Run: pip install scipy"
        ) from error
    return _adapted(x, module)


def beside(x: Any, function: Callable[..., Any]) -> Any:
    """A function of host arrays, or the same as one operation of the simulated device of `x`."""
    return _adapted(x, function)


def is_cupy(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _adapted(x: Any, module: Any) -> Any:
    """A host library, as changed by an array type that stands in for a device's."""
    adapt = getattr(type(x), "__residency_library__", None)
    return module if adapt is None else adapt(x, module)
