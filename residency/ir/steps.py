"""From recorded operations to a graph: drop what no result needs, and group the rest in steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from residency.ir.nodes import Graph, Operation, Step, Value, ValueId, distinct

K = TypeVar("K")


def build_graph(
    operations: Sequence[Operation], results: Sequence[Value], kept: Sequence[Value]
) -> Graph:
    live = _needed_for([*results, *kept], operations)
    read = distinct([*(value for operation in live for value in operation.inputs), *results, *kept])
    inputs = tuple(value for value in read if value.id[0] < 0)
    return Graph(_named(_runs(live)), tuple(distinct(results)), on_host=inputs)


def numbered(name: str, seen: dict[str, int]) -> str:
    """`name` the first time, then `name#2`, `name#3` and so on."""
    count = seen[name] = seen.get(name, 0) + 1
    return name if count == 1 else f"{name}#{count}"


def _needed_for(results: Sequence[Value], operations: Sequence[Operation]) -> list[Operation]:
    needed = {value.id[0] for value in results}
    needed.update(operation.id for operation in operations if not operation.traits.pure)
    for operation in reversed(operations):
        if operation.id in needed:
            needed.update(value.id[0] for value in operation.inputs)
    return [operation for operation in operations if operation.id in needed]


def _runs(operations: Sequence[Operation]) -> list[list[Operation]]:
    """A kernel or a library's function alone; runs of expressions that share values together."""
    stretches: list[list[Operation]] = []
    for operation in operations:
        if stretches and _may_join(stretches[-1][-1], operation):
            stretches[-1].append(operation)
        else:
            stretches.append([operation])
    return [run for stretch in stretches for run in _connected(stretch)]


def _may_join(first: Operation, second: Operation) -> bool:
    one, other = first.traits, second.traits
    if first.is_inlined or second.is_inlined:
        return (first.name, one.only) == (second.name, other.only)
    return (
        not (one.is_kernel or other.is_kernel or one.is_step or other.is_step)
        and one.only == other.only
    )


def _connected(operations: list[Operation]) -> list[list[Operation]]:
    if len(operations) == 1 or operations[0].is_inlined:
        return [operations]
    links = [(v.id, (op.id, 0)) for op in operations for v in (*op.inputs, *op.outputs)]
    leader, groups = leaders(links), dict[ValueId, list[Operation]]()
    for operation in operations:
        groups.setdefault(leader((operation.id, 0)), []).append(operation)
    return list(groups.values())


def leaders(links: Iterable[tuple[K, K]]) -> Callable[[K], K]:
    """Union-find: a function that gives one and the same member for all of a linked set."""
    above: dict[K, K] = {}

    def find(key: K) -> K:
        while (parent := above.get(key, key)) != key:
            above[key] = key = above.get(parent, parent)
        return key

    for one, other in links:
        above[find(one)] = find(other)
    return find


def _named(runs: Sequence[list[Operation]]) -> tuple[Step, ...]:
    seen: dict[str, int] = {}
    return tuple(Step(numbered(run[-1].name, seen), tuple(run)) for run in runs)
