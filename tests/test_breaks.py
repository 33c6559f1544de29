"""Graph breaks: where Python needs real data, the work so far runs, and the function goes on."""

import collections
import gc
import logging
import math
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pandas
import pytest
import scipy.linalg
import scipy.ndimage
import skimage.filters

import residency as rs
import residency.numpy as rnp
from residency.runtime.registry import open_context
from residency.trace import tracer
from tests.helpers import STRATEGIES, assert_close, assert_same, moved, numbers

X = numbers(64, 32)


def halve_until_small(x, limit=1):
    y = x * 2
    while y.max() > limit:
        y = (y + x) / 16
    return y


def test_only_what_is_asked_for_comes_down(device):
    run = rs.pipeline(halve_until_small, strategy="streamed", device=device, chunk_bytes=1024).run(
        X
    )
    assert_same(run.result, halve_until_small(X))
    assert [(c.direction, c.nbytes) for c in run.crossings] == [
        ("up", X.nbytes),
        *[("down", 1)] * 3,
        ("down", X.nbytes),
    ]
    assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    assert run.plan.naive_crossings.count > run.crossings.count


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_breaks(strategy, device):
    assert_same(
        rs.pipeline(halve_until_small, strategy=strategy, device=device)(X), halve_until_small(X)
    )


@pytest.mark.parametrize("limit", [3_000, 9_000, 14_000, 20_000, 30_000])
def test_live_values_make_way_under_a_memory_limit(limit, device):
    def iterate(x):
        kept = [x + number for number in range(3)]
        for number in range(6):
            if (kept[number % 3] * 2).sum() > 0:
                kept[number % 3] = kept[number % 3] + x
        return kept

    limit *= 1 if device == "simulated" else 3
    run = rs.pipeline(iterate, strategy="streamed", device=device, memory_limit=limit).run(X)
    assert_same(run.result, iterate(X))
    assert run.peak_device_bytes <= limit


def test_live_values_may_wait_in_scratch():
    options = {"strategy": "cpu", "host_limit": X.nbytes, "chunk_bytes": 512}

    def several(x):
        kept = [x * number for number in range(4)]
        return sum(kept).sum(0) if x.min() > 0 else None

    assert_same(rs.pipeline(several, **options)(X), several(X))


def test_a_constant_goes_up_once(device):
    table = numbers(32, seed=1)

    def weigh(x):
        for _ in range(3):
            x = x + table
            assert x.any()
        return x

    run = rs.pipeline(weigh, strategy="resident", device=device).run(X)
    assert_same(run.result, weigh(X))
    assert run.crossings.uploads == 2


def test_a_break_is_told_with_its_line_its_bytes_and_its_remedy(caplog):
    def smooth(x):
        return scipy.ndimage.gaussian_filter(x * 2, 1) + 1

    line = f"test_breaks.py:{smooth.__code__.co_firstlineno + 1}"
    with caplog.at_level(logging.INFO, "residency"):
        run = rs.pipeline(smooth, strategy="streamed", device="simulated").run(X)
    (only,) = run.breaks
    assert only.line.endswith(line) and only.nbytes == X.nbytes
    assert "scipy.ndimage.gaussian_filter" in only.cause
    for text in (str(run), str(run.plan), run._repr_html_(), caplog.text):
        text = " ".join(text.split())
        assert line in text and "8.0 KiB" in text and "from residency import ndimage" in text


def test_a_plan_ends_at_the_first_break_and_says_so():
    plan = rs.pipeline(halve_until_small, strategy="streamed", device="simulated").plan(
        rs.Spec.of(X)
    )
    assert len(plan.breaks) == 1 and moved(plan.crossings) == [("up", "x"), ("down", "max(y) > 1")]
    assert "ends at its first graph break" in " ".join(str(plan).split())


def into_real_array(x):
    total = alias = np.zeros(32)
    total += x.sum(0)
    total[3:5] = x[0, :2]
    return alias


def is_definite(x):
    try:
        with np.errstate(all="ignore"):
            np.linalg.cholesky(-x[:3, :3])
    except np.linalg.LinAlgError:
        return x - 1
    return x + 1


def looked_up(x):
    try:
        return x[x[0].astype(int) * 100]
    except IndexError:
        return x[0]


def divided(x):
    try:
        with np.errstate(divide="raise"):
            return 1 / (x - x.max())
    except FloatingPointError:
        return x


