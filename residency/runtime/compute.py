"""Passing chunks through a stage's operations, and merging their partial results in order."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from residency.checks.seams import SeamCheck, seam_check
from residency.checks.sides import side_check
from residency.codegen.fused import BoundsFlag, Fused
from residency.codegen.interpreter import Start
from residency.codegen.lowering import Traced, traced
from residency.core.copies import running_kernel
from residency.core.costs import Side
from residency.core.errors import DeclarationError, InputError, KernelError
from residency.core.namespaces import device_library, xp
from residency.core.pieces import Box, box_of, part_of
from residency.core.spec import same_bits
from residency.core.trees import map_leaves
from residency.ir.calls import Body
from residency.ir.nodes import Operation
from residency.planner.schedule import Access, Instruction, Key, Stage
from residency.planner.windows import ALL, ChunkWindows, made_from
from residency.runtime.guards import Guard
from residency.runtime.results import MismatchError, ResultCheck, place
from residency.runtime.scans import ScanState
from residency.runtime.sides import Arrays
from residency.runtime.store import Store
from residency.trace.inputs import looks_like_array
from residency.trace.trace import discarded

_ON_THE_HOST = (
    'If it uses a library that works on the host only, declare it with where="cpu". Pass the '
    "NumPy arrays that it needs as arguments, and make new ones with rs.xp(x)."
)
_IN_CHECK = "on a piece of a chunk that was to check its declaration"
#: Advice for the usual mistakes in a kernel, by a phrase of the error that they cause.
_ADVICE = {
    "read-only": "A kernel must not write to its inputs. Name the parameter in mutates=.",
    "Implicit conversion to a NumPy array": _ON_THE_HOST,
    "numpy.ndarray": _ON_THE_HOST,
    "numpy array": _ON_THE_HOST,
    "No module named 'cupy'": 'Its GPU body needs CuPy and a real GPU. strategy="cpu" does not.',
}

_Part = tuple[int, Box]
"""An instruction's position, and the part of its merged result."""


