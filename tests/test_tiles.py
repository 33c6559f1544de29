"""Work that one axis cannot cut small enough runs in tiles, on every side."""

import logging
import re

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import zarr

import residency as rs
import residency.numpy
from residency import ndimage, signal
from residency.planner import chunks
from tests import random_chains
from tests.helpers import assert_close, assert_same
from tests.numpy_calls import STREAMING, program

GIB = 2**30
VOLUME = np.random.default_rng(0).random((40, 48, 56), dtype=np.float32)
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]


def is_tiled(plan):
    return any(stage.tilings[1:] for stage in plan._schedule.stages)


def filtering(rng, x, axis):
    size, mode = tuple(rng.integers(1, 5, x.ndim).tolist()), MODES[rng.integers(5)]
    if rng.random() < 0.5:
        return lambda x: ndimage.maximum_filter(x, size, mode=mode)
    weights = rng.integers(0, 3, size)
    return lambda x: ndimage.correlate(x, weights, mode=mode) % random_chains.PRIME


def stepping(rng, x, axis):
    def step(x):
        x, inner = x.copy(), (slice(1, -1),) * x.ndim
        x[inner] = (x[(slice(2, None),) * x.ndim] + x[(slice(-2),) * x.ndim]) % random_chains.PRIME
        return x

    return step


def padding(rng, x, axis):
    widths = rng.integers(0, 3, (x.ndim, 2)).tolist()
    return lambda x: np.pad(x, widths, constant_values=3)


def shading(rng, x, axis):
    shape = [n if rng.random() < 0.6 else 1 for n in x.shape]
    table = rng.integers(0, 9, shape)
    return lambda x: x + table


def summing(rng, x, axis):
    return lambda x: np.cumsum(x, axis) % random_chains.PRIME


def looping(rng, x, axis):
    def loop(x):
        for _ in range(3):
            level = (x * 3 % random_chains.PRIME).sum() % 7
            level = int(level) if axis else level
        return (x + level) % random_chains.PRIME

    return loop


MAKERS = [filtering, filtering, filtering, stepping, padding, shading, summing, looping]
MAKERS += [getattr(random_chains, name) for name in "smoothing resampling shrinking moving".split()]


def random_volume(seed):
    """A function with halos on several axes, its input, and a fraction of that input's size."""
    rng = np.random.default_rng(seed)
    shape = [(40, 120), (8, 30, 32), (20, 18, 24)][rng.integers(3)]
    first = x = rng.integers(0, random_chains.PRIME, [rng.integers(n - 4, n + 5) for n in shape])
    steps = []
    for maker in (filtering, *rng.choice(MAKERS, rng.integers(0, 4))):
        steps.append(maker(rng, x, int(rng.integers(x.ndim))))
        x = steps[-1](x)
    name = ["sum", "max", "argmin"][rng.integers(3)]
    axes = [None, None, *range(x.ndim)][rng.integers(x.ndim + 2)]
    wanted = [slice(1), slice(1, 2), slice(2)][rng.integers(3)]

    def chain(x):
        for step in steps:
            x = step(x)
        return [x, getattr(x, name)(axes)][wanted]

    return chain, first, int(first.nbytes * 2 ** rng.uniform(-2, 1))


def run_within_a_limit(seed, caplog, **options):
    chain, x, limit = random_volume(seed)
    caplog.set_level(logging.INFO, "residency")
    for limit in (limit, 4 * limit, 16 * limit):  # noqa: B020
        caplog.clear()
        try:
            run = rs.pipeline(chain, strategy="streamed", memory_limit=limit, **options).run(x)
            break
        except (rs.PlanError, rs.OutOfMemoryError) as error:
            assert "memory_limit is" in str(error) and limit < 4 * x.nbytes
    assert_same(run.result, chain(x))
    assert run.peak_device_bytes <= limit
    if "ran out" not in caplog.text and "client" not in options:
        assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    return run


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_chains_on_a_device(first, context, caplog):
    first += 24 * (context.tuning.smallest_relayed > 1000)
    runs = [run_within_a_limit(first + n, caplog, device=context) for n in range(6)]
    assert any(is_tiled(run.plan) for run in runs)


def test_random_chains_on_the_cpu(monkeypatch):
    monkeypatch.setattr("residency.planner.chunks._SMALLEST_TILE", 1)
    tiled = 0
    for seed in range(100, 130):
        chain, x, limit = random_volume(seed)
        monkeypatch.setattr("residency.executor.call._half_of_the_host", lambda n=limit: n)
        run = rs.pipeline(chain, strategy="cpu").run(x)
        assert_same(run.result, chain(x))
        tiled += is_tiled(run.plan)
    assert tiled > 15


def test_random_chains_on_a_cluster(client, device, caplog):
    for seed in range(200, 204):
        run_within_a_limit(seed, caplog, client=client, device=device)


