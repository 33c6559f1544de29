"""Symbolic values: what a pipeline's function sees in the place of arrays."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import residency.numpy as array_namespace
from residency.core.context import user_line
from residency.core.lines import is_installed
from residency.core.spec import ARRAY_KINDS
from residency.introspection.bytecode import is_augmenting, is_calling
from residency.ir.nodes import Value
from residency.ops import elementwise, subscripts
from residency.ops.library import Cut, labels, library_call
from residency.ops.primitive import attempted, is_symbolic, order_letter
from residency.ops.views import Index, is_basic
from residency.ops.windows import indexed
from residency.trace import causes, dispatch
from residency.trace.causes import Cause
from residency.trace.flags import Flags
from residency.trace.labels import is_labelled
from residency.trace.layout_trials import index_small
from residency.trace.layouts import UNKNOWN_ORDER, Layout, Views
from residency.trace.methods import add_methods
from residency.trace.storage import Storage

#: Packages that must know a symbolic value for what it is.
_SEEING_SYMBOLS = set("residency xarray pandas dask logging copy pickle pprint inspect".split())
#: These modules and functions of theirs refuse other kinds of array, or do not copy them.
_SEEING_ARRAYS = {
    "xarray.core.indexing",
    *(f"pandas.core.{name}" for name in ("common", "groupby.grouper", "indexes.base", "series")),
    *(f"pandas.core.{name}" for name in ("array_algos.take", "dtypes.missing", "reshape.merge")),
    *(f"pandas.core.algorithms.{name}" for name in ("_ensure_arraylike", "factorize", "take")),
    "pandas.core.dtypes.common.is_array_like_deprecate_non_pandas",
    "pandas.core.frame.set_index",
    "pandas.core.missing.mask_missing",
}
#: NumPy prints no more elements than this in full.
_PRINTED = 1000


class Symbol:
    """An array that does not exist yet: a view of a storage. Its tracer is a `Tracer`."""

    __slots__ = (
        "_is_array",
        "_is_ordered",
        "_is_read_only",
        "_owner",
        "_source",
        "_storage",
        "_tracer",
        "_value",
        "_views",
    )

    def __init__(
        self, tracer: Any, storage: Storage, is_array: bool, views: Views = (), value: Any = None
    ) -> None:
        self._tracer, self._storage, self._views = tracer, storage, views
        self._value: Any = value
        self._source = storage.version.value if value else None
        """The storage's value from which the view's `_value` was computed."""
        self._is_array = is_array
        """Whether NumPy would have an array here, and no scalar, even without axes."""
        self._is_ordered = type(storage.lazy_layout) is Layout and storage.lazy_layout.is_contiguous
        """Whether NumPy's array is in C order, perhaps with gaps, as known without a trial."""
        self._is_read_only = False
        """Whether it, or what it is a view of, was made read-only."""
        self._owner: Symbol | None = None
        """The symbol for the whole storage, if this is a view."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tracer.read(self, "shape"))

    @shape.setter
    def shape(self, shape: Any) -> None:
        owner = self._owner
        self._become(self.reshape(shape))
        self._owner = owner

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tracer.read(self, "dtype")  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return int(self._tracer.read(self, "ndim"))

    @property
    def size(self) -> int:
        return int(self._tracer.read(self, "size"))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def strides(self) -> Any:
        self._tracer.trace.may_be_skipped = False
        self._as_a_view()._storage.uses_strides = True
        if (layout := self._layout) is None:
            layout = self._tracer.lend_within_base(self, causes.real_array(".strides"))
        return layout.strides

    @property
    def base(self) -> Any:
        if self._ask_if_owner() or (base := self._storage.layout.base) is None:
            return self._owner
        self._tracer.aliases.check_base(self._tracer.trace, self._storage, self._tracer.arguments)
        return np.broadcast_to(np.void(base.dtype.itemsize), base.shape)  # It has no numbers.

    @property
    def flags(self) -> Any:
        return Flags(self)

    def setflags(self, write: bool | None = None, align: Any = None, uic: Any = None) -> None:
        self._is_read_only = self._is_read_only if write is None else not write

    @property
    def device(self) -> str:
        return "cpu"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` finds: the type that the plain function would have here."""
        frame = sys._getframe(1)
        while (module := frame.f_globals.get("__name__", "")) == "abc" and frame.f_back:
            frame = frame.f_back
        places = module, f"{module}.{frame.f_code.co_name}"
        if module.partition(".")[0] in _SEEING_SYMBOLS and _SEEING_ARRAYS.isdisjoint(places):
            return Symbol
        return self._tracer.type_of(self)  # type: ignore[no-any-return]

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        kind, order = np.dtype(dtype), order_letter(order, "K")
        if not copy and self._storage.is_swapped and kind.newbyteorder("=") == self.dtype:
            return self._copy_or_itself("K")  # `dtype` is not NumPy's.
        if kind.kind not in ARRAY_KINDS or not kind.isnative:
            return self._real(causes.real_array(f"astype({kind})")).astype(kind)
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(kind, casting=casting)
        if not copy and self._known_dtype == kind.str:
            return self if order == "K" else self._in_order(order)
        result = elementwise.cast_to(kind)(self)
        if is_symbolic(result):
            result._is_array = self._is_array
        result = result if order == "K" else result.copy(order)
        return result if copy else self._or_itself(result, "astype", kind, order, copy=False)

    def _or_itself(self, result: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """For a method that gives the array itself for some dtypes, where its own is not known."""
        if is_symbolic(result) and not self._known_dtype:
            result._storage.may_be(self._storage)
            call = operator.methodcaller(method, *args, **kwargs)
            self._tracer.lay_out(result, call, (self,), {})
        return result

    def _in_order(self, order: str) -> Any:
        """Itself, if it has that order in NumPy, or else a copy."""
        if (layout := self._layout) is None:
            return self._copy_or_itself(order)
        return self if layout.flags["FORC" if order == "A" else order] else self.copy(order)

    def _copy_or_itself(self, order: str) -> Any:
        """A copy, where it is not known whether NumPy makes one."""
        (result := self.copy(order))._storage.may_be(self._storage)
        return result

    def copy(self, order: str | None = "C") -> Any:
        return self._tracer.copy(self, order_letter(order))

    def __copy__(self, memo: object = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return dispatch.call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def flatten(self, order: str = "C") -> Any:
        return np.ravel(self, order).copy()  # type: ignore[call-overload]

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None
        return dispatch.call(np.transpose, (self, *([] if order is None else [order])), {})

    def conj(self) -> Any:
        return self._or_itself(np.conjugate(self), "conj") if self._may_be_complex else self

    conjugate = conj

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return np.compress(condition, self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Symbol:
        return self

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        if np.ndarray in (dtype, type) or dtype is type is None:
            return self[...] if dtype in (None, np.ndarray) else self.view(dtype)
        self._tracer.check_byte_order(self.dtype)
        if type is not None or np.dtype(dtype).kind not in ARRAY_KINDS:
            return self._real(causes.real_array("view")).view(dtype, *filter(None, [type]))
        whole = [self.ndim - 1] * (np.dtype(dtype).itemsize != self.itemsize)
        function = operator.methodcaller("view", np.dtype(dtype))
        return library_call(
            function,
            [Cut(self, labels(self.ndim, whole))],
            {},
            name="view",
            is_view=True,
            shortest=None,
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call(function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return array_namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._tracer.convert(self, dtype, bool(copy), sys._getframe(1))

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self._real(causes.conversion(sys._getframe(1)))).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real(causes.real_array("pickling")).__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if (settled := self._tracer.settled(self, f".{name}", "dtype")) is not self:
                return getattr(settled, name)
            kind = np.ndarray if self._is_overwritable else self.dtype.type
            if callable(getattr(kind, name, None)):  # Only the call is a graph break.
                return lambda *args, **kwargs: dispatch.on_host(
                    getattr(kind, name), (self, *args), kwargs
                )
            if hasattr(kind, name):
                return getattr(self._real(causes.real_array(f".{name}")), name)
        raise AttributeError(f"A symbolic value has no attribute {name!r}.")

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and _is_shuffling(sys._getframe(1)):
            (item := Index(index)(self).copy())._is_read_only = True
            return item
        # The assignment would take this graph break, and after it a view is known to be one.
        is_target = is_augmenting(sys._getframe(1))
        if (
            is_target
            and (settled := self._tracer.settled(self, "an assignment", "dtype")) is not self
        ):
            return settled[index]
        if is_basic(index) or (isinstance(index, str) and not self._known_dtype):
            return indexed(self, index) if self._views else Index(index)(self)
        is_copy = any(type(x) is np.ndarray for x in (index if type(index) is tuple else [index]))
        if is_basic(items := subscripts.normalized(index)):
            return Index(items)(self).copy("K") if is_copy else Index(items)(self)
        found = attempted(self._tracer, subscripts.getitem, (self, items), {})
        result = (
            found[0]
            if found
            else dispatch.opaque(subscripts.gather, (self, *map(subscripts.spelled, items)), {})
        )
        is_copy |= any(getattr(item, "_is_overwritable", not is_basic(item)) for item in items)
        if is_symbolic(result) and any(item is Ellipsis for item in items):
            result._is_array = True
        is_copy = is_copy or any(is_symbolic(x) and x._known_dtype[1:2] == "b" for x in items)
        if not is_copy and is_symbolic(result) and result._is_overwritable:
            (storage := result._storage).may_be(self._storage)
            storage.lazy_layout, storage.selection = UNKNOWN_ORDER, (self[...], items)
            result._is_ordered = self._is_ordered
        elif is_symbolic(result):
            result._is_ordered = _selects_rows(self, items) or result._is_a_line
            self._tracer.lay_out(result, index_small, (self, *items), {})
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        if (settled := self._tracer.settled(self, "an assignment", "dtype")) is not self:
            settled[index] = value
        elif not self._is_overwritable:
            raise TypeError(f"A scalar of {self.dtype} does not support item assignment.")
        elif not self._tracer.is_view(value, self._as_a_view(), index):  # As after `x[i] += y`.
            given = (
                self,
                subscripts.normalized(index),
                getattr(value, "data", value) if is_labelled(value) else value,
            )
            if not (
                dispatch.is_operand(given[2])
                and attempted(self._tracer, subscripts.setitem, given, {})
            ):
                dispatch.write_on_host(
                    operator.setitem, given, {}, causes.real_array("this assignment")
                )

    def __len__(self) -> Any:
        if (settled := self._tracer.settled(self, "its length")) is not self:
            return len(settled)
        if not self.shape:
            raise TypeError(f"{self._name} has no axes, so it has no length.")
        return self.shape[0]

    def __iter__(self) -> Any:
        """In `a, b = kernel(x)`, the unpacking tells how many results there are."""
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[opcode] == "UNPACK_SEQUENCE" and (parts := self._tracer.unpack(self, count)):
            return iter(parts)
        if (settled := self._tracer.settled(self, "its number of items")) is not self:
            return iter(settled)
        return (self[at] for at in range(len(self)))

    def __reversed__(self) -> Any:
        return reversed(list(self))

    def __contains__(self, value: Any) -> bool:
        settled = self._tracer.settled(self, "its items", "dtype")
        return bool(np.any(self == value)) if settled is self else value in settled

    def __index__(self) -> int:
        if self._known_dtype and (self.ndim or self.dtype.kind not in "iu"):
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._tracer.fetch(self, causes.number("use as an integer")))

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None:
            return round(self._tracer.fetch(self, causes.number("round()")))
        return np.round(self, ndigits)

    def __hash__(self) -> int:
        if self._known_dtype and self._is_overwritable:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._tracer.fetch(self, causes.number("use as a key")))

    def __format__(self, spec: str) -> str:
        """Without a format, a large array, or one in a trace that cannot break, gives its name."""
        if not (spec or self._is_printed):
            return repr(self)
        return format(self._tracer.fetch(self, causes.number("formatting")), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        """Only in the user's own code is it a graph break, and not in a debugger or a logger."""
        if self._is_printed and not is_installed(sys._getframe(1).f_code.co_filename):
            return repr(self._tracer.fetch(self, causes.number("formatting")))
        return self._tracer.shown(self)  # type: ignore[no-any-return]

    def _real(self, cause: Cause) -> Any:
        """The array or the scalar itself, at a graph break."""
        return self._tracer.lend(self, cause)

    def _become(self, other: Symbol) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))

    def _select_again(self, number: Callable[[Symbol], Any] = lambda symbol: symbol) -> None:
        """Take a storage's `selection` anew, from the array as it is now."""
        assert self._storage.selection is not None
        array, index = self._storage.selection
        found = array[tuple(number(x) if is_symbolic(x) else x for x in index)]
        found = functools.reduce(lambda x, view: view(x), self._views, found)
        found._is_read_only |= self._is_read_only
        self._become(found)

    def _write_or_replace(self, result: Symbol) -> Symbol:
        """For `+=` on what may be a scalar. Only a later use of this symbol has to tell which."""
        before = self.copy("K")
        self._tracer.write(self, result)
        before._storage.successor, after = self._twin(), self._twin()
        before._storage.retired = "may have been replaced."
        self._become(before)
        return after

    def _decided(self) -> Symbol:
        """Itself, once it is known whether such a `+=` has changed it. That is a graph break."""
        if (storage := self._storage).successor is None:
            return self
        is_array = self._tracer.settled(self, "its rank", "ndim") is self and self.ndim > 0
        successor, storage.successor, storage.retired = storage.successor, None, ""
        if is_array:
            self._become(successor)
        return self

    def _twin(self) -> Symbol:
        (twin := object.__new__(Symbol))._become(self)
        return twin

    def _as_a_view(self) -> Symbol:
        """Itself, once it shares memory as in NumPy. Each symbolic index takes a graph break."""
        while self._decided()._storage.selection is not None:
            self._select_again(int)
        return self

    def _ask_if_owner(self) -> bool:
        """If that is not known, the answer is yes, and no write may then show it to be wrong."""
        self._tracer.trace.may_be_skipped = False
        if self._as_a_view()._owner is not None:
            return False
        if not (layout := self._storage.layout).has_known_owner:
            self._storage.owner_asked_at = user_line()
        return layout.base is None

    @property
    def _is_printed(self) -> bool:
        return self._tracer.may_break and (not self._is_known or self.size <= _PRINTED)

    @property
    def _name(self) -> str:
        return str(getattr(self._tracer.peek(self), "name", "a result"))

    @property
    def _is_known(self) -> bool:
        value = self._tracer.peek(self)
        return type(value) is Value and self._tracer.trace.guess_behind(value) is None

    @property
    def _is_a_line(self) -> bool:
        value = self._tracer.peek(self)
        return type(value) is Value and self._tracer.trace.is_a_line(value)

    @property
    def _known_dtype(self) -> str:
        value = self._tracer.peek(self)
        is_known = type(value) is Value and not self._tracer.trace.guess_behind(value, "dtype")
        return self.dtype.str if is_known else ""

    @property
    def _may_be_complex(self) -> bool:
        return self._known_dtype[1:2] in ("", "c")

    @property
    def _is_overwritable(self) -> bool:
        """Whether `+=` could change it in NumPy, which replaces a scalar instead."""
        return self._is_array or not self._known_dtype or self.ndim > 0

    @property
    def _layout(self) -> Any:
        return self._storage.strided(self._views) if self._is_known else None


def _selects_rows(x: Symbol, items: tuple[Any, ...]) -> bool:
    """Whether an index with arrays is sure to give C order."""
    if items[0] is None or items[0] is Ellipsis or type(items[0]) is slice:
        return False
    arrays = (a for a in (x, *items) if is_symbolic(a) or getattr(a, "ndim", 0) > 1)
    return all(
        a._is_ordered if is_symbolic(a) else type(a) is np.ndarray and a.flags.c_contiguous
        for a in arrays
    )


def _is_shuffling(frame: FrameType) -> bool:
    """NumPy's shuffle swaps the items of what is no true array, and takes them to be copies."""
    return is_calling(frame) and "shuffle" in (*frame.f_code.co_names, *frame.f_code.co_varnames)


add_methods(Symbol)
