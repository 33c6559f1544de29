"""NumPy's functions on symbolic values: every rule is held to NumPy, in chunks."""

import re

import numpy as np
import pytest

import residency as rs
import residency.numpy
from residency.ops.creation import CREATORS
from residency.ops.functions import RULES
from residency.ops.inference import infer
from tests.helpers import assert_close, python
from tests.numpy_calls import STREAMING, WHOLE, WHOLE_WRITES, WRITES, program, with_a_nan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
NEEDS_FINITE = re.compile("linalg|polyfit|histogram")


def run_as_numpy(source, **options):
    plain, arrays = program(source, np)
    run = rs.pipeline(program(source, residency.numpy)[0], strict=True, **options).run(*arrays)
    assert_close(run.result, plain(*arrays), rtol=2e-5)
    return run


def has_a_rule(run):
    return not any(op.traits.guessed for op in run.plan._operations)


@pytest.mark.parametrize("source", STREAMING + WRITES)
def test_each_rule_is_cut_and_gives_numpys_result(source, chunked):
    for chunk_bytes in (1, 150):
        run = run_as_numpy(source, chunk_bytes=chunk_bytes, **chunked)
        assert has_a_rule(run) and not any(
            "failed" in x.reason for x in run.plan._schedule.placement
        )
        stages = [stage for stage in run.plan._schedule.stages if stage.operations]
        assert chunk_bytes > 1 or not stages or max(len(stage.chunks) for stage in stages) > 1
    run_as_numpy(source, **chunked)


@pytest.mark.parametrize("source", WHOLE + WHOLE_WRITES)
def test_the_rest_is_a_step_on_whole_arrays(source, chunked):
    run_as_numpy(source, chunk_bytes=64, **chunked)


@pytest.mark.parametrize("source", [x for x in STREAMING + WHOLE if not NEEDS_FINITE.search(x)])
def test_a_nan_goes_just_where_it_does_in_numpy(source, chunked):
    plain, arrays = program(source, np)
    pipeline = rs.pipeline(program(source, residency.numpy)[0], chunk_bytes=150, **chunked)
    assert_close(pipeline(*with_a_nan(arrays)), plain(*with_a_nan(arrays)), rtol=2e-5)


def test_a_long_correlation_is_finite_where_it_does_not_reach_a_nan(chunked):
    x, y = np.arange(40.0), np.where(np.arange(40) == 19, np.nan, 1)
    for work in (lambda x, y: np.correlate(x, y, "full"), lambda x, y: np.convolve(x[:3], y)):
        assert_close(rs.pipeline(work, chunk_bytes=64, **chunked)(x, y), work(x, y))


def at_full_length(x, y):
    return np.convolve(x * 2, y), np.correlate(x, y * 1j, "full")