NEEDING_DATA = [
    is_definite,
    looked_up,
    divided,
    lambda x: np.array([0] * np.count_nonzero(x > 3)),
    lambda x: np.lib.stride_tricks.as_strided((x + 1)[:1], (3, 3), (x.itemsize,) * 2) + 0,
    lambda x: pandas.Series(range(32))[x[0] > 3].to_numpy(),
    lambda x: x + 1 if x.sum() > 0 else x,
    lambda x: x / float(x.max()) + int(x[0, 0]) + complex(x[1, 1]) + round(x.mean()),
    lambda x: math.sqrt(x.sum()) + x.sum().item() + sum(x[0].tolist()),
    lambda x: x[: x[0, 0].astype(int)],
    lambda x: [x * number for number in range(x[0, 0].astype(int))],
    lambda x: np.arange(100)[x.astype(int)],
    lambda x: np.ones(x[x > 4].shape) + len(np.unique(x)),
    lambda x: f"{x.mean():.2f} {x.max()} {x[0, :3]}",
    lambda x: {1.0: "one", 8.0: "eight"}[x.max()],
    lambda x: (8 in x, x.tobytes()[:9], (x + 1).flags.c_contiguous, x.astype(str)[0, 0]),
    lambda x: max(x[0, 0], x[0, 1], x[0, 2]) * x,
    lambda x: np.array([row.sum() for row in x[:5]]),
    lambda x: np.asarray(x + 1) * 2,
    lambda x: np.from_dlpack(x + 1),
    lambda x: np.apply_along_axis(lambda row: row[::-1], 1, x + 1),
    lambda x: np.ma.masked_greater(x, 4).mean() + (x + np.ma.masked_all(32)).mask.sum(),
    lambda x: scipy.linalg.expm(x[:4, :4] / 50) @ x[:4],
    lambda x: x > skimage.filters.threshold_otsu(x + 1),
    lambda x: pandas.Series(x[0]).groupby(x[1] > 3).mean().to_numpy(),
    lambda x: pandas.factorize(x[0] > 3)[0] + pandas.Series(x[0]).isin(x[0, :9]).to_numpy(),
    lambda x: pandas.DataFrame(x.T).set_index(x[0] * 2).index.to_numpy(),
    lambda x: pandas.Series(x[0]).clip(x.mean() - 1, x.mean() + 1).to_numpy(),
    lambda x: pandas.api.extensions.take(x[0], (x[1] > 3) - 1, allow_fill=True),
    lambda x: (
        pandas.DataFrame({"a": range(32)})
        .merge(pandas.DataFrame({"b": [0, 1]}), left_on=(x[0] > 3) * 1, right_on="b")
        .to_numpy()
    ),
    lambda x: pandas.DataFrame(x * 2).rolling(3).mean().to_numpy(),
    lambda x: (x[0] + pandas.Series(range(32), range(32, 0, -1))).sort_index().to_numpy(),
    lambda x: dict(collections.Counter(x[0])),
    into_real_array,
]


@pytest.mark.parametrize("function", NEEDING_DATA)
def test_what_needs_data_gives_the_plain_result_or_is_refused_if_strict(function, chunked):
    run = rs.pipeline(function, chunk_bytes=1024, **chunked).run(X)
    assert_close(run.result, function(X))
    assert run.breaks
    with pytest.raises(rs.TraceError, match=r"test_breaks.py:\d+.*strict=True"):
        rs.pipeline(function, strict=True, **chunked)(X)


def test_a_table_or_a_quantity_may_be_the_result():
    units = pytest.importorskip("astropy.units")
    table, length = rs.pipeline(lambda x: (pandas.DataFrame({"a": x[0] * 2}), x.sum() * units.m))(X)
    assert table.a.tolist() == (X[0] * 2).tolist() and length == X.sum() * units.m


def shuffled(x):
    y = x + 1
    np.random.default_rng(0).shuffle(np.asarray(y))
    return y * 2


def filtered_into(x):
    y = x * 0
    scipy.ndimage.maximum_filter(x[:32], 3, output=np.asarray(y[32:]))
    return y


def solved_in_place(x):
    a = (x[:8, :8] + 50 * np.eye(8)).T
    return scipy.linalg.solve(a, x[0, :8], overwrite_b=False), a + 0


def written_on_both_sides(x):
    y = x + 1
    real = np.asarray(y)
    before = y * 1
    real[0] = 7
    between = y * 1
    y[1:] *= 2
    seen = real.copy()
    real[2, 2] = -1
    return before, between, seen, y, np.asarray(y) is real


def through_a_flat_view(x):
    y = x * 2
    y.flat[::3] = 0
    return y + 1


def shared_with_asarray(x, np=rnp):
    real = numbers(32)
    symbol = np.asarray(real)
    real[0] = 100
    first = symbol + x
    symbol += x[0]
    return first, real


def overlapping(x):
    y = x + 1
    first, second, across = np.asarray(y[:3]), np.asarray(y[2:]), np.asarray(y.T)
    first[2] = 0
    return second.sum(), across.sum(), np.shares_memory(y, y[1:]), y.T.strides, y


