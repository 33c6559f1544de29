"""Data as people have it gives what a clean array gives, or a refusal."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray

import residency as rs
from residency.runtime.device_context import DeviceContext
from tests.helpers import (
    STRATEGIES,
    add_one,
    along_columns,
    along_rows,
    assert_same,
    double,
    notes,
    numbers,
)
from tests.stored import SOURCES, Sliced, in_hdf5, in_memmap, in_netcdf, in_zarr

X = numbers(23, 9, 5)


@rs.kernel(split=0, halo=2, periodic=True)
def around(x):
    return np.roll(x, 2, 0) + np.roll(x, -1, 0)


def mixed(x):
    return {"halo": around(x), "turned": along_columns(x), "itself": x, "sum": x.sum(), "row": x[7]}


@pytest.fixture
def streamed(context):
    return {"strategy": "streamed", "device": context, "chunk_bytes": 600}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source_gives_what_an_array_gives(kind, tmp_path, streamed):
    source = SOURCES[kind](X, tmp_path)
    for strategy in ("streamed", "resident", "cpu"):
        pipeline = rs.pipeline(mixed, **streamed | {"strategy": strategy})
        run = pipeline.run(source)
        assert_same(run.result, mixed(X))
        assert list(run.crossings) == list(pipeline.plan(X).crossings)
        assert {type(leaf) for leaf in run.result.values()} == {np.ndarray, np.float32}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_empty_and_0d_sources(kind, shape, tmp_path, device):
    x = np.full(shape, 7, np.float32)
    source = SOURCES[kind](x, tmp_path)
    for strategy in ("auto", "streamed"):
        found = rs.pipeline(lambda x: (x + 1, x), strategy=strategy, device=device)(source)
        assert_same(found, (x + 1, x))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_big_endian_one_is_one(strategy, device):
    found = rs.pipeline(lambda x: x * 1, strategy=strategy, device=device)(np.array([1.0], ">f8"))
    assert_same(found, np.array([1.0]))


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, Sliced])
def test_a_kernel_sees_contiguous_data(wrap, chunked):
    @rs.kernel(returns=rs.Spec((), np.int64))
    def sixth(x):
        assert x.flags.c_contiguous
        return x.ravel(order="K")[6]

    assert rs.pipeline(sixth, **chunked)(wrap(np.arange(10).reshape(2, 5)[:, :4])) == 7


@pytest.mark.parametrize("kind", ["array", "memmap", "HDF5", "sliced"])
def test_a_branch_that_mutates_changes_nothing_else(kind, tmp_path, chunked):
    @rs.kernel(split=True, mutates="x")
    def bump(x):
        x += 1
        return x

    x = SOURCES[kind](np.array([1, 2]), tmp_path)
    found = rs.pipeline(lambda x: (bump(x), double(x)), **chunked)(x)
    assert [each.tolist() for each in (*found, x[:])] == [[2, 3], [2, 4], [1, 2]]


def test_data_crosses_in_its_own_dtype(tmp_path, streamed):
    x = numbers(40, 9, dtype=np.uint8)
    run = rs.pipeline(lambda x: x.astype(np.float64).sum(), **streamed).run(in_zarr(x, tmp_path))
    assert run.result == x.sum() and run.crossings.bytes_up == x.size


def test_a_packed_netcdf_variable_is_read_as_netcdf_reads_it(tmp_path, chunked):
    variable = in_netcdf(np.arange(40, dtype=np.int16), tmp_path)
    variable.scale_factor = np.float32(0.5)
    pipeline = rs.pipeline(add_one, chunk_bytes=32, **chunked)
    assert_same(pipeline(variable), np.arange(40, dtype=np.float32) / 2 + 1)
    assert "float32[40]" in str(pipeline.plan(variable))
    variable.set_auto_scale(False)
    assert_same(pipeline(variable), np.arange(1, 41, dtype=np.int16))


@pytest.mark.parametrize("size", [3, 3000])
def test_a_mask_that_shows_only_in_a_chunk_is_refused(size, tmp_path, chunked):
    x = np.ones(size)
    x[-2] = -9999
    variable = in_netcdf(x, tmp_path, fill_value=-9999)
    for source in (variable, Sliced(np.ma.masked_equal(x, -9999))):
        for work in (lambda rain: rain.mean(), lambda rain: rain):
            with pytest.raises(rs.InputError, match=r"(?s)^rain has masked .*filled\(np.nan\)"):
                rs.pipeline(work, chunk_bytes=800, **chunked)(source)


def test_the_ways_out_of_a_mask_work(tmp_path):
    variable = in_netcdf(np.array([1, -9999, 3.0]), tmp_path, fill_value=-9999)
    mean, path = rs.pipeline(lambda x: np.nanmean(x)), variable.group().filepath()
    assert mean(variable[:].filled(np.nan)) == 2
    variable.group().close()
    with xarray.open_dataset(path) as opened:
        assert mean(rs.open(opened["x"])) == 2


class Quantity(Sliced):
    magnitude = 1


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda folder: in_hdf5(np.array([b"a"]), folder), "astype"),
        (lambda folder: in_hdf5(np.zeros(2, [("re", "f4"), ("b", "i1")]), folder), r"x\['re'\]"),
        (lambda folder: in_hdf5(np.ones(1), folder).file.create_dataset("n", dtype="f4"), "shape"),
        (lambda folder: xarray.DataArray(np.array([1, None])), "astype"),
        (lambda folder: scipy.sparse.csr_array(np.eye(2)), "toarray"),
        (lambda folder: dask.delayed(np.ones(2)), "from_delayed"),
        (lambda folder: Quantity(np.ones(2)), r"x\.magnitude"),
        (lambda folder: (ones := dask.array.ones(2))[ones > 0], r"x\.compute_chunk_sizes"),
        (lambda folder: dask.array.ma.masked_less(dask.array.ones(2), 0), r"ma\.filled\(x"),
        (lambda folder: dask.array.eye(2).map_blocks(scipy.sparse.csr_array), r"x\.map_blocks"),
    ],
)
def test_sources_that_would_mislead_are_refused_by_name(make, fix, tmp_path):
    with pytest.raises(rs.InputError, match=f"(?s)^x .*{fix}"):
        rs.pipeline(lambda x: x + 1)(make(tmp_path))


@pytest.mark.parametrize(("attribute", "claim"), [("shape", (12,)), ("dtype", np.dtype("i2"))])
def test_a_source_that_gives_something_else_is_refused(attribute, claim, chunked):
    source = Sliced(np.full(10, 0.5))
    setattr(source, attribute, claim)
    with pytest.raises(rs.InputError, match=r"^x says that it is"):
        rs.pipeline(add_one, **chunked)(source)


def test_a_source_that_refills_one_buffer_and_slices_one_axis(streamed):
    class Camera:
        shape, dtype, buffer = X.shape, X.dtype, np.empty_like(X)

        def __getitem__(self, rows):
            self.buffer[: rows.stop - rows.start] = X[rows]
            return self.buffer[: rows.stop - rows.start]

    for strategy in ("cpu", "streamed"):
        options = {"strategy": strategy, "device": DeviceContext(streamed["device"].device)}
        assert_same(rs.pipeline(along_rows, **streamed | options)(Camera()), along_rows(X))


@pytest.mark.parametrize("chunks", [None, (10, 3, 5), (1, 9, 5)])
def test_planning_reads_nothing_and_a_run_reads_all_once_in_parts(chunks, chunked):
    source = Sliced(X, chunks)
    pipeline = rs.pipeline(lambda x: double(add_one(x)), chunk_bytes=600, **chunked)
    for each in (pipeline, pipeline.options(strategy="auto")):
        each.plan(source)
    assert source.boxes == []
    assert_same(pipeline(source), (X + 1) * 2)
    assert (source.moved == 1).all() and max(len(box[0]) for box in source.boxes) <= 10


def test_hdf5_is_read_straight_into_pinned_memory(tmp_path, streamed, monkeypatch):
    pinned, read = [], h5py.Dataset.read_direct

    def noting(dataset, target, *selection):
        pinned.append(streamed["device"].device.is_pinned(target))
        read(dataset, target, *selection)

    monkeypatch.setattr(h5py.Dataset, "read_direct", noting)
    assert_same(rs.pipeline(add_one, **streamed)(in_hdf5(X, tmp_path)), X + 1)
    assert len(pinned) > 7 and all(pinned)


@pytest.mark.parametrize("order", "CF")
def test_a_200_mb_memmap_is_never_copied_whole(order, tmp_path):
    x = in_memmap(np.broadcast_to(np.float32(2), (50, 1000, 1000)), tmp_path, order)
    pipeline = rs.pipeline(lambda x: (x + 1).max(), strategy="cpu")
    tracemalloc.start()
    try:
        assert pipeline(x) == 3
        assert tracemalloc.get_traced_memory()[1] < x.nbytes * 0.75
    finally:
        tracemalloc.stop()


def test_changes_to_a_private_mapping_survive(tmp_path):
    path = in_memmap(np.zeros(2**23, np.float32), tmp_path).filename
    x = np.load(path, mmap_mode="c")
    x[::1000] = 1
    assert [rs.pipeline(lambda x: x.sum(), strategy="cpu")(x) for _ in range(2)] == [8389] * 2


def test_a_source_as_a_constant_is_never_stale(tmp_path, chunked):
    dark = in_hdf5(np.ones(5, np.float32), tmp_path)
    pipeline = rs.pipeline(lambda x: add_one(x) - dark + dark * x, **chunked)
    for level in (1, 2, 3, 4):
        dark[...] = level
        assert_same(pipeline(X), X + 1 - level + level * X)


def test_every_method_takes_sources(tmp_path, device):
    frames, dark = in_zarr(X, tmp_path), in_hdf5(X[0], tmp_path)
    subtract = rs.kernel(np.subtract, split=True)
    pipeline = rs.pipeline(lambda x, d: subtract(along_rows(x), d), device=device)
    pipeline.verify(frames, d=dark)
    rs.pipeline(lambda x: subtract(x, dark), device=device).verify(frames)
    assert pipeline.compare(frames, dark)["streamed"].crossings.count == 3
    assert len(pipeline.breakeven(frames, dark, sizes=[1000, 9000])) == 2
    results = pipeline.options(strategy="streamed").map([X, X + 1, frames, X], dark)
    assert_same(list(results), [along_rows(x) - X[0] for x in (X, X + 1, X, X)])
    assert [c.nbytes for c in results.crossings if c.value == "d"] == [X[0].nbytes]


def test_verify_refuses_what_it_could_not_hold():
    with pytest.raises(rs.PlanError, match="small part of the data"):
        rs.pipeline(add_one).verify(Sliced(np.broadcast_to(1.0, (2**45,))))


def test_a_damaged_chunk_is_named(tmp_path, chunked):
    source = in_zarr(X, tmp_path)
    (source.store.root / "c/2/1/0").write_bytes(b"damaged")
    with pytest.raises(RuntimeError) as caught:
        rs.pipeline(lambda scan: scan + 1, chunk_bytes=600, **chunked)(source)
    assert "Raised while reading scan[14:21, " in notes(caught.value)


def test_a_source_that_the_function_refills(tmp_path):
    add, step = rs.kernel(np.add, split=True), in_hdf5(np.zeros(3), tmp_path)

    def work(x):
        for level in range(3):
            step[:] = level
            x = add(x, step)
        return x

    assert_same(rs.pipeline(work)(np.zeros(3)), np.full(3, 3.0))
    small, large = Sliced(X), Sliced(np.broadcast_to(1.0, 2**30))
    rs.pipeline(lambda x: x + small).plan(X)
    assert small.boxes == []
    with pytest.raises(rs.InputError, match="Pass it as an argument"):
        rs.pipeline(lambda x: x + large)(1.0 * np.ones(1))


def test_a_source_that_calls_a_pipeline(streamed):
    inner = rs.pipeline(add_one, **streamed)

    class Computed(Sliced):
        def __getitem__(self, index):
            return inner(self.array[index])

    for chunks in (None, (5, 9, 5)):
        assert_same(rs.pipeline(double, **streamed)(Computed(X, chunks)), (X + 1) * 2)


def test_nothing_is_asked_of_a_source_while_another_thread_reads_it():
    class Touchy(Sliced):
        def __getattribute__(self, name):
            if name in ("shape", "chunks") and reader and reader[0] != threading.get_ident():
                clashes.append(name)
            return super().__getattribute__(name)

        def _note(self, index):
            reader.append(threading.get_ident())
            time.sleep(0.001)
            reader.clear()

    Touchy.shape, reader, clashes = X.shape, [], []
    source, pipeline = Touchy(X), rs.pipeline(add_one, strategy="cpu", chunk_bytes=1000)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: pipeline.run(source, out=X.copy()), range(24)))
    assert clashes == [] and all((run.result == X + 1).all() for run in runs)


def test_plain_hdf5_bytes_are_read_without_h5py_and_no_others(tmp_path, chunked, monkeypatch):
    x = numbers(7, 256, 300, dtype=np.int32) * np.arange(-3, 4, dtype=np.int32)[:, None, None]
    file, frames = h5py.File(tmp_path / "x.h5", "w"), (2, 256, 300)
    shifted = h5py.h5t.STD_I32LE.copy()
    shifted.set_precision(20)
    shifted.set_offset(3)
    h5py.h5d.create(file.id, b"shifted", shifted, h5py.h5s.create_simple(x.shape))
    file["shifted"][...] = x
    backwards = file.create_dataset("backwards", x.shape, ">i4", chunks=frames)
    for row in reversed(range(7)):
        backwards[row] = x[row]
    holed = file.create_dataset("holed", x.shape, "i4", chunks=(1, 256, 300))
    holed[:3], holed[4:] = x[:3], x[4:]
    blocked = h5py.File(tmp_path / "y.h5", "w", userblock_size=512)
    others = [file["shifted"], holed, blocked.create_dataset("x", data=x, chunks=frames)]
    others += [file.create_dataset("shuffled", data=x, chunks=frames, shuffle=True)]
    others += [file.create_dataset("tiled", data=x, chunks=(7, 200, 200))]
    pipeline = rs.pipeline(lambda x: (x + 1, along_columns(x)), chunk_bytes="700kB", **chunked)
    for dataset in others:
        assert_same(pipeline(dataset), (x + 1, along_columns(x)))
    monkeypatch.setattr(h5py.Dataset, "read_direct", None)
    for dataset in (backwards, file.create_dataset("contiguous", data=x)):
        assert_same(pipeline(dataset), (x + 1, along_columns(x)))
        dataset[2, 3, 4] = 99
        assert pipeline(dataset)[0][2, 3, 4] == 100
