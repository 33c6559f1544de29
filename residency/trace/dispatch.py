"""Where a call on symbols goes: to its rule, to an opaque step, or to the host."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.core.namespaces import is_on_device
from residency.core.trees import leaves, map_leaves
from residency.io.suitability import objection
from residency.ops import functions
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import for_opaque_call
from residency.ops.elementwise import ufunc_call
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import UnsupportedError, attempted, binder, has_symbols, is_symbolic
from residency.ops.scans import accumulation
from residency.trace import causes
from residency.trace.inputs import looks_like_array
from residency.trace.labels import is_labelled
from residency.trace.layouts import are_ordered

Function = Callable[..., Any]

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)
#: Which views these give depends on the real lengths.
_VIEWING_BY_SHAPE = (np.array_split, np.dsplit, np.hsplit, np.split, np.squeeze, np.vsplit)
#: These give an array even for a scalar.
_CREATING = (np.copy, np.empty_like, np.full_like, np.ones_like, np.zeros_like)
_VIEWING = (np.ravel, np.reshape, np.transpose)
_ACCUMULATING: dict[np.ufunc, Function] = {np.add: np.cumsum, np.multiply: np.cumprod}


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One of NumPy's functions."""
    if function in functions.OF_SPECS:
        return _of_specs(function, args, kwargs)
    if function in (np.shares_memory, np.may_share_memory):
        # A real array may be one that was made from the symbol, or else one of the caller's.
        is_lent = any(is_symbolic(x) and x._storage.exports for x in args)
        if is_lent and on_host(function, args, kwargs):
            return True
        args = [x._tracer.as_given(x) if is_symbolic(x) else x for x in args]
    if function in functions.OF_REAL_ARRAYS or (
        function is np.where and not all(map(is_operand, args))
    ):
        return on_host(function, args, kwargs)
    if function in functions.WRITING:
        return _write(function, args, kwargs)
    is_in_place = function is np.nan_to_num and not (args[1:] or [kwargs.get("copy", True)])[0]
    if is_in_place and args and getattr(args[0], "_is_overwritable", False):
        options = {key: x for key, x in kwargs.items() if key != "copy"}
        return store(args[0], call(function, (args[0], True, *args[2:]), options))
    tracer = getattr(args[0], "_tracer", None) if function in _VIEWING_BY_SHAPE and args else None
    if tracer is not None and tracer.may_break:
        args = [tracer.settled(args[0], f"its shape, for {function.__name__}"), *args[1:]]
    if len(args) > (at := _place_of_out(function)):
        named = zip(list(inspect.signature(function).parameters)[at:], args[at:], strict=False)
        args, kwargs = args[:at], dict(named) | kwargs
    if (out := (kwargs := dict(kwargs)).pop("out", None)) is not None:
        return store(out, call(function, args, kwargs))
    result = by_rule(function, functions.RULES.get(function), args, kwargs)
    gives_bool = function in (np.allclose, np.array_equal) and is_symbolic(result)
    return bool(result) if gives_bool and result._tracer.may_break else result


