"""What a pipeline's function may take, do and return."""

import collections

import numpy as np
import pytest
import scipy.sparse

import residency as rs
from tests.helpers import STRATEGIES, add_one, assert_same, check, double, numbers

Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(params=["cpu", "resident", "streamed"])
def options(request, context):
    return {"strategy": request.param, "device": context, "chunk_bytes": 500}


def test_arguments_and_results_nest(options):
    @rs.pipeline(**options)
    def work(x, pair, *more, gain=2, extra):
        assert (x.shape, x.dtype, x.ndim, x.size, len(x)) == ((3, 2), np.float32, 2, 6, 3)
        return {"pair": Pair(pair.low + x, [pair.high * gain]), "n": len(more), "e": extra["e"] + 1}

    x = numbers(3, 2)
    result = work(x, Pair(x, x), x, "plain", gain=5, extra={"e": x})
    assert_same(result, {"pair": Pair(x + x, [x * 5]), "n": 2, "e": x + 1})
    assert type(result["pair"]) is Pair


def test_a_pipeline_inside_another_joins_its_run(device):
    inner = rs.pipeline(lambda x: double(add_one(x)), strategy="naive")
    run = check(lambda x: inner(inner(x)), numbers(9), strategy="resident", device=device)
    assert (run.crossings.count, run.plan.naive_crossings.count) == (2, 8)


def test_a_pipeline_inside_a_kernel_is_a_plain_call(options):
    inner = rs.pipeline(lambda x: double(x) + 1, **options)
    check(rs.kernel(lambda x: inner(x), split=True), numbers(300), **options)


def test_a_pipeline_may_be_a_method():
    class Model:
        gain = 3

        @rs.pipeline
        def apply(self, x):
            return x * self.gain

    assert_same(Model().apply.run(numbers(3)).result, numbers(3) * 3)


ODD_ARRAYS = {
    "big-endian": numbers(40, 9, dtype=">f8"),
    "fortran": np.asfortranarray(numbers(40, 9)),
    "strided": numbers(80, 30)[::-2, 1::3],
    "broadcast": np.broadcast_to(numbers(9), (40, 9)),
    "unaligned": np.frombuffer(b"\0" + numbers(360).tobytes(), "f4", offset=1).reshape(40, 9),
    "no rows": numbers(0, 9),
    "no columns": numbers(9, 0),
    "one row": numbers(1, 900),
    "0-d": numbers(),
}


@pytest.mark.parametrize("x", ODD_ARRAYS.values(), ids=ODD_ARRAYS)
def test_kernels_get_clean_arrays_whatever_the_input(x, options):
    @rs.kernel(split=True)
    def strict(x):
        assert x.flags.c_contiguous and x.dtype.isnative
        return x + 1

    run = rs.pipeline(strict, **options).run(x)
    assert_same(run.result, x + 1)
    assert list(run.crossings) == list(run.plan.crossings)


def test_a_memmap_is_an_ordinary_input(tmp_path, options):
    np.save(tmp_path / "x.npy", numbers(40, 9))
    result = rs.pipeline(add_one, **options)(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert type(result) is np.ndarray
    assert_same(result, numbers(40, 9) + 1)


@pytest.mark.parametrize(
    ("array", "fix"),
    [
        (np.ma.masked_equal([1, -9999, 3], -9999), r"frames\.filled"),
        (scipy.sparse.eye_array(3), r"frames\.toarray"),
        (np.array([1, None]), "astype"),
        (np.array(["a"]), "astype"),
        (np.zeros(2, [("re", "f4")]), r"frames\['re'\]"),
        (np.eye(2).view(np.matrix), r"np\.asarray\(frames\)"),
        (rs.Spec(3, "f4"), r"\.plan\("),
    ],
)
def test_arrays_that_would_mislead_are_refused_by_name(array, fix):
    with pytest.raises(rs.InputError, match=f"(?s)^frames .*{fix}"):
        rs.pipeline(lambda frames: frames + 1)(array)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_results_alias_neither_inputs_nor_one_another(strategy, device):
    same, flipped = rs.kernel(lambda x: x, split=True), rs.kernel(lambda x: x[::-1])
    constant = numbers(9)

    def work(x):
        y = add_one(x)
        return x, same(x), flipped(x), y, y, same(y), constant

    x = numbers(9)
    arrays = [x, constant, *check(work, x, strategy=strategy, device=device).result]
    for index, array in enumerate(arrays):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:index])


def test_nothing_goes_stale(options):
    state = {"shift": 1, "dtype": np.float32, "columns": 2, "weights": numbers(2)}

    @rs.kernel(split=0)
    def convert(x):
        return x[:, : state["columns"]].astype(state["dtype"]) + state["shift"]

    def work(x, gain):
        return convert(x) * gain * state["weights"]

    x = numbers(90, 4, dtype=np.uint8)
    changes = [{"shift": 100}, {"dtype": np.int64}, {"columns": 3, "weights": numbers(3)}, {}]
    for change in [{}, *changes]:
        state.update(change)
        state["weights"] += 1
        for gain in (1, 1.0, True):
            check(work, x, gain, **options)


def test_a_shape_read_from_a_kernel_that_never_runs_is_not_stale():
    columns = [2]
    head = rs.kernel(lambda x: x[:, : columns[0]], split=0)
    for columns[0] in (2, 3):
        check(lambda x: x * head(x).shape[1], numbers(5, 4))


def test_a_redefined_kernel_is_not_stale(options):
    for amount, expected in ((1, 100), (100, 199)):
        step = rs.kernel(lambda x, amount=amount: x + amount, split=True)
        assert rs.pipeline(step, **options)(np.array([99])).tolist() == [expected]


