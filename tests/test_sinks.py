"""`run(out=...)`."""

import mmap
import tempfile

import h5py
import numpy as np
import pytest
import xarray
import zarr

import residency as rs
from residency.io.boxes import is_aligned
from residency.runtime.device_context import DeviceContext
from tests.helpers import (
    STRATEGIES,
    add_one,
    along_columns,
    along_rows,
    assert_same,
    double,
    negate_on_cpu,
    notes,
    numbers,
)
from tests.stored import SINKS, Sliced, contents, in_hdf5, in_memmap, in_netcdf, in_zarr

X = numbers(23, 9, 5)


@pytest.fixture(params=["cpu", "streamed"])
def options(request, context):
    return {"strategy": request.param, "device": context, "chunk_bytes": 600}


def blank(x, **more):
    return Sliced(np.zeros_like(x), **more)


@pytest.mark.parametrize("kind", SINKS)
def test_every_kind_of_sink(kind, tmp_path, options):
    def work(x):
        return add_one(x), along_columns(x), x, x.sum(), x.max(axis=0), x[:0]

    out = [SINKS[kind](np.zeros_like(each), tmp_path) for each in work(X)]
    run = rs.pipeline(work, **options).run(X, out=out)
    assert all(found is given for found, given in zip(run.result, out, strict=True))
    assert_same(tuple(map(contents, out)), work(X))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nesting_and_results_that_are_used_again(strategy, device):
    def work(x):
        y = add_one(x)
        z = negate_on_cpu(along_columns(y))
        return {"y": y, "twice": [y, y], "z": z - z.mean(dtype=int), "n": 3, "rest": (z, "text")}

    expected = work(X.astype(int))
    sinks = [blank(expected["y"], chunks=(4, 4, 5)) for _ in range(3)]
    out = {"z": sinks[2], "y": sinks[0], "twice": (None, sinks[1]), "n": np.array(0), "rest": None}
    pipeline = rs.pipeline(work, strategy=strategy, device=device, chunk_bytes=900)
    result = pipeline.run(X.astype(int), out=out).result
    assert result["n"] is out["n"] and out["n"] == 3
    assert_same([result["twice"][0], result["rest"]], [expected["y"], expected["rest"]])
    assert_same([sink.array for sink in sinks], [expected[key] for key in "yyz"])
    assert all((sink.moved == 1).all() for sink in sinks), "A sink was read back."


@pytest.mark.parametrize("chunks", [(5, 9, 5), (4, 2, 3), (23, 2, 5), (1, 9, 5)])
@pytest.mark.parametrize("work", [along_rows, along_columns])
@pytest.mark.parametrize("host_limit", [None, 1])
def test_writes_are_aligned_to_the_sinks_chunks(chunks, work, host_limit, options, monkeypatch):
    monkeypatch.setattr("residency.io.boxes._BLOCK_BYTES", 256)
    sink = blank(X, chunks=chunks)
    rs.pipeline(work, host_limit=host_limit, **options).run(X, out=sink)
    assert_same(sink.array, work(X))
    assert (sink.moved == 1).all() and all(is_aligned(box, chunks, X.shape) for box in sink.boxes)


def test_writing_starts_long_before_reading_ends(options):
    x, read_by_then = numbers(4000, 150), []
    source = Sliced(x)
    sink = blank(x, hook=lambda box: read_by_then.append(len(source.boxes)))
    rs.pipeline(add_one, **options | {"chunk_bytes": 6000, "device": "simulated"}).run(
        source, out=sink
    )
    assert read_by_then[0] < len(source.boxes) / 4


def test_a_pinned_out_is_downloaded_in_place(hardware):
    context, x = DeviceContext(hardware), numbers(2**21)
    pipeline = rs.pipeline(add_one, strategy="streamed", device=context)
    pinned, out = pipeline(x), pipeline(x)
    context.release()
    pipeline.run(pinned, out=out)
    assert_same(out, x + 2)
    assert context.staging_bytes == 0


