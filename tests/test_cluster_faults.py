"""Workers that die or join, and runs that are stopped."""

import logging
import os
import signal
import threading
import time
from dataclasses import replace

import dask.array
import numpy as np
import pytest
from distributed import Status

import residency as rs
from residency.core import context
from residency.distributed import cluster as clusters
from tests.clusters import addresses, device_bytes, started, until
from tests.helpers import assert_same, double, notes, numbers
from tests.stored import in_zarr

X = numbers(600, 50)
X[:, 0] = np.arange(600)
OPTIONS = {"device": "simulated", "strategy": "streamed", "chunk_bytes": 8000}


def holds(x, row):
    return bool((x[:, 0] == row).any())


def logging_kernel(folder):
    """It notes the first row of each chunk, but not of the pieces that check it."""

    @rs.kernel(split=0, returns=lambda x: x)
    def logged(x):
        with open(folder / "rows", "a") as file:
            file.write(f"{int(x[0, 0])}\n" * (len(x) == 40))
        return x + 0

    return logged


def killing_kernel(folder, row, **options):
    """The first time that it meets this row, it ends its worker."""

    @rs.kernel(split=0, returns=lambda x: x, **options)
    def killing(x, *more):
        if holds(x, row) and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x + 0

    return killing


@pytest.fixture
def mended(client):
    yield client
    client.wait_for_workers(3, timeout=60)


def test_a_killed_workers_slab_is_computed_again_and_no_other(mended, tmp_path, caplog):
    logged, killing = logging_kernel(tmp_path), killing_kernel(tmp_path, 400)

    @rs.kernel(split=0, returns=lambda x: x)
    def meeting(x, top):
        """All three slabs are in their second phase when one worker ends."""
        if not (tmp_path / "killed").exists():
            (tmp_path / f"met {os.getpid()}").touch()
            until(lambda: len(list(tmp_path.glob("met *"))) == 3)
            until(lambda: 400 <= x[0, 0] < 440 or context.stopping.get().is_set())
        return x + 0

    def centred(x):
        y = logged(x)
        return killing(meeting(y, y.max())) - y.max()

    before, sink = addresses(mended), in_zarr(0 * X, tmp_path, chunks=(40, 50))
    with caplog.at_level(logging.WARNING, "residency"):
        rs.pipeline(centred, client=mended, **OPTIONS).run(X, out=sink)
    assert_same(sink[...], X - X.max())
    assert f"The cluster lost {before[2]}. The rest" in caplog.text
    rows = sorted(map(int, (tmp_path / "rows").read_text().split()))
    assert rows == sorted([*range(0, 600, 40), *range(400, 600, 40)])


def test_a_loss_after_a_wrong_guess(mended, tmp_path):
    top, killing = rs.kernel(lambda x: x.max(axis=0)), killing_kernel(tmp_path, 0)

    def lost(x):
        found = top(x)
        return found, killing(x, found) - found

    assert_same(rs.pipeline(lost, client=mended, **OPTIONS)(X), (X.max(0), X - X.max(0)))
    assert (tmp_path / "killed").exists()


def test_an_idle_worker_may_leave(mended, tmp_path):
    idle = mended.run(os.getpid)[addresses(mended)[-1]]

    @rs.kernel(pure=False, where="cpu")
    def outlasting(x):
        os.kill(idle, signal.SIGKILL)
        time.sleep(3 * clusters.WATCH_SECONDS)
        return x + 1

    assert_same(rs.pipeline(outlasting, client=mended)(X), X + 1)


def test_an_impure_kernel_is_not_run_again(mended, tmp_path):
    pipeline = rs.pipeline(killing_kernel(tmp_path, 0, pure=False), client=mended, **OPTIONS)
    with pytest.raises(rs.ClusterError, match=r"killing .* pure=False"):
        pipeline(X)


def test_losing_the_only_gpu_is_an_error_and_no_hang(mended, tmp_path, monkeypatch):
    offers, only = clusters.Cluster._offers, addresses(mended)[0]

    def without_other_cards(cluster):
        return {at: x if at == only else replace(x, cards=()) for at, x in offers(cluster).items()}

    monkeypatch.setattr(clusters.Cluster, "_offers", without_other_cards)
    monkeypatch.setattr(clusters, "PATIENCE_SECONDS", 0.0)
    pipeline = rs.pipeline(killing_kernel(tmp_path, 0, where="gpu"), client=mended, **OPTIONS)
    with pytest.raises(rs.ClusterError, match="no worker with a GPU"):
        pipeline(X)


