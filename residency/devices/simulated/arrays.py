"""Arrays on the simulated device, and the libraries that `rs.xp` and `rs.scipy` give for them.

They compute with NumPy and SciPy, and refuse what CuPy refuses: becoming a NumPy array unasked, and
meeting one in an operation.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from residency.core.spec import HostArray
from residency.core.trees import leaves, map_leaves
from residency.devices.simulated.memory import Memory, poison

#: Functions that take host arrays, and so upload them.
_UPLOADING = {"array", "asarray", "asanyarray"}
#: Functions and methods that write into their first argument.
_WRITING = {"at", "copyto", "fill", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_WRITING_METHODS = {"fill", "partition", "put", "sort"}
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_UNINITIALIZED = {"empty", "empty_like"}
_METADATA = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"}
_HOST_ONLY = {"base", "ctypes", "data", "flat", "setflags"}
_DOWNLOADING = {"item", "tolist", "tobytes"}


class SimulatedArray(NDArrayOperatorsMixin):
    __slots__ = ("_data", "_memory")

    def __init__(self, memory: Memory, data: HostArray) -> None:
        self._memory = memory
        self._data = data

    def get(self) -> HostArray:
        """A copy on the host. Like CuPy's, this download is not one of the run's crossings."""
        return self._fetch().copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed: this array is on the device."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc in _COMPARISONS:  # A NumPy scalar on the left arrives as a 0-d array.
            inputs = tuple(x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs)
        return _call(self._memory, method, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(self._memory, function.__name__, function, args, kwargs)

    def __residency_library__(self, module: types.ModuleType) -> OnDevice:
        return OnDevice(self._memory, module)

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._data, name)
        if name.startswith("_") or name in _HOST_ONLY or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array on the simulated device has no attribute {name!r}.")
        if name in _DOWNLOADING:
            return getattr(self._fetch(), name)
        if not callable(method := getattr(np.ndarray, name)):
            return _call(self._memory, name, operator.attrgetter(name), [self], {})
        role = "fill" if name in _WRITING_METHODS else name
        return lambda *args, **kwargs: _call(self._memory, role, method, [self, *args], kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        elif name == "shape":
            self._data = self._data.reshape(value, copy=False)
        else:
            _call(self._memory, "put", setattr, [self, name, value], {})

    def __copy__(self, memo: object = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __format__(self, spec: str) -> str:
        return format(self._fetch(), spec)

    def __getitem__(self, index: Any) -> Any:
        return _call(self._memory, "getitem", lambda a: a[_plain_index(index)], [self], {})

    def __setitem__(self, index: Any, value: Any) -> None:
        def assign(array: HostArray, value: Any) -> None:
            array[_plain_index(index)] = value

        _call(self._memory, "put", assign, [self, value], {})

    def __pow__(self, exponent: Any) -> Any:
        return _call(self._memory, "pow", operator.pow, [self, exponent], {})

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._fetch())

    def __int__(self) -> int:
        return int(self._fetch())

    def __float__(self) -> float:
        return float(self._fetch())

    def __complex__(self) -> complex:
        return complex(self._fetch())

    def __repr__(self) -> str:
        return f"<simulated device array {self._data.dtype}{list(self._data.shape)}>"

    def _fetch(self) -> HostArray:
        """The data, after waiting for the compute stream as a hidden download does."""
        memory = self._memory
        memory.launch([self._data], [])
        memory.thread.clock.merge(memory.compute.clock)
        memory.note_copy("down", self._data.nbytes, pinned=False)
        return self._data


def data_of(array: SimulatedArray) -> HostArray:
    """The NumPy array that stands for the device's memory."""
    return array._data


class OnDevice:
    """NumPy, SciPy, or one of their functions or objects, working on the simulated device."""

    def __init__(self, memory: Memory, subject: Any, name: str = "") -> None:
        self._memory, self._subject, self._name = memory, subject, name

    def __getattr__(self, name: str) -> Any:
        if self._subject is np and name == "ndarray":
            return SimulatedArray
        if self._subject is np and name == "asnumpy":
            return lambda array: array.get() if isinstance(array, SimulatedArray) else array
        member = getattr(self._subject, name)
        if isinstance(member, np.ndarray):
            return _call(self._memory, name, lambda: member, [], {})
        is_function = callable(member) and not isinstance(member, type)
        if is_function or isinstance(member, types.ModuleType) or _works_on_arrays(member):
            return OnDevice(self._memory, member, name)
        return member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self._memory, self._name, self._subject, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return _call(self._memory, "getitem", operator.getitem, [self, index], {})

    def __matmul__(self, other: Any) -> Any:
        return _call(self._memory, "matmul", operator.matmul, [self, other], {})


def _works_on_arrays(thing: Any) -> bool:
    """Whether this class or object of NumPy's or SciPy's takes or makes arrays, as `mgrid` does."""
    kind = thing if isinstance(thing, type) else type(thing)
    describes = (np.generic, np.dtype, np.finfo, np.iinfo, np.errstate, BaseException)
    return kind.__module__.startswith(("numpy", "scipy")) and not issubclass(kind, describes)


def _call(
    memory: Memory,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Run a host function on device arrays, as one operation of the compute stream."""
    reads: list[HostArray] = []

    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, OnDevice):
            return leaf._subject
        if isinstance(leaf, SimulatedArray):
            reads.append(leaf._data)
            return leaf._data
        if isinstance(leaf, np.ndarray):
            if name not in _UPLOADING:
                raise TypeError(
                    "Unsupported type <class 'numpy.ndarray'>: an operation on the device was "
                    "given an array on the host."
                )
            memory.note_copy("up", leaf.nbytes, pinned=False)
            return leaf.copy()
        return leaf

    targets = [kwargs.get("out"), kwargs.get("output"), args[:1] if name in _WRITING else None]
    writes = [leaf._data for leaf in leaves(targets) if isinstance(leaf, SimulatedArray)]
    plain_args, plain_kwargs = map_leaves(unwrap, (list(args), kwargs))
    with np.errstate(all="ignore"):  # A GPU raises no floating-point warnings.
        result = function(*plain_args, **plain_kwargs)

    def wrap(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return OnDevice(memory, leaf) if _works_on_arrays(leaf) else leaf
        data = np.asarray(leaf)
        if not memory.holds(data):
            memory.adopt(poison(data) if name in _UNINITIALIZED else data)
            writes.append(data)
        return SimulatedArray(memory, data)

    wrapped = map_leaves(wrap, result)
    if writes:  # Otherwise it made a view, or only looked at the shape.
        memory.launch(reads, writes)
    return wrapped


def _plain_index(index: Any) -> Any:
    """An index for the underlying data. As with CuPy, it may hold arrays of either side."""
    return map_leaves(lambda leaf: leaf._data if isinstance(leaf, SimulatedArray) else leaf, index)
