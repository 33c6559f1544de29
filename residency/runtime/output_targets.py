"""Where a run's results are written, if not to new arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from residency.core.errors import InputError, PlanError
from residency.core.namespaces import is_a, is_on_device
from residency.core.spec import Spec
from residency.core.trees import Path, keyed_leaves, subscripts
from residency.io.dimensions import Dimensions
from residency.io.foreign import backend_of
from residency.io.library_locks import lock_for
from residency.io.mappings import mapped
from residency.io.memory import InMemory
from residency.io.overlap import footprint, is_opaque, overlap
from residency.io.regions import Backend, Compression, Region
from residency.io.scratch import ScratchFolder
from residency.io.sinks import Sink
from residency.io.sliced import is_packed
from residency.io.suitability import is_dask, objection
from residency.ir.nodes import Value, ValueId
from residency.trace.dimensions import dimensions_of_results
from residency.trace.inputs import looks_like_array
from residency.trace.mutations import Mutated
from residency.trace.trace import Trace


class OutputTarget(Protocol):
    """The place of one result."""

    @property
    def is_new(self) -> bool:
        """Whether it is made for the run, so that no input can lie there."""

    @property
    def compression(self) -> Compression:
        """As far as it is known before the target is opened."""

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """Likewise, if it is chunked."""

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        """Raise if the result with this name cannot go here."""

    def open(self, spec: Spec, axis: int, dimensions: Callable[[], Dimensions]) -> Backend:
        """`axis` is the one along which it will be written."""

    def returned(self) -> Any:
        """What stands in the result's place."""


class TargetTree(Protocol):
    """Gives each result its target."""

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        """The results at `unsure` may yet turn out to be tuples or dicts."""

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        """Raise if writing could change one of these."""


