"""Cumulative operations, recursive filters and kernels with `carry` stream along their own axis."""

import numpy as np
import pytest
import scipy.signal

import residency as rs
from residency import signal
from tests.helpers import assert_close, assert_same

RNG = np.random.default_rng(21)
X = RNG.normal(size=(300, 5))
SOS = scipy.signal.butter(3, (0.05, 0.4), "bandpass", output="sos")
B, A = scipy.signal.butter(3, 0.3)


def streamed(function, x, *more, rows=16, **options):
    """A run that has carried its state, with each input sent up once."""
    run = rs.pipeline(function, chunk_bytes=rows * x.nbytes // len(x), **options).run(x, *more)
    assert "carried" in str(run.plan)
    assert not any("failed" in placed.reason for placed in run.plan._schedule.placement)
    assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    return run


CUMULATIVE = {
    "sum": lambda x: np.cumsum(x, axis=0),
    "flat": lambda x: x.cumsum(),
    "product": lambda x: np.cumprod(1 + x / 9, axis=0),
    "skipping": lambda x: np.nancumsum(np.where(x > 1, np.nan, x), axis=0),
    "counts": lambda x: np.cumsum(x > 0, 0),
    "narrow": lambda x: np.cumsum((x * 90).astype("i1"), 0, "i1"),
    "record": lambda x: np.maximum.accumulate(x),
    "twice": lambda x: np.cumulative_sum(np.cumsum(x, 0), axis=0, include_initial=True),
    "halos around": lambda x: np.diff(np.cumsum(x[2:] - x[:-2], 0)[::2], axis=0),
    "merged": lambda x: np.cumsum(x, 0).max(axis=0),
}


@pytest.mark.parametrize("rows", [1, 7, 128])
@pytest.mark.parametrize("case", CUMULATIVE)
def test_cumulative_operations(case, rows, chunked):
    x, function = X[:150, 0].copy(), CUMULATIVE[case]
    check = assert_close if chunked.get("device") == "cuda" else assert_same
    check(streamed(function, x, rows=rows, **chunked).result, function(x))


FILTERS = {
    "sosfilt": lambda s, x: s.sosfilt(SOS, x, axis=0),
    "single": lambda s, x: s.sosfilt(SOS.astype("f4"), x.astype("f4"), 0),
    "complex": lambda s, x: s.sosfilt(SOS, x * (1 + 2j), 0),
    "integers": lambda s, x: s.lfilter([2, 1], [2.0, -1], (x * 9).astype("i2"), 0),
    "lfilter": lambda s, x: s.lfilter(B, A, x, axis=0),
    "long numerator": lambda s, x: s.lfilter(np.arange(9.0), [1, 0.5], x, axis=0),
    "sos state": lambda s, x: s.sosfilt(SOS, x, 0, np.arange(6.0).reshape(3, 2, 1) * np.ones(5)),
    "state": lambda s, x: s.lfilter(B, A, x, 0, zi=np.arange(3.0)[:, None]),
    "finite state": lambda s, x: s.lfilter(B, 1, x, 0, zi=np.ones((3, 5))),
}


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("case", FILTERS)
def test_recursive_filters(case, rows, device):
    options = {"strategy": "streamed", "device": device}
    run = streamed(lambda x: FILTERS[case](signal, x), X[:100], rows=rows, **options)
    assert_close(run.result, FILTERS[case](scipy.signal, X[:100]))


@pytest.mark.parametrize("length", [2, 100])
@pytest.mark.parametrize("zi", [np.ones((3, 5)), np.arange(3.0)[:, None]])
def test_a_filter_without_feedback_forgets_a_nan(zi, length, device):
    x = X[:length].copy()
    x[1, 2] = np.nan
    options = {"strategy": "streamed", "device": device, "chunk_bytes": 400}
    found = rs.pipeline(lambda x: signal.lfilter([1, 0, 2, 3], 2, x, 0, zi), **options)(x)
    assert_close(found, scipy.signal.lfilter([1, 0, 2, 3], 2, x, 0, zi))


@pytest.mark.parametrize("shape", [(5000,), (3, 2100, 2)])
def test_a_low_cutoff_on_a_large_offset_keeps_its_digits(shape, device):
    x, axis = RNG.normal(size=shape) + 1000, len(shape) // 2
    sos, zi = (
        scipy.signal.butter(2, 1e-5, "high", output="sos"),
        np.ones((1, *shape[:axis], 2, *shape[axis + 1 :])),
    )
    found = rs.pipeline(signal.sosfilt, strategy="resident", device=device)(sos, x, axis, zi)
    assert_close(found, scipy.signal.sosfilt(sos, x, axis, zi), 1e-10)


@pytest.mark.parametrize(
    ("work", "x"),
    [
        (lambda x: np.maximum.accumulate(x), RNG.integers(0, 99, 9000).astype("M8[s]")),
        (lambda x: x[x > 0].cumsum(), np.ones(20_000)),
        (lambda x: x[x > 9].cumsum(), np.ones(20_000)),
        (lambda x: rs.ndimage.maximum_filter(x, 9).cumsum(0).cumsum(1), np.ones((40, 1200))),
        (lambda x: signal.sosfiltfilt(SOS.astype("f4"), x, 0), np.tile(X, (20, 1)) > 0),
        (lambda x: signal.lfilter([1], [1, -1.1], x), np.arange(30_000.0) // 29_980),
    ],
)
def test_scans_of_more_than_fits(work, x, device):
    found = rs.pipeline(work, strategy="streamed", device=device, memory_limit=64_000)(x)
    assert_close(found, work(x))


def test_a_state_may_be_a_number(chunked):
    @rs.kernel(split=0, carry="start")
    def numbered(x, start=0):
        return x + rs.xp(x).arange(start, start + len(x)), start + len(x)

    assert_same(streamed(numbered, X[:, 0], **chunked).result, numbered(X[:, 0]))


def test_on_the_cpu_a_line_has_scipys_bits_and_lines_go_side_by_side():
    def work(x):
        return signal.sosfilt(SOS, x * 2, axis=0) + 1

    assert_same(streamed(work, X[:, 0], strategy="cpu").result, work(X[:, 0]))
    wide = rs.pipeline(work, strategy="cpu").plan(rs.Spec((2**12, 2**12), "f8"))
    assert "axis 1" in str(wide)


@pytest.mark.parametrize("padding", [{}, {"padtype": "even", "padlen": 40}])
@pytest.mark.parametrize("x", [X, (X * 9000).astype("i2")], ids=["floats", "wrapping integers"])
def test_sosfiltfilt_takes_two_passes(x, padding, device):
    def work(x, sos, module=signal):
        y = module.sosfiltfilt(sos, x, axis=0, **padding)
        return y - np.median(y, axis=1, keepdims=True)

    x = np.tile(x, (20, 1))
    options = {"strategy": "streamed", "device": device, "memory_limit": 150_000}
    run = streamed(work, x, SOS, rows=150, **options)
    assert_close(run.result, work(x, SOS, scipy.signal), 1e-9)
    assert run.crossings.bytes_up < x.nbytes + run.result.nbytes + 9000
    assert run.crossings.bytes_down < 2 * run.result.nbytes + 9000


def test_scans_that_go_opposite_ways_and_a_selection(device):
    def work(x, module=signal):
        y = module.sosfiltfilt(SOS, x)
        return np.cumsum(y) + y, y[y > 0]

    x, options = np.tile(X[:, 0], 30), {"device": device, "memory_limit": 200_000}
    found = rs.pipeline(work, strategy="streamed", chunk_bytes=9000, **options)(x)
    assert_close(found, work(x, scipy.signal), 1e-9)


def leaky(x, gain, level=None):
    library = rs.xp(x)
    level = library.zeros(x.shape[1:]) if level is None else level
    powers = 0.99 ** library.arange(1, len(x) + 1)[:, None]
    y = (np.cumsum(gain * x / powers, axis=0) + level) * powers
    return y, y[-1]


@pytest.mark.parametrize("given", [(), (np.arange(5.0),)])
@pytest.mark.parametrize("declared", [{}, {"returns": lambda x: (x, rs.Spec(x.shape[1:], "f8"))}])
def test_a_kernel_carries_its_state(given, declared, chunked):
    kernel = rs.kernel(leaky, split=0, carry="level", **declared)

    def work(x, *level):
        y, last = kernel(x + 1, 0.5, *level)
        return y * 2, last * 3

    assert_close(streamed(work, X, *given, **chunked).result, work(X, *given), 1e-9)
    rs.pipeline(work, **chunked).verify(X, *given)


def test_a_carry_that_leaves_out_state_is_refused(chunked):
    def forgetful(x, total=0):
        y = np.cumsum(np.cumsum(x, axis=0), axis=0) + total
        return y, y[-1]

    with pytest.raises(rs.KernelError, match=r"(?s)^forgetful .*does not hold all of its state"):
        streamed(rs.kernel(forgetful, split=0, carry="total"), X, **chunked)


def test_a_failed_chunk_stops_those_that_wait_for_its_state():
    def fragile(x, total=0.0):
        assert x.max() < 99
        return np.cumsum(x) + total, x.sum() + total

    x = np.where(np.arange(300) == 100, 100, X[:, 0])
    with pytest.raises(AssertionError):
        streamed(
            rs.kernel(fragile, split=0, carry="total", returns=lambda x: (x, rs.Spec((), "f8"))),
            x,
            strategy="cpu",
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"carry": "lvel", "split": 0}, "not one of its parameters"),
        ({"carry": ["level"], "split": 0}, "not one of its parameters"),
        ({"carry": "level"}, "but no split"),
        ({"carry": "level", "split": True}, "several axes"),
        ({"carry": "level", "split": 0, "halo": 1}, "both carry and halo"),
    ],
)
def test_a_malformed_carry_is_refused(options, words):
    with pytest.raises(rs.OptionError, match=words):
        rs.kernel(leaky, **options)


