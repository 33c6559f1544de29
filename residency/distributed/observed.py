"""What the workers' real results say of the guesses that a plan was made with."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from residency.core.errors import KernelError
from residency.core.spec import Spec, conforms, resized
from residency.core.trees import leaves, map_leaves
from residency.distributed.blocks import Distribution, Key
from residency.distributed.counts import Report
from residency.ir.nodes import Operation, Value, ValueId
from residency.trace.outcome import Observed
from residency.trace.trace import Trace


def learned(
    trace: Trace, found: Mapping[Value, Distribution], reports: Mapping[Key, Report]
) -> tuple[dict[int, Observed], dict[ValueId, Distribution]]:
    """What these values' makers returned, and their distributions by the ids they then get."""
    observed, distributions = dict[int, Observed](), dict[ValueId, Distribution]()
    for number in sorted({value.id[0] for value in found}):
        op, places = trace.operations[number], itertools.count()
        real: dict[Value, Any] = {value: value.spec for value in op.outputs}
        for value in op.outputs:
            if (distribution := found.get(value)) is not None:
                pieces = [reports[block.key].returned[value.id] for block in distribution.outcomes]
                real[value] = pieces[0] if distribution.axis is None else value.spec
                if distribution.axis is not None and op.traits.dynamic:
                    real[value], distribution = _joined(trace, op, value, distribution, pieces)
            for at, _ in enumerate(x for x in leaves(real[value]) if isinstance(x, Spec)):
                place = next(places)
                if distribution is not None:
                    distributions[number, place] = distribution._replace(entry=(value.id, at))
        differs = any(not isinstance(x, Spec) or x != value.spec for value, x in real.items())
        if differs or trace.guess_behind(op.outputs[0]):
            result = trace.calls[number].result
            observed[number] = Observed(map_leaves(lambda x: real.get(x, x), result))  # noqa: B023
    return observed, distributions


def _joined(
    trace: Trace, op: Operation, value: Value, distribution: Distribution, pieces: Sequence[Spec]
) -> tuple[Spec, Distribution]:
    axis = distribution.axis
    assert axis is not None
    edges = list(itertools.accumulate((slab_call.shape[axis] for slab_call in pieces), initial=0))
    spec, declared = resized(pieces[0], axis, edges[-1]), trace.bodies[op.id].declared
    if {resized(slab_call, axis, edges[-1]) for slab_call in pieces} != {spec} or not conforms(
        spec, declared[value.id[1]]
    ):
        raise KernelError(
            f"The pieces from {op.name} ({op.source}) do not join to what its returns says: they "
            f"are {', '.join(map(str, dict.fromkeys(pieces)))}.\n"
            "They may differ in length along the cut axis only. Write None for that length."
        )
    spans = itertools.starmap(range, itertools.pairwise(edges))
    blocks = [
        block._replace(span=span) for block, span in zip(distribution.outcomes, spans, strict=True)
    ]
    return spec, distribution._replace(
        outcomes=[block for block in blocks if block.span] or blocks[:1]
    )
