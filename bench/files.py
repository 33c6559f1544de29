"""From file to file: how time and host memory grow, and the pace against each part alone.

Files stay in the system's cache and are not synced, so these are no disk's rates. Reading alone is
raw reads of the same file, and writing alone is from results in memory. Each uses the number of
threads that did best on an eighth of the data.
"""

import contextlib
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import residency as rs
from bench.checking import WrongResultError, in_turns, judged, timed
from bench.workloads import WORKLOADS
from residency.cli import demo, main
from residency.core.units import GIB, MIB
from residency.runtime.threads import CORES

FRAME = (1024, 1024)
FRAME_BYTES = 4 * MIB
#: Frames in a chunk of the Zarr array, and in each call of the reading and writing that run alone.
FRAMES = 2
DISTINCT_FRAMES = 32
#: A result that has come over the link is not in the cache, so this is no part of a run.
CACHED = "writing one buffer again and again"
CHAIN = WORKLOADS["chain5"]


def frames():
    return np.random.default_rng(0).standard_normal((DISTINCT_FRAMES, *FRAME), np.float32)


def fill(array):
    some = frames()
    for start in range(0, array.shape[0], len(some)):
        array[start : start + len(some)] = some[: array.shape[0] - start]


def check(result):
    """Compare a frame in every 7 with NumPy's result."""
    expected = CHAIN.plain(frames())
    numbers = [*range(0, result.shape[0], 7), result.shape[0] - 1]

    def is_right(number):
        return np.allclose(result[number], expected[number % len(expected)], atol=1e-5)

    with ThreadPoolExecutor(CORES) as pool:
        if not all(pool.map(is_right, numbers)):
            raise WrongResultError("files")


