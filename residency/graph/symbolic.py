"""Symbolic values: what a pipeline's function sees in the place of arrays."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from residency.core.errors import TraceError
from residency.core.spec import Spec
from residency.core.trees import leaves, map_leaves
from residency.graph import elementwise
from residency.graph.calls import Callee
from residency.graph.context import IN_KERNEL, active, user_line
from residency.graph.nodes import Operation, Value
from residency.graph.recording import Recording


class _MissingAttributeError(TraceError, AttributeError):
    """Lets `hasattr` answer False for what symbolic values lack."""


class Tracer:
    """Turns calls on symbolic values into a recording."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.finished = False

    def call(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = map_leaves(self.value_of, (list(args), kwargs))
        result = self.recording.add_call(callee, given, user_line())
        return map_leaves(lambda value: Symbol(self, value), result)

    def value_of(self, leaf: Any) -> Any:
        """The value behind a symbol that is still usable. Other leaves stay as they are."""
        if not isinstance(leaf, Symbol):
            return leaf
        name = leaf._value.name
        if active.get() is IN_KERNEL or self.finished or leaf._tracer is not self:
            raise TraceError(
                f"{name} is a symbolic value, and is used outside the pipeline call that made it.\n"
                "Pass it to a kernel as an argument (alone, or in a tuple, list or dict), or "
                "return it from the pipeline."
            )
        if leaf._retired:
            raise TraceError(f"{name} {leaf._retired}")
        return leaf._value


def tracer_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Tracer | None:
    """The tracer that a call belongs to, or None if it should just run."""
    current = active.get()
    if isinstance(current, Tracer):
        return current
    symbols = (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Symbol))
    return next((symbol._tracer for symbol in symbols), None)


class Symbol:
    """An array that does not exist yet. It takes NumPy's operators and ufuncs, and `astype`."""

    __slots__ = ("_retired", "_tracer", "_value")

    def __init__(self, tracer: Tracer, value: Value) -> None:
        self._tracer = tracer
        self._value = value
        self._retired = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec("shape").shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec("dtype").dtype

    @property
    def ndim(self) -> int:
        return self._spec("ndim").ndim

    @property
    def size(self) -> int:
        return self._spec("size").size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError(f"{self._value.name} has no axes, so it has no length.")
        return self.shape[0]

    def astype(self, dtype: DTypeLike, *, copy: bool = True, **others: Any) -> Any:
        if others:
            self._refuse(f"astype with {next(iter(others))}=", "x.astype(...)")
        known = self._tracer.recording.guess_behind(self._value) is None
        if not copy and known and self.dtype == dtype:
            return self
        return self._tracer.call(elementwise.cast_to(Spec((), dtype).dtype), [self], {})

    def copy(self) -> Symbol:
        return Symbol(self._tracer, self._tracer.value_of(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = f"np.{ufunc.__name__}"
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
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        return self._refuse(name, f"{name}(x, ...)")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self._refuse("Conversion to a NumPy array", "the_function(x)")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A symbolic value has no attribute {name!r}.")
        use = f"x.{name}(...)" if callable(getattr(np.ndarray, name)) else f"x.{name}"
        self._refuse(f".{name}", use, _MissingAttributeError)

    def __getitem__(self, index: object) -> NoReturn:
        culprit = self._tracer.recording.guess_behind(self._value)
        if culprit is not None and culprit.outputs == (self._value,):
            hint = (
                f"If {culprit.name} returns a tuple, unpack it (a, b = ...) or declare returns=.\n"
            )
            self._refuse("Indexing", "x[...]", hint=hint)
        self._refuse("Indexing", "x[...]")

    def __iter__(self) -> Iterator[Symbol]:
        """Serves `a, b = kernel(x)`, where only the unpacking tells how many results there are."""
        value, recording = self._tracer.value_of(self), self._tracer.recording
        culprit = recording.guess_behind(value)
        if culprit is None:
            self._refuse("Iteration", "[... for row in x]")
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        parts = recording.unpack(value, count) if dis.opname[opcode] == "UNPACK_SEQUENCE" else None
        if parts is None:
            self._not_known("number of items", culprit)
        self._retired = "has been unpacked.\nUse the names that it was unpacked into."
        return iter([Symbol(self._tracer, part) for part in parts])

    def __repr__(self) -> str:
        known = self._tracer.recording.guess_behind(self._value) is None
        return f"<symbolic {self._value.name}: {self._value.spec if known else 'not yet known'}>"

    def _spec(self, wanted: str) -> Spec:
        if culprit := self._tracer.recording.guess_behind(self._value):
            self._not_known(wanted, culprit)
        return self._value.spec

    def _not_known(self, wanted: str, culprit: Operation) -> NoReturn:
        raise TraceError(
            f"The {wanted} of {self._value.name} is not known until {culprit.name} has run "
            f"({culprit.source}).\nDeclare what that kernel returns, for example "
            f"returns=rs.{culprit.outputs[0].spec!r}, with a tuple of them for several results."
        )

    def _refuse(
        self, what: str, use: str, error: type[TraceError] = TraceError, hint: str = ""
    ) -> NoReturn:
        self._tracer.value_of(self)
        raise error(
            f"{what} is not available on {self._value.name} ({user_line()}), which is symbolic: "
            "it has no data while the pipeline is traced.\n"
            f"{hint}Wrap that part as a kernel, and call it from the pipeline:\n\n"
            f"    @rs.kernel\n    def step(x):\n        return {use}"
        )


def _forward(callee: elementwise.Elementwise) -> Callable[..., Any]:
    return lambda self, *others: self._tracer.call(callee, [self, *others], {})


def _reflected(callee: elementwise.Elementwise) -> Callable[..., Any]:
    return lambda self, other: self._tracer.call(callee, [other, self], {})


def _in_place(callee: elementwise.Elementwise) -> Callable[..., Any]:
    """Gives a new value. NumPy would change the old one too, so that may not be used again."""
    storing = replace(callee, in_place=True)

    def method(self: Symbol, other: Any) -> Any:
        result = self._tracer.call(storing, [self, other], {})
        if self._value.spec.shape or self._tracer.recording.guess_behind(self._value):
            self._retired = (
                f"was overwritten in place ({user_line()}), and is used again under another name.\n"
                "Write x = x + y instead of x += y, and use whichever of the two you mean."
            )
        return result

    return method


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
    methods["matmul"] = methods["rmatmul"] = _refusal("@", "x @ ...")
    for stem, method in methods.items():
        setattr(Symbol, f"__{stem}__", method)


_add_special_methods()
