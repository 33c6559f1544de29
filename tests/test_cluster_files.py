"""Workers open files and write Zarr themselves. Where they cannot, the client does it for them."""

import logging
import os
import pickle
import shutil
from contextlib import ExitStack
from dataclasses import replace

import dask.array
import h5py
import netCDF4
import numpy as np
import pytest
import tifffile
import xarray
import zarr

import residency as rs
from residency.io.sharing import shared
from tests.helpers import along_columns, assert_same, double, notes, numbers
from tests.random_chains import padded_sum
from tests.stored import SINKS, SOURCES, Sliced, contents, in_hdf5, in_memmap, in_netcdf, in_zarr

X = numbers(45, 8)
around = rs.kernel(
    lambda x: padded_sum(x, 0, 2, 1, "wrap"), split=0, halo={0: (2, 1)}, periodic=True
)


@pytest.fixture
def on(client):
    options = {"client": client, "device": "simulated", "strategy": "streamed", "chunk_bytes": 150}
    return lambda fn, **more: rs.pipeline(fn, **options | more)


def read_only_hdf5(x, folder, **options):
    file = in_hdf5(x, folder, **options).file
    path = file.filename
    file.close()
    return h5py.File(path, "r")["x"]


SHARED = {
    "memmap": in_memmap,
    "Fortran memmap": SOURCES["Fortran memmap"],
    "reversed memmap": lambda x, folder: in_memmap(np.tile(x[::-1], 2), folder)[::-1, 8:],
    "read-only HDF5": read_only_hdf5,
    "read-only chunked HDF5": lambda x, f: read_only_hdf5(x, f, chunks=(4, 4), compression="gzip"),
    "Zarr": in_zarr,
    "sharded Zarr": SOURCES["sharded Zarr"],
    "xarray": SOURCES["xarray"],
}


@pytest.mark.parametrize("kind", SOURCES | SHARED)
def test_every_source(kind, on, tmp_path):
    source = (SOURCES | SHARED)[kind](X, tmp_path)
    run = on(lambda x: (around(x), x[5:] - x.max())).run(source)
    assert_same(run.result, (around(X), X[5:] - X.max()))
    assert (run.network_bytes < 2 * X.nbytes) == (kind in SHARED)


@pytest.mark.parametrize("kind", SINKS)
def test_every_sink(kind, on, tmp_path):
    sink = SINKS[kind](np.zeros_like(X), tmp_path)
    run = on(around).run(in_zarr(X, tmp_path), out=sink)
    assert run.result is sink
    assert_same(contents(sink), around(X))
    assert run.network_bytes == (0 if kind in ("Zarr", "sharded Zarr") else X.nbytes)


