"""What each worker has, and which GPU it is to use.

A worker takes the least used of the cards that it sees, and among those the first. So dask-cuda's
workers, whose lists each start with another card, keep theirs, and plain workers that all see every
card spread out over them. Workers that must share a card share its memory evenly.
"""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from residency.core.costs import UNKNOWN_GPU, Gpu, Machine
from residency.core.version import VERSION
from residency.devices.discovery import find_gpu, visible_cards
from residency.runtime.device_context import DeviceContext, Tuning
from residency.runtime.registry import DeviceOption, machine_for, open_context
from residency.runtime.threads import CORES

#: Of a card that is shared. The rest is for each worker's CUDA context and libraries.
_USABLE = 0.8
#: Of a worker's memory, for staging, and again for reused results. Dask can spill neither.
_PINNED_SHARE = 1 / 8
#: A simulated device's memory is the worker's own.
_SIMULATED_SHARE = 1 / 4
_SLABS_IN_MEMORY, _SLABS_FOR_A_THREAD = 8, 4

_last_used: list[str] = []


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's account of itself."""

    version: str
    host: str
    cards: tuple[tuple[str, Gpu], ...]
    """In CUDA's order, each with a name that is the same for all workers on the host."""
    missing: str
    memory: int | None
    threads: int
    cores: int
    last_used: str | None = None


@dataclass(frozen=True)
class GpuAssignment:
    device: DeviceOption = "auto"
    gpu: Gpu | None = None
    share: int | None = None
    """Its part of a card that other workers use too."""
    memory: int | None = None
    threads: int = 1

    def context(self) -> DeviceContext:
        tuning = Tuning()
        if self.memory is not None:
            most = round(self.memory * _PINNED_SHARE)
            slots = min(tuning.slots, max(most // (2 * tuning.piece_bytes), 2))
            tuning = replace(tuning, slots=slots, pool_bytes=min(tuning.pool_bytes, most))
        _last_used[:] = [str(self.device)]
        return open_context(self.device, tuning)

    def take(self) -> None:
        """Use its card on this thread, so that arrays in kernels' closures are unpickled there."""
        if self.gpu is not None:
            self.context().device.bind_thread()

    @property
    def largest_slab(self) -> int | None:
        """In host memory. Each thread holds an input and a result, while others arrive."""
        return self.memory and self.memory // max(
            _SLABS_IN_MEMORY, _SLABS_FOR_A_THREAD * self.threads
        )

    def limit(self, memory_limit: int | None) -> int | None:
        return min(filter(None, (memory_limit, self.share)), default=None)


def offer(is_simulated: bool, dask_worker: Any) -> WorkerInfo:
    """Called on a worker. It does not start CUDA."""
    cards: list[tuple[str, Gpu]] = []
    missing = ""
    if dask_worker.state.total_resources.get("GPU") == 0:
        missing = "It has the resource GPU=0."
    elif is_simulated:
        simulated = machine_for("simulated").gpu
        cards += [(dask_worker.address, simulated)] if simulated else []
    elif isinstance(found := find_gpu(0), str):
        missing = found
    else:
        cards = visible_cards()
    memory, host = dask_worker.memory_manager.memory_limit or None, socket.gethostname()
    threads, last = dask_worker.state.nthreads, next(iter(_last_used), None)
    return WorkerInfo(VERSION, host, tuple(cards), missing, memory, threads, CORES, last)


def assigned(offers: Mapping[str, WorkerInfo]) -> dict[str, GpuAssignment]:
    """By address, in order. A worker stays with the card that it has started CUDA on."""
    users: Counter[tuple[str, str]] = Counter()
    chosen: dict[str, int] = {}
    for address in sorted(offers, key=lambda at: (offers[at].last_used is None, at)):
        own = offers[address]
        if ranks := [
            (own.last_used != f"cuda:{index}", users[own.host, name], index)
            for index, (name, _) in enumerate(own.cards)
        ]:
            chosen[address] = min(ranks)[-1]
            users[own.host, own.cards[chosen[address]][0]] += 1
    assignments = {
        at: GpuAssignment(memory=offers[at].memory, threads=offers[at].threads)
        for at in sorted(offers)
    }
    for address, index in chosen.items():
        own = offers[address]
        name, gpu = own.cards[index]
        count = users[own.host, name]
        share = round(gpu.memory * _USABLE / count) if gpu.memory and count > 1 else None
        if gpu.modelled and own.memory:
            share = round(own.memory * _SIMULATED_SHARE)
        device = "simulated" if gpu.modelled else f"cuda:{index}"
        assignments[address] = replace(assignments[address], device=device, gpu=gpu, share=share)
    return assignments


def machine_of(
    offers: Mapping[str, WorkerInfo], assignments: Mapping[str, GpuAssignment], is_auto: bool
) -> Machine:
    """What to plan for: the worker with the least."""
    gpus = [assignment.gpu for assignment in assignments.values() if assignment.gpu]
    gpu, missing = min(gpus, key=lambda gpu: gpu.memory or 0, default=None), ""
    if gpu is None:
        address, first = min(offers.items(), key=lambda item: item[0])
        missing = f"No worker of the cluster has a GPU. On {address}: {first.missing}"
        gpu = None if is_auto else UNKNOWN_GPU
    machine = Tuning().machine(gpu, missing)
    threads = min(each.cores for each in offers.values())
    return replace(machine, costs=replace(machine.costs, threads=threads))
