"""Which of its permitted axes each operation is cut along.

Neighbours that agree on an axis share a stage, so agreement comes first. A forward pass narrows
each operation's cuts to those that its producers can match, and a backward pass picks the one that
its readers chose. Among equals the outermost axis wins, since its chunks are contiguous.
"""

from collections.abc import Mapping, Sequence

from residency.core.costs import Side
from residency.core.units import MIB
from residency.graph.nodes import Cut, Operation

_HANDY_SLICE = 32 * MIB
_LARGEST_SLICE = 256 * MIB
_ENOUGH_SLICES = 16


def choose_cuts(operations: Sequence[Operation], sides: Mapping[int, Side]) -> dict[int, Cut]:
    """A cut for each operation that permits one, by id."""
    options: dict[int, list[Cut]] = {}
    for operation in operations:
        cuts = _by_preference(operation)
        largest_first = sorted(enumerate(operation.inputs), key=lambda item: -item[1].spec.nbytes)
        for position, value in largest_first:
            maker, place = value.id
            if not cuts or cuts[0].inputs[position] is None:
                continue  # A broadcast input has no say: it would drag the rest to an inner axis.
            if sides.get(maker) == sides[operation.id]:
                offered = {cut.outputs[place] for cut in options[maker]}
                cuts = [cut for cut in cuts if cut.inputs[position] in offered] or cuts
        options[operation.id] = cuts

    chosen: dict[int, Cut] = {}
    for operation in reversed(operations):
        if not options[operation.id]:
            continue
        chosen[operation.id] = options[operation.id][0]
        for value, axis in zip(operation.inputs, chosen[operation.id].inputs, strict=True):
            maker, place = value.id
            if sides.get(maker) == sides[operation.id]:
                matching = [cut for cut in options[maker] if cut.outputs[place] == axis]
                options[maker] = matching or options[maker]
    return chosen


def _by_preference(operation: Operation) -> list[Cut]:
    """Outermost first, but axes whose slices are too large or too few to overlap come last."""
    values = (*operation.inputs, *operation.outputs)

    def coarseness(cut: Cut) -> int:
        axes = (*cut.inputs, *cut.outputs)
        sizes = [v.spec.nbytes for v, axis in zip(values, axes, strict=True) if axis is not None]
        slice_bytes = max(sizes) // cut.length
        limit = _LARGEST_SLICE if cut.length >= _ENOUGH_SLICES else _HANDY_SLICE
        return 0 if slice_bytes <= limit else slice_bytes

    return sorted(operation.traits.cuts, key=coarseness)
