"""The rules for products and for `numpy.linalg`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from residency.ops.creation import symbolic
from residency.ops.inlining import inlined
from residency.ops.library import LETTERS, Cut, labels, library_call
from residency.ops.matmul import MATMUL
from residency.ops.primitive import UnsupportedError, has_symbols

_SIGNS = "the signs of its vectors are those of the CPU's LAPACK"


def dot(a: Any, b: Any) -> Any:
    a, b = symbolic(a), symbolic(b)
    if not (a.ndim and b.ndim):
        return a * b
    return MATMUL(a, b) if b.ndim < 3 else np.tensordot(a, b, (-1, -2))


def vecdot(x1: Any, x2: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    a, b = (np.moveaxis(symbolic(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1] or keepdims:
        raise UnsupportedError
    dtype = np.result_type(a, b)
    product = a.conj() * (b.astype(np.single) if dtype == np.half else b)
    return product.sum(-1, product.dtype).astype(dtype, copy=False)


def einsum(subscripts: Any, *operands: Any, optimize: Any = None, dtype: Any = None) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedError
    arrays = list(map(symbolic, operands))
    dtype = np.einsum(
        subscripts, *(np.ones([1] * x.ndim, x.dtype) for x in arrays), dtype=dtype
    ).dtype
    given, arrow, kept = subscripts.replace(" ", "").replace("...", "*").partition("->")
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    kept, terms = kept if arrow else "*" + "".join(once), given.split(",")
    hidden = [
        x.ndim - len(term) + 1 if "*" in term else 0 for x, term in zip(arrays, terms, strict=True)
    ]
    named = dict(
        zip(dict.fromkeys(filter(str.isalpha, given)), LETTERS[max(hidden) :], strict=False)
    )

    def spelled(term: str, count: int) -> str:
        return "".join(named.get(x, LETTERS[max(hidden) - count : max(hidden)]) for x in term)

    dims, out = list(map(spelled, terms, hidden)), spelled(kept, max(hidden))
    cuts = [Cut(x.astype(dtype, copy=False), own) for x, own in zip(arrays, dims, strict=True)]
    if len(cuts) == 1 and sorted(dims[0]) == sorted(out):
        return np.transpose(cuts[0].array, [dims[0].index(label) for label in out])
    if len(cuts) == 1 and set(dims[0]) == set(out):  # A diagonal, which NumPy lets one write to.
        diagonal = functools.partial(np.einsum, f"{dims[0]}->{out}")
        rule = {"out": tuple(out), "dtype": dtype, "why_cpu": "only NumPy's is sure to be a view"}
        return library_call(diagonal, cuts, {}, name="einsum", is_view=True, **rule)
    if dtype == np.half:  # NumPy rounds no product to that.
        return einsum(subscripts, *(each.array for each in cuts), dtype=np.single).astype(dtype)
    options = {"optimize": len(cuts) > 1}
    return library_call(
        np.einsum, [f"{','.join(dims)}->{out}", *cuts], options, out=tuple(out), dtype=dtype
    )


def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    (x, y, z), (u, v, w) = (_components(each, axis) for each in (a, b))
    return np.stack([y * w - z * v, z * u - x * w, x * v - y * u], axis)


def _components(vectors: Any, axis: int) -> Any:
    if np.shape(vectors)[axis] != 3:
        raise UnsupportedError
    return np.unstack(symbolic(vectors), axis=axis)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is None and (ord is None or (ord, x.ndim) in ((2, 1), ("fro", 2))):
        x = x if x.dtype.kind in "fc" else x.astype(float)
        squares = (x.conj() * (x.astype(np.single) if x.dtype == np.half else x)).real
        return np.sqrt(squares.sum(keepdims=keepdims).astype(x.real.dtype, copy=False))
    return inlined(np.linalg.norm)(x, ord, axis, keepdims)


def solve(a: Any, b: Any) -> Any:
    a, b = symbolic(a), symbolic(b)
    batch = labels(max(a.ndim, b.ndim) - 2)[::-1]
    cuts = [Cut(x, batch[: max(x.ndim - 2, 0)][::-1].ljust(x.ndim, ".")) for x in (a, b)]
    return library_call(np.linalg.solve, cuts, {})


def _batched(
    function: Callable[..., Any], why_cpu: str, a: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """For a function of each matrix in the last two axes."""
    if a.ndim < 2 or has_symbols((args, kwargs)) or any(map(np.ndim, (*args, *kwargs.values()))):
        raise UnsupportedError
    return library_call(
        function, [Cut(a, labels(a.ndim - 2) + ".."), *args], kwargs, why_cpu=why_cpu
    )


def _opaque_on_cpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return library_call(function, args, kwargs, why_cpu="its dtype depends on the data")


_LINALG = np.linalg
_BATCHED = "cholesky det eigvalsh inv matrix_power matrix_rank pinv slogdet svdvals".split()
_INLINED = """
    diagonal matmul matrix_norm matrix_transpose outer tensordot trace vecdot vector_norm
""".split()
RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    np.cross: cross,
    _LINALG.cross: cross,
    np.dot: dot,
    np.inner: lambda a, b: dot(a, np.matrix_transpose(b) if np.ndim(b) > 1 and np.ndim(a) else b),
    np.vdot: lambda a, b: vecdot(symbolic(a).reshape(-1), symbolic(b).reshape(-1)),
    np.einsum: einsum,
    np.matmul: MATMUL,
    np.vecdot: vecdot,
    np.matvec: lambda a, x: (a @ symbolic(x)[..., None])[..., 0],
    np.vecmat: lambda x, a: (symbolic(x).conj()[..., None, :] @ a)[..., 0, :],
    _LINALG.norm: norm,
    _LINALG.solve: solve,
    **{
        f: functools.partial(_opaque_on_cpu, f)
        for f in (_LINALG.eig, _LINALG.eigvals, np.poly, np.roots)
    },
    **{f: functools.partial(_batched, f, _SIGNS) for f in (_LINALG.eigh, _LINALG.qr, _LINALG.svd)},
    **{f: functools.partial(_batched, f, "") for f in map(vars(_LINALG).__getitem__, _BATCHED)},
    **{f: inlined(f) for f in map(vars(_LINALG).__getitem__, _INLINED)},
}
