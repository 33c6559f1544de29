"""A pipeline's function takes the branches, and has the effects, that it has on real arrays."""

import contextlib
import functools
import numbers as abstract
import operator
import queue
import warnings

import dask.array
import h5py
import numpy as np
import pandas
import pytest

import residency as rs
from tests.helpers import add_one, along_rows, assert_same, check, numbers


@functools.singledispatch
def kind_of(x):
    return 0


kind_of.register(np.ndarray, lambda x: 1)
kind_of.register(np.floating, lambda x: 2)

TESTS = {
    "ndarray": lambda x: isinstance(x, np.ndarray),
    "isscalar": np.isscalar,
    "generic": lambda x: isinstance(x, np.generic),
    "float": lambda x: isinstance(x, float),
    "integer": lambda x: isinstance(x, int | np.integer),
    "Number": lambda x: isinstance(x, abstract.Number),
    "iterable": np.iterable,
    "method": lambda x: hasattr(x, "reshape"),
    "singledispatch": kind_of,
}


@pytest.mark.parametrize("test", TESTS)
def test_tests_of_type_answer_as_for_numpys_values(test):
    def work(x, point):
        values = [x, x + 1, x.mean(), x.argmax(), x[0, 0], x[0, 0, ...], point, add_one(x), x.T]
        return x * 1, [TESTS[test](value) for value in values]

    check(work, numbers(3, 2, dtype=float), np.array(2.0))


def test_an_optional_array_is_used():
    def corrected(x, dark=None):
        return x - dark if isinstance(dark, np.ndarray) else x

    check(corrected, numbers(4), numbers(4, seed=1))
    check(corrected, numbers(4))


def test_a_device_array_is_no_numpy_array(device):
    options = {"device": device, "strategy": "resident"}
    x = rs.pipeline(add_one, output="device", **options)(numbers(4))
    work = lambda x, y: (x + y, [isinstance(v, np.ndarray) for v in (x, x * 2, y, y * 2)])  # noqa: E731
    assert rs.pipeline(work, **options)(x, numbers(4))[1] == [False, False, True, True]


@pytest.mark.parametrize("body", [lambda x: x.sum(), lambda x: (x, x), lambda x: None])
def test_a_type_that_was_guessed_wrongly_is_refused(body):
    def work(x):
        y = rs.kernel(body, split=False)(x)
        return y, isinstance(y, np.ndarray)

    with pytest.raises(rs.KernelError, match="tested the type"):
        rs.pipeline(work)(numbers(4))


@pytest.mark.parametrize("caught", [TypeError, Exception])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: float(x.sum()),
        np.asarray,
        lambda x: x.ctypes,
        lambda x: f"{x.max():.1f}",
    ],
)
def test_a_refusal_that_the_function_catches_is_raised_all_the_same(use, caught):
    def work(x):
        with contextlib.suppress(caught):
            use(x)
            return x * 2
        return x

    with pytest.raises(rs.TraceError) as raised:
        rs.pipeline(work, strict=True)(numbers(4))
    assert "caught this error" in raised.value.__notes__[-1]


def test_a_samples_error_that_the_function_catches_is_raised_all_the_same():
    @rs.kernel(split=True)
    def checked(x):
        if x.min() < 1:
            raise ArithmeticError("too small")
        return x * 2

    def work(x):
        with contextlib.suppress(ArithmeticError):
            return checked(x)
        return x

    with pytest.raises(ArithmeticError, match="too small"):
        rs.pipeline(work)(numbers(4))


def test_errors_that_numpy_raises_too_may_be_caught():
    def work(x):
        for fails in (
            lambda: len(x.sum()),
            lambda: x + np.ones(7),
            lambda: x[9],
            lambda: x.nothing,
        ):
            with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
                return fails()
        return x + 1

    check(work, numbers(4))


@pytest.mark.parametrize("options", [{}, {"returns": lambda x: x}, {"split": 0}])
def test_a_kernel_whose_result_is_not_used_runs(options, chunked):
    saved = []

    @rs.kernel(**options)
    def validate(x):
        saved.append(x.copy())
        if x.max() > 50:
            raise ValueError("too bright")
        return x

    def work(x):
        validate(x * 2)
        return x + 1

    pipeline, x = rs.pipeline(work, chunk_bytes=64, **chunked), numbers(40)
    for _ in range(4):
        assert_same((pipeline(x), saved.pop()), (x + 1, x * 2))
    with pytest.raises(ValueError, match="too bright"):
        pipeline(x * 9)
    with pytest.raises(ValueError, match="too bright"):
        list(pipeline.map([x, x, x * 9]))


