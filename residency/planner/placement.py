"""Which side each step runs on.

The cheapest placement by summed cost is a minimum cut between the host (the source) and the GPU
(the sink). A step on the GPU cuts its edge from the source, and one on the CPU its edge to the
sink. Each value gets one node for its upload and one for its download, tied to all of its readers
by unbounded edges, so it is charged at most once each way however many steps read it.

A step that gains more on one side than all its crossings could cost is merged with that side's
terminal first. That changes no minimum cut, and usually leaves a very small network.

Capacities are whole nanoseconds, because networkx can give a wrong partition with floats.
"""

from collections.abc import Sequence

import networkx as nx

from residency.core.costs import Costs, Side
from residency.ir.nodes import Graph, Step, Value, ValueId
from residency.planner.estimates import step_seconds
from residency.planner.request import FixedPlacement
from residency.planner.schedule import Placed

Placement = tuple[Placed, ...]
"""One entry for each of a graph's steps, in their order."""

_HOST, _GPU = -1, -2


def all_on(side: Side, graph: Graph, reason: str) -> Placement:
    """Every step on `side`, but for those that run only on the other."""
    return tuple(_placed(step, side, reason) for step in graph.steps)


def as_given(fixed: FixedPlacement, graph: Graph) -> Placement:
    return tuple(map(_placed, graph.steps, fixed.sides, fixed.reasons))


def minimum_cut(graph: Graph, costs: Costs) -> Placement:
    nodes = [_node(at, step, costs) for at, step in enumerate(graph.steps)]
    _, (_, on_gpu) = nx.minimum_cut(_network(graph, nodes, costs), _HOST, _GPU)
    reason = "it is cheaper there, crossings included"
    return tuple(
        _placed(step, "gpu" if node in on_gpu else "cpu", reason)
        for node, step in zip(nodes, graph.steps, strict=True)
    )


def step_cost(step: Step, side: Side, costs: Costs) -> int:
    return round(1e9 * step_seconds(step, side, costs))


def crossing_cost(value: Value, costs: Costs) -> int:
    """Uploads and downloads overlap, so each adds half of what the two take together."""
    nbytes = value.spec.nbytes
    link = nbytes / min(2 * costs.link_rate, costs.up_rate)
    return round(1e9 * (costs.copy_overhead + max(link, costs.staging_seconds(nbytes) / 2)))


def _placed(step: Step, side: Side, reason: str) -> Placed:
    traits = step.traits
    if traits.only is None:
        return Placed(step.name, side, reason)
    return Placed(step.name, traits.only, traits.only_reason)


def _node(position: int, step: Step, costs: Costs) -> int:
    """The terminal of the side on which a step is sure to run, or else a node of its own."""
    if step.traits.only is not None:
        return _HOST if step.traits.only == "cpu" else _GPU
    gain = step_cost(step, "cpu", costs) - step_cost(step, "gpu", costs)
    if abs(gain) <= sum(crossing_cost(value, costs) for value in (*step.inputs, *step.outputs)):
        return position
    return _GPU if gain > 0 else _HOST


def _network(graph: Graph, nodes: Sequence[int], costs: Costs) -> "nx.DiGraph[int]":
    """The flow network. An edge without a capacity is unbounded."""
    network: nx.DiGraph[int] = nx.DiGraph()
    network.add_nodes_from([_HOST, _GPU])
    caller = _HOST if graph.delivery == "cpu" else _GPU
    readers: dict[ValueId, set[int]] = {value.id: {caller} for value in graph.results}
    for node, step in zip(nodes, graph.steps, strict=True):
        if node >= 0:
            network.add_edge(_HOST, node, capacity=step_cost(step, "gpu", costs))
            network.add_edge(node, _GPU, capacity=step_cost(step, "cpu", costs))
        for value in step.inputs:
            readers.setdefault(value.id, set()).add(node)

    on_both = set(graph.on_host) & set(graph.on_device)
    makers = [(value, _HOST) for value in graph.on_host if value not in on_both]
    makers += [(value, _GPU) for value in graph.on_device if value not in on_both]
    makers += [
        (value, node)
        for node, step in zip(nodes, graph.steps, strict=True)
        for value in step.outputs
    ]
    for number, (value, maker) in enumerate(makers):
        if value.id in readers and max(maker, *readers[value.id]) >= 0:
            upload = len(graph.steps) + 2 * number
            download = upload + 1
            network.add_edge(maker, upload, capacity=crossing_cost(value, costs))
            network.add_edge(download, maker, capacity=crossing_cost(value, costs))
            network.add_edges_from((upload, reader) for reader in readers[value.id])
            network.add_edges_from((reader, download) for reader in readers[value.id])
    return network


def sides_of(graph: Graph, placement: Placement) -> dict[int, Side]:
    """Each operation's side, by its id."""
    placed = zip(graph.steps, placement, strict=True)
    return {op.id: at.side for step, at in placed for op in step.operations}
