"""Recursive filters as scans: `lfilter`, `sosfilt`, and `sosfiltfilt` in two passes.

The state is SciPy's on both sides. CuPy's filters have another, so the GPU has a kernel of its own,
in which a thread runs along one line with SciPy's arithmetic. Blocks of a line could run side by
side, joined by powers of the transition matrix, but a low cutoff then loses six digits.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from residency.codegen.lowering import cast
from residency.codegen.nvrtc import launch
from residency.codegen.scalar_graph import kind_of
from residency.codegen.templates import PRELUDE
from residency.core.namespaces import beside, is_cupy, scipy, xp
from residency.core.pieces import chunk_of
from residency.core.spec import Spec, resized
from residency.ops.creation import symbolic
from residency.ops.cupy_differences import with_zero_weights
from residency.ops.primitive import UnsupportedError
from residency.ops.scans import Scan

#: More states than this would not stay in a thread's registers.
_MOST_STATES = 64
_WARP = 32
#: A line's next samples are loaded while these are filtered, since nothing else hides that wait.
_SOURCE = """
extern "C" __global__ void residency_recursive(
    const T* __restrict__ x, const T* __restrict__ table, const T* __restrict__ first,
    T* __restrict__ y, T* __restrict__ last, i8 n, i8 inner, i8 threads
) {
    const i8 line = i8(blockIdx.x) * blockDim.x + threadIdx.x;
    if (line >= threads) return;
    const i8 start = line / inner * n * inner + line % inner;
    const i8 state = line / inner * S * K * inner + line % inner;
    T b[S][K + 1], a[S][K + 1], z[S][K], now[AHEAD], next[AHEAD];
    EACH(s, S) {
        const T* row = table + s * 2 * (K + 1);
        EACH(k, K + 1) b[s][k] = row[k] / row[K + 1], a[s][k] = row[K + 1 + k] / row[K + 1];
        EACH(k, K) z[s][k] = first[state + (s * K + k) * inner];
    }
    const auto filtered = [&](T v) {
        EACH(s, S) {
            const T w = b[s][0] * v + z[s][0];
            EACH(k, K - 1) z[s][k] = b[s][k + 1] * v - a[s][k + 1] * w + z[s][k + 1];
            z[s][K - 1] = b[s][K] * v - a[s][K] * w;
            v = w;
        }
        return v;
    };
    i8 at = 0;
    if (n >= 2 * AHEAD) EACH(j, AHEAD) next[j] = x[start + j * inner];
    for (; at + 2 * AHEAD <= n; at += AHEAD) {
        EACH(j, AHEAD) now[j] = next[j], next[j] = x[start + (at + AHEAD + j) * inner];
        EACH(j, AHEAD) y[start + (at + j) * inner] = filtered(now[j]);
    }
    for (; at < n; ++at) y[start + at * inner] = filtered(x[start + at * inner]);
    EACH(s, S) EACH(k, K) last[state + (s * K + k) * inner] = z[s][k];
}
"""


def sosfilt(sos: Any, x: Any, axis: int, zi: Any, dtype: np.dtype[Any]) -> Any:
    if zi is None:
        return _scan("sosfilt", x, sos, axis, dtype)
    shape = resized(Spec.of(x), axis, 2).shape
    if (zi := symbolic(zi)).shape != (len(sos), *shape):
        raise UnsupportedError
    joined = np.moveaxis(zi, 0, axis).reshape(resized(Spec.of(x), axis, 2 * len(sos)).shape)
    y, last = _scan("sosfilt", x, sos, axis, dtype, joined)
    return y, np.moveaxis(last.reshape(*shape[:axis], len(sos), *shape[axis:]), axis, 0).copy()


def lfilter(b: Any, a: Any, x: Any, axis: int, zi: Any, dtype: np.dtype[Any]) -> Any:
    order = max(len(b), len(a)) - 1
    shape = resized(Spec.of(x), axis, order).shape
    if not order or (zi is not None and (np.ndim(zi), np.shape(zi)[axis]) != (x.ndim, order)):
        raise UnsupportedError
    zi = None if zi is None else np.broadcast_to(symbolic(zi), shape)
    if len(a) == 1:
        scan = Scan("lfilter", _without_feedback, axis, dtype, True, order)
        return scan(x, symbolic(b).astype(dtype) / a[0], zi.astype(dtype, copy=False))
    table = np.concatenate([np.pad(each, (0, order + 1 - len(each))) for each in (b, a)])[None]
    return _scan("lfilter", x, table, axis, dtype, zi)


def sosfiltfilt(sos: Any, x: Any, axis: int, padtype: Any, padlen: Any, dtype: Any) -> Any:
    """The forward pass extends the start by itself, and keeps the end's samples in its state."""
    steady = scipy(sos).signal.sosfilt_zi(sos).reshape(-1, *[1] * (x.ndim - 1 - axis))
    taps = 2 * len(sos) + 1 - int(min((sos[:, at] == 0).sum() for at in (2, 5)))
    edge, states = 3 * taps if padlen is None else padlen, 2 * len(sos)
    if padtype not in ("odd", "even") or not 0 < edge < x.shape[axis]:
        raise UnsupportedError
    step = functools.partial(_forward, padtype, edge)
    more: dict[str, Any] = {"gives_state": states + edge + 1, "shortest": edge + 1}
    forward = Scan("sosfiltfilt", step, axis, dtype, why_cpu=_why_cpu(sos), is_serial=True, **more)
    y, state = forward(x, symbolic(sos), symbolic(steady))
    end = chunk_of(state, axis, range(states, states + edge + 1))
    end = (end if x.dtype.kind == "c" else end.real).astype(x.dtype)
    end = np.flip(_extension(padtype, axis, np.flip(end, axis)), axis)
    scan = functools.partial(_scan, "sosfiltfilt", table=sos, axis=axis, dtype=dtype)
    end, _ = scan(end, state=chunk_of(state, axis, range(states)))
    _, state = scan(end, state=steady * chunk_of(end, axis, range(edge - 1, edge)), direction=-1)
    return scan(y, state=state, direction=-1)[0]