def reordered(x):
    y, z = x + 1, x + 2
    np.ascontiguousarray(y.T)[...] = 0
    np.asfortranarray(z.T)[0] = 0
    return y, z


def computed_in_another_order(x):
    made = [x.T * 2, (x.T + x.T).astype("f8"), np.copy(x.T), x.T + x.T.copy(), x.T[::2] - 1]
    made += [(x[:, None].T * x.T[:, :, None]).sum(1), np.where(x.T > 0, x.T, 0).T.T]
    for y in made:
        np.ascontiguousarray(y)[0] = 0
        np.asfortranarray(y)[1] = 1
    return made, [np.asarray(y).ravel("K") for y in made], made[0].T.reshape(-1)


def shuffled_itself(x):
    y = x + 1
    with warnings.catch_warnings(action="ignore"):
        np.random.default_rng(0).shuffle(y)
    return y


@pytest.mark.parametrize(
    "function",
    [
        overlapping,
        reordered,
        computed_in_another_order,
        shuffled_itself,
        shuffled,
        filtered_into,
        solved_in_place,
        written_on_both_sides,
        through_a_flat_view,
        shared_with_asarray,
    ],
)
def test_a_write_to_a_real_array_reaches_its_symbol(function, chunked):
    assert_close(rs.pipeline(function, **chunked)(X), function(X))


def test_a_write_that_depends_on_an_unknown_order_is_refused():
    made = rs.kernel(lambda x: x.T * 2, where="cpu")

    def clear(x):
        np.ascontiguousarray(y := made(x))[0] = 0
        return y

    assert_close(rs.pipeline(clear)(X[:, ::2]), clear(X[:, ::2]))
    with pytest.raises(rs.TraceError, match="whose order in memory is not known"):
        rs.pipeline(clear)(X.T)


def test_a_library_changes_an_argument_only_with_mutates():
    def clear(x):
        np.asarray(x)[0] = 0

    x = X.copy()
    with pytest.raises(rs.TraceError, match='mutates="x"'):
        rs.pipeline(clear)(x)
    assert_same(x, X)
    rs.pipeline(clear, mutates="x")(x)
    assert not x[0].any() and x[1:].all()


def test_real_arrays_that_cannot_share_memory_are_refused(monkeypatch):
    monkeypatch.setattr("residency.trace.exports._SPARE_BYTES", 0)

    def stale(x):
        y = x + 1
        row, everything = np.asarray(y[0]), np.asarray(y)
        everything[0] = 0
        return y * row.sum()

    with pytest.raises(rs.TraceError, match="same memory"):
        rs.pipeline(stale)(X)


def test_work_on_constants_needs_no_break():
    def scaled(x, np=rnp):
        weights = np.linspace(0, 1, 5) ** 2
        return sum(x * float(weight) for weight in weights if weight > 0)[: np.arange(9).sum()]

    assert_close(rs.pipeline(scaled, strict=True)(X), scaled(X))


def test_mutates_and_out_work_across_breaks(tmp_path, chunked):
    def relax(u):
        while u[1:-1].max() > 2:
            u[1:-1] /= 2
        return u * 3

    u, expected = X.copy(), X.copy()
    rs.pipeline(relax, mutates=True, **chunked).run(u, out=tmp_path / "y.npy")
    assert_same(np.load(tmp_path / "y.npy"), relax(expected))
    assert_same(u, expected)


def test_results_may_stay_on_the_device_and_inputs_may_start_there(device):
    options = {"strategy": "streamed", "device": device, "output": "device"}
    there = rs.pipeline(lambda x: x + 0, **options)(X)
    run = rs.pipeline(halve_until_small, **options).run(there)
    assert_same(run.result.get(), halve_until_small(X))
    assert run.crossings.nbytes == 3
    assert_same(there.get(), X)


def test_an_error_at_a_break_cannot_be_swallowed():
    @rs.kernel(split=0, returns=lambda x: x)
    def failing(x):
        raise ValueError("no good")

    def swallowing(x):
        try:
            return float(failing(x).sum())
        except ValueError:
            return 0.0

    with pytest.raises(ValueError, match="no good"):
        rs.pipeline(swallowing)(X)


def test_a_kernel_sees_the_state_of_its_own_stretch():
    settings = {"gain": 1}
    amplify = rs.kernel(lambda x: x * settings["gain"], split=0)

    def stepwise(x):
        for gain in (2, 3):
            settings["gain"] = gain
            x = amplify(x)
            assert x.all()
        return x

    assert_same(rs.pipeline(stepwise)(X), X * 6)


