"""Compressed stores: read and written by the fast ways, and just as any other reader has them."""

import collections
import math
import multiprocessing
import threading
from dataclasses import replace

import dask
import dask.array
import h5py
import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import residency as rs
from residency.devices.cuda import CudaDevice
from residency.devices.simulated import SimulatedDevice
from residency.io import hdf5_filters, zarr_codecs
from residency.io.zarr_arrays import ZarrArray
from residency.planner import chunks
from residency.runtime.device_context import DeviceContext, Tuning
from tests.helpers import assert_same, notes

X = np.random.default_rng(22).poisson(40, (50, 70, 45)).astype(np.uint16)
CHUNKS = (8, 32, 16)
SHARDS = {"shape": (16, 64, 32), "index_location": "start"}
ENCODED = {
    "default": {},
    "checksums": {"compressors": [ZstdCodec(), Crc32cCodec()], "fill_value": 7},
    "shards": {"shards": (16, 64, 32)},
    "index first": {"shards": SHARDS, "compressors": [ZstdCodec(), Crc32cCodec()]},
    "version 2": {"zarr_format": 2},
    "other keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
}
OTHERS = {
    "a level": {"compressors": ZstdCodec(level=9)},
    "zstd's checksum": {"compressors": ZstdCodec(checksum=True)},
    "big end": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "Fortran": {"zarr_format": 2, "order": "F"},
    "gzip": {"compressors": GzipCodec()},
    "blosc": {"compressors": BloscCodec(), "shards": (16, 64, 32)},
}
BARE = {
    "none": {"compressors": None},
    "only checksums": {"compressors": Crc32cCodec(), "fill_value": 1},
    "bare shards": {"compressors": None, "shards": SHARDS},
    "bare version 2": {"compressors": None, "zarr_format": 2},
}
OTHERS |= BARE


def store(path, **options):
    return zarr.create_array(path, shape=X.shape, dtype=X.dtype, chunks=CHUNKS, **options)


def as_others_read(path):
    array = zarr.open_array(path, mode="r")
    driver = "zarr3" if array.metadata.zarr_format == 3 else "zarr"
    other = tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result()
    assert_same(other.read().result(), array[...])
    return array[...]


@pytest.fixture
def encoding(device):
    if device == "cuda":
        pytest.importorskip("nvidia.nvcomp")
    hardware = CudaDevice(0) if device == "cuda" else SimulatedDevice(encodes=True)
    context = DeviceContext(hardware, replace(Tuning(), smallest_encoded=0, encoded_bytes=2**16))
    return {"device": context, "strategy": "streamed", "chunk_bytes": 5 * X[0].nbytes}


def is_encoded(run):
    return any("compressed on the device" in each.reason for each in run.crossings)


@pytest.mark.parametrize("case", ENCODED | OTHERS)
def test_from_one_store_to_another(case, encoding, tmp_path):
    source, sink = (store(tmp_path / name, **(ENCODED | OTHERS)[case]) for name in "xy")
    source[:41] = X[:41]
    settings = zarr.config.to_dict(), source._async_array.codec_pipeline
    run = rs.pipeline(lambda x: x * 2 + 1, **encoding).run(source, out=sink)
    assert_same(as_others_read(tmp_path / "y"), source[...] * 2 + 1)
    assert is_encoded(run) == (case in ENCODED)
    assert (run.crossings.bytes_down < 0.7 * X.nbytes) == (case in ENCODED)
    assert (zarr.config.to_dict(), source._async_array.codec_pipeline) == settings


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "c8"])
@pytest.mark.parametrize("case", ENCODED | OTHERS)
def test_large_chunks_are_written_directly_where_the_codecs_allow(
    case, dtype, tmp_path, monkeypatch
):
    written, write = [], zarr_codecs.write_whole
    monkeypatch.setattr("residency.io.zarr_arrays._WORTH_A_CALL", 0)
    monkeypatch.setattr(zarr_codecs, "write_whole", lambda *args: written.append(write(*args)))
    x, options = (X[:20] % 3).astype(dtype), (ENCODED | OTHERS)[case]
    sink = zarr.create_array(tmp_path, shape=x.shape, dtype=dtype, chunks=CHUNKS, **options)
    sink[...], x[:8] = 1, 0
    rs.pipeline(lambda x: x[::-1].copy(), strategy="cpu").run(x, out=sink)
    assert_same(as_others_read(tmp_path), x[::-1])
    has_no_byte_order = case == "big end" and x.itemsize == 1
    assert bool(written) == (case in ENCODED | BARE or has_no_byte_order)


