"""The examples and CuPy's own kernels, through worker processes on a real GPU."""

import numpy as np
import pytest

import residency as rs
from tests.clusters import device_bytes, started
from tests.helpers import assert_same, numbers
from tests.test_examples import EXAMPLES, load

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["one worker", "two on one card", "LocalCUDACluster"])
def workers(request):
    if request.param == "LocalCUDACluster":
        cluster = started(1, pytest.importorskip("dask_cuda").LocalCUDACluster)
    else:
        cluster = started(
            1 if request.param == "one worker" else 2, env={"CUDA_VISIBLE_DEVICES": "0"}
        )
    with cluster as client:
        yield client
        assert not any(client.run(device_bytes).values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, workers):
    pipeline, inputs, check = load(name)
    run = pipeline.options(client=workers, strategy="streamed", chunk_bytes="256KiB").run(*inputs)
    assert "match" in check(run.result, *inputs)
    assert run.crossings.count and not run.modelled


def test_a_large_reduction_stays_on_the_devices(workers):
    x = numbers(2**14, 2**13)
    run = rs.pipeline(lambda x: 2 * x - x.max(), client=workers, strategy="streamed").run(x)
    assert_same(run.result, 2 * x - 8)
    assert run.crossings.nbytes < 2 * x.nbytes + 100 and len(run.workers) == len(workers.nthreads())


def test_kernels_that_have_been_compiled_here_travel(workers):
    cp = pytest.importorskip("cupy")
    source = """extern "C" __global__ void shift(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i] + 0.5f;
    }"""
    raw, twice = (
        cp.RawKernel(source, "shift"),
        cp.ElementwiseKernel("T x", "T y", "y = 2 * x", "twice"),
    )

    from cupyx import jit

    @jit.rawkernel()
    def negate(y, n):
        i = jit.blockIdx.x * jit.blockDim.x + jit.threadIdx.x
        if i < n:
            y[i] = -y[i]

    @rs.kernel(split=True, where="gpu")
    def shifted(x):
        y = cp.empty_like(x)
        raw((-(-x.size // 128),), (128,), (x, y, np.int32(x.size)))
        negate((-(-x.size // 128),), (128,), (y.ravel(), x.size))
        return twice(y)

    x, pipeline = numbers(4096, 64), rs.pipeline(shifted, chunk_bytes="64KiB")
    for client in (None, workers, None):
        assert_same(pipeline.options(client=client)(x), -2 * x - 1)
