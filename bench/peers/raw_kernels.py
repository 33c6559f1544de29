"""The kernel-bound workloads in simple CUDA: unrolled, with no shared memory."""

import functools
import math

import numpy as np

from examples.deconvolution import ITERATIONS

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define THREAD int x = blockIdx.x * 256 + threadIdx.x
KERNEL backproject(const float* __restrict__ in, const float* __restrict__ turns, float* out,
                   int count, int rows, int width) {
    THREAD, row = blockIdx.y * 8;
    float sum[8] = {}, u = x % width - width / 2, v = x / width - width / 2;
    for (int k = 0; k < count; ++k) {
        float across = u * turns[2 * k] - v * turns[2 * k + 1] + width / 2;
        across = fminf(fmaxf(across, 0), width - 1);
        int left = min(int(across), width - 2);
        const float* p = in + (k * rows + row) * width + left, share = across - left;
        #pragma unroll
        for (int r = 0; r < 8; ++r) sum[r] += p[r * width] * (1 - share) + p[r * width + 1] * share;
    }
    for (int r = 0; r < 8; ++r) out[(row + r) * width * width + x] = sum[r] * (3.14159265f / count);
}
__device__ int folded(int at, int n) { return min(max(at, -1 - at), 2 * n - 1 - at); }
KERNEL correlate(const float* __restrict__ in, const float* __restrict__ psf,
                 const float* __restrict__ other, float* out, int rows, int width, int divides) {
    THREAD, row = blockIdx.y * 8;
    float sum[8] = {};
    #pragma unroll
    for (int i = 0; i < 14; ++i)
        #pragma unroll
        for (int j = 0; j < 7; ++j) {
            float value = in[folded(row + i - 3, rows) * width + folded(x + j - 3, width)];
            #pragma unroll
            for (int r = 0; r < 8; ++r)
                if (i >= r && i - r < 7) sum[r] += value * psf[(i - r) * 7 + j];
        }
    #pragma unroll
    for (int r = 0; r < 8; ++r) {
        int at = (row + r) * width + x;
        out[at] = divides ? other[at] / (sum[r] + 1e-6f) : other[at] * sum[r];
    }
}
KERNEL diffuse(const float* __restrict__ in, float* out, int rows, int width) {
    THREAD;
    #pragma unroll
    for (int r = 0; r < 8; ++r) {
        int y = blockIdx.y * 8 + r, at = y * width + x;
        float u = in[at];
        if (x && y && x < width - 1 && y < rows - 1)
            u += 0.2f * (in[at - width] + in[at + width] + in[at - 1] + in[at + 1] - 4 * u);
        out[at] = u;
    }
}
KERNEL median(const float* __restrict__ in, float* out, int size) {
    THREAD;
    float v[33];
    #pragma unroll
    for (int k = 0; k < 33; ++k) v[k] = in[k * size + x];
    #pragma unroll
    for (int k = 0; k < 17; ++k)
        #pragma unroll
        for (int j = k + 1; j < 33; ++j) {
            float low = fminf(v[k], v[j]);
            v[j] = fmaxf(v[k], v[j]), v[k] = low;
        }
    out[x] = v[16];
}
"""


@functools.cache
def _module():
    import cupy as cp

    return cp, cp.RawModule(code=SOURCE)


def _launch(name, shape, arrays, *numbers):
    """A thread takes eight rows of the result, or one element if that has one axis."""
    cp, module = _module()
    out, rows = cp.empty(shape, np.float32), shape[0] if shape[1:] else 1
    grid = math.prod(shape) // rows // 256, -(-rows // 8)
    module.get_function(name)(grid, (256,), (*arrays, out, *map(np.int32, numbers)))
    return out


def backproject(x, angles):
    turns = np.stack([np.cos(angles), np.sin(angles)], 1)
    return _launch("backproject", (*x.shape[1:], x.shape[2]), [x, turns], *x.shape)


def deconvolve(image, psf):
    estimate, flipped = image, psf[::-1, ::-1].copy()
    for _ in range(ITERATIONS):
        ratio = _launch("correlate", image.shape, [estimate, flipped, image], *image.shape, 1)
        estimate = _launch("correlate", image.shape, [ratio, psf, estimate], *image.shape, 0)
    return estimate


def diffuse(u):
    for _ in range(30):
        u = _launch("diffuse", u.shape, [u], *u.shape)
    return u


def stack(x):
    return _launch("median", (x[0].size,), [x], x[0].size).reshape(x.shape[1:])