@pytest.mark.parametrize("dtype", ["c8", "c16", "f8"])
def test_a_big_endian_store_keeps_the_parts_of_its_numbers_in_order(dtype, tmp_path):
    x = (X + 1j if dtype[0] == "c" else X).astype(dtype)
    options = {"chunks": CHUNKS, **OTHERS["big end"]}
    source, sink = (zarr.create_array(tmp_path / name, data=x, **options) for name in "xy")
    rs.pipeline(lambda x: x * 2, strategy="cpu").run(source, out=sink)
    assert_same(sink[...], x * 2)


def test_the_padding_of_an_edge_chunk_is_the_fill_value(encoding, tmp_path):
    sink = store(tmp_path / "y", fill_value=7)
    assert is_encoded(rs.pipeline(lambda x: x + 1, **encoding).run(X, out=sink))
    sink.resize((56, 96, 48))
    assert_same(sink[...], np.pad(X + 1, [(0, 6), (0, 26), (0, 3)], constant_values=7))


def test_a_path_is_encoded_along_any_axis_and_with_halos(encoding, tmp_path):
    def work(x):
        return np.diff(np.sort(x, axis=0), axis=1).astype("f4")

    run = rs.pipeline(work, **encoding).run(X, out=tmp_path / "y.zarr")
    assert_same(as_others_read(tmp_path / "y.zarr"), work(X))
    assert is_encoded(run)


def test_without_room_on_the_device_the_host_encodes(encoding, tmp_path):
    pipeline = rs.pipeline(lambda x: x + 1, memory_limit=X.nbytes // 2, **encoding)
    run = pipeline.run(X, out=store(tmp_path / "y"))
    assert_same(as_others_read(tmp_path / "y"), X + 1)
    assert not is_encoded(run) and run.peak_device_bytes <= X.nbytes // 2


def test_no_more_room_is_looked_for_than_encoding_takes(encoding, tmp_path, monkeypatch):
    """Finding out can mean allocating it, which would fill the card."""
    device, asked = encoding["device"].device, []
    spare_bytes = device.spare_bytes
    monkeypatch.setattr(device, "spare_bytes", lambda n: asked.append(n) or spare_bytes(n))
    assert is_encoded(rs.pipeline(lambda x: x + 1, **encoding).run(X, out=store(tmp_path / "y")))
    assert 2**31 < max(asked) < 2**32


def test_the_host_encodes_if_a_pool_holds_the_room(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding["device"].device, "make_room", lambda wanted: 2**30)
    run = rs.pipeline(lambda x: x + 1, **encoding).run(X, out=store(tmp_path / "y"))
    assert_same(as_others_read(tmp_path / "y"), X + 1)
    assert not is_encoded(run)


def test_a_failed_run_leaves_the_old_store_whole(encoding, tmp_path):
    @rs.kernel(split=0, returns=lambda x: x)
    def fragile(x):
        assert int(x.max()) < 999
        return x + 1

    store(path := tmp_path / "y.zarr")[...] = X
    with pytest.raises(AssertionError):
        late = np.where(np.arange(50)[:, None, None] == 47, 999, X).astype(X.dtype)
        rs.pipeline(fragile, overwrite=True, **encoding).run(late, out=path)
    assert_same(as_others_read(path), X)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("case", ["default", "checksums", "shards", "version 2", "gzip"])
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: b"\xff" * 9 + x[9:]])
def test_a_damaged_chunk_is_named(case, damage, tmp_path):
    (source := store(tmp_path / "x", **(ENCODED | OTHERS)[case]))[...] = X
    file = tmp_path / "x" / (key := source.metadata.encode_chunk_key((1, 0, 1)))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(Exception) as raised:
        rs.pipeline(np.mean, strategy="cpu")(source)
    assert f"its chunk {key}" in notes(raised.value)