@pytest.mark.parametrize("chunks", [(45, 3), (45, 8), (44, 8), (1, 1)])
@pytest.mark.parametrize("fn", [double, along_columns, lambda x: x[::-1] + 1])
def test_no_two_workers_write_one_chunk(fn, chunks, on, tmp_path):
    x = X[:, :2] if chunks == (1, 1) else X
    sink = in_zarr(np.zeros_like(x), tmp_path, chunks=chunks)
    sink.store.root = tmp_path / "log"  # Every write then leaves a line.
    shutil.copytree(next(tmp_path.glob("*.zarr")), sink.store.root)
    sink.store.__class__ = Logged
    on(fn, chunk_bytes=x.nbytes // 9).run(x, out=sink)
    written = (tmp_path / "written").read_text().split()
    assert len(written) == len(set(written)) == sink.nchunks
    assert_same(sink[...], fn(x))
    assert {path.name for path in sink.store.root.iterdir()} == {"c", "zarr.json"}


class Logged(zarr.storage.LocalStore):
    async def set(self, key, value):
        self.set_sync_note(key)
        await super().set(key, value)

    def set_sync(self, key, value):
        self.set_sync_note(key)
        super().set_sync(key, value)

    def set_sync_note(self, key):
        with open(self.root.parent / "written", "a") as file:
            file.write(f"{key}\n")


def test_several_results_with_and_without_a_place(on, tmp_path):
    def several(x):
        y = double(x)
        return {"y": y, "again": y, "centred": y - y.max(), "top": y.max(axis=0), "x": x}

    expected = several(X)
    out = {
        key: in_zarr(np.zeros_like(expected[key]), tmp_path) for key in ("y", "centred", "top", "x")
    }
    result = on(several).run(X, out=out | {"again": None}).result
    assert_same({key: contents(array) for key, array in result.items()}, expected)


def test_relative_paths_do_not_depend_on_the_workers_folder(on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, sink = (
        zarr.create_array("in.zarr", data=X),
        zarr.create_array("out.zarr", data=X, chunks=(5, 8)),
    )
    assert on(double).run(source, out=sink).network_bytes == 0
    assert_same(sink[...], 2 * X)


def test_tiff_stacks_are_opened_by_the_workers(command, client, tmp_path):
    tifffile.imwrite("x.tif", stack := numbers(9, 6, 5), photometric="minisblack")
    flags = ["--scheduler", client.scheduler.address, "--chunk-bytes", "200", "--json"]
    assert (
        '"network_bytes": 0,\n  "workers'
        in command("run", "p.py:rows", "x.tif", "-o", "y.zarr", *flags).out
    )
    assert_same(zarr.open_array("y.zarr")[...], np.cumsum(stack, axis=1))


def test_a_file_that_was_replaced_or_changed_in_memory_is_read_as_the_caller_sees_it(on, tmp_path):
    replaced, private = in_memmap(X, tmp_path), np.load(in_memmap(X, tmp_path).filename, "c")
    os.replace(in_memmap(X + 1, tmp_path).filename, replaced.filename)
    private[3] = 0
    assert_same(on(double)(replaced), 2 * X)
    assert_same(on(double)(private), 2 * np.array(private))


def test_workers_with_their_own_copy_of_a_store_do_not_use_it(on, client, tmp_path, caplog):
    """Each process has another folder at this path, as machines without shared storage do."""
    here, there = tmp_path / "here", tmp_path / "there"
    zarr.create_array(here / "in", data=X), zarr.create_array(here / "out", data=0 * X)
    shutil.copytree(here, there)
    os.utime(there / "in" / "zarr.json", (0, 0))
    before = os.getcwd()
    try:
        os.chdir(here), client.run(os.chdir, there)
        source, sink = (zarr.open_array(f"/proc/self/cwd/{name}") for name in ("in", "out"))
        with caplog.at_level(logging.WARNING, "residency"):
            on(double).run(source, out=sink)
    finally:
        os.chdir(before), client.run(os.chdir, before)
    assert_same(zarr.open_array(here / "out")[...], 2 * X)
    assert not zarr.open_array(there / "out")[...].any()
    assert "x goes through the client" in caplog.text and "out goes through" in caplog.text


def test_the_graph_does_not_grow_with_a_file(on, client, tmp_path, monkeypatch):
    graphs, get = [], client.get

    def spy(graph, keys, **options):
        graphs.append((len(graph), len(pickle.dumps(graph))))
        return get(graph, keys, **options)

    monkeypatch.setattr(client, "get", spy)
    for megabytes in (50, 200):
        x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (megabytes, 2**20))
        x[-1, -1] = 7
        assert on(lambda x: x.max(), chunk_bytes=None, strategy="cpu")(x) == 7
    (tasks, nbytes), larger = graphs
    assert tasks == larger[0] and larger[1] < nbytes + 100 < 50_000


def test_a_failure_says_what_was_written(on, tmp_path):
    @rs.kernel(split=0, returns=lambda x: x)
    def fussy(x):
        return x * {False: 1}[bool((x < 0).any())]

    x, sink = np.where(np.arange(45)[:, None] == 44, -1, X), in_zarr(0 * X, tmp_path)
    with pytest.raises(KeyError) as raised:
        on(fussy).run(x, out=sink)
    assert "Writing to out had begun" in notes(raised.value) or "out was written in" in notes(
        raised.value
    )
    assert not list(sink.store.root.glob(".z*"))


@pytest.mark.parametrize("kind", ["netCDF", "xarray"])
def test_a_replaced_netcdf_file_is_read_as_the_caller_has_it_open(kind, on, tmp_path):
    in_netcdf(X, tmp_path).group().close()
    (path,) = tmp_path.iterdir()
    opened = netCDF4.Dataset(path) if kind == "netCDF" else xarray.open_dataset(path, cache=False)
    with opened:
        in_netcdf(X + 1, tmp_path).group().close()
        os.replace(next(other for other in tmp_path.iterdir() if other != path), path)
        assert_same(on(double)(opened["x"]), 2 * X)


def test_a_virtual_dataset_is_not_read_as_its_fill_value(on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("elsewhere")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource("part.h5", "x", X.shape)
    with h5py.File("part.h5", "w") as part, h5py.File("elsewhere/all.h5", "w") as file:
        part["x"] = X
        file.create_virtual_dataset("x", layout)
    with h5py.File("elsewhere/all.h5") as file:
        assert_same(on(double)(file["x"]), 2 * X)


def test_a_source_stays_readable_while_its_file_is_written(tmp_path):
    both = in_memmap(np.stack([X, X]), tmp_path)
    source = pickle.loads(pickle.dumps(shared("x", both[0])))
    with ExitStack() as stack:
        source.open(stack)
        os.utime(both.filename, (0, 0))
        assert_same(np.array(source.open(stack)), X)
        with pytest.raises(rs.InputError, match="missing or different here"):
            replace(source, token="in another process").open(stack)


def test_the_client_too_writes_each_chunk_once(on):
    sink = Sliced(0 * X, chunks=(20, 8))
    on(double).run(X, out=sink)
    assert_same(sink.array, 2 * X)
    assert sorted((box[0].start, box[0].stop) for box in sink.boxes) == [
        (0, 20),
        (20, 40),
        (40, 45),
    ]


@pytest.mark.parametrize("place", ["a.nc", "a.zarr", "t*.tif", "a.npz"])
def test_workers_open_what_was_opened_by_name(place, on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = xarray.Dataset({"t": (("time", "x"), X)}, {"time": np.arange(45)})
    packing = {"t": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    data.to_netcdf("a.nc", encoding=packing)
    data.to_zarr("a.zarr", encoding=packing, consolidated=False)
    np.savez("a.npz", X)
    for number, row in enumerate(X):
        tifffile.imwrite(f"t{number}.tif", row[None])
    run = on(around).run(source := rs.open(place), out="y.zarr:/y")
    found = xarray.load_dataset("y.zarr", consolidated=False).y
    assert_same(found.values.reshape(X.shape), around(X).astype(source.dtype))
    assert ("time" in found.coords) == (place in ("a.nc", "a.zarr"))
    assert (run.network_bytes == 0) == (place != "a.npz")


def test_a_sink_that_delayed_tasks_read_is_written_last(on, tmp_path):
    z = in_zarr(X, tmp_path, chunks=(1, 8))
    rows = [dask.delayed(lambda at: z[at : at + 1])(at) for at in reversed(range(45))]
    source = dask.array.concatenate([dask.array.from_delayed(row, (1, 8), X.dtype) for row in rows])
    on(around).run(source, out=z)
    assert_same(z[...], around(X[::-1]))
