"""Views, gathers, joins and reductions inside generated kernels, and those kernels' source."""

import shutil

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import residency as rs
import residency.numpy
from residency.codegen import nvrtc
from residency.codegen.fused import Fused
from residency.codegen.indexing import ordered
from residency.codegen.kernels import KernelSource, counting
from residency.ndimage import ready
from residency.ops import fold, fused_reductions, histogram, recursive
from tests.compilers import as_argument, built, has_nvrtc, nvrtcs_complaint, on_the_host
from tests.helpers import assert_close, assert_same, numbers
from tests.test_random_programs import is_as_numpy

RNG = np.random.default_rng(0)
ARRAYS = RNG.random((24, 10, 9), "f4"), RNG.random((12, 300)), RNG.integers(-9, 9, (24, 5))
#: Each is one kernel.
FUSED = """
    x[2:, 1:-1] - 2 * x[1:-1, :-2] + x[:-2, 2:]
    (x + 1)[::2, ::-1].T * x[3, :, 2, None]
    np.pad(x, 1)[2:] + np.pad(x, 1)[:-2]
    np.roll(x, 3, 1) * np.concatenate([x[:, :4], -x[:, 4:]], 1)
    (x * 2).reshape(24, 6, 15)[:, 1:] + x.reshape(24, 90)[:, None, :15]
    np.arange(24)[:, None] * np.ones(5, "i2") + i
    smoothed(a)
    x[:, i[0], i[1].astype("i1")] + 1
    a[:, 7][i].astype("f2") * (1 + 2j)
    ((x[:, :, None] - x[0, :4]) ** 2).sum(3).argmin(2)
    np.tanh(a[:, None, :30] - a[:, :30]).sum(2).argmax(1) + np.sin(a[:, :60] * 3).std(1)
    (i * 3).max(1) + i.sum(1) + i.mean(1) + i.std(1) + (i > 7).any(1)
    np.median(x, axis=1)
    a / (ndimage.convolve(a, a[:5, :4], mode="mirror", origin=1) + 1)
    a * ndimage.gaussian_filter1d(a, 2.0, 0, order=1) - ndimage.laplace(a, mode="constant", cval=2)
    np.hypot(ndimage.sobel(a, 0, mode="nearest"), ndimage.sobel(a, 1, "i2"))
    np.median(i, axis=1, keepdims=True) + np.percentile(i, 30, axis=-1)[:, None]
    (e := np.exp(a - a.max(1, keepdims=True))) / e.sum(1, keepdims=True)
    (r := a.astype("f4")) - np.median(r, axis=1, keepdims=True)
    (r := np.where(a > 3, np.nan, a // 0.5).astype("f4")) * np.quantile(r, 0.3, -1, keepdims=True)
    (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5)
""".strip().splitlines()
FILTERS = (
    """
    gaussian_filter(x, 1.0); gaussian_filter(a, (0, 11), order=1, mode="mirror")
    uniform_filter(i, 4, mode="wrap"); laplace(x, mode="constant", cval=2)
    convolve(a, a[:3, :4], origin=-1); correlate(x, x[:7, :5, :4], mode="nearest")
    maximum_filter(i, footprint=i[:3, :3] > 0); grey_erosion(x, structure=x[:2, :3, :1])
""".replace(";", "\n")
    .strip()
    .splitlines()
)


def smoothed(a):
    u = a.copy()
    u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


@pytest.fixture(autouse=True)
def _small_work_is_fused(monkeypatch):
    monkeypatch.setattr(fused_reductions, "FEWEST_OUTPUTS", 1)
    monkeypatch.setattr(fused_reductions, "FEWEST_ROWS", 1)
    monkeypatch.setattr(ready, "FEWEST_FUSED", 3000)
    residency.ops.primitive.descriptions.clear()
    yield
    residency.ops.primitive.descriptions.clear()


