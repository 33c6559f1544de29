"""Finding a GPU, and doing without one."""

import logging
import time

import pytest

import residency as rs
from residency.core.costs import Gpu, Timing
from residency.devices import discovery
from residency.devices.discovery import Driver
from residency.measure import autotuner
from residency.planner import estimates
from residency.runtime import registry
from residency.runtime.device_context import COSTS
from tests.helpers import STRATEGIES, add_one, assert_same, check, numbers, python

CARDS = (Gpu("first", 2**34), Gpu("second", 2**35))


@pytest.fixture
def machine(monkeypatch):
    """Pretends that this machine has the given driver, and CuPy or not."""

    def pretend(driver, cupy):
        monkeypatch.setattr(discovery, "find_driver", lambda: driver)
        monkeypatch.setattr(discovery, "_has_cupy", lambda: cupy)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(registry, "_registries", [registry._Registry()])
    return pretend


@pytest.mark.parametrize(
    ("driver", "cupy", "device", "message"),
    [
        (None, True, "cuda", "No NVIDIA driver.*nvidia-smi"),
        (None, False, "cuda", "No NVIDIA driver.*CuPy is not installed"),
        (Driver(12, CARDS), False, "cuda", r'pip install "cupy-cuda12x\[ctk\]"'),
        (Driver(13, CARDS), False, "cuda", r'pip install "cupy-cuda13x\[ctk\]"'),
        (Driver(13, CARDS), True, "cuda:2", 'no GPU 2.*"cuda:0" to "cuda:1"'),
    ],
)
def test_asking_for_cuda_says_what_is_missing(driver, cupy, device, message, machine):
    machine(driver, cupy)
    with pytest.raises(rs.DeviceError, match=message):
        rs.pipeline(add_one, device=device)(numbers(3))


@pytest.mark.parametrize(
    ("setting", "name"), [("1,0", "second"), ("0", "first"), ("", None), ("-1", None)]
)
def test_cuda_visible_devices_is_respected(setting, name, machine, monkeypatch):
    machine(Driver(13, CARDS), True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert getattr(discovery.find_gpu(0), "name", None) == name


@pytest.mark.parametrize(
    ("order", "cudas", "name"),
    [
        ("", "GPU-b GPU-a", "second"),
        ("", "GPU-a GPU-b", "first"),
        ("", "", "second"),
        ("PCI_BUS_ID", "GPU-b GPU-a", "first"),
    ],
)
def test_unequal_cards_are_numbered_as_cuda_numbers_them(order, cudas, name, machine, monkeypatch):
    machine(Driver(13, CARDS, uuids=("GPU-a", "GPU-b")), True)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order or "FASTEST_FIRST")
    monkeypatch.setattr(discovery, "_fastest_first", cudas.split)
    assert discovery.find_gpu(0).name == name


@pytest.mark.gpu
def test_nvml_and_cuda_give_the_same_uuids():
    assert set(discovery._fastest_first()) == set(discovery.find_driver().uuids) != {""}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_without_a_gpu_auto_is_the_cpu_alone(strategy, machine):
    machine(None, False)
    run = check(add_one, numbers(99), strategy=strategy, chunk_bytes=64)
    assert run.plan.placement == {"add_one": "cpu"} and not run.modelled


def test_without_a_gpu_compare_is_simulated(machine):
    machine(None, False)
    table = rs.pipeline(add_one).compare(numbers(99))
    assert table.modelled and table["naive"].crossings.count == 2


def test_without_a_gpu_a_gpu_only_kernel_is_an_error(machine):
    machine(None, False)
    with pytest.raises(rs.DeviceError, match=r"(?s)runs only on the GPU.*No NVIDIA driver"):
        rs.pipeline(rs.kernel(abs, split=True, where="gpu"))(numbers(3))


def test_auto_warns_once_and_goes_on_if_the_gpu_will_not_start(machine, monkeypatch, caplog):
    def broken(index):
        raise rs.DeviceError("the driver is too old")

    machine(Driver(13, CARDS), True)
    monkeypatch.setattr(registry, "CudaDevice", broken)
    pipeline = rs.pipeline(add_one, strategy="streamed")
    with pytest.raises(rs.DeviceError, match="too old"):
        pipeline.options(device="cuda")(numbers(3))
    with caplog.at_level(logging.WARNING, logger="residency"):
        for _ in range(2):
            assert_same(pipeline(numbers(3)), numbers(3) + 1)
    assert caplog.messages == ["Running on the CPU. the driver is too old"]


def test_importing_planning_and_small_calls_load_neither_cupy_nor_distributed():
    code = """if True:
        import sys, numpy as np, residency as rs
        on_gpu = rs.kernel(lambda x: x + 1, split=True, where="gpu")
        plan = rs.pipeline(on_gpu, device="cuda").plan(rs.Spec(2**30, "f4"))
        rs.pipeline(lambda x: x + 1)(np.ones(9))
        print(plan.crossings.count, {"cupy", "distributed"} & set(sys.modules))
    """
    assert python("-c", code).strip() == "2 set()"


@pytest.mark.parametrize(("estimated", "timed", "asks"), [(3, 0.1, 0), (3, 2, 1), (30, 0.1, 1)])
def test_a_call_that_may_be_brief_is_timed_before_the_driver_is_asked(
    estimated, timed, asks, monkeypatch
):
    def figures(operations, trace):
        return {(op.id, "cpu"): Timing(0.0, timed) for op in operations}

    asked = set()
    monkeypatch.setattr(registry, "is_slow_to_ask", lambda: True)
    monkeypatch.setattr(registry, "is_ready", lambda option: False)
    monkeypatch.setattr(registry, "_registries", [registry._Registry()])
    monkeypatch.setattr(registry, "find_gpu", lambda index: asked.add(index) or "There is none.")
    monkeypatch.setattr(autotuner, "_first_call", time.monotonic)
    monkeypatch.setattr(autotuner, "time_on_cpu", figures)
    monkeypatch.setattr(estimates, "_nbytes", lambda op: estimated * COSTS.cpu_rate)
    assert_same(rs.pipeline(lambda x: -x)(x := numbers(estimated, 1 + asks)), -x)
    assert len(asked) == asks


def test_only_a_processs_first_brief_calls_do_without_asking_the_driver():
    code = """if True:
        import time, numpy as np, residency as rs
        from residency.devices import discovery

        asked = []
        discovery._has_driver = discovery._has_cupy = lambda: True
        discovery.find_driver = lambda: asked.append(1)

        def asks(work, **options):
            asked.clear()
            assert rs.pipeline(work, **options)(np.ones(9)).sum() == 18
            return bool(asked)

        opaque = rs.kernel(lambda x: x + x[::-1], split=False)
        found = [asks(lambda x: x * 2), asks(opaque), asks(opaque, strategy="cpu")]
        time.sleep(0.8)
        print(*found, asks(lambda x: x * 2))
    """
    assert python("-c", code).split() == ["False", "True", "False", "True"]
