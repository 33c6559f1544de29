"""`map` gives what a loop of calls gives, in few transfers."""

import collections
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import residency as rs
from residency.api import batches, mapping
from residency.api.shared_inputs import SharedInputs
from residency.cli.demo import chain5
from residency.core.buffer_cache import BufferCache
from tests.helpers import (
    add_one,
    along_columns,
    along_rows,
    assert_close,
    assert_same,
    negate_on_cpu,
    notes,
    numbers,
)

shift = rs.kernel(lambda x: np.roll(x, 1))
smooth = rs.kernel(lambda x: x + np.roll(x, 1, axis=0), split=0, halo=1, periodic=True)
weigh = rs.kernel(lambda x, w: np.cumsum(x * w, axis=1), split=0)
total = rs.kernel(lambda x: x.sum(axis=0), split=0, reduce=np.add)
above = rs.kernel(lambda x: x[x > 4], split=0, returns=lambda x: rs.Spec((None,), x.dtype))
WEIGHTS = numbers(4, 5, seed=99)


def in_place(x):
    mean = x.max()
    mean += 0.5
    x += mean
    return x


BATCHED = {
    "kernels": chain5.__wrapped__,
    "statistics": lambda x: (x - x.mean(), x.var(0)),
    "positions": lambda x: {"all": x.argmax(), "rows": (x * 2).argmin(axis=-1), "plain": "text"},
    "indices": lambda x: (x[1:, ::-2].T, x[0] + x[:, :1], x[2, 3], x[None, ..., 0]),
    "axes": lambda x: along_columns(along_rows(x)),
    "constant": lambda x: (weigh(x, WEIGHTS), x @ WEIGHTS.T, add_one(WEIGHTS), x[0] @ WEIGHTS.T),
    "halo": lambda x: total(smooth(x)),
    "uncut": lambda x: shift(x) + 1,
    "both sides": lambda x: add_one(negate_on_cpu(x + 1)),
    "in place": lambda x: in_place(x + 0),
    "histogram": lambda x: np.histogram(x, 3),
    "itself": lambda x: (x, x),
}


def some(count, *shape):
    return [numbers(*shape, seed=seed) for seed in range(count)]


@pytest.fixture
def no_stacks(monkeypatch):
    monkeypatch.setattr(mapping, "_LARGEST_STACKED", 0)


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_gives_each_item_its_own_result(name, chunked):
    items, function = some(9, 4, 5), BATCHED[name]
    results = rs.pipeline(function, **chunked, chunk_bytes=320).map(items)
    plain = list(map(function, items))
    found = list(results)
    if name == "positions":
        assert {each.pop("plain") for each in (*found, *plain)} == {"text"}
    assert_close(found, plain)
    assert all(crossing.copies <= 3 for crossing in results.crossings)


@pytest.mark.parametrize(
    "function", [above, rs.kernel(lambda x: x[:2]), rs.kernel(lambda x: float(x.sum()))]
)
def test_results_that_cannot_be_stacked(function, chunked):
    items = some(5, 6)
    assert_same(list(rs.pipeline(function, **chunked).map(items)), list(map(function, items)))


def test_many_small_items_take_few_copies_and_share_no_memory(device):
    items = some(3000, 16)
    results = rs.pipeline(add_one, strategy="streamed", device=device).map(items)
    found = list(results)
    assert_same(found, [x + 1 for x in items])
    assert results.crossings.copies == 2 and all(x.flags.owndata for x in found)


