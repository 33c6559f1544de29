"""What the drop-in modules have in common: all of another module's names, some of them wrapped."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.core.context import active
from residency.core.namespaces import MissingLibraryError
from residency.ops.creation import RULES
from residency.ops.primitive import attempted, has_symbols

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
        if not hasattr(tracer := active.get(), "bind"):
            return function(*args, **kwargs)
        found = attempted(tracer, rule, args, kwargs)
        if not found and (plain := _with_plain_lengths(function, args)) is not None:
            found = attempted(tracer, rule, plain, kwargs)
        if not found:
            return function(*args, **kwargs)
        if function in RULES:
            tracer.lay_out(found[0], function, args, kwargs)  # type: ignore[attr-defined]
        return found[0]

    return of_this_package(make, f"residency.{function.__module__}")


def _with_plain_lengths(function: Function, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A symbolic length takes a graph break, after which the array can be symbolic after all."""
    if function not in (np.empty, np.zeros, np.ones, np.full, np.arange) or not has_symbols(
        args[:1]
    ):
        return None
    return np.array(args[0]).tolist(), *args[1:]


def of_this_package(function: Function, module: str, name: str = "") -> Function:
    """So that pickle finds it."""
    function.__module__, function.__qualname__ = module, name or function.__name__
    return function
