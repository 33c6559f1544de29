import itertools
import random

import pytest

import residency as rs
from residency.core.costs import Costs
from residency.planner import placement
from residency.planner.placement import crossing_cost, minimum_cut, step_cost
from tests.helpers import add_one, double, negate_on_cpu
from tests.random_dags import random_dag


def total_cost(graph, sides, costs):
    """A placement's cost, counted directly: each value crosses once to a side that lacks it."""
    total = sum(step_cost(step, side, costs) for step, side in zip(graph.steps, sides, strict=True))
    present = {(value, "cpu") for value in graph.on_host}
    present |= {(value, "gpu") for value in graph.on_device}
    needed = {(value, "cpu") for value in graph.results}
    for step, side in zip(graph.steps, sides, strict=True):
        present |= {(value, side) for value in step.outputs}
        needed |= {(value, side) for value in step.inputs}
    return total + sum(crossing_cost(value, costs) for value, _ in needed - present)


@pytest.mark.parametrize("batch", range(4))
def test_the_cut_equals_brute_force(batch, monkeypatch):
    mixed = 0
    for seed in range(100 * batch, 100 * batch + 100):
        chance = random.Random(seed)
        dag, _, arguments = random_dag(seed, most_moves=7)
        graph = rs.pipeline(dag, strategy="resident", device="simulated").plan(*arguments)._graph
        inputs = [value.id for value in graph.on_host]
        on_device = {key for key in inputs if chance.random() < 0.3}
        on_host = {key for key in inputs if key not in on_device or chance.random() < 0.5}
        graph = graph.remainder((), on_host, on_device)
        costs = Costs(link_rate=10 ** chance.uniform(7.5, 10))
        times = {(s, side): chance.uniform(0, 1e-4) for s in graph.steps for side in ("cpu", "gpu")}
        monkeypatch.setattr(placement, "step_seconds", lambda s, side, _, t=times: t[s, side])
        allowed = [[s.traits.only] if s.traits.only else ["cpu", "gpu"] for s in graph.steps]
        best = min(total_cost(graph, sides, costs) for sides in itertools.product(*allowed))
        cut = [placed.side for placed in minimum_cut(graph, costs)]
        assert all(side in sides for side, sides in zip(cut, allowed, strict=True)), seed
        assert total_cost(graph, cut, costs) == best, seed
        mixed += len({side for side, sides in zip(cut, allowed, strict=True) if len(sides) > 1}) > 1
    assert mixed >= 20  # The free steps are not always all on one side.


def test_auto_keeps_small_work_on_the_cpu_and_says_why():
    pipeline = rs.pipeline(lambda x: double(add_one(x)), device="simulated")
    small, large = (pipeline.plan(rs.Spec(n, "f4")) for n in (100, 2**28))
    assert small.placement == {"add_one": "cpu", "double": "cpu"}
    assert "estimated at" in str(small)
    assert large.placement == {"add_one": "gpu", "double": "gpu"}


def test_auto_does_not_cross_twice_for_a_step_that_is_cheaper_than_the_link():
    def work(x, tiny):
        return double(add_one(x)), negate_on_cpu(negate_on_cpu(tiny) + 1)

    plan = rs.pipeline(work, device="simulated").plan(rs.Spec(2**28, "f4"), rs.Spec(8, "f4"))
    assert plan.placement["double"] == "gpu"
    assert plan.placement["negate_on_cpu + 1"] == "cpu"
    assert plan.crossings.count == 2
