"""A run's profile has every copy and kernel, and names what bound it."""

import gc
import itertools
import json
import math
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.core import spans as recorded
from residency.core.costs import Costs, LinkRate
from residency.core.intervals import length, overlap, union
from residency.core.spans import COMPUTE, DOWNLOADS, STREAMS, UPLOADS, Span
from residency.devices.cuda_streams import CudaStream
from residency.devices.simulated import SimulatedDevice
from residency.report.profile import Profile, Timeline
from residency.runtime.device_context import DeviceContext
from tests.helpers import add_one, double, negate_on_cpu, numbers
from tests.stored import in_zarr

X = numbers(256, 1024)
LANES = {"copy-in": UPLOADS, "kernel": COMPUTE, "copy-out": DOWNLOADS}


def of(run, activity):
    return [span for span in run.profile.spans if span.activity == activity]


def made_up(seconds, strategy="streamed", **times):
    """A profile from the (start, stop) of each span, by activity."""
    names = {"up": "copy-in", "down": "copy-out", "files": "file I/O", "cpu": "CPU kernel"}
    spans = [
        Span(
            activity,
            LANES.get(activity, f"thread {at}"),
            "x",
            start,
            stop,
            10 * (key in ("up", "down")),
        )
        for key, pairs in times.items()
        for activity in [names.get(key, key)]
        for at, (start, stop) in enumerate(pairs)
    ]
    plan = chain5.options(device="simulated", strategy=strategy).plan(rs.Spec(2**28, "f4"))
    return Profile(
        Timeline(spans, seconds, math.inf, False, lambda: LinkRate(8, 4, "made up")), plan
    )


def test_intervals_against_sets_of_points():
    rng = np.random.default_rng(0)
    for _ in range(50):
        one, other = ([(a, a + n) for a, n in rng.integers(0, (30, 6), (6, 2))] for _ in range(2))
        first, second = ({t for a, b in each for t in range(a, b)} for each in (one, other))
        assert length(union(one)) == len(first)
        assert overlap(union(one), union(other)) == len(first & second)


def test_the_figures_of_a_known_timeline():
    profile = made_up(
        10,
        up=[(1, 3), (3, 5)],
        kernel=[(3, 4), (5, 6)],
        down=[(4, 5), (6, 7)],
        staging=[(0, 2), (1, 3)],
    )
    assert (profile.copy_in, profile.kernel, profile.copy_out, profile.waiting) == (4, 2, 2, 4)
    assert (profile.staging, profile.file_io, profile.up_rate, profile.down_rate) == (3, 0, 5, 10)
    assert (profile.hidden_copying, profile.hidden_compute) == (1 / 5, 1 / 2)
    assert profile.link_rate == pytest.approx(8 - 4 / 3)
    assert "100% of the link's" in str(profile)


@pytest.mark.parametrize(
    ("bound", "remedy", "times"),
    [
        ("link", "narrower dtype", {"up": [(0, 9)], "staging": [(0, 10)], "kernel": [(1, 2)]}),
        ("link", "Keep intermediates", {"up": [(0, 9)], "strategy": "naive"}),
        ("link", "declare split", {"up": [(0, 4)], "down": [(5, 9)], "strategy": "resident"}),
        ("host memory", "pinned", {"up": [(0, 6)], "staging": [(0, 10)]}),
        ("compute", "kernels faster", {"up": [(0, 3)], "kernel": [(1, 10)], "launching": [(0, 1)]}),
        ("launches", "chunk_bytes", {"kernel": [(1, 10)], "launching": [(1, 10)]}),
        ("compute", "kernels faster", {"kernel": [(1, 10)], "launching": [(1, 9.5)]}),
        ("files", "storage", {"files": [(0, 10)] * 3, "cpu": [(0, 10)], "up": [(0, 2)]}),
        ("CPU", "GPU body", {"files": [(0, 10)], "cpu": [(0, 9)] * 3}),
        ("overhead", "second call", {"up": [(7, 8)], "kernel": [(8, 10)]}),
    ],
)
def test_the_bound_and_its_remedy(bound, remedy, times):
    profile = made_up(10, **times)
    assert profile.bound == bound and remedy in profile.remedy


@pytest.mark.parametrize("chunk_bytes", ["4KiB", "256KiB"])
def test_every_copy_and_chunk_is_a_span_in_its_place(device, chunk_bytes):
    run = chain5.options(device=device, strategy="streamed", chunk_bytes=chunk_bytes).run(X)
    ups, kernels, downs = (of(run, activity) for activity in LANES)
    assert len(ups) == len(kernels) == len(downs) == run.crossings.copies / 2 > 1
    assert sum(span.nbytes for span in ups) == sum(span.nbytes for span in downs) == X.nbytes
    assert {(span.activity, span.lane) for span in (*ups, *kernels, *downs)} == set(LANES.items())
    assert (ups[0].name, downs[0].name) == ("x", "center") and "squash" in kernels[0].name
    chains = [ups, kernels, downs, *zip(ups, kernels, downs, strict=True)]
    for first, second in (pair for chain in chains for pair in itertools.pairwise(chain)):
        assert first.seconds > 0 and first.stop <= second.start + 1e-6
    assert ups[0].start >= 0 and downs[-1].stop <= run.seconds + 1e-9
    assert bool(of(run, "staging")) == (device == "cuda")


