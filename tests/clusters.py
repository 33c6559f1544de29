"""Real clusters of worker processes, on this machine's loopback address."""

import contextlib
import logging
import time

import dask
import distributed
import pytest

from residency.runtime import registry

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
#: Dask's watching of itself would take more time than these small runs do.
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "10s",
    "distributed.worker.multiprocessing-method": "forkserver",
}


@contextlib.contextmanager
def started(workers, kind=distributed.LocalCluster, **options):
    options = {"threads_per_worker": 2, "silence_logs": logging.CRITICAL, **LOOPBACK, **options}
    with (
        dask.config.set(QUIET),
        kind(n_workers=workers, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Trio(contextlib.ExitStack):
    """Even an idle cluster takes much CPU time, so it runs only while tests in a row need it."""

    client = None

    def start(self):
        if self.client is None:
            self.client = self.enter_context(started(3, memory_limit=0))
            self.callback(setattr, self, "client", None)
        return self.client


TRIO = Trio()


@pytest.fixture
def client():
    """Three workers. A test must leave no task behind, and nothing on a device."""
    yield (trio := TRIO.start())
    until(lambda: not trio.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert not any(trio.run(device_bytes).values())


@contextlib.contextmanager
def without_gpu(client, workers):
    def declare(resources, dask_worker):
        dask_worker.state.total_resources = resources

    client.run(declare, {"GPU": 0}, workers=list(workers))
    try:
        yield
    finally:
        client.run(declare, {}, workers=list(workers))


def addresses(client):
    return sorted(client.nthreads())


def device_bytes():
    total = 0
    for context in registry._registries[-1].contexts.values():
        device = context.device
        simulated = device.gpu.modelled
        total += (
            device.memory.used if simulated else device._cupy.get_default_memory_pool().used_bytes()
        )
    return total


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
