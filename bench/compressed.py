"""Compressed stores of camera frames, beside each part alone and dask.array.

The files are in the system's cache. Each figure is the better of two calls.
"""

import functools
import importlib.util
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np

import residency as rs
from bench.checking import judged
from bench.cluster import started
from bench.footprint import Footprint
from residency.core.units import MIB
from residency.runtime.threads import CORES

CHUNK, SIDE = (32, 256, 256), 2048
ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}


def mean(x):
    return x.mean()


def corrected(x):
    return np.maximum(x, 110) - 100


def frames():
    """One row of chunks: a smooth scene with shot noise, on a pedestal."""
    y, x = np.ogrid[:SIDE, :SIDE]
    scene = 75 * (1.1 + np.sin(x / 97) * np.cos(y / 61))

    def frame(seed):
        return (100 + np.random.default_rng(seed).poisson(scene)).astype(np.uint16)

    with ThreadPoolExecutor() as threads:
        return np.stack(list(threads.map(frame, range(CHUNK[0]))))


def empty_store(path, rows):
    import zarr

    shape = (rows * CHUNK[0], SIDE, SIDE)
    return zarr.create_array(path, shape=shape, dtype="u2", chunks=CHUNK, overwrite=True)


def filled_store(path, row, rows):
    """Its rows of chunks are links to the same files."""
    (array := empty_store(path, rows))[: len(row)] = row
    for at in range(1, rows):
        shutil.copytree(
            path / "c/0", path / f"c/{at}", copy_function=lambda a, b: Path(b).hardlink_to(a)
        )
    return array


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def best(call, before=lambda: None, repeats=2):
    times = []
    for _ in range(repeats):
        given, start = before(), time.perf_counter()
        call(*[given] * (given is not None))
        times.append(time.perf_counter() - start)
    return min(times)


def parts_alone(folder, row, rows, baselines):
    import numcodecs
    import tensorstore
    import zarr

    path, codec, figures = folder / "x.zarr", numcodecs.Zstd(0), {}
    if baselines:
        figures["zarr-python reads"] = best(lambda: zarr.open_array(path)[...], repeats=1)
    for name, settings in {
        "zarrs": ZARRS,
        "the fused pipeline": {
            "codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"
        },
    }.items():
        with zarr.config.set(settings):
            if name == "zarrs" or hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):
                figures[f"{name} reads"] = best(lambda: zarr.open_array(path)[...])
    opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()
    figures["tensorstore reads"] = best(lambda: opened.read().result())
    encoded = [file.read_bytes() for file in (path / "c/0").glob("*/*")]
    plain = [corrected(np.frombuffer(codec.decode(each), "u2")) for each in encoded]
    with ThreadPoolExecutor(CORES) as threads:
        for name, work, given in [
            ("decodes", codec.decode, encoded),
            ("encodes", codec.encode, plain),
        ]:
            figures[f"libzstd {name}"] = best(
                lambda work=work, given=given: sum(
                    threads.map(lambda x: len(work(x)), given * rows)
                )
            )
    return figures


def with_cupy(block):
    import cupy as cp

    return corrected(cp.asarray(block)).get()