def test_the_function_and_its_impure_kernels_run_once():
    calls = []
    note = rs.kernel(lambda x: calls.append("kernel") or x, pure=False)
    sampled = rs.kernel(lambda x: np.sort(x), split=0)

    def function(x):
        calls.append("first")
        if note(x).any():
            calls.append("second")
        return sampled(x)

    pipeline = rs.pipeline(function)
    for _ in range(2):
        assert_same(pipeline(X), np.sort(X))
    assert calls == ["first", "kernel", "second"] * 2


def test_map_compare_and_verify_take_breaks(device):
    pipeline, items = rs.pipeline(halve_until_small, device=device), [X, X * 1.8, X / 99]
    assert_same(list(pipeline.map(items)), list(map(halve_until_small, items)))
    assert pipeline.compare(X)["streamed"].crossings.uploads == 1
    pipeline.verify(X)


def test_a_cluster_takes_breaks(client, device):
    def function(x):
        y = halve_until_small(x)
        return y[y > y.mean()][: int(x[0, 0])]

    options = {"strategy": "streamed", "device": device, "client": client, "chunk_bytes": 1024}
    run = rs.pipeline(function, **options).run(X)
    assert_same(run.result, function(X))
    assert len(run.breaks) == 4 and len(run.workers) > 1


def test_a_lazy_array_refuses():
    with pytest.raises(rs.TraceError, match="Dask arrays computes nothing yet"):
        rs.pipeline(halve_until_small)(dask.array.from_array(X))


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_on_the_device_or_is_held_on_the_host(fails):
    def function(x):
        kept = halve_until_small(x)
        return kept.sum() if not fails else 1 / 0

    memory, x = open_context("simulated").device.memory, X.copy()
    gc.collect()
    gc.disable()
    try:
        before, alive = memory.used, weakref.ref(x)
        with pytest.raises(ZeroDivisionError) if fails else np.errstate():
            rs.pipeline(function, strategy="streamed", device="simulated")(x)
        del x
        assert memory.used == before and (fails or alive() is None)
    finally:
        gc.enable()


def test_the_turns_of_a_loop_share_a_plan_and_hold_no_more_memory():
    def turns(x, count):
        for _ in range(count):
            x = x + 1
            assert x.all()
        return x

    pipeline = rs.pipeline(turns, strategy="streamed", device="simulated")
    few, many = pipeline.run(X, 5), pipeline.run(X, 200)
    assert many.peak_device_bytes == few.peak_device_bytes
    assert len({id(plan._graph) for plan in many.plan._plans}) < 5
    assert len(str(many).splitlines()) < 50 and len(str(many.plan).splitlines()) < 50


def test_a_loop_over_elements_meets_its_limit(monkeypatch):
    def by_element(x):
        total = 0
        for row in x:
            for value in row:
                total += value
        return total

    def by_row(x):
        for _ in range(300):
            x = x * x[0, 0] / x[0, 0]
        return x

    monkeypatch.setattr(tracer, "MOST_ON_ELEMENTS", 100)
    with pytest.raises(
        rs.TraceError, match=r"100 operations in a row.*test_breaks.py:\d+\).\n.*rs.kernel"
    ):
        rs.pipeline(by_element)(X)
    assert_same(rs.pipeline(by_row)(X), X)
    assert rs.pipeline(rs.kernel(by_element))(X) == X.sum()
    monkeypatch.setattr(tracer, "MOST_OPERATIONS", 500)
    with pytest.raises(rs.TraceError, match="500 operations without a graph break"):
        rs.pipeline(by_row)(X)


def test_a_try_outside_the_function_or_with_no_handler_is_no_break():
    def inverse(x):
        try:
            return np.linalg.inv(x)
        finally:
            x = None

    try:
        assert_close(rs.pipeline(inverse, strict=True)(np.eye(3)), np.eye(3))
    except np.linalg.LinAlgError:
        pytest.fail("It is not singular.")


def test_a_scalars_repr_is_its_values():
    assert rs.pipeline(lambda x: f"{x.max()=}")(X) == f"x.max()={X.max()!r}"


def test_a_comparison_of_whole_arrays_is_a_bool():
    assert rs.pipeline(lambda x: np.allclose(x, x) + np.array_equal(x, x))(X) == 2


def test_a_table_of_symbolic_cells_is_refused():
    with pytest.raises(rs.TraceError, match=r"(?s)DataFrame that holds symbolic.*float\(x\)"):
        rs.pipeline(lambda x: pandas.DataFrame([{"mean": row.mean()} for row in x]))(X)


def test_another_thread_is_refused():
    with ThreadPoolExecutor(2) as pool, pytest.raises(rs.TraceError, match="another thread"):
        rs.pipeline(lambda x: list(pool.map(lambda row: float(row.sum()), x)))(X)
