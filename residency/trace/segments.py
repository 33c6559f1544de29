"""A call's traces, one for each stretch between its graph breaks.

At a break, the trace so far runs. What Python asks for is its result, and every version that is
still held is kept, on the device if it gets there. Those are inputs of the traces that use them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from residency.core.buffer_cache import BufferCache
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.core.trees import leaves, map_leaves
from residency.core.units import KIB
from residency.ir.nodes import Value, ValueId
from residency.ir.samples import Samples
from residency.ops.primitive import Primitive
from residency.trace.inputs import as_constant, is_unchanged, snapshot
from residency.trace.outcome import Outcome
from residency.trace.rematerialization import recipe_for
from residency.trace.revision import add_again
from residency.trace.storage import AN_ARRAY, Version
from residency.trace.trace import SegmentRunner, Trace, TracedCall

#: Work on constants is done at once, with no break, if it is no more than this.
_FOLDED_OPERATIONS, _FOLDED_ELEMENTS = 256, 2**16
#: Beyond so many idle arrays on the device, plans leave the tiny ones out.
_MANY, _TINY = 64, 4 * KIB


class RestartError(BaseException):
    """The trace relies on a remembered sample that its run would not check."""


class Segments:
    def __init__(self, samples: Samples, runner: Callable[[], SegmentRunner] | None) -> None:
        self.trace = Trace(samples)
        self.trace.constant = self.constant
        self.new_runner = runner
        self._context = contextvars.copy_context()
        self._live: list[weakref.ref[Version]] = []
        self._borrowed: set[int] = set()
        """The ids of the caller's device arrays."""
        self._constants: dict[int, tuple[object, _Constant]] = {}
        """By the id of the array, for as long as that lives."""
        self._known: set[ValueId] = set()
        self.awaiting: list[tuple[Value, Callable[[Any, Outcome], None]]] = []
        """Values, each with what to call if the next break makes it. That is given its real spec,
        or the number that a kernel returned in its place, or else a bare object."""

    @functools.cached_property
    def _buffers(self) -> BufferCache[Version]:
        return BufferCache(weak=True)

    @functools.cached_property
    def _unplanned(self) -> BufferCache[Version]:
        """Those whose room no plan needs: the caller's, and tiny ones."""
        return BufferCache(weak=True)

    def close(self) -> None:
        self.trace.constant = None
        self._constants.clear()
        self.awaiting.clear()
        if self.trace.runner is not None:
            self._buffers.clear()
            self._unplanned.clear()

    def version(self, value: Value) -> Version:
        self._live.append(weakref.ref(version := Version(value)))
        return version

    def add_input(self, name: str, array: Any) -> Version:
        version = self.version(self.trace.add_input(name, array))
        if type(array) is not np.ndarray and is_on_device(array):
            self._borrowed.add(id(array))
        return version

    def constant(self, leaf: Any) -> Value:
        return self.enter(self.version_of(leaf))  # type: ignore[no-any-return]

    def version_of(self, leaf: Any) -> _Constant:
        """A real array as it is now. While it is unchanged, it crosses once."""
        name = f"constant{len(self._known) + 1}"
        array = as_constant(name, leaf, reads=self.trace.samples.reads_data)
        _, version = self._constants.get(key := id(leaf), (None, None))
        if version is None or not is_unchanged(version.held, array):
            version = _Constant(self.add_input(name, held := snapshot(array)).last, held)
            self._live.append(weakref.ref(version))
            self._known.add(version.last.id)
            with contextlib.suppress(TypeError):
                forget = weakref.ref(leaf, lambda _, known=self._constants: known.pop(key, None))  # type: ignore[misc]
                self._constants[key] = forget, version
        return version

    def enter(self, version: Version) -> Any:
        """Its value in the current trace."""
        if version.content is not AN_ARRAY:
            return map_leaves(lambda x: self.enter(x) if type(x) is Version else x, version.content)
        if version.value is None and version.recipe:
            version.value = self._remade(*version.recipe)
            version.recipe, version.was_remade = None, True
            self._live.append(weakref.ref(version))
        elif version.value is None:
            trace, last = self.trace, version.last
            value = trace.add_input(last.name, last.spec if version.host is None else version.host)
            for cache in (self._buffers, self._unplanned):
                trace.buffers.fill(cache, [(value.id, version)])
                cache.drop(version)
            if id(trace.buffers.whole.get(value.id)) in self._borrowed:
                trace.on_device[value.id] = trace.buffers.whole.pop(value.id)
            elif value.id in trace.buffers.whole:
                trace.resident.add(value.id)
            version.value, version.host = value, None
            self._known.update([value.id] * version.is_constant)
            self._live.append(weakref.ref(version))
        return version.value

    def live_values(self) -> list[Value]:
        return [value for ref in self._live if (version := ref()) and (value := version.value)]

    def end(self, wanted: Any) -> list[Version]:
        """Finish the trace at a break, and give the versions that it is to keep."""
        for version in [
            *self._buffers.whole,
            *self._buffers.slices,
        ]:  # The planner may need their room.
            self.enter(version)
        live = [each for ref in self._live if (each := ref()) and each.value]
        live = self._without_recipes(live)
        self.trace.kept = [version.value for version in live]
        self.trace.ends_at_break = True
        self.trace.finish(wanted)
        return live

    def _without_recipes(self, live: list[Version]) -> list[Version]:
        """The versions to keep: some are left out, and the sources of those are added."""
        held, left_out = {version.value: version for version in live}, set[Version]()
        inputs = {value for value in held if value and value.id[0] < 0}
        for version in (waiting := live.copy()):
            assert version.value is not None
            if found := recipe_for(self.trace, version.value, () if version.was_remade else inputs):
                calls, sources = found
                for source in (source for source in sources if source not in held):
                    waiting.append(held.setdefault(source, Version(source)))
                version.recipe = calls, {source.id: held[source] for source in sources}
                left_out.add(version)
        for version in left_out:
            version.value = None
        return [each for each in dict.fromkeys([*live, *held.values()]) if each.value]

    def _remade(self, calls: Sequence[TracedCall], sources: dict[ValueId, Version]) -> Value:
        now = {key: self.enter(version) for key, version in sources.items()}
        for call in calls:
            now[call.result.id] = add_again(self.trace, call, now)
        return now[calls[-1].result.id]  # type: ignore[no-any-return]

    def run(self, wanted: Any) -> Any:
        """Run the work so far, start the next trace, and give what is wanted."""
        live, trace = self.end(wanted), self.trace
        assert self.new_runner is not None
        if trace.earlier is None and trace.is_unchecked("cpu"):
            raise RestartError
        trace.runner = trace.runner or self.new_runner()
        outcome = self._context.copy().run(trace.runner.run, trace)
        # The function cannot start again now, so no sample may be stale.
        trace.samples.fresh, trace.samples.used_memory = True, False
        self._live, self._known, trace.constant = [], set(), None
        for version, found in zip(live, outcome.kept, strict=True):
            if type(found) is Value:
                self._fill(version, found, outcome)
            else:
                version.value = None
                version.content = map_leaves(lambda x: self._part(x, outcome), found)
        self._tell_awaiting(outcome)
        self.trace = trace.successor()
        self.trace.constant = self.constant
        return outcome.result

    def _tell_awaiting(self, outcome: Outcome) -> None:
        ran = outcome.trace.graph().ids if self.awaiting else ()
        for value, receive in self.awaiting:
            number, place = value.id
            if number < 0:
                continue
            real = outcome.trace.calls[number].result
            if isinstance(self.trace.calls[number].result, tuple | list):
                real = real[place]
            if type(real) is not Value:
                receive(real if isinstance(real, Number) else object(), outcome)
            elif real.id[0] in ran:
                receive(real.spec, outcome)
        self.awaiting.clear()

    def _part(self, leaf: Any, outcome: Outcome) -> Any:
        return self._fill(Version(leaf), leaf, outcome) if type(leaf) is Value else leaf

    def _fill(self, version: Version, value: Value, outcome: Outcome) -> Version:
        version.value, version.last = (
            None,
            Value(value.id, value.name.partition("#")[0], value.spec),
        )
        version.host = outcome.host.get(value.id)
        is_tiny = value.spec.nbytes <= _TINY and len(self._buffers.whole) >= _MANY
        is_borrowed = id(outcome.buffers.whole.get(value.id)) in self._borrowed
        cache = self._unplanned if is_tiny or is_borrowed else self._buffers
        cache.fill(outcome.buffers, [(version, value.id)])
        return version

    def evaluated(self, value: Value) -> tuple[Any, bool] | None:
        """A value that takes no run, and whether it follows from constants alone.

        That is a little work on constants, or a view of an array that is in host memory.
        """
        trace, numbers, waiting = self.trace, set[int](), [value]
        arrays: dict[ValueId, Any] = {}
        is_light = True
        while waiting:
            if (number := (each := waiting.pop()).id[0]) < 0:
                arrays[each.id] = trace.on_host.get(each.id)
            elif number not in numbers:
                op, callee = trace.operations[number], trace.calls[number].callee
                sizes = (x.spec.size for x in (*op.inputs, *op.outputs))
                if not isinstance(callee, Primitive) or op.traits.guessed:
                    return None
                if not callee.is_view and max(sizes) > _FOLDED_ELEMENTS:
                    return None
                is_light &= callee.is_view
                numbers.add(number)
                waiting += op.inputs
            if len(numbers) > _FOLDED_OPERATIONS:
                return None
        is_constant = self._known.issuperset(arrays)
        if not ((is_constant or is_light) and all(type(x) is np.ndarray for x in arrays.values())):
            return None
        for op in map(trace.operations.__getitem__, sorted(numbers)):
            made = leaves(trace.bodies[op.id].call("cpu", [arrays[x.id] for x in op.inputs]))
            arrays |= {x.id: np.asarray(array) for x, array in zip(op.outputs, made, strict=True)}
        array = arrays[value.id]
        return array.astype(Spec.of(array).dtype, copy=False), is_constant


class _Constant(Version):
    __slots__ = ("held",)

    def __init__(self, value: Value, held: Any) -> None:
        super().__init__(value)
        self.held, self.is_constant = held, True
