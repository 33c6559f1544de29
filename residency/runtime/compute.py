"""Passing chunks through a stage's operations, and merging their partial results in order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from residency.checks.seams import SeamCheck, seam_check
from residency.codegen.fused import Bounds, Fused
from residency.codegen.lowering import Traced, traced
from residency.core.copies import running_kernel
from residency.core.costs import Side
from residency.core.errors import DeclarationError, KernelError
from residency.core.namespaces import device_library
from residency.core.pieces import part_of
from residency.core.spec import same_bits
from residency.core.trees import map_leaves
from residency.ir.calls import Body
from residency.ir.nodes import Operation
from residency.planner.schedule import Instruction, Key, Stage
from residency.planner.windows import ChunkWindows
from residency.runtime.results import MismatchError, ResultCheck, place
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


class Computation:
    """One stage's computing. Chunks may come from several threads, in any order."""

    def __init__(self, stage: Stage, arrays: Arrays, store: Store) -> None:
        self._stage, self._arrays, self._store = stage, arrays, store
        self.results = ResultCheck(arrays, store)
        self._lock = threading.Lock()
        self._merged: dict[int, Any] = {}
        self._waiting: dict[int, dict[int, Any]] = {}
        self._next = 0
        self._graphs = {i.operation.id: _traced(i, store) for i in stage.instructions if i.members}
        self._checks = {
            i.operation.id: check
            for i in stage.instructions
            if i.operation.traits.opaque and (check := _check_of(i, store, arrays.side))
        }
        self._bounds = Bounds()
        self._ignores_flags: dict[int, bool] = {}
        self._private: dict[tuple[int, Key], Any] = {}
        """On the host, each kernel's own copy of the inputs that all chunks read whole."""

    def chunk(self, layout: ChunkWindows, live: dict[Key, Any]) -> None:
        """Run the stage on the inputs in `live`, and leave there what outlives the chunk."""
        partials: dict[int, Any] = {}
        for position, instruction in enumerate(self._stage.instructions):
            self._store.scope.check()
            if window := layout.window(position):
                inputs = self._inputs(instruction, layout, window, live)
                result = self._call(instruction, layout, window, inputs)
                if instruction.merges:
                    partials[position] = self._owned(instruction.operation, result)
                elif instruction.deferred:
                    live[instruction.outputs[0].key] = result
                else:
                    live.update(self.results.accept(instruction, result, layout, window))
                if check := self._checks.get(instruction.operation.id):
                    work = (check.observe, window.start, inputs, result)
                    self._noting(instruction.operation, lambda: _IN_CHECK, *work)
                del inputs, result
            for access in instruction.frees:
                live.pop(access.key, None)
        if len(self._stage.chunks) == 1:
            self.finish_checks()
        if self._stage.merges:
            self._merge(layout.index, partials)
        if (bar := self._store.budget.bar) is not None:
            bar.advance(self._stage.bytes_per_chunk)

    def finish(self) -> dict[Key, Any]:
        """The merged results, once every chunk has been through."""
        self.finish_checks()
        finished: dict[Key, Any] = {}
        for position in sorted(self._merged):
            instruction = self._stage.instructions[position]
            result = self._merged.pop(position)
            if finish := self._store.bodies[instruction.operation.id].finish:
                result = self._noting(instruction.operation, lambda: "at the end", finish, result)
            finished.update(self.results.accept(instruction, result))
        self.results.close()
        return finished

    def clear(self) -> None:
        self._merged.clear()
        self._waiting.clear()
        self._private.clear()
        self._checks.clear()

    def finish_checks(self) -> None:
        self._bounds.check()
        for op in self._stage.operations if self._checks else ():
            if check := self._checks.pop(op.id, None):
                self._noting(op, lambda: _IN_CHECK, check.finish)

    def _inputs(
        self, instruction: Instruction, layout: ChunkWindows, window: range, live: dict[Key, Any]
    ) -> list[Any]:
        """None stands for an input of which the window takes nothing."""
        inputs = [live.get(access.key) for access in instruction.inputs]
        rule = None if self._stage.plain or instruction.is_indexed else instruction.rule
        reads = rule.reads(window) if rule else ()
        for at, (access, read) in enumerate(zip(instruction.inputs, reads, strict=False)):
            if access.axis is not None and not isinstance(x := inputs[at], Fused):
                held = layout.held(access)
                inputs[at] = self._arrays.own(part_of(x, access.axis, held, read)) if read else None
        return inputs

    def _fused(self, instruction: Instruction, layout: ChunkWindows, inputs: list[Any]) -> Fused:
        graph, output = self._graphs[instruction.operation.id], instruction.outputs[0]
        if not instruction.is_indexed:
            return graph.on(inputs)
        starts = [
            (0, 0) if access.axis is None else (access.axis, layout.held(access).start)
            for access in (*instruction.inputs, output)
        ]
        arrays = [
            device_library.get()().empty(access.shape(0), access.value.spec.dtype)
            if x is None
            else x
            for access, x in zip(instruction.inputs, inputs, strict=True)
        ]
        return graph.on_parts(arrays, starts, output.shape(len(layout.held(output))), self._bounds)

    def _call(
        self, instruction: Instruction, layout: ChunkWindows, window: range, inputs: list[Any]
    ) -> Any:
        arrays, operation = self._arrays, instruction.operation
        body = self._store.bodies[operation.id]

        where = functools.partial(place, instruction, window, arrays.side, body)
        if instruction.members:
            fused = self._noting(operation, where, self._fused, instruction, layout, inputs)
            if instruction.deferred:
                return fused
            outputs = self._noting(operation, where, fused.outputs)
            return outputs[0] if len(outputs) == 1 else outputs
        is_foreign = operation.traits.is_kernel or operation.traits.unproven
        given = self._guarded(instruction, inputs) if is_foreign else inputs
        if instruction.rule is not None and body.on_chunk is not None:
            body = body.on_chunk(instruction.rule, window)
        if instruction.donates:
            body = replace(body, mutates=())
        result = self._noting(operation, where, call_body, body, arrays.side, given)
        if operation.traits.unused and not all(map(same_bits, given, inputs)):
            raise KernelError(discarded(operation, "It wrote to an array, but a kernel works"))
        return result

    def _guarded(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        """The inputs as a kernel gets them. The host's read-only flag does not stop all writes."""
        arrays, op = self._arrays, instruction.operation
        check, on_host = self._checks.get(op.id), arrays.side == "cpu"
        if on_host and not (op.traits.opaque and self._may_ignore_flags(op)):
            return [arrays.guarded(x, at_risk=False) for x in inputs]
        is_read_again = op.traits.unused or (op.traits.may_write and check and check.is_pending)
        copies_all = bool(op.traits.opaque and (on_host or is_read_again))
        copied = self._store.bodies[op.id].mutates or [False] * len(inputs)
        guarded = []
        for x, access, at_risk, is_copied in zip(
            inputs, instruction.inputs, instruction.at_risk, copied, strict=True
        ):
            at_risk = (at_risk or copies_all) and not is_copied
            if at_risk and on_host and instruction.rule and access.axis is None:
                with self._lock:
                    if (key := (op.id, access.key)) not in self._private:
                        self._private[key] = x.copy()
                x, at_risk = self._private[key], False
            guarded.append(arrays.guarded(x, at_risk=at_risk))
        return guarded

    def _may_ignore_flags(self, op: Operation) -> bool:
        if op.id not in self._ignores_flags:
            body = self._store.bodies[op.id]
            ignores = body.opaque is None or body.state(contents=False).may_ignore_flags
            self._ignores_flags[op.id] = ignores
        return self._ignores_flags[op.id]

    def _owned(self, operation: Operation, partial: Any) -> Any:
        """A kernel's partial result outlives its chunk, and may be a view of the chunk."""

        def copy(leaf: Any) -> Any:
            return leaf.copy() if looks_like_array(leaf) and hasattr(leaf, "copy") else leaf

        return map_leaves(copy, partial) if operation.traits.is_kernel else partial

    def _merge(self, index: int, partials: dict[int, Any]) -> None:
        """Fold in this chunk's partial results, and any that waited for it, in chunk order."""
        with self._lock:
            self._waiting[index] = partials
            while self._next in self._waiting:
                for position, partial in self._waiting.pop(self._next).items():
                    operation = self._stage.instructions[position].operation
                    if position in self._merged:
                        merge = self._store.bodies[operation.id].merge
                        assert merge is not None
                        work = (merge, self._merged.pop(position), partial)
                        partial = self._noting(operation, lambda: "in its reduce", *work)
                    self._merged[position] = partial
                self._next += 1

    def _noting(
        self, operation: Operation, where: Callable[[], str], work: Callable[..., Any], *args: Any
    ) -> Any:
        outer = running_kernel.set(operation.name)
        try:
            with self._arrays.named(operation.name):
                return work(*args)
        except DeclarationError:
            raise
        except Exception as error:
            what = f"kernel {operation.name}" if operation.traits.is_kernel else operation.name
            error.add_note(f"Raised in {what} ({operation.source}), {where()}.")
            add_advice(error, self._arrays.side)
            raise
        finally:
            running_kernel.reset(outer)


def _check_of(instruction: Instruction, store: Store, side: Side) -> SeamCheck | None:
    """A slab is a chunk of the whole, even where it is not cut any further."""
    body = store.bodies[instruction.operation.id]
    rule = (body.opaque and body.opaque.rule) or instruction.rule
    return None if rule is None else seam_check(body, rule, side)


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
