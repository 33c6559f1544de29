"""The strategy "unified", against the simulated device's model of pages."""

import dask.array
import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.core.copies import CopyLog, copy_log
from residency.core.costs import Costs
from residency.core.units import MIB
from residency.devices import cuda_managed
from residency.devices.simulated import SimulatedDevice
from residency.devices.simulated.pages import PAGE_BYTES, Pages
from residency.report.findings import findings
from residency.runtime.device_context import DeviceContext
from residency.runtime.threads import CancelScope
from tests.helpers import add_one, assert_same, check, double, negate_on_cpu, numbers
from tests.stored import in_zarr

X = numbers(512, 512)
PAGES = X.nbytes // PAGE_BYTES
REAL = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.managed])


@pytest.fixture(params=["simulated", pytest.param("pinned", marks=pytest.mark.gpu), REAL])
def unified(request, monkeypatch):
    """With "pinned", memory that both sides also address stands in, and hints go nowhere."""
    if request.param == "pinned":
        import cupy

        class Unheard:
            advise = prefetch = staticmethod(lambda *_: None)
            kind_of = staticmethod(lambda at: real.kind_of(at).replace("pinned", "managed"))

        def allocate(self, size):
            memory = cupy.cuda.alloc_pinned_memory(max(size, 1))
            kept.append(memory)  # Its pool knows nothing of streams.
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, size, memory, 0), 0)

        real, kept = cuda_managed.driver(), []
        monkeypatch.setattr(cuda_managed, "driver", lambda: Unheard)
        monkeypatch.setattr(cuda_managed.CudaManaged, "allocate", allocate)
    return {"strategy": "unified", "device": request.param.replace("pinned", "cuda")}


def both_sides(x, row):
    y = add_one(x * row)
    return double(negate_on_cpu(y)) + y - y.max(), y[:0], x.T


@pytest.mark.parametrize("prefetch", [True, False])
def test_results_and_crossings_are_the_resident_plans(unified, prefetch):
    run = check(both_sides, X, X[0].astype(">f4"), prefetch=prefetch, **unified)
    resident = rs.pipeline(both_sides, device="simulated", strategy="resident").plan(X, X[0])
    assert [(c.value, c.nbytes) for c in run.crossings] == [
        (c.value, c.nbytes) for c in resident.crossings
    ]


def test_guesses_files_and_arrays_that_are_on_the_device(unified, tmp_path):
    select = rs.kernel(lambda x: x[x > 4])
    source, sink = (in_zarr(each, tmp_path, chunks=(100, 100)) for each in (X, 0 * X))
    rs.pipeline(double, **unified).run(source, out=sink)
    assert_same(sink[...], 2 * X)
    there = rs.pipeline(double, device=unified["device"], strategy="resident", output="device")(X)
    assert_same(
        rs.pipeline(lambda x: (x, select(x) + 1), **unified)(there), (2 * X, 2 * X[X > 2] + 1)
    )
    assert_same(rs.pipeline(double, output="device", **unified)(X).get(), 2 * X)


def test_pages_fault_on_demand_and_not_after_a_prefetch():
    pipeline = chain5.options(strategy="unified", device="simulated", audit=True)
    demand, ahead = (pipeline.options(prefetch=each).run(X) for each in (False, True))
    for run, faults in ((demand, (2 * PAGES, 2 * PAGES)), (ahead, (PAGES, 0))):
        paging = run.audit.paging
        assert (paging.cpu_faults, paging.gpu_faults) == faults
        assert paging.bytes_up == paging.bytes_down == X.nbytes and not paging.is_thrashing
        assert not run.audit.copies and "Managed memory (modelled)" in str(run)
    assert pipeline.options(strategy="resident").run(X).seconds < ahead.seconds < demand.seconds


@pytest.mark.parametrize("prefetch", [True, False])
def test_advice_spares_what_both_sides_read_a_second_trip(prefetch):
    def work(x):
        y = add_one(x)
        return negate_on_cpu(y) * y

    run = rs.pipeline(
        work, strategy="unified", device="simulated", audit=True, prefetch=prefetch
    ).run(X)
    assert run.audit.paging.bytes_up == (2 if prefetch else 3) * X.nbytes


def test_the_plan_gives_each_hint_with_its_reason():
    def work(x, row):
        y = add_one(z := double(x * row))
        return negate_on_cpu(y) * y + z

    pipeline = rs.pipeline(work, strategy="unified", device="simulated")
    text = " ".join(str(pipeline.plan(X, X[0])).split())
    assert "row: preferred on the CPU and accessed by the GPU, because it is small" in text
    assert "x, negate_on_cpu: read-mostly and prefetched to the GPU" in text
    assert "add_one: read-mostly and prefetched to the CPU, because both sides read it" in text
    assert "double: preferred on the GPU" in text
    assert "move on demand" in str(pipeline.options(prefetch=False).plan(X, X[0]))


