"""On a Dask cluster: one worker's pace, the bytes as workers are added, and the graph's cost.

The peer runs once for each of two block sizes, and the faster counts. Its tasks map the file
themselves, and write whole Zarr chunks. A graph's time covers tracing, planning, building and
pickling, for workers that exist only on paper.
"""

import contextlib
import logging
import os
import pickle
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import residency as rs
from bench import files
from bench.checking import WrongResultError, in_turns, judged, timed
from bench.workloads import WORKLOADS
from residency.cli import demo
from residency.core.costs import Gpu
from residency.core.units import GIB, MIB, format_bytes
from residency.distributed.cluster import WorkerPool
from residency.distributed.futures import Futures
from residency.distributed.gpu_assignment import GpuAssignment
from residency.distributed.partitioned_call import PartitionedCall, SlabAssignment
from residency.distributed.results import ResultCollector
from residency.distributed.submission import Submission
from residency.io.regions import Region
from residency.io.sharing import shared
from residency.runtime.device_context import Tuning
from residency.runtime.host_budget import HostBudget
from residency.runtime.output_targets import GivenArrays, OutputTargets
from residency.runtime.store import Store
from residency.runtime.threads import CORES

LOCAL, ON_A_WORKER = "Residency, in this process", "Residency, through one worker"
WRITING = "writing alone, with no GPU"
STORES = {"Zarr with zstd": {}, "Zarr, uncompressed": {"compressors": None}}
#: Frames in each of the peer's blocks.
PEERS_BLOCKS = (8, 32)


@contextlib.contextmanager
def started(workers, threads, **options):
    import distributed

    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            silence_logs=logging.ERROR,
            **loopback,
        ) as cluster,
        distributed.Client(cluster, **options) as client,
    ):
        yield client


def read_block(path, frames, block_id):
    return np.load(path, "r")[block_id[0] * frames :][:frames]


def with_cupy(block):
    """One upload, the kernels and one download."""
    import cupy

    return demo.chain5.__wrapped__(cupy.asarray(block)).get()