class Computation:
    """One stage's computing. Chunks may come from several threads, in any order."""

    def __init__(self, stage: Stage, arrays: Arrays, store: Store) -> None:
        self._stage, self._arrays, self._store = stage, arrays, store
        self.results = ResultCheck(arrays, store)
        self._lock = threading.Lock()
        self._merged: dict[_Part, Any] = {}
        self._waiting: dict[int, dict[_Part, Any]] = {}
        self._next = 0
        self._graphs: dict[int, Traced] = {}
        self._checks: dict[int, list[tuple[int, SeamCheck]]] = {}
        self._scans: dict[int, ScanState] = {}
        for each in stage.instructions:
            op = each.operation
            if each.members:
                self._graphs[op.id] = _traced(each, store)
            if op.traits.opaque and (checks := _checks_of(each, store, arrays.side)):
                self._checks[op.id] = checks
            if each.scans:
                self._scans[op.id] = ScanState(store.scope)
        self._side_checks = {
            op.id: check
            for op in stage.operations
            if op.traits.opaque and (check := side_check(op, store.bodies[op.id], arrays.side))
        }
        self._bounds = BoundsFlag()
        self._holding: dict[tuple[Operation, str], Any] = {}
        self._guard = Guard(arrays, store.bodies)

    def chunk(self, layout: ChunkWindows, live: dict[Key, Any]) -> None:
        """Run the stage on the inputs in `live`, and leave there what outlives the chunk."""
        partials: dict[_Part, Any] = {}
        for position, instruction in enumerate(self._stage.instructions):
            self._store.scope.check()
            window, operation = layout.window(position), instruction.operation
            scan = self._scans.get(operation.id)
            if scan is not None:
                scan.wait_for(layout.index, is_first=not layout.index % len(self._stage.chunks))
            if all(window):
                inputs = self._inputs(instruction, layout, window, live)
                body = (scan and scan.body) or self._body(instruction, window)
                if comparison := self._side_checks.get(operation.id):
                    self._noting(operation, _IN_CHECK, comparison.observe, inputs)
                given = result = self._call(instruction, body, layout, window, inputs)
                if scan is not None:
                    result = self._noting(operation, "in its carry", scan.take, body, given)
                if body.check is not None:
                    with self._lock:
                        so_far = self._holding.get(key := (operation, body.check.fault), True)
                        self._holding[key] = body.check.holds(result) & so_far
                self.results.note_strides(operation, result)
                if instruction.merges:
                    part = position, _placed(instruction, window)
                    partials[part] = self._owned(operation, result)
                elif instruction.deferred:
                    live[instruction.outputs[0].key] = result
                else:
                    live.update(self.results.accept(instruction, result, layout, window))
                for dim, check in self._checks.get(operation.id, ()):
                    start, line = _along(window, dim)
                    own = check.guarded(inputs, instruction.at_risk)
                    work = (check.observe, start, own, given, line, scan and body)
                    self._noting(operation, _IN_CHECK, *work)
                    del own, work
                del inputs, result, given
            if scan is not None:
                scan.hand_on()
            for access in instruction.frees:
                live.pop(access.key, None)
        if self._stage.count == 1:
            self.finish_checks()
        if self._stage.merges:
            self._merge(layout.index, partials)
        if (bar := self._store.budget.bar) is not None:
            bar.advance(self._stage.bytes_per_chunk)

    def abandon(self) -> None:
        """After a chunk has failed, let those go on that wait for its state."""
        for scan in self._scans.values():
            scan.abandon()

    def finish(self) -> dict[Key, Any]:
        """The merged results and the final states, once every chunk has been through."""
        self.finish_checks()
        finished: dict[Key, Any] = {}
        for position in sorted({position for position, _ in self._merged}) if self._merged else ():
            instruction = self._stage.instructions[position]
            work = (self._finished, position, instruction)
            result = self._noting(instruction.operation, "at the end", *work)
            self.results.note_strides(instruction.operation, result, is_merged=True)
            finished.update(self.results.accept(instruction, result))
        for instruction in self._stage.instructions if self._scans else ():
            if instruction.scans and not instruction.outputs[-1].axes:
                state = self._scans[instruction.operation.id].state
                finished.update(self.results.accept(instruction, state, is_state=True))
        self.results.close()
        return finished

    def clear(self) -> None:
        for held in (self._merged, self._waiting, self._guard, self._checks, self._scans):
            held.clear()
        self._holding.clear()

    def finish_checks(self) -> None:
        self._bounds.check()
        while self._holding:
            (op, fault), holds = self._holding.popitem()
            if not holds:
                raise InputError(f"{op.name} ({op.source}) {fault}")
        for op in self._stage.operations if self._checks else ():
            for _, check in self._checks.pop(op.id, ()):
                self._noting(op, _IN_CHECK, check.finish)

    def _finished(self, position: int, instruction: Instruction) -> Any:
        """Where tiles merge along some axes only, each part of the result has its place."""
        body, whole = self._store.bodies[instruction.operation.id], None
        for part in [part for part in self._merged if part[0] == position]:
            cuts, result = instruction.cuts(part[1]), self._merged.pop(part)
            placed = [(rule, side) for rule, side in cuts if rule.combine == "place"]
            own = body.on_chunk(cuts) if placed and body.on_chunk else body
            result = finish(result) if (finish := own.finish or body.finish) else result
            if not placed:
                return result
            spec = instruction.outputs[0].value.spec
            whole = xp(result).empty(spec.shape, spec.dtype) if whole is None else whole
            axes = tuple(rule.outputs[0] for rule, _ in placed)
            box_of(whole, axes, tuple(made_from(*each) for each in placed))[...] = result
        return whole

    def _inputs(
        self, instruction: Instruction, layout: ChunkWindows, window: Box, live: dict[Key, Any]
    ) -> list[Any]:
        """None stands for an input of which the window takes nothing."""
        inputs: list[Any] = list(map(live.get, instruction.keys))
        if self._stage.plain or instruction.is_indexed or not instruction.rules:
            return inputs
        pairs = zip(instruction.rules, window, strict=True)
        sides = [rule.reads(side) if rule else [side] * len(inputs) for rule, side in pairs]
        for at, (access, *read) in enumerate(zip(instruction.inputs, *sides, strict=True)):
            if access.axes and not isinstance(x := inputs[at], Fused):
                part = all(read) and part_of(x, access.axes, layout.held(access), tuple(read))
                inputs[at] = None if part is False else self._arrays.own(part)
        return inputs

    def _fused(self, instruction: Instruction, layout: ChunkWindows, inputs: list[Any]) -> Fused:
        graph, output = self._graphs[instruction.operation.id], instruction.outputs[0]
        if not instruction.is_indexed:
            return graph.on(inputs)
        starts = [_starts(access, layout) for access in (*instruction.inputs, output)]
        nothing = (range(0),) * len(layout.places)
        arrays = [
            device_library.get()().empty(access.shape(nothing), access.value.spec.dtype)
            if x is None
            else x
            for access, x in zip(instruction.inputs, inputs, strict=True)
        ]
        return graph.on_parts(arrays, starts, output.shape(layout.held(output)), self._bounds)

    def _body(self, instruction: Instruction, window: Box) -> Body:
        body = self._store.bodies[instruction.operation.id]
        if instruction.rules and body.on_chunk is not None and not instruction.members:
            body = body.on_chunk(instruction.cuts(window))
        return replace(body, mutates=()) if instruction.donates else body

    def _call(
        self,
        instruction: Instruction,
        body: Body,
        layout: ChunkWindows,
        window: Box,
        inputs: list[Any],
    ) -> Any:
        operation, where = instruction.operation, (instruction, window)
        if instruction.members:
            fused = self._noting(operation, where, self._fused, instruction, layout, inputs)
            if instruction.deferred:
                return fused
            outputs = self._noting(operation, where, fused.outputs)
            return outputs[0] if len(outputs) == 1 else outputs
        given = inputs
        if operation.traits.is_kernel or operation.traits.unproven:
            checks = self._checks.get(operation.id)
            is_pending = bool(checks and any(check.is_pending for _, check in checks))
            given = self._guard.inputs(instruction, inputs, is_pending=is_pending)
        result = self._noting(operation, where, call_body, body, self._arrays.side, given)
        if operation.traits.unused and not all(map(same_bits, given, inputs)):
            raise KernelError(discarded(operation, "It wrote to an array, but a kernel works"))
        return result

    def _owned(self, operation: Operation, partial: Any) -> Any:
        """A kernel's partial result outlives its chunk, and may be a view of the chunk."""

        def copy(leaf: Any) -> Any:
            return leaf.copy() if looks_like_array(leaf) and hasattr(leaf, "copy") else leaf

        return map_leaves(copy, partial) if operation.traits.is_kernel else partial

    def _merge(self, index: int, partials: dict[_Part, Any]) -> None:
        """Fold in this chunk's partial results, and any that waited for it, in chunk order."""
        with self._lock:
            self._waiting[index] = partials
            while self._next in self._waiting:
                for part, partial in self._waiting.pop(self._next).items():
                    operation = self._stage.instructions[part[0]].operation
                    if part in self._merged:
                        merge = self._store.bodies[operation.id].merge
                        assert merge is not None
                        work = (merge, self._merged.pop(part), partial)
                        partial = self._noting(operation, "in its reduce", *work)
                    self._merged[part] = partial
                self._next += 1

    def _noting(
        self,
        operation: Operation,
        where: str | tuple[Instruction, Box],
        work: Callable[..., Any],
        *args: Any,
    ) -> Any:
        outer = running_kernel.set(operation.name)
        try:
            with self._arrays.named(operation.name):
                return work(*args)
        except DeclarationError:
            raise
        except Exception as error:
            what = f"kernel {operation.name}" if operation.traits.is_kernel else operation.name
            if not isinstance(where, str):
                where = place(*where, self._arrays.side, self._store.bodies[operation.id])
            error.add_note(f"Raised in {what} ({operation.source}), {where}.")
            add_advice(error, self._arrays.side)
            self._store.failed_kernel = operation.id if operation.traits.opaque else None
            raise
        finally:
            running_kernel.reset(outer)