@pytest.mark.parametrize(
    ("advice", "gpu_writes", "moved", "thrashes"),
    [
        ((), False, 7, True),
        (("read-mostly",), False, 1, False),
        (("read-mostly",), True, 4, False),
        (("preferred on the CPU", "accessed by the GPU"), False, 0, False),
    ],
)
def test_the_model_when_the_sides_take_turns(advice, gpu_writes, moved, thrashes):
    pages, array, log, scope = (
        Pages(Costs()),
        np.zeros(3 * PAGE_BYTES, "u1"),
        CopyLog(),
        CancelScope(),
    )
    pages.add(array)
    scope.set(copy_log, log)
    for each in advice:
        pages.advise(array, each)
    for side in ["cpu", "gpu"] * 4:
        scope.call(
            lambda s=side: pages.touch(array[: PAGE_BYTES + 1], s, writes=gpu_writes and s == "gpu")
        )
    migrated = sum(event.amount for event in log.page_events if event.kind in ("up", "down"))
    assert migrated == moved * 2 * PAGE_BYTES
    assert bool(findings([], log.page_events)) == thrashes


def test_it_never_asks_for_more_than_is_free():
    device = SimulatedDevice(capacity=4 * MIB)
    options = {"strategy": "unified", "device": DeviceContext(device)}
    assert_same(rs.pipeline(double, **options)(X), 2 * X)
    others = device.empty(rs.Spec(5 * MIB // 2, "u1"))
    with pytest.raises(rs.PlanError, match=r"needs 2.0 MiB.*1.5 MiB to spare"):
        rs.pipeline(double, **options)(X)
    assert device.memory.used == others.nbytes


def test_a_kernel_cannot_ask_for_more_either(unified, monkeypatch):
    from residency.runtime.registry import open_context

    device = open_context(unified["device"].replace("cuda", "cuda:0")).device
    monkeypatch.setattr(device.managed, "free_bytes", lambda: 3 * MIB)
    greedy = rs.kernel(lambda x: np.tile(x, 8)[:, :512].copy(), split=False)
    with pytest.raises(rs.OutOfMemoryError, match=r"of its 3\.0 MiB"):
        rs.pipeline(greedy, **unified)(X)


def test_only_a_pipeline_that_asks_for_it_compares_it(monkeypatch):
    pipeline = chain5.options(device="simulated")
    table = pipeline.options(strategy="unified").compare(X)
    assert list(table)[-2:] == ["unified", "unified, on demand"]
    assert table["unified"].seconds < table["unified, on demand"].seconds
    monkeypatch.setattr(Pages, "add", lambda *_: pytest.fail("Managed memory was allocated."))
    assert len(pipeline.compare(X)) == 5
    asked = pipeline.options(strategy="unified")
    asked.verify(X[:40, :40])
    asked.breakeven(X, sizes=["4KiB"])


def test_slabs_are_refused():
    with pytest.raises(rs.OptionError, match="needs one device"):
        chain5.options(strategy="unified", device="simulated")(dask.array.from_array(X))


@pytest.mark.gpu
def test_the_driver_has_the_calls_and_refuses_other_memory():
    import cupy

    driver, ordinary = cuda_managed.driver(), cupy.zeros(1024)
    assert [driver.kind_of(at) for at in (ordinary.data.ptr, X.ctypes.data)] == [
        "device",
        "pageable",
    ]
    for call, argument in ((driver.advise, 1), (driver.prefetch, 0)):
        with pytest.raises(rs.DeviceError, match="with error 1\\."):
            call(ordinary.data.ptr, ordinary.nbytes, argument, 0)


@pytest.mark.gpu
@pytest.mark.managed
def test_an_audit_sees_the_pages_of_a_real_run(tmp_path):
    import json

    from tests.helpers import python

    script = tmp_path / "paged.py"
    script.write_text(
        "import numpy, residency\n"
        "options = {'strategy': 'unified', 'device': 'cuda', 'prefetch': False}\n"
        "residency.pipeline(lambda x: x + 1, **options)(numpy.ones(2**22))\n"
    )
    paging = json.loads(python("-m", "residency", "audit", "--json", script))["paging"]
    assert paging["gpu_faults"] and paging["cpu_faults"]
    assert min(paging["bytes_up"], paging["bytes_down"]) >= 2**25
