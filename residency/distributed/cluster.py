"""The client's view of a cluster: its workers, and waiting that cannot hang.

A task that is tied to a worker would wait for ever once that has gone. So every wait also watches
the workers, and ends with `LostError` if one that matters has left.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import logging
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from residency.core.context import stopping
from residency.core.costs import Machine, Side
from residency.core.errors import ClusterError, OptionError
from residency.core.version import VERSION
from residency.distributed.gpu_assignment import (
    GpuAssignment,
    WorkerInfo,
    assigned,
    machine_of,
    offer,
)
from residency.distributed.serialized import Serialized
from residency.executor.call import Call
from residency.ir.calls import Body, Returns
from residency.ir.samples import Sampled
from residency.runtime.registry import DeviceOption, machine_for
from residency.runtime.sampling import sampler
from residency.runtime.threads import CancelledError

T = TypeVar("T")

#: How long a cluster gets to start a worker, or to replace one.
PATIENCE_SECONDS = 10.0
WATCH_SECONDS = 0.2
#: Losses in a row, with no work done between them.
MOST_LOSSES = 3

_log = logging.getLogger("residency")


class LostError(ClusterError):
    def __init__(self, addresses: Collection[str]) -> None:
        super().__init__(
            f"The cluster lost {', '.join(sorted(addresses))}.\nIf that keeps happening, look in "
            "the workers' logs: a kernel may crash them, or they may run out of host memory."
        )


@dataclass(frozen=True)
class WorkerPool:
    machine: Machine
    assignments: dict[str, GpuAssignment]
    is_here: bool = False
    """Whether all workers are on the client's machine."""

    @classmethod
    def local(cls, device: DeviceOption) -> WorkerPool:
        machine = machine_for(device)
        return cls(machine, {"": GpuAssignment(device, None if machine.missing else machine.gpu)})

    def workers(self, with_gpu: bool) -> list[str]:
        return [
            address
            for address, assignment in self.assignments.items()
            if assignment.gpu or not with_gpu
        ]

    def preferred(self, with_gpu: bool) -> list[str]:
        """All workers, if none has the GPU that is asked for."""
        return self.workers(with_gpu) or list(self.assignments)