@pytest.fixture
def compiled(monkeypatch):
    """The simulated device runs the source, and afterwards NVRTC must accept all of it."""
    if not (shutil.which("g++") and has_nvrtc()):
        pytest.skip("needs g++ and NVRTC")
    yield (sources := on_the_host(monkeypatch))
    assert sources and not list(filter(None, map(nvrtcs_complaint, sources)))


def run_as_numpy(source, **options):
    ours, plain = (
        eval(f"lambda x, a, i: ({source})", {"np": each, "ndimage": filters, "smoothed": smoothed})
        for each, filters in [(residency.numpy, rs.ndimage), (np, scipy.ndimage)]
    )
    run = rs.pipeline(ours, strict=True, **options).run(*ARRAYS)
    assert_close(run.result, plain(*ARRAYS), 1e-6)
    return run


def instructions(plan):
    return [each for stage in plan._schedule.stages for each in stage.instructions]


@pytest.mark.parametrize("source", FUSED)
def test_it_is_one_kernel_and_may_be_cut(source, device):
    (only,) = instructions(run_as_numpy(source, strategy="resident", device=device).plan)
    assert only.is_indexed
    for chunk_bytes in (1, 3000):
        run_as_numpy(source, strategy="streamed", device=device, chunk_bytes=chunk_bytes)


@pytest.mark.parametrize(
    "source",
    [
        "a - ndimage.gaussian_filter(a, (1, 2), (0, 1), mode=('mirror', 'constant'), cval=3)",
        "ndimage.uniform_filter((a * 99).astype('u1'), (4, 5), origin=(1, -2), axes=(1, 0)) // 3",
        "ndimage.gaussian_filter(a.reshape(12, 20, 15), (1, 0, 1), output='f4', radius=2) > 0.5",
    ],
)
def test_a_filters_last_pass_shares_a_kernel_with_its_readers(source, device):
    run = run_as_numpy(source, strategy="resident", device=device)
    assert "_filter" in instructions(run.plan)[-1].members[0].operation.name
    assert len([x for x in run.plan._schedule.stages[0].steps if x.isidentifier()]) == 1
    for options in [{"strategy": "cpu"}, {"strategy": "streamed", "device": device}]:
        run_as_numpy(source, chunk_bytes=3000, **options)


@pytest.mark.parametrize(
    ("dtype", "edges"), [("f4", np.linspace(-1, 1, 8)), ("i1", [-2, 0, 0, 3]), ("f8", [0.0, 1.0])]
)
def test_the_source_of_a_histogram(dtype, edges, compiled):
    x, edges = np.append(RNG.normal(0, 2, 999), edges).astype(dtype), np.array(edges)
    x[:2] = (np.nan, np.inf) if dtype[0] == "f" else 0
    work, counts = histogram.binned(x, edges), np.zeros((3, len(edges) - 1), "i8")
    layout, _, integers = work.laid_out()
    compiled.add((kernel := counting(work.graph, layout)).source)
    given = *work.arrays, *work.scalars, *integers, counts, *counts.shape, x.size
    built(kernel)(*map(as_argument, given))
    assert_same(counts.sum(0), np.histogram(x, edges)[0])


@pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f4", "f8", "c16"])
def test_the_source_of_a_fold_compiles(dtype):
    work, kind = Fused.reading(np.ones(3, dtype)), np.dtype(dtype).str[1:]
    how = "add" if dtype == "c16" else "maximum"
    kernel = fold._folding(work.graph, work.laid_out()[0], how, "value", None, kind, kind)
    assert not nvrtcs_complaint(kernel.source)


@pytest.mark.parametrize("source", FUSED)
def test_its_source_gives_the_same(source, compiled):
    run_as_numpy(source, strategy="streamed", device="simulated", chunk_bytes=5000)


