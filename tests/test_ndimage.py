"""The ready filters in chunks, against SciPy on the whole array."""

import inspect
import math

import numpy as np
import pytest
import scipy.ndimage

import residency as rs
from tests.helpers import assert_close, assert_same, python

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 200, (23, 17)).astype(np.float32)
MASK = RNG.random(IMAGE.shape) < 0.8
WEIGHTS = RNG.integers(-2, 4, (4, 3)).astype(np.float64)
FOOTPRINT = np.array([[1, 0, 1], [0, 1, 1], [1, 0, 0], [1, 1, 0]], bool)
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
MODES += ["grid-wrap", "grid-constant", "grid-mirror"]
WITH_MODES = {
    "gaussian_filter": {"sigma": 1.2},
    "uniform_filter": {"size": (4, 3), "origin": (1, 0)},
    "sobel": {"axis": 0},
    "prewitt": {"axis": 1},
    "laplace": {},
    "correlate": {"weights": WEIGHTS, "origin": (-2, 1)},
    "convolve": {"weights": WEIGHTS},
    "median_filter": {"size": (4, 3)},
    "minimum_filter": {"size": 4, "origin": -1},
    "maximum_filter": {"footprint": FOOTPRINT},
    "grey_erosion": {"structure": WEIGHTS},
    "grey_dilation": {"size": (2, 5)},
}
by_columns = rs.kernel(lambda x: x[::-1][::-1], split=1)


def check_filter(name, x, arguments, options):
    """Cut along the rows, and along the columns."""
    ready = getattr(rs.ndimage, name)
    expected = getattr(scipy.ndimage, name)(x, **arguments)
    for first in (lambda x: x, by_columns):
        work = rs.pipeline(lambda x, first=first: ready(first(x), **arguments), **options)
        assert_close(work.options(chunk_bytes=x.nbytes // 4)(x), expected, 1e-6)


@pytest.mark.parametrize("name", rs.ndimage.__all__)
def test_the_parameters_are_scipys(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in listed]

    ours = parameters(rs.ndimage)
    assert ours == parameters(scipy.ndimage)[: len(ours)]


@pytest.mark.parametrize("name", WITH_MODES)
def test_every_boundary_mode(name, chunked):
    for mode in MODES:
        check_filter(name, IMAGE, {**WITH_MODES[name], "mode": mode, "cval": 7}, chunked)


@pytest.mark.parametrize("name", WITH_MODES)
@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_integers_are_exact(name, dtype, chunked):
    x = np.repeat(IMAGE[:, :4], 4, axis=1).astype(dtype)
    check_filter(name, x, WITH_MODES[name], chunked)


@pytest.mark.filterwarnings("ignore:promoting specified output")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gaussian_filter", {"sigma": (2, 0), "order": 1, "truncate": 2.5}),
        ("gaussian_filter", {"sigma": np.array([1, 1.5]), "order": (2, 0), "radius": (2, 30)}),
        ("gaussian_filter", {"sigma": (1, 2), "axes": (-1, 0), "mode": ("wrap", "mirror")}),
        ("gaussian_filter", {"sigma": 0, "output": np.float64}),
        ("uniform_filter", {"size": 5, "axes": 0, "output": "i4"}),
        ("sobel", {"mode": ["nearest", "wrap"], "output": np.float64}),
        ("laplace", {"axes": (1,)}),
        ("correlate", {"weights": [1, 2, 4, 1], "axes": (0,), "origin": 1}),
        ("convolve", {"weights": WEIGHTS * (1 + 2j), "origin": (1, -1)}),
        ("median_filter", {"footprint": FOOTPRINT, "origin": (1, 0)}),
        ("median_filter", {"size": 5, "axes": (0,), "output": "i4"}),
        ("minimum_filter", {"size": (5, 3), "mode": ("wrap", "constant"), "cval": 50}),
        ("maximum_filter", {"size": (5, 2), "axes": (1, 0), "origin": (2, 0)}),
        ("grey_erosion", {"footprint": FOOTPRINT, "origin": (0, 1)}),
        ("convolve", {"weights": WEIGHTS, "axes": (1, 0), "origin": (1, 0)}),
        ("median_filter", {"size": (3, 7), "axes": (1, 0)}),
        ("maximum_filter", {"footprint": FOOTPRINT, "axes": (-1, 0)}),
        ("grey_erosion", {"footprint": [[1, 0, 1], [1, 1, 0]], "structure": np.zeros((2, 3))}),
        ("grey_dilation", {"footprint": [[0, 1], [1, 1]], "structure": np.ones((2, 2), int)}),
        ("grey_dilation", {"structure": np.full((3, 3), -2.0)}),
        ("grey_erosion", {"structure": np.full((2, 5), -3)}),
        ("correlate", {"weights": WEIGHTS * 1j, "output": np.float64}),
        ("correlate", {"weights": WEIGHTS * (2 - 1j), "output": np.float32, "mode": "constant"}),
        ("minimum_filter", {"size": 1, "output": "u1"}),
        ("grey_dilation", {"footprint": FOOTPRINT, "structure": WEIGHTS, "origin": (1, 0)}),
    ],
)
def test_the_other_arguments(name, arguments, chunked):
    check_filter(name, IMAGE, arguments, chunked)


