"""Which of its permitted axes each operation is cut along.

Neighbours that agree on an axis share a stage, so agreement comes first. A forward pass narrows
each operation's cuts to those that its producers can match, and a backward pass picks the one that
its readers chose. Among equals the outermost axis wins, since its chunks are contiguous. A cut
that would hold too much at once is left out first, if there is a lighter one.
"""

from collections.abc import Mapping, Sequence

from residency.core.costs import Side
from residency.core.units import MIB
from residency.ir.nodes import Operation, Scratch, SplitRule
from residency.planner.request import Request

_HANDY_SLICE = 32 * MIB
_LARGEST_SLICE = 256 * MIB
_ENOUGH_SLICES = 16
#: An operation's largest input is not taken for a broadcast one if it is repeated only so often.
_FEW = 64
#: Input, output and temporaries, for a few chunks in flight.
_SLICES_AT_ONCE = 8


def choose_rules(
    operations: Sequence[Operation],
    sides: Mapping[int, Side],
    request: Request,
    *,
    avoid_merges: bool = False,
) -> dict[int, SplitRule]:
    """A cut for each operation that permits one, by id."""
    options: dict[int, list[SplitRule]] = {}
    scratch, threads = dict(request.scratch), request.machine.costs.threads
    ranked: dict[object, list[SplitRule]] = {}
    for operation in operations:
        rules = [
            c
            for c in operation.traits.rules
            if (operation.id, c) not in request.constraints.too_coarse
        ]
        limit = request.limit if sides[operation.id] == "gpu" else None
        sizes = tuple([value.spec.nbytes for value in (*operation.inputs, *operation.outputs)])
        own = scratch.get(operation.id)
        # The turns of a loop share their rules, so identities spare comparing them.
        if (key := (sizes, limit, own, *map(id, rules))) not in ranked:
            ranked[key] = _by_preference(sizes, rules, limit, own or Scratch())
        rules = ranked[key]
        if sides[operation.id] == "cpu" and any(rule.scan for rule in rules):
            # Threads could only take turns at a scan's chunks, so enough lines serve them better.
            apart = [rule for rule in rules if not rule.scan and rule.length >= threads]
            rules = [rule for rule in apart if max(sizes) <= _LARGEST_SLICE * rule.length] or rules
        if avoid_merges:
            rules = [rule for rule in rules if rule.combine != "merge"] or rules
        largest_first = sorted(enumerate(operation.inputs), key=lambda item: -item[1].spec.nbytes)
        elements = [0, *(value.spec.size for value in operation.outputs)]
        for position, value in largest_first:
            maker, place = value.id
            size, is_largest = value.spec.size, position == largest_first[0][0]
            is_main = is_largest and size >= _FEW**2 and size * _FEW >= max(elements)
            if not rules or (rules[0].inputs[position] is None and not (avoid_merges or is_main)):
                continue  # A broadcast input has no say: it would drag the rest to an inner axis.
            if sides.get(maker) == sides[operation.id]:
                offered = {
                    rule.outputs[place] for rule in options[maker] if rule.combine == "place"
                }
                rules = [rule for rule in rules if rule.inputs[position] in offered] or rules
        options[operation.id] = rules

    chosen: dict[int, SplitRule] = {}
    for operation in reversed(operations):
        if not options[operation.id]:
            continue
        chosen[operation.id] = options[operation.id][0]
        for value, axis in zip(operation.inputs, chosen[operation.id].inputs, strict=True):
            maker, place = value.id
            if sides.get(maker) == sides[operation.id] and axis is not None and options[maker]:
                if options[maker][0].scan and options[maker][0].outputs[place] is None:
                    continue  # The reader of a final state has no say either.
                matching = [rule for rule in options[maker] if rule.outputs[place] == axis]
                options[maker] = matching or options[maker]
    return chosen


def _by_preference(
    sizes: Sequence[int], rules: list[SplitRule], limit: int | None, scratch: Scratch
) -> list[SplitRule]:
    """Outermost first, but axes whose slices are too large or too few to overlap come last."""
    if len(rules) < 2:
        return rules
    held: dict[SplitRule, int] = {}
    coarseness: dict[SplitRule, int] = {}
    for rule in rules:
        pairs = list(zip(sizes, (*rule.inputs, *rule.outputs), strict=True))
        slice_bytes = max(size for size, axis in pairs if axis is not None) // rule.length
        held[rule] = sum(size for size, axis in pairs if axis is None)
        if limit is not None:
            copies = _SLICES_AT_ONCE + round(scratch.per_input + scratch.lasting)
            held[rule] += slice_bytes * min(1 + rule.index_map.halo, rule.length) * copies
        handy = _LARGEST_SLICE if rule.length >= _ENOUGH_SLICES else _HANDY_SLICE
        coarseness[rule] = 0 if slice_bytes <= handy else slice_bytes
    bearable = max(_HANDY_SLICE, max(sizes) // 2) if limit is None else limit // 2
    lightest = min(held.values())
    light = [rule for rule in rules if held[rule] <= max(bearable, lightest * 2)]
    return sorted(light, key=coarseness.__getitem__)
