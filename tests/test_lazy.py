"""A Dask array in gives a lazy Dask array out."""

import pickle
import random
import re
import threading
import warnings

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import xarray

import residency as rs
from residency.runtime.registry import open_context
from tests.helpers import STRATEGIES, along_rows, assert_close, assert_same, double, numbers
from tests.random_chains import padded_sum, random_chain
from tests.random_dags import column_maxima, random_dag, triple_on_gpu
from tests.stored import in_memmap, in_zarr

X = numbers(60, 10)
smooth = rs.kernel(lambda x: padded_sum(x, 0, 2, 2, "reflect"), split=0, halo=2)
select = rs.kernel(lambda x: x[x[:, 0] > 4], split=0, returns=rs.Spec((None, 10), "f4"))


def in_blocks(x, seed):
    chance = random.Random(seed)
    axes = range(x.ndim) if chance.random() < 0.3 else [chance.randrange(x.ndim)]
    return da.from_array(x, {axis: -(-x.shape[axis] // chance.randint(2, 5)) for axis in axes})


def computed(lazy, scheduler="sync"):
    return dask.compute(lazy, scheduler=scheduler)[0]


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_in_random_blocks(seed, device):
    chain, x, options = random_chain(seed)
    strategy = ["streamed", *STRATEGIES][seed % 6]
    pipeline = rs.pipeline(
        chain, strategy=strategy, device=device, chunk_bytes=options["chunk_bytes"]
    )
    assert_same(computed(pipeline(in_blocks(x, seed))), chain(x))


@pytest.mark.parametrize("seed", range(20))
def test_random_dags_on_threads(seed, device):
    dag, plain, (row, *arrays) = random_dag(seed)
    lazy = rs.pipeline(dag, strategy="streamed", device=device)(
        row, *(in_blocks(x, seed) for x in arrays)
    )
    assert_same(computed(lazy, "threads"), plain(row, *arrays))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.argmax(), x.argmin(axis=0), np.nanargmax(x, axis=0), x.any(), x.prod(axis=1)),
        lambda x: (
            x.var(axis=0, ddof=1),
            np.nanstd(x),
            np.nanmean(x, axis=0),
            x.sum(keepdims=True),
        ),
        lambda x: (x.T @ x, x[:, 0] @ x[:, 1], x @ x[:10]),
        lambda x: (np.histogram(x, 5), np.histogram(x, np.arange(9.0), weights=x, density=True)),
        lambda x: (x - x[0], x[37, 3], x[:30] + x[30:], double(x)[:30] + double(x)[30:]),
    ],
)
def test_numpys_operations_merge_across_blocks(fn, chunked):
    assert_close(computed(rs.pipeline(fn, **chunked)(da.from_array(X, (7, 10)))), fn(X))


def test_nothing_runs_until_it_is_asked_for_and_blocks_stay_as_they_are():
    reads, lock = [], threading.Lock()

    @rs.kernel(split=True, returns=lambda x: x)
    def locked(x):
        with lock:
            return x + 1

    for chunks in (((25, 5, 30), (10,)), ((60,), (3, 7))):
        x = da.from_array(X, chunks).map_blocks(lambda b: reads.append(1) or b, meta=X[:0, :0])
        reads.clear()
        lazy = rs.pipeline(locked)(x)
        assert isinstance(lazy, da.Array) and lazy.chunks == chunks and not reads
        assert_same((lazy.T[:3, :3] + 1).compute(), X.T[:3, :3] + 2)
        assert len(reads) == 1


def test_a_reduction_leaves_blocks_on_the_device_and_frees_them(caplog):
    memory = open_context("simulated").device.memory
    held, pipeline = memory.used, rs.pipeline(lambda x: x - x.max(), device="simulated")
    lazy = pipeline.options(strategy="streamed")(da.from_array(X, (20, 10)))
    with caplog.at_level("INFO", "residency"):
        assert_same(lazy.compute(), X - X.max())
    moved = [int(found) for found in re.findall(r"lambda: \d crossings?, (\d+) B", caplog.text)]
    assert 2 * X.nbytes < sum(moved) < 2 * X.nbytes + 20
    assert memory.used == held


def test_on_a_cluster_and_in_other_processes(client):
    def centred(x, dark):
        y = smooth(triple_on_gpu(x - dark))
        return y - y.max()

    lazy = rs.pipeline(centred, client=client, device="simulated")(da.from_array(X, (20, 5)), X[0])
    expected = smooth(3 * (X - X[0]))
    assert_same(client.compute(lazy).result(), expected - expected.max())
    assert_same(
        pickle.loads(cloudpickle.dumps(lazy)).compute(scheduler="sync"), expected - expected.max()
    )
    run = rs.pipeline(smooth, client=client, device="simulated").run(da.from_array(X, (20, 5)) + 1)
    assert_same(run.result, smooth(X + 1))
    assert len(run.workers) == 3