def hdf5(folder, row, rows, baselines):
    import h5py

    with h5py.File(folder / "x.h5", "w") as file:
        options = {"chunks": CHUNK, "compression": "gzip", "compression_opts": 1}
        stored = file.create_dataset("x", (rows * len(row), SIDE, SIDE), "u2", **options)
        stored[: len(row), : CHUNK[1]] = row[:, : CHUNK[1]]
        for x in range(0, SIDE, CHUNK[2]):
            content = stored.id.read_direct_chunk((0, 0, x))[1]
            for t, y in np.ndindex(rows, SIDE // CHUNK[1]):
                stored.id.write_direct_chunk((t * CHUNK[0], y * CHUNK[1], x), content)
    with h5py.File(folder / "x.h5") as file:
        pipeline = rs.pipeline(mean)
        np.testing.assert_allclose(pipeline(file["x"]), row[:, : CHUNK[1]].mean())
        theirs = {"h5py reads": best(lambda: file["x"][...], repeats=1)} if baselines else {}
        return theirs | {"gzip HDF5 to a mean": best(lambda: pipeline(file["x"]))}


def measure(nbytes, baselines):
    row, rows = frames(), 2 * nbytes // (256 * MIB)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, out = filled_store(folder / "x.zarr", row, rows), folder / "y.zarr"
        figures, sizes = parts_alone(folder, row, rows, baselines), {}

        def stored(label, call, repeats=2):
            figures[label] = best(call, lambda: empty_store(out, rows), repeats)
            np.testing.assert_array_equal(rs.open(out)[-len(row) :], corrected(row))
            sizes[label] = size_of(out)

        def ours(**options):
            pipeline = rs.pipeline(corrected, **options)
            return lambda sink: pipeline.run(source, out=sink)

        def by_dask(sink, work=corrected, **options):
            blocks = da.from_zarr(source).map_blocks(work, dtype="u2")
            return blocks.store(sink, lock=False, **options)

        def on_worker(client, sink):
            with client.as_current():
                client.compute(by_dask(sink, with_cupy, compute=False), sync=True)

        on_gpu = {"strategy": "streamed"}
        for label, options in {"to a mean": {}, "to a mean, on the GPU": on_gpu}.items():
            np.testing.assert_allclose(
                (pipeline := rs.pipeline(mean, **options))(source), row.mean()
            )
            figures[label] = best(lambda pipeline=pipeline: pipeline(source))
        stored("to a store, on the CPU", ours(strategy="cpu"))
        if baselines:
            figures["dask.array to a mean"] = best(da.from_zarr(source).mean().compute, repeats=1)
            stored("dask.array to a store", by_dask, 1)
        if importlib.util.find_spec("nvidia.nvcomp"):
            stored("to a store, with nvCOMP", ours(), 3)
            with started(1, CORES) as client:
                stored("the same on a worker", ours(client=client, **on_gpu), 3)
                if baselines:
                    stored("dask.array with CuPy there", functools.partial(on_worker, client), 1)
        figures |= hdf5(folder, row, max(rows // 4, 1), baselines)
        for array in (source, filled_store(folder / "long.zarr", row, 10 * rows)) * baselines:
            with Footprint() as footprint:
                figures["ten times the size"] = best(lambda array=array: pipeline(array), repeats=1)
            print(f"For {array.nbytes // MIB:,} MiB, host memory grew by {footprint.host // MIB}.")
    return report(figures, sizes)


def report(figures, sizes):
    reader = min(figures[key] for key in figures if key.endswith("reads") and "h5py" not in key)
    codec = figures["libzstd decodes"] + figures["libzstd encodes"]
    known = figures | {"reader": reader, "codec": codec}
    on_gpu, by_dask = "to a store, with nvCOMP", "dask.array to a store"
    ratios = [
        ("a mean: 1.25× the fastest reader", "to a mean", "reader", 1.25),
        ("a store: 1.25× libzstd", "to a store, on the CPU", "codec", 1.25),
        ("HDF5: 0.2× h5py", "gzip HDF5 to a mean", "h5py reads", 0.2),
        ("ten times the size: 11.5×", "ten times the size", "to a mean, on the GPU", 11.5),
        ("nvCOMP: 0.25× dask.array", on_gpu, by_dask, 0.25),
        ("a worker: 0.33×", "the same on a worker", "dask.array with CuPy there", 1 / 3),
    ]
    targets = [
        (name, known[one] / known[other], known[one] / known[other] <= most)
        for name, one, other, most in ratios
        if one in known and other in known
    ]
    if on_gpu in sizes:
        larger = sizes[on_gpu] / sizes["to a store, on the CPU"]
        targets.append(("nvCOMP: files 1.1× as large", larger, larger <= 1.1))
    print("\nCompressed stores\n")
    return judged([["", "ms"], *([key, f"{1e3 * x:,.0f}"] for key, x in figures.items())], targets)
