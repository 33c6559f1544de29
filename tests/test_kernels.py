"""Declaring kernels, and what their options mean in a run."""

import collections
import ctypes
import functools

import numpy as np
import pytest
import skimage.transform

import residency as rs
from tests.helpers import STRATEGIES, add_one, assert_same, check, double, moved, notes, numbers


@pytest.fixture
def streamed(device):
    return {"strategy": "streamed", "device": device, "chunk_bytes": 64}


def shapes_seen(options, arguments, **declaration):
    """The shapes that a kernel is given, call by call, leaving out its sample."""
    seen = []

    @rs.kernel(**declaration)
    def spy(x, other):
        seen.append((x.shape, other.shape))
        return x + 1

    pipeline = rs.pipeline(spy, **options)
    pipeline(*arguments)
    seen.clear()
    assert_same(pipeline(*arguments), arguments[0] + 1)
    return seen


def test_outside_a_pipeline_a_kernel_is_its_function():
    assert add_one(2) == 3
    assert add_one.__name__ == "add_one"
    assert rs.xp(numbers(1)) is np
    assert rs.scipy(numbers(1)).__name__ == "scipy"


@pytest.mark.parametrize("method", [name for name in vars(rs.Pipeline) if name[0] != "_"])
def test_asking_a_kernel_for_a_pipelines_method_names_the_fix(method):
    with pytest.raises(AttributeError, match=rf"rs\.pipeline\(add_one\)\.{method}\("):
        getattr(add_one, method)
    with pytest.raises(AttributeError, match=r"no attribute 'shape'\.$"):
        _ = add_one.shape


@pytest.mark.parametrize(
    ("declaration", "other", "expected"),
    [
        ({}, (6, 4), [((6, 4), (6, 4))]),
        ({"split": 0}, (6, 4), [((4, 4), (4, 4)), ((2, 4), (2, 4))]),
        ({"split": True}, (4,), [((4, 4), (4,)), ((2, 4), (4,))]),
        ({"split": 0}, (1, 4), [((4, 4), (1, 4)), ((2, 4), (1, 4))]),
        ({"split": -1}, (4,), [((6, 2), (2,))] * 2),
        ({"split": (1, 0)}, (), [((4, 4), ()), ((2, 4), ())]),
        ({"split": 0, "whole": "other"}, (3, 6, 4), [((4, 4), (3, 6, 4)), ((2, 4), (3, 6, 4))]),
    ],
)
def test_what_is_cut(declaration, other, expected, streamed):
    assert shapes_seen(streamed, (numbers(6, 4), numbers(*other)), **declaration) == expected


def test_a_chunk_is_at_least_one_slice(streamed):
    seen = shapes_seen({**streamed, "chunk_bytes": 1}, (numbers(3, 4), numbers()), split=0)
    assert seen == [((1, 4), ())] * 3


def test_the_cpu_runs_the_same_chunks():
    seen = shapes_seen({"strategy": "cpu", "chunk_bytes": 64}, (numbers(6, 4), numbers()), split=0)
    assert sorted(seen) == [((2, 4), ()), ((4, 4), ())]


def test_one_array_may_be_both_cut_and_whole(streamed):
    gram = rs.kernel(lambda x, y: x @ y.T, split=0, whole="y")
    run = check(lambda x: gram(x, y=x), numbers(9, 4), **streamed)
    assert run.crossings.uploads == 1


def test_results_may_change_rank_and_move_the_axis(streamed):
    sums = rs.kernel(lambda x: x.sum(axis=0), split={1: 0})
    last = rs.kernel(lambda x: x.sum(axis=0), split=-1)
    pairs = rs.kernel(lambda x: np.stack([x, -x], axis=-1), split=True)
    first = rs.kernel(lambda x: np.stack([x, -x]), split=True)
    check(lambda x: (sums(x), last(x), pairs(x), first(x)), numbers(9, 10), **streamed)


def test_a_short_axis_is_not_mistaken_for_a_new_one(streamed):
    check(rs.kernel(lambda x: np.stack([x, -x]), split=True), numbers(2, 50), **streamed)


@pytest.mark.parametrize("count", range(2, 14))
def test_a_new_axis_as_long_as_the_sample_is_told_apart(count):
    scales = rs.kernel(lambda x: np.stack([x * n for n in range(count)]), split=0)
    check(scales, numbers(10 * count, 4), strategy="cpu", chunk_bytes=16 * count)


def test_equal_lengths_in_a_declared_result_are_told_apart(streamed):
    total = rs.kernel(lambda x: x.sum(axis=0), split=(1, 2), returns=rs.Spec((8, 8), "f4"))
    check(total, numbers(3, 8, 8), **streamed)


