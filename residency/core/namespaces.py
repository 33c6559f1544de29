"""The array libraries that go with an array, so that one kernel body serves both sides."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from residency.core.errors import ResidencyError


class MissingLibraryError(ResidencyError, ImportError):
    """An optional library is needed and not installed."""


#: Where a device's work is issued, it gives that device's array library.
device_library: ContextVar[Callable[[], Any]] = ContextVar("device_library")


def xp(x: Any) -> Any:
    """`cupy` for an array on the GPU, `numpy` on the host, and `residency.numpy` for a symbol."""
    if hasattr(type(x), "_tracer"):
        return x.__array_namespace__()
    return sys.modules["cupy"] if is_cupy(x) else beside(x, np)


def scipy(x: Any) -> Any:
    """`cupyx.scipy` for an array on the GPU, and `scipy` for one on the host."""
    if is_cupy(x):
        return importlib.import_module("cupyx.scipy")
    if hasattr(type(x), "_tracer"):
        return _SymbolicScipy()
    try:
        module = importlib.import_module("scipy")
    except ImportError as error:
        raise MissingLibraryError(
            "rs.scipy needs SciPy, which is not installed. Run: pip install scipy"
        ) from error
    return beside(x, module)


class _SymbolicScipy:
    def __getattr__(self, name: str) -> Any:
        package = "residency" if name in ("fft", "ndimage", "signal", "special") else "scipy"
        return importlib.import_module(f"{package}.{name}")


def cupy_has(module: str, name: str, nbytes: int) -> bool:
    """Whether CuPy has a function of NumPy's or SciPy's.

    It is taken to if there is no CuPy, or if work of so few bytes is not worth importing it.
    """
    if "cupy" not in sys.modules and (nbytes < 2**20 or not importlib.util.find_spec("cupy")):
        return True
    on_gpu = module.replace("numpy", "cupy", 1) if module.startswith("numpy") else f"cupyx.{module}"
    try:
        return hasattr(importlib.import_module(on_gpu), name)
    except ImportError:
        return False


def is_a(thing: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the module."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def is_cupy(x: Any) -> bool:
    return is_a(x, "cupy", "ndarray")


def is_on_device(x: Any) -> bool:
    """Whether this is a CuPy array, or one of a type that stands in for a device's."""
    return is_cupy(x) or hasattr(type(x), "__residency_library__")


def beside(x: Any, library: Any) -> Any:
    """A host module or function, as changed by an array type that stands in for a device's."""
    adapt = getattr(type(x), "__residency_library__", None)
    return library if adapt is None else adapt(x, library)