@pytest.mark.parametrize(
    ("out", "error", "text"),
    [
        (np.zeros((23, 9), "f4"), rs.PlanError, r"out is float32\[23,9\], and the result is"),
        (np.zeros(X.shape), rs.PlanError, "(?s)out is float64.*astype"),
        ((X.copy(), X.copy()), rs.PlanError, "Nest out like the result"),
        ({}, rs.PlanError, "Nest out like the result"),
        (np.broadcast_to(X[0], X.shape), rs.InputError, "out is read-only"),
        (3, rs.InputError, "out is a int"),
        (np.ma.zeros(X.shape, "f4"), rs.InputError, "out is a masked array"),
        (xarray.DataArray(X.copy()), rs.InputError, r"out\.data"),
    ],
)
def test_a_wrong_out_is_refused_before_any_work(out, error, text, options):
    source = Sliced(X)
    with pytest.raises(error, match=text):
        rs.pipeline(lambda x: along_columns(x - x.mean()), **options).run(source, out=out)
    assert source.boxes == []


def test_files_that_are_open_for_reading_are_refused(tmp_path):
    dataset, array = in_hdf5(X, tmp_path), in_zarr(X, tmp_path)
    path = dataset.file.filename
    dataset.file.close()
    mapped = np.load(in_memmap(X, tmp_path).filename, mmap_mode="r")
    for out in (h5py.File(path)["x"], zarr.open(array.store.root, mode="r"), mapped):
        with pytest.raises(rs.InputError, match="out is read-only"):
            rs.pipeline(add_one).run(X, out=out)


def test_out_and_the_device_do_not_mix():
    staying = rs.pipeline(add_one, device="simulated", strategy="resident", output="device")
    with pytest.raises(rs.OptionError, match="one of the two"):
        staying.run(X, out=X.copy())
    with pytest.raises(rs.InputError, match="out is on the device"):
        rs.pipeline(add_one).run(X, out=staying(X))
    staying.options(output="host").run(staying(X), out=(out := X.copy()))
    assert_same(out, X + 2)


def overlapping(folder):
    x, mapped, dataset = X.copy(), in_memmap(X, folder), in_hdf5(X, folder)
    array, variable, kept = in_zarr(X, folder), in_netcdf(X, folder), in_zarr(X, None)
    dataset.file["alias"] = dataset
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource(dataset)
    yield from [(x, x), (x, x[::-1]), (Sliced(x), x), (xarray.DataArray(x), x), (x, Sliced(x))]
    yield mapped, np.load(mapped.filename, mmap_mode="r+")
    yield dataset, dataset.file["alias"]
    yield dataset.astype("f4"), dataset
    yield dataset.file.create_virtual_dataset("virtual", layout), dataset
    yield array, zarr.open(f"{array.store.root}/../{array.store.root.name}", mode="r+")
    yield kept, zarr.open(kept.store)
    yield variable, variable.group()["x"]
    named = in_zarr(X, None, dimension_names=list("abc"))
    group = zarr.open_group(folder / "group.zarr")
    inner = group.create_array("x", data=named[...], dimension_names=list("abc"))
    for chunks in (None, {}):
        opened = xarray.open_zarr(folder / "group.zarr", chunks=chunks, consolidated=False)["x"]
        yield from [(opened, inner), (opened.T.T + 1, inner)][: 1 if chunks is None else 2]
    series = xarray.DataArray(x.ravel()).to_series()
    yield rs.open(type(series)(x.ravel(), copy=False)), x.ravel()
    with open(mapped.filename, "r+b") as file, tempfile.TemporaryFile() as nameless:
        yield np.ndarray(X.shape, X.dtype, mmap.mmap(file.fileno(), 0), mapped.offset), mapped
        (holder := Sliced(X)).file = file
        yield holder, mapped
        nameless.write(X.tobytes())
        yield tuple(np.memmap(nameless, X.dtype, "r+", shape=X.shape) for _ in range(2))


def test_an_out_that_overlaps_an_input_is_refused(tmp_path):
    for source, out in overlapping(tmp_path):
        with pytest.raises(rs.InputError, match=r"^out overlaps frames"):
            rs.pipeline(lambda frames: frames[::-1] + 1).run(source, out=out)
        assert contents(out).sum() == X.sum()
    with pytest.raises(rs.InputError, match=r"^out\[1\] overlaps out\[0\]"):
        rs.pipeline(lambda x: (x + 1, x + 2)).run(X, out=[X.copy()] * 2)


