import random
from collections import Counter
from dataclasses import replace

import pytest

import residency as rs
from residency.core.costs import Costs
from tests.helpers import STRATEGIES, assert_same, moved, python
from tests.random_dags import random_dag


def run_checked(seed, strategy, context, **kinds):
    dag, plain, arguments = random_dag(seed, gpu_only=strategy != "cpu", **kinds)
    before = [argument.copy() for argument in arguments]
    chunk_bytes = random.Random(seed).choice([1, 200, 700, 1500, None])
    pipeline = rs.pipeline(dag, strategy=strategy, device=context, chunk_bytes=chunk_bytes)
    run = pipeline.run(*arguments)
    assert_same(run.result, plain(*arguments))
    assert_same(list(arguments), before)
    assert Counter(run.crossings) == Counter(run.plan.crossings)
    return run, pipeline.plan(*(rs.Spec(x.shape, x.dtype) for x in arguments))


@pytest.fixture
def eager_context(context):
    """With these costs "auto" uses both sides, even on arrays this small."""
    costs = Costs(
        cpu_rate=1e8, cpu_overhead=0, launch_overhead=2e-6, copy_overhead=3e-5, stage_overhead=0
    )
    gpu = replace(context.device.gpu, modelled=True)  # So it measures nothing.
    context.machine = replace(context.tuning.machine(gpu), costs=costs, depth=2)
    return context


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("batch", range(2))
def test_results_equal_numpy_and_crossings_are_as_predicted(batch, strategy, eager_context):
    for seed in range(30 * batch, 30 * batch + 30):
        run, plan = run_checked(seed, strategy, eager_context)
        assert Counter(run.crossings) == Counter(plan.crossings), seed
        assert run.plan.placement == plan.placement, seed


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_wrong_guesses_are_planned_again(strategy, eager_context):
    replanned = 0
    for seed in range(1000, 1040):
        run, plan = run_checked(seed, strategy, eager_context, surprises=True)
        replanned += str(run.plan) != str(plan)
    assert replanned > 8


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
def test_no_value_crosses_twice_in_one_direction(strategy):
    for seed in range(150):
        dag, _, arguments = random_dag(seed)
        plan = rs.pipeline(dag, strategy=strategy, device="simulated", chunk_bytes=200).plan(
            *arguments
        )
        stages = plan._schedule.stages
        for transfers in ([s.uploads for s in stages], [s.downloads for s in stages]):
            values = [transfer.access.value.id for each in transfers for transfer in each]
            assert len(values) == len(set(values)), (seed, moved(plan.crossings))
        assert plan.crossings.count <= plan.naive_crossings.count, seed


def test_plans_do_not_depend_on_the_hash_seed():
    code = """if True:
        import residency as rs
        from tests.random_dags import random_dag
        for seed in range(12):
            dag, _, arguments = random_dag(seed)
            specs = [rs.Spec([200 * n for n in x.shape], x.dtype) for x in arguments]
            for strategy in ("auto", "streamed"):
                print(rs.pipeline(dag, strategy=strategy, device="cuda").plan(*specs))
    """
    first, second = (python("-c", code, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second and "crossings" in first
