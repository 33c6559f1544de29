"""Graph breaks: giving Python real data, and taking in what a library then writes to it."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from residency.core.breaks import Break
from residency.core.context import user_line
from residency.core.errors import TraceError
from residency.core.lines import is_installed, users_line
from residency.core.trees import leaves
from residency.introspection.bytecode import callee_of, is_in_try
from residency.introspection.state import StateCache
from residency.ir.callees import Callee
from residency.ir.nodes import Value
from residency.ops.assignment import Update
from residency.ops.primitive import Primitive, UnsupportedError
from residency.trace import causes
from residency.trace.causes import Cause
from residency.trace.dispatch import on_host
from residency.trace.exports import ExportedMemory, ExportedView, new_export
from residency.trace.layouts import Layout
from residency.trace.mutations import note_reads
from residency.trace.segments import Segments
from residency.trace.storage import AN_ARRAY, Storage, view_of
from residency.trace.symbolic import Symbol
from residency.trace.tracer import Tracer

#: So many of a storage's exports are compared at each use of it, and older ones at the end.
_WATCHED = 8
_REQUIRE = np.require.__code__
_ALIASED = (
    "A library wrote to a real array that it was given for {}, while others for the same memory "
    "were in use.\nGive each its own copy, with np.array."
)
_UNORDERED = (
    "A library wrote to the real array that it was given for {}, whose order in memory is not "
    "known. With NumPy's own order, it might have made a copy first.\nGive it a .copy() if the "
    "write is to count, and else np.array(x)."
)
_MAY_BE_LENT = (
    "The pipeline writes to an array ({}) while a real array is in use that may or may not share "
    "its memory in NumPy, by an order in memory that is not known.\n"
    "Delete what holds the real one first, or make it from a .copy(), or assign a new array: "
    "y = y - 1 for y -= 1."
)
_IN_UNKNOWN_ORDER = (
    "The pipeline makes a real array of {}, whose order in memory is not known ({}). Its code also "
    "uses {}, whose effect depends on such an order.\nUse a .copy() there, which is in C order."
)
_OF_BYTES = {"byteswap", "frombuffer", "getfield", "setfield", "tobytes", "tofile", "view"}
_SWAPPED = (
    "{0} is big-endian, and the pipeline has it in this machine's byte order, so {1} would see "
    "other bytes ({2}).\nIf that only converts the order, delete it. Otherwise do it before the "
    "call, or pass {0}.astype({0}.dtype.newbyteorder('='))."
)


class StopTracingError(BaseException):
    """A trace for a plan has reached its first graph break."""


def _is_handled(frame: FrameType | None) -> bool:
    """Whether the user's code has a try around this frame, inside the pipeline's function."""
    while frame is not None and frame.f_globals.get("__name__") != "residency.trace.tracing":
        if not is_installed(frame.f_code.co_filename) and is_in_try(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


def _may_be_lent(storage: Storage) -> bool:
    """Whether more than garbage holds a real array that may or may not be its memory in NumPy."""
    others = (x for group in storage.aliases for x in group.exported if x is not storage)
    unsure = [export for other in others for export in other.exports]
    if not storage.has_known_order:
        unsure += [export for export in storage.exports if not export.is_real]
    if any(export.is_held for export in unsure):
        gc.collect()
    return any(export.is_held for export in unsure)


class BreakingTracer(Tracer):
    def __init__(
        self,
        segments: Segments,
        pipeline: Sequence[Any],
        cache: StateCache | None,
        refusal: str,
        inlines: bool,
    ) -> None:
        """With a `refusal`, a break is an error that gives it as the reason."""
        super().__init__(segments, pipeline, cache)
        self._refusal, self.inlines = refusal, inlines
        self._wanted_breaks: int | None = None
        """Inside `without_breaks`, how many have been refused."""
        self._old_exports: list[tuple[str, ExportedView]] = []

    @property
    def may_break(self) -> bool:
        is_free = not (self._refusal or self.ended) and self._wanted_breaks is None
        return is_free and self.segments.new_runner is not None

    @contextlib.contextmanager
    def without_breaks(self) -> Iterator[None]:
        """A break in the block is an `UnsupportedError`, even if the block catches that."""
        outer, self._wanted_breaks = self._wanted_breaks, 0
        try:
            yield
            if self._wanted_breaks:
                raise UnsupportedError
        finally:
            self._wanted_breaks = outer

    def at_once(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        only_moves = callee.is_view or type(callee) is Update
        if isinstance(callee, Primitive) and not only_moves and _is_handled(sys._getframe()):
            return [on_host(callee.evaluate, args, kwargs, causes.HANDLED)]
        return []

    def catches_errors(self) -> bool:
        """Whether arithmetic raises here, and the function may catch that."""
        return self.arithmetic_raises(np.geterr()) and _is_handled(sys._getframe())

    def fetch(self, symbol: Symbol, cause: Cause) -> Any:
        """A symbol's data on the host. Nothing may write to it."""
        value = self.value_of(symbol)
        found, is_constant = (type(value) is Value and self.segments.evaluated(value)) or (
            None,
            False,
        )
        if not is_constant:
            found = self._break(symbol, value, cause, found)
            version = symbol._storage.version
            version.is_constant |= not symbol._views and np.isscalar(found)
        if isinstance(found, np.ndarray):
            self.check_byte_order(found.dtype)
        if not isinstance(found, np.ndarray | np.generic) or found.ndim:
            return found
        return np.asarray(found) if symbol._is_array else np.asarray(found)[()]

    def check_byte_order(self, dtype: np.dtype[Any]) -> None:
        """Values are native. In NumPy, one with a swapped argument's dtype may be swapped too."""
        for given in (x.argument for x in self.arguments if x.is_swapped and x.argument):
            dtypes = given.spec.dtype, np.empty(0, given.spec.dtype).real.dtype
            names = sorted(self.aliases.names & _OF_BYTES)
            if names and dtype in dtypes and self._wanted_breaks is None:
                raise TraceError(_SWAPPED.format(given.name, names[0], user_line()))

    def room(self) -> float:
        return self.trace.samples.room()

    def known(self, symbol: Symbol) -> Any:
        found = type(value := self.value_of(symbol)) is Value and self.segments.evaluated(value)
        self.trace.may_be_skipped &= not found or found[1]
        return found[0] if found else None

    def read(self, symbol: Symbol, attribute: str) -> Any:
        """Part of a symbol's spec."""
        value = self.peek(symbol)
        if type(value) is not Value or self.trace.guess_behind(value, attribute):
            if (settled := self.settled(symbol, f"its {attribute}", attribute)) is not symbol:
                return getattr(settled, attribute)
            value = self.peek(symbol)
            if culprit := self.trace.guess_behind(value, attribute):  # A view is made anew.
                cause = causes.unknown(f"its {attribute}", culprit)
                return getattr(self.fetch(symbol, cause), attribute)
        return self.trace.guesses.read(value, attribute)

    def settled(self, symbol: Symbol, wanted: str, attribute: str = "shape") -> Any:
        """The symbol, once that is known of it, or else what a kernel returned in its place."""
        value = self.peek(symbol)
        if type(value) is Value and (culprit := self.trace.guess_behind(value, attribute)):
            self._break(symbol, None, causes.unknown(wanted, culprit))
        if (content := symbol._storage.version.content) is AN_ARRAY:
            return symbol
        return self._symbols_for(content, symbol._storage.lazy_layout)

    def as_python_has_it(self, symbol: Symbol) -> Any:
        """The result of a library's function that may be no array, such as a count or a list."""
        value = self.peek(symbol)
        if self._refusal or not self.trace.calls[value.id[0]].is_unforeseen:
            return symbol
        return self.settled(symbol, "its result")

    def array_or_other(self, symbol: Symbol) -> Any:
        """The symbol, once it is known whether it is an array, or else what is in its place."""
        if type(value := self.peek(symbol)) is Value:
            culprit = self.trace.guess_behind(value, "ndim")
            if not culprit or (value.spec.ndim and not self.trace.calls[culprit.id].is_unforeseen):
                return symbol
        return self.settled(symbol, "its type", "ndim")

    def _break(self, symbol: Symbol, wanted: Any, cause: Cause, found: Any = None) -> Any:
        if self._wanted_breaks is not None:
            self._wanted_breaks += 1
            raise UnsupportedError
        if self.ended:
            self._refuse_use(symbol)
        line, trace = str(users_line(sys._getframe()) or user_line()), self.trace
        if self._refusal:
            raise TraceError(
                f"{symbol._name} is symbolic, and there is a graph break at {line} for "
                f"{cause.what}. {self._refusal}\n{cause.remedy}"
            )
        nbytes = sum(x.spec.nbytes for x in leaves(wanted) if type(x) is Value)
        try:
            if found is None or self.segments.new_runner is None:
                self.state_check.restart()
                self.aliases.check()
                trace.breaks.append(Break(line, cause.what, nbytes, cause.remedy))
                found = self._run(wanted)
                nbytes = sum(getattr(x, "nbytes", 0) for x in leaves(found))
                trace.breaks.pop()
            else:
                note_reads(self.changes.values(), trace, wanted)
        except BaseException as error:
            self.ended = error  # The function must not go on, even if it catches this.
            raise
        trace.breaks.append(Break(line, cause.what, nbytes, cause.remedy))
        self.trace.may_be_skipped = False
        return found

    def _run(self, wanted: Any) -> Any:
        if self.segments.new_runner is None:
            self.segments.end(wanted)
            raise StopTracingError
        note_reads(self.changes.values(), self.trace, wanted, self.segments.live_values())
        return self.segments.run(wanted)

    def lend(self, symbol: Symbol, cause: Cause, *, as_owner: bool = False) -> Any:
        """A real array that stays in step with the symbol, as a view of it would."""
        self.value_of(symbol._as_a_view())
        storage, views = symbol._storage, symbol._views
        export = next((x for x in storage.exports[-_WATCHED:] if x.views == views), None)
        if export is None:
            if type(before := self.fetch(symbol, cause)) is not np.ndarray:
                return before
            self._check_order(symbol)
            storage.exports = [*storage.exports, export := new_export(storage, views, before)]
            for group in storage.aliases:
                group.exported.add(storage)
        return export.lent(as_owner)

    def lend_within_base(self, symbol: Symbol, cause: Cause) -> Any:
        """A view of the real array for the whole storage."""
        whole = Symbol(self, symbol._as_a_view()._storage, True)
        return view_of(self.lend(whole, cause), symbol._views)

    def convert(self, symbol: Symbol, dtype: Any, copy: bool, frame: FrameType) -> Any:
        """The real array for the code in a frame. NumPy does not say all that this code wants."""
        cause = causes.conversion(frame)
        # f2py overwrites what it has converted, which it takes to be a copy.
        if copy or (dtype is not None and type(callee_of(frame)).__name__ == "fortran"):
            return self._copy_of(symbol, dtype, cause)
        storage = symbol._as_a_view()._storage
        storage.uses_strides |= self.aliases.uses_strides or frame.f_code.co_name == "as_strided"
        if symbol._views and storage.uses_strides:
            return np.asarray(self.lend_within_base(symbol, cause), dtype)
        is_asked = frame.f_code is _REQUIRE and "O" in (frame.f_locals["requirements"] or ())
        as_owner = is_asked and symbol._ask_if_owner()
        if self.aliases.may_test_owners and not is_installed(frame.f_code.co_filename):
            as_owner = not symbol._views and storage.layout.base is None
        if as_owner and symbol._views:  # Its shape was assigned to.
            symbol = symbol._copy_or_itself("K")
        return np.asarray(self.lend(symbol, cause, as_owner=as_owner), dtype)

    def _check_order(self, symbol: Symbol) -> None:
        """A real array of unknown order is in C's, as is what libraries then make from it."""
        if (use := self.aliases.use_of_order) and not symbol._storage.has_known_order:
            line = users_line(sys._getframe()) or user_line()
            raise TraceError(_IN_UNKNOWN_ORDER.format(symbol._name, line, use))

    def _copy_of(self, symbol: Symbol, dtype: Any, cause: Cause) -> Any:
        """A real one, in the order that NumPy's would have."""
        content = self.fetch(symbol, cause)
        if type(content) is np.ndarray and content.ndim > 1 and not symbol._is_ordered:
            self._check_order(symbol)
        if symbol._is_ordered or (layout := symbol._layout) is None:
            return np.array(content, dtype, order="C")
        content = np.asarray(content, dtype)
        (copy := np.empty_like(layout, content.dtype))[...] = content
        return copy

    def lift(self, array: Any, *, shares: bool = False) -> Symbol:
        version = self.segments.version_of(array)
        storage = Storage(version, Layout.of(array))
        if shares and isinstance(array, np.ndarray):
            storage.exports = [ExportedView((), array, version.held, ExportedMemory(array))]
        return Symbol(self, storage, True)

    def take_back(self, storage: Storage) -> None:
        for each in dict.fromkeys([*(x for g in storage.aliases for x in g.exported), storage]):
            if each.exports:
                self._take_back(each)

    def _take_back(self, storage: Storage) -> None:
        name, exports = storage.version.last.name, list(storage.exports)
        watched, storage.exports = exports[-_WATCHED:], ()
        changed = [export for export in watched if export.is_changed]
        if not (all(export.is_real for export in changed) or storage.has_known_order):
            raise TraceError(_UNORDERED.format(name))
        for export in changed:
            export.before = export.array.copy()
            Tracer.write(self, Symbol(self, storage, True, export.views), self.lift(export.before))
        self._old_exports += [(name, export) for export in exports[-_WATCHED - 1 : -_WATCHED]]
        exports[-_WATCHED:] = [export for export in watched if export.is_held]
        others = [export for export in exports if changed and changed != [export]]
        if self._refresh(storage, others):
            raise TraceError(_ALIASED.format(name))
        storage.exports = exports

    def write(self, target: Symbol, value: Symbol) -> None:
        self.value_of(target._as_a_view())
        storage = target._storage
        if (storage.exports or storage.aliases) and _may_be_lent(storage):
            raise TraceError(_MAY_BE_LENT.format(user_line()))
        exports, storage.exports = storage.exports, ()
        super().write(target, value)
        if exports:
            outer, self._wanted_breaks = self._wanted_breaks, None  # It is too late to go back.
            try:
                self._refresh(storage, exports)
            finally:
                storage.exports, self._wanted_breaks = exports, outer

    def _refresh(self, storage: Storage, exports: Sequence[ExportedView]) -> bool:
        """Bring real arrays up to date, and tell whether any was not."""
        was_stale = False
        for export in exports:
            export.before = self.fetch(Symbol(self, storage, True, export.views), causes.STILL_LENT)
            if export.is_changed:
                was_stale, export.array[...] = True, export.before
        return was_stale

    def settle_loans(self, result: Any) -> None:
        """Once the function has returned."""
        returned = [x._decided()._storage for x in leaves(result) if type(x) is Symbol]
        for storage in (*self.arguments, *returned):
            if storage.exports or storage.aliases:
                self.take_back(storage)
        for name, view in dict.fromkeys(self._old_exports):
            if view.is_changed:
                raise TraceError(_ALIASED.format(name))