class OutputTargets:
    """One call's targets, over all attempts to run it."""

    def __init__(self, layout: TargetTree) -> None:
        self._layout = layout
        self._assigned: Mapping[Path, OutputTarget] = {}
        self._leaves: dict[Path, Any] = {}
        self._paths: dict[ValueId, list[Path]] = {}
        self._sinks: dict[Path, Sink] = {}
        self._written: set[Path] = set()
        self._waiting: dict[Path, Backend] = {}
        """The results that wait for the run's end, since their sinks may yet be read."""

    def begin(self, trace: Trace, scratch: ScratchFolder) -> None:
        """Before an attempt."""
        self._written.clear()
        hosted = (value for value in trace.inputs if value.id in trace.on_host)
        inputs = {value.name: trace.on_host[value.id] for value in hosted}
        self._layout.check_apart(inputs)
        self._scratch = scratch
        self._must_wait: Callable[[], bool] = functools.cache(
            lambda: any(map(is_opaque, inputs.values()))
        )
        self._waiting.clear()

    def bind(self, trace: Trace) -> None:
        """Match the targets to the results, and check all that is known of those."""
        self._leaves = dict(keyed_leaves(trace.result))
        held = weakref.proxy(trace)  # It leads back to the call, and so to these targets.
        self._dimensions = functools.cache(functools.partial(dimensions_of_results, held))
        values = {path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, Value)}
        self._paths = {}
        for path, value in values.items():
            self._paths.setdefault(value.id, []).append(path)
        unsure = [path for path, value in values.items() if trace.guess_behind(value, "dtype")]
        self._assigned = self._assign(trace.result, unsure)
        for path, target in self._assigned.items():
            if path not in unsure:
                is_known = path not in values or not trace.guess_behind(values[path])
                target.check(_name(path), self._spec(path), shape_is_known=is_known)

    def settle(self, trace: Trace) -> None:
        """After the last stage, when every guess has held."""
        self._assigned = self._assign(trace.result, ())

    def _assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        if type(result) is not Mutated:
            return self._layout.assign(result, unsure)
        assigned = self._layout.assign(result.result, [path[1:] for path in unsure if not path[0]])
        return {(0, *path): target for path, target in assigned.items()}

    def takes_all_of(self, value: Value) -> bool:
        """Whether the caller wants no array of this result."""
        return all(path in self._assigned for path in self._paths.get(value.id, ()))

    def target_of(self, value: Value) -> OutputTarget | None:
        """The first, if it has several."""
        return next(filter(None, map(self._assigned.get, self._paths.get(value.id, ()))), None)

    def sinks_for(self, value: Value, axis: int) -> list[Sink]:
        return [
            self.open(path, axis)
            for path in self._paths.get(value.id, ())
            if path in self._assigned
        ]

    def note_written(self, value: Value) -> None:
        self._written.update(
            path for path in self._paths.get(value.id, ()) if path in self._assigned
        )

    def finished(self) -> set[ValueId]:
        """The results with which nothing is left to do."""
        values = [self._leaves[path] for path in self._written]
        return {
            value.id for value in values if self._written.issuperset(self._paths.get(value.id, ()))
        }

    def unwritten(self) -> Iterator[tuple[Path, Any]]:
        return ((p, self._leaves[p]) for p in self._assigned if p not in self._written)

    def waiting(self) -> Iterator[tuple[Sink, Backend]]:
        """Once all inputs have been read: each sink, with the result that has waited for that."""
        self._must_wait = lambda: False
        for path in list(self._waiting):
            yield self.open(path, 0), self._waiting.pop(path)

    def returned(self) -> dict[Path, Any]:
        return {path: target.returned() for path, target in self._assigned.items()}

    def is_assigned(self, path: Path) -> bool:
        return path in self._assigned

    def open(self, path: Path, axis: int) -> Sink:
        target, spec = self._assigned[path], self._spec(path)
        target.check(_name(path), spec, shape_is_known=True)
        if not target.is_new and self._must_wait():
            name = _name(path)
            held = (
                self._scratch.array(name, spec, axis)
                if spec.ndim
                else InMemory(name, np.empty((), spec.dtype))
            )
            self._waiting[path] = held
            (sink := Sink(held)).start(axis)
            return sink
        unknown = [None] * spec.ndim
        backend = target.open(spec, axis, lambda: self._dimensions().get(path, unknown))
        if path not in self._sinks or self._sinks[path].backend is not backend:
            self._sinks[path] = Sink(backend)
        self._sinks[path].start(axis)
        return self._sinks[path]

    def account(self) -> str:
        """What has been written to the caller's arrays so far."""
        given = [path for path, target in self._assigned.items() if not target.is_new]
        if not any(path in self._sinks and self._sinks[path].is_touched for path in given):
            return "Nothing was written to out."
        said = (
            self._sinks[p].account() if p in self._sinks else f"Nothing was written to {_out(p)}."
            for p in given
        )
        return " ".join(said)

    def _spec(self, path: Path) -> Spec:
        if isinstance(leaf := self._leaves[path], Value):
            return leaf.spec
        if is_number(leaf):
            return Spec.of(np.asarray(leaf))
        raise PlanError(
            f"{_name(path)} is a {type(leaf).__name__}, and only arrays and numbers can be written."
            "\nGive it no place to be written to, or return an array."
        )


def is_number(leaf: Any) -> bool:
    scalars = bool | int | float | complex | np.generic
    return isinstance(leaf, scalars) and not objection("", np.asarray(leaf))


