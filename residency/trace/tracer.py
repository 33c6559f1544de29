"""The tracer, which turns calls on symbols into a trace, and writes into new versions."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from threading import get_ident
from typing import Any

import numpy as np

from residency.core.context import ERRSTATE, IN_KERNEL, active, user_line, user_site
from residency.core.errors import TraceError, refusals
from residency.core.trees import leaves, map_leaves
from residency.introspection.state import StateCache
from residency.ir.callees import Callee
from residency.ir.calls import values_in
from residency.ir.nodes import Value, ValueId
from residency.ops.assignment import Update, through
from residency.ops.creation import array
from residency.ops.primitive import Primitive, UnsupportedError, has_symbols
from residency.ops.views import Index, Reshape, is_basic
from residency.trace.aliases import ArgumentAliases
from residency.trace.deferred_layouts import KernelLayout, of_a_view
from residency.trace.labels import is_labelled
from residency.trace.layout_trials import Trial, as_optimized, without_elision
from residency.trace.layouts import (
    CONTIGUOUS,
    UNKNOWN,
    UNKNOWN_ORDER,
    Layout,
    LazyLayout,
    are_ordered,
)
from residency.trace.mutations import Change
from residency.trace.segments import Segments
from residency.trace.state_check import StateCheck
from residency.trace.storage import Storage, Version, aliasing, view_of
from residency.trace.symbolic import Symbol
from residency.trace.trace import Trace

#: Between two graph breaks, and on single elements in a row.
MOST_OPERATIONS, MOST_ON_ELEMENTS = 100_000, 10_000
_NUMBERS = (int, float)
_WHOLE_ARRAYS = (
    "Write the loop with slices of whole arrays, or move it into a kernel with @rs.kernel, which "
    "gets real arrays."
)
_USUAL_ERRSTATE, _USUAL_ERRORS = Context().run(lambda: (ERRSTATE.get(), np.geterr()))


class Tracer:
    """All but the graph breaks, which `BreakingTracer` adds."""

    def __init__(
        self, segments: Segments, pipeline: Sequence[Any], cache: StateCache | None
    ) -> None:
        """`pipeline` has the function and its arguments."""
        self.segments = segments
        self.changes: dict[ValueId, Change] = {}
        """By the argument that is changed in place."""
        self.arguments: list[Storage] = []
        self.inlining: tuple[str, int] | None = None
        """The kernel whose body is being traced, and the count of calls at which that gives up."""
        self.state_check = StateCheck(pipeline)
        self.aliases = ArgumentAliases(pipeline, cache)
        self.ended: BaseException | bool = False
        """Once it takes no more calls: True, or the error of a run at a graph break."""
        self._errstate = errstate = ERRSTATE.get()
        self._errors = _USUAL_ERRORS if errstate is _USUAL_ERRSTATE else np.geterr()
        self._on_elements, self._thread = 0, get_ident()

    @property
    def trace(self) -> Trace:
        return self.segments.trace

    def add_argument(self, name: str, given: Any) -> Symbol:
        version = self.segments.add_input(name, given)
        storage = Storage(version, Layout.of(given))
        storage.argument = version.last
        storage.is_swapped = type(given) is np.ndarray and not given.dtype.isnative
        self.arguments.append(storage)
        return Symbol(self, storage, True)

    def bind(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call, and give its result with a symbol in the place of each array."""
        errors = self._errors if ERRSTATE.get() is self._errstate else np.geterr()
        may_raise = callee.checks_values or self.arithmetic_raises(errors)
        if may_raise and (found := self.at_once(callee, args, kwargs)):
            return found[0]
        trace, value_of, given, is_ordered = self.segments.trace, self.value_of, [], True
        for x in args:
            if type(x) is Symbol:
                given.append(value_of(x))
                is_ordered = is_ordered and x._is_ordered
            elif type(x) in _NUMBERS:
                given.append(x)
            else:
                is_ordered = is_ordered and are_ordered(x)
                is_nested = type(x) in (list, tuple) and not callee.takes_any_arguments
                given.append(map_leaves(value_of, array(x) if is_nested and has_symbols(x) else x))
        named = kwargs and map_leaves(value_of, kwargs)
        if trace is not self.segments.trace:  # An operand took a graph break, after others.
            return self.bind(callee, args, kwargs)
        number, result = len(trace.calls), self._record(callee, given, named)
        if errors is not self._errors and errors != self._errors:
            trace.set_errors(number, errors)
        described = trace.calls[number].description
        if callee.is_view and type(args[0]) is Symbol and type(result) is type(given[0]) is Value:
            return self._view(callee, args[0], given[0], result)  # type: ignore[arg-type]
        if type(result) is not Value:
            first = values_in(result)[:1] if callee.is_kernel else []
            shared = self._layout_of(first[0], callee, args, kwargs) if first else UNKNOWN
            symbols = self._symbols_for(result, shared)
            if described and described.may_alias:
                _may_share(symbols, args)
            elif callee.keeps_order:
                self.lay_out(symbols, callee.evaluate, args, kwargs)  # type: ignore[attr-defined]
            return symbols
        assert described is not None
        keeps_order = described.keeps_order or described.traits.terms > 0  # It is elementwise.
        is_ordered &= callee.keeps_order or (keeps_order and (not kwargs or are_ordered(kwargs)))
        may_alias = described.may_alias or (
            described.traits.guessed and not callee.is_kernel and self._may_be_no_scalar(args)
        )
        layout: LazyLayout = CONTIGUOUS
        if may_alias:
            layout = UNKNOWN._replace(base=result.spec)
        elif not is_ordered:
            layout = self._layout_of(result, callee, args, kwargs)
        storage = Storage(self.segments.version(result), layout)
        is_array = callee.gives_an_array or (
            described.gives_an_array  # By a trial, which a guessed rank may have misled.
            and not any(trace.guess_behind(x, "ndim") for x in values_in(given))
        )
        symbol = Symbol(self, storage, is_array)
        if may_alias:
            _may_share(symbol, args)
        return symbol

    def _may_be_no_scalar(self, args: Sequence[Any]) -> bool:
        """Whether the first may be an array, though a trial takes it for a scalar."""
        is_symbol = bool(args) and type(args[0]) is Symbol and type(self.peek(args[0])) is Value
        return is_symbol and not self.peek(args[0]).spec.shape and args[0]._is_overwritable

    def _layout_of(self, result: Value, callee: Callee, args: Any, kwargs: Any) -> LazyLayout:
        """For a new array that is not plainly in C order."""
        if callee.is_kernel:
            return KernelLayout(self.segments, result, (args, kwargs))
        if self.trace.is_a_line(result):
            return CONTIGUOUS
        if not callee.keeps_order or getattr(callee, "in_place", False):
            return UNKNOWN_ORDER
        spec = None if self.trace.guess_behind(result) else result.spec
        trial = Trial(without_elision(callee, args, spec), args, kwargs, [2])
        return trial.layout(0, result.spec, UNKNOWN_ORDER)

    @staticmethod
    def arithmetic_raises(errors: Mapping[str, Any]) -> bool:
        """Under this `np.errstate`, or because the latest filter makes its warnings errors."""
        filters = warnings.filters
        if filters and filters[0][0] == "error" and issubclass(RuntimeWarning, filters[0][2]):
            return True
        return "raise" in errors.values()

    def _record(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trace, (source, name) = self.segments.trace, user_site(own_frames=3)
        number, inlining = len(trace.calls), self.inlining
        if inlining and (
            number > inlining[1] or (callee.is_kernel and getattr(callee, "opaque", None))
        ):
            raise UnsupportedError
        try:
            result = trace.add_call(
                callee,
                (args, kwargs),
                source,
                name=inlining[0] if inlining else name,
                is_inlined=bool(inlining),
            )
        except Exception as error:
            if callee.is_kernel and not inlining and (caught := refusals.get()) is not None:
                caught.append(error)  # The kernel has not met its real data.
            raise
        if callee.is_kernel:
            body = trace.bodies[number]
            state = trace.states.get(number) or body.state(contents=False)
            self.state_check.note(trace.operations[number].name, body, state)
            if body.opaque:
                self.aliases.watch(trace, self.arguments, state)
        if type(result) is Value and not (callee.is_view or type(callee) is Update):
            self._on_elements *= result.spec.size < 2
        self._on_elements += 1
        if number >= MOST_OPERATIONS or self._on_elements > MOST_ON_ELEMENTS:
            self._refuse_length(source)
        return result

    def _refuse_length(self, source: str) -> None:
        is_by_element, self._on_elements = self._on_elements > MOST_ON_ELEMENTS, 0
        if self.inlining:
            raise UnsupportedError
        passed = (
            f"{MOST_ON_ELEMENTS:,} operations in a row on single elements"
            if is_by_element
            else f"{MOST_OPERATIONS:,} operations without a graph break"
        )
        raise TraceError(
            f"The pipeline has passed the limit of {passed} ({source}).\n{_WHOLE_ARRAYS}"
        )

    def _symbols_for(self, tree: Any, layout: LazyLayout) -> Any:
        def symbol_for(leaf: Any) -> Any:
            leaf = self.segments.version(leaf) if type(leaf) is Value else leaf
            return Symbol(self, Storage(leaf, layout), False) if type(leaf) is Version else leaf

        return map_leaves(symbol_for, tree)

    def _view(self, view: Primitive, operand: Symbol, base: Value, result: Value) -> Symbol:
        storage, trace, kind = operand._storage, self.trace, "view"
        is_array = view.gives_an_array or (operand._is_array and type(view) is not Index)
        if storage.selection is None and self._may_be_no_view(view, base):
            kind = "unknown"
        elif not ((result.spec.shape or is_array) and (base.spec.shape or operand._is_array)):
            kind = "copy"  # NumPy's scalars share nothing.
        elif type(view) is Reshape:
            if not trace.guess_behind(base):
                kind = aliasing(view, storage, operand._views, base.spec.shape, result.spec.shape)
            elif operand._views or not (operand._is_ordered and storage.layout.is_contiguous):
                kind = "unknown"  # A guessed length may be 1 where the real one is not.
        if kind == "view":
            symbol = Symbol(self, storage, is_array, (*operand._views, view), result)
            symbol._is_ordered = operand._is_ordered and view.keeps_order
            symbol._is_read_only = operand._is_read_only
            symbol._owner = operand if operand._owner is None else operand._owner
            return symbol
        is_ravel = getattr(view, "needs_contiguous", False)
        is_own = kind == "copy" and (is_ravel or type(view) is not Reshape)
        layout: LazyLayout = Layout(kind == "copy" or is_ravel, base=None if is_own else base.spec)
        if kind == "unknown" and not is_ravel:
            layout = of_a_view(view, operand, base.spec)
        symbol = Symbol(self, Storage(self.segments.version(result), layout), is_array)
        if kind == "unknown":
            symbol._storage.may_be(storage)
        return symbol

    def _may_be_no_view(self, view: Primitive, base: Value) -> bool:
        """The base may be no array, or have a rank that was guessed from another guess."""
        if (culprit := self.trace.guess_behind(base, "dtype")) is None:
            return False
        drops_axes = type(view) is Index and any(type(item) is int for item in view.items)
        is_unsure = (drops_axes or not base.spec.shape) and self.trace.guess_behind(base) != culprit
        return self.trace.calls[culprit.id].is_unforeseen or is_unsure

    def copy(self, symbol: Symbol, order: Any = "C") -> Symbol:
        """Versions never change, so it takes no operation."""
        version = self._version_of(symbol)
        layout: LazyLayout = CONTIGUOUS
        if order == "F" or not (order == "C" or symbol._is_ordered):
            trial = Trial(np.copy, [symbol, order], {}, [2])
            layout = trial.layout(0, version.last.spec, UNKNOWN_ORDER)
        return Symbol(self, Storage(version, layout), symbol._is_array)

    def lay_out(self, result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Give the new arrays in a call's result the layouts that they have from that function."""
        new = [(at, x) for at, x in enumerate(leaves(result)) if type(x) is Symbol and not x._views]
        if not new:
            return
        given = leaves((args, kwargs))
        storages = [x._storage for x in given if type(x) is Symbol]
        is_ordered = "order" not in kwargs and are_ordered(given)
        lengths: Sequence[int] = (5, 64)
        if kwargs.get("optimize"):
            are_known = all(x._is_known for x in given if type(x) is Symbol)
            function = as_optimized(args) if are_known else function
            lengths = [2] * are_known  # With none, there is no trial.
        trial = Trial(function, args, kwargs, lengths)
        for place, x in new:
            if (storage := x._storage) in storages or storage.exports:
                continue
            spec, base = storage.version.last.spec, getattr(storage.lazy_layout, "base", None)
            x._is_ordered = x._is_ordered and (is_ordered or x._is_a_line)
            otherwise = Layout(x._is_ordered, base=base, has_known_owner=False)
            storage.lazy_layout = trial.layout(
                place, spec, otherwise, may_alias=bool(storage.aliases)
            )

    def _version_of(self, symbol: Symbol) -> Version:
        value = self.value_of(symbol)
        return self.segments.version(value) if symbol._views else symbol._storage.version

    def value_of(self, leaf: Any) -> Any:
        """The value behind a symbol that is still usable. Other leaves stay as they are."""
        if type(leaf) is not Symbol:
            is_symbolic = (
                is_labelled(leaf) and type(getattr(leaf, "variable", leaf)._data) is Symbol
            )
            return self.value_of(leaf.data) if is_symbolic else leaf
        storage = leaf._storage
        is_foreign = leaf._tracer is not self or active.get() is IN_KERNEL
        if self.ended or is_foreign or get_ident() != self._thread:
            self._refuse_use(leaf)
        if storage.exports or storage.aliases:
            self.take_back(storage)
        if storage.retired:
            if storage.successor is not None:
                leaf._decided()
            elif storage.selection is not None:
                leaf._select_again()
            else:
                self._refuse_use(leaf)
            return self.value_of(leaf)
        if storage.is_watched:
            self.aliases.check()
        return self.peek(leaf) if leaf._views else storage.version.value or self.peek(leaf)

    def peek(self, symbol: Symbol) -> Any:
        """Its value, for the sake of the spec alone."""
        version = symbol._storage.version
        if self.ended:
            return symbol._value or version.last
        base = version.value or self.segments.enter(version)
        if not symbol._views:
            return base
        if symbol._source is not base:
            symbol._value = symbol._source = base
            for view in symbol._views:
                symbol._value = self._record(view, [symbol._value], {})
        return symbol._value

    def _refuse_use(self, symbol: Symbol) -> None:
        name = symbol._storage.version.last.name
        if isinstance(self.ended, BaseException):
            raise self.ended
        if symbol._storage.retired and not self.ended:
            raise TraceError(f"{name} {symbol._storage.retired}")
        if not self.ended and active.get() is not IN_KERNEL and get_ident() != self._thread:
            raise TraceError(
                f"{name} is a symbolic value, and is used on another thread than the pipeline's "
                "function.\nWrite a plain loop: the run uses all cores by itself."
            )
        raise TraceError(
            f"{name} is a symbolic value, and is used outside the pipeline call that made it.\n"
            "Pass it to a kernel as an argument (alone, or in a tuple, list or dict), or return it "
            "from the pipeline. Only a real array, from numpy.array(x), may be kept in an "
            "attribute, a global or a cache."
        )

    def at_once(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """In a list, the real result of a call whose error the function may catch."""
        raise NotImplementedError

    def take_back(self, storage: Storage) -> None:
        """Take in what libraries have written to real arrays for this storage, or its aliases."""
        raise NotImplementedError

    def is_view(self, value: Any, base: Symbol, index: Any) -> bool:
        """Whether `value` is just `base[index]`."""
        is_related = type(value) is Symbol and value._storage is base._storage
        return is_related and is_basic(index) and value._views == (*base._views, Index(index))

    def write(self, target: Symbol, value: Symbol) -> None:
        """Give a view a new value, and so its storage a new version."""
        storage, views = target._storage, target._views
        self.value_of(target)
        if target._is_read_only or not all(view.is_writable for view in views):
            raise ValueError("assignment destination is read-only")
        if storage.owner_asked_at:
            raise TraceError(
                f"The pipeline writes to an array ({user_line()}) after asking whether it owns its "
                f"memory ({storage.owner_asked_at}), which is not known.\nMake it a .copy() first."
            )
        for count in reversed(range(len(views))):
            value = through(views[count], Symbol(self, storage, True, views[:count]), value)
        is_real = type(value) is not Symbol  # Where its errors may be caught, work is done at once.
        storage.version = self.segments.version_of(value) if is_real else self._version_of(value)
        others = [x for group in storage.aliases for x in group.members if x is not storage]
        for other, given in ((x, x.argument) for x in others if x.argument):
            self.changes[given.id] = Change(given.name, user_line(), other, is_read=True)
        if (argument := storage.argument) is not None:
            if argument.id not in self.changes:
                others += self.aliases.on_write(self.trace, argument, self.arguments)
            self.changes[argument.id] = Change(argument.name, user_line(), storage)
        for other in others:
            other.retired = other.retired or (
                f"may share its memory with an array that was overwritten ({user_line()}), and is "
                "used again.\nTo keep the two apart, make one a .copy(). To let them share, "
                "write to a plain slice of the array that they come from."
            )

    def unpack(self, symbol: Symbol, count: int) -> list[Symbol]:
        """The parts of a kernel's result that is guessed, if it may be taken for a tuple."""
        value = self.value_of(symbol)
        is_guess = type(value) is Value and self.trace.guess_behind(value)
        if not (is_guess and (parts := self.trace.unpack(value, count))):
            return []
        symbol._storage.retired = "has been unpacked.\nUse the names that it was unpacked into."
        symbol._storage.version.value = None
        return self._symbols_for(list(parts), symbol._storage.lazy_layout)  # type: ignore[no-any-return]

    def as_given(self, symbol: Symbol) -> Any:
        """The view of the caller's own array that it stands for, or else the symbol."""
        argument = symbol._as_a_view()._storage.argument
        self.trace.may_be_skipped = False
        given = argument and self.trace.first.on_host.get(argument.id)
        return view_of(given, symbol._views) if type(given) is np.ndarray else symbol

    def type_of(self, symbol: Symbol) -> type:
        """That of the array which the plain function would have."""
        if type(value := self.peek(symbol)) is not Value:
            return type(value)
        trace, wanted = self.trace, {value.id}
        trace.guesses.read_type(value)
        for op in reversed(trace.operations.values()) if trace.on_device else ():
            if any(output.id in wanted for output in op.outputs):
                wanted.update(each.id for each in op.inputs)
        kind = next((type(x) for key, x in trace.on_device.items() if key in wanted), np.ndarray)
        is_scalar = kind is np.ndarray and not (symbol._is_array or value.spec.ndim)
        return value.spec.dtype.type if is_scalar else kind

    def shown(self, symbol: Symbol) -> str:
        with contextlib.suppress(Exception):
            value = self.peek(symbol)
            is_known = self.ended or not self.trace.guess_behind(value)
            return f"<symbolic {value.name}: {value.spec if is_known else 'not yet known'}>"
        return f"<symbolic {symbol._storage.version.last.name}>"


def _may_share(results: Any, operands: Any) -> None:
    for result, operand in itertools.product(leaves(results), leaves(operands)):
        if type(result) is type(operand) is Symbol:
            result._storage.may_be(operand._storage)


def tracer_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The tracer that a call belongs to, or None if it should just run."""
    current = active.get()
    if isinstance(current, Tracer):
        return current
    symbols = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is Symbol)
    return next((symbol._tracer for symbol in symbols), None)
