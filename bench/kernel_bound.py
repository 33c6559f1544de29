"""Work that its kernels bound, from plain NumPy, beside the compilers and a kernel by hand.

Each workload gets a process with empty caches, so that every first call has to compile.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy

import residency as rs
import residency.numpy as np
from bench.checking import judged
from bench.peers import compiled_steps, raw_kernels
from bench.peers.compilers import Jax, Torch
from bench.workloads import photograph, random_floats
from examples.deconvolution import richardson_lucy
from examples.tomography import back_project

ON_HOST, ON_DEVICE = "Residency, host to host", "Residency, on the device"
PEERS = {"jax.jit": ("jax", Jax), "torch.compile": ("torch", Torch)}
CACHES = "XDG_CACHE_HOME CUPY_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH"


def diffuse(plate):
    u = plate.copy()
    for _ in range(30):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


def kmeans(x, centres):
    for _ in range(10):
        labels = ((x[:, None] - centres) ** 2).sum(2).argmin(1)
        members = (labels == np.arange(len(centres))[:, None]).astype(x.dtype)
        centres = members @ x / members.sum(1, keepdims=True)
    return centres


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def sinograms(nbytes, count=90, width=256):
    angles = numpy.linspace(0, numpy.pi, count, endpoint=False, dtype=numpy.float32)
    return random_floats((count, nbytes // (4 * width**2), width)), angles


def clouds(nbytes):
    x, means = random_floats((nbytes // 128, 32)), 4 * random_floats((16, 32))
    x.reshape(-1, 16, 32)[...] += means
    return x, x[:16].copy()


WORKLOADS = {
    "backproject": (back_project, sinograms),
    "deconvolve": (richardson_lucy.__wrapped__, photograph),
    "diffuse": (diffuse, lambda nbytes: [random_floats((nbytes // 2**16, 2**14))]),
    "kmeans": (kmeans, clouds),
    "stack": (lambda x: np.median(x, axis=0), lambda n: [random_floats((33, n // 2**19, 4096))]),
    "softmax": (softmax, lambda nbytes: [random_floats((nbytes // 2**14, 4096))]),
    "wide": (back_project, lambda nbytes: sinograms(nbytes, 1800, 2048)),
}


def timed(call, repeats=5):
    """The first call's time, the median of the later ones', and the last result."""
    import cupy as cp

    times = []
    for _ in range(repeats + 2):
        result, start = None, time.perf_counter()
        result = call()
        getattr(result, "block_until_ready", cp.cuda.Device().synchronize)()
        times.append(time.perf_counter() - start)
        if len(times) > 3 and sum(times[1:]) > 1.5:
            break
    return times[0], statistics.median(times[2:] or times[1:]), result


def race(name, nbytes, baselines):
    """Each contender's first and warm times. All results are held to the CPU's on a part."""
    import cupy as cp

    from bench.floor import link_alone, pinned_like

    function, make = WORKLOADS[name]
    arguments, pipeline, figures = make(nbytes), rs.pipeline(function, device="cuda"), {}
    on_device = list(map(cp.asarray, arguments))
    *figures[ON_DEVICE], expected = timed(lambda: pipeline.options(output="device")(*on_device))
    _check_a_part(name, function, arguments, expected.get())

    def enter(contender, call):
        *figures[contender], found = timed(call)
        found = cp.asarray(found) if isinstance(found, numpy.ndarray) else cp.from_dlpack(found)
        assert float(abs(found - expected).max()) <= 2e-3 * float(abs(expected).max()), contender

    if name == "wide":
        return figures
    enter(ON_HOST, lambda: pipeline(*arguments))
    source, target = pinned_like(arguments[0]), pinned_like(expected.get())
    figures["the link"] = timed(link_alone(source, target, 1, name != "kmeans"))[:2]
    if by_hand := getattr(raw_kernels, name, None):
        enter("by hand", lambda: by_hand(*on_device))
    for peer, (module, library) in PEERS.items() if baselines else ():
        if importlib.util.find_spec(module):
            cp.get_default_memory_pool().free_all_blocks()
            work = getattr(compiled_steps, name)(own := library())
            given = [own.up(x) for x in arguments]
            enter(peer, lambda work=work, given=given: work(*given))
    return figures


def _check_a_part(name, function, arguments, found):
    x, *rest = arguments
    if name == "kmeans":  # The clouds are apart, so each centre is its own cloud's mean.
        expected = x.reshape(-1, 16, 32).mean(0, dtype=float)
    elif name == "wide":  # One row of one slice.
        found, detector = found[0, 0], numpy.arange(x.shape[-1]) - x.shape[-1] // 2
        places = (detector * numpy.cos(a) - detector[0] * numpy.sin(a) for a in rest[0])
        expected = sum(map(numpy.interp, places, [detector] * len(x), x[:, 0])) * numpy.pi / len(x)
    elif name in ("backproject", "stack"):
        found, expected = found[:2], function(x[:, :2], *rest)
    else:
        columns = slice(None if name == "softmax" else 160)
        found, expected = found[:32, :32], function(x[:160, columns], *rest)[:32, :32]
    numpy.testing.assert_allclose(found, expected, atol=2e-3 * abs(expected).max())


def in_a_process(name, nbytes, baselines):
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | dict.fromkeys(CACHES.split(), folder)
        command = [sys.executable, "-m", "bench.kernel_bound", name, str(nbytes)]
        command += ["--baselines"] * baselines
        figures = json.loads(subprocess.check_output(command, env=settings).splitlines()[-1])
    # With the compilers, the whole table takes minutes.
    print(
        name, *(f"{who}: {1e3 * t[1]:.1f} ms" for who, t in figures.items()), sep="; ", flush=True
    )
    return figures


def measure(nbytes, baselines):
    names = [name for name in WORKLOADS if baselines or name != "wide"]
    races = {name: in_a_process(name, nbytes, baselines) for name in names}
    wide, targets, leads = races.pop("wide", {}).get(ON_DEVICE), [], []
    for name, figures in races.items():
        first, warm = ({key: times[at] for key, times in figures.items()} for at in (0, 1))
        kernels = [warm[key] for key in ("by hand", *PEERS) if key in warm]
        over = warm[ON_HOST] / max(warm["the link"], min(kernels, default=0))
        targets.append((f"{name}: 2× the floor", over, over <= 2))
        if compilers := [warm[key] for key in PEERS if key in warm]:
            leads.append(lag := warm[ON_DEVICE] / min(compilers))
            targets.append((f"{name}: 1.2× the faster compiler", lag, lag <= 1.2))
        share = first[ON_DEVICE] / min(3, first.get("torch.compile", 3))
        targets.append((f"{name}: a first call in 3 s, and before PyTorch's", share, share < 1))
    if leads:
        targets.append(("ahead in the mean", mean := statistics.geometric_mean(leads), mean < 1))
    if wide:
        pace, wait = wide[1] / 20 / races["backproject"][ON_DEVICE][1], wide[0] - wide[1]
        targets.append(("1,800 angles: ready in 10 s", wait / 10, wait < 10))
        targets.append(("1,800 angles: no slower for each update", pace, pace <= 1))
    rows = [["ms: warm; first call", *races]]
    for key in ("the link", ON_HOST, ON_DEVICE, "by hand", *(PEERS if baselines else ())):
        times = (figures.get(key) for figures in races.values())
        rows.append([key, *(f"{1e3 * t[1]:.1f}; {1e3 * t[0]:,.0f}" if t else "" for t in times)])
    print("\nWork that its kernels bound\n")
    return judged(rows, targets)


if __name__ == "__main__":
    print(json.dumps(race(sys.argv[1], int(sys.argv[2]), len(sys.argv) > 3)))