@pytest.mark.parametrize("name", ["binary_erosion", "binary_dilation"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"iterations": 3, "border_value": 1},
        {"structure": FOOTPRINT, "origin": (1, 0), "iterations": 2, "brute_force": True},
        {"iterations": -1, "mask": MASK},
        {"iterations": 2, "mask": MASK, "output": np.uint8},
        {"axes": (0,), "iterations": 2},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_binary_morphology(name, arguments, chunked):
    check_filter(name, (IMAGE > 6) ^ (name == "binary_dilation"), arguments, chunked)


def test_volumes_complex_numbers_and_short_axes(chunked):
    volume = RNG.random((12, 2, 9))
    check_filter("laplace", volume, {"mode": "mirror"}, chunked)
    check_filter("gaussian_filter", volume * (1 - 3j), {"sigma": 1.2, "mode": "wrap"}, chunked)
    check_filter("gaussian_filter", volume[:1], {"sigma": 1.2, "mode": "mirror"}, chunked)


BY_WINDOW = [
    ("minimum_filter", {"size": (4, 3), "origin": (1, 0)}, np.min),
    ("maximum_filter", {"footprint": FOOTPRINT}, np.max),
    ("median_filter", {"size": 3}, np.median),
    ("median_filter", {"footprint": FOOTPRINT[:3], "origin": (0, 1)}, np.median),
    ("median_filter", {"size": (5, 1)}, np.median),
    ("uniform_filter", {"size": (3, 4)}, np.mean),
    ("grey_erosion", {"size": (2, 5)}, np.min),
    ("grey_dilation", {"size": 3}, np.max),
]


@pytest.mark.parametrize(("name", "arguments", "statistic"), BY_WINDOW)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_result_is_nan_just_where_its_window_holds_one(
    name, arguments, statistic, dtype, chunked
):
    x = np.where(np.random.default_rng(1).random(IMAGE.shape) < 0.02, np.nan, IMAGE).astype(dtype)
    x[5, 5] = np.inf
    for boundary in (
        {},
        {"mode": "constant", "cval": math.nan},
        {"mode": "constant", "cval": np.nan},
    ):
        expected = scipy.ndimage.generic_filter(x, statistic, **arguments, **boundary)
        work = rs.pipeline(getattr(rs.ndimage, name), **chunked)
        for chunk_bytes in (1, x.nbytes // 3, x.nbytes):
            found = work.options(chunk_bytes=chunk_bytes)(x, **arguments, **boundary)
            assert_close(found, expected, 1e-6)


def test_nan_in_a_line_and_under_a_structure(chunked):
    line = np.where(np.arange(200) % 50 == 7, np.nan, np.sin(np.arange(200.0)))
    median = rs.pipeline(rs.ndimage.median_filter, chunk_bytes=256, **chunked)
    assert_same(median(line, 5), scipy.ndimage.generic_filter(line, np.median, 5))
    dilated = rs.pipeline(rs.ndimage.grey_dilation, chunk_bytes=256, **chunked)
    expected = np.maximum(line + 1, np.append(line[1:], line[-1]) - 2)
    assert_close(dilated(line, structure=np.array([-2.0, 1])), expected)


def test_a_broadcast_scalar_has_its_border_in_the_right_place(chunked):
    setting = {"footprint": np.eye(3), "mode": "constant", "output": "f8"}
    dilated = rs.pipeline(rs.ndimage.grey_dilation, **chunked)
    zeros, ring = (
        np.broadcast_to(np.uint8(0), (6, 5)),
        np.pad(np.zeros((4, 3)), 1, constant_values=1),
    )
    assert_same(dilated(zeros, cval=1, **setting), ring)
    assert_same(dilated(zeros.copy(), cval=math.nan, **setting), np.where(ring, np.nan, 0))


@pytest.mark.filterwarnings("ignore:promoting")
@pytest.mark.parametrize("name", ["uniform_filter", "uniform_filter1d"])
def test_a_mean_of_complex_numbers_stays_complex(name, chunked):
    check_filter(name, IMAGE * (1 + 2j), {"size": 3, "output": float}, chunked)


def test_a_huge_value_does_not_spoil_the_rest_of_its_line(chunked):
    x = IMAGE.copy()
    x[1, 1] = 9.97e36
    found = rs.pipeline(rs.ndimage.uniform_filter, chunk_bytes=800, **chunked)(x, 3)
    np.testing.assert_allclose(found, scipy.ndimage.generic_filter(x, np.mean, 3), 1e-6)


@pytest.mark.parametrize("name", ["gaussian_filter", "sobel", "laplace", "correlate", "convolve"])
def test_sums_take_a_nan_cval(name, chunked):
    check_filter(name, IMAGE, {**WITH_MODES[name], "mode": "constant", "cval": math.nan}, chunked)


@pytest.mark.parametrize(
    "name", ["grey_erosion", "grey_dilation", "median_filter", "minimum_filter"]
)
@pytest.mark.parametrize("x", [MASK, (IMAGE % 4 + 252).astype("u1"), (IMAGE % 3).astype("u1")])
def test_booleans_and_integers_at_the_end_of_their_range(name, x, chunked):
    window = {"structure": WEIGHTS} if name.startswith("grey") else {"footprint": FOOTPRINT}
    for arguments in (window, {"size": 3}, {"size": 3, "mode": "constant", "cval": -1}):
        expected = getattr(scipy.ndimage, name)(x, **arguments).astype(int)
        found = rs.pipeline(getattr(rs.ndimage, name), chunk_bytes=99, **chunked)(x, **arguments)
        assert_same(found.astype(int), expected)


@pytest.mark.parametrize("name", WITH_MODES)
def test_subnormal_values_are_kept(name, chunked):
    arguments = {"footprint": FOOTPRINT} if name == "grey_erosion" else WITH_MODES[name]
    x = IMAGE * np.float32(1e-41)
    found = rs.pipeline(getattr(rs.ndimage, name), chunk_bytes=800, **chunked)(x, **arguments)
    expected = getattr(scipy.ndimage, name)(x, **arguments)
    assert_close(found.astype(float), expected.astype(float), 1e-5)


def test_integers_with_fractional_weights_are_exact(chunked):
    check_filter(
        "convolve", (IMAGE // 50).astype("u1"), {"weights": np.full((3, 3), 1 / 9)}, chunked
    )


@pytest.mark.gpu
def test_a_call_that_only_scipy_can_make_works_on_a_cupy_array():
    cupy, arguments = pytest.importorskip("cupy"), {"structure": WEIGHTS}
    found = rs.ndimage.grey_dilation(cupy.asarray(IMAGE.astype("u1")), **arguments)
    assert_same(found.get(), scipy.ndimage.grey_dilation(IMAGE.astype("u1"), **arguments))


def test_samples_get_the_real_footprints_and_tables(device):
    seen, footprint = [], np.array([[1, 0, 1], [1, 1, 0]])

    @rs.kernel(split=0, halo=1, whole="given")
    def eroded(x, given):
        seen.append(given.tolist())
        return rs.scipy(x).ndimage.minimum_filter(x, footprint=given)

    for strategy in ("streamed", "auto"):
        x = np.tile(IMAGE, (64, 16))
        found = rs.pipeline(eroded, device=device, strategy=strategy)(x, footprint)
        assert_same(found, scipy.ndimage.minimum_filter(x, footprint=footprint))
    assert len(seen) > 4 and all(each == footprint.tolist() for each in seen)


def test_outside_a_pipeline_a_filter_is_scipys():
    target = np.empty_like(IMAGE)
    rs.ndimage.gaussian_filter(IMAGE, 2, output=target)
    assert_same(target, scipy.ndimage.gaussian_filter(IMAGE, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rs.ndimage.laplace(x, mode="reflected"), "Did you mean 'reflect'"),
        (lambda x: rs.ndimage.gaussian_filter(x, (1, 2, 3)), "one for each axis"),
        (lambda x: rs.ndimage.uniform_filter(x, 3, origin=2), "from -1 to 1"),
        (lambda x: rs.ndimage.median_filter(x), "size or a footprint"),
        (lambda x: rs.ndimage.convolve(x, [1, 2]), "one axis for each"),
        (lambda x: rs.ndimage.maximum_filter(x, 4, origin=2), "from -2 to 1"),
    ],
)
def test_a_mistake_fails_at_planning(call, message):
    with pytest.raises(rs.OptionError, match=message):
        rs.pipeline(call).plan(rs.Spec.of(IMAGE))


def test_scipy_is_needed_only_to_run_a_filter():
    program = """
import sys
sys.modules["scipy"] = None
import numpy as np, residency as rs
try:
    rs.pipeline(rs.ndimage.laplace)(np.ones(9))
except ImportError as error:
    print(error)
"""
    assert "pip install scipy" in python("-c", program)


def test_a_repeated_filter_follows_its_arguments_and_is_not_described_again(device, monkeypatch):
    x, described = np.random.default_rng(0).random((60, 20)), []
    declaration = rs.ndimage.gaussian_filter._declaration
    describe = type(declaration).describe
    monkeypatch.setattr(
        type(declaration), "describe", lambda *given: described.append(1) or describe(*given)
    )
    blur = rs.pipeline(
        lambda x, sigma, mode: rs.ndimage.gaussian_filter(x, sigma, mode=mode),
        strategy="streamed",
        device=device,
        chunk_bytes=1600,
    )
    for sigma, mode in (1, "reflect"), (1, "reflect"), (3, "reflect"), (3, "wrap"), (3, "wrap"):
        expected = scipy.ndimage.gaussian_filter(x, sigma, mode=mode)
        np.testing.assert_allclose(blur(x, sigma, mode), expected)
    assert len(described) == 3
