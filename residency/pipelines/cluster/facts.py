"""What the workers' real results say of the guesses that a plan was made with."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from residency.core.errors import KernelError
from residency.core.spec import Spec, conforms, resized
from residency.core.trees import leaves, map_leaves
from residency.graph.nodes import Operation, Value, ValueId
from residency.graph.precedents import Fact
from residency.graph.recording import Recording
from residency.pipelines.cluster.blocks import Key, Stock
from residency.pipelines.cluster.counts import Report


def learned(
    recording: Recording, found: Mapping[Value, Stock], reports: Mapping[Key, Report]
) -> tuple[dict[int, Fact], dict[ValueId, Stock]]:
    """The facts about these values' makers, and their stocks by the ids that they then get."""
    facts, stocks = dict[int, Fact](), dict[ValueId, Stock]()
    for number in sorted({value.id[0] for value in found}):
        op, places = recording.operations[number], itertools.count()
        real: dict[Value, Any] = {value: value.spec for value in op.outputs}
        for value in op.outputs:
            if (stock := found.get(value)) is not None:
                pieces = [reports[block.key].returned[value.id] for block in stock.outcomes]
                real[value] = pieces[0] if stock.axis is None else value.spec
                if stock.axis is not None and op.traits.loose:
                    real[value], stock = _joined(recording, op, value, stock, pieces)
            for at, _ in enumerate(x for x in leaves(real[value]) if isinstance(x, Spec)):
                place = next(places)
                if stock is not None:
                    stocks[number, place] = stock._replace(entry=(value.id, at))
        differs = any(not isinstance(x, Spec) or x != value.spec for value, x in real.items())
        if differs or recording.guess_behind(op.outputs[0]):
            result = recording.recorded(number).result
            facts[number] = Fact(map_leaves(lambda x: real.get(x, x), result))  # noqa: B023
    return facts, stocks


def _joined(
    recording: Recording, op: Operation, value: Value, stock: Stock, pieces: Sequence[Spec]
) -> tuple[Spec, Stock]:
    axis = stock.axis
    assert axis is not None
    edges = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))
    spec, declared = resized(pieces[0], axis, edges[-1]), recording.bodies[op.id].declared
    if {resized(piece, axis, edges[-1]) for piece in pieces} != {spec} or not conforms(
        spec, declared[value.id[1]]
    ):
        raise KernelError(
            f"The pieces from {op.name} ({op.source}) do not join to what its returns says: they "
            f"are {', '.join(map(str, dict.fromkeys(pieces)))}.\n"
            "They may differ in length along the cut axis only. Write None for that length."
        )
    spans = itertools.starmap(range, itertools.pairwise(edges))
    blocks = [block._replace(span=span) for block, span in zip(stock.outcomes, spans, strict=True)]
    return spec, stock._replace(outcomes=[block for block in blocks if block.span] or blocks[:1])
