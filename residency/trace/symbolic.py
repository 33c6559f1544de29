"""Symbolic values: what a pipeline's function sees in the place of arrays."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from residency.core.context import user_line
from residency.core.errors import TraceError
from residency.core.lines import users_line
from residency.core.spec import Spec
from residency.ir.callees import Callee
from residency.ir.nodes import Operation, Value
from residency.ops import elementwise, functions
from residency.ops.indexing import Index, as_slices, is_basic
from residency.ops.matmul import MATMUL
from residency.ops.primitive import Primitive
from residency.trace.labels import is_labelled
from residency.trace.trace import Trace

#: Packages that must know a symbolic value for what it is.
_SEEING_SYMBOLS = ("residency", "xarray", "dask", "logging", "copy", "pickle", "pprint", "inspect")


class _MissingAttributeError(TraceError, AttributeError):
    """Python raises an `AttributeError` for what an object lacks."""


class _UnsizedError(TraceError):
    """NumPy raises a `TypeError` here too, so the function may catch it."""

    is_refusal = False


@dataclass(slots=True)
class Storage:
    """Shared by the symbols that would be views of one array in NumPy."""

    retired: str = ""
    """Why they may not be used any more."""
    argument: Value | None = None
    """The caller's array that it would be."""
    whole: Value | None = None
    """The value that stands for all of that array."""


