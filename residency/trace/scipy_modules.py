"""SciPy's functions, wrapped so that they take symbols, and arrays on either side."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.namespaces import is_cupy, is_on_device, scipy
from residency.core.trees import leaves
from residency.ops.drop_ins import Function, mirror, of_this_package
from residency.ops.primitive import has_symbols
from residency.trace import dispatch


def mirror_scipy(
    scope: dict[str, Any], module: str, rule_for: Callable[[Function], Function | None]
) -> None:
    """Give `scope` a module's names. Its classes and ufuncs stay as they are."""

    def wrap(name: str, thing: Any) -> Any:
        if not callable(thing) or isinstance(thing, type | np.ufunc):
            return thing
        dispatcher = Dispatcher(module, name)
        rule = rule_for(dispatcher)

        @functools.wraps(thing)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not has_symbols((args, kwargs)):
                return dispatcher(*args, **kwargs)
            return dispatch.with_output(dispatcher, rule, args, kwargs)

        return of_this_package(call, f"residency.{module}", name)

    mirror(scope, f"scipy.{module}", wrap)


class Dispatcher:
    """A function of SciPy's, or CuPy's in its place for arrays on the GPU."""

    def __init__(self, module: str, name: str) -> None:
        self.__module__, self.__name__ = f"scipy.{module}", name
        self.__wrapped__ = getattr(importlib.import_module(self.__module__), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (x := next(filter(is_on_device, leaves((args, kwargs))), None)) is None:
            return self.__wrapped__(*args, **kwargs)
        module = (
            importlib.import_module(f"cupyx.{self.__module__}")
            if is_cupy(x)
            else getattr(scipy(x), self.__module__[6:])
        )
        return getattr(module, self.__name__)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.__module__[6:], self.__name__)

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"
