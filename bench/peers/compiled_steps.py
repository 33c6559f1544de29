"""The kernel-bound workloads for `jax.jit` and `torch.compile`. A loop compiles its body."""

import numpy as np

from bench.peers.compilers import Jax
from bench.peers.compilers import deconvolution as deconvolve

__all__ = ["backproject", "deconvolve", "diffuse", "kmeans", "softmax", "stack"]


def backproject(library):
    """Ten angles go into one call, so that the volume is read and written only that often."""
    xp = library.xp

    @library.compile
    def added(slices, projections, angles, offsets):
        width = len(offsets)
        for projection, angle in zip(projections, angles, strict=True):
            across = offsets * xp.cos(angle) - offsets[:, None] * xp.sin(angle) + width // 2
            across = xp.clip(across, 0, width - 1)
            left = xp.clip(xp.floor(across), None, width - 2)
            share, left = across - left, library.cast(left, "int32")
            slices = slices + (projection[:, left] * (1 - share) + projection[:, left + 1] * share)
        return slices

    def work(x, angles):
        width = x.shape[-1]
        offsets = library.up(np.arange(width, dtype=np.float32) - width // 2)
        slices = xp.broadcast_to(offsets * 0, (x.shape[1], width, width)) + 0
        for at in range(0, len(x), 10):
            slices = added(slices, x[at : at + 10], angles[at : at + 10], offsets)
        return slices * (np.pi / len(x))

    return work


def diffuse(library):
    is_jax = isinstance(library, Jax)
    pad = library.xp.pad if is_jax else library.xp.nn.functional.pad

    @library.compile
    def step(u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u + pad(0.2 * (around - 4 * u[1:-1, 1:-1]), 1 if is_jax else (1,) * 4)

    def work(u):
        for _ in range(30):
            u = step(u)
        return u

    return work


def kmeans(library):
    xp, numbers = library.xp, library.up(np.arange(16, dtype=np.int32))

    @library.compile
    def step(x, centres):
        labels = xp.argmin(xp.sum((x[:, None] - centres) ** 2, 2), 1)
        members = library.cast(labels == numbers[:, None], "float32")
        return members @ x / xp.sum(members, 1)[:, None]

    def work(x, centres):
        for _ in range(10):
            centres = step(x, centres)
        return centres

    return work


def stack(library):
    xp = library.xp
    return library.compile(
        lambda x: xp.median(x, 0) if isinstance(library, Jax) else x.median(0)[0]
    )


def softmax(library):
    xp = library.xp

    def work(x):
        e = xp.exp(x - xp.amax(x, 1)[:, None])
        return e / xp.sum(e, 1)[:, None]

    return library.compile(work)
