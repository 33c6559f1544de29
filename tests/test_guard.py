"""`audit=True` holds a run against the real copies, and `assert_crossings` pins their number."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.core.copies import CopyLog
from residency.core.crossings import Crossing
from residency.devices.protocol import Meter, Tally
from residency.measure.cupti import listening
from tests.helpers import add_one, assert_same, double, negate_on_cpu, numbers
from tests.stand_ins import as_cupy

X = numbers(512, 512)
pytestmark = pytest.mark.filterwarnings("error::residency.HiddenCopyWarning")


@pytest.fixture
def guard(device):
    if device == "cuda":
        pytest.importorskip("cupti")
    return {"device": device, "audit": True}


@rs.kernel(split=True)
def leaky(x):
    on_host = x.get() if hasattr(x, "get") else x
    return rs.xp(x).asarray(on_host + 1)


@rs.kernel(split=True)
def peeking(x):
    return x + 1 if float(x.max()) > 0 else x


@pytest.mark.parametrize(("strategy", "trips"), [("naive", 5), ("resident", 1), ("streamed", 1)])
def test_counted_bytes_are_the_real_ones(guard, strategy, trips):
    x = numbers(2**27 if guard["device"] == "cuda" else 2**20)
    run = chain5.options(strategy=strategy, **guard).run(x)
    seen, counted = run.audit, run.crossings
    assert seen.bytes_up == counted.bytes_up == trips * x.nbytes
    assert seen.bytes_down == counted.bytes_down == trips * x.nbytes
    assert seen.crossings == counted.copies and not seen.hidden
    assert "saw no copy over the link that the run did not count" in str(run)


def test_a_planted_download_is_named_with_its_kernel_and_line(guard):
    pipeline = rs.pipeline(
        lambda x: double(leaky(add_one(x))), strategy="streamed", chunk_bytes="256KiB", **guard
    )
    with pytest.warns(rs.HiddenCopyWarning, match=r"Hidden in leaky \(.*test_guard.py") as caught:
        run = pipeline.run(X)
    assert caught[0].filename == __file__
    assert_same(run.result, 2 * (X + 2))
    down, up = sorted(run.audit.hidden, key=lambda group: group.direction)
    assert (down.kernel, down.direction, down.copies, down.nbytes) == ("leaky", "down", 4, X.nbytes)
    assert (up.kernel, up.direction, up.nbytes) == ("leaky", "up", X.nbytes)
    assert ".get()" in Path(__file__).read_text().splitlines()[down.line.number - 1]
    assert run.crossings.count == 2 and "Hidden in leaky" in str(run)


def test_a_plain_call_and_map_warn_too(guard):
    pipeline = rs.pipeline(peeking, strategy="resident", **guard)
    with pytest.warns(rs.HiddenCopyWarning, match="peeking .*: 1 download, of 4 B"):
        pipeline(X)
    with pytest.warns(rs.HiddenCopyWarning, match="peeking"):
        assert_same(list(pipeline.map([X, X[:9], X[:, :9]])), [X + 1, X[:9] + 1, X[:, :9] + 1])
    assert pipeline.options(audit=False).run(X).audit is None


def test_reductions_and_both_sides_hide_nothing(guard):
    def work(x):
        y = negate_on_cpu(x - x.mean())
        return y / y.std(), (x * 2).max(axis=0)

    assert (
        not rs.pipeline(work, strategy="streamed", chunk_bytes="256KiB", **guard)
        .run(X)
        .audit.hidden
    )


def test_a_copy_that_the_device_did_not_count_is_noticed(guard, monkeypatch):
    monkeypatch.setattr(Meter, "tally_for", lambda *_: Tally("x", ""))
    with pytest.warns(rs.HiddenCopyWarning, match="1,048,576 bytes went up.*counted 0 and 0"):
        rs.pipeline(double, strategy="resident", **guard)(X)


def test_a_guard_hears_only_its_own_run(rig):
    from residency.core.copies import copy_log
    from residency.runtime.threads import CancelScope

    cuda, log, scope = as_cupy(rig), CopyLog(), CancelScope()
    scope.set(copy_log, log)
    with listening(log, hears_all=False):
        cuda.asarray(X)
        scope.call(cuda.asarray, X[:1])
    assert [(copy.nbytes, copy.digest) for copy in log.copies] == [(2048, None)]


def test_a_run_on_the_cpu_needs_no_cupti():
    assert rs.pipeline(leaky, strategy="cpu", audit=True).run(X).audit.copies == ()


def test_on_a_cluster(client):
    options = {"device": "simulated", "strategy": "streamed", "chunk_bytes": "64KiB", "audit": True}
    with pytest.warns(rs.HiddenCopyWarning, match="leaky .*: 1[0-9] downloads, of 1.0 MiB"):
        run = rs.pipeline(leaky, client=client, **options).run(X)
    assert len(run.workers) == 3 and run.audit.bytes_up == 2 * X.nbytes
    assert "Outside kernels" not in str(run)


def test_the_command_takes_it(command):
    said = command(
        "run",
        "p.py:turn",
        "x.npy",
        "--audit",
        "--json",
        "--device=simulated",
        "--strategy=resident",
    )
    assert json.loads(said.out)["audit"]["crossings"] == 2


def test_assert_crossings_passes_at_the_limit_and_fails_under_it():
    pipeline = rs.pipeline(lambda x, gain: double(negate_on_cpu(add_one(x))) * gain)
    crossings = rs.testing.assert_crossings(pipeline, X[:2], gain=3, at_most=4)
    assert crossings.count == 4 and all(isinstance(each, Crossing) for each in crossings)
    for x in (X[:2], rs.Spec((2**20, 2**20), "f4")):
        with pytest.raises(AssertionError, match=r"(?s)4 crossings, and at_most is 3.*on the CPU"):
            rs.testing.assert_crossings(pipeline, x, 3, at_most=3)


def test_assert_crossings_counts_what_kernels_hide():
    with warnings.catch_warnings(action="error"), pytest.raises(AssertionError, match="peeking"):
        rs.testing.assert_crossings(rs.pipeline(peeking), X, at_most=2)
    with pytest.raises(AssertionError, match="4 crossings"):
        rs.testing.assert_crossings(rs.pipeline(leaky), X, at_most=3)
    weighted = rs.kernel(lambda x: x * rs.xp(x).asarray(np.ones(512, "f4")), split=0)
    assert rs.testing.assert_crossings(rs.pipeline(weighted), X, at_most=2).count == 2


def test_assert_crossings_keeps_a_chosen_strategy():
    with pytest.raises(AssertionError, match="10 crossings"):
        rs.testing.assert_crossings(chain5.options(strategy="naive"), X, at_most=2)


@pytest.mark.parametrize(
    ("pipeline", "most"), [(double, 2), (chain5, -1), (chain5, "2"), (chain5, True)]
)
def test_assert_crossings_refuses_nonsense(pipeline, most):
    with pytest.raises(rs.OptionError):
        rs.testing.assert_crossings(pipeline, X, at_most=most)
