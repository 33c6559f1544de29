"""An uncut kernel without `returns` may return anything: the rest is planned again."""

import collections
import types

import numpy as np
import pytest
import scipy.sparse

import residency as rs
from residency.devices.simulated import SimulatedDevice
from residency.executor import local
from residency.runtime.device_context import DeviceContext
from tests.helpers import (
    STRATEGIES,
    add_one,
    along_rows,
    assert_same,
    check,
    double,
    moved,
    numbers,
)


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
    (only,) = check(lambda x: read(unknown(x)), numbers(9, 4)).breaks
    assert "returns=rs.Spec((9, 4), 'float32')" in only.remedy and only.nbytes == 0


def test_a_gpu_only_kernel_is_sampled_again_in_mid_run(device):
    total = rs.kernel(lambda x: x.sum(axis=0))
    on_gpu = rs.kernel(lambda x: x * 2, split=True, where="gpu")
    check(lambda x: on_gpu(total(x)), numbers(9, 4), strategy="streamed", device=device)


def test_a_sample_taken_in_mid_run_does_not_go_stale(options):
    wanted = {}
    as_rows = rs.kernel(lambda x: x.reshape(-1, 4))
    convert = rs.kernel(lambda x: np.cumsum(x, axis=1).astype(wanted["dtype"]), split=0)
    for wanted["dtype"] in (np.float32, np.int64):
        check(lambda x: convert(as_rows(x)), numbers(36), **options)


def test_a_sparse_result_passes_to_the_next_kernel(options):
    compress = rs.kernel(scipy.sparse.csr_array, where="cpu")
    expand = rs.kernel(lambda table: table.toarray(), where="cpu")
    check(lambda x: add_one(expand(compress(x))), numbers(9, 4), **options)


def test_device_arrays_inside_an_object_are_refused(device):
    boxed = rs.kernel(lambda x: types.SimpleNamespace(peaks=x.max(axis=0)))
    with pytest.raises(rs.KernelError, match="SimpleNamespace that holds device arrays"):
        rs.pipeline(boxed, strategy="resident", device=device)(numbers(9, 4))


def test_working_in_place_cannot_grow_an_unknown_result():
    def work(x, y):
        same = rs.kernel(lambda x: x + 1)(x)
        same += y
        return same

    with pytest.raises(rs.PlanError, match="cannot be stored in place"):
        rs.pipeline(work)(numbers(4), numbers(3, 4))


def test_a_guess_alone_never_refuses_a_run():
    first_ten, ordered = rs.kernel(lambda x: x[:10], where="cpu"), rs.kernel(np.sort)
    small = DeviceContext(SimulatedDevice(capacity=2**12))
    check(lambda x: ordered(first_ten(x)), numbers(2**12), strategy="streamed", device=small)


def test_an_array_is_unpacked_into_its_rows(options):
    ends = rs.kernel(lambda x: np.stack([x.min(), x.max()]))

    def work(x):
        low, high = ends(x)
        return (x - low) * high

    check(work, numbers(9, 4), **options)


def test_a_loop_learns_from_its_first_wrong_guess(monkeypatch):
    revisions, revised = [], local.revised
    monkeypatch.setattr(local, "revised", lambda *args: revisions.append(1) or revised(*args))
    top = rs.kernel(lambda x: x.max(), split=False)

    def loop(x):
        for _ in range(20):
            x = top(x) - x
        return x

    check(loop, numbers(9, 4))
    assert len(revisions) == 1


def test_a_masked_result_does_not_alias_the_input():
    x = numbers(9)
    assert not np.shares_memory(rs.pipeline(rs.kernel(np.ma.array, where="cpu"))(x), x)


def test_a_named_tuples_fields_need_a_break_or_a_declaration():
    Pair = collections.namedtuple("Pair", "low high")
    assert check(lambda x: rs.kernel(lambda x: Pair(x, -x), split=False)(x).high, numbers(9)).breaks
    declared = rs.kernel(lambda x: Pair(x, -x), returns=lambda x: Pair(x, x))
    check(lambda x: declared(x).high, numbers(9))


@pytest.mark.parametrize("length", [8, 2**20])
def test_a_guess_that_held_is_not_revised_by_another_calls_result(length, options):
    valid = rs.kernel(lambda x: x[~np.isnan(x)])

    def centred(*arrays):
        first, second = map(valid, arrays)
        return second - first.max()

    whole = numbers(length, dtype="f8")
    gappy = np.where(np.arange(length) % 2, whole, np.nan)
    pipeline = rs.pipeline(centred, **options).options(chunk_bytes=2 * length)
    assert_same(pipeline(gappy, whole), centred(gappy, whole))
