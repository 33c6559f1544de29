"""The side changes no answer beyond rounding: subnormal values, casts out of range, powers."""

import platform

import numpy as np
import pytest

import residency as rs
from tests.helpers import assert_same

TINY = (np.random.default_rng(0).uniform(1, 9, (64, 33)) * 1e-39).astype(np.float32)
ON_TINY = {
    "log": lambda x: np.log(2 * x),
    "alone": lambda x: (x * 2, np.sqrt(x), x > 5e-39, x.astype("f8"), x.astype(bool), abs(-x)),
    "in a kernel": rs.kernel(lambda x: np.log(2 * x), split=True),
    "made": lambda x: (x.astype("f8") / 2).astype("f4") + x / x * np.float32(1e-20) * 1e-20,
    "reductions": lambda x: (x.mean(), x.sum(0), x.min(), x.max(0), x.argmax(), x.std(), x.all()),
    "skipping NaN": lambda x: (np.nanargmin(x, axis=0), np.nanmax(x), np.nanmean(x)),
    "histogram": lambda x: np.histogram(x, 4),
    "product": lambda x: x.T @ np.ones(64, "f4"),
    "moved": lambda x: (x.T, x[::2, 1:], np.where(x > 0, x, 0), x.clip(2e-39, 7e-39)),
    "from CuPy": lambda x: (*np.frexp(x), *np.modf(x), np.ldexp(x, 3), np.log(x + 0j)),
    "next": lambda x: np.nextafter(x, 0),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("case", ON_TINY)
def test_subnormal_values_are_kept(case, fuse, device):
    work, fuse = ON_TINY[case], fuse or case == "in a kernel"  # Unfused, its body runs on CuPy.
    pipeline = rs.pipeline(work, strategy="streamed", device=device, chunk_bytes=2048, fuse=fuse)
    run, wide = pipeline.run(TINY), case == "reductions"
    expected = work(TINY.astype("f8") if wide else TINY)
    assert set(run.plan.placement.values()) == {"gpu"}
    pairs = (
        zip(run.result, expected, strict=True)
        if type(expected) is tuple
        else [(run.result, expected)]
    )
    for found, wanted in pairs:
        np.testing.assert_allclose(found.astype("c16"), wanted.astype("c16"), 1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors saturate")
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("given", ["f4", "f8", "c8"])
@pytest.mark.filterwarnings("ignore")
def test_casts_out_of_range_are_numpys(given, fuse, device):
    values = [-2.5, -0.5, 300.7, -7e4, 2.0**31, 3e9, -3e9, 5e9, 1e19, -1e19, 2e19, np.inf, np.nan]
    x = np.repeat(np.array(values, given), 64)
    # For uint32, NumPy's own answer beyond 32 bits depends on where in the array a value lies.
    fitting = np.where(abs(x) < 2.0**31, x, 3e9).astype(given)

    def work(x, fitting):
        return [
            x.astype(kind) for kind in ("i1", "u1", "i2", "u2", "i4", "i8", "u8")
        ], fitting.astype("u4")

    found = rs.pipeline(work, strategy="resident", device=device, fuse=fuse)(x, fitting)
    assert_same(found, work(x, fitting))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("work", "value"),
    [(lambda x: np.log(2 * x), 1e-39), (lambda x: (np.tanh(x) * 100).astype(np.uint8), -2)],
)
def test_repeated_calls_agree_while_auto_moves_the_work(work, value):
    pipeline, expected = rs.pipeline(work), work(np.full(1, value, "f4"))[0]
    for size in (64, *[2**26] * 5):
        run = pipeline.run(np.full(size, value, "f4"))
        assert run.result.min() == run.result.max() == pytest.approx(expected)
    # Whether `auto` has moved it by now depends on the machine's load.
    moved = pipeline.options(strategy="streamed").run(np.full(2**26, value, "f4"))
    assert moved.crossings.count == 2
    assert moved.result.min() == moved.result.max() == pytest.approx(expected)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_integer_operations_at_the_ends_of_their_range(fuse, device):
    ends = np.array([0, 1, -1, 6, -9, 70, 2**31 - 1, -(2**31) + 1, 2**30 + 6], "i4")

    def work(a, b):
        wide = b.astype("i8") * 4
        return a << b, a >> b, np.reciprocal(a), np.gcd(a, b), np.lcm(a, b), np.ldexp(a * 1.0, wide)

    arguments = np.meshgrid(ends, ends)
    found = rs.pipeline(work, strategy="resident", device=device, fuse=fuse)(*arguments)
    assert_same(found, work(*arguments))


def test_a_negative_power_of_an_integer_is_refused_on_every_side(device):
    pipeline = rs.pipeline(lambda x, n: x**n + 1, strategy="streamed", device=device)
    assert pipeline(np.arange(3), np.arange(3)).tolist() == [2, 2, 5]
    with pytest.raises(ValueError, match="negative integer powers"):
        pipeline(np.arange(3), np.arange(3) - 1)
