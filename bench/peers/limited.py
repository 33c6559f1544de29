"""dask.array with CuPy on more than the device may hold, in blocks that are sized by hand to fit.

Blocks lie on the host between tasks, and each task has its own stream and pinned staging.
"""

import cupy as cp
import cupyx
import cupyx.scipy.ndimage
import cupyx.scipy.signal
import dask
import dask.array as da
import numpy as np

from bench.peers.blocks import down

#: One computes while the other copies.
THREADS = 2


class _Source:
    def __init__(self, x):
        self.shape, self.dtype, self.ndim, self._x = x.shape, x.dtype, x.ndim, x

    def __getitem__(self, index):
        return self._x[index]


def _blocks(x, chunks):
    return da.from_array(_Source(x), chunks, name=False, asarray=False, meta=x[:0])


def _up(block):
    np.copyto(pinned := cupyx.empty_like_pinned(block), block)
    return cp.asarray(pinned)


def _windows(function, arrays, chunks, depth, out):
    """`function` on each block of `out`, with halos that are sliced from the arrays themselves."""

    def block(block_info=None):
        box = block_info[None]["array-location"]
        wide = tuple(slice(max(a - n, 0), b + n) for (a, b), n in zip(box, depth, strict=True))
        inner = (slice(a - x.start, b - x.start) for (a, b), x in zip(box, wide, strict=True))
        with cp.cuda.Stream.ptds:
            result = function(*(_up(x[wide]) for x in arrays))[tuple(inner)]
            down(cp.ascontiguousarray(result), out[tuple(slice(*side) for side in box)])
            cp.fft.config.get_plan_cache().set_size(2)
        return np.empty((0,) * out.ndim)

    grid = da.core.normalize_chunks(chunks, out.shape)
    tasks = da.map_blocks(block, chunks=grid, dtype=float, meta=np.empty((0,) * out.ndim))
    dask.compute(*tasks.to_delayed().ravel(), num_workers=THREADS)
    return out


def deconvolve(volume, psf, turns):
    psf, convolve = cp.asarray(psf), cupyx.scipy.signal.fftconvolve
    mirrored = cp.flip(psf).copy()

    def turn(estimate, image):
        ratio = image / (convolve(estimate, psf, "same") + 1e-6)
        return estimate * convolve(ratio, mirrored, "same")

    estimate, spare = (np.full(volume.shape, 100, "f4") for _ in range(2))
    for _ in range(turns):
        _windows(turn, [estimate, volume], (-1, 256, 256), (0, 64, 64), spare)
        estimate, spare = spare, estimate
    return estimate


def blur(volume):
    def work(x):
        return cupyx.scipy.ndimage.gaussian_filter(x, 16)

    return _windows(work, [volume], 192, (64,) * 3, np.empty_like(volume))


def rereference(recording, sos):
    """Dask carries no state, so it takes a halo within which the response dies away."""

    def work(x):
        filtered = cupyx.scipy.signal.sosfilt(cp.asarray(sos), x.astype("f4"), axis=0)
        return filtered - cp.median(filtered, axis=1, keepdims=True)

    return _windows(work, [recording], (2**16, -1), (2**11, 0), np.empty(recording.shape, "f4"))


def kmeans(x, centres):
    def sums(block, centres):
        with cp.cuda.Stream.ptds:
            points, centres = _up(block), cp.asarray(centres)
            labels = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
            members = (labels == cp.arange(len(centres))[:, None]).astype(block.dtype)
            return cp.hstack([members @ points, members.sum(1, keepdims=True)]).get()[None]

    blocks = _blocks(x, (2**20, -1))
    for _ in range(10):
        parts = blocks.map_blocks(sums, centres, new_axis=2, chunks=(1, 16, 33), dtype=x.dtype)
        total = parts.sum(0).compute(num_workers=16)
        centres = total[:, :-1] / total[:, -1:]
    return centres
