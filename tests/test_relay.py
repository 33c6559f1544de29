"""The relay's C code against a stand-in for the driver, how it is loaded, and its use in runs."""

import ctypes
import gc
import importlib.util
import itertools
import logging
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import residency as rs
from residency.devices import relay
from residency.devices.protocol import Tally
from residency.runtime.device_context import DeviceContext
from residency.runtime.relaying import Relaying
from residency.runtime.stopwatch import Stopwatch
from tests.helpers import RELAYED, ROOT, add_one, assert_same, check, numbers, python

needs_cc = pytest.mark.skipif(
    not (shutil.which("cc") and relay.built()), reason="needs a C compiler, and the relay built"
)
both_ways = pytest.mark.parametrize("direction", ["up", "down"])
BURST = 64


class Event:
    def __init__(self, is_held=0, status=0):
        self.fields = np.array([0, is_held, status, 0], np.uintp)
        self.ptr = self.fields.ctypes.data


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    built, source = tmp_path_factory.mktemp("driver") / "driver.so", ROOT / "tests/slow_driver.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", "-o", built, source], check=True)
    return ctypes.CDLL(str(built))


def opened(driver, direction, threads=3):
    events = [Event() for _ in range(threads * relay.SLOTS * relay.EVENTS)]
    handles = relay.Handles(driver, None, SimpleNamespace(ptr=None), events)
    slots = np.empty(threads * relay.SLOTS * BURST, np.uint8)
    return relay.CudaRelay(direction, slots, threads, handles)


def started(carrier, target, source, after=None, tally=None):
    device, host = (target, source) if carrier._direction == "up" else (source, target)
    on_device = SimpleNamespace(data=SimpleNamespace(ptr=device.ctypes.data))
    return carrier.start(on_device, host, tally or Tally("", ""), after or Event(), timed=True)


def noise(nbytes):
    return np.random.default_rng(0).integers(1, 256, nbytes, np.uint8)


@needs_cc
@both_ways
@pytest.mark.parametrize("threads", [1, 5])
def test_each_piece_is_whole_once_waited_for_and_touches_nothing_else(driver, direction, threads):
    carrier, source, tally = opened(driver, direction, threads), noise(200_000), Tally("", "")
    target, expected = np.zeros_like(source), np.zeros_like(source)
    edges = np.cumsum(np.random.default_rng(1).choice([1, 3, 63, 64, 65, 700], 1000))
    parts = [slice(*pair) for pair in edges.reshape(-1, 2)]
    passages = [started(carrier, target[part], source[part], tally=tally) for part in parts]
    for part, passage in zip(parts, passages, strict=True):
        passage.wait()
        passage.check()
        assert_same(target[part], source[part])
        expected[part] = source[part]
    assert_same(target, expected)
    assert tally == Tally("", "", direction, np.count_nonzero(expected), len(parts))


@needs_cc
@both_ways
def test_a_piece_waits_for_its_event_and_holds_up_no_earlier_one(driver, direction):
    carrier, source, computed = opened(driver, direction), noise(5000), Event(is_held=1)
    early, late, later = np.zeros((3, 5000), np.uint8)
    first = started(carrier, early, source)
    rest = [started(carrier, late, source, computed), started(carrier, later, source)]
    first.wait()
    time.sleep(0.02)
    seen, source[:] = (early.copy(), late.copy()), 7
    computed.fields[1] = 0
    for passage in rest:
        passage.wait()
    assert_same(seen[0], noise(5000))
    assert not seen[1].any() and (late == 7).all() and (later == 7).all()


@needs_cc
@both_ways
@pytest.mark.parametrize("fault", ["copy", "event"])
def test_a_failure_is_raised_and_the_next_piece_is_unharmed(driver, direction, fault):
    carrier, source, target = opened(driver, direction), noise(5000), np.zeros(5000, np.uint8)
    if fault == "copy":
        ctypes.c_long.in_dll(driver, "until_failure").value = 20
    failed = started(carrier, target, source, Event(status=700 * (fault == "event")))
    failed.wait()
    with pytest.raises(rs.DeviceError, match="error 700"):
        failed.check()
    again = started(carrier, target, source)
    again.wait()
    again.check()
    assert_same(target, source)


@needs_cc
def test_the_time_on_the_link_is_scaled_up_from_the_timed_bursts(driver):
    origin, source = SimpleNamespace(issued=time.monotonic()), noise(401 * BURST)
    source = source[-source.ctypes.data % BURST :][: 400 * BURST]
    passage = started(opened(driver, "up", 5), target := np.empty_like(source), source)
    passage.wait()
    start, stop, on_link = passage.copy_times(origin)
    assert 0 <= start < stop <= time.monotonic() - origin.issued
    assert on_link == pytest.approx(400e-12, rel=1e-3, abs=0)
    assert_same(target, source)


@needs_cc
def test_its_threads_end_with_it(driver):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    carrier = opened(driver, "up", 4)
    own = threads() - before
    del carrier
    deadline = time.monotonic() + 10  # The system lists a thread for a moment after its end.
    while own & threads() and time.monotonic() < deadline:
        time.sleep(0.001)
    assert len(own) == 4 and not own & threads()


@needs_cc
def test_nothing_is_compiled_into_the_cache_folder_or_loaded_from_it(tmp_path):
    (planted := tmp_path / "residency" / "relay-0-0.so").parent.mkdir()
    shutil.copy(relay.built()._name, planted)
    code = "from residency.devices.relay import built; print(built()._name)"
    loaded = python("-c", code, XDG_CACHE_HOME=str(tmp_path), CC="false").strip()
    assert Path(loaded).parent == ROOT / "residency" / "devices"
    assert list(planted.parent.iterdir()) == [planted]