def test_a_library_that_insists_on_writable_input_gets_a_copy():
    rotate = rs.kernel(lambda image: skimage.transform.rotate(image, 10), where="cpu")
    frames = rs.kernel(lambda stack: np.stack([rotate(image) for image in stack]), split=0)
    check(lambda x, stack: (rotate(x), frames(stack)), numbers(9, 9), numbers(4, 9, 9))


def test_a_sample_shows_a_write_that_ignores_the_read_only_flag():
    def sneaky(x):
        ctypes.memset(x.ctypes.data, 0, x.nbytes)
        return x

    with pytest.raises(rs.KernelError, match="wrote to an input"):
        rs.pipeline(rs.kernel(sneaky, split=True))(numbers(3))


def test_a_named_tuple_keeps_its_names(streamed):
    bounds = collections.namedtuple("bounds", "low high")
    around = rs.kernel(lambda x: bounds(x - 1, x + 1), split=True)
    check(lambda x: around(x).high, numbers(40), **streamed)


def test_tuple_results_cross_only_if_used(streamed):
    both = rs.kernel(lambda x: (x + 1, x > 4), split=True)
    run = check(lambda x: both(x)[1], numbers(40), **streamed)
    assert moved(run.crossings) == [("up", "x"), ("down", "lambda[1]")]


def test_wrapping_functions_of_others(streamed):
    negative, scaled = rs.kernel(np.negative, split=True), functools.partial(np.multiply, 3)
    check(lambda x: rs.kernel(scaled, split=True)(negative(x)), numbers(40), **streamed)


def test_arrays_in_lists_defaults_and_methods(streamed):
    offset = numbers(4)

    class Model:
        gain = 3

        @rs.kernel(split=0)
        def total(self, parts, offset=offset):
            return self.gain * sum(parts) + offset

    check(lambda x: Model().total([x, double(x)]), numbers(9, 4), **streamed)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_second_body_runs_on_the_gpu(strategy, device):
    @rs.kernel(split=True)
    def which(x):
        return x * 0

    @which.gpu
    def _(x):
        return x * 0 + 1

    result = rs.pipeline(which, strategy=strategy, device=device)(numbers(3))
    assert result.tolist() == [0 if strategy == "cpu" else 1] * 3


def test_a_gpu_only_kernel_is_never_called_on_the_host(device):
    @rs.kernel(split=0, where="gpu")
    def halves(x):
        assert rs.xp(x) is not np
        return x[:, ::2].astype(np.float64)

    run = rs.pipeline(halves, device=device, chunk_bytes=64).run(numbers(9, 4))
    assert_same(run.result, numbers(9, 4)[:, ::2].astype(np.float64))
    assert run.crossings.count == 2 and run.crossings.copies == 6
    with pytest.raises(rs.PlanError, match="only on the GPU"):
        rs.pipeline(halves, device=device, strategy="cpu")(numbers(9, 4))


def test_returns_spares_the_sample_and_gives_the_shape(streamed):
    lengths = []

    @rs.kernel(split=0, returns=lambda x, keep: rs.Spec((x.shape[0], keep), x.dtype))
    def head(x, keep=2):
        lengths.append(len(x))
        return x[:, :keep]

    pipeline = rs.pipeline(lambda x: (y := head(x)) * y.shape[1], **streamed)
    pipeline.plan(numbers(8, 4))
    assert lengths == []
    assert_same(pipeline(numbers(8, 4)), numbers(8, 4)[:, :2] * 2)


def test_a_declared_scalar_may_be_a_python_number(streamed):
    peak = rs.kernel(lambda x: float(x.max()), returns=rs.Spec((), "f4"))
    assert_same(rs.pipeline(lambda x: x - peak(x), **streamed)(numbers(40)), numbers(40) - 8)


@pytest.mark.parametrize("strategy", ["cpu", "streamed"])
@pytest.mark.parametrize("declared", [rs.Spec(6, "f8"), rs.Spec(5, "f4"), (rs.Spec(6, "f4"),) * 2])
def test_a_wrong_returns_is_an_error(declared, strategy, device):
    wrong = rs.kernel(lambda x: x + 1, returns=declared)
    with pytest.raises(rs.KernelError, match=r"returned float32\[6\] .* the plan expects"):
        rs.pipeline(wrong, strategy=strategy, device=device)(numbers(6))


