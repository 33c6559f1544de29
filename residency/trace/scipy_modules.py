"""What the drop-in modules have in common: all of another module's names, some of them wrapped."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.context import active
from residency.core.namespaces import MissingLibraryError, is_cupy, is_on_device, scipy
from residency.core.trees import leaves
from residency.ops.primitive import has_symbols
from residency.trace import dispatch
from residency.trace.tracer import Tracer

Function = Callable[..., Any]


def mirror(
    scope: dict[str, Any], name: str, wrap: Callable[[str, Any], Any] = lambda name, thing: thing
) -> None:
    """Give a module's `scope` the names of the module `name`, each when it is first used."""

    def original() -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise MissingLibraryError(
                f"{scope['__name__']} needs SciPy, which is not installed. Run: pip install scipy"
            ) from error

    def __getattr__(attribute: str) -> Any:
        if attribute.startswith("__") and attribute not in _SPECIAL:
            raise AttributeError(f"module {scope['__name__']!r} has no attribute {attribute!r}")
        scope[attribute] = found = wrap(attribute, getattr(original(), attribute))
        return found

    scope["__getattr__"], scope["__dir__"] = __getattr__, lambda: dir(original())


_SPECIAL = ("__all__", "__version__", "__array_api_version__", "__array_namespace_info__")


def creator(function: Function, rule: Function) -> Function:
    """A function that makes arrays: symbolic ones inside a pipeline, and real ones outside."""

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(tracer := active.get(), Tracer):
            return function(*args, **kwargs)
        found = dispatch.attempted(tracer, rule, args, kwargs)
        if not found and (plain := _with_plain_lengths(function, args)) is not None:
            found = dispatch.attempted(tracer, rule, plain, kwargs)
        return found[0] if found else function(*args, **kwargs)

    return _of_this_package(make, f"residency.{function.__module__}")


def _with_plain_lengths(function: Function, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A symbolic length takes a graph break, after which the array can be symbolic after all."""
    if function not in (np.empty, np.zeros, np.ones, np.full, np.arange) or not has_symbols(
        args[:1]
    ):
        return None
    return np.array(args[0]).tolist(), *args[1:]


def scipys(
    module: str, rule_for: Callable[[Function], Function | None]
) -> Callable[[str, Any], Any]:
    """Wraps the functions of a module of SciPy's. Its classes and ufuncs stay as they are."""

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

        return _of_this_package(call, f"residency.{module}", name)

    return wrap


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


def _of_this_package(function: Function, module: str, name: str = "") -> Function:
    """So that pickle finds it."""
    function.__module__, function.__qualname__ = module, name or function.__name__
    return function