def test_without_the_extension_there_is_a_note_and_no_relay(monkeypatch, caplog):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with caplog.at_level(logging.INFO, "residency"):
        assert relay.built.__wrapped__() is None
    assert "Install a C compiler" in caplog.text


def streamed(context, **options):
    return {"strategy": "streamed", "device": context, "chunk_bytes": 2048, **options}


def test_plain_memory_is_relayed_and_the_rest_is_staged(hardware):
    context, x = DeviceContext(hardware, replace(RELAYED, pool_bytes=0)), numbers(40, 64)
    run = check(add_one, x, **streamed(context))
    assert all(context._relays.get(way) for way in ("up", "down")) and not context._staging
    assert run.crossings == run.plan.crossings
    out = np.empty_like(x)
    rs.pipeline(add_one, **streamed(context)).run(x, out=out)
    assert_same(out, x + 1)
    assert not context._staging
    for view in (x[:, ::2], x.astype(">f4")):
        context.release()
        check(add_one, view, **streamed(context))
        assert set(context._staging) == {"up"} and "up" not in context._relays


def test_a_stopped_run_has_few_pieces_left_to_wait_for(hardware, monkeypatch):
    start, pending = Relaying.start, []

    def counting(self, *piece):
        start(self, *piece)
        pending.append(len(self._pending))

    monkeypatch.setattr(Relaying, "start", counting)
    check(add_one, numbers(100, 64), strategy="resident", device=DeviceContext(hardware, RELAYED))
    assert len(pending) == 100 and max(pending) == 32


def test_uncut_inputs_have_arrived_before_pinned_chunks_fill_the_link(hardware, monkeypatch):
    context, order = DeviceContext(hardware, replace(RELAYED, smallest_pooled=0)), []
    x = context.results.empty(rs.Spec((40, 64), "f4"))
    x[...] = numbers(40, 64)

    def noting(kind, method, word):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *args: (original(*args), order.append(word)))

    noting(Stopwatch, "upload", "chunk")
    noting(Relaying, "_account", "weights")
    check(lambda x, weights: x * weights, x, numbers(64), **streamed(context))
    assert order == ["weights", *["chunk"] * 40]


@pytest.mark.parametrize("failing", [0, 20, 39])
def test_after_a_failed_copy_no_row_of_out_is_said_to_be_complete(hardware, failing, monkeypatch):
    context, x = DeviceContext(hardware, RELAYED), numbers(40, 64)
    carrier, turns = context.relay("down"), itertools.count()
    start = carrier.start

    def fail():
        raise rs.DeviceError("A copy failed.")

    def faulty(*piece, **how):
        passage = start(*piece, **how)
        return SimpleNamespace(wait=passage.wait, check=fail) if next(turns) == failing else passage

    monkeypatch.setattr(carrier, "start", faulty)
    with pytest.raises(rs.DeviceError, match="A copy failed") as raised:
        rs.pipeline(add_one, **streamed(context)).run(x, out=np.empty_like(x))
    assert "had begun, and no part of it is known to be complete" in raised.value.__notes__[-1]


def test_any_signal_that_raises_waits_for_the_pieces_under_way(hardware, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    def interrupted(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        wait(self)
        waited.append(self._direction)

    wait, waited, context = (
        Relaying.wait,
        [],
        DeviceContext(hardware, replace(RELAYED, pool_bytes=0)),
    )
    monkeypatch.setattr(Relaying, "wait", lambda self: (wait if waited else interrupted)(self))
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            rs.pipeline(lambda x: x + 1, **streamed(context))(numbers(40, 64))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert waited == ["up"]
    check(add_one, numbers(40, 64), **streamed(context))


def test_helpers_do_it_all_on_a_machine_without_a_relay(hardware, monkeypatch):
    monkeypatch.setattr(hardware, "relay", lambda *setting: None)
    context = DeviceContext(hardware, replace(RELAYED, pool_bytes=0))
    check(add_one, numbers(40, 64), **streamed(context))
    assert set(context._staging) == {"up", "down"}


def test_an_audited_run_is_not_relayed(hardware):
    if not hardware.gpu.modelled:
        pytest.importorskip("cupti")
    context = DeviceContext(hardware, RELAYED)
    run = check(add_one, numbers(40, 64), **streamed(context, audit=True))
    assert len(run.audit.copies) == run.crossings.copies and not context._relays


def test_relayed_pieces_are_in_the_profile(hardware):
    context, x = DeviceContext(hardware, replace(RELAYED, pool_bytes=0)), numbers(40, 64)
    run = check(add_one, x, **streamed(context))
    for activity in ("copy-in", "copy-out"):
        spans = [span for span in run.profile.spans if span.activity == activity]
        assert sum(span.nbytes for span in spans) == x.nbytes
        assert all(0 <= span.start <= span.stop <= run.seconds + 1e-9 for span in spans)
    assert run.profile.copy_in > 0 and run.profile.copy_out > 0


@pytest.mark.gpu
@needs_cc
def test_large_relayed_results_are_right_behind_a_slow_kernel():
    import cupy as cp

    spin = cp.RawKernel(
        'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() < t + 4000000;); }',
        "spin",
    )

    @rs.kernel(split=True, where="gpu")
    def slow(x):
        spin((1,), (1,), ())
        return x + 1

    x = np.arange(2**25 + 12_345, dtype=np.int32)[3:]
    pipeline, kept = rs.pipeline(slow, strategy="streamed", device="cuda", chunk_bytes="5MiB"), []
    for step in range(5):  # From the third on, results are not pinned.
        kept.append(pipeline(x + step))
    for step, result in enumerate(kept):
        assert_same(result, x + step + 1)
    del kept, result
    gc.collect()
    rs.release_memory()