def test_a_kernel_that_always_crashes_ends_the_run(mended, monkeypatch):
    monkeypatch.setattr("residency.distributed.driver.MOST_LOSSES", 1)
    crash = rs.kernel(lambda x: os._exit(1), returns=lambda x: x)
    with pytest.raises(rs.ClusterError, match=r"(?s)The cluster lost.*a kernel may crash them"):
        rs.pipeline(crash, client=mended, **OPTIONS)(X)


def test_workers_that_join_late_get_their_share(tmp_path, monkeypatch):
    @rs.kernel(split=0, returns=lambda x: x)
    def waiting(x):
        (tmp_path / "begun").touch()
        time.sleep(0 if (tmp_path / "joined").exists() else 0.05)
        return x + 1

    def grow(client):
        client.cluster.scale(2)
        until((tmp_path / "begun").exists)
        client.cluster.scale(3)
        until(lambda: len(addresses(client)) == 3)
        time.sleep(2 * clusters.WATCH_SECONDS)
        (tmp_path / "joined").touch()

    x = numbers(2 * 8 * 64, 4)
    with started(0, threads_per_worker=1, memory_limit=0) as client:
        pipeline = rs.pipeline(waiting, client=client, **OPTIONS | {"chunk_bytes": 16})
        with monkeypatch.context() as patch, pytest.raises(rs.ClusterError, match="no worker for"):
            patch.setattr(clusters, "PATIENCE_SECONDS", 0.0)
            pipeline(x)
        (growing := threading.Thread(target=grow, args=[client])).start()
        until(lambda: len(addresses(client)) == 2)
        run = pipeline.run(x)
        growing.join()
        assert_same(run.result, x + 1)
        assert len([worker for worker in run.workers.values() if worker.slabs]) == 3
    with pytest.raises(rs.ClusterError, match="The client is closed"):
        pipeline(x)


@pytest.mark.parametrize("by_address", [False, True])
def test_an_empty_adaptive_cluster_is_asked_for_a_worker(by_address, monkeypatch):
    monkeypatch.setattr(clusters, "PATIENCE_SECONDS", 1.0)
    with started(0, memory_limit=0) as own, type(own)(own.scheduler.address) as other:
        own.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1000)
        client = other if by_address else own
        assert_same(rs.pipeline(double, client=client, **OPTIONS)(X), 2 * X)


def test_a_worker_that_stays_paused_is_an_error_and_no_hang(client, monkeypatch):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False
        dask_worker.status = Status[name]

    monkeypatch.setattr("residency.distributed.waiting._LONGEST_PAUSE", 0.0)
    monkeypatch.setattr("residency.distributed.waiting._PAUSE_CHECKS", 2)
    get, last = client.get, addresses(client)[-1:]

    def pausing(*arguments, **options):
        client.run(set_status, "paused", workers=last)
        return get(*arguments, **options)

    monkeypatch.setattr(client, "get", pausing)
    try:
        with pytest.raises(rs.ClusterError, match=f"{last[0]} has been paused"):
            rs.pipeline(double, client=client, **OPTIONS)(X)
    finally:
        client.run(set_status, "running", workers=last)


def test_ctrl_c_stops_the_workers_and_frees_their_devices(client, tmp_path, ctrl_c_raises):
    caller, sink = os.getpid(), in_zarr(0 * X, tmp_path, chunks=(4, 50))

    @rs.kernel(split=0, returns=lambda x: x)
    def slow(x, top):
        if holds(x, 4):
            os.kill(caller, signal.SIGINT)
        with open(tmp_path / "calls", "a") as file:
            file.write("x")
        time.sleep(0.05)
        return x - top

    pipeline = rs.pipeline(
        lambda x: slow(x, x.max()), client=client, **OPTIONS | {"chunk_bytes": 800}
    )
    with pytest.raises(KeyboardInterrupt) as raised:
        pipeline.run(X, out=sink)
    assert not any(client.run(device_bytes).values())
    assert "out" in notes(raised.value)
    calls, written = (tmp_path / "calls").read_text(), sink[...]
    assert_same(rs.pipeline(double, client=client, **OPTIONS)(X), 2 * X)
    assert (tmp_path / "calls").read_text() == calls and len(calls) < 150
    assert_same(sink[...], written)


def test_a_cancelled_lazy_array_frees_the_devices(client, tmp_path):
    @rs.kernel(split=0, returns=lambda x: x)
    def waiting(x, top):
        (tmp_path / "begun").touch()
        until((tmp_path / "cancelled").exists)
        return x - top

    lazy = rs.pipeline(lambda x: waiting(x, x.max()), client=client, **OPTIONS)
    future = client.compute(lazy(dask.array.from_array(X, (50, 50))))
    until((tmp_path / "begun").exists)
    assert any(client.run(device_bytes).values())
    future.cancel()
    (tmp_path / "cancelled").touch()
    until(lambda: not any(client.run(device_bytes).values()))
