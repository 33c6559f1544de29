"""Symbolic indexing, transposes, products, `where` and `clip`, against NumPy."""

import numpy as np
import pytest

import residency as rs
from tests.helpers import STRATEGIES, add_one, assert_same, check, numbers

s_ = np.s_
INDICES = [
    *(s_[3], s_[-1], s_[2:], s_[:-2], s_[1:9:3], s_[::-1], s_[7:2:-2], s_[5:5], s_[4:5], s_[()]),
    *(s_[:, 1], s_[..., 2], s_[None], s_[:, None, ::2], s_[2, ..., None, 1:], s_[1, 2, 3], s_[...]),
    s_[np.int64(2), np.int8(1) :],
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_basic_indexing(index, chunked):
    by_last = rs.kernel(lambda x: np.cumsum(x, axis=0), split=2)
    for chunk_bytes in (1, 300):
        work = lambda x: (x[index], add_one(x)[index] * 2, by_last(x)[index])  # noqa: E731
        check(work, numbers(11, 4, 5), chunk_bytes=chunk_bytes, **chunked)


def test_differences_stream_in_one_stage(device):
    x = numbers(1000)
    run = check(lambda x: x[2:] - x[:-2], x, strategy="streamed", device=device, chunk_bytes=400)
    assert len(run.plan._schedule.stages) == 1 and run.crossings.bytes_up == x.nbytes


def test_only_the_rows_that_an_index_selects_go_up(device):
    x = numbers(1000, 4)
    run = check(lambda x: x[700:800] * 2, x, strategy="streamed", device=device, chunk_bytes=800)
    assert run.crossings.bytes_up == x[700:800].nbytes


def test_mistakes_in_an_index_are_numpys():
    for index in (s_[9], s_[0, 0, 0], s_[..., ...]):
        with pytest.raises(IndexError):
            rs.pipeline(lambda x, index=index: x[index]).plan(numbers(3, 3))
    for index in (1.0, "a", s_[0.5:], [3], [[0, 1], [0.5, 1]], [True, False]):
        with pytest.raises((IndexError, TypeError), match=r"ind|integer"):
            rs.pipeline(lambda x, index=index: x[index])(numbers(3, 3))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_unknown_result_may_be_indexed(strategy, device):
    pair = rs.kernel(lambda x: (x + 1, {"top": x.max(axis=0), "rows": len(x)}))

    def work(x):
        both = pair(x)
        return both[0][1:] * both[1]["rows"] - both[-1]["top"]

    check(work, numbers(9, 4), strategy=strategy, device=device, chunk_bytes=32)


def test_iteration_gives_the_rows(chunked):
    check(
        lambda x: [row * at for at, row in enumerate(x)], numbers(3, 8), chunk_bytes=32, **chunked
    )


def test_transposes(chunked):
    def work(x):
        orders = [
            x.transpose(),
            x.transpose(1, 0, 2),
            x.transpose((2, 0, 1)),
            np.transpose(x, [0, -1, 1]),
        ]
        return [x.T + 1, x.mT, x.swapaxes(0, 1), np.moveaxis(x, 0, -1), x[0, 0].T, *orders]

    check(work, numbers(6, 4, 5), chunk_bytes=160, **chunked)
    check(lambda x: x + x.T, numbers(9, 9), chunk_bytes=72, **chunked)


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x.T, lambda x: x.real])
def test_a_write_through_a_view_reaches_the_base(view):
    def work(x):
        part = view(x)
        part += 1
        return x

    assert_same(rs.pipeline(work)(numbers(3, 3)), work(numbers(3, 3)))


@pytest.mark.parametrize(
    "shapes",
    [
        *([(9, 4), (4, 5)], [(9, 4), (4,)], [(9,), (9, 4)], [(30,), (30,)], [(2, 3), (3, 40)]),
        *([(6, 2, 3), (3, 4)], [(6, 1, 2, 3), (5, 3, 2)], [(3,), (6, 3, 2)], [(3, 0), (0, 2)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("i2", "f4"), ("i8", "u1")], ids=str)
def test_matrix_products(shapes, dtypes, chunked):
    a, b = (numbers(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    check(lambda a, b: (a @ b, np.matmul(a + 1, b)), a, b, chunk_bytes=48, **chunked)


def test_a_product_with_a_constant_and_a_mismatch(chunked):
    weights = numbers(3, 9)
    check(lambda x: weights @ x, numbers(9, 4), chunk_bytes=48, **chunked)
    with pytest.raises(rs.PlanError, match="as many columns"):
        rs.pipeline(lambda x: x @ x).plan(weights)


def test_a_gram_matrix_streams_its_rows():
    options = {"strategy": "streamed", "device": "simulated", "memory_limit": "1GiB"}
    plan = rs.pipeline(lambda x: x.T @ x, **options).plan(rs.Spec((2**26, 64), "f4"))
    assert plan.crossings.count == 2 and plan.crossings.bytes_up == 2**34


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_where_and_clip_have_numpys_dtypes(dtype, chunked):
    def work(x, y):
        return [
            *(np.where(x > 4, x, 0), np.where(x > 4, 1, 2.5), np.where(x % 2, x, y)),
            *(np.where(True, x, np.float64(2)), np.where(y > 2, -1.0, x)),
            *(np.clip(x, 2, 6), x.clip(2.5, 6), x.clip(max=y), np.clip(x, y, None), x.clip(6, 2)),
            *(np.clip(x, -300, 300), np.clip(x, np.nan, 5), np.clip(3, x, y), x.clip()),
        ]

    x = numbers(9, 4, dtype=dtype)
    x[0, 0] = np.nan if dtype == "f4" else 0
    check(work, x, numbers(4, dtype="i2"), chunk_bytes=24, **chunked)


@pytest.mark.parametrize("dtype", ["c8", "f4", "?"])
def test_the_parts_of_complex_numbers(dtype, chunked):
    x = (numbers(9) + 1j * numbers(9, seed=1)) if dtype == "c8" else numbers(9).astype(dtype)
    check(lambda x: (x.real, np.imag(x), x.conj(), np.copy(x)), x, chunk_bytes=16, **chunked)