class SymbolTracer(Protocol):
    """What a symbol needs of its tracer."""

    trace: Trace

    def call(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def record(self, operation: Primitive, /, *operands: Any, view: bool = False) -> Any: ...
    def value_of(self, leaf: Any) -> Any: ...
    def overwrite(self, old: Symbol, new: Symbol) -> None: ...
    def type_of(self, value: Value) -> type: ...


class Symbol:
    """An array that does not exist yet. It takes the operations in `ops`."""

    __slots__ = ("_is_array", "_storage", "_tracer", "_value")

    def __init__(self, tracer: SymbolTracer, value: Value, *, is_array: bool = False) -> None:
        self._tracer = tracer
        self._value = value
        self._storage = Storage()
        self._is_array = is_array
        """Whether NumPy would have an array here, and no scalar, even without axes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._read("shape"))

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._read("dtype")
        return dtype

    @property
    def ndim(self) -> int:
        return int(self._read("ndim"))

    @property
    def size(self) -> int:
        return int(self._read("size"))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` finds: the type that the plain function would have here."""
        frame = sys._getframe(1)
        while (module := frame.f_globals.get("__name__", "")) == "abc" and frame.f_back:
            frame = frame.f_back
        if module.partition(".")[0] in _SEEING_SYMBOLS:
            return Symbol
        spec, kind = self._value.spec, self._tracer.type_of(self._value)
        self._tracer.trace.guesses.read_type(self._value)
        return kind if self._is_array or spec.ndim or kind is not np.ndarray else spec.dtype.type

    def __len__(self) -> int:
        if not self.shape:
            raise _UnsizedError(f"{self._value.name} has no axes, so it has no length.")
        return self.shape[0]

    def astype(self, dtype: DTypeLike, *, copy: bool = True, **others: Any) -> Any:
        if others:
            self._refuse(f"astype with {next(iter(others))}=", "x.astype(...)")
        if not copy and self._known_dtype() == np.dtype(dtype).str:
            return self
        result = self._tracer.call(elementwise.cast_to(Spec((), dtype).dtype), [self], {})
        result._is_array = self._is_array
        return result

    def copy(self, order: str = "C") -> Symbol:
        return Symbol(self._tracer, self._tracer.value_of(self), is_array=self._is_array)

    def __copy__(self, memo: object = None) -> Symbol:
        return self.copy()

    __deepcopy__ = __copy__

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None
        return self._apply(np.transpose, self, *([] if order is None else [order]))

    def conj(self) -> Any:
        is_real = self._known_dtype()[1:2] not in ("", "c")
        return self if is_real else self.__array_ufunc__(np.conjugate, "__call__", self)

    conjugate = conj

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = f"np.{ufunc.__name__}"
        if any(map(is_labelled, inputs)):
            return NotImplemented
        if method == "reduce" and ufunc in functions.REDUCING:
            return self._apply(functions.REDUCING[ufunc], *inputs, **{"axis": 0, **kwargs})
        if method == "__call__" and ufunc is np.matmul and not kwargs:
            return self._tracer.call(MATMUL, inputs, {})
        dtype = kwargs.pop("dtype", None)
        if method != "__call__":
            self._refuse(f"{name}.{method}", f"{name}.{method}(x)")
        if "out" in kwargs:
            raise TraceError(
                f"{name} cannot store {self._value.name}, which is symbolic, in a given array "
                f"({user_line()}).\nAssign the result instead, as in total = total + x."
            )
        if ufunc.signature or kwargs:
            what = f"{name} with {next(iter(kwargs))}=" if kwargs else name
            self._refuse(what, f"{name}(x, ...)")
        callee = elementwise.ufunc_call(ufunc, None if dtype is None else np.dtype(dtype))
        return self._tracer.call(callee, inputs, {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)
        return self._apply(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        caller = sys._getframe(1)
        try:
            self._refuse("Conversion to a NumPy array", "the_function(x)")
        except TraceError as error:
            library = caller.f_globals.get("__name__", "").partition(".")[0]
            if (line := users_line(caller)) and line.number != caller.f_lineno:
                error.add_note(f"It was reached from {line}, by a call into {library}.")
            if library == "xarray":
                error.add_note(
                    "It is inside an xarray object, which NumPy's functions convert. Use xarray's "
                    "own method, or call the function on a.data, or give the pipeline rs.open(a)."
                )
            if library == "scipy":
                error.add_note(
                    "rs.ndimage has SciPy's filters as ready kernels. In a kernel of your own, "
                    "call rs.scipy(x), which serves both sides."
                )
            raise

    def __format__(self, spec: str) -> str:
        if spec:
            raise TraceError(
                f"{self._value.name} cannot be formatted ({user_line()}): it has no data while the "
                "pipeline is traced.\nReturn it from the pipeline, and format the result."
            )
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"A symbolic value has no attribute {name!r}.")
        if not hasattr(np.ndarray, name):
            if culprit := self._tracer.trace.guess_behind(self._value, "dtype"):
                raise _MissingAttributeError(
                    f".{name} is not known until {culprit.name} has run ({culprit.source}).\n"
                    "Unpack or index its result, or declare returns= with a named tuple of Specs."
                )
            raise AttributeError(f"A symbolic value has no attribute {name!r}.")
        if callable(getattr(np.ndarray, name)):  # `hasattr` finds it, as it would on an array.
            return lambda *_, **__: self._refuse(f".{name}", f"x.{name}(...)")
        return self._refuse(f".{name}", f"x.{name}", _MissingAttributeError)

    def __getitem__(self, index: Any) -> Any:
        may_be_a_table = self._tracer.trace.guess_behind(self._value, "dtype") is not None
        if not (is_basic(index) or (may_be_a_table and isinstance(index, str))):
            if not may_be_a_table and (basic := as_slices(index, self.shape)) is not None:
                return self._tracer.record(Index(basic), self)
            self._refuse("Indexing by anything but integers, slices, None and ...", "x[index]")
        return self._tracer.record(Index(index), self, view=True)

    def __iter__(self) -> Iterator[Symbol]:
        """Serves `a, b = kernel(x)`, where only the unpacking tells how many results there are."""
        value, trace = self._tracer.value_of(self), self._tracer.trace
        culprit = trace.guess_behind(value)
        if culprit is None:
            return iter([self[index] for index in range(len(self))])
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        parts = trace.unpack(value, count) if dis.opname[opcode] == "UNPACK_SEQUENCE" else None
        if parts is None:
            self._not_known("number of items", culprit)
        self._storage.retired = "has been unpacked.\nUse the names that it was unpacked into."
        return iter([Symbol(self._tracer, part) for part in parts])

    def __repr__(self) -> str:
        known = self._tracer.trace.guess_behind(self._value) is None
        return f"<symbolic {self._value.name}: {self._value.spec if known else 'not yet known'}>"

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        what = name
        if function in functions.FUNCTIONS:
            try:
                return functions.FUNCTIONS[function](self._tracer.record, *args, **kwargs)
            except functions.UnsupportedError as error:
                what = f"{name} with {error}"
        return self._refuse(what, f"{name}(x, ...)")

    @property
    def _is_overwritable(self) -> bool:
        """Whether `+=` could change it in NumPy, which replaces a scalar instead."""
        value = self._value
        return bool(self._is_array or value.spec.shape or self._tracer.trace.guess_behind(value))

    def _known_dtype(self) -> str:
        return "" if self._tracer.trace.guess_behind(self._value, "dtype") else self.dtype.str

    def _read(self, attribute: str) -> Any:
        if culprit := self._tracer.trace.guess_behind(self._value, attribute):
            self._not_known(attribute, culprit)
        return self._tracer.trace.guesses.read(self._value, attribute)

    def _not_known(self, wanted: str, culprit: Operation) -> NoReturn:
        fix = (
            f"Declare what that kernel returns, for example returns=rs.{culprit.outputs[0].spec!r}"
            ", with a tuple of them for several results."
        )
        if culprit.traits.dynamic:
            fix = "Give every length in its returns=, or pass the value to a kernel that reads it."
        raise TraceError(
            f"The {wanted} of {self._value.name} is not known until {culprit.name} has run "
            f"({culprit.source}).\n{fix}"
        )

    def _refuse(self, what: str, use: str, error: type[TraceError] = TraceError) -> NoReturn:
        self._tracer.value_of(self)
        raise error(
            f"{what} is not available on {self._value.name} ({user_line()}), which is symbolic: "
            "it has no data while the pipeline is traced.\n"
            "Wrap that part as a kernel, and call it from the pipeline:\n\n"
            f"    @rs.kernel\n    def step(x):\n        return {use}"
        )


def _forward(callee: Primitive) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if others and is_labelled(others[0]):  # xarray takes it from here.
            return NotImplemented
        return self._tracer.call(callee, [self, *others], {})

    return method


def _reflected(callee: Primitive) -> Callable[..., Any]:
    return lambda self, other: self._tracer.call(callee, [other, self], {})


def _in_place(callee: elementwise.Elementwise) -> Callable[..., Any]:
    """A method such as `__iadd__`. It records a new value, and retires the old one."""
    storing = replace(callee, in_place=True)

    def method(self: Symbol, other: Any) -> Any:
        result = self._tracer.call(storing, [self, other], {})
        if self._is_array and not self._value.spec.shape:  # The operation took it for a scalar.
            result._is_array, dtype = True, self._known_dtype()
            if dtype and result._known_dtype() and np.can_cast(result.dtype, dtype, "same_kind"):
                result = result.astype(dtype, copy=False)
        if self._is_overwritable:
            self._tracer.overwrite(self, result)
        return result

    return method


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._apply(function, self, *args, **kwargs)


def _refusal(what: str, use: str) -> Callable[..., Any]:
    return lambda self, *args: self._refuse(what, use)


def _add_special_methods() -> None:
    methods = {stem: _forward(callee) for stem, callee in elementwise.UNREFLECTED.items()}
    for stem, callee in {**elementwise.ARITHMETIC, "divmod": elementwise.DIVMOD}.items():
        methods |= {stem: _forward(callee), f"r{stem}": _reflected(callee)}
    methods |= {f"i{stem}": _in_place(callee) for stem, callee in elementwise.ARITHMETIC.items()}
    for stem in ("float", "int", "complex", "round"):
        methods[stem] = _refusal(f"{stem}()", f"{stem}(x)")
    methods["index"] = _refusal("Use as an integer", "int(x)")
    methods["bool"] = _refusal("A truth test (if, while, and, or)", "a if x else b")
    methods["setitem"] = _refusal("Assignment to an index", "changed_copy_of(x)")
    methods["imatmul"] = _refusal("@= (write x = x @ y)", "x @ y")
    methods |= {"matmul": _forward(MATMUL), "rmatmul": _reflected(MATMUL)}
    for stem, method in methods.items():
        setattr(Symbol, f"__{stem}__", method)
    for name in functions.METHODS:
        setattr(Symbol, name, _method(getattr(np, name)))
    views = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real, "imag": np.imag}
    for name, function in views.items():
        setattr(Symbol, name, property(_method(function)))


_add_special_methods()
