"""A cluster's plan, and the choice of cards, for workers that exist only on paper."""

from types import SimpleNamespace

import pytest

import residency as rs
from residency.core.costs import Gpu
from residency.core.units import GIB
from residency.devices import discovery
from residency.devices.discovery import Driver
from residency.distributed import gpu_assignment as assignments
from residency.distributed.cluster import WorkerPool
from residency.distributed.forecasts import plan_on_cluster
from residency.distributed.gpu_assignment import GpuAssignment, assigned, offer
from residency.planner.partitioning import partition
from residency.planner.request import Request
from residency.planner.slabs import Resources
from residency.runtime.device_context import Tuning
from tests.helpers import along_columns, along_rows, double, moved, negate_on_cpu, python
from tests.random_chains import padded_sum

CARD = Gpu("a card", 80 * GIB)
smooth = rs.kernel(lambda x: padded_sum(x, 0, 2, 2, "edge"), split=0, halo=2, returns=lambda x: x)


def planned(fn, gibibytes, workers, memory=None, **options):
    pool = WorkerPool(
        Tuning().machine(CARD),
        {str(n): GpuAssignment("cuda:0", CARD, None, memory) for n in range(workers)},
    )
    pipeline = rs.pipeline(fn, strategy="streamed", device="cuda", **options)
    call = pipeline._call("plan", (x := rs.Spec((gibibytes * 2**14, 2**14), "f4"),), {})
    return plan_on_cluster(call, call.trace(fresh=True), pool), pipeline.plan(x)


def centred(x):
    y = smooth(double(x))
    return smooth(y - y.mean())


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize(
    "fn", [double, smooth, centred, lambda x: negate_on_cpu(x - x[0]) / x.max()]
)
def test_link_bytes_stay_close_to_the_local_plans(fn, workers):
    plan, local = planned(fn, 2, workers)
    assert 4 * GIB <= plan.crossings.nbytes < 1.01 * local.crossings.nbytes


def test_one_worker_has_just_the_local_plan():
    plan, local = planned(lambda x: along_columns(along_rows(centred(x))), 2, 1)
    assert list(plan.crossings) == list(local.crossings) and plan.placement == local.placement


def test_slabs_do_not_grow_in_number_with_the_data():
    counts = [planned(double, size, 4)[0]._phases[0].slabs for size in (1, 8, 32, 1024)]
    assert counts == [4, 8, 32, 32]


def test_a_slab_in_host_memory_fits_its_worker():
    plan, _ = planned(double, 64, 2, memory=8 * GIB)
    assert plan._phases[0].slabs == 64


def test_a_loop_without_room_spills_instead_of_starting_over_each_turn():
    def loop(x):
        for _ in range(12):
            x = double(x) - x.mean()
        return x

    roomy, cramped = (planned(loop, 4, 2, memory_limit=limit)[0] for limit in (None, "1GiB"))
    assert roomy.crossings.nbytes < 8.01 * GIB
    assert max(len(phase.parts) for phase in cramped._phases) <= 7


def test_distant_windows_are_read_apart():
    plan, _ = planned(lambda x: x[: 2**16] + x[2**16 :], 8, 4)
    assert moved(plan.crossings)[:2] == [("up", "x")] * 2 and plan.crossings.bytes_up == 8 * GIB


def test_the_printed_plan_has_the_phases():
    text = str(planned(lambda x: along_columns(centred(x)), 8, 4)[0])
    assert "with 4 workers" in text and "8 × axis 0, halos, merged" in text and "8 × axis 1" in text


def test_a_phase_that_only_begins_a_step_says_so():
    lines = str(planned(lambda x: x - x.mean(), 8, 4)[0]).splitlines()
    first, second = (line for line in lines if "× axis" in line)
    assert "part of x - mean(x)" in first and "x - mean(x)" in second and "part" not in second