def make_hdf5(path, nbytes):
    import h5py

    with h5py.File(path, "w") as file:
        fill(file.create_dataset("x", (nbytes // FRAME_BYTES, *FRAME), "f4", chunks=(1, *FRAME)))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def convert(source, target, *flags):
    """The command, in this process."""
    with contextlib.redirect_stdout(None):
        if main(["run", f"{demo.__file__}:chain5", str(source), "-o", str(target), *flags]):
            raise SystemExit(1)


def measure_growth(nbytes):
    """HDF5 to Zarr at two sizes, each in a process of its own."""
    import zarr

    rows, figures = [["HDF5 to Zarr", "median seconds", "peak resident MiB"]], []
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "x.h5"), Path(folder, "y.zarr")
        for size in (nbytes // 2, 5 * nbytes):
            make_hdf5(source, size)
            words = [sys.executable, "-m", "bench.files", source, target]
            said = subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout
            figures.append(tuple(map(float, said.split())))
            check(zarr.open(target))
            rows.append([f"{size / GIB:g} GiB", f"{figures[-1][0]:.2f}", f"{figures[-1][1]:.0f}"])
    slower, larger = (large / small for small, large in zip(*figures, strict=True))
    print()
    targets = [("10× the data in 11× the time", slower, slower <= 11)]
    return judged(rows, [*targets, ("peak host memory within 1.15×", larger, larger <= 1.15)])


def measure_stack(nbytes):
    """Opening a folder of small TIFFs and summing it, at two lengths."""
    import tifffile

    count = max(min(nbytes // 8192, 20_000), 10)
    rows, medians = [["a folder of 64 × 64 TIFFs", "median seconds", "µs a file"]], []
    total = rs.pipeline(lambda x: x.sum(axis=0), strategy="cpu")
    with tempfile.TemporaryDirectory() as folder:
        for start, stop in itertools.pairwise([0, count // 10, count]):
            for number in range(start, stop):
                tifffile.imwrite(f"{folder}/t_{number}.tif", np.full((64, 64), number, np.uint16))

            def work(stop=stop):
                if (total(rs.open(folder)) != sum(range(stop))).any():
                    raise WrongResultError("a stack")

            medians.append(statistics.median(timed(work, 3)))
            rows.append(
                [f"{stop:,} files", f"{medians[-1]:.2f}", f"{1e6 * medians[-1] / stop:.0f}"]
            )
    print()
    slower = medians[1] / medians[0]
    return judged(rows, [("10× the files in 11× the time", slower, slower <= 11)])


def in_a_new_process(source, target):
    """Print the median seconds of three runs after a warm-up, and the process's peak in MiB."""
    times = []
    for _ in range(4):
        remove(target)
        times += timed(lambda: convert(source, target), 1)
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(statistics.median(times[1:]), int(peak[1]) / 1024)


def on_threads(count, work, length):
    """Call `work` with each range of frames, and a buffer of the thread's own."""
    some = frames()[:FRAMES]
    buffers = [CHAIN.plain(some) for _ in range(count)]

    def share(number):
        for start in range(number * FRAMES, length, count * FRAMES):
            work(slice(start, start + FRAMES), buffers[number])

    def all_of_it():
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(share, range(count)))

    return all_of_it


class Raw:
    """A file's bytes as frames, with no library between."""

    def __init__(self, path, nbytes=None):
        """Given a size, it is a new file, with its space set aside."""
        self._file = open(path, "wb" if nbytes else "rb", buffering=0)  # noqa: SIM115
        if nbytes:
            os.posix_fallocate(self._file.fileno(), 0, nbytes)

    def read(self, part, buffer):
        os.preadv(self._file.fileno(), [buffer], part.start * FRAME_BYTES)

    def __setitem__(self, part, buffer):
        os.pwritev(self._file.fileno(), [buffer], part.start * FRAME_BYTES)


def race(name, source, target, created, read_back, link, nbytes):
    """Reading and writing run alone, on as many threads as did best on an eighth of the data."""
    opened, sinks = Raw(source), []
    results = np.tile(CHAIN.plain(frames()), (GIB // FRAME_BYTES // DISTINCT_FRAMES, 1, 1))

    def reading(count, length):
        return on_threads(count, opened.read, length), None

    def writing(count, length, *, cached=False):
        def write(part, buffer):
            sinks[0][part] = buffer if cached else results[part.start % len(results) :][:FRAMES]

        work = on_threads(count, write, length)
        return lambda: (sinks.append(created()), work(), sinks.clear()), lambda _: remove(target)

    def checked(_):
        check(read_back())
        remove(target)

    racing, threads = {"the link": (link, None)}, {}
    for part in (reading, writing):
        tries = {count: part(count, nbytes // FRAME_BYTES // 8) for count in {1, 4, CORES}}
        laps = in_turns(tries, 1)
        count = threads[part.__name__] = min(laps, key=laps.get)
        racing[part.__name__] = part(count, nbytes // FRAME_BYTES)
    racing[CACHED] = writing(threads["writing"], nbytes // FRAME_BYTES, cached=True)
    racing["residency run"] = lambda: convert(source, target), checked
    times = in_turns(racing, 3)
    medians = {part: statistics.median(laps) for part, laps in times.items()}
    rows = [[f"{name}, {nbytes / GIB:g} GiB", "median ms", "min", "max", "threads"]]
    for part, laps in times.items():
        shown = [f"{1e3 * each:.0f}" for each in (medians[part], min(laps), max(laps))]
        rows.append([part, *shown, str(threads.get(part, ""))])
    ratio = medians["residency run"] / max(medians[p] for p in ("the link", "reading", "writing"))
    print()
    return judged(rows, [("within 1.25× of the slowest part", ratio, ratio <= 1.25)])


def measure_pace(nbytes):
    import zarr

    from bench import floor

    shape = (nbytes // FRAME_BYTES, *FRAME)
    ends = [floor.pinned_empty((nbytes // 4,), np.float32) for _ in range(2)]
    link = floor.link_alone(*ends, 64, True)
    with tempfile.TemporaryDirectory() as folder:
        h5, store, x, y = (Path(folder, name) for name in ("x.h5", "y.zarr", "x.npy", "y.npy"))

        def new_store():
            options = {"chunks": (FRAMES, *FRAME), "config": {"write_empty_chunks": True}}
            return zarr.create_array(store, shape=shape, dtype="f4", **options)

        make_hdf5(h5, nbytes)
        met = [race("HDF5 to Zarr", h5, store, new_store, lambda: zarr.open(store), link, nbytes)]
        remove(h5)
        fill(np.lib.format.open_memmap(x, "w+", "f4", shape))
        ways = (lambda: Raw(y, nbytes), lambda: np.load(y, mmap_mode="r"))
        met.append(race(".npy to .npy", x, y, *ways, link, nbytes))
    rs.release_memory()
    return all(met)


if __name__ == "__main__":
    in_a_new_process(*map(Path, sys.argv[1:]))