class Cluster:
    DEVICES = ("auto", "cuda:0", "simulated")

    def __init__(self, client: Any, device: DeviceOption) -> None:
        if device not in self.DEVICES:
            raise OptionError(
                f"device={device!r} names one GPU, and each worker of a cluster has its own.\n"
                'Use "auto" or "cuda". CUDA_VISIBLE_DEVICES limits the cards that a worker sees.'
            )
        self.client, self.device = client, device

    @property
    def machine(self) -> Machine:
        return self.pool.machine

    def simulated(self) -> Cluster:
        return Cluster(self.client, "simulated")

    @functools.cached_property
    def pool(self) -> WorkerPool:
        """As the call first found it."""
        return self.survey()

    def survey(self, *, needs_gpu: bool = False) -> WorkerPool:
        """Ask the workers what they have. A suitable one may still be starting."""
        deadline, demand = time.monotonic() + PATIENCE_SECONDS, None
        while True:
            try:
                offers = self._offers()
            except LostError:
                offers = {}
            if offers and (not needs_gpu or any(each.cards for each in offers.values())):
                assignments, hosts = assigned(offers), {each.host for each in offers.values()}
                machine = machine_of(offers, assignments, self.device == "auto")
                return WorkerPool(machine, assignments, hosts == {socket.gethostname()})
            if not offers and self._is_adaptive():
                # It starts a worker only for a task, and a batch queue may take long to do so.
                if demand is None:
                    _log.warning("Waiting for the adaptive cluster to start a worker.")
                    demand = self.client.submit(int, pure=False)
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster has had no worker{' with a GPU' * needs_gpu} for "
                    f"{PATIENCE_SECONDS:.0f} s.\nStart one, and call client.wait_for_workers(1)."
                )
            time.sleep(WATCH_SECONDS)
            self.watch(())

    def _is_adaptive(self) -> bool:
        is_ours = getattr(self.client.cluster, "_adaptive", None)
        return bool(is_ours or self.client.run_on_scheduler(_is_asked_to_adapt))

    def addresses(self) -> set[str]:
        try:
            if self.client.status == "running":
                return set(self.client.nthreads())
        except (OSError, RuntimeError, concurrent.futures.CancelledError):
            pass
        raise ClusterError(
            "The client is closed, or has lost its scheduler.\n"
            "Connect again, and pass the new client with options(client=)."
        )

    def watch(self, workers: Collection[str]) -> set[str]:
        """The workers that there are now, if these are all among them."""
        if (stop := stopping.get()) is not None and stop.is_set():
            raise CancelledError
        if lost := set(workers) - (present := self.addresses()):
            raise LostError(lost)
        return present

    def wait(self, work: Awaitable[T], workers: Collection[str]) -> T:
        """Carry out one of the client's calls, made with `asynchronous=True`."""

        async def awaited() -> T:
            return await work

        running = asyncio.run_coroutine_threadsafe(awaited(), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([running], WATCH_SECONDS).done:
                self.watch(workers)
            return running.result()
        except (OSError, concurrent.futures.CancelledError):
            time.sleep(WATCH_SECONDS)  # The scheduler may hear of it later than we do.
            self.watch(workers)
            raise
        finally:
            running.cancel()

    def ask(self, workers: Collection[str], function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on each of these workers, outside their tasks. Errors are returned."""
        options = {"workers": list(workers), "on_error": "return", "asynchronous": True}
        answers = self.wait(self.client.run(function, *args, **options), workers) if workers else {}
        if any(isinstance(answer, OSError) for answer in answers.values()):
            time.sleep(WATCH_SECONDS)
            self.watch(workers)
        return answers

    def on_a_worker(self, function: Callable[..., T], *args: Any) -> T:
        """`function` of a worker's assignment and `args`, on one with a GPU if there is any."""
        pool, name = self.pool, f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        address = pool.preferred(True)[0]
        serialized, futures = Serialized((function, args)), []
        serialized.seal()
        try:
            sending = self.client.scatter([serialized], [address], hash=False, asynchronous=True)
            futures += self.wait(sending, [address])
            futures.append(
                self.client.submit(
                    _visit, pool.assignments[address], *futures, key=name, workers=[address]
                )
            )
            result: T = self.wait(self.client.gather(futures[-1], asynchronous=True), [address])
            return result
        finally:
            for future in futures:
                future.release()

    def sample(
        self, kernel: str, body: Body, side: Side, specs: Sequence[Sampled]
    ) -> Returns | None:
        """A `Sampler`. The client needs no GPU."""
        if side == "gpu" and self.pool.workers(True):
            return self.on_a_worker(_sample, kernel, body, specs)
        return sampler(lambda: None)(kernel, body, side, specs)

    def _offers(self) -> dict[str, WorkerInfo]:
        answers = self.ask(self.addresses(), offer, self.device == "simulated")
        for address, answer in answers.items():
            if isinstance(answer, Exception) or answer.version != VERSION:
                found = (
                    repr(answer) if isinstance(answer, Exception) else f"it has {answer.version}"
                )
                raise ClusterError(
                    f"The worker {address} cannot run Residency {VERSION}: {found}.\n"
                    "Install that version wherever the workers and the scheduler run."
                )
        return dict(answers)


def cluster_of(call: Call) -> Cluster | None:
    return call.cluster if isinstance(call.cluster, Cluster) else None


def _is_asked_to_adapt(dask_scheduler: Any) -> bool:
    """Whether anything has asked the scheduler how many workers it wants, since the last call.

    That is all that a scheduler knows of an adaptive cluster.
    """
    handlers, name = dask_scheduler.handlers, "adaptive_target"
    if not hasattr(answer := handlers[name], "was_asked"):

        def noting(**given: Any) -> Any:
            vars(noting)["was_asked"] = True
            return answer(**given)

        vars(noting)["was_asked"], handlers[name] = False, noting
    was_asked, handlers[name].was_asked = handlers[name].was_asked, False
    return bool(was_asked)


def _visit(
    assignment: GpuAssignment, serialized: Serialized[tuple[Callable[..., T], tuple[Any, ...]]]
) -> T:
    assignment.take()
    function, args = serialized.open()
    return function(assignment, *args)


def _sample(
    assignment: GpuAssignment, kernel: str, body: Body, specs: Sequence[Sampled]
) -> Returns | None:
    return sampler(assignment.context)(kernel, body, "gpu", specs)
