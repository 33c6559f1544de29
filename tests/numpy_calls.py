"""Calls of every function that has a rule, as source, and the arrays that they name."""

import numpy as np

rng = np.random.default_rng(19)
ARRAYS = {
    "x": rng.normal(size=(14, 6, 5)).astype("f4"),
    "y": rng.normal(size=(14, 6, 5)),
    "a": rng.normal(size=(18, 7)),
    "b": rng.normal(size=(7, 20)).astype("f4"),
    "v": rng.normal(size=40),
    "w": rng.random(40).astype("f4") + 0.5,
    "k": rng.normal(size=4),
    "z": (rng.normal(size=(12, 9)) + 1j * rng.normal(size=(12, 9))).astype("c8"),
    "n": rng.integers(0, 7, (18, 7)).astype("i2"),
    "i": rng.integers(0, 14, 40),
    "m": rng.random((14, 6)) < 0.4,
    "g": np.where(rng.random((18, 7)) < 0.2, np.nan, rng.normal(size=(18, 7))),
    "s": (s := rng.normal(size=(10, 4, 4))) @ s.mT + np.eye(4),
}

REDUCTIONS = "sum prod mean min max argmin argmax var std".split()
#: These are cut.
STREAMING = [
    *(f"np.{name}(x, axis={axis})" for name in REDUCTIONS for axis in (None, 1)),
    *(f"np.nan{name}(g, axis=0)" for name in REDUCTIONS),
    *f"""
    np.any(m, 0); np.all(m, axis=1); np.amin(x); np.amax(x, 0); np.ptp(x, 0); np.ptp(n)
    np.count_nonzero(n, axis=0); np.allclose(x, x + 1e-9); np.array_equal(n, n)
    np.average(a, 0, weights=a * a); np.histogram(v, 5); np.bincount(i); np.bincount(i, w, 20)
    np.add.reduce(a, 1); np.logical_xor.reduce(m, 1); np.add.accumulate(n); np.subtract.outer(v, k)
    np.maximum.accumulate(a, axis=1); np.add(x, y, dtype="f4", casting="unsafe")

    x[::-1]; x[11:2:-2, ::-1]; x[3]; x[..., None, 1:]; x[i]; x[i, :, i % 5]; x[:, i % 6, i % 5]
    x[[3, 1, 1]]; x[i[:, None], :, [0, 4]]; x[2, :, i % 5]; x[m]; x[:, m[0]]; v[v > 0]; a[n]
    x[m[:, 0], 1]; x[np.ix_([1, 3, 5], [0, 2])]; x[i, ..., i % 6, i % 5]; x[None, 1::2, i % 6]
    np.take(x, i, 0); np.take(a, n); np.take(v, i * 9, mode="wrap"); np.take(v, i - 9, mode="clip")
    np.take_along_axis(a, n, 1); np.nonzero(m); np.where(m); np.flatnonzero(n); np.argwhere(m)
    np.extract(n > 3, a); np.where(m, x[..., 0], 0); np.select([a > 1, a < -1], [a, -a], 7)

    np.transpose(x, (1, 2, 0)); np.swapaxes(x, 0, 2); np.moveaxis(x, 0, -1); np.rollaxis(x, 2)
    np.matrix_transpose(x); np.reshape(x, (7, -1)); x.reshape(28, 3, 5); np.ravel(x); x.T.ravel()
    x.reshape(2, 7, 30); a.reshape(-1, 9, order="F"); x.flatten(); np.squeeze(x[:, :1])
    np.expand_dims(x, (0, 2)); np.atleast_1d(v); np.atleast_2d(v); np.atleast_3d(a)
    np.broadcast_to(v, (9, 40)); np.broadcast_arrays(v[:, None], k); np.meshgrid(v, k)
    np.flip(x); np.flip(x, 1); np.fliplr(x); np.flipud(x); np.rot90(a);
    np.full_like(np.rot90(a * 2), 0.5) + np.rot90(a); np.roll(x, 3, 0)
    np.roll(v, -11); np.roll(a, (2, -1), (0, 1)); np.repeat(x, 3, 0); np.repeat(v, 2)
    np.tile(a, (2, 3)); np.tile(v, (2, 1)); np.diagonal(s, 1, 1, 2); np.trace(s, 0, 1, 2)
    np.lib.stride_tricks.sliding_window_view(v, 5).mean(-1); x.view("i4"); z.view("f4")
    np.lib.stride_tricks.sliding_window_view(a, (3, 2))
    np.lib.stride_tricks.sliding_window_view(a, (3, 2))[1::2, None, ::3, 1:] * 2
    np.lib.stride_tricks.sliding_window_view(v, 6)[::2][1:-1:2].max(1)
    np.unravel_index(a.argmax(1), (3, 99))

    np.concatenate([x, y]); np.concatenate([v, k, [1, 2], i]); np.concatenate((a, n), axis=1)
    np.concatenate([a, b], axis=None); np.stack([x, y, x], 1); np.stack(list(a)); np.vstack([a, n])
    np.hstack([v, w]); np.dstack([a, n]); np.column_stack([v, w]); np.append(v, k)
    np.split(x, 2); np.array_split(v, 3); np.hsplit(x, 2); np.vsplit(a, [4]); np.dsplit(x, [2])
    np.unstack(x, axis=2); np.pad(a, 2); np.pad(n, ((1, 3), (0, 2)), constant_values=(5, 6))
    {"; ".join(f"np.pad(a, (3, 2), {mode!r})" for mode in ("edge", "wrap", "reflect", "symmetric"))}
    np.diff(x, axis=0); np.diff(v, 2, prepend=0); np.diff(m, axis=0); np.gradient(x)
    np.gradient(n, 0.5, axis=0, edge_order=2); np.trapezoid(a, dx=2, axis=0); np.unwrap(a * 4)
    np.unwrap(n * 1.0, axis=0, period=4); np.unwrap(a * 9, 5, 0); np.append(a, n, 1)
    np.append(v.astype('f4'), 1.5); np.append(a, [1, 2])

    np.zeros_like(x); np.ones_like(n, "f4"); np.full_like(x, 3); np.empty_like(x).shape, x + 1
    np.zeros((30, 4)); np.ones(50, int); np.full((20, 3), 2.5); np.full((9, 40), v)
    np.empty((14, 1, 1)).shape, x * 2; np.arange(50); np.arange(3, 40, 0.7, dtype="f4")
    np.arange(90, 2, -3); np.linspace(-1, 2, 37); np.linspace(0, v.max(), 20, endpoint=False)
    np.eye(12, 9, 1); np.identity(11, int); np.tri(12); np.tril(a); np.triu(x, 1)
    np.indices((9, 7)); np.array([v, w]); np.asarray(x, "f8"); np.asanyarray(x) + 1
    np.ascontiguousarray(x.T); np.from_dlpack(x) + 1; np.copy(x.T); np.astype(x, "i2")

    np.real(z); np.imag(z); np.angle(z); np.iscomplex(z); np.isreal(z); np.clip(x, -1, y)
    np.round(x, 2); np.around(y * 90, -1); np.round(n * 7, -1); np.fix(x); np.sinc(x); np.i0(a)
    np.i0((n * 9).astype("u1")); np.interp(a, [0, 1], i[:2], left=0.5)
    np.interp(a, [-1, 0, 1], np.array([9, 2, 5], "u4"))
    np.nan_to_num(g); np.isposinf(g); np.isneginf(g); np.isclose(x, y, atol=1); np.polyval(k, a)
    np.interp(a, np.sort(v), w); np.searchsorted(np.sort(v), a); np.digitize(a, [-1, 0, 1])
    np.isin(n, [1, 5]); np.isin(n, i[:3])

    np.dot(a, b); np.dot(v, w); np.dot(x, y.mT); np.dot(a, 2); np.matmul(s, s); np.inner(a, n)
    np.inner(v, w); np.inner(x, y); np.inner(2, a); np.inner(k, s)
    np.outer(v, k); np.vdot(z, z); np.vecdot(x, y); np.matvec(s, k); np.vecmat(k, s)
    np.tensordot(x, y, ([1, 2], [1, 2])); np.tensordot(a, b, 1); np.diag(v); np.average(x, 1, w[:6])
    np.cross(a[:, :3], a[:, 3:6]); np.einsum("ij,jk", a, b); np.einsum("i,i->", v, w)
    np.einsum("...ij,...j->...i", s, s[:, 0]); np.einsum("nii->n", s); np.einsum("ijk->kj", x)
    np.einsum("ijk->kji", x); np.cov(a.T); np.cov(v, w); np.corrcoef(a, rowvar=False)
    np.linalg.norm(x); np.linalg.norm(z, axis=1); np.linalg.norm(a, 1, 0); np.linalg.norm(n, np.inf)
    np.linalg.vector_norm(x, axis=(1, 2)); np.linalg.matrix_norm(s); np.linalg.solve(s, s + 1)
    np.linalg.solve(s, k); np.linalg.matrix_power(s, 3); np.linalg.tensordot(a, b, axes=1)
    np.linalg.cross(a[:, :3], a[:, 3:6]); np.linalg.outer(v, k); np.linalg.matmul(a, b)
    np.linalg.vecdot(x, y); np.linalg.diagonal(s); np.linalg.trace(s); np.linalg.matrix_transpose(s)
    {"; ".join(f"np.linalg.{name}(s)" for name in "cholesky det eigh eigvalsh inv".split())}
    {"; ".join(f"np.linalg.{name}(s)" for name in "matrix_rank pinv qr slogdet svd".split())}
    np.linalg.svdvals(x); np.linalg.svd(y, full_matrices=False)

    np.sort(x, 0); np.sort(g); np.argsort(x, axis=1); np.argsort(n, stable=True)
    np.argsort(x.ravel() > 1, kind="stable")
    np.partition(a, 3)[:, 3]; np.argpartition(a, 2, axis=0)[2]; np.median(x, 0); np.median(n, 1)
    np.median(g, 1, keepdims=True); np.median(x, (1, 2)); np.nanmedian(g, 0)
    np.quantile(x, [0.1, 0.75], axis=0); np.percentile(n, 30, 1); np.nanquantile(g, 0.4, 0)
    np.nanpercentile(g, np.array([5, 95]), axis=1); np.quantile(a, 0.3, 0, method="lower")
    np.cumsum(x, 1); np.cumsum(n, 0); np.cumprod(a, 1); np.nancumsum(g, 0); np.nancumprod(g, 1)
    np.cumulative_sum(n, axis=1, include_initial=True); np.cumulative_prod(a, axis=0)
    {"; ".join(f"np.convolve(v, k, {mode!r})" for mode in ("full", "same", "valid"))}
    {"; ".join(f"np.correlate(v, k, {mode!r})" for mode in ("full", "same", "valid"))}

    np.fft.fft(x); np.fft.ifft(z, 16); np.fft.rfft(a, axis=0); np.fft.irfft(z); np.fft.irfft(z, 11)
    np.fft.hfft(z, norm="forward"); np.fft.ihfft(a); np.fft.fft2(x); np.fft.ifft2(x, axes=(0, 1))
    np.fft.rfft2(y); np.fft.irfft2(x + 1j * y); np.fft.fftn(x, axes=(0, 2))
    np.fft.ifftn(x, (4, 8), (1, 2)); np.fft.irfftn(x + 1j * y, (6, 7), (1, 2))
    np.fft.rfftn(x, axes=[1]); np.fft.fftshift(x); np.fft.ifftshift(a, 0)
    """.replace("\n", ";").split(";"),
]
STREAMING = [call.strip() for call in STREAMING if call.strip()]

