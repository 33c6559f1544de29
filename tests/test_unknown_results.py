"""An uncut kernel without `returns` may return anything: the rest is planned again."""

import numpy as np
import pytest

import residency as rs
from tests.helpers import STRATEGIES, add_one, along_rows, check, double, moved, numbers


@pytest.fixture(params=STRATEGIES)
def options(request, device):
    return {"strategy": request.param, "device": device, "chunk_bytes": 64}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(axis=0),
        lambda x: x.astype(np.int16),
        lambda x: x.max(),
        lambda x: float(x.max()),
        lambda x: np.ones(4),
    ],
    ids=["shape", "dtype", "0-d", "python scalar", "host array"],
)
def test_another_result_is_used_as_it_is(function, options):
    unknown = rs.kernel(function)
    check(lambda x: double(x * (unknown(add_one(x)) + 1)), numbers(9, 4), **options)


def test_a_length_that_depends_on_the_data(options):
    select = rs.kernel(lambda x: x[x > 4])
    for seed in range(3):
        check(lambda x: add_one(select(x)), numbers(50, seed=seed), **options)


def test_what_is_wrong_only_under_the_guess_is_no_error(options):
    as_rows = rs.kernel(lambda x: x.reshape(-1, 4))
    check(lambda x, w: along_rows(as_rows(x)) * w, numbers(36), numbers(4), **options)


def test_a_table_passes_between_kernels_and_out(options):
    @rs.kernel
    def summarize(x):
        return {"rows": len(x), "peaks": x.max(axis=1), "unit": "counts"}

    @rs.kernel
    def scale(table):
        return table["peaks"] * table["rows"]

    check(lambda x: (table := summarize(x), scale(table)), numbers(9, 4), **options)


def test_results_are_unpacked_without_a_declaration(options):
    two = rs.kernel(lambda x: (x + 1, x.sum(axis=0)))

    def work(x):
        shifted, sums = two(x)
        return shifted - sums

    check(work, numbers(9, 4), **options)


def test_unpacking_the_wrong_number_is_an_error():
    @rs.pipeline
    def work(x):
        first, second = rs.kernel(lambda x: (x, x, x))(x)
        return first + second

    with pytest.raises(rs.KernelError, match=r"unpacks 2 results .* returned 3"):
        work(numbers(3))


def test_a_kernel_without_arrays_makes_one(options):
    ramp = rs.kernel(lambda n: np.arange(n, dtype=np.float32))
    check(lambda x: x + ramp(x.shape[1]), numbers(9, 4), **options)


def test_nothing_runs_or_crosses_twice(device):
    calls = []
    total = rs.kernel(lambda x: calls.append("kernel") or x.sum(axis=0))

    @rs.pipeline(strategy="streamed", device=device, chunk_bytes=64)
    def work(x):
        calls.append("pipeline")
        return x - total(add_one(x))

    run = work.run(numbers(9, 4))
    assert calls == ["pipeline", "kernel"]
    assert moved(run.crossings) == [("up", "x"), ("down", "x - lambda")]
    assert run.plan.naive_crossings.bytes_down == 144 + 16 + 144


@pytest.mark.parametrize("read", [lambda y: y.shape, lambda y: (y + 1).dtype, len, list])
def test_reading_what_is_not_known_shows_the_returns_to_add(read):
    unknown = rs.kernel(lambda x: x)
    with pytest.raises(rs.TraceError, match=r"returns=rs.Spec\(\(9, 4\), 'float32'\)"):
        rs.pipeline(lambda x: read(unknown(x))).plan(numbers(9, 4))
