"""Which work is fused, and that a fused kernel gives what NumPy and lone operations give."""

import functools
import math
import time
import types

import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.codegen import nvrtc
from tests.helpers import add_one, along_rows, assert_close, assert_same, check, double, numbers

GAIN = 2.0
#: As the manual has it. Of the complex functions only the second list is fused.
NEVER_FUSED = "bitwise_count divmod frexp isnat ldexp modf spacing"
COMPLEX = """absolute add conjugate divide equal exp isfinite isinf isnan logical_and logical_not
    logical_or logical_xor multiply negative not_equal positive square subtract"""
UFUNCS = {x.__name__: x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature}
UFUNCS = [UFUNCS[name] for name in sorted(UFUNCS.keys() - NEVER_FUSED.split())]
TYPES = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
#: Those that round once, and so give the same bits everywhere.
EXACT = """add ceil copysign divide floor floor_divide fmod multiply negative reciprocal
    remainder rint sqrt square subtract trunc"""


def launches(plan):
    """For each launch on the GPU, the operations that are fused into it, or 0."""
    stages = (stage for stage in plan._schedule.stages if stage.side == "gpu")
    return [len(i.members) for stage in stages for i in stage.instructions]


def launches_of(fn, *args, **options):
    return launches(rs.pipeline(fn, strategy="streamed", device="simulated", **options).plan(*args))


def edges(kind):
    dtype = np.dtype(kind)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 70, -1, -5]).astype(dtype)
        return [*small.tolist(), limits.max, limits.min]
    if dtype.kind == "c":
        return [1, 1j, -2.5 + 0.1j, 0.3 - 7j, 3 + 4j]
    return [0, -0.0, 1, -1, 0.1, 0.5, 2.5, -2.5, 3, 17.3, np.inf, -np.inf, np.nan]


def fuses(ufunc, dtype):
    """Whether NumPy takes this dtype, and the manual says that the call is fused."""
    try:
        result = ufunc(*[np.ones(0, dtype)] * ufunc.nin)
    except TypeError:
        return False
    if dtype[0] == "c":
        return ufunc.__name__ in COMPLEX.split()
    is_signed_power = ufunc is np.power and dtype[0] == "i"
    return not (is_signed_power or (ufunc is np.nextafter and result.dtype == np.float16))


def assert_follows(found, wanted, name):
    if wanted.dtype.kind not in "fc" or (name in EXACT.split() and wanted.dtype.kind == "f"):
        np.testing.assert_array_equal(found, wanted, name, strict=True)
    else:
        close = 8 * np.finfo(wanted.dtype).eps
        np.testing.assert_allclose(found, wanted, close, 0, err_msg=name, strict=True)


def operands_for(ufunc, a, b):
    """Without negative whole powers, which NumPy refuses."""
    return (a, np.maximum(b, 0) if ufunc is np.power and b.dtype.kind == "i" else b)[: ufunc.nin]


@pytest.mark.parametrize("kind", TYPES)
def test_every_operation_gives_numpys_values(kind, device):
    ufuncs = [ufunc for ufunc in UFUNCS if fuses(ufunc, kind)]

    def work(a, b):
        return {ufunc.__name__: ufunc(*operands_for(ufunc, a, b)) for ufunc in ufuncs}

    arguments = np.meshgrid(*[np.array(edges(kind), kind)] * 2)
    run = rs.pipeline(work, strategy="resident", device=device).run(*arguments)
    assert len(ufuncs) > 15 and all(launches(run.plan))
    with np.errstate(all="ignore"):
        for name, wanted in work(*arguments).items():
            assert_follows(run.result[name], wanted, name)


@pytest.mark.parametrize("kind", TYPES)
def test_fused_equals_unfused(kind, device):
    ufuncs = [ufunc for ufunc in UFUNCS if fuses(ufunc, kind)]
    a, b = (numbers(101, dtype="f8", seed=seed) for seed in (0, 1))
    if kind[0] in "fc":
        a, b = (a / 9 + 0.3j * b, b / 3 - 1j) if kind[0] == "c" else (a / 9, b / 3 - 1.1)
    arguments = [
        (x % (2 if kind == "b1" else 7) if kind[0] in "biu" else x).astype(kind) for x in (a, b)
    ]
    if kind[0] in "iu":
        arguments[1] += 1

    @rs.pipeline(strategy="resident", device=device)
    def work(a, b):
        return {ufunc.__name__: ufunc(*operands_for(ufunc, a, b)) for ufunc in ufuncs}

    unfused, found = work.options(fuse=False).run(*arguments), work(*arguments)
    assert not any(launches(unfused.plan))
    for name, wanted in unfused.result.items():
        assert_follows(found[name], wanted, name)


