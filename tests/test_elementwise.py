"""Operators and ufuncs on symbolic values give NumPy's dtypes and values, on either side."""

import operator

import numpy as np
import pytest

import residency as rs
from tests.helpers import assert_same, check, numbers

UFUNCS = sorted(
    {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature},
    key=lambda ufunc: ufunc.__name__,
)
OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"


def operand(dtype, seed):
    kind = np.dtype(dtype).kind
    whole = numbers(12, dtype=np.int64, seed=seed) % 6
    if kind in "fc":
        return ((whole - 2.25) * (0.5 + 0.25j if kind == "c" else 0.5)).astype(dtype)
    return (whole % 2 if kind == "b" else whole + 1).astype(dtype)


def agree(function, arguments, device):
    """The pipeline gives what NumPy gives, or raises what NumPy raises."""
    pipeline = rs.pipeline(function, strategy="resident", device=device)
    with np.errstate(all="ignore"):
        try:
            expected = function(*arguments)
        except (TypeError, OverflowError, ValueError) as error:
            with pytest.raises(next(t for t in type(error).__mro__ if t.__module__ == "builtins")):
                pipeline(*arguments)
            return
        found = pipeline(*arguments)
    pairs = (
        zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
    )
    for got, wanted in pairs:
        if wanted.dtype.kind in "fc":
            close = 16 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, rtol=close, atol=close, strict=True)
        else:
            assert_same(got, wanted)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc(ufunc, device):
    for dtypes in (("f4", "f4"), ("u1", "i2")):
        agree(ufunc, [operand(d, seed) for seed, d in enumerate(dtypes[: ufunc.nin])], device)


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_python_scalars_do_not_widen_arrays(name, dtype, device):
    function = getattr(operator, name)
    for scalar in (2, 0.5, -1, 300, True, np.float64(2)):
        agree(lambda x, s=scalar: function(x, s), [operand(dtype, 0)], device)
    agree(lambda x: function(3, x), [operand(dtype, 0)], device)


def edges(dtype):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([0, 1, 7, 70, limits.max, limits.min, limits.min // 3], dtype)
    reals = [0, -0.0, 1, -1, 0.1, 2.5, -2.5, 1e3, np.inf, -np.inf, np.nan]
    return np.array([0, 1j, 2] if np.dtype(dtype).kind == "c" else reals, dtype)


@pytest.mark.parametrize(
    ("ufunc", "dtype"),
    [
        *(
            (ufunc, dtype)
            for ufunc in (np.divmod, np.floor_divide, np.remainder)
            for dtype in "efd"
        ),
        *((ufunc, "F") for ufunc in (np.logical_and, np.logical_or, np.logical_xor)),
        (np.fmod, "l"),
        (np.fmod, "L"),
        (np.nextafter, "e"),
    ],
)
def test_where_cupy_differs_numpy_is_followed(ufunc, dtype, device):
    agree(ufunc, np.meshgrid(edges(dtype), edges(dtype)), device)
    for scalar in edges(dtype)[:3]:
        agree(lambda x, s=scalar: ufunc(x, s), [edges(dtype)], device)
        agree(lambda x, s=scalar: ufunc(s, x), [edges(dtype)], device)


def test_unary_operators_and_divmod(device):
    def work(x):
        return -x, +x, abs(x - 4), ~x, *divmod(x, 3), *divmod(20, x)

    check(work, numbers(9, dtype="i4"), strategy="streamed", device=device, chunk_bytes=8)


def test_astype_and_the_dtype_argument(device):
    def work(x):
        return x.astype(np.float32) / 2, np.add(x, x, dtype=np.uint16), x.astype(bool)

    check(work, np.arange(250, dtype=np.uint8), strategy="streamed", device=device, chunk_bytes=64)


def test_broadcasting(device):
    def work(cube, plane, column, scalar):
        return (cube - plane) * column + scalar + [1, 2, 3]

    arguments = numbers(7, 5, 3), numbers(5, 3), numbers(7, 1, 1), numbers()
    check(work, *arguments, strategy="streamed", device=device, chunk_bytes=100)


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (np.spacing, numbers(4), "spacing is not among"),
        (lambda x: x + 1, numbers(4, dtype=np.longdouble), "no dtype"),
        (lambda x: x + np.timedelta64(1, "D"), np.arange(4).astype("M8[D]"), "no dtype"),
    ],
)
def test_what_the_gpu_lacks_runs_on_the_cpu(function, x, reason, device):
    run = check(function, x, strategy="streamed", device=device)
    assert run.crossings.count == 0 and reason in str(run.plan)


def test_in_place_operators_keep_the_dtype_and_spare_the_input(device):
    @rs.pipeline(strategy="streamed", device=device)
    def work(x, y):
        x += y
        x *= 2
        return x

    x = numbers(5)
    assert_same(work(x, numbers(5, dtype="f8")), 4 * numbers(5))
    assert_same(x, numbers(5))
    with pytest.raises(rs.PlanError, match="cannot be stored in place"):
        work(numbers(5, dtype="i4"), x)
    with pytest.raises(rs.PlanError, match="in an array of shape"):
        work(x, numbers(2, 5))