def test_a_small_stage_copies_on_the_compute_stream(device):
    run = rs.pipeline(double, device=device, strategy="resident").run(X)
    on_device = [(span.activity, span.lane) for span in run.profile.spans if span.lane in STREAMS]
    assert on_device == [(activity, COMPUTE) for activity in LANES]


def test_modelled_times_are_the_models_and_add_up():
    work = rs.pipeline(lambda x: double(negate_on_cpu(add_one(x))), strategy="resident")
    run = work.options(device="simulated").run(X)
    profile = run.profile
    assert profile.copy_in == pytest.approx(2 * Costs().link_seconds(X.nbytes))
    assert profile.waiting == pytest.approx(profile.cpu_kernel) and profile.hidden_copying == 0
    total = profile.copy_in + profile.kernel + profile.copy_out + profile.waiting
    assert total == pytest.approx(run.seconds) and "modelled time" in str(run)


def test_both_directions_overlap_compute(device):
    @rs.kernel(split=0)
    def spectrum(x):
        return np.abs(np.fft.fft(np.abs(np.fft.fft(x)))).astype(x.dtype)

    x = numbers(2**16 if device == "cuda" else 2**9, 2**12)
    pipeline = rs.pipeline(spectrum, device=device, strategy="streamed", chunk_bytes=x.nbytes // 32)
    pipeline(x)
    run = pipeline.run(x)
    assert run.plan.placement == {"spectrum": "gpu"}
    ups, kernels, downs = (union((s.start, s.stop) for s in of(run, each)) for each in LANES)
    assert any(min(overlap([k], ups), overlap([k], downs)) > 0.05 * length([k]) for k in kernels)
    assert pipeline.options(strategy="resident").run(x).profile.hidden_compute < 0.01


def test_files_and_cpu_kernels_are_timed(tmp_path):
    @rs.kernel(split=0, returns=lambda x: x)
    def slow(x):
        time.sleep(0.005)
        return x

    source, sink = (in_zarr(X, tmp_path, chunks=(64, 1024)) for _ in range(2))
    run = rs.pipeline(slow, strategy="cpu", chunk_bytes="256KiB").run(source, out=sink)
    for name in ("reading x", "writing out"):
        assert sum(span.nbytes for span in of(run, "file I/O") if span.name == name) == X.nbytes
    assert [span.seconds >= 0.005 for span in of(run, "CPU kernel")] == [True] * 4
    assert run.profile.waiting == 0 and run.profile.link_rate is None
    assert "copy-in" not in str(run) and "file I/O" in str(run)


def test_it_can_be_turned_off(tmp_path):
    run = chain5.options(device="simulated", profile=False).run(X)
    assert run.profile is None and "Bound by" not in str(run)
    assert "Timeline" in run.save(tmp_path / "run.html").read_text()
    with pytest.raises(rs.OptionError, match="profile=False"):
        run.save(tmp_path / "trace.json")
    with pytest.raises(rs.OptionError, match="True or False"):
        chain5.options(profile="yes")


def test_a_long_run_is_recorded_as_far_as_there_is_room(monkeypatch):
    pipeline = chain5.options(device="simulated", strategy="streamed", chunk_bytes="4KiB")
    whole = pipeline.run(X).profile
    monkeypatch.setattr(recorded, "MOST_SPANS", 300)
    part = pipeline.run(X).profile
    assert len(part.spans) <= 300 and 0.3 < part.seconds / whole.seconds < 0.5
    assert part.waiting < 0.02 * part.seconds and "Only the first" in str(part)


def test_a_run_still_pickles(device):
    run = chain5.options(device=device, strategy="streamed").run(X)
    assert str(pickle.loads(pickle.dumps(run))) == str(run)


def test_the_trace_has_a_track_for_each_stream(device, tmp_path):
    run = chain5.options(device=device, strategy="streamed", chunk_bytes="64KiB").run(X)
    trace = json.loads(run.save(tmp_path / "trace.JSON").read_text())
    assert trace["otherData"]["format"] == 1
    events = trace["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for activity, lane in LANES.items():
        own = [e for e in events if e["ph"] == "X" and e["cat"] == activity]
        assert [tracks[e["tid"]] for e in own] == [lane] * 16
        assert sum(e["dur"] for e in own) == pytest.approx(
            1e6 * sum(s.seconds for s in of(run, activity)), rel=1e-3
        )
        assert all(round(a["ts"] + a["dur"], 3) <= b["ts"] for a, b in itertools.pairwise(own))


@pytest.mark.parametrize(
    "options", [{"device": "simulated", "strategy": "streamed"}, {"strategy": "cpu"}]
)
def test_each_worker_has_a_timeline(client, tmp_path, options):
    pipeline = rs.pipeline(lambda x: x - x.max(), client=client, chunk_bytes="64KiB", **options)
    run = pipeline.run(X)
    assert run.profile in [worker.profile for worker in run.workers.values()]
    for worker in run.workers.values():
        spans = worker.profile.spans
        assert sum(s.nbytes for s in spans if s.activity == "copy-in") == worker.crossings.bytes_up
        assert spans[0].start >= 0 and spans[-1].stop <= worker.profile.seconds + 1e-9
    events = json.loads(run.save(tmp_path / "t.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["ph"] == "X"}) == 3
    page = run.save(tmp_path / "r.html").read_text()
    assert all(f"<h3>{address}</h3>" in page for address in run.workers)


@pytest.mark.gpu
def test_nsight_gets_ranges_that_nest(monkeypatch):
    from residency.runtime.registry import open_context

    device, pushed, depth = open_context("cuda:0").device, [], itertools.count()
    real = device._nvtx

    class Watching:
        RangePush = staticmethod(lambda name: pushed.append(name) or real.RangePush(name))
        RangePop = staticmethod(lambda: (next(depth), real.RangePop()))

    monkeypatch.setattr(device, "_nvtx", Watching)
    cumulative = rs.kernel(lambda x: np.cumsum(x, axis=1), split=0)
    rs.pipeline(cumulative, device="cuda", strategy="streamed", chunk_bytes="256KiB")(X)
    assert {"stage lambda", "lambda", "copy-in x", "staging x"} <= set(pushed)
    assert next(depth) == len(pushed)


def test_an_event_outlives_a_stamp_that_is_collected_in_a_cycle():
    class Event:
        is_destroyed = False

        def __del__(self):
            self.is_destroyed = True

    recorded_on = []
    native = SimpleNamespace(record=lambda event: recorded_on.append(event.is_destroyed) or event)
    stream = CudaStream(SimpleNamespace(Stream=lambda **_: native, Event=Event))
    cycle = [stream.stamp()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    stream.stamp()
    assert recorded_on == [False, False]


def test_a_run_is_profiled_after_one_that_failed_halfway(device):
    calls = itertools.count(6)

    @rs.kernel(split=0, returns=lambda x: x)
    def failing_once(x):
        if next(calls) == 5:
            raise ValueError("halfway")
        return np.cumsum(x, axis=1)

    pipeline = rs.pipeline(failing_once, device=device, strategy="streamed", chunk_bytes="64KiB")
    pipeline.run(X)  # The first call also checks the kernel, on pieces where it may fail.
    calls = itertools.count()
    with pytest.raises(ValueError, match="halfway"):
        pipeline.run(X)
    gc.collect()
    spans = pipeline.run(X).profile.spans
    assert sum(span.nbytes for span in spans if span.activity == "copy-in") == X.nbytes


def test_split_is_advised_only_where_it_is_missing():
    def remedy(**declared):
        step = rs.kernel(lambda x: x.copy(), **declared)
        plan = rs.pipeline(step, device="simulated", strategy="streamed").plan(rs.Spec(4096, "f4"))
        return Profile(made_up(10, up=[(0, 9)])._timeline, plan).remedy

    assert "declare split" in remedy() and "declare split" not in remedy(split=0)


@pytest.mark.parametrize("options", [{"strategy": "resident"}, {"chunk_bytes": "4KiB"}])
def test_no_time_is_read_before_the_first_stamp_has_passed(options, monkeypatch):
    """On a GPU that others use, an idle stream may reach its stamp after a busy one."""
    stream = (hardware := SimulatedDevice()).downloads
    stamp, synchronize, origins, waits = stream.stamp, stream.synchronize, [], []

    def late():
        if origins:
            return stamp()
        origins.append(SimpleNamespace(seconds=stamp().seconds, has_passed=lambda: bool(waits)))
        return origins[0]

    def since(later, earlier):
        assert earlier.has_passed()
        return later.seconds - earlier.seconds

    monkeypatch.setattr(type(stamp()), "since", since)
    monkeypatch.setattr(stream, "stamp", late)
    monkeypatch.setattr(stream, "synchronize", lambda: waits.append(synchronize()))
    run = rs.pipeline(
        double, **{"strategy": "streamed", **options}, device=DeviceContext(hardware)
    ).run(X)
    assert sum(span.nbytes for span in of(run, "copy-in")) == X.nbytes
