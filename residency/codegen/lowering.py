"""From the bodies of operations to one scalar graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.codegen.fused import Fused
from residency.codegen.scalar_graph import ScalarGraph
from residency.codegen.scalar_tracer import Tape, sealed
from residency.core.context import IN_KERNEL, context_with
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.ir.calls import Body
from residency.ir.nodes import Value

#: More would compile slowly, and pass more arguments than a launch can take.
MOST_TERMS = 256
MOST_ARRAYS = 32


class Traced(NamedTuple):
    graph: ScalarGraph
    scalars: list[Any]
    arrays: list[int]
    """For each of the scalar graph's arrays, its place among the inputs."""

    def on(self, inputs: Sequence[Any]) -> Fused:
        return Fused.of(self.graph, self.scalars, [inputs[at] for at in self.arrays])


def traced(
    calls: Sequence[tuple[Body, Sequence[Value], Sequence[Value]]],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> Traced | None:
    """The scalar graph of calls, with their inputs and outputs. None unless all are elementwise."""
    tape = Tape()
    terms = {value.id: tape.input(at, value.spec) for at, value in enumerate(inputs)}
    try:
        with np.errstate(all="ignore"):
            for body, read, made in calls:
                result = body.on_terms([terms[value.id] for value in read])
                items = result if isinstance(result, tuple | list) else [result]
                for value, item in zip(made, items, strict=True):
                    if not sealed(item, value.spec):
                        return None
                    terms[value.id] = item
        graph = tape.graph([terms[value.id] for value in outputs])
    except Exception:  # If the fault is real, the body raises it again when it runs as it is.
        return None
    if any(value.spec.shape != tape.shape for value in outputs):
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