def test_neighbours_do_not_overlap(tmp_path):
    pair, mapped = np.stack([X, X], -1), in_memmap(np.stack([X, X]), tmp_path)
    dataset, group = in_hdf5(X, tmp_path), zarr.open_group(tmp_path / "group.zarr")
    for source, out in [
        (pair[..., 0], pair[..., 1]),
        (mapped[0], mapped[1]),
        (dataset, dataset.file.create_dataset("y", data=X)),
        (group.create_array("x", data=X), group.create_array("xx", data=X)),
        (in_zarr(X, None), in_zarr(X, None)),
    ]:
        rs.pipeline(add_one).run(source, out=out)
        assert_same([contents(source), contents(out)], [X, X + 1])


def test_results_whose_shapes_are_known_only_later(options):
    select = rs.kernel(lambda x: x[x > 4], split=0, returns=rs.Spec(None, "f4"))
    both = rs.kernel(lambda x: (x.sum(axis=0), x[:3] * 2))

    def work(x):
        y = add_one(x)
        return y, double(select(y)), both(y)

    y, selected, (total, some) = work(x := X.ravel())
    out = (blank(y), blank(selected), (blank(np.array(total)), blank(some)))
    rs.pipeline(work, **options).run(x, out=out)
    assert_same([s.array for s in (*out[:2], *out[2])], [y, selected, total, some])
    assert (out[0].moved == 1).all()
    with pytest.raises(rs.PlanError, match=r"out\[1\] is float32\[3\]") as caught:
        rs.pipeline(work, **options).run(x, out=(blank(y), blank(some), None))
    assert "Nothing was written to out[1]." in notes(caught.value)


def test_a_stage_that_runs_out_of_memory_writes_again(device):
    @rs.kernel(split=0, returns=lambda x: x)
    def wasteful(x):
        return np.tile(x, (1, 60 if float(x[0, 0]) > 100 else 1))[:, : x.shape[1]] + 1

    def work(x):
        y = double(x)
        return y, wasteful(y - y.min())

    x = np.repeat(np.arange(400, dtype=np.float32), 256).reshape(400, 256)
    out = [blank(x, chunks=(7, 256)) for _ in range(2)]
    options = {"strategy": "streamed", "chunk_bytes": "64KiB", "memory_limit": "1MiB"}
    run = rs.pipeline(work, device=device, **options).run(Sliced(x), out=out)
    assert_same([sink.array for sink in out], [2 * x, 2 * x + 1])
    assert run.crossings.bytes_down > 2 * x.nbytes


def test_a_kernel_that_changed_its_dtype_is_not_refused_for_its_old_one():
    kinds = [np.float32]
    cast = rs.kernel(lambda x: x.astype(kinds[0]).cumsum(axis=1, dtype=kinds[0]), split=0)
    pipeline = rs.pipeline(cast)
    for kinds[0] in (np.float32, np.int16):
        pipeline.run(X, out=(out := np.zeros(X.shape, kinds[0])))
        assert_same(out, cast(X))


@pytest.mark.parametrize("in_memory", [False, True])
def test_large_zarr_chunks_outlive_the_staging_slots(in_memory, tmp_path, device):
    x = numbers(21, 2**18)
    out = in_zarr(0 * x, None if in_memory else tmp_path, chunks=(2, 2**18), compressors=None)
    pipeline = rs.pipeline(add_one, strategy="streamed", device=device, chunk_bytes="5MiB")
    pipeline.run(x, out=out)
    pipeline.run(0 * x, out=0 * x)
    assert_same(contents(out), x + 1)


def test_sinks_that_would_lose_the_result_are_refused(tmp_path):
    private = np.load(in_memmap(X, tmp_path).filename, mmap_mode="c")
    packed = in_netcdf(X.astype(np.int16), tmp_path)
    packed.scale_factor = np.float32(0.5)
    for out, text in ((private, "copy-on-write"), (packed, "set_auto_scale")):
        with pytest.raises(rs.InputError, match=text):
            rs.pipeline(add_one).run(X, out=out)
    packed.set_auto_scale(False)
    rs.pipeline(lambda x: (2 * x).astype(np.int16)).run(X, out=packed)
    assert_same(contents(packed), (2 * X).astype(np.int16))