def test_mixed_items_keep_their_order(chunked):
    items = [(numbers(n % 3, seed=n).astype("if"[n % 2]), n // 8) for n in range(16)]
    found = rs.pipeline(lambda x, k: x * k, **chunked).map(iter(items))
    assert_same(list(found), [x * k for x, k in items])
    assert list(rs.pipeline(add_one).map([])) == []


def test_a_tuple_is_one_argument_where_there_is_no_room_for_more():
    pairs = [(x, 2 * x) for x in some(3, 4)]
    found = rs.pipeline(lambda pair, k: pair[1] - pair[0] + k).map(pairs, 1)
    assert_same(list(found), [x + 1 for x, _ in pairs])


@pytest.mark.parametrize("stacks", [True, False])
@pytest.mark.parametrize("how", ["argument", "closure", "in each item"])
def test_shared_arrays_go_up_once(how, stacks, device, monkeypatch, request):
    stacks or request.getfixturevalue("no_stacks")
    monkeypatch.setattr(batches, "_WINDOW_ITEMS", 3)
    items = some(10, 4, 5)
    pipeline = rs.pipeline(lambda x, w=None: x * (WEIGHTS if w is None else w))
    pipeline = pipeline.options(strategy="streamed", device=device)
    results = {
        "argument": lambda: pipeline.map(items, w=WEIGHTS),
        "closure": lambda: pipeline.map(items),
        "in each item": lambda: pipeline.map((x, WEIGHTS) for x in items),
    }[how]()
    assert_same(list(results), [x * WEIGHTS for x in items])
    assert results.crossings.bytes_up == 11 * WEIGHTS.nbytes


@pytest.mark.parametrize("stacks", [True, False])
def test_a_generator_may_refill_its_buffers(stacks, chunked, request):
    stacks or request.getfixturevalue("no_stacks")

    def refilled():
        x, gain = np.empty(5), np.empty(5)
        seen = np.frombuffer(memoryview(x).toreadonly())
        for n in range(12):
            x[:], gain[:] = n, n // 4
            yield seen, gain

    found = rs.pipeline(lambda x, gain: x * gain, **chunked).map(refilled())
    assert_same(list(found), [np.full(5, float(n * (n // 4))) for n in range(12)])


def test_an_endless_generator_is_read_only_a_little_ahead():
    drawn = itertools.count()
    results = rs.pipeline(add_one).map(np.full(2**18, n, "f4") for n in drawn)
    assert [x[0] for x in itertools.islice(results, 40)] == list(range(1, 41))
    results.close()
    assert next(drawn) <= 40 + 2 * 16


@pytest.mark.parametrize("stacks", [True, False])
def test_an_error_comes_in_its_items_turn(stacks, chunked, request):
    stacks or request.getfixturevalue("no_stacks")

    @rs.kernel(returns=lambda x: x)
    def picky(x):
        if float(x[0]) == 3:
            raise LookupError("three")
        return x + 1

    results = rs.pipeline(picky, **chunked).map(np.full(2, n) for n in range(6))
    assert [next(results)[0] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(LookupError) as caught:
        next(results)
    assert "item 3" in notes(caught.value) and "picky" in notes(caught.value)


def test_results_before_a_failing_generator_or_a_bad_item_are_not_lost():
    def failing():
        yield from some(3, 2)
        raise OSError("the disk")

    masked = [*some(3, 2), np.ma.masked_array([1.0], [True])]
    for items, error in ((failing(), OSError), (masked, rs.InputError)):
        found = []
        with pytest.raises(error):
            found.extend(rs.pipeline(add_one).map(items))
        assert_same(found, [x + 1 for x in some(3, 2)])


def test_impure_work_is_done_once_for_each_item_in_order(chunked):
    counter = itertools.count()
    stamp = rs.kernel(lambda x: x + next(counter), pure=False)
    assert [x[0] for x in rs.pipeline(stamp, **chunked).map([np.zeros(1)] * 7)] == list(range(7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rng: x + rng.random(),
        lambda x, rng: x + rng.random(2),
        lambda x, rng: x[::-1] if rng.random() < 0.5 else x + 0,
    ],
)
def test_a_function_that_draws_numbers_draws_once_for_each_item(function, chunked):
    items, (ours, theirs) = some(40, 2), (np.random.default_rng(1) for _ in range(2))
    found = rs.pipeline(function, **chunked).map(items, ours)
    assert_same(list(found), [function(x, theirs) for x in items])


def test_a_function_with_effects_is_still_batched(device):
    log = []
    pipeline = rs.pipeline(lambda x: (log.append(1), x + 1)[1], strategy="streamed", device=device)
    results = pipeline.map(some(50, 2))
    assert_same(list(results), [x + 1 for x in some(50, 2)])
    assert len(log) == 50 and results.crossings.copies == 2


def test_items_in_other_containers_are_of_another_kind():
    forward, backward = (collections.namedtuple("Pair", names) for names in ("x y", "y x"))
    a, b = some(2, 3)
    found = rs.pipeline(lambda d: d.x - d.y).map([forward(a, b), forward(a, b), backward(a, b)])
    assert_same(list(found), [a - b, a - b, b - a])


def test_small_items_with_large_results_take_bounded_memory():
    results = rs.pipeline(lambda s, grid: grid * s[0], strategy="cpu").map(
        some(1000, 2), numbers(256, 256)
    )
    tracemalloc.start()
    try:
        next(results)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
        results.close()


def test_shared_arrays_make_way_under_a_limit():
    uncut = rs.kernel(lambda x: np.roll(x, 1), returns=lambda x: x)
    options = {"strategy": "streamed", "device": "simulated", "memory_limit": "340KiB"}
    items, w = [x.astype("f8") for x in some(3, 128, 128)], np.ones((128, 128))
    found = rs.pipeline(lambda x, w: uncut(x + w), **options).map(items, w)
    assert_same(list(found), [np.roll(x + w, 1) for x in items])


def test_closing_stops_a_batch_under_way(monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_ITEMS", 200)
    later = []

    @rs.kernel
    def slow(x):
        if x[0] >= 200:
            later.append(threading.Event().wait(0.05))
        return x + 1

    results = rs.pipeline(slow, strategy="cpu").map([np.full(1, n) for n in range(400)])
    assert next(results)[0] == 1
    results.close()
    assert len(later) < 200


def test_items_and_results_on_the_device(device):
    pipeline = rs.pipeline(add_one, strategy="streamed", device=device, output="device")
    again = pipeline.map(pipeline.map(some(5, 3)))
    assert_same([x.get() for x in again], [x + 2 for x in some(5, 3)])
    assert again.crossings.count == 0


SCALED = rs.kernel(lambda x, gain=1, offset=0: x * gain + offset, split=True)
BANK = numbers(5, 50)
BANK.flags.writeable = False


def set_gain(state, gain):
    state["gain"] = gain


def stateful(kind):
    """A function whose items each need a trace of their own, with its state."""
    turns, state, phase, log = itertools.count(), {"gain": 0}, np.zeros(1, "f4"), []
    reads = rs.kernel(lambda x: x * state["gain"], split=True)
    notes_down = rs.kernel(lambda x: set_gain(state, float(x.sum())) or x, pure=False)
    return {
        "keys": lambda x: {f"frame{next(turns)}": x + 1},
        "keywords": lambda x: SCALED(x, **{("gain", "offset")[next(turns) % 2]: 3}),
        "options": lambda x: x.var(ddof=next(turns) % 2),
        "views": lambda x: x + BANK[:, next(turns)],
        "in place": lambda x: x + np.add(phase, 1, out=phase),
        "late": lambda x: x + int(np.add(phase, 1, out=phase)[0] > 4),
        "appending": lambda x, log=log: log.append(0) or x + len(log) // 4,
        "setting": lambda x: set_gain(state, next(turns)) or reads(x),
        "impure": lambda x: notes_down(x) - state["gain"],
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["keys", "keywords", "options", "views", "in place", "late", "appending", "setting", "impure"],
)
def test_a_function_with_state_gives_what_a_loop_does(kind, chunked):
    items, looped = some(8, 5), rs.pipeline(stateful(kind), **chunked)
    assert_close(list(rs.pipeline(stateful(kind), **chunked).map(items)), list(map(looped, items)))


def test_an_effect_on_a_further_argument_happens_for_each_item():
    log = []
    list(rs.pipeline(lambda x, log: log.append(0) or x + 1).map(some(6, 2), log))
    assert len(log) == 6


def test_reused_buffers_are_read_in_time():
    class Frames(list):
        def __iter__(self):
            for n in range(4):
                frame[:] = n
                yield frame

    frame, workspace = np.empty(2), np.empty(2)
    summed = rs.kernel(lambda x: np.cumsum(x, out=workspace), where="cpu")
    found = rs.pipeline(lambda x: summed(x) + 0).map(Frames())
    assert_same(list(found), [np.array([n, 2.0 * n]) for n in range(4)])


def test_an_error_that_would_not_recur_is_still_raised():
    divisors = iter([1, 0, 1, 1])
    results = rs.pipeline(lambda x: x * (1 / next(divisors))).map(some(3, 2))
    next(results)
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("tag", ["plain", object()], ids=["plain", "opaque"])
def test_an_impure_kernel_runs_once_when_memory_runs_out(tag):
    calls = []
    counted = rs.kernel(lambda x: calls.append(0) or x, pure=False, where="cpu")
    greedy = rs.kernel(lambda x: x + rs.xp(x).ones(2**20).sum(), split=False)
    options = {"device": "simulated", "strategy": "resident", "memory_limit": "1MiB"}
    with pytest.raises(rs.OutOfMemoryError):
        list(rs.pipeline(lambda x, tag: greedy(counted(x)), **options).map([(numbers(4), tag)]))
    assert len(calls) == 1


def test_results_on_the_device_have_their_own_storage(context):
    pipeline = rs.pipeline(add_one, strategy="streamed", device=context, output="device")
    found = list(pipeline.map(some(6, 4)))
    assert len(set(map(context.device.storage, found))) == 6


def test_a_shared_array_on_the_device_is_never_taken_for_its_successor():
    """Two items overlap. Only the first, which had the earlier array, finds room to keep it."""
    pipeline = rs.pipeline(lambda x, weights: x * weights, device="simulated")
    inputs = SharedInputs(pipeline._options)

    def attached(weights):
        call = pipeline._call("map", (numbers(4), weights), {})
        trace = call.trace(fresh=True)
        return inputs.attached(call, trace, trace.inputs[1:]), trace

    earlier, later, left = numbers(4), numbers(4) + 1, BufferCache()
    (first, trace), (second, _) = attached(earlier), attached(later)
    left.whole[trace.inputs[1].id] = earlier.copy()
    first.keep(left)
    second.keep(BufferCache())
    assert_same(list(attached(earlier)[1].on_device.values()), [earlier])
    assert not attached(later)[1].on_device