@pytest.mark.parametrize("call", FILTERS)
def test_a_filters_source_gives_scipys_result(call, compiled, monkeypatch):
    monkeypatch.setattr(ready, "is_cupy", lambda x: type(x) is not np.ndarray)
    ours, plain = (
        eval(f"lambda x, a, i: m.{call.strip()}", {"m": m}) for m in (rs.ndimage, scipy.ndimage)
    )
    found = rs.pipeline(ours, strategy="resident", device="simulated")(*ARRAYS)
    assert_close(found, plain(*ARRAYS), 1e-6 if "correlate" in call else 0)


@pytest.mark.parametrize(
    ("dtype", "sections", "order"), [("f4", 3, 2), ("c16", 1, 1), ("f8", 1, 5)]
)
def test_the_source_of_a_recursive_filter(dtype, sections, order, compiled):
    x, first = (RNG.normal(size=(2, n, 3)).astype(dtype) for n in (150, sections * order))
    form = {"output": "sos", "N": 2 * sections} if order == 2 else {"N": order}
    table = np.reshape(scipy.signal.butter(Wn=0.3, **form), (sections, -1)).astype(dtype)
    kernel = KernelSource("residency_recursive", recursive.source(x.dtype, sections, order))
    found = np.empty_like(x), np.empty_like(first)
    built(kernel)(*map(as_argument, (x, table, first, *found, 150, 3, 6)))
    compiled.add(kernel.source)
    assert_close(found, recursive._with_scipy(order != 2, table, x, first))


def test_the_source_of_random_programs(compiled):
    assert sum(is_as_numpy(seed, strategy="resident", device="simulated") for seed in range(4)) > 1


@pytest.mark.parametrize("first", [300, 320])
def test_random_programs_fused_and_unfused(first, device):
    for seed in range(first, first + 20):
        options = {"strategy": "streamed", "device": device}
        assert is_as_numpy(seed, **options) == is_as_numpy(seed, fuse=False, **options)


@pytest.mark.parametrize("wrong", [9, -10, 2**40])
def test_a_gather_out_of_range_raises(wrong, device):
    pipeline = rs.pipeline(lambda x, i: x[:, :, i] + 1, strategy="streamed", device=device)
    for each in (pipeline, pipeline.options(chunk_bytes=1000)):
        with pytest.raises(IndexError, match="out of bounds"):
            each(ARRAYS[0], np.array([0, wrong]))
        assert_same(each(ARRAYS[0], np.array([-9, 8])), ARRAYS[0][:, :, [0, 8]] + 1)


@pytest.mark.parametrize("length", range(1, 64))
def test_the_sorting_network_sorts_and_spreads_nan(length):
    lines = RNG.integers(0, 3, (length, 3000)).astype(float)
    assert_same(np.array(ordered(lines)), np.sort(lines, axis=0))
    lines[RNG.integers(0, length, 3000), np.arange(3000)] = np.nan
    assert np.isnan(ordered(lines)).all()


def summed(x, angles):
    np, (_, rows, width) = residency.numpy, x.shape
    offsets, total = np.arange(width, dtype="f4"), np.zeros((rows, width, width), "f4")
    for projection, angle in zip(x, angles, strict=True):
        across = np.clip(offsets * np.cos(angle) + offsets[:, None] * np.sin(angle), 0, width - 1)
        total += projection[:, across.astype("i4")]
    return total