def test_a_sample_is_small_synthetic_and_taken_once():
    seen = []
    spy = rs.kernel(lambda x: seen.append(x.copy()) or x, split=True)
    pipeline = rs.pipeline(lambda x: spy(spy(x)), strategy="cpu")
    pipeline.plan(np.full((10**3, 10**3), -5.0))
    assert len(seen) == 1 and 0 < seen[0].size < 200 and (seen[0] != -5).all()


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_a_sample_is_never_empty(shape):
    sizes = []
    spy = rs.kernel(lambda x: sizes.append(x.size) or x, split=0)
    rs.pipeline(spy).plan(np.empty(shape))
    assert 0 not in sizes


def test_a_kernel_that_fails_on_its_sample_is_told_about_returns():
    factor = rs.kernel(lambda x: np.linalg.cholesky(-x), split=0)
    with pytest.raises(np.linalg.LinAlgError) as caught:
        rs.pipeline(factor).plan(rs.Spec((9, 3, 3), "f8"))
    assert "synthetic sample" in notes(caught.value) and "returns=" in notes(caught.value)


@pytest.mark.parametrize(
    ("function", "split", "error", "message"),
    [
        (lambda x, y: x + y, 2, rs.PlanError, "at most 2 axes"),
        (lambda x, y: x + y, (0, -2), rs.PlanError, "axis 0 twice"),
        (lambda x, y: x, 1, rs.PlanError, r"equal lengths along axis 1.*x is float32\[9,4\]"),
        (lambda x, y: x.sum(axis=0), 0, rs.KernelError, "leave the axis out of split"),
        (lambda x, y: x.T, 0, rs.KernelError, "If the axis moves"),
        (lambda x, y: {"x": x}, 0, rs.KernelError, "must return a plain array"),
        (lambda x, y: np.ma.masked_less(x, 2), 0, rs.KernelError, "mask filled"),
    ],
)
def test_a_split_that_cannot_hold_fails_at_planning(function, split, error, message):
    with pytest.raises(error, match=message):
        rs.pipeline(rs.kernel(function, split=split)).plan(numbers(9, 4), numbers(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spilt": 0}, "Did you mean 'split'"),
        ({"split": "0"}, "names no axes"),
        ({"split": 1.0}, "names no axes"),
        ({"split": {0: True}}, "names no axes"),
        ({"whole": "weight"}, "Did you mean 'weights'"),
        ({"where": "cuda"}, "cpu, gpu"),
        ({"returns": (3, "f4")}, "Give an rs.Spec"),
        ({"returns": lambda y: y}, "'y', which is not one of its parameters"),
    ],
)
def test_bad_options_fail_when_declared(options, message):
    with pytest.raises(rs.OptionError, match=message):
        rs.kernel(lambda x, weights: x, **options)


def test_other_bad_declarations():
    with pytest.raises(rs.OptionError, match="by name"):
        rs.kernel(True)
    with pytest.raises(rs.OptionError, match="would never run"):
        rs.kernel(abs, where="cpu").gpu(abs)
    for shape, dtype in [((-1,), "f4"), ((2.5,), "f4"), ((2,), "U3"), ((2,), "no such")]:
        with pytest.raises(rs.OptionError, match="Spec"):
            rs.Spec(shape, dtype)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("strategy", ["cpu", "resident", "streamed"])
def test_a_write_to_an_input_never_reaches_another_branch(strategy, split, device):
    @rs.kernel(split=split)
    def bump(x):
        x += 1
        return x

    x = np.array([1.0, 2.0])
    pipeline = rs.pipeline(lambda x: (bump(x), double(x)), strategy=strategy, device=device)
    if device == "cuda" and strategy != "cpu" and not split:  # CuPy cannot refuse the write.
        assert [part.tolist() for part in pipeline(x)] == [[2, 3], [2, 4]]
    else:
        with pytest.raises(ValueError, match="read-only") as caught:
            pipeline(x)
        assert "mutates=" in notes(caught.value)
    assert x.tolist() == [1, 2]


def test_a_host_only_library_on_the_gpu_is_told_about_where(streamed):
    host_only = rs.kernel(lambda x: np.asarray(x) + 1, split=True)
    with pytest.raises(TypeError) as caught:
        rs.pipeline(host_only, **streamed)(numbers(3))
    assert 'where="cpu"' in notes(caught.value)


def test_a_host_array_from_the_gpu_is_an_error(streamed):
    on_host = rs.kernel(lambda x: np.zeros(x.shape, x.dtype), split=True)
    with pytest.raises(rs.KernelError, match=r"rs\.xp"):
        rs.pipeline(on_host, **streamed)(numbers(3))
