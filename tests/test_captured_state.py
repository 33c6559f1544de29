"""A kernel sees the state that the plain function would show it, and changes nobody's arrays."""

import collections
import configparser
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.random as numpys_random
import pandas
import pytest
import scipy.linalg
import scipy.stats

import residency as rs
from tests.helpers import assert_close, assert_same, numbers

CONFIG = {"k": 1, "deep": [{"k": 1}]}
TABLE = np.ones(2**12)
HOLDER = types.SimpleNamespace(v=1)
VARIABLE = contextvars.ContextVar("k", default=1)


def from_config():
    return CONFIG["k"]


@dataclasses.dataclass(slots=True)
class Model:
    weights: np.ndarray
    history: collections.deque = dataclasses.field(default_factory=collections.deque)

    @property
    def gain(self):
        return self.weights[-1]

    def apply(self, x):
        return x * self.gain


class Scale:
    k = 1

    def add(self, x):
        return x * self.k

    def __len__(self):
        return self.k


def with_a_default(x):
    if "k" not in CONFIG:
        CONFIG["k"] = 1
    return x * CONFIG["k"]


MODEL, SCALE, LINE = Model(np.ones(3)), Scale(), np.polynomial.Polynomial([1.0])
LARGE, FRAME = dict.fromkeys(range(1000), 1), pandas.DataFrame({"k": [1], "notes": [["a"]]})
(PARSER := configparser.ConfigParser()).read_dict({"s": {"k": "1"}})
#: Each is a kernel's body, and a way to set the factor that it reads.
READERS = {
    "dict": (lambda x: x * CONFIG["k"], lambda k: CONFIG.update(k=k)),
    "helper": (lambda x: x * from_config(), lambda k: CONFIG.update(k=k)),
    "nested": (lambda x: x * CONFIG["deep"][0]["k"], lambda k: CONFIG["deep"][0].update(k=k)),
    "refilled": (lambda x: x * TABLE[-1], lambda k: TABLE.fill(k)),
    "one element": (lambda x: x * TABLE[99], lambda k: np.put(TABLE, 99, k)),
    "method": (lambda x: MODEL.apply(x), lambda k: MODEL.weights.fill(k)),
    "bound method": (MODEL.apply, lambda k: MODEL.weights.fill(k)),
    "partial": (functools.partial(Model.apply, MODEL), lambda k: MODEL.weights.fill(k)),
    "deque": (lambda x: x * MODEL.history[-1], MODEL.history.append),
    "default": (lambda x, given=CONFIG: x * given["k"], lambda k: CONFIG.update(k=k)),
    "getattr": (lambda x: x * getattr(HOLDER, "V".lower()), lambda k: setattr(HOLDER, "v", k)),
    "format": (lambda x: x * int("{0.v}".format(HOLDER)), lambda k: setattr(HOLDER, "v", k)),  # noqa: UP030, UP032
    "polynomial": (lambda x: x * LINE(0), lambda k: LINE.coef.fill(k)),
    "parser": (lambda x: x * PARSER.getint("s", "k"), lambda k: PARSER.set("s", "k", str(k))),
    "default it stores": (with_a_default, lambda k: CONFIG.update(k=k)),
    "method named add": (lambda x: SCALE.add(x), lambda k: setattr(SCALE, "k", k)),
    "operator": (lambda x: x * len(SCALE), lambda k: setattr(SCALE, "k", k)),
    "large dict": (lambda x: x * LARGE[len(LARGE) - 1], lambda k: LARGE.update({999: k})),
    "data frame": (lambda x: x * FRAME["k"].max(), lambda k: FRAME.update({"k": [k]})),
    "context": (lambda x: x * VARIABLE.get(), VARIABLE.set),
    "environment": (
        lambda x: x * int(os.environ["FACTOR"]),
        lambda k: os.environ.update(FACTOR=str(k)),
    ),
}


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_state_that_changes_between_calls_of_a_kernel_is_refused(reader, split, monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    body, set_factor = READERS[reader]
    scale = rs.kernel(body, split=split)

    def sweep(x, factors):
        total = 0
        for factor in factors:
            set_factor(factor)
            total = total + scale(x)
        return total

    pipeline = rs.pipeline(sweep)
    for factors in [(1, 2, 3), (2, 3, 2)]:
        with pytest.raises(rs.TraceError, match=r"changes .* after calling"):
            pipeline(np.ones(4), factors)
    set_factor(5)
    assert_same(pipeline(np.ones(4), [5]), np.full(4, 5.0))


def test_an_array_that_is_refilled_through_another_view_is_noticed():
    base = np.ones((2, 4))
    row = base[1]
    scale = rs.kernel(lambda x: x * row)

    def work(x):
        y = scale(x)
        base.fill(2)
        return y + scale(x)

    with pytest.raises(rs.TraceError, match="changes row after"):
        rs.pipeline(work)(np.ones(4))


def test_a_refilled_device_array_is_noticed(device):
    on_device = rs.pipeline(lambda x: x + 0, device=device, strategy="resident", output="device")
    weights = on_device(np.ones(4))
    scale = rs.kernel(lambda x: x * weights, where="gpu")

    def work(x):
        y = scale(x)
        weights.fill(2)
        return y + scale(x)

    with pytest.raises(rs.TraceError, match="changes weights after"):
        rs.pipeline(work, device=device)(np.ones(4))


def test_logs_counters_and_state_that_no_kernel_reads_may_change(chunked):
    log, counts, settings = [], {"calls": 0}, types.SimpleNamespace(gain=2, step=0)

    @rs.kernel(split=0)
    def scale(x):
        """Each step is the same."""
        log.append("ran")
        counts["calls"] += 1
        return np.sort(x, axis=1) * settings.gain

    def work(x):
        for settings.step in range(3):
            x = scale(x)
            log.append("traced")
            counts["traced"] = counts.get("traced", 0) + 1
        return x

    for _ in range(3):
        x = numbers(9, 4)
        assert_same(rs.pipeline(work, chunk_bytes=48, **chunked)(x), np.sort(x) * 8)


def test_threads_may_share_a_kernel_that_keeps_a_cache():
    cache = {}

    @rs.kernel(split=0)
    def tapered(x):
        if x.shape[1] not in cache:
            cache[x.shape[1]] = np.hanning(x.shape[1])
        return x * cache[x.shape[1]]

    pipeline = rs.pipeline(lambda x: (tapered(x), threading.Event().wait(0.002))[0])
    arrays = [numbers(4, n) for n in range(3, 40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(pipeline, arrays)), list(map(tapered, arrays)))


def test_each_item_of_a_map_sees_the_state_that_its_own_call_set():
    factor = np.ones(1)
    scale = rs.kernel(lambda x: x * factor[0], split=True)

    def work(x, k):
        factor.fill(k)
        return scale(x)

    found = rs.pipeline(work).map((np.ones(2), k % 3) for k in range(9))
    assert [each[0] for each in found] == [0, 1, 2] * 3


@pytest.mark.parametrize("inside", ["pipeline", "kernel"])
def test_what_a_format_string_reads_does_not_go_stale(inside, device):
    settings = type("Settings", (), {"v": 1})()

    def scale(x):
        return x * float("{0.v}".format(settings))  # noqa: UP030, UP032

    body = scale if inside == "pipeline" else rs.kernel(scale, split=True)
    pipeline = rs.pipeline(body, device=device, strategy="resident")
    for settings.v in (1, 1, 1, 1, 2, 3):
        assert_same(pipeline(np.ones(2)), np.full(2, float(settings.v)))


def test_a_kernel_that_reads_a_threads_own_value_is_refused(chunked):
    local = threading.local()
    scale = rs.kernel(lambda x: x * getattr(local, "gain", 1), split=0)
    pipeline = rs.pipeline(scale, chunk_bytes=64, **chunked)
    for _ in range(4):
        assert_same(pipeline(numbers(99)), numbers(99))
    local.gain = 2
    with pytest.raises(rs.TraceError, match=r"reads local\.gain, which belongs to one thread"):
        pipeline(numbers(99))


def test_a_workspace_for_each_thread_is_allowed():
    local = threading.local()

    @rs.kernel(split=0)
    def doubled(x):
        if not hasattr(local, "space"):
            local.space = np.empty(99, "f4")
        return np.multiply(x, 2, out=local.space[: len(x)])

    for _ in range(2):
        assert_same(rs.pipeline(doubled, chunk_bytes=64)(numbers(99)), numbers(99) * 2)


def inverted(x):
    return scipy.linalg.inv(x.T, overwrite_a=True)


def scattered(x):
    np.add.at(x, [0], 100)
    return x.sum(axis=1)


def scattered_if_large(x):
    return scattered(x) if x.max() > 5 else x.sum(axis=1)


def unlocked(x):
    x.setflags(write=True)
    x[:] = 0
    return x.sum(axis=1)


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize(
    ("body", "split"),
    [(inverted, None), (scattered, None), (scattered_if_large, 0), (unlocked, None)],
)
def test_a_kernel_that_ignores_the_read_only_flag_changes_nothing(body, split, writeable):
    original = numbers(6, 6, dtype=float) + 9 * np.eye(6)
    kernel = rs.kernel(body, split=split)
    for work in (kernel, lambda x: kernel(x[:]), lambda x: (y := x + 0, kernel(y))[::-1]):
        x = original.copy()
        x.flags.writeable = writeable
        try:
            result = rs.pipeline(work, strategy="cpu")(x)
        except ValueError as error:  # Newer releases of NumPy and SciPy honour the flag.
            assert "read-only" in str(error) or "WRITEABLE" in str(error)
        else:
            assert_same(result[1] if isinstance(result, tuple) else original, original)
        assert_same(x, original)


def test_a_gpu_body_changes_no_device_array_of_the_callers(device):
    def overwriting(x):
        if rs.xp(x) is not np and x.flags.c_contiguous and getattr(x.flags, "writeable", True):
            x *= 0
        return np.sort(x, axis=-1)

    options = {"device": device, "strategy": "resident"}
    x = rs.pipeline(lambda x: x + 0, output="device", **options)(numbers(6, 6))
    kernel = rs.kernel(overwriting, split=0)
    kept, _, _ = rs.pipeline(lambda x: (y := x + 0, kernel(y), kernel(x.real)), **options)(x)
    assert_same((x.get(), kept), (numbers(6, 6),) * 2)


def in_a_global_buffer():
    buffer = np.empty(2)
    return lambda x: np.multiply(x, 2, out=buffer)


def in_a_cached_buffer():
    cached = functools.cache(lambda like, size: like.empty(size))
    return lambda x: np.multiply(x, 2, out=cached(np, 4)[: len(x)])


def in_a_kept_tuple():
    kept = (np.empty(2),)
    return lambda x: (np.multiply(x, 2, out=kept[0]), kept)[1]


@pytest.mark.parametrize("make", [in_a_global_buffer, in_a_cached_buffer, in_a_kept_tuple])
def test_a_buffer_that_a_kernel_reuses_reaches_no_result(make):
    doubled = rs.kernel(make())
    pipeline = rs.pipeline(doubled)
    first, second = pipeline(np.ones(2)), pipeline(np.full(2, 5.0))
    both = rs.pipeline(lambda x: (doubled(x), doubled(x + 4)))(np.ones(2))
    assert np.ravel([first, second]).tolist() == np.ravel(both).tolist() == [2, 2, 10, 10]


@pytest.mark.parametrize("returned", [True, False])
def test_chunks_do_not_race_for_a_kernels_buffer(returned, chunked):
    buffers = {}

    @rs.kernel(split=0, returns=lambda x: x)
    def doubled(x):
        if (key := (type(x), x.shape)) not in buffers:
            buffers[key] = rs.xp(x).empty_like(x)
        result = np.multiply(x, 2, out=buffers[key])
        threading.Event().wait(0.001)
        return result if returned else result + 0

    x = np.arange(4096.0)
    for _ in range(2):
        assert_close(rs.pipeline(doubled, chunk_bytes=1024, **chunked)(x), x * 2, 0)


OWN = np.random.default_rng(0)


def by_a_variable(x):
    module = np.random
    return x + module.rand()


def by_an_import(x):
    from random import gauss

    return x + gauss(0, 1)


DRAWS = {
    "by a variable": (np.random.seed, by_a_variable),
    "by a default": (np.random.seed, lambda x, module=np.random: x + module.rand()),
    "by a fallback": (np.random.seed, lambda x, g=None: x + (g or numpys_random).rand()),
    "by an import": (random.seed, by_an_import),
    "numpy": (np.random.seed, lambda x: x + np.random.rand()),  # noqa: NPY002
    "by an alias": (np.random.seed, lambda x: x + numpys_random.rand()),  # noqa: NPY002
    "scipy": (np.random.seed, lambda x: x + scipy.stats.norm.rvs()),
    "python": (random.seed, lambda x: x + random.random() + np.random.default_rng(0).random()),
}


@pytest.mark.parametrize("case", DRAWS)
def test_a_global_seed_is_part_of_a_kernels_state(case):
    seed, noisy = DRAWS[case][0], rs.kernel(DRAWS[case][1], pure=False, where="cpu")

    def work(x, seeds):
        for each in seeds:
            seed(each)
            x = noisy(noisy(x))
        return x

    assert_same(rs.pipeline(work)(numbers(3), [1]), work(numbers(3), [1]))
    with pytest.raises(rs.TraceError, match=r"changes .*random's seed after calling"):
        rs.pipeline(work)(numbers(3), [1, 2])


def stateful(case):
    """A function whose result changes from call to call, from a known start."""
    np.random.seed(5)  # noqa: NPY002
    generator, bits, counter, n = np.random.default_rng(3), np.random.PCG64(1), itertools.count(), 0
    queue, law = [1, 5, 9, 14] * 9, scipy.stats.norm()

    def rebinding():
        nonlocal n
        n += 1
        return n

    return {
        "global": lambda: np.random.rand(),  # noqa: NPY002
        "alias": lambda: numpys_random.rand(),  # noqa: NPY002
        "default": lambda module=np.random: module.rand(),
        "generator": lambda: generator.normal(),
        "bits": lambda: np.random.Generator(bits).normal(),
        "scipy": lambda: scipy.stats.norm.rvs(),
        "frozen": lambda: law.rvs(),
        "iterator": lambda: next(counter),
        "list": lambda: queue.pop(),
        "variable": rebinding,
    }[case]


STATEFUL = "global alias default generator bits scipy frozen iterator list variable".split()


@pytest.mark.parametrize("options", [{}, {"split": False}, {"split": 0, "returns": lambda x: x}])
@pytest.mark.parametrize("case", STATEFUL)
def test_calls_of_a_kernel_with_state_keep_their_order(case, options, chunked):
    def results(wrapped):
        step = stateful(case)
        k = rs.kernel(lambda x: x + float(step()), **options)
        work = wrapped(lambda x: (k(x - x.mean() * 2), k(x * 3), k(x), k(x)))
        return work(numbers(1, 8)), work(numbers(1, 8))

    assert_close(results(lambda work: rs.pipeline(work, **chunked)), results(lambda work: work))


@pytest.mark.parametrize("case", STATEFUL)
def test_a_kernel_with_state_is_refused_when_it_is_sampled(case):
    step = stateful(case)
    with pytest.raises(rs.KernelError, match=r"(?s)two results for one sample.*pure=False"):
        rs.pipeline(rs.kernel(lambda x: x + step(), split=0))(numbers(3))


def test_a_kernel_that_sets_the_global_seed_runs_once_and_in_its_turn():
    @rs.kernel(split=0, where="cpu")
    def reseeded(x):
        np.random.seed(1)  # noqa: NPY002
        return x + np.random.rand(x.shape[1])  # noqa: NPY002

    noisy, found = rs.kernel(lambda x: x + np.random.rand(), where="cpu"), []  # noqa: NPY002

    def work(x):
        return noisy(x * 2 + 1), reseeded(x), noisy(x)

    for each in (work, rs.pipeline(work, chunk_bytes=256)):
        np.random.seed(5)  # noqa: NPY002
        found.append(each(numbers(40, 8)))
    assert_same(*found)


def test_each_item_of_a_map_draws_anew():
    def work(x):
        return x + np.random.rand()  # noqa: NPY002

    found = []
    for each in (functools.partial(map, work), rs.pipeline(work).map):
        np.random.seed(5)  # noqa: NPY002
        found.append(list(each([numbers(3)] * 9)))
    assert_same(*found)


def test_an_iterator_that_the_function_shares_with_a_kernel_is_refused():
    for source in (itertools.count(), iter(range(9)), (n for n in range(9))):
        k = rs.kernel(lambda x, source=source: x + next(source))
        with pytest.raises(rs.TraceError, match="after calling"):
            rs.pipeline(lambda x, k=k, source=source: (k(x), x + next(source)))(numbers(3))


def test_a_generator_inside_a_librarys_object_does_not_keep_a_kernel_whole():
    law = scipy.stats.norm(scale=2)
    law.random_state = np.random.default_rng(0)
    pipeline = rs.pipeline(rs.kernel(lambda x: law.cdf(x), split=0, where="cpu"), chunk_bytes=256)
    run = pipeline.run(numbers(40, 8))
    assert_same(run.result, law.cdf(numbers(40, 8)))
    assert run.plan._schedule.stages[0].count > 1


@pytest.mark.parametrize(
    "draw",
    [DRAWS["python"][1], lambda x: x + np.float32(OWN.random()), lambda x: scipy.stats.norm.cdf(x)],
)
def test_a_generator_that_a_kernel_does_not_use_may_change(draw):
    noisy = rs.kernel(draw, pure=False, where="cpu")
    found = rs.pipeline(lambda x: noisy(x) * np.ceil(np.random.rand()))(np.zeros(3))  # noqa: NPY002
    assert 0 < found.min() == found.max() < 2