def test_a_loop_is_one_stage_whose_turns_share_their_source(compiled):
    pipeline, counts = rs.pipeline(summed, strategy="streamed", device="simulated"), []
    for turns, width in [(80, 17), (80, 20)]:
        x, angles = RNG.random((turns, 16, width), "f4"), np.zeros(turns, "f4")
        run = pipeline.options(chunk_bytes=x.nbytes // 2).run(x, angles)
        assert_close(run.result, summed(x, angles))
        counts.append(len(compiled))
    assert len(run.plan._schedule.stages) == 1
    assert counts[0] == counts[1] <= 5 < len(instructions(run.plan)) < 12


def interpolated(x, places):
    """Most of its work is the same for all rows of `x`."""
    total = 0
    for turn in range(1, 5):
        left = np.clip(np.floor(places * turn), 0, 8).astype("i4") - turn
        total = total + x[:, left] * (places * turn - left) + np.pad(x, ((1, 0), (0, 0)))[:-1, left]
    return total


@pytest.mark.parametrize("shape", [(21, 259), (300,), (2, 3, 70)])
@pytest.mark.parametrize("way", ["source", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_work_that_rows_share_is_hoisted_from_a_loop_over_them(shape, way, request):
    sources = request.getfixturevalue("compiled") if way == "source" else None
    pipeline = rs.pipeline(interpolated, device="cuda" if sources is None else "simulated")
    x, places = RNG.random((37, 9), "f4"), 3 * RNG.random(shape, "f4")
    for options in [{"strategy": "resident"}, {"strategy": "streamed", "chunk_bytes": 700}]:
        assert_same(pipeline.options(**options)(x, places), interpolated(x, places))
    with pytest.raises(IndexError, match="out of bounds"):
        pipeline.options(strategy="resident")(x[:, :5], places)
    if sources is not None:
        looped = [x.partition("#pragma")[2] for x in sources if "#pragma" in x]
        assert looped and not any("floor" in body or "fault" in body for body in looped)


def test_what_is_only_reduced_is_not_stored_beside_a_result():
    def deviations(x):
        centred = x - 0.5
        return centred, (centred * centred).mean()

    x = RNG.random(2**16)
    run = rs.pipeline(deviations, strategy="resident", device="simulated").run(x)
    assert_close(run.result, deviations(x))
    assert run.peak_device_bytes < 2.1 * x.nbytes


def test_small_work_is_stored_for_a_reduction_that_reads_all_of_it():
    def nearest(x, sums, counts):
        return ((x[:, None] - sums / counts) ** 2).sum(2).min(1)

    given = RNG.random((5000, 20)), RNG.random((4, 20)), 1 + RNG.random((4, 1))
    run = rs.pipeline(nearest, strategy="streamed", device="simulated").run(*given)
    assert_close(run.result, nearest(*given))
    shapes = [each.outputs[0].value.spec.shape for each in instructions(run.plan)]
    assert shapes == [(4, 20), (5000,)]


@pytest.mark.gpu
def test_kernels_are_kept_on_disk_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    compiler, compiled = pytest.importorskip("cupy").cuda.compiler, []
    real = compiler.compile_using_nvrtc
    monkeypatch.setattr(nvrtc, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(
        compiler, "compile_using_nvrtc", lambda *a, **k: compiled.append(1) or real(*a, **k)
    )
    for damages, count in [(False, 1), (False, 1), (True, 2)]:
        for file in tmp_path.glob("kernels/*") if damages else ():
            file.write_bytes(file.read_bytes()[:-9])
        nvrtc.compiled.cache_clear()
        run_as_numpy("x * 3", strategy="resident")
        assert len(compiled) == count


@pytest.mark.gpu
def test_positions_take_64_bits_where_they_must():
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros((2**16 + 2, 2**16), np.uint8)
    x[-1, -1] = 5
    found = rs.pipeline(lambda x: x[1:] + x[:-1, ::-1] + 1, output="device")(x)
    assert found[-1, -1] == 6 and int(found.sum(dtype=np.uint64)) == found.size + 5


@pytest.mark.parametrize("width", [8, 6])
@pytest.mark.parametrize("shift", [0, 1])
def test_short_rows_are_read_at_any_alignment(width, shift, device):
    flat = numbers(2**13 * width + 1)
    moved = rs.pipeline(lambda x: x + 0, strategy="resident", device=device, output="device")(flat)
    x, on_device = (
        each[shift : shift + 2**13 * width].reshape(-1, width) for each in (flat, moved)
    )

    def nearest(x):
        return ((x[:, None] - x[:5]) ** 2).sum(2).min(1)

    assert_same(rs.pipeline(nearest, strategy="resident", device=device)(on_device), nearest(x))
