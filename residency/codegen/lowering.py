"""From the bodies of operations to one scalar graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.codegen.fused import BoundsFlag, Fused
from residency.codegen.interpreter import Start
from residency.codegen.scalar_graph import ScalarGraph
from residency.codegen.scalar_tracer import Shape, Tape, sealed
from residency.core.context import IN_KERNEL, context_with
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.ir.calls import Body
from residency.ir.nodes import Value

#: More would compile slowly, and pass more arguments than a launch can take.
MOST_TERMS = 512
MOST_ARRAYS = 32


class Traced(NamedTuple):
    graph: ScalarGraph
    scalars: list[Any]
    arrays: list[int]
    """For each of the scalar graph's arrays, its place among the inputs."""

    def on(self, inputs: Sequence[Any]) -> Fused:
        """For elementwise work."""
        return Fused.of(self.graph, self.scalars, [inputs[at] for at in self.arrays])

    def on_parts(
        self,
        inputs: Sequence[Any],
        starts: Sequence[Start],
        shape: Shape,
        bounds: BoundsFlag | None,
    ) -> Fused:
        """`starts` has one for each input, and a last for the outputs, which have this shape."""
        arrays, own = [inputs[at] for at in self.arrays], [starts[at] for at in self.arrays]
        return Fused(self.graph, self.scalars, arrays, shape, shape, (*own, starts[-1]), bounds)


def traced(
    calls: Sequence[tuple[Body, Sequence[Value], Sequence[Value]]],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> Traced | None:
    """The scalar graph of calls, with their inputs and outputs. None if one cannot be traced."""
    tape = Tape()
    terms = {value.id: tape.input(at, value.spec) for at, value in enumerate(inputs)}
    try:
        with np.errstate(all="ignore"):
            for body, read, made in calls:
                result = body.on_terms([terms[value.id] for value in read])
                result = result(tape) if not read else result
                items = result if isinstance(result, tuple | list) else [result]
                for value, item in zip(made, items, strict=True):
                    if not sealed(item, value.spec):
                        return None
                    terms[value.id] = item
        graph = tape.graph([terms[value.id] for value in outputs])
    except Exception:  # If the fault is real, the body raises it again when it runs as it is.
        return None
    if not tape.is_indexed and {v.spec.shape for v in outputs} != {
        np.broadcast_shapes(*tape.shapes)
    }:
        return None
    return Traced(graph, tape.scalars, tape.arrays)


def generated(function: Callable[..., Any], *operands: Any) -> Any:
    """An elementwise function's result: on a device, from one generated kernel."""
    if not any(map(is_on_device, operands)):
        return function(*operands)
    tape, numbered = Tape(), enumerate(operands)
    with np.errstate(all="ignore"):
        result = function(
            *(tape.input(n, Spec.of(x)) if is_on_device(x) else x for n, x in numbered)
        )
        graph = tape.graph(list(result) if isinstance(result, tuple) else [result])
    arrays = [
        x if x.flags.c_contiguous else x.copy() for x in map(operands.__getitem__, tape.arrays)
    ]
    outputs = Fused.of(graph, tape.scalars, arrays).outputs()
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def stencil(function: Callable[..., Any], *arrays: Any) -> Any:
    return deferred_stencil(function, *arrays).outputs()[0]


def deferred_stencil(function: Callable[..., Any], *arrays: Any) -> Fused:
    """The result, shaped like the first array, of a function that may read its arrays anywhere.

    It is traced once for each of its values, so it must be hashable and have no other state.
    """
    arrays = tuple(x if x.flags.c_contiguous else x.copy() for x in arrays)
    found, starts = _stencil(function, *map(Spec.of, arrays)), [()] * (len(arrays) + 1)
    return found.on_parts(arrays, starts, arrays[0].shape, None)


@functools.lru_cache(maxsize=256)
def _stencil(function: Callable[..., Any], *specs: Spec) -> Traced:
    tape = Tape()
    with np.errstate(all="ignore"):
        result = function(*(tape.input(at, spec) for at, spec in enumerate(specs)))
    return Traced(tape.graph([result]), tape.scalars, tape.arrays)


def cast(x: Any, dtype: np.dtype[Any]) -> Any:
    """`x` in this dtype, copied only if it has another. CuPy's own casts are not NumPy's."""
    return x if x.dtype == dtype else generated(lambda x: x.astype(dtype), x)


def count_terms(body: Body, returns: Sequence[Spec]) -> int:
    """The size of one call's scalar graph, or 0 if it cannot be fused."""
    read = [Value((0, at), "", value.spec) for at, value in enumerate(body.arguments.values)]
    made = [Value((1, at), "", spec) for at, spec in enumerate(returns)]
    found = context_with(IN_KERNEL).run(traced, [(body, read, made)], read, made)
    if found is None or len(read) + len(made) > MOST_ARRAYS:
        return 0
    return len(found.graph.nodes) if len(found.graph.nodes) <= MOST_TERMS else 0