def test_a_kernel_that_saves_runs_on_a_cluster_and_after_a_wrong_guess(client, tmp_path):
    save, total = rs.kernel(lambda x, name: np.save(tmp_path / name, x)), rs.kernel(np.sum)

    def work(x, name):
        save(y := along_rows(x) - total(x), name)
        return y.max()

    for name, on in [("here.npy", None), ("there.npy", client)]:
        rs.pipeline(work, client=on, chunk_bytes=64)(x := numbers(12, 4), name)
        assert_same(np.load(tmp_path / name), np.cumsum(x, axis=1) - x.sum())


def test_a_statement_that_is_meant_to_change_an_array_is_refused():
    def work(x):
        rs.kernel(lambda x: np.add.at(x, [0], 1))(x)
        return x * 2

    with pytest.raises((rs.KernelError, ValueError), match=r"mutates|read-only"):
        rs.pipeline(work)(x := numbers(4))
    assert_same(x, numbers(4))


def step(x, a, y):
    x += a @ y


def through_a_view(x, a, y):
    part = x[1:]
    part *= 2
    return y


def into_a_dict(x, a, y):
    x["w"] = x["w"] - y


@pytest.mark.parametrize("work", [step, through_a_view, into_a_dict])
def test_a_change_that_reaches_no_result_is_refused(work):
    x = {"w": numbers(3)} if work is into_a_dict else numbers(3)
    with pytest.raises(rs.TraceError, match=r'changes x.* no result has.*\n.*mutates="x"'):
        rs.pipeline(work)(x, numbers(3, 3), numbers(3))
    if work is into_a_dict:
        with pytest.raises(rs.TraceError, match="only arrays that are changed in place"):
            rs.pipeline(work, mutates="x")(x, numbers(3, 3), numbers(3))


@pytest.mark.parametrize("mutates", [True, "x", ["x", "y"]])
def test_mutates_writes_changes_back(mutates, chunked):
    pipeline = rs.pipeline(step, mutates=mutates, chunk_bytes=64, **chunked)
    ours, theirs = ([numbers(60)[::2], numbers(30, 5), numbers(5)] for _ in range(2))
    for _ in range(4):
        assert pipeline(*ours) is step(*theirs) is None
        assert_same(ours, theirs)
    pipeline.plan(*ours), pipeline.verify(*ours), pipeline.compare(*ours)
    assert_same(ours, theirs)


def test_mutates_leaves_other_arguments_alone_and_goes_with_out(tmp_path):
    def work(state, x):
        x *= 2
        state["mean"] += x
        state["mean"] /= 2
        return state["mean"], x

    with h5py.File(tmp_path / "state.h5", "w") as file:
        state, x, out = {"mean": file.create_dataset("m", data=np.ones(4))}, np.ones(4), np.zeros(4)
        result = rs.pipeline(work, mutates="state").run(state, x, out=(None, out)).result
        assert result[1] is out
        assert [each[0] for each in (state["mean"], x, out, result[0])] == [1.5, 1, 2, 1.5]


def test_mutates_writes_to_device_arrays_and_from_clusters(device, client):
    x = rs.pipeline(add_one, device=device, strategy="resident", output="device")(np.zeros(3))
    rs.pipeline(step, mutates="x", device=device)(x, np.eye(3), np.ones(3))
    rs.pipeline(step, mutates="x", client=client)(y := np.ones(3), np.eye(3), np.ones(3))
    assert x.get().tolist() == y.tolist() == [2, 2, 2]


def test_mutates_refuses_what_it_cannot_do():
    others, pipeline = (np.eye(3), np.ones(3)), rs.pipeline(step, mutates="x")
    with pytest.raises(rs.OptionError, match="Did you mean 'x'"):
        rs.pipeline(step, mutates="X")
    with pytest.raises(rs.OptionError, match="names no parameter"):
        rs.pipeline(step, mutates=0)
    with pytest.raises(rs.InputError, match="x is read-only"):
        pipeline(np.broadcast_to(np.ones(3), 3), *others)
    with pytest.raises(rs.OptionError, match="takes no mutates"):
        pipeline(dask.array.ones(3), *others)
    with pytest.raises(rs.OptionError, match="takes no mutates"):
        pipeline.map([np.ones(3)], *others)