def measure_pace(nbytes, device="cuda", on_a_block=with_cupy, stores=STORES):
    """From .npy to Zarr. The peer's tasks open the file themselves, and write whole chunks."""
    shape = (8 * nbytes // files.FRAME_BYTES, *files.FRAME)
    with tempfile.TemporaryDirectory() as folder, started(1, CORES) as client:
        source = Path(folder, "x.npy")
        files.fill(np.lib.format.open_memmap(source, "w+", "f4", shape))
        os.sync()  # Or else the first contenders would share the disk with this.
        client.submit(on_a_block, files.frames()[:1], pure=False).result()
        pipeline = demo.chain5.options(device=device)
        return all([_race(name, source, client, pipeline, on_a_block) for name in stores])  # noqa: C419


def _race(name, source, client, pipeline, on_a_block):
    import dask.array
    import zarr

    x, target = np.load(source, "r"), source.with_name("y.zarr")

    def sink():
        options = {"chunks": (files.FRAMES, *files.FRAME), "config": {"write_empty_chunks": True}}
        return zarr.create_array(target, shape=x.shape, dtype="f4", **options, **STORES[name])

    def checked(_):
        files.check(zarr.open(target))
        files.remove(target)

    def peer(frames):
        chunks = dask.array.core.normalize_chunks((frames, *files.FRAME), x.shape)
        like = np.empty((0, 0, 0), "f4")
        blocks = dask.array.map_blocks(read_block, source, frames, chunks=chunks, meta=like)
        return lambda: blocks.map_blocks(on_a_block, meta=like).store(sink(), lock=False)

    def writing():
        array, results = sink(), files.CHAIN.plain(files.frames())

        def write(part, _):
            array[part] = results[part.start % len(results) :][: files.FRAMES]

        return files.on_threads(CORES, write, len(x))

    racing = {
        LOCAL: (lambda: pipeline.run(x, out=sink()), checked),
        ON_A_WORKER: (lambda: pipeline.options(client=client).run(x, out=sink()), checked),
    }
    times = in_turns(racing, 2)
    for frames in PEERS_BLOCKS:
        blocks = f"dask.array with CuPy, blocks of {format_bytes(frames * files.FRAME_BYTES)}"
        times[blocks] = timed(peer(frames), 1, checked)
    times[WRITING] = timed(writing(), 1, checked)
    medians = {contender: statistics.median(each) for contender, each in times.items()}
    rows = [[f".npy to {name}, {x.nbytes / GIB:g} GiB", "median seconds", "runs"]]
    rows += [[each, f"{medians[each]:.2f}", str(len(laps))] for each, laps in times.items()]
    ours, local, _ = map(medians.pop, (ON_A_WORKER, LOCAL, WRITING))
    slower, faster = ours / local, min(medians.values()) / ours
    print()
    targets = [("within 1.25× of the local run", slower, slower <= 1.25)]
    return judged(rows, [*targets, ("3× faster than dask.array with CuPy", faster, faster >= 3)])


def measure_slabs(nbytes):
    return all([_link_bytes(nbytes), _graphs(), _network(nbytes // 4)])


def _link_bytes(nbytes):
    """The workloads at their own length along the cut axis, with smaller slices."""
    rng = np.random.default_rng(0)
    inputs = {
        "chain5": WORKLOADS["chain5"].arguments(nbytes // 8),
        "spectra": WORKLOADS["spectra"].arguments(nbytes // 8),
        "volume": (rng.random((nbytes // 4 // MIB, 256, 256), np.float32),),
        "standardize": (rng.integers(0, 2**16, (nbytes // 2 // MIB, 256, 256), np.uint16),),
    }
    ratios = {name: [] for name in inputs}
    for workers in (1, 2, 4):
        with started(workers, 1) as client:
            for name, arguments in inputs.items():
                local = WORKLOADS[name].pipeline().options(device="simulated", strategy="streamed")
                run = local.options(client=client).run(*arguments)
                if not np.allclose(
                    run.result, local(*arguments), atol=1e-4 + (name == "standardize")
                ):
                    raise WrongResultError(name)
                ratios[name].append(run.crossings.nbytes / local.plan(*arguments).crossings.nbytes)
    rows = [["link bytes over the local plan's", "1 worker", "2", "4"]]
    rows += [[name, *(f"{ratio:.3f}" for ratio in each)] for name, each in ratios.items()]
    worst = max(map(max, ratios.values()))
    print()
    return judged(rows, [("within 1.1× on simulated devices", worst, worst <= 1.1)])


def _graphs():
    """All that the client does between the workers' answers and sending the graph."""
    import zarr

    gpu = Gpu("NVIDIA H100", 80 * GIB)
    assignments = {
        f"tcp://127.0.0.1:{1000 + n}": GpuAssignment("cuda:0", gpu, None, 128 * GIB)
        for n in range(64)
    }
    pool = WorkerPool(Tuning().machine(gpu), assignments)
    rows, slowest = [["1 TiB over 64 workers", "seconds", "tasks", "pickled"]], 0.0
    turn = rs.kernel(lambda x: np.cumsum(x, axis=0), split=1, returns=lambda x: x)
    rows_first = rs.kernel(lambda x: np.cumsum(x, axis=1), split=0, returns=lambda x: x)
    pipelines = {name: WORKLOADS[name].pipeline() for name in ("chain5", "volume", "standardize")}
    pipelines["a change of axis"] = rs.pipeline(lambda x: turn(rows_first(x)))
    with tempfile.TemporaryDirectory() as folder, started(0, 1):
        for name, pipeline in pipelines.items():
            dtypes = ("u2", "u1") if name == "standardize" else ("f4", "f4")
            shape = (2**20 // np.dtype(dtypes[0]).itemsize, *files.FRAME)
            chunks = (256, 4, 1024) if name == "a change of axis" else (2, *files.FRAME)
            x, out = (
                zarr.create_array(Path(folder, name, end), shape=shape, dtype=dtype, chunks=chunks)
                for end, dtype in zip(("x", "out"), dtypes, strict=True)
            )
            began = time.perf_counter()
            graph = _built(pipeline, x, out, pool).graph.finished()
            nbytes = len(pickle.dumps(graph))
            slowest = max(slowest, seconds := time.perf_counter() - began)
            rows.append([name, f"{seconds:.2f}", str(len(graph)), format_bytes(nbytes)])
    print()
    return judged(rows, [("within 2 s", slowest / 2, slowest < 2)])


def _built(pipeline, x, out, pool):
    call = pipeline._call("run", (x,), {})
    trace, output_targets = call.trace(fresh=True), OutputTargets(GivenArrays(out))
    budget = HostBudget(output_targets=output_targets)
    output_targets.begin(trace, budget.scratch)
    output_targets.bind(trace)
    sources = {key: shared("x", array) for key, array in trace.on_host.items()}
    collector = ResultCollector(
        Store(budget),
        lambda sink: shared("out", Region.of(sink), writing=True),
    )
    job = PartitionedCall(call, trace, pool, set(sources))
    return Submission(
        job, trace.graph(), SlabAssignment(pool), sources, Futures(), collector, "run"
    )


def _network(nbytes):
    """An array in the client's memory, there and back, with next to no work."""
    x, copy = np.ones((nbytes // MIB, MIB), np.uint8), rs.pipeline(lambda x: x + 1, strategy="cpu")

    def check(result):
        if not (result == 2).all():
            raise WrongResultError("network")

    rows = [[f"{format_bytes(nbytes)} to two workers and back", "GB/s of input"]]
    for direct in (False, True):
        with started(2, 1, direct_to_workers=direct) as client:
            laps = timed(lambda: copy.options(client=client)(x), 4, check)[1:]
        rows.append(
            [f"direct_to_workers={direct}", f"{nbytes / statistics.median(laps) / 1e9:.2f}"]
        )
    print()
    return judged(rows, [])
