"""Mixed runs with injected failures. Every result must be right, and memory must stay flat.

A case is a program, a size, a strategy, a chunk size, a memory limit, a kind of input and of `out`,
and in one of three a fault.
"""

import ctypes
import functools
import logging
import platform
import random
import shutil
import signal
import tempfile
from collections import Counter, deque
from pathlib import Path

import numpy as np
import psutil

import residency as rs
from bench.checking import WrongResultError, judged
from bench.workloads import LINK_BOUND, WORKLOADS
from residency.core.units import MIB
from residency.report.text import table
from residency.runtime.registry import open_context

ROUNDS = 10
#: Each case comes this often, in a new order. Caches and rings grow for a case that is new to them.
PASSES = 4
M_MMAP_THRESHOLD = -3
SIZES = (4 * MIB, 8 * MIB, 24 * MIB)
#: The most in the later half of the rounds, over the most in the earlier.
FLAT = 1.05
#: What each fault raises. The runtime should get over a lack of memory, and may raise nothing.
FAULTS = {
    "kernel": ZeroDivisionError,
    "memory": rs.OutOfMemoryError,
    "Ctrl-C": KeyboardInterrupt,
    "source": OSError,
    "sink": OSError,
}


class Fault:
    """Strikes once, on some visit to its place."""

    def __init__(self):
        self.arm(None, 0)

    def arm(self, kind, visits):
        self._kind, self._visits, self.has_struck = kind, iter(range(visits, -1, -1)), False

    def visit(self, *kinds):
        if self._kind not in kinds or next(self._visits, 1):
            return
        self.has_struck = True
        if self._kind != "Ctrl-C":
            raise (MemoryError if self._kind == "memory" else FAULTS[self._kind])("injected")
        signal.raise_signal(signal.SIGINT)


class Stored:
    """An array that is reached only through indexing, as one in a file is."""

    def __init__(self, x, fault):
        self.x, self.shape, self.dtype, self.ndim, self._fault = x, x.shape, x.dtype, x.ndim, fault

    def __getitem__(self, index):
        self._fault.visit("source")
        return self.x[index]

    def __setitem__(self, index, part):
        self._fault.visit("sink")
        self.x[index] = part


@rs.kernel(split=0, where="cpu")
def reverse_rows(x):
    return x[:, ::-1]


@rs.kernel(split=0, returns=lambda x: rs.Spec((None,), x.dtype))
def large(x):
    return x[x > 1]


def settling(x, *_):
    for turn in range(3):
        x = np.tanh(x) if x[turn, 0] > x.mean() else x / 2
    return x


def along_time(x, *_):
    return rs.signal.lfilter(*np.float32([[0.5, 0], [1, -0.5]]), x, axis=0)


def blurred(x):
    return rs.ndimage.gaussian_filter(x, 5)