@pytest.mark.parametrize("how", ["allowed", "parallelized"])
def test_apply_ufunc(how, client):
    labelled = xarray.DataArray(X, dims=["time", "place"]).chunk(time=20)
    pipeline = rs.pipeline(along_rows, device="simulated", strategy="streamed")
    pipeline(X)
    core = {"input_core_dims": [["place"]], "output_core_dims": [["place"]]}
    found = xarray.apply_ufunc(pipeline, labelled, dask=how, output_dtypes=[X.dtype], **core)
    assert found.chunks == ((20, 20, 20), (10,))
    assert_same(client.compute(found.data).result(), along_rows(X))


def test_other_arguments_are_taken_as_they_are_at_the_call(tmp_path):
    offset, pipeline = (
        X.copy(),
        rs.pipeline(lambda x, a, b, c: {"sum": x + a + b + c, "a": a, "n": 3}),
    )
    lazy = pipeline(da.from_array(X, (20, 10)), offset, in_memmap(X, tmp_path), in_zarr(X, None))
    offset[:] = 0
    assert_same(computed(lazy), {"sum": 4 * X, "a": X, "n": 3})


def test_state_that_changes_before_the_compute_is_refused():
    settings, cache = {"gain": 2}, {}

    @rs.kernel(split=0)
    def scaled(x):
        cache[x.shape] = True
        return x * settings["gain"]

    lazy = rs.pipeline(scaled)(da.from_array(X, (20, 10)))
    for _ in range(2):
        assert_same(computed(lazy), X * 2)
    settings["gain"] = 3
    with pytest.raises(rs.TraceError, match=r"settings\['gain'\] has changed since the call"):
        computed(lazy)


def test_lengths_that_depend_on_the_data_are_unknown():
    def several(x):
        chosen = select(x)
        return chosen, double(chosen), x - chosen.max()

    lazy = rs.pipeline(several)(da.from_array(X, (20, 10)))
    assert np.isnan(lazy[0].chunks[0]).tolist() == [True] * 3 and np.isnan(lazy[1].shape[0])
    assert lazy[2].chunks == ((20, 20, 20), (10,))
    assert_same(computed(lazy), several(X))


def test_a_wrong_guess_is_an_error_only_if_it_leaves_its_task():
    x = da.from_array(X, (20, 10))
    tiled = rs.kernel(lambda top: np.tile(top, (60, 1)), split=False)
    assert_same(rs.pipeline(lambda x: tiled(column_maxima(x)))(x).compute(), tiled(X.max(0)))
    with pytest.raises(rs.KernelError, match=r"(?s)column_maxima turned out.*returns="):
        rs.pipeline(column_maxima)(x).compute()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda block: np.ma.masked_less(block, 2), "A block of x is a masked array"),
        (lambda block: block.astype("f8") / 3, r"says that a block is float32\[20,10\]"),
        (lambda block: block[1:], r"it is float32\[19,10\]"),
    ],
)
def test_blocks_that_are_not_as_the_array_says(change, said):
    x = da.from_array(X, (20, 10)).map_blocks(change, meta=X[:0, :0])
    with pytest.raises(rs.InputError, match=said):
        rs.pipeline(double)(x).compute()


@pytest.mark.parametrize("x", [X[:0], X[0, 0], X[:1], X.astype(">f4")], ids=lambda x: str(x.shape))
def test_odd_arrays(x):
    with warnings.catch_warnings(action="error"):
        assert_same(
            np.asarray(rs.pipeline(double)(da.from_array(np.asarray(x), 4))), np.asarray(2 * x)
        )


def test_run_computes_a_dask_array_at_once(tmp_path):
    x, sink = da.from_array(X, (20, 10)) + 1, in_zarr(0 * X, tmp_path)
    assert rs.pipeline(smooth).run(x, out=sink).result is sink
    assert_same(sink[...], smooth(X + 1))
    with pytest.raises(rs.InputError, match="out is a Dask array"):
        rs.pipeline(smooth).run(X, out=x)


def test_edges_that_a_gpu_could_not_check_are_checked_where_the_counts_are_merged():
    trace = rs.pipeline(lambda x: np.histogram(x, 2, (0, 1)))._call("", (X,), {}).trace(fresh=True)
    with pytest.raises(ValueError, match="edges do not rise"):
        trace.bodies[0].finish((np.zeros(2, int), np.full(3, np.nan)))


@pytest.mark.parametrize("use", [np.sum, np.mean, lambda x: x[-1], lambda x: (2 * x).max(axis=0)])
def test_small_work_on_an_unknown_length_sees_the_real_one(use, chunked):
    pipeline = rs.pipeline(lambda x: x - use(select(x)), chunk_bytes=80, **chunked)
    assert_close(pipeline(da.from_array(X, (15, 10))).compute(), X - use(select(X)))


def test_a_compute_never_uses_what_an_earlier_one_kept():
    stored, fails = in_zarr(X, None, chunks=(15, 10)), [True]

    def fussy(block):
        if fails.pop() if fails else False:
            raise KeyError
        return block

    pipeline = rs.pipeline(lambda x: x - x.max(), device="simulated", strategy="streamed")
    lazy = pipeline(da.from_zarr(stored)).map_blocks(fussy, meta=X[:0, :0])
    with pytest.raises(KeyError) as kept:
        computed(lazy)
    stored[...] = 100
    assert_same(computed(lazy), 0 * X)
    assert kept.traceback
