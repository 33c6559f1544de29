"""Work on more than the device may hold: tiles, carried state, and a loop that keeps what fits.

Each is timed once after a first call, beside dask.array with CuPy under the same limit.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import scipy.ndimage
import scipy.signal

import residency as rs
import residency.numpy as np
from bench.checking import judged
from bench.footprint import Footprint
from residency import ndimage, signal
from residency.core.units import GIB

SOS = scipy.signal.butter(3, (300, 6000), "bandpass", fs=30_000, output="sos").astype("f4")


def deconvolve(volume, psf, turns=10, convolve=signal.fftconvolve):
    image = volume.astype(np.float32)
    estimate, mirrored = np.full_like(image, 100), np.flip(psf).copy()
    for _ in range(turns):
        ratio = image / (convolve(estimate, psf, "same") + 1e-6)
        estimate = estimate * convolve(ratio, mirrored, "same")
    return estimate


def blur(volume):
    return ndimage.gaussian_filter(volume, 16)


def rereference(recording):
    filtered = signal.sosfilt(SOS, recording.astype(np.float32), axis=0)
    return filtered - np.median(filtered, axis=1, keepdims=True)


def kmeans(x, centres):
    for _ in range(10):
        distances = ((x[:, None] - centres) ** 2).sum(2)
        members = (distances.argmin(1) == np.arange(len(centres))[:, None]).astype(x.dtype)
        centres, previous = members @ x / members.sum(1, keepdims=True), centres
        if abs(centres - previous).max() < 0:
            break
    return centres


def point_spread():
    line = numpy.exp(-0.5 * (numpy.arange(-31.5, 32) / 9) ** 2)
    psf = numpy.einsum("i,j,k", line, line, line)
    return (psf / psf.sum()).astype("f4")


WORKLOADS = {
    "deconvolve": (deconvolve, rs.Spec((512, 2048, 2048), "u2"), 8 * GIB, [point_spread()]),
    "blur": (blur, rs.Spec((2048, 2048, 2048), "f4"), GIB, []),
    "rereference": (rereference, rs.Spec((2**24, 384), "i2"), 2 * GIB, []),
    "kmeans": (kmeans, rs.Spec((2**27, 32), "f4"), 12 * GIB, [9 * numpy.eye(16, 32, dtype="f4")]),
}


def filled(spec, centres=None):
    """Noise, as repeats of a part that no tile is as long as."""
    x = numpy.empty(spec.shape, spec.dtype)
    part = numpy.random.default_rng(0).random(2**24 + 2**9 * 37, "f4")
    if centres is None:
        part = (50 + 100 * part).astype(spec.dtype)
    else:
        part.reshape(-1, 16, 32)[...] += centres
    flat = x.reshape(-1)

    def fill(start):
        flat[start : start + part.size] = part[: flat.size - start]

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, range(0, flat.size, part.size)))
    return x


def check(name, found, x, *rest):
    """A part that spans the borders of tiles, against SciPy on all that it depends on."""
    if name == "kmeans":
        expected = x[: 2**19].reshape(-1, 16, 32).mean(0, dtype=float)
    elif name == "rereference":
        filtered = scipy.signal.sosfilt(SOS, x[-(2**17) :].astype("f4"), axis=0)[2**12 :]
        found, expected = found[2**12 - 2**17 :], filtered - numpy.median(filtered, 1)[:, None]
    else:
        inner = (slice(100, 400),) * 3
        found = found[(slice(164, 336),) * 3]
        expected = scipy.ndimage.gaussian_filter(x[inner], 16)[(slice(64, -64),) * 3]
    spread = expected.max() - expected.min()
    numpy.testing.assert_allclose(found, expected, atol=2e-3 * spread, err_msg=name)


def clocked(call):
    with Footprint() as footprint:
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
    return seconds, footprint.device, result


def race(name, with_dask):
    """Rows of figures, and targets."""
    import cupy as cp

    function, spec, limit, rest = WORKLOADS[name]
    free = rs.pipeline(function, device="cuda", strategy="streamed")
    pipeline, start = free.options(memory_limit=limit), time.perf_counter()
    pipeline.plan(spec, *rest)
    planning = time.perf_counter() - start
    x = filled(spec, *rest * (name == "kmeans"))
    first = clocked(lambda: pipeline(x, *rest))[0]
    seconds, peak, run = clocked(lambda: pipeline.options(profile=False).run(x, *rest))
    sent, found = run.crossings.bytes_up / x.nbytes, run.result
    sample = found[:: (step := 1 + len(found) // 64)].copy()
    rows = [[name, f"{seconds:.2f}", f"{first:.2f}", f"{peak / GIB:.2f}", f"{sent:.2f}"]]
    targets = [(f"{name}: keeps to its limit", peak / limit, peak <= limit)]
    targets.append((f"{name}: planned in 2 s", planning / 2, planning < 2))
    if name == "deconvolve":
        found = run = None
        free(x, *rest)
        unlimited, peak, whole = clocked(lambda: free(x, *rest))
        numpy.testing.assert_allclose(sample, whole[::step], 5e-3)
        rows.append(["  with no limit", f"{unlimited:.2f}", "", f"{peak / GIB:.2f}", ""])
        targets.append((f"{name}: 2.5× that", seconds / unlimited, seconds <= 2.5 * unlimited))
        del whole
    else:
        check(name, found, x, *rest)
    if name == "rereference":
        floor = _floor_of_filtering(x)
        rows.append(["  the link, or CuPy's kernels", f"{floor:.2f}", "", "", ""])
        targets.append((f"{name}: 1.5× that", seconds / floor, seconds <= 1.5 * floor))
    if most := {"blur": 3, "rereference": 1.001, "kmeans": 4.5}.get(name):
        targets.append((f"{name}: uploads under {most:.2g}× its input", sent, sent < most))
    del found, run
    rs.release_memory()
    if with_dask:
        from bench.peers import limited

        given, share, compared = [SOS] if name == "rereference" else rest, 1, slice(None)
        if name == "deconvolve":  # All turns would take minutes, and each takes as long.
            given, share = [*rest, 2], 5
            sample = free(x, *given)[::step].copy()
            rs.release_memory()
        elif name == "blur":  # Three layers of blocks. The last planes lack their neighbours.
            x, share, compared = x[:576], len(x) / 576, slice(512 // step)
        seconds, peak, theirs = clocked(lambda: getattr(limited, name)(x, *given))
        error = abs(theirs[::step][compared] - sample[compared]).max() / abs(sample).max()
        targets.append((f"{name}: dask.array agrees", error, error < 5e-3))
        shown = f"{'~' * (share > 1)}{share * seconds:.2f}"
        rows.append(["  dask.array with CuPy", shown, "", f"{peak / GIB:.2f}", ""])
    cp.get_default_memory_pool().free_all_blocks()
    return rows, targets


def _floor_of_filtering(x):
    """Both are measured on a sixteenth."""
    import cupy as cp
    import cupyx.scipy.signal

    from bench.floor import link_alone, pinned_like

    part = x[: len(x) // 16]
    on_device, sos = cp.asarray(part), cp.asarray(SOS)

    def kernels():
        filtered = cupyx.scipy.signal.sosfilt(sos, on_device.astype("f4"), axis=0)
        (filtered - cp.median(filtered, axis=1, keepdims=True)).sum().item()

    times = []
    for call in (kernels, link_alone(pinned_like(part), pinned_like(part.astype("f4")), 1, True)):
        call()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 16 * max(times)


def measure(nbytes, with_dask, names=WORKLOADS):
    rows, targets = [["", "seconds", "first call", "GiB held", "uploads, over the input"]], []
    for name in names:
        more = race(name, with_dask)
        rows, targets = rows + more[0], targets + more[1]
    print("\nMore than the device may hold\n")
    return judged(rows, targets)