def _write(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One that changes its first argument."""
    if not args:
        name = next(name for name in ("a", "arr", "dst") if name in kwargs)
        args, kwargs = [kwargs[name]], {key: x for key, x in kwargs.items() if key != name}
    if not is_symbolic(target := args[0]):
        return on_host(function, args, kwargs, causes.IN_REAL_ARRAY)
    sources = (x._storage for x in leaves((args[1:], kwargs)) if is_symbolic(x))
    if function in (np.fill_diagonal, np.place) and target._storage in sources:
        return on_host(function, args, kwargs)  # NumPy reads what it has just written.
    return by_rule(function, functions.RULES.get(function), args, kwargs)


def by_rule(
    function: Function, rule: Function | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Any library's function. One that has no rule for this call is an opaque step."""
    given = leaves((args, kwargs))
    if (symbol := next(filter(is_symbolic, given), None)) is None:
        return function(*args, **kwargs)
    if any(map(_is_for_the_host, given)):
        return on_host(function, args, kwargs)
    start = len(calls := symbol._tracer.trace.calls)
    if rule is not None and (found := attempted(symbol._tracer, rule, args, kwargs)):
        if function in _VIEWING or _is_plain(found[0], calls[start:], given, kwargs):
            return found[0]  # It has NumPy's layout already.
        result = found[0].copy("K") if _views_a_temporary(found[0], given) else found[0]
    elif function in functions.WRITING:
        return write_on_host(function, args, kwargs, causes.real_array(function.__name__))
    else:
        result = opaque(function, args, kwargs, **for_opaque_call(function, args, kwargs))
    if function in _CREATING and is_symbolic(result):
        result._is_array = True
    symbol._tracer.lay_out(result, function, args, kwargs)
    return result


def _is_plain(result: Any, calls: Sequence[Any], given: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a new array from one primitive, which keeps the C order of its operands."""
    if len(calls) != 1 or not calls[0].callee.keeps_order or calls[0].callee.is_view:
        return False
    return "order" not in kwargs and are_ordered([result, given])


def _views_a_temporary(result: Any, given: Sequence[Any]) -> bool:
    """A rule may end in a view, where NumPy's function gives a new array."""
    if not (is_symbolic(result) and result._views and result.flags.writeable):
        return False
    storage = result._storage
    is_shared = storage.aliases or storage.exports
    return not (is_shared or any(is_symbolic(x) and x._storage is storage for x in given))


def opaque(function: Function, args: Sequence[Any], kwargs: dict[str, Any], **fields: Any) -> Any:
    result = library_call(function, args, kwargs, **fields)
    return result._tracer.as_python_has_it(result) if is_symbolic(result) else result


def on_host(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    cause: causes.Cause | None = None,
) -> Any:
    """Call it on real arrays, at a graph break."""
    cause = cause or causes.real_array(getattr(function, "__name__", "a call"))
    args, kwargs = map_leaves(
        lambda x: x._real(cause) if is_symbolic(x) else x, (tuple(args), kwargs)
    )
    return function(*args, **kwargs)


def write_on_host(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], cause: causes.Cause
) -> None:
    """For one of NumPy's own that changes its first argument, whatever that one's order."""
    tracer = args[0]._tracer
    (content, *others), kwargs = map_leaves(
        lambda x: tracer.fetch(x, cause) if is_symbolic(x) else x, (tuple(args), kwargs)
    )
    array = np.array(content)
    try:
        function(array, *others, **kwargs)
    finally:
        tracer.write(args[0], tracer.lift(array))


def store(out: Any, result: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """Put a result into the array that was given as `out`."""
    np.copyto(out, result, casting=casting, where=where)
    return out


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function, outs = getattr(ufunc, method), kwargs.get("out", ())
    if any(map(is_labelled, inputs)):
        return NotImplemented
    if not all(map(is_operand, inputs[:1] if method == "at" else inputs)):
        return on_host(function, inputs, kwargs)
    if method == "at":
        is_real = not is_symbolic(inputs[0])
        return (
            on_host(function, inputs, kwargs, causes.IN_REAL_ARRAY)
            if is_real
            else functions.writing(function)(*inputs)
        )
    if any(is_symbolic(out) and out._tracer.catches_errors() for out in outs):
        on_host(function, inputs, kwargs, causes.HANDLED)
        return outs if len(outs) > 1 else outs[0]
    if outs:
        options = {key: x for key, x in kwargs.items() if key != "out"}
        where = options.pop("where", True) if method == "__call__" else True
        with np.errstate(**({} if where is True else {"all": "ignore"})):  # type: ignore[arg-type]
            results = function(*inputs, **options)
        pairs = zip(outs, results if len(outs) > 1 else [results], strict=True)
        casting = kwargs.get("casting", "same_kind")
        stored = [x if out is None else store(out, x, casting, where) for out, x in pairs]
        return tuple(stored) if len(outs) > 1 else stored[0]
    if (
        method == "__call__"
        and not ufunc.signature
        and kwargs.keys() <= {"dtype", "order", "subok"}
    ):
        dtype = kwargs.get("dtype")
        result = ufunc_call(ufunc, None if dtype is None else np.dtype(dtype))(*inputs)
        if "order" in kwargs:
            binder(*inputs).lay_out(result, ufunc, inputs, kwargs)
        return result
    rule = functools.partial(_METHODS[method], ufunc)
    return by_rule(_Method(ufunc, method), rule, inputs, kwargs)


def is_operand(thing: Any) -> bool:
    """Whether its elements are all that arithmetic sees of it, unlike a table or a masked array."""
    if is_symbolic(thing) or isinstance(thing, _NUMBERS):
        return True
    if type(thing) in (list, tuple, range):
        return type(thing) is range or all(map(is_operand, thing))
    return looks_like_array(thing) and not _is_for_the_host(thing)


def _is_for_the_host(leaf: Any) -> bool:
    if is_symbolic(leaf) or is_on_device(leaf):
        return False
    if looks_like_array(leaf):
        return is_labelled(leaf) or bool(objection("", leaf))
    # It may be the user's own function, which a trial must not call.
    is_callback = callable(leaf) and not isinstance(leaf, type | np.ufunc)
    return is_callback or hasattr(type(leaf), "__array_ufunc__")


def _of_specs(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def blank(x: Any) -> Any:
        if not is_symbolic(x):
            return x
        if function in (np.can_cast, np.result_type, np.iscomplexobj, np.isrealobj):
            return np.empty(0, x.dtype)
        return np.broadcast_to(
            np.zeros((), x.dtype), [1] * x.ndim if function is np.ndim else x.shape
        )

    args, kwargs = map_leaves(blank, (tuple(args), kwargs))
    return function(*args, **kwargs)


@functools.cache
def _place_of_out(function: Function) -> int:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return {np.concatenate: 2, np.dot: 2}.get(function, sys.maxsize)
    out = parameters.get("out")
    return (
        list(parameters).index("out") if out and out.kind is not out.KEYWORD_ONLY else sys.maxsize
    )


class _Method(functools.partial[Any]):
    """A ufunc's method as a library's function, which CuPy is tried with."""

    def __new__(cls, ufunc: np.ufunc, method: str) -> Any:
        self = super().__new__(cls, ufunc if method == "__call__" else getattr(ufunc, method))
        vars(self)["__name__"] = f"{ufunc.__name__}.{method}".removesuffix(".__call__")
        return self


def _called(ufunc: np.ufunc, *inputs: Any, casting: Any = None, **options: Any) -> Any:
    if ufunc.signature and casting is None:
        return functions.RULES[ufunc](*inputs, **options)
    tiny = (np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in inputs)
    dtype = options.get("dtype")
    ufunc(*tiny, casting=casting or "same_kind", dtype=dtype)
    if ufunc.signature or options.keys() - {"dtype", "where"}:
        raise UnsupportedError
    return ufunc(*(symbolic(x).astype(dtype) if dtype else x for x in inputs), dtype=dtype)


def _reduced(ufunc: np.ufunc, x: Any, axis: Any = 0, **options: Any) -> Any:
    if ufunc in functions.REDUCING:
        return functions.REDUCING[ufunc](x, axis=axis, **options)
    if axis is None or has_symbols(options) or "where" in options:
        raise UnsupportedError
    operand = Cut(x, labels(x.ndim, normalize_axis_tuple(axis, x.ndim)))
    why_cpu = f"CuPy has no {ufunc.__name__}.reduce"
    return library_call(
        _Method(ufunc, "reduce"), [operand], {"axis": axis, **options}, why_cpu=why_cpu
    )


def _accumulated(ufunc: np.ufunc, x: Any, axis: int = 0, **options: Any) -> Any:
    if axis is None or not x.ndim:
        raise UnsupportedError
    if ufunc in _ACCUMULATING:
        return _ACCUMULATING[ufunc](x, axis=axis, **options)
    name = f"{ufunc.__name__}.accumulate"
    return accumulation(ufunc.accumulate, name, f"CuPy has no {name}")(x, axis, **options)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    return ufunc(symbolic(a)[(..., *[None] * np.ndim(b))], symbolic(b), **options)


def _no_rule(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError


_METHODS: dict[str, Any] = {
    "__call__": _called,
    "reduce": _reduced,
    "accumulate": _accumulated,
    "outer": _outer,
    "reduceat": _no_rule,
}


def with_output(
    function: Function, rule: Function | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A function of SciPy's. An array in `output` is given the result, in its own dtype."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except ValueError:
        return by_rule(function, rule, args, kwargs)
    if any(bound.arguments.get(name) is not None for name in ("out", "distances", "indices")):
        return on_host(function, args, kwargs)
    if not looks_like_array(output := bound.arguments.get("output")):
        return by_rule(function, rule, args, kwargs)
    if rule is None:  # What it returns may depend on whether it was given an array.
        return on_host(function, args, kwargs)
    bound.arguments["output"] = output.dtype  # type: ignore[union-attr]
    return store(output, by_rule(function, rule, bound.args, bound.kwargs), "unsafe")