@pytest.fixture
def offered(monkeypatch):
    """What a worker says on a machine with four cards."""
    monkeypatch.setattr(discovery, "_fastest_first", list)
    monkeypatch.setattr(discovery, "_has_cupy", lambda: True)

    def ask(visible=None, host="a", used=(), cards=range(4), **resources):
        gpus = tuple(Gpu(f"card {n}", 80 * GIB) for n in cards)
        driver = Driver(13, gpus, uuids=tuple(f"GPU-{n}abc-def" for n in cards))
        monkeypatch.setattr(discovery, "find_driver", lambda: driver)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(assignments.socket, "gethostname", lambda: host)
        monkeypatch.setattr(assignments, "_last_used", list(used))
        state, memory = (
            SimpleNamespace(total_resources=resources, nthreads=1),
            SimpleNamespace(memory_limit=GIB),
        )
        return offer(False, SimpleNamespace(state=state, memory_manager=memory))

    return ask


def chosen(*offers):
    found = assigned({str(number): each for number, each in enumerate(offers)}).values()
    return [
        assignment.gpu and (assignment.device, assignment.gpu.name, assignment.share)
        for assignment in found
    ]


def test_dask_cudas_workers_keep_their_first_card(offered):
    found = chosen(*map(offered, ["2,3,0,1", "0,1,2,3", "3,0,1,2", "1,2,3,0"]))
    assert found == [("cuda:0", f"card {n}", None) for n in (2, 0, 3, 1)]


def test_plain_workers_spread_over_each_machines_cards(offered):
    found = chosen(offered(), offered(used=["cuda:0"]), offered(), offered(host="b"))
    assert [device for device, *_ in found] == ["cuda:1", "cuda:0", "cuda:2", "cuda:0"]


def test_workers_share_a_card_or_have_none(offered):
    half = ("cuda:0", "card 1", 32 * GIB)
    assert chosen(offered("1"), offered("1"), offered(""), offered(GPU=0)) == [
        half,
        half,
        None,
        None,
    ]
    assert "CUDA_VISIBLE_DEVICES=''" in offered("").missing


def test_cards_are_told_apart_by_their_uuids(offered):
    jobs = chosen(*(offered("0", cards=[n]) for n in range(8)))
    assert jobs == [("cuda:0", f"card {n}", None) for n in range(8)]
    names = ["GPU-2abc-def", "GPU-2a", "2", "2,0"]
    assert (
        chosen(*map(offered, names[:3]), offered("GPU-2abc-def"))
        == [("cuda:0", "card 2", 16 * GIB)] * 4
    )
    assert chosen(offered(names[0]), offered(names[3]))[1] == ("cuda:1", "card 0", None)


def test_a_local_call_imports_neither_distributed_nor_dask_arrays():
    code = """if True:
        import sys, numpy, residency
        residency.pipeline(lambda x: x - x.mean())(numpy.ones(9))
        print(sorted({"distributed", "dask.array", "cupy"} & set(sys.modules)))
    """
    assert python("-c", code).strip() == "[]"


def test_what_waits_on_the_cpu_for_a_reduction_counts_toward_a_workers_memory():
    resources, request = (
        Resources(2, largest_slab=GIB, filed={(-1, 0), (2, 0)}),
        Request(Tuning().machine(None), "cpu"),
    )
    call = rs.pipeline(lambda x: (y := double(x)) - y.max())._call("", (rs.Spec(2**32, "f4"),), {})
    graph = call.trace(fresh=True).graph()
    phases = partition(graph, dict.fromkeys(range(3), "cpu"), request, resources)
    assert [phase.slabs for phase in phases] == [16, 16]


@pytest.mark.parametrize(("gibibytes", "slots"), [(0.5, 2), (2, 4), (64, 14)])
def test_pinned_memory_follows_the_workers_limit(gibibytes, slots, monkeypatch):
    monkeypatch.setattr(assignments, "open_context", lambda device, tuning: tuning)
    tuning = GpuAssignment("simulated", memory=int(gibibytes * GIB)).context()
    assert tuning.slots == slots and tuning.pool_bytes <= gibibytes * GIB / 8