def camera(x):
    """Large enough to be compressed on the device."""
    return np.broadcast_to((abs(x[:, None]) * 9).astype("u2"), (len(x), 128 * MIB // x.nbytes)) + 1


PROGRAMS = {
    **{name: (name, WORKLOADS[name].plain) for name in LINK_BOUND},
    "both sides": ("spectra", lambda x, window, _: np.tanh(reverse_rows(x * window)) + x),
    "ragged": ("chain5", large),
    "breaks": ("spectra", settling),
    "scan": ("spectra", along_time),
    "tiles": ("volume", blurred),
    "encoded": ("chain5", camera),
}


class Soak:
    def __init__(self, device, sizes):
        self._device, self._sizes = device, sizes
        self._fault = fault = Fault()
        self._case = functools.cache(self._new_case)
        self._kept, self._folder = deque(), tempfile.TemporaryDirectory()
        self.outcomes = Counter()

        @rs.kernel(split=True, returns=lambda x: x)
        def tripwire(x):
            fault.visit("kernel", "memory", "Ctrl-C")
            return x

        self._pipelines = {
            (name, is_wired): rs.pipeline(
                (lambda x, *small, f=f: f(tripwire(x), *small)) if is_wired else f, device=device
            )
            for name, (_, f) in PROGRAMS.items()
            for is_wired in (False, True)
        }

    def _new_case(self, name, nbytes):
        workload, function = PROGRAMS[name]
        x, *small = WORKLOADS[workload].arguments(nbytes)
        pinned = rs.pipeline(lambda x: +x, strategy="streamed", device=self._device)(x)
        forms = [x, x, pinned, np.asfortranarray(x), x.astype(x.dtype.newbyteorder())]
        return [*forms, Stored(x, self._fault)], small, function(x, *small)

    def prepare(self):
        for name in PROGRAMS:
            for nbytes in self._sizes:
                self._case(name, nbytes)

    def run_one(self, seed):
        pick = random.Random(seed).choice
        name, nbytes = pick(list(PROGRAMS)), pick(self._sizes)
        (forms, small, expected), kind = self._case(name, nbytes), pick([*FAULTS, *[None] * 10])
        kind = None if kind == "sink" and name in ("ragged", "encoded") else kind
        x = forms[-1] if kind == "source" else pick(forms)
        outs = [None, None, None, fresh := np.empty_like(expected), Stored(fresh, self._fault)]
        out = outs[-1] if kind == "sink" else None if name == "ragged" else pick(outs)
        strategies = ["streamed"] * 3 + ["auto", "resident", "naive"] * (kind is None)
        strategy = pick(strategies)
        limit = pick([None, None, 64 * MIB + 8 * nbytes]) if strategy == "streamed" else None
        if name == "tiles" and strategy == "streamed":
            limit = 3 * MIB // 2
        if name == "encoded":
            strategy, limit, out = "streamed", None, Path(self._folder.name, f"{seed}.zarr")
        pipeline = self._pipelines[name, kind in ("kernel", "memory", "Ctrl-C")].options(
            strategy=strategy,
            memory_limit=limit,
            chunk_bytes=pick([None, nbytes // 5, nbytes // 16]),
        )
        self._fault.arm(kind, pick(range(3)))
        try:
            result = pipeline.run(x, *small, out=out).result
        except FAULTS.get(kind, ()):
            if not self._fault.has_struck:
                raise
            self.outcomes[kind, "raised"] += 1
            return
        if self._fault.has_struck and kind != "memory":
            raise WrongResultError(f"{name}: the fault {kind!r} was swallowed")
        self.outcomes[kind if self._fault.has_struck else None, "right"] += 1
        if name == "encoded":
            fresh = rs.open(out)[...]
            shutil.rmtree(out)
        self._kept.append((name, result if out is None else fresh, expected))
        self.check(leaving=pick(range(4)))

    def check(self, leaving=0):
        """Results are checked late, so that a later run that writes over one is noticed."""
        while len(self._kept) > leaving:
            name, found, expected = self._kept.popleft()
            tolerance = 1e-5 if expected.dtype.kind == "f" else 1
            is_alike = rs.Spec.of(found) == rs.Spec.of(expected)
            if not (is_alike and abs(np.subtract(found, expected, dtype="f4")).max() <= tolerance):
                raise WrongResultError(name)
            found.fill(127)  # Recycled memory must not pass for the next result.


def in_use():
    """MiB. The free blocks that CuPy's pool and glibc's malloc keep are no leak, and go first."""
    import cupy as cp

    pool, context, process = cp.get_default_memory_pool(), open_context("cuda:0"), psutil.Process()
    pool.free_all_blocks()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    free, total = cp.cuda.runtime.memGetInfo()
    pinned = context.staging_bytes + context.results.nbytes
    figures = {"device": total - free, "pinned": pinned, "host": process.memory_info().rss - pinned}
    return {name: nbytes / MIB for name, nbytes in figures.items()}, pool.used_bytes() / MIB


def measure(nbytes, runs=1000):
    logging.getLogger("residency").setLevel(logging.ERROR)
    soak, rounds = Soak("cuda:0", SIZES), []
    if platform.libc_ver()[0] == "glibc":  # Or each thread keeps up to 64 MiB of freed arrays.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
    soak.prepare()
    count = runs // PASSES
    seeds = (s for at in range(PASSES) for s in random.Random(at).sample(range(count), count))
    rows = [["after runs", "MiB: device", "pinned", "other host", "CuPy's arrays", "threads"]]
    for at in range(1, ROUNDS + 1):
        for _ in range(runs // ROUNDS):
            soak.run_one(next(seeds))
        soak.check()
        figures, arrays = in_use()
        rounds.append(figures)
        shown = (f"{each:,.1f}" for each in (*figures.values(), arrays))
        rows.append([str(at * runs // ROUNDS), *shown, str(psutil.Process().num_threads())])
    counts = [[kind or "no fault", end, str(n)] for (kind, end), n in soak.outcomes.items()]
    print("\nsoak", table(sorted(counts), right=[2]), "", sep="\n\n", end="")
    halves = rounds[: ROUNDS // 2], rounds[ROUNDS // 2 :]
    targets = []
    for name in rounds[0]:
        earlier, later = (max(each[name] for each in half) for half in halves)
        targets.append((f"{name} memory is flat", later / earlier, later <= FLAT * earlier))
    return judged(rows, targets)
