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


def _with_one(value):
    x = np.random.default_rng(1).uniform(0.1, 0.9, (600, 70)).astype("f4")
    x[3, 5] = value
    return x


IN_OPAQUE_KERNELS = {
    "subnormal": (lambda x: np.log(x[:, ::-1] * 2), np.resize(TINY, (600, 70))),
    "one subnormal": (lambda x: np.log(x[:, ::-1] * 2), _with_one(1e-39)),
    "constant": (lambda x: (np.tanh(x[:, ::-1]) * 100).astype("u1"), np.full((600, 70), -2, "f4")),
    "one too large": (lambda x: (x[:, ::-1] * 255).astype("u1"), _with_one(1.25)),
    "one NaN": (lambda x: x[:, ::-1].astype("i4"), _with_one(np.nan)),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors saturate")
@pytest.mark.parametrize("options", [{"split": 0}, {"split": False}])
@pytest.mark.parametrize("case", IN_OPAQUE_KERNELS)
@pytest.mark.filterwarnings("ignore")
def test_an_opaque_kernel_gives_numpys_answer(case, options, device):
    work, x = IN_OPAQUE_KERNELS[case]
    pipeline = rs.pipeline(rs.kernel(work, **options), strategy="streamed", device=device)
    for _ in range(2):
        np.testing.assert_allclose(pipeline(x), work(x), 1e-5)


def test_an_opaque_kernel_raises_numpys_errors(device):
    power = rs.kernel(lambda x, n: x[:, ::-1] ** n, split=0)
    gather = rs.kernel(lambda at, table: table[at], split=0, whole="table")
    x = np.arange(60).reshape(20, 3)
    with pytest.raises(ValueError, match="negative integer powers"):
        rs.pipeline(power, strategy="streamed", device=device)(x, x - 1)
    with pytest.raises(IndexError, match="out of bounds"):
        rs.pipeline(gather, strategy="streamed", device=device)(x, np.arange(59.0))


def to_bytes(x):
    """It saturates on either device, as CuPy does."""
    scaled = x[:, ::-1] * 255
    return (scaled if rs.xp(x) is np else scaled.clip(0, 255)).astype("i4").astype("u1")


@pytest.mark.parametrize("blank", [0, 300])
@pytest.mark.parametrize("split", [0, False])
def test_a_kernel_that_differs_on_the_gpu_stays_on_the_cpu(split, blank, device):
    x = np.concatenate([np.zeros((blank, 70), "f4"), _with_one(1.25)])
    kernel = rs.kernel(to_bytes, split=split)
    options = {"strategy": "streamed", "device": device, "chunk_bytes": 100 * 280}
    pipeline = rs.pipeline(lambda x: kernel(x) + 1, **options)
    for run in (pipeline.run(x), pipeline.run(x)):
        assert_same(run.result, to_bytes(x) + 1)
        assert run.plan.placement["to_bytes"] == "cpu"
    assert "another result than NumPy" in str(pipeline.plan(x))
    assert_same(list(pipeline.map([x, x])), [to_bytes(x) + 1] * 2)


@pytest.mark.parametrize("split", [0, False])
def test_stacked_items_are_held_to_numpys_answer(split, device):
    items = [_with_one(1.25)[:9]] * 3
    pipeline = rs.pipeline(rs.kernel(to_bytes, split=split), strategy="streamed", device=device)
    assert_same(list(pipeline.map(items)), list(map(to_bytes, items)))


def test_a_loop_never_gets_a_piece_that_its_kernel_does_not_vouch_for(device):
    @rs.kernel(split=False)
    def roots(parents):
        while not ((further := parents.take(parents % len(parents))) == parents).all():
            parents = further
        return parents

    order = np.random.default_rng(0).permutation(2**18 + 1)
    parents = np.empty_like(order)
    parents[order] = np.r_[order[0], order[:-1]]
    assert set(rs.pipeline(roots, strategy="resident", device=device)(parents)) == {order[0]}


def test_a_kernel_may_refuse_values_just_beyond_its_data(device):
    @rs.kernel(split=0)
    def likely(x):
        if (x > 1).any():
            raise ValueError("not a probability")
        return np.where((x if rs.xp(x) is np else np.nextafter(x, 0)) >= 0.5, x, 0)

    (x := _with_one(0.5)[:9])[0, 0] = 1
    run = rs.pipeline(likely, strategy="streamed", device=device).run(x)
    assert run.plan.placement == {"likely": "gpu"}


def test_where_gpu_accepts_the_gpus_answer(device):
    kernel = rs.kernel(to_bytes, split=0, where="gpu")
    assert rs.pipeline(kernel, device=device)(_with_one(1.25)).max() == 255


def _nudged(x):
    return x if rs.xp(x) is np else np.nextafter(x, 2)


ROUNDING = {
    "threshold": lambda x: np.where(_nudged(x) > 0.5, x, -9)[:, ::-1],
    "cancellation": lambda x: np.sin(1e6 * _nudged(x))[:, ::-1],
    "cast": lambda x: (_nudged(x) * 1e7).astype("i4")[:, ::-1],
    "transform": lambda x: np.fft.irfft(np.fft.rfft(x) ** 2),
    "sum": lambda x: (x - x.mean(0)).cumsum(0),
    "filter": lambda x: rs.scipy(x).ndimage.gaussian_filter((x * 999).astype("u2"), 2),
    "mask": lambda x: rs.scipy(x).ndimage.uniform_filter(np.floor(x * 9), 3) > 4,
}


@pytest.mark.parametrize("case", ROUNDING)
def test_rounding_does_not_move_a_kernel(case, device):
    kernel = rs.kernel(ROUNDING[case], split=False)
    run = rs.pipeline(kernel, strategy="resident", device=device).run(_with_one(0.5)[:200])
    assert set(run.plan.placement.values()) == {"gpu"}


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