def total(path):
    assert rs.pipeline(np.sum, strategy="cpu")(rs.open(path)) == X.sum()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_a_store_too(tmp_path):
    store(path := tmp_path / "x.zarr")[...] = X
    total(path)
    (child := multiprocessing.get_context("fork").Process(target=total, args=[path])).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "filters",
    [{"compression": "gzip"}, {"compression": "gzip", "shuffle": True, "fletcher32": True}],
)
@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
def test_hdf5_is_decompressed_outside_its_lock(filters, dtype, tmp_path, monkeypatch):
    both, met, decompress = threading.Barrier(2), [], hdf5_filters.zlib.decompress

    def side_by_side(content):
        if not met:
            met.append(both.wait(60))
        return decompress(content)

    monkeypatch.setattr(hdf5_filters.zlib, "decompress", side_by_side)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        options = {"chunks": (16, 64, 32), "fillvalue": 3, **filters}
        (source := file.create_dataset("x", X.shape, dtype, **options))[:32] = X[:32]
        found = rs.pipeline(lambda x: x + 1, strategy="cpu", chunk_bytes=X.nbytes // 5)(source)
        assert_same(found, source[...] + 1)
    assert len(met) == 2


def test_a_damaged_hdf5_chunk_is_an_error(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        source = file.create_dataset("x", data=X, chunks=(16, 64, 32), compression="gzip")
        source.id.write_direct_chunk((16, 0, 0), b"\xff" * 99)
        with pytest.raises(OSError) as raised:
            rs.pipeline(np.mean, strategy="cpu")(source)
    assert "[16:32" in notes(raised.value)


def test_blocks_of_unlike_lengths_are_each_computed_once(chunked):
    months, computed = [31, 28, 31, 30] * 3, collections.Counter()

    def month(at):
        computed[at] += 1
        return np.full((months[at], 64, 64), at, "f4")

    lazy = (dask.delayed(month)(at) for at in range(12))
    blocks = [
        dask.array.from_delayed(x, (n, 64, 64), "f4") for x, n in zip(lazy, months, strict=True)
    ]
    source = rs.open(xarray.DataArray(dask.array.concatenate(blocks)))
    found = rs.pipeline(lambda x: x[:, 0, 0] + x.max((1, 2)), chunk_bytes=2**17, **chunked)(source)
    assert_same(found, np.repeat(np.arange(0, 24, 2, dtype="f4"), months))
    assert set(computed.values()) == {1}


@pytest.mark.parametrize("sink_chunks", [(32, 64, 128), (16, 64, 64), (24, 100, 128)])
def test_the_cpus_tiles_follow_the_storage_chunks(sink_chunks, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_LARGEST_CACHED", 2**19)
    x = np.random.default_rng(0).integers(0, 9, (70, 600, 1000), "u2")
    source = zarr.create_array(tmp_path / "x", data=x, chunks=(32, 64, 128))
    sink = zarr.create_array(tmp_path / "y", shape=x.shape, dtype="u2", chunks=sink_chunks)
    read, plain = [], ZarrArray._read
    monkeypatch.setattr(ZarrArray, "_read", lambda *args: read.append(args[1]) or plain(*args))
    pipeline = rs.pipeline(lambda x: (x * 2, x.sum(0)), strategy="cpu", host_limit="256MiB")
    run = pipeline.run(source, out=(sink, None))
    assert sum(math.prod(map(len, box)) for box in read) == x.size
    assert len(run.plan._schedule.stages[0].tilings) == (1 if 100 in sink_chunks else 3)
    assert_same((sink[...], run.result[1]), (x * 2, x.sum(0)))


def test_auto_counts_the_codecs_and_stays_on_the_cpu_if_they_bound_the_run(tmp_path):
    source = zarr.create_array(tmp_path / "x", shape=(256, 1024, 1024), dtype="u2")
    plan = rs.pipeline(lambda x: x.max(), device="simulated").plan(source)
    in_memory = rs.pipeline(lambda x: x.max(), strategy="cpu").plan(rs.Spec(source.shape, "u2"))
    assert plan.bound == "files" and plan.seconds > 2 * in_memory.seconds
    assert set(plan.placement.values()) == {"cpu"}
    heavy = rs.pipeline(lambda x: np.sin(np.exp(x * 1e-3)).std(), device="simulated")
    assert set(heavy.plan(source).placement.values()) == {"gpu"}