def test_a_kernel_sees_its_closure_as_it_was_when_called(options):
    def work(x):
        for amount in range(3):
            x = rs.kernel(lambda x: x + amount, split=True)(x)  # noqa: B023
        return x

    assert rs.pipeline(work, **options)(np.zeros(2)).tolist() == [3, 3]


def test_nonlocal_variables_and_plain_arguments_stay_shared():
    calls, log = 0, []

    @rs.kernel
    def counted(x):
        nonlocal calls
        calls += 1
        return x

    rs.pipeline(lambda x, log: log.append("traced") or counted(x))(numbers(3), log)
    assert (calls, log) == (1, ["traced"])


def test_a_constant_refilled_while_tracing():
    def work(x):
        weights = np.ones(x.shape)
        for factor in (2, 3):
            weights[:, 1:] = factor
            x = x * weights
        return x

    check(work, numbers(5, 5))
    check(work, numbers(1024, 1024))


def test_a_constant_crosses_once_and_a_read_only_one_is_not_copied(device):
    weights, seen = numbers(9), []
    spy = rs.kernel(lambda x, w: seen.append(w) or x * w, where="cpu")
    run = check(lambda x: x * weights + weights, numbers(9), strategy="resident", device=device)
    assert run.crossings.uploads == 2
    weights.flags.writeable = False
    rs.pipeline(lambda x: spy(x, weights))(numbers(9))
    assert np.shares_memory(seen[0], weights)


def test_shape_functions_need_no_data():
    check(lambda x: x * np.shape(x)[0] + np.ndim(x) + np.size(x) + x.itemsize, numbers(3, 2))


def test_another_name_for_an_array_sees_a_write():
    def work(x):
        total = x
        total += 1
        return total, x

    assert_same(rs.pipeline(work)(numbers(3)), work(numbers(3)))


@pytest.mark.parametrize(
    "both",
    [
        lambda x, level: (level, level),
        lambda x, level: (level.T, level),
        lambda x, level: (x[1, ...], x),
        lambda x, level: [level.copy()] * 2,
        lambda x, level: [level.astype(float)] * 2,
        lambda x, level: [x.sum()[...]] * 2,
        lambda x, level: [np.where(level > 0, level, 0)] * 2,
    ],
)
def test_an_array_without_axes_is_overwritten_too(both):
    def work(x, level):
        total, other = both(x, level)
        total += 1
        return other

    assert_same(rs.pipeline(work)(numbers(3), np.array(2.0)), work(numbers(3), np.array(2.0)))


def test_in_place_replaces_a_scalar_and_keeps_an_arrays_dtype(options):
    def work(x, level):
        total = first = x[1]
        total += np.float64(0.5)
        boxed = first[...]
        boxed += 1
        own = level.copy()
        own += np.float64(0.5)
        own *= np.float64(2)
        return x, first, total, boxed, own, level

    check(work, numbers(3), np.array(2, np.float32), **options)


def test_a_copy_may_be_overwritten():
    def work(x):
        total = x.copy()
        total += 1
        return total, x

    check(work, numbers(3))


@pytest.mark.parametrize("split", [True, False])
def test_a_symbolic_value_in_a_kernels_closure_is_refused(split):
    with pytest.raises(rs.TraceError, match="Pass it to a kernel as an argument"):
        rs.pipeline(lambda x, y: rs.kernel(lambda a: a + y, split=split)(x))(numbers(1), numbers(1))


def test_a_symbolic_value_cannot_escape():
    escaped = []
    rs.pipeline(escaped.append)(numbers(3))
    with pytest.raises(rs.TraceError, match="outside the pipeline call"):
        add_one(escaped[0])
    with pytest.raises(rs.TraceError, match="tuple, list or dict"):
        rs.pipeline(lambda x: collections.deque([x]))(numbers(3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stratgy": "cpu"}, "Did you mean 'strategy'"),
        ({"strategy": "stream"}, "Did you mean 'streamed'"),
        ({"device": "gpu"}, "cuda:N"),
        ({"device": "cpu"}, 'strategy="cpu"'),
        *(({"chunk_bytes": size}, "32MiB") for size in (0, -5, True, "lots", "4 X", float("nan"))),
    ],
)
def test_bad_options_fail_when_given(given, message):
    with pytest.raises(rs.OptionError, match=message):
        rs.pipeline(**given)
    with pytest.raises(rs.OptionError, match=message):
        rs.pipeline(add_one).options(**given)


@pytest.mark.parametrize(
    ("size", "chunks"), [(1024, 4), ("1KiB", 4), (" 2 kib", 2), ("1kB", 5), (2e3, 3), ("512 B", 8)]
)
def test_chunk_bytes_takes_sizes_with_units(size, chunks):
    pipeline = rs.pipeline(add_one, strategy="streamed", device="simulated", chunk_bytes=size)
    assert pipeline.plan(rs.Spec(1024, "f4")).crossings.copies == 2 * chunks


def test_options_leave_the_original_alone():
    original = rs.pipeline(add_one, strategy="naive", device="simulated")
    assert original.options(strategy="cpu").plan(numbers(3)).placement == {"add_one": "cpu"}
    assert original.plan(numbers(3)).placement == {"add_one": "gpu"}


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [({"strategy": "cpu"}, ".options(strategy=...)"), ({"out": None}, ".run(..., out=...)")],
)
def test_an_option_given_to_the_call_is_pointed_to_its_place(keywords, advice):
    with pytest.raises(TypeError, match="unexpected keyword") as raised:
        rs.pipeline(lambda x: x + 1)(numbers(4), **keywords)
    assert advice in raised.value.__notes__[0]
