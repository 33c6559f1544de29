"""What only a real GPU can show, at sizes where a missing wait would corrupt the result."""

from types import SimpleNamespace

import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.devices.cuda import CudaDevice
from residency.devices.discovery import find_gpu
from residency.devices.protocol import Meter
from tests.helpers import add_one, along_columns, along_rows, assert_same, check, notes, numbers

pytestmark = pytest.mark.gpu
STREAMED = {"strategy": "streamed", "device": "cuda"}


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


def test_the_driver_and_cuda_name_the_same_card(cp):
    properties = cp.cuda.runtime.getDeviceProperties(0)
    assert find_gpu(0).name == properties["name"].decode()
    assert find_gpu(0).memory == pytest.approx(properties["totalGlobalMem"], rel=0.05)


def test_a_pool_behind_a_plain_function_counts_as_room(cp):
    pool, device = cp.cuda.MemoryPool(), CudaDevice(0)
    pool.set_limit(2**28)
    pool.malloc(2**28)
    device._runtime = SimpleNamespace(memGetInfo=lambda: (2**20, 2**36))
    with cp.cuda.using_allocator(lambda size: pool.malloc(size)):
        assert device.spare_bytes(2**27) >= 2**27
        assert 2**27 < device.spare_bytes(2**30) <= 2**28


def test_in_a_run_the_room_is_found_without_allocating(cp):
    device, asked = CudaDevice(0), []

    class Pool(cp.cuda.MemoryPool):
        def malloc(self, size):
            asked.append(size)
            raise MemoryError

    with cp.cuda.using_allocator(Pool().malloc), device.session(Meter()).visiting():
        assert 0 < device.spare_bytes(2**60) < device.gpu.memory
    assert not asked


def test_a_pool_frees_its_cache_only_for_a_library_that_needs_it(cp):
    pool, device = cp.cuda.MemoryPool(), CudaDevice(0)
    pool.malloc(2**26)
    device._runtime = SimpleNamespace(memGetInfo=lambda: (2**27 - pool.total_bytes(), 2**36))
    with cp.cuda.using_allocator(pool.malloc):
        assert [device.make_room(wanted) for wanted in (2**26, 2**28)] == [2**26, 2**27]


def test_a_large_call_uses_the_gpu_by_default():
    x = np.random.default_rng(0).random(2**26 + 17, dtype=np.float32)
    run = chain5.run(x)
    assert (run.crossings.count, run.modelled) == (2, False)
    np.testing.assert_allclose(run.result, chain5.__wrapped__(x), atol=1e-5)


@pytest.mark.parametrize("strategy", ["naive", "resident", "streamed"])
def test_large_strided_and_kept_values(strategy):
    x = numbers(4099, 8191, dtype=np.int64)
    check(lambda x: along_columns(along_rows(x)) - x, x.T, strategy=strategy, device="cuda")


def test_a_raw_kernel_sees_contiguous_data(cp):
    source = """extern "C" __global__ void shift(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i] + 0.5f;
    }"""

    @rs.kernel(split=True)
    def shift(x):
        return x + 0.5

    @shift.gpu
    def _(x):
        y = cp.empty_like(x)
        cp.RawKernel(source, "shift")((-(-x.size // 128),), (128,), (x, y, np.int32(x.size)))
        return y

    x = np.arange(10, dtype=np.float32).reshape(2, 5)[:, :4]
    assert check(shift, x, **STREAMED).result.flat[6] == 7.5


def test_a_slow_kernel_does_not_lose_its_chunk(cp):
    body = "long long start = clock64(); while (clock64() - start < 200000); y = x;"
    slow = rs.kernel(cp.ElementwiseKernel("T x", "T y", body, "slow"), split=True, where="gpu")
    x = np.repeat(np.arange(40, dtype=np.float32), 2**20)
    assert_same(rs.pipeline(slow, **STREAMED, chunk_bytes="4MiB")(x), x)


def test_ffts_on_many_chunks_equal_one_stream_every_time(cp):
    spectrum = rs.kernel(lambda x: np.fft.rfft(x, axis=1), split=0)
    x = numbers(64 * 256, 1024)
    expected = np.concatenate([spectrum(cp.asarray(part)).get() for part in np.split(x, 64)])
    for _ in range(5):
        assert_same(rs.pipeline(spectrum, **STREAMED, chunk_bytes="1MiB")(x), expected)


def test_a_kernel_that_synchronizes_is_right():
    blocking = rs.kernel(lambda x: x + 0 * float(x.max()) + 0 * x[x > 4].size, split=True)
    check(blocking, numbers(2**24), **STREAMED)


def test_a_pinned_array_from_cupy_is_an_input():
    pinned = pytest.importorskip("cupyx").empty_pinned(2**23, np.float32)
    pinned[:] = numbers(2**23)
    check(add_one, pinned, **STREAMED)


def test_the_callers_allocator_is_used_and_left_flat(cp):
    pool, x = cp.cuda.MemoryPool(), numbers(2**22)
    pipeline = rs.pipeline(add_one, **STREAMED)
    with cp.cuda.using_allocator(pool.malloc):
        pipeline(x)
        reserved = pool.total_bytes()
        for _ in range(100):
            pipeline(x)
    assert pool.total_bytes() == reserved > 0 and pool.used_bytes() == 0


def test_a_run_follows_the_callers_stream(cp):
    body = "long long start = clock64(); while (clock64() - start < 200000000); y = 5;"
    late = cp.ElementwiseKernel("", "float32 y", body, "late")
    offset = cp.zeros((), np.float32)
    shifted = rs.kernel(lambda x: x + offset, split=True, where="gpu", returns=lambda x: x)
    pipeline = rs.pipeline(shifted, **STREAMED)
    pipeline(numbers(9))
    with cp.cuda.Stream(non_blocking=True):
        late(offset)
        assert_same(pipeline(numbers(9)), numbers(9) + 5)


def test_sampling_on_the_gpu_catches_a_write_to_an_input():
    bump = rs.kernel(lambda x: np.add(x, 1, out=x), split=True, where="gpu")
    with pytest.raises(rs.KernelError, match="wrote to an input"):
        rs.pipeline(bump, **STREAMED)(numbers(9))


def test_a_write_reaches_neither_a_views_owner_nor_the_next_chunk():
    view = rs.kernel(lambda x: x.reshape(x.shape), split=True)
    bump = rs.kernel(lambda x: np.add(x, 1, out=x), split=True, returns=lambda x: x)
    work = rs.pipeline(lambda x: bump(view(x)) * x, **STREAMED)
    assert work(np.full(4, 3.0)).tolist() == [12] * 4

    @rs.kernel(split=0, whole="gain", returns=lambda x: x)
    def amplify(x, gain):
        gain *= 2
        return x * gain

    assert (
        rs.pipeline(amplify, **STREAMED, chunk_bytes=8)(np.ones(4), np.ones(1)).tolist() == [2] * 4
    )


def test_running_out_of_memory_names_the_kernel_and_recovers(cp):
    greedy = rs.kernel(lambda x: x + cp.empty(2**40, np.uint8)[0])
    with pytest.raises(MemoryError) as caught:
        rs.pipeline(greedy, **STREAMED)(numbers(9))
    assert "kernel lambda" in notes(caught.value)
    check(add_one, numbers(9), **STREAMED)