def test_a_worker_cuts_its_slab_in_tiles(client, device):
    options = {"device": device, "client": client, "memory_limit": VOLUME.nbytes // 3}
    run = rs.pipeline(blurred, strategy="streamed", chunk_bytes=2**17, **options).run(VOLUME)
    assert_close(run.result, scipy.ndimage.gaussian_filter(VOLUME, 1))
    assert run.peak_device_bytes <= VOLUME.nbytes // 3


def blurred(x, sigma=1):
    return ndimage.gaussian_filter(x, sigma)


def test_what_the_stage_itself_reads_is_not_merged_across_tiles(device):
    def work(x):
        return (y := blurred(x)).max(axis=2) + y[:, :, 3]

    run = rs.pipeline(work, strategy="streamed", device=device, memory_limit=150_000).run(VOLUME)
    assert_close(run.result, work(VOLUME))
    assert is_tiled(run.plan)


def test_a_wide_halo_under_a_small_limit():
    pipeline = rs.pipeline(blurred, strategy="streamed", device="simulated", memory_limit=GIB)
    plan = pipeline.plan(rs.Spec((2048,) * 3, "f4"), 16)
    assert plan.peak_device_bytes <= GIB and plan.crossings.bytes_up < 3 * 32 * GIB
    assert re.search(r"\d+ × \d+ × \d+ on axes 0, 1, 2, halos \(\d\.\d× the work\)", str(plan))


@pytest.mark.parametrize("mib", [1, 8, 64])
def test_tiles_are_no_larger_than_the_chunks_that_were_asked_for(mib):
    pipeline = rs.pipeline(blurred, strategy="streamed", device="simulated", chunk_bytes=mib << 20)
    (stage,) = pipeline.plan(rs.Spec((512, 1024, 1024), "f4"), 2)._schedule.stages
    assert len(stage.tilings) > 1 and stage.count >= 2048 // mib


def test_a_long_chain_ends_where_storing_costs_less_than_its_halos():
    def smooth(x):
        for _ in range(12):
            x = blurred(x, 8)
        return x

    pipeline = rs.pipeline(smooth, strategy="streamed", device="simulated", memory_limit=GIB)
    assert 1 < len(pipeline.plan(rs.Spec((1024,) * 3, "f4"))._schedule.stages) <= 12


@pytest.mark.parametrize("mode", ["same", "valid", "full"])
def test_a_convolution_by_fft_runs_in_overlapping_tiles(mode, device):
    psf = VOLUME[:7, :8, :6].copy()
    options = {"device": device, "memory_limit": VOLUME.nbytes // 3}
    run = rs.pipeline(signal.fftconvolve, strategy="streamed", **options).run(VOLUME, psf, mode)
    assert_close(run.result, scipy.signal.fftconvolve(VOLUME, psf, mode), 1e-4)
    assert is_tiled(run.plan)


def test_a_nan_in_a_convolution_by_fft_does_not_spoil_just_one_chunk(chunked):
    x, pipeline = VOLUME.copy(), rs.pipeline(signal.fftconvolve, **chunked)
    x[30, 5, 5] = np.nan
    assert np.isnan(pipeline(x, x[:3, :3, :3], "same")).all()
    with pytest.raises(rs.InputError, match="has met a NaN"):
        pipeline.options(chunk_bytes=x.nbytes // 4)(x, x[:3, :3, :3], "same")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_short_halo_is_refused_along_any_axis_of_a_tile(axis, device):
    halo = {at: 1 if at == axis else 4 for at in range(3)}
    kernel = rs.kernel(lambda x: rs.scipy(x).ndimage.gaussian_filter(x, 1), split=True, halo=halo)
    pipeline = rs.pipeline(kernel, strategy="streamed", device=device, memory_limit=40_000)
    assert re.search("on axes 0, 1, 2", str(pipeline.plan(VOLUME)))
    with pytest.raises(rs.KernelError, match=f"in chunks along axis {axis}"):
        pipeline(VOLUME)


@pytest.mark.parametrize("host_limit", [None, 100_000])
def test_tiles_go_from_one_store_to_another(host_limit, device, tmp_path):
    source = zarr.create_array(tmp_path / "x.zarr", data=VOLUME, chunks=(20, 24, 28))
    sink = zarr.create_array(tmp_path / "y.zarr", shape=VOLUME.shape, dtype="f4", chunks=(16,) * 3)
    options = {"device": device, "memory_limit": 300_000, "host_limit": host_limit}
    run = rs.pipeline(blurred, strategy="streamed", **options).run(source, out=sink)
    assert_close(sink[...], scipy.ndimage.gaussian_filter(VOLUME, 1))
    assert is_tiled(run.plan)


def test_what_no_tile_can_hold_is_refused_before_any_work():
    pipeline = rs.pipeline(blurred, strategy="streamed", device="simulated", memory_limit="16MiB")
    with pytest.raises(rs.PlanError, match=r"(?s)memory_limit is 16.0 MiB.*smallest tiles"):
        pipeline.plan(rs.Spec((2048,) * 3, "f4"), 16)


def test_a_tight_limit_makes_no_chunk_shorter_than_a_stride():
    pipeline = rs.pipeline(lambda x: rs.ndimage.gaussian_filter(x.reshape(-1, 256, 256), 2))
    tight = pipeline.options(device="simulated", strategy="streamed", memory_limit="2MiB")
    assert max(stage.count for stage in tight.plan(rs.Spec(2**20, "f4"))._schedule.stages) < 1000


class InChunks:
    def __init__(self, array, length):
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, (length,) * array.ndim
        self._array = array

    def __getitem__(self, index):
        return self._array[index].copy()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("length", [2, 3])
def test_every_rule_in_tiles_that_follow_the_storage(length, monkeypatch):
    for name in ("_CPU_CHUNK", "_LARGEST_CACHED"):
        monkeypatch.setattr(chunks, name, 16)
    tiled = 0
    for source in STREAMING:
        plain, arrays = program(source, np)
        pipeline = rs.pipeline(program(source, residency.numpy)[0], strategy="cpu")
        run = pipeline.run(*(InChunks(x, length) for x in arrays))
        assert_close(run.result, plain(*arrays), rtol=2e-5)
        tiled += is_tiled(run.plan)
    assert tiled > 50