def _scan(
    name: str, x: Any, table: Any, axis: int, dtype: Any, state: Any = None, **more: Any
) -> Any:
    """Each row of the table is a section: its numerator, and then its denominator."""
    given = [] if state is None else [state.astype(dtype, copy=False)]
    length = 0 if state is None else state.shape[axis]
    step = functools.partial(_filtered, name == "lfilter")
    scan = Scan(
        name,
        step,
        axis,
        dtype,
        bool(given),
        length,
        why_cpu=_why_cpu(table),
        is_serial=True,
        **more,
    )
    return scan(x, symbolic(table), *given)


def _why_cpu(table: Any) -> str:
    return "its order is too high for the GPU" * (_states(table) > _MOST_STATES)


def _states(table: Any) -> int:
    return int(table.shape[0] * (table.shape[1] // 2 - 1))


def _extension(padtype: str, axis: int, start: Any) -> Any:
    """What SciPy puts before these samples."""
    mirrored = np.flip(chunk_of(start, axis, range(1, start.shape[axis])), axis)
    return mirrored if padtype == "even" else 2 * chunk_of(start, axis, range(1)) - mirrored


def _forward(
    padtype: str, edge: int, axis: int, dtype: Any, state: Any, x: Any, sos: Any, steady: Any
) -> tuple[Any, Any]:
    n, states = x.shape[axis], _states(sos)
    if state is None:
        before = _extension(padtype, axis, start := chunk_of(x, axis, range(edge + 1)))
        first = cast(steady * chunk_of(before, axis, range(1)), dtype)
        state = np.concatenate(
            [_filtered(False, axis, dtype, first, before, sos)[1], cast(start, dtype)], axis
        )
    y, last = _filtered(False, axis, dtype, chunk_of(state, axis, range(states)), x, sos)
    older = chunk_of(state, axis, range(states + min(n, edge + 1), states + edge + 1))
    newer = cast(chunk_of(x, axis, range(max(n - edge - 1, 0), n)), dtype)
    return y, np.concatenate([last, older, newer], axis)


def _filtered(
    is_direct: bool, axis: int, dtype: Any, state: Any, x: Any, table: Any
) -> tuple[Any, Any]:
    """`is_direct` for `lfilter`'s one section, of any order."""
    shape = resized(Spec.of(x), axis, _states(table)).shape
    state = xp(x).zeros(shape, dtype) if state is None else state
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    lines, first = (cast(each, dtype).reshape(outer, -1, inner) for each in (x, state))
    run = functools.partial(_with_cupy if is_cupy(x) else beside(x, _with_scipy), is_direct)
    y, last = run(cast(table, dtype), lines, first)
    return y.reshape(x.shape), last.reshape(shape)


def _without_feedback(axis: int, dtype: Any, state: Any, x: Any, b: Any) -> tuple[Any, Any]:
    """The tail of the convolution is the next state. Feedback of zero would keep a NaN for ever."""
    n, order, work = x.shape[axis], len(b) - 1, with_zero_weights(scipy(x).signal.lfilter, 2, 0)
    longer = np.pad(cast(x, dtype), [(0, order * (at == axis)) for at in range(x.ndim)])
    full = work(cast(b, dtype), xp(x).ones(1, dtype), longer, axis)
    chunk_of(full, axis, range(order))[...] += state
    return chunk_of(full, axis, range(n)), chunk_of(full, axis, range(n, n + order)).copy()


def _with_scipy(is_direct: bool, table: Any, x: Any, first: Any) -> Any:
    signal, (outer, _, inner) = scipy(x).signal, x.shape
    if is_direct:
        return signal.lfilter(*np.split(table[0], 2), x, 1, first)
    y, last = signal.sosfilt(table.copy(), x, 1, first.reshape(outer, -1, 2, inner).swapaxes(0, 1))
    return y, last.swapaxes(0, 1).reshape(first.shape)


def _with_cupy(is_direct: bool, table: Any, x: Any, first: Any) -> tuple[Any, Any]:
    cupy, (outer, n, inner) = xp(x), x.shape
    given = [cupy.ascontiguousarray(each) for each in (x, table, first)]
    y, last = cupy.empty(x.shape, x.dtype), cupy.empty(first.shape, x.dtype)
    text, lines = source(x.dtype, len(table), table.shape[1] // 2 - 1), outer * inner
    launch(cupy, text, "residency_recursive", lines, *given, y, last, n, inner, lines, block=_WARP)
    return y, last


def source(dtype: np.dtype[Any], sections: int, order: int) -> str:
    sizes = f"constexpr int S = {sections}, K = {order}, AHEAD = {128 // dtype.itemsize};"
    loop = '#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)'
    return f"{PRELUDE}typedef {kind_of(dtype)} T;\n{sizes}\n{loop}{_SOURCE}"