def with_one_weight(count, weight):
    return np.arange(1.0, 61), np.where(np.arange(count) == count // 2, weight, 1)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("count", [1, 4, 9, 40])
@pytest.mark.parametrize("weight", [3.0, np.nan])
def test_no_weight_meets_anything_beyond_the_ends(count, weight, chunked):
    x, y = with_one_weight(count, weight)
    for chunk_bytes in (24, 200, 2**20):
        found = rs.pipeline(at_full_length, chunk_bytes=chunk_bytes, **chunked)(x, y)
        assert_close(found, at_full_length(x, y))


def test_nor_on_a_cluster(client, device):
    x, y = with_one_weight(9, np.nan)
    options = {"client": client, "device": device, "strategy": "streamed", "chunk_bytes": 48}
    assert_close(rs.pipeline(at_full_length, **options)(x, y), at_full_length(x, y))


def test_the_ends_of_a_long_convolution_take_no_more_room_than_its_middle():
    x, y = np.ones(20_000, "f4"), np.ones(9_000, "f4")
    options = {"device": "simulated", "strategy": "streamed", "memory_limit": 260_000}
    assert_close(rs.pipeline(np.convolve, **options)(x, y), np.convolve(x, y))


@pytest.mark.parametrize("shape", [(40, 40), (30, 50), (19, 3, 23)])
@pytest.mark.parametrize("function", [np.sort, np.argsort])
def test_a_sort_of_all_elements_has_their_number(function, shape, chunked):
    def work(x):
        return (y := function(x, axis=None)).size, y[-5:]

    x = np.random.default_rng(0).random(shape)
    assert_close(rs.pipeline(work, strict=True, **chunked)(x), work(x))


@pytest.mark.parametrize("shape", [(40, 40), (30, 50)])
def test_a_length_that_is_a_product_is_not_extrapolated(shape):
    given = [rs.Spec(shape, "f4")], [".."], {}, 16
    assert infer(lambda arrays: arrays[0].T, *given).returns.shape == shape[::-1]
    assert infer(lambda arrays: arrays[0].ravel(), *given) is None


@pytest.mark.parametrize("shape", [(106, 21), (31, 108), (56, 56, 3)])
@pytest.mark.parametrize("offset", [-70, -2, 8, 25])
def test_a_diagonal_of_a_large_matrix_has_its_length(shape, offset, chunked):
    def work(x):
        return (y := np.diagonal(x, offset)), y.shape, np.trace(x, offset)

    x = np.random.default_rng(0).random(shape)
    assert_close(rs.pipeline(work, strict=True, **chunked)(x), work(x))


def test_a_view_whose_shape_no_trial_shows_is_measured(monkeypatch):
    monkeypatch.setattr("residency.ops.library.infer", lambda *args, **kwargs: None)
    assert rs.pipeline(lambda x: (x + 1).view("u1").shape)(np.ones((3, 5), "f4")) == (3, 20)


HALVES = {
    "norm": lambda a, b: np.linalg.norm(b),
    "vdot": lambda a, b: np.vdot(a, abs(a)),
    "matmul": lambda a, b: a @ abs(a),
    "einsum": lambda a, b: np.einsum("i,i,i", a, a, b),
    "linspace": lambda a, b: np.linspace(b[0] * 0, b[0], 4000),
}


@pytest.mark.parametrize("case", HALVES)
def test_halves_neither_overflow_nor_vanish_on_the_way(case, chunked):
    a, b = np.repeat(np.array([256, -256], "f2"), 64), np.full(128, 1e-4, "f2")
    found = rs.pipeline(HALVES[case], chunk_bytes=64, **chunked)(a, b)
    assert_close(found, HALVES[case](a, b), rtol=2e-3)


@pytest.mark.parametrize("choices", [("up", "down"), (None, 1), (b"a", b"bc")])
def test_a_choice_of_what_is_no_number_is_made_on_the_host(choices):
    x = np.arange(5.0)
    assert_close(rs.pipeline(lambda x: np.where(x > 2, *choices))(x), np.where(x > 2, *choices))


def test_a_fit_to_integers_prints_nothing():
    code = "import numpy as np, residency as rs; rs.pipeline(np.polyfit)(x := np.arange(9), x, 1)"
    assert python("-c", code) == ""


def test_every_function_in_the_table_is_called_here():
    sources = " ".join(STREAMING + WRITES + WHOLE + WHOLE_WRITES)
    called = {eval(name) for name in re.findall(r"(np\.[\w.]+)\(", sources)}
    assert not [each.__name__ for each in (*RULES, *CREATORS) if each not in called]


def test_a_squeezed_scalar_stays_a_scalar():
    assert rs.pipeline(lambda x: np.isscalar(np.squeeze(x.sum())))(np.ones(3))


@pytest.mark.parametrize("shape", [(2**18,), (512, 512)])
def test_windows_that_a_stride_skips_are_never_made(shape, device):
    def centred(x):
        every = (slice(None, None, 16),) * x.ndim
        return np.lib.stride_tricks.sliding_window_view(x, (32,) * x.ndim)[every] * 2

    x = np.random.default_rng(0).random(shape, "f4")
    run = rs.pipeline(centred, strategy="resident", device=device, fuse=False).run(x)
    assert (run.result == centred(x)).all() and run.peak_device_bytes < 12 * x.nbytes


@pytest.mark.parametrize("index", [0, slice(None)])
@pytest.mark.parametrize(
    ("scalar", "error"),
    [(np.nan, ValueError), (np.inf, OverflowError), (300, OverflowError), (-7.5, None)],
)
def test_a_scalar_that_an_integer_array_cannot_hold_is_refused(scalar, error, index, chunked):
    def stored(x):
        out = np.zeros_like(x, "i1")
        out[index] = x.max()
        return out

    x = np.full(8, scalar)
    for function in (stored, rs.pipeline(stored, **chunked)):
        if error is None:
            assert function(x)[0] == -7
        else:
            with pytest.raises(error):
                function(x)