def _checks_of(instruction: Instruction, store: Store, side: Side) -> list[tuple[int, SeamCheck]]:
    """Each with its tiling's number. A slab is a chunk of the whole, even where it is not cut."""
    body = store.bodies[instruction.operation.id]
    rules = {rule.inputs: (dim, rule) for dim, rule in enumerate(instruction.rules) if rule}
    if slab := body.opaque and body.opaque.rule:
        rules[slab.inputs] = rules.get(slab.inputs, (-1,))[0], slab
    checks = ((dim, seam_check(body, rule, side)) for dim, rule in rules.values())
    return [(dim, check) for dim, check in checks if check]


def _along(window: Box, dim: int) -> tuple[int, Box]:
    """Where a window starts along one tiling, and its other sides."""
    return (0, window) if dim < 0 else (window[dim].start, window[:dim] + window[dim + 1 :])


def _placed(instruction: Instruction, window: Box) -> Box:
    """The same for all windows whose partial results are merged with one another."""
    pairs = zip(instruction.rules, window, strict=True)
    return tuple(side if rule and rule.combine == "place" else ALL for rule, side in pairs)


def _starts(access: Access, layout: ChunkWindows) -> Start:
    """A whole array counts as a part too, so that one kernel serves it and its chunks."""
    sides = zip(access.axes, layout.held(access), strict=False)
    return tuple((axis, side.start) for axis, side in sides if axis is not None) or ((0, 0),)


def _traced(instruction: Instruction, store: Store) -> Traced:
    operations = [member.operation for member in instruction.members]
    states = [store.states[op.id] for op in operations if op.id in store.states]
    known: Traced | None = store.lowered.get(instruction.ids)
    if known and all(state.holds() for state in states):
        return known
    calls = [(store.bodies[op.id], op.inputs, op.outputs) for op in operations]
    found = traced(calls, instruction.operation.inputs, instruction.operation.outputs)
    if found is None:
        raise MismatchError(
            f"One of {', '.join(op.name for op in operations)} ({operations[-1].source}) is no "
            "longer the elementwise work that was planned.\nA kernel must do the same each time it "
            "is called. If it cannot, declare pure=False."
        )
    if all(state.holds() for state in states):
        store.lowered[instruction.ids] = found
    return found


def call_body(body: Body, side: Side, inputs: list[Any]) -> Any:
    """Call an operation. Compiled code often wants a writable buffer only to read it."""
    try:
        return body.call(side, inputs)
    except ValueError as error:
        if "buffer source array is read-only" not in str(error):
            raise
    return body.call(side, [array.copy() for array in inputs])


def add_advice(error: BaseException, side: Side) -> None:
    for phrase, advice in _ADVICE.items():
        if phrase in str(error) and (side == "gpu" or advice is not _ON_THE_HOST):
            error.add_note(advice)
            return
    if side == "gpu" and isinstance(error, TypeError | NotImplementedError):
        # Each library words its refusal of a device array its own way.
        error.add_note(_ON_THE_HOST)
