"""However a run ends, nothing is left running or held, and the next call works."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import residency as rs
from tests.helpers import add_one, assert_same, check, double, negate_on_cpu, notes, numbers, python

X = np.arange(4000, dtype=np.float32)


pytestmark = pytest.mark.usefixtures("ctrl_c_raises")


@pytest.fixture(params=["cpu", "streamed"])
def options(request, context):
    return {"strategy": request.param, "device": context, "chunk_bytes": 400}


def tripwire(at, action):
    """A kernel that does `action` on the chunk that starts at `at`, and a list of its calls."""
    calls = []

    @rs.kernel(split=True, returns=lambda x: x)
    def wire(x):
        calls.append(float(x[0]))
        if float(x[0]) == at:
            action()
        return x + 1

    return wire, calls


def fail(error):
    raise error


@pytest.mark.parametrize("at", [0, 700, 3900])
def test_an_exception_keeps_its_type_and_names_the_kernel_and_chunk(at, options):
    wire, calls = tripwire(at, lambda: fail(ZeroDivisionError("mine")))
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        rs.pipeline(lambda x: double(wire(x)), **options)(X)
    assert "kernel wire (test_failures.py:" in notes(caught.value)
    assert f"chunk {at}:{at + 100} along axis 0" in notes(caught.value)
    assert calls.count(at) == 1
    check(lambda x: double(add_one(x)), X, **options)


@pytest.mark.parametrize("lands_on", [threading.main_thread, threading.current_thread])
def test_ctrl_c_stops_the_run_before_it_returns(lands_on, options):
    def press_and_linger():
        signal.pthread_kill(lands_on().ident, signal.SIGINT)
        time.sleep(0.3)
        lingered.append(True)

    lingered = []
    wire, calls = tripwire(700, press_and_linger)
    slow = rs.kernel(lambda x: time.sleep(0.002) or x, split=True)
    with pytest.raises(KeyboardInterrupt):
        rs.pipeline(lambda x: slow(wire(x)), **options)(np.arange(400_000, dtype=np.float32))
    assert lingered and len(calls) < 2000
    check(lambda x: double(add_one(x)), X, **options)


def test_a_second_ctrl_c_still_waits(options):
    def press_twice():
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
        lingered.append(True)

    lingered = []
    with pytest.raises(KeyboardInterrupt):
        rs.pipeline(tripwire(700, press_twice)[0], **options)(X)
    assert lingered
    check(add_one, X, **options)


def test_a_failure_on_one_side_waits_for_the_other(context):
    started, finished = threading.Event(), []

    @rs.kernel(where="cpu", returns=lambda x: x)
    def slow(x):
        started.set()
        time.sleep(0.2)
        finished.append(True)
        return x

    wire, _ = tripwire(700, lambda: started.wait(10) and fail(KeyError("mine")))
    with pytest.raises(KeyError):
        rs.pipeline(
            lambda x: (slow(x), wire(x)), strategy="streamed", device=context, chunk_bytes=400
        )(X)
    assert finished


def test_a_failed_run_holds_no_device_memory(context, device, request):
    def held():
        if device == "cuda":
            return pytest.importorskip("cupy").get_default_memory_pool().used_bytes()
        return context.device.memory.used

    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = held()
    wire, _ = tripwire(701, lambda: {}["mine"])
    uncut = rs.kernel(lambda x: x + 1)
    options = {"strategy": "streamed", "device": context, "chunk_bytes": 400}
    for _ in range(3):
        with pytest.raises(KeyError):
            rs.pipeline(lambda x: wire(uncut(x)), **options)(X)
    assert held() == before
    context.release()
    assert context.results.nbytes == 0


@pytest.mark.parametrize("strategy", ["cpu", "streamed"])
def test_ctrl_c_at_any_moment_leaves_the_next_call_working(strategy, device):
    code = f"""if True:
        import signal, numpy as np, residency as rs
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        p = rs.pipeline(lambda x: x + 1, strategy={strategy!r}, device={device!r}, chunk_bytes=400)
        x, interrupted = np.arange(100.0), 0
        p(x)
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-3, 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(1000):
                    p(x)
            except KeyboardInterrupt:
                interrupted += 1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert p.run(x).plan.strategy == {strategy!r}
        assert (ThreadPoolExecutor().submit(p, x).result() == x + 1).all()
        print(interrupted)
    """
    assert int(python("-c", code)) > 290  # Python drops one that lands in a finalizer.


def test_a_handler_that_does_not_raise_leaves_the_run_alone(options):
    presses = []
    signal.signal(signal.SIGINT, lambda *_: presses.append(True))
    wire, _ = tripwire(700, lambda: os.kill(os.getpid(), signal.SIGINT))
    assert_same(rs.pipeline(wire, **options)(X), X + 1)
    assert presses == [True]


def test_the_callers_errstate_reaches_every_thread():
    pipeline = rs.pipeline(lambda x: 1 / x, strategy="cpu", chunk_bytes=400)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        pipeline(X)


def test_runs_from_many_threads_keep_their_own_results_and_counts(context):
    def work(x):
        return double(negate_on_cpu(add_one(x)))

    def one(seed):
        x = numbers(1000 + seed, seed=seed)
        run = check(work, x, strategy="streamed", device=context, chunk_bytes=400)
        return run.crossings.bytes_up == 2 * x.nbytes

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(one, range(24)))


def test_a_slow_kernel_does_not_lose_its_chunk_in_a_ring_of_two(context):
    @rs.kernel(split=0)
    def slow(x):
        for _ in range(30):
            x = np.sort(x, axis=1)
        return x

    x = np.repeat(np.arange(24, dtype=np.float32), 512).reshape(24, 512)
    assert_same(rs.pipeline(slow, strategy="streamed", device=context, chunk_bytes=1)(x), x)


def test_a_kernel_that_returns_a_view_of_its_chunk(context):
    view = rs.kernel(lambda x: x, split=True)
    check(view, X, strategy="streamed", device=context, chunk_bytes=400)


def test_a_forked_child_has_its_own_results_and_threads(device):
    code = f"""if True:
        import os, warnings, numpy as np, residency as rs
        warnings.simplefilter("ignore")
        p = rs.pipeline(lambda x: x + 1, strategy="streamed", device={device!r})
        on_cpu = p.options(strategy="cpu")
        x = np.zeros(2**22, "f4")
        result, _ = p(x), on_cpu(x)
        ready, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(ready, 1)
            right = (result == 1).all() and (on_cpu(x) == 1).all()
            del result
            os._exit(0 if right else 1)
        del result
        assert (p(x + 5) == 6).all()
        os.write(go, b"!")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python("-c", code).strip() == "0"


def test_a_kernels_error_is_not_blamed_on_a_librarys_function_beside_it(device):
    faults = [ZeroDivisionError()]

    @rs.kernel(split=0, returns=lambda x: x)
    def fails_once(x):
        if faults:
            raise faults.pop()
        return x

    pipeline = rs.pipeline(lambda x: np.sinc(np.fft.rfft(fails_once(x)).real), device=device)
    with pytest.raises(ZeroDivisionError):
        pipeline.options(strategy="streamed")(numbers(64, 8))