class GivenArrays:
    """The caller's own arrays, nested like the result."""

    def __init__(self, out: Any) -> None:
        self._output_targets = {
            path: None if array is None else _GivenArray(_out(path), array)
            for path, array in keyed_leaves(out)
        }

    @property
    def arrays(self) -> list[Region]:
        return [Region.of(target.backend) for target in self._output_targets.values() if target]

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        made, given = [path for path, _ in keyed_leaves(result)], self._output_targets

        def prefixes(path: Path) -> set[Path]:
            return {path[:length] for length in range(len(path) + 1)}

        skipped, later = {path for path in given if given[path] is None}, set(unsure)
        ours, theirs = (set().union(*map(prefixes, paths)) for paths in (made, given))
        has_place = (
            p in given or prefixes(p) & skipped or (p in later and p in theirs) for p in made
        )
        fitting = {*made, *(skipped & ours)}
        if not (all(has_place) and all(p in fitting or prefixes(p) & later for p in given)):
            raise PlanError(
                f"The pipeline gives {', '.join(map(_name, made)) or 'nothing'}, and the places "
                f"given are {', '.join(map(_out, given)) or 'none'}.\n"
                "Nest out like the result, with None for a part that should be returned as usual."
            )
        return {path: target for path in made if (target := given.get(path)) is not None}

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        taken = [(name, footprint(array)) for name, array in inputs.items()]
        for backend in (target.backend for target in self._output_targets.values() if target):
            own = footprint(Region.of(backend))
            for name, other in taken:
                if overlap(own, other):
                    raise InputError(
                        f"{backend.name} overlaps {name}, so writing one would change the other.\n"
                        "Write to another array. A run may read a chunk more than once."
                    )
            taken.append((backend.name, own))


class _GivenArray:
    is_new = False

    def __init__(self, name: str, array: Any) -> None:
        self.backend = writable(name, array)
        self.compression = self.backend.compression
        self.chunk_shape = self.backend.chunk_shape

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        own = self.backend.spec
        if own.dtype != spec.dtype or (shape_is_known and own.shape != spec.shape):
            found = spec if shape_is_known else spec.dtype
            cast = ", or cast the result with astype in the pipeline" * (own.dtype != spec.dtype)
            raise PlanError(
                f"{self.backend.name} is {own}, and {name} is {found}.\n"
                f"Give it the result's shape and dtype{cast}."
            )

    def open(self, spec: Spec, axis: int, dimensions: Callable[[], Dimensions]) -> Backend:
        return self.backend

    def returned(self) -> Any:
        return self.backend.origin


def writable(name: str, array: Any) -> Backend:
    with lock_for(array):
        fault = _fault(name, array)
    if fault:
        raise InputError(f"{name} {fault}")
    return backend_of(name, array, writing=True)


def _fault(name: str, array: Any) -> str:
    """Why nothing can be written there, or ""."""
    if is_on_device(array):
        return 'is on the device.\nGive an array on the host, or use output="device" without out.'
    if not looks_like_array(array) or not hasattr(type(array), "__setitem__"):
        return (
            f"is a {type(array).__name__}, which cannot be written to.\n"
            "Give a path, a NumPy array, a memmap, an HDF5 dataset or a Zarr array."
        )
    if fault := objection(name, array):
        return f"{fault.splitlines()[0]}\nGive a plain array of the result's shape and dtype."
    if type(array).__module__.startswith("xarray"):
        return f"is an xarray, which would be changed in memory only.\nGive {name}.data."
    if is_dask(array):
        return "is a Dask array, which holds no data.\nGive a Zarr array."
    if is_packed(array):
        return (
            "is packed, so netCDF would round what it gets, and wrap what is out of range.\n"
            f"Call {name}.set_auto_scale(False), and make its integers in the pipeline."
        )
    if isinstance(array, np.ndarray):
        if array.flags.writeable and (found := mapped(array)) and not found.is_shared:
            return (
                "is mapped copy-on-write, so its file would not change.\n"
                'Open it with the mode "r+", or "update" for FITS.'
            )
        steps = zip(array.strides, array.shape, strict=True)
        is_apart = not array.size or all(step or length < 2 for step, length in steps)
        is_writable = array.flags.writeable and is_apart
    elif is_a(array, "h5py", "Dataset"):
        is_writable = array.file.mode != "r"
    else:
        is_writable = getattr(array, "read_only", False) is not True
    return "" if is_writable else 'is read-only.\nOpen its file with the mode "r+", or give a copy.'


def _name(path: Path) -> str:
    return f"result{subscripts(path)}" if path else "the result"


def _out(path: Path) -> str:
    return f"out{subscripts(path)}"
