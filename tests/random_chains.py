"""Seeded chains of halos, strides, reductions and axis changes, on whole numbers below a prime."""

import numpy as np

import residency as rs

PRIME = 1009
PADS = ["constant", "edge", "reflect", "wrap"]


def window_sum(x, axis, before, after):
    """Weighted sums of each run of neighbours that lies inside `x`."""
    x = np.moveaxis(x, axis, 0)
    count = max(len(x) - before - after, 0)
    total = sum((k + 1) * x[k : k + count] for k in range(before + after + 1))
    return np.moveaxis(total % PRIME, 0, axis)


def padded_sum(x, axis, before, after, mode):
    n = x.shape[axis]
    at = np.arange(-before, n + after)
    inside = (at >= 0) & (at < n)
    mirrored = np.minimum(at % (2 * n), 2 * n - 1 - at % (2 * n))
    at = {"wrap": at % n, "reflect": mirrored}.get(mode, np.clip(at, 0, n - 1))
    padded = np.moveaxis(x, axis, -1)[..., rs.xp(x).asarray(at)]
    if mode == "constant":
        padded = padded * rs.xp(x).asarray(inside)
    return window_sum(np.moveaxis(padded, -1, axis), axis, before, after)


def every(x, axis, step):
    return x[(*[slice(None)] * axis, slice(None, None, step))]


def on_one(x, axis, setting, others):
    return {each: setting if each == axis else others for each in range(x.ndim)}


def some_axes(rng, x):
    return True if rng.random() < 0.6 else int(rng.integers(x.ndim))


def smoothing(rng, x, axis):
    before, after = map(int, rng.integers(0, 4, 2))
    mode = PADS[rng.integers(4)]
    return rs.kernel(
        lambda x: padded_sum(x, axis, before, after, mode),
        split=some_axes(rng, x),
        halo=on_one(x, axis, (before, after), 0),
        periodic=mode == "wrap",
    )


def resampling(rng, x, axis):
    take, give, halo = int(rng.integers(2, 5)), int(rng.integers(1, 3)), int(rng.integers(0, 3))
    mode = PADS[rng.integers(4)]
    return rs.kernel(
        lambda x: every(np.repeat(padded_sum(x, axis, halo, halo, mode), give, axis), axis, take),
        split=some_axes(rng, x),
        halo=on_one(x, axis, halo, 0),
        stride=on_one(x, axis, (take, give), 1),
        periodic=mode == "wrap",
    )


def shrinking(rng, x, axis):
    before, after, step = int(rng.integers(0, 3)), int(rng.integers(1, 3)), int(rng.integers(1, 3))
    if x.shape[axis] <= before + after:
        return np.negative
    return rs.kernel(
        lambda x: every(window_sum(x, axis, before, after), axis, step),
        split=some_axes(rng, x),
        halo=on_one(x, axis, (before, after), 0),
        stride=on_one(x, axis, step, 1),
        trim=False,
    )


def scanning(rng, x, axis):
    others = tuple(each for each in range(x.ndim) if each != axis)
    return rs.kernel(lambda x: np.cumsum(x, axis) % PRIME, split=others)


def moving(rng, x, axis):
    order = tuple(map(int, rng.permutation(x.ndim)))
    if rng.random() < 0.5:
        return lambda x: x.transpose(order)
    return rs.kernel(lambda x: x.transpose(order) + 1, split={a: order.index(a) for a in order})


def slicing(rng, x, axis):
    n = x.shape[axis]
    start, stop = int(rng.integers(0, n // 3 + 1)), n - int(rng.integers(0, n // 3 + 1))
    index = (*[slice(None)] * axis, slice(start, stop, int(rng.integers(1, 3))))
    return (lambda x: x[index]) if rng.random() < 0.8 else (lambda x: x[::-1])


def differencing(rng, x, axis):
    lead = [slice(None)] * axis
    if x.shape[axis] < 3:
        return np.negative
    if rng.random() < 0.3:
        row = int(rng.integers(x.shape[axis]))
        return lambda x: x - x[(*lead, row, None)]
    return lambda x: x[(*lead, slice(1, None))] - 2 * x[(*lead, slice(None, -1))]


def centring(rng, x, axis):
    name = ["sum", "max", "min", "argmax"][rng.integers(4)]
    axis = None if rng.random() < 0.4 else axis
    return lambda x: (x - getattr(np, name)(x, axis=axis, keepdims=True)) % PRIME


def merging(rng, x, axis):
    halo = int(rng.integers(0, 3))
    total = rs.kernel(
        lambda x: window_sum(x, axis, halo, 0).sum(axis, keepdims=True),
        split=axis,
        halo={axis: (halo, 0)},
        trim=False,
        reduce=np.add,
    )
    return lambda x: (x + total(x)) % PRIME


def branching(rng, x, axis):
    left, right = smoothing(rng, x, axis), smoothing(rng, x, int(rng.integers(x.ndim)))
    return lambda x: (left(x) + 3 * right(x) + x) % PRIME


def on_the_host(rng, x, axis):
    return rs.kernel(lambda x: x + 7, split=True, where="cpu")


def overwriting(rng, x, axis):
    def bump(x):
        x += 5
        return x

    bumped = rs.kernel(bump, split=True, mutates="x")
    return lambda x: (bumped(x.copy()) * x) % PRIME


MAKERS = [smoothing, smoothing, resampling, shrinking, scanning, moving, slicing, differencing]
MAKERS += [centring, merging, branching, on_the_host, overwriting]


def random_chain(seed):
    """A function, its input, and options for a pipeline."""
    rng = np.random.default_rng(seed)
    shape = [(150,), (40, 9), (11, 30), (14, 6, 9)][rng.integers(4)]
    first = x = rng.integers(0, PRIME, [int(rng.integers(n // 2, n + 1)) for n in shape])
    steps = []
    for _ in range(rng.integers(1, 7)):
        steps.append(MAKERS[rng.integers(len(MAKERS))](rng, x, int(rng.integers(x.ndim))))
        x = steps[-1](x)
    returned = rng.random(len(steps)) < 0.2

    def chain(x):
        values = []
        for step in steps:
            values.append(x := step(x))
        return [x, *(value for value, wanted in zip(values[:-1], returned, strict=False) if wanted)]

    options = {"chunk_bytes": max(int(first.nbytes / 2 ** rng.uniform(0.5, 5.5)), 1)}
    if rng.random() < 0.6:
        options["memory_limit"] = int(first.nbytes * 2 ** rng.uniform(-0.5, 3))
    return chain, first, options
