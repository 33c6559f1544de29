"""Arrays that are on the device before a call, or stay there after it."""

import numpy as np
import pytest

import residency as rs
from residency.devices.cuda import CudaDevice
from residency.devices.simulated import SimulatedDevice
from tests.helpers import (
    STRATEGIES,
    add_one,
    along_columns,
    assert_same,
    double,
    moved,
    negate_on_cpu,
    numbers,
)


def put(x, device):
    return rs.pipeline(lambda x: x, device=device, output="device")(x)


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
@pytest.mark.parametrize("chunk_bytes", [None, 64])
def test_calls_in_a_row_cross_only_at_the_ends(strategy, chunk_bytes, device):
    step = rs.pipeline(lambda x: along_columns(add_one(x)) - x.max())
    staying = step.options(strategy=strategy, device=device, chunk_bytes=chunk_bytes)
    x = numbers(9, 7, dtype="i8")
    first = staying.options(output="device").run(x)
    second = staying.options(output="device").run(first.result)
    third = staying.run(second.result)
    assert [run.crossings.count for run in (first, second, third)] == [1, 0, 1]
    assert [run.plan.crossings.count for run in (first, second, third)] == [1, 0, 1]
    assert_same(third.result, step(step(step(x))))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("output", ["host", "device"])
def test_every_mixture_of_sides(strategy, output, device):
    def work(there, here):
        y = double(there) + here
        return {"y": y, "cpu": negate_on_cpu(y), "same": there, "twice": y, "sum": here.sum()}

    x, h = numbers(6, 5), numbers(5, seed=1)
    given = put(x, device)
    run = rs.pipeline(work, strategy=strategy, output=output, chunk_bytes=40).run(given, h)
    assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    assert ("up", "there") not in moved(run.crossings)
    result = run.result
    if output == "device":
        result["same"] += 100
        result["twice"] += 100
        result = {name: array.get() for name, array in result.items()}
        result["same"] -= 100
        result["twice"] -= 100
    assert_same(result, work(x, h))
    assert_same(given.get(), x)


@pytest.mark.parametrize("chunk_bytes", [None, 16])
def test_a_strided_input_reaches_kernels_contiguous_and_unchanged(chunk_bytes, device):
    @rs.kernel(split=0, mutates="x")
    def bump(x, y):
        assert x.flags.c_contiguous and y.flags.c_contiguous
        x += y
        return x

    x = numbers(6, 8)
    view = put(x, device).T[::2]
    pipeline = rs.pipeline(lambda x: (bump(x, x), x * 3, x), strategy="streamed")
    found = pipeline.options(chunk_bytes=chunk_bytes)(view)
    assert_same(found, (2 * x.T[::2], 3 * x.T[::2], x.T[::2]))
    assert_same(view.get(), x.T[::2])


def test_the_callers_arrays_do_not_count_towards_the_limit_and_results_do(device):
    x = put(numbers(2**18), device)
    options = {"strategy": "streamed", "memory_limit": "256KiB"}
    run = rs.pipeline(lambda x: x - x.max(), **options).run(x)
    assert run.crossings.uploads == 0 and run.peak_device_bytes <= 2**18
    assert_same(run.result, numbers(2**18) - 8)
    with pytest.raises(rs.PlanError, match="memory_limit"):
        rs.pipeline(add_one, **options, output="device")(x)


def test_a_device_array_in_a_closure_is_read_as_it_was(device):
    offset = put(np.ones(3), device)

    def work(x):
        first = x + offset
        offset[...] = 5
        return first + offset

    run = rs.pipeline(work, strategy="streamed").run(np.zeros(3))
    assert run.result.tolist() == [6] * 3 and run.crossings.uploads == 1


def test_unknown_results_and_the_other_methods(device):
    head = rs.kernel(lambda x: x[:2])
    pipeline = rs.pipeline(lambda x: add_one(head(x)), strategy="streamed", output="device")
    x = put(numbers(5), device)
    assert_same(pipeline(x).get(), numbers(5)[:2] + 1)
    assert pipeline.plan(x).crossings.count == 0
    assert pipeline.compare(x)["resident"].crossings.count == 0
    with pytest.raises(rs.VerificationError):
        rs.pipeline(rs.kernel(np.cumsum, split=0)).verify(x)


@pytest.fixture
def writable(monkeypatch):
    """The simulated device guards arrays as CUDA's does, which has no read-only ones."""
    monkeypatch.setattr(SimulatedDevice, "guarded", CudaDevice.guarded)


def test_a_write_that_no_sample_shows_does_not_reach_the_callers_array(device, writable):
    @rs.kernel(split=True)
    def mend(x):
        if np.isnan(x).any():
            x[np.isnan(x)] = 0
        return x * 2

    x = put(np.array([1, np.nan]), device)
    for strategy in ("auto", "resident"):
        assert rs.pipeline(mend, strategy=strategy)(x).tolist() == [2, 0] and np.isnan(x.get()[1])


def test_nor_does_one_to_an_array_that_is_never_cut(device, writable):
    @rs.kernel(split=0, whole="gains")
    def scaled(x, gains):
        if np.isnan(gains).any():
            gains[np.isnan(gains)] = 1
        return x * gains

    x, gains = numbers(64, 2), put(np.array([2, np.nan], "f4"), device)
    found = rs.pipeline(scaled, strategy="streamed", chunk_bytes=128)(x, gains)
    assert found.tolist() == (x * [2, 1]).tolist() and np.isnan(gains.get()[1])


def test_what_cannot_be_is_refused():
    x = put(numbers(3), "simulated")
    with pytest.raises(rs.InputError, match="device='simulated'"):
        rs.pipeline(add_one, device="cuda")(x)
    with pytest.raises(rs.PlanError, match='output="host"'):
        put(np.ones(2, np.longdouble), "simulated")
    with pytest.raises(rs.OptionError, match="Choose from: host, device"):
        rs.pipeline(add_one, output="gpu")


SLOWLY = "long long start = clock64(); while (clock64() - start < 200000000); y = 5;"


@pytest.mark.gpu
def test_an_input_that_the_callers_stream_is_still_writing():
    cp = pytest.importorskip("cupy")
    late, x = cp.ElementwiseKernel("", "float32 y", SLOWLY, "late"), cp.zeros(9, np.float32)
    pipeline = rs.pipeline(add_one, output="device")
    pipeline(x)
    with cp.cuda.Stream(non_blocking=True):
        late(x)
        assert pipeline(x).get().tolist() == [6] * 9


@pytest.mark.gpu
def test_torch_tensors_go_in_and_come_out_through_dlpack():
    torch = pytest.importorskip("torch")
    pipeline, x = rs.pipeline(add_one, output="device"), torch.zeros(9, device="cuda")
    pipeline(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(5)
        run = pipeline.run(x)
    assert run.crossings.count == 0 and torch.from_dlpack(run.result).tolist() == [6] * 9
    for refused in (x.clone().requires_grad_(), x.bfloat16(), x.cpu()):
        with pytest.raises(rs.InputError, match=r"^x "):
            pipeline(refused)