#: Each changes `t`, which is a copy of `x`, and is cut.
WRITES = """
    t[2:11] = y[1:10]; t[1::3, 2] = 7; t[5] = y[0]; t[::-2] = y[:7]; t[..., 1:] += x[..., :-1]
    t[3:9, None] = k[0]; t[1:] = t[:-1]; t[m] = 0; t[t < 0] = y.max(); t[...] = y[0]; t[:] = 2
    t.T[1] *= 2; t.reshape(28, 15)[3:20] = 1; t[2:9][1:][::2, 0] -= 1; t[4:4] = 9; t.fill(3)
    np.add(x, y, out=t); np.sqrt(x, out=t, where=x > 0); np.sum(y[None], 0, out=t); t.sort(1)
    np.clip(t, 0, 1, t); np.copyto(t, y, where=m[..., None]); np.multiply(t[1:], 2, out=t[:-1])
    t @= y[0, :5]; t.view("i4")[2:5] &= 255 << 23
""".replace("\n", ";").split(";")
WRITES = [call.strip() for call in WRITES if call.strip()]

#: These run on whole arrays.
WHOLE = """
    np.sort(v); np.median(x); np.cumsum(x); np.fft.fft(v); np.linalg.inv(s[0]); np.unique(n)
    np.unique(i, return_counts=True); np.linalg.eigvals(s); np.linalg.eig(s)[0]; np.roots(k)
    np.poly(k); np.linalg.lstsq(a, a[:, 0])[0]; np.polyfit(v, w, 2); np.repeat(k, i[:4])
    np.polyfit(w, v, 1, w=w), v + 0; np.unique((n * 9000).astype("i2"), axis=0)
    np.delete(v, [1, 5]); np.insert(v, 3, 9); np.histogram2d(v, w, 4); np.lexsort((i, i % 3))
    np.kron(a, k); np.block([[a, n]]); np.sum(x, where=m[..., None]); np.trim_zeros(i)
    np.roll(v, i[0])
    np.add.reduceat(v, [0, 4, 9]); np.pad(a, 2, "mean"); np.choose(n % 2, [a, -a]); x[True]
    np.diff(v[v > 0]); np.real_if_close(z); np.emath.sqrt(v); np.setdiff1d(i, n); x[np.argmax(k)]
""".replace("\n", ";").split(";")
WHOLE = [call.strip() for call in WHOLE if call.strip()]
WHOLE_WRITES = """
    np.einsum("ii->i", t[:3, :3, 0])[:] = -1
    t[i] = 1; t[i, 0, 0] = v; t[m] = y[m]; t[m] *= 2; t[[1, 1], :, 2] += 1; np.add.at(t, i, 1)
    np.put(t, [3, 70], [1, 2]); np.putmask(t, y > 0, -x); np.place(t, y > 0, k[:1].astype("f4"))
    np.fill_diagonal(t[0], 5); np.put_along_axis(t, i[:14, None, None] % 5, 8, 2)
""".replace("\n", ";").split(";")
WHOLE_WRITES = [call.strip() for call in WHOLE_WRITES if call.strip()]


def with_a_nan(arrays):
    """Copies, with one in the middle of each that holds data."""
    copies = [x.copy() for x in arrays]
    for x in (x for x in copies if x.dtype.kind in "fc" and x.size > 4):
        x.flat[x.size // 2 + 1] = np.nan
    return copies


def program(source, library, **names):
    """The function of the arrays that the source names, and those arrays."""
    body = (
        f"t = x.copy(); {source}; return t"
        if source in WRITES + WHOLE_WRITES
        else f"return {source}"
    )
    used = [
        name
        for name in ARRAYS
        if name in compile(body.replace("return ", "_ = "), "", "exec").co_names
    ]
    scope = {"np": library, **names}
    exec(f"def call({', '.join(used)}): {body}", scope)
    return scope["call"], [ARRAYS[name] for name in used]