def test_changing_an_array_that_is_passed_twice_is_refused():
    def work(a, b):
        a += 1
        return a + b

    x, pipeline = numbers(4, 2), rs.pipeline(work)
    for _ in range(4):
        assert_same(pipeline(x[:, 0], x[:, 1]), x.sum(axis=1) + 1)
    with pytest.raises(rs.TraceError, match="b may share its memory"):
        pipeline(x[:, 0], x[::-1, 0])


def test_errstate_holds_inside_the_function(chunked):
    def work(x, mode):
        with np.errstate(divide=mode):
            return np.log(x) + along_rows(x)

    pipeline, x = rs.pipeline(work, chunk_bytes=64, **chunked), np.eye(9)
    for _ in range(3):
        with warnings.catch_warnings(action="error"):
            assert_same(pipeline(x, "ignore"), work(x, "ignore"))
        with pytest.raises(FloatingPointError):
            pipeline(x, "raise")


@pytest.mark.parametrize("mutates", [False, "x"])
def test_a_changed_argument_that_is_also_read_by_another_name_is_refused(mutates):
    field = numbers(6, 3)
    before, settings = field.copy(), {"rows": field[2:]}

    def direct(x):
        x += 1
        return x + field.sum()

    def through_a_kernel(x):
        x[3] = 0
        return rs.kernel(lambda y: y + settings["rows"].max(), where="cpu")(x)

    for work, name in [(direct, "field"), (through_a_kernel, r"settings\['rows'\]")]:
        with pytest.raises(
            rs.TraceError, match=f"changes x .* also read that memory through {name}"
        ):
            rs.pipeline(work, mutates=mutates)(field)
        assert_same(field, before)
        assert_same(rs.pipeline(work, mutates=mutates)(field.copy()), work(field.copy()))


