"""From a placement to a schedule.

The plain arrangement cuts along the outermost axes and chains every halo in one stage. It is
usually right. Others are tried only when it shows a symptom, and the fastest that fits wins:

    values do not fit between stages      cut so that reductions need no merge, and so no barrier
    halos repeat much of the work         put barriers between them
    recomputing joins too many halos      spill instead
    barriers stand between uncut stages   run them as one
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from residency.core.costs import Side
from residency.ir.nodes import Graph, SplitRule
from residency.planner.capacity import too_large
from residency.planner.grouping import Group, group_operations
from residency.planner.levels import reaches_far
from residency.planner.placement import Placement, sides_of
from residency.planner.replication import with_replicas
from residency.planner.request import NO_CONSTRAINTS, Request
from residency.planner.schedule import ON_WHOLE_ARRAYS, Schedule
from residency.planner.spilling import stages_within_limit
from residency.planner.split_rules import choose_rules
from residency.planner.windows import redundancy

#: The shares of an axis that one stage's halos may add up to, tried in turn.
_MOST_HALO = (math.inf, 1 / 4, 1 / 16, 1 / 64, 1 / 256, 0.0)
#: Work done twice for halos that is not worth a barrier.
_BEARABLE_REDUNDANCY = 1.5
_HIDDEN_COPIES = 0.05


def arrange(graph: Graph, placement: Placement, request: Request) -> Schedule:
    sides = sides_of(graph, placement)
    operations = list(graph.operations)
    rules: dict[int, SplitRule] = {}
    if request.forced:
        rules = {op.id: op.traits.rules[request.forced[0]] for op in operations}
    elif request.strategy not in ON_WHOLE_ARRAYS:
        rules = choose_rules(operations, sides, request)
    tried = list(_with_rules(graph, placement, request, sides, rules))
    if all(each.remarks for each in tried) and any(c.combine == "merge" for c in rules.values()):
        others = choose_rules(operations, sides, request, avoid_merges=True)
        tried += _with_rules(graph, placement, request, sides, others) if others != rules else []
    chosen = best(graph, tried, request)
    if request.strategy == "auto" and _has_needless_barriers(chosen, request):
        whole = arrange(graph, placement, replace(request, strategy="resident"))
        return chosen if whole.remarks else best(graph, [chosen, whole], request)
    return chosen


def _has_needless_barriers(schedule: Schedule, request: Request) -> bool:
    """Opaque work keeps its barriers, since it may need more memory than is known."""
    if len(schedule.stages) < 2 or request.forced or request.constraints != NO_CONSTRAINTS:
        return False
    return all(x.side == "gpu" and x.count == 1 and not x.is_opaque for x in schedule.stages)


def best(graph: Graph, schedules: list[Schedule], request: Request) -> Schedule:
    def price(schedule: Schedule) -> tuple[bool, float]:
        """Copies that the kernels hide are not quite free."""
        moved = sum(sum(stage.moved.values()) for stage in schedule.stages)
        hidden = _HIDDEN_COPIES * moved / request.machine.costs.link_rate
        return bool(too_large(graph, schedule, request)), schedule.seconds + hidden * bool(
            schedule.remarks
        )

    return min(schedules, key=price) if schedules[1:] else schedules[0]


def naive_groups(graph: Graph, sides: Mapping[int, Side]) -> list[Group]:
    """One for each step. A guess stands apart, since what follows may be planned again."""
    runs = (
        tuple(run)
        for step in graph.steps
        for _, run in itertools.groupby(step.operations, lambda op: op.traits.unsure and [op.id])
    )
    return [Group(sides[run[0].id], run) for run in runs]


def _with_rules(
    graph: Graph,
    placement: Placement,
    request: Request,
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
) -> Iterator[Schedule]:
    def is_good(schedule: Schedule) -> bool:
        repeats = (max(redundancy(stage), default=1) for stage in schedule.stages)
        bearable = max(repeats, default=1) <= _BEARABLE_REDUNDANCY
        return bearable and not too_large(graph, schedule, request)

    previous, least = None, math.inf
    for most_halo in _MOST_HALO:
        groups = _groups(graph, request, sides, rules, most_halo)
        if groups == previous:
            continue
        previous, own = groups, math.inf
        for may_recompute in (True, False):
            stages, remarks = stages_within_limit(graph, groups, request, may_recompute)
            yield (schedule := Schedule(placement, stages, tuple(remarks)))
            if request.forced or is_good(schedule):
                return
            own = own if too_large(graph, schedule, request) else min(own, schedule.seconds)
            if may_recompute and not (remarks and _recomputes(schedule, groups)):
                break
        if own > least or not any(group.halo_share for group in groups):
            return  # More barriers have stopped paying.
        least = own


def _recomputes(schedule: Schedule, groups: list[Group]) -> bool:
    ran = ({op.id for op in stage.operations} for stage in schedule.stages)
    return list(filter(None, ran)) != [group.ids for group in groups]


def _groups(
    graph: Graph,
    request: Request,
    sides: Mapping[int, Side],
    rules: Mapping[int, SplitRule],
    most_halo: float,
) -> list[Group]:
    if request.strategy == "naive":
        return naive_groups(graph, sides)
    operations = list(graph.operations)
    if request.fuse and not request.forced:
        operations, rules = with_replicas(graph, sides, rules)
        sides = {op.id: sides[op.id] for op in operations}
    uncut = [op for op in operations if op.id not in rules]
    alone = {op.id for op in uncut if op.traits.unsure or op.traits.ordered}
    if request.strategy not in ON_WHOLE_ARRAYS:
        alone.update(op.id for op in uncut if op.traits.is_kernel)
    alone.update(number for number, rule in rules.items() if reaches_far(rule, most_halo))
    if not most_halo:  # By itself, an operation can be tiled whatever its neighbours allow.
        alone.update(number for number, rule in rules.items() if rule.index_map.halo)
    return group_operations(operations, sides, rules, alone, most_halo)