@pytest.mark.parametrize("kind", TYPES)
def test_every_cast(kind, device):
    targets = [target for target in TYPES if kind[0] != "c" or target[0] in "bc"]
    x = np.array([0, 1, 2.75, 100.4, 1 + 2**-11 + 2**-30]).astype(kind)
    if kind[0] in "iu":
        x = np.array(edges(kind), kind)
    with np.errstate(over="ignore"):
        run = check(lambda x: [x.astype(t) for t in targets], x, strategy="resident", device=device)
    assert launches(run.plan) == [len(targets)]


@pytest.mark.parametrize("kind", ["b1", "u1", "i8", "f2", "f4", "c8"])
def test_scalars_and_selections_have_numpys_dtypes(kind, device):
    @rs.kernel(split=True)
    def work(x):
        results = x + 2, 0.5 * x, x * np.float64(3), x + np.int8(1), x * 1j, np.float32(4) == x
        size = abs(x)
        return *results, np.where(x != 3, x, 0.25), size.clip(2, 300), np.clip(size, None, 4.5)

    run = check(work, numbers(33, dtype=kind), strategy="streamed", device=device, chunk_bytes=16)
    assert launches(run.plan) == [1]


def test_products_are_rounded_before_they_are_added(device):
    x = np.random.default_rng(0).random(999, dtype=np.float32)
    check(lambda x: x * 1.1 + 0.3 * x - x * x, x, strategy="resident", device=device)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 7, 3), (7, 1), (3,)],
        [(5, 1, 3), (1, 7, 1), ()],
        [(2, 3, 5, 7), (3, 1, 7), (2, 1, 5, 1)],
        [(1, 1), (1,), ()],
        [(0, 3), (3,), ()],
    ],
)
@pytest.mark.parametrize("chunk_bytes", [None, 20])
def test_broadcasting_and_unaligned_chunks(shapes, chunk_bytes, device):
    mix = rs.kernel(lambda a, b, c: a * 100 + b * 10 + c, split=True)

    def work(a, b, c):
        y = mix(a, b, c)
        return y - y.sum(), mix(a, b, 7 * c).sum(axis=0)

    arguments = [numbers(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check(work, *arguments, strategy="streamed", device=device, chunk_bytes=chunk_bytes)


def test_a_run_of_kernels_and_expressions_is_one_launch():
    x = rs.Spec((2**12, 2**12), "f4")
    assert launches_of(chain5, x) == [5]
    assert launches_of(lambda x: (double(x + 1) - x, add_one(x) / 3), x) == [5]
    assert launches_of(lambda x: double(along_rows(add_one(x) * 3)) + 1, x) == [2, 0, 2]
    assert launches_of(chain5, x, fuse=False) == [0] * 5
    assert "fused" in str(chain5.options(strategy="streamed", device="simulated").plan(x))


@pytest.mark.parametrize("name", ["sum", "mean", "std", "max", "argmin", "any", "nanvar", "nanmin"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_reduction_stores_no_intermediate(name, axis, device):
    def work(x, row):
        return getattr(np, name)(np.sqrt(x.astype(np.float64) * row) - 2, axis=axis)

    x, row = numbers(512, 512, dtype="u1"), numbers(512)
    run = rs.pipeline(work, strategy="resident", device=device).run(x, row)
    assert_close(run.result, work(x, row), rtol=1e-12)
    assert max(run.peak_device_bytes, run.plan.peak_device_bytes) < 2 * x.nbytes


def test_a_changed_scalar_is_neither_stale_nor_compiled_again(device, monkeypatch):
    offset = 0.0

    @rs.kernel(split=True)
    def adjust(x, power):
        return (x * GAIN + offset) * power

    pipeline = rs.pipeline(lambda x, a: adjust(x, a) - a, strategy="streamed", device=device)
    x, compilations = numbers(9), []
    for gain, offset, a in [(2.0, 0.0, 1.0), (3.0, 0.0, 1.0), (3.0, 5.0, 1.0), (3.0, 5.0, 4.0)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(pipeline(x, a), (x * gain + offset) * a - a)
        compilations.append(nvrtc.compiled.cache_info().misses)
    assert len(set(compilations)) == 1


def test_a_kernel_that_stops_being_elementwise_runs_as_it_is(device):
    settings = {"sums": False}
    step = rs.kernel(lambda x: x.cumsum(axis=1) if settings["sums"] else x + 1, split=0)
    pipeline = rs.pipeline(step, strategy="streamed", device=device)
    x = numbers(4, 5)
    assert launches(pipeline.run(x).plan) == [1]
    settings["sums"] = True
    assert_same(pipeline(x), x.cumsum(axis=1))


def in_place(x):
    y = x * 2
    alias = y
    y += 1
    np.multiply(y, 3, out=y)
    return alias


def swallowing(x):
    try:
        return x.astype("f4", casting="safe") * 2
    except:  # noqa: E722
        return x


def logging_to(log):
    return lambda x: (log.append(1), x + 1)[1]


def with_settings(settings):
    return lambda x: x * settings.gain + settings.table["offset"]


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (np.sqrt, True),
        (in_place, True),
        (lambda x: double(add_one(x)) * math.pi, True),
        (lambda x: rs.xp(x).minimum(x, 4).astype(x.dtype), True),
        (lambda x: sum(c * x**n for n, c in enumerate([1, 2, 3])), True),
        (functools.partial(lambda x, by: divmod(x, by), by=3), True),
        (with_settings(types.SimpleNamespace(gain=2, table={"offset": 1})), True),
        (swallowing, False),
        (logging_to([]), False),
        (lambda x: (time.sleep(0), x + 1)[1], False),
        (lambda x: x + isinstance(x, int), False),
        (lambda x: x + x.ndim, False),
        (lambda x: x - x.max(axis=1, keepdims=True), False),
        (lambda x: x.astype(np.uint8) < 300, False),
        (lambda x: x + rs.xp(x).arange(5, dtype=x.dtype), False),
    ],
)
def test_only_plain_elementwise_bodies_are_fused(body, is_fused):
    kernel = rs.kernel(body, split=0)
    run = check(kernel, numbers(6, 5), strategy="streamed", device="simulated", chunk_bytes=40)
    assert launches(run.plan) == [is_fused]


def test_a_second_body_is_what_runs(device):
    marked = rs.kernel(lambda x: x + 1, split=True)
    pipeline = rs.pipeline(marked, strategy="streamed", device=device)
    assert_same(pipeline(numbers(3)), numbers(3) + 1)
    marked.gpu(lambda x: x + 100)
    assert_same(pipeline(numbers(3)), numbers(3) + 100)


def test_a_long_loop_repeats_one_kernel_of_bounded_size():
    sizes = launches_of(lambda x: functools.reduce(lambda y, _: y + 1, range(1000), x), numbers(9))
    assert sum(sizes) == 1000 and len(set(sizes)) <= 2 and 50 < max(sizes) < 200


def helper(x):
    return x * 2


def test_a_change_that_a_body_reaches_is_seen(device, monkeypatch):
    settings = types.SimpleNamespace(terms=[1])
    step = rs.kernel(lambda x: helper(x) + sum(settings.terms), split=True)
    pipeline, x = rs.pipeline(step, strategy="streamed", device=device), numbers(4)
    for change in (
        lambda: None,
        lambda: settings.terms.append(2),
        lambda: setattr(settings, "terms", [7]),
        lambda: monkeypatch.setattr(helper, "__code__", (lambda x: x * 3).__code__),
        lambda: monkeypatch.setitem(globals(), "helper", lambda x: x * hasattr(x, "flags")),
    ):
        change()
        for _ in range(2):
            assert_same(pipeline(x), step(x))


@pytest.mark.parametrize(
    ("work", "x"),
    [
        (lambda x: (x**2, x**0.5, x**-1, x**1), np.array([-np.inf, -0.0, 0.1, 3], "f4")),
        (lambda x: np.signbit(np.clip(x, 0.0, 1.0)), np.array([-1, 0.5, 2])),
        (lambda x: np.clip(x, x.astype("i2") * 2, 300), np.array([1, 200], "u1")),
        (lambda x: np.isinf(np.exp(x).real), np.array([89 + 1j, complex(-np.inf, np.inf)], "c8")),
    ],
)
def test_corners(work, x, device):
    with np.errstate(all="ignore"):
        check(work, x, strategy="resident", device=device)


def test_many_broadcast_axes_of_complex_numbers(device):
    a, b = numbers(*(2, 1) * 4, 2, dtype="c8"), numbers(*(1, 2) * 4, 1, dtype="c8")
    check(np.multiply, a, b, strategy="resident", device=device)