def test_a_changed_argument_may_give_its_shape_by_another_name():
    field = numbers(6, 3)

    def work(x):
        x[len(field) // 2] = field.shape[0] * field.size // 6

    rs.pipeline(work, mutates="x")(field)
    assert field[3].tolist() == [18] * 3


def test_several_results_that_may_be_views_do_not_hide_a_write():
    def work(a, b, reads_again):
        a, b = a + 0, b + 0
        rows, _ = np.ix_(a, b)
        a[0] = 5
        return rows if reads_again else a + b

    given = np.arange(3), np.arange(3)
    assert_same(rs.pipeline(work)(*given, False), work(*given, False))
    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(work)(*given, True)


@pytest.mark.parametrize(
    "lock", [lambda x: x.setflags(write=False), lambda x: setattr(x.flags, "writeable", False)]
)
def test_an_array_that_is_made_read_only_stays_so(lock):
    def work(x, written):
        arrays = {"base": x + 1}
        lock(arrays.setdefault("view", arrays["base"][1:]))
        arrays[written][2] = 7
        return arrays["view"] * 2, arrays["view"].flags.writeable

    assert_same(rs.pipeline(work)(numbers(4), "base"), work(numbers(4), "base"))
    with pytest.raises(ValueError, match="read-only"):
        rs.pipeline(work)(numbers(4), "view")


def test_the_writeable_flag_belongs_to_one_view_and_those_made_from_it():
    def work(x):
        earlier = (base := x + 1)[1:]
        base.flags.writeable = False
        earlier[0] = 9
        found = base[1:].flags.writeable, base.copy().flags["W"], base.flags.c_contiguous
        base.flags["WRITEABLE"], earlier.flags.writeable = True, False
        base[1:][1] = 5
        return base, found

    assert_same(rs.pipeline(work)(numbers(4)), work(numbers(4)))


def test_an_argument_that_is_changed_by_another_name_is_refused():
    field = numbers(6)

    def change(part):
        part.fill(-5)

    def by_index(x):
        early = x * 1
        field[0] += 1
        return early

    def by_a_helper(x):
        early = x * 1
        change(field[1:])
        return early

    def by_an_operator(x):
        early, other = x * 1, field
        other += 1
        return early

    def by_a_ufunc(x):
        early = x * 1
        np.negative(field, field)
        return early

    for work in (by_index, by_a_helper, by_an_operator, by_a_ufunc):
        with pytest.raises(rs.TraceError, match="changes x through field"):
            rs.pipeline(work)(field[:3])
        assert_same(rs.pipeline(work)(before := field.copy()), before)


def test_a_change_by_another_name_is_refused_even_if_it_is_undone():
    field = numbers(6)

    def used_meanwhile(x):
        field[0] += 1
        total = (x**2).sum()
        field[0] -= 1
        return total

    def run_meanwhile(x):
        total = (x**2).sum()
        field[0] += 1
        number = float(total)
        field[0] -= 1
        return x + number

    for work in (used_meanwhile, run_meanwhile):
        with pytest.raises(rs.TraceError, match="changes x through field"):
            rs.pipeline(work)(field)


def test_a_change_to_an_argument_through_what_holds_it_is_refused():
    table, raw, field = pandas.DataFrame({"a": [0.0, 0.0]}), bytearray(2), numbers(4)
    flat, view = field.flat, memoryview(field)
    cached, latest = (functools.lru_cache(n)(lambda: numbers(4)) for n in (None, 2))
    (waiting := queue.Queue()).put(field)
    bump = rs.kernel(lambda y: (field.fill(7), y * 2)[1], pure=False, where="cpu")
    for given, change in [
        (table["a"].to_numpy(), lambda x: operator.setitem(table.loc, (0, "a"), 5.0)),
        (np.frombuffer(raw, "u1"), lambda x: operator.setitem(raw, 0, 5)),
        (field, lambda x: operator.setitem(flat, 0, -5)),
        (field, lambda x: operator.setitem(view, 1, -5)),
        (field, bump),
        (cached(), lambda x: cached().fill(9)),
        (latest(), lambda x: latest().fill(9)),
        (field, lambda x: waiting.get().fill(3)),
    ]:
        with pytest.raises(rs.TraceError, match="changes x through"):
            rs.pipeline(lambda x, change: (x * 1, change(x)))(given, change)


def test_an_argument_shares_memory_with_the_real_array_that_is_made_of_it():
    def work(x):
        shuffled = np.random.default_rng(0).permutation(x)  # It copies only what is shared.
        parts = np.asarray(x[:3]), np.asarray(x[5:]), np.array(x)
        return shuffled - x, [np.shares_memory(part, x[:4]) for part in parts]

    assert_same(rs.pipeline(work)(x := np.arange(50.0)), work(x))


def test_arguments_are_related_as_the_callers_arrays_are():
    def work(x, y):
        return x * (2 if x is y else 3), np.shares_memory(x[:2], y), np.may_share_memory(x + 0, y)

    a, pipeline = numbers(4), rs.pipeline(work)
    pairs = [(a, a.copy()), (a, a.copy()), (a, a.copy()), (a, a), (a, a[:]), (a[::-1], a)] * 2
    for pair in pairs:
        assert_same(pipeline(*pair), work(*pair))
    same = rs.pipeline(lambda x, y: x * 2 if x is y else x + y * 3)
    assert_same(list(same.map(pairs)), [same.__wrapped__(*pair) for pair in pairs])
    for each in (lambda x: x * (2 if x is a else 3), lambda x: x * (2 if a is not x else 3)):
        with pytest.raises(rs.TraceError, match="compares identities"):
            rs.pipeline(each)(a)
    assert_same(rs.pipeline(lambda x, y: x + a if x is y and a is not None else x)(a, a), a * 2)


def test_a_generator_that_refuses_a_symbolic_out_gets_advice():
    with pytest.raises(ValueError, match=r"needs numpy\.asarray"):
        rs.pipeline(lambda x: np.random.default_rng(0).random(out=x + 1))(np.ones(3))


def test_a_helper_that_is_swapped_or_passed_cannot_change_an_argument_unnoticed():
    field, helper = numbers(6), int

    def work(x, given=int):
        early = x * 1
        helper(), given()
        return early

    pipeline = rs.pipeline(work)
    assert_same(pipeline(field), numbers(6))
    with pytest.raises(rs.TraceError, match="changes x through field"):
        pipeline(field, lambda: field.fill(1))
    assert_same(pipeline(field), np.ones_like(field))
    helper = lambda: field.fill(2)  # noqa: E731
    with pytest.raises(rs.TraceError, match="changes x through field"):
        pipeline(field)