def test_a_kernel_with_carry_must_return_its_state():
    with pytest.raises(rs.KernelError, match="and then the state"):
        rs.pipeline(rs.kernel(lambda x, z=0: x + z, split=0, carry="z"))(X)


def test_items_of_map_do_not_share_a_state(chunked):
    kernel, items = rs.kernel(leaky, split=0, carry="level"), list(X.reshape(10, 30, 5))
    found = list(rs.pipeline(lambda x: np.cumsum(kernel(x, 2)[0], 0), **chunked).map(items))
    assert_close(found, [np.cumsum(leaky(x, 2)[0], 0) for x in items])


@pytest.mark.parametrize("x", [X, X[:, 0]], ids=["other axes", "one line"])
def test_a_cluster_shares_out_the_other_axes(x, client, device):
    def work(x):
        return np.cumsum(signal.sosfilt(SOS, x, axis=0), axis=0)

    options = {"client": client, "device": device, "chunk_bytes": 1000}
    run = rs.pipeline(work, strategy="streamed", **options).run(x)
    assert_close(run.result, work(x))
    assert ("axis 1" in str(run.plan)) == (x.ndim > 1)


@pytest.mark.parametrize("a", [[2, 1], 2])
def test_a_float_state_makes_a_filter_of_integers_one_of_floats(a, chunked):
    x, zi = np.arange(99, dtype="u2"), np.ones(2)
    pipeline = rs.pipeline(lambda x: rs.signal.lfilter([2, 1, 1], a, x, zi=zi), chunk_bytes=40)
    assert_close(pipeline.options(**chunked)(x), scipy.signal.lfilter([2, 1, 1], a, x, zi=zi))
