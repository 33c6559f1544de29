"""How a task finds its seat and its script.

The client places a run's tasks, and tells each worker its seat. Dask places those of a lazy array,
on workers that may be new, or have no GPU. Such a worker asks the cluster itself.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from traceback import clear_frames
from typing import Any, TypeVar

import numpy as np

from residency.pipelines.cluster.crew import Cluster, Crew
from residency.pipelines.cluster.parcels import Parcel
from residency.pipelines.cluster.scripts import Script
from residency.pipelines.cluster.seats import Seat
from residency.pipelines.cluster.shifts import during
from residency.runtime.registry import DeviceOption

T = TypeVar("T")

_connecting = threading.Lock()


@dataclass(frozen=True)
class Brief:
    shift: str
    device: DeviceOption
    uses_gpu: bool
    seats: dict[str, Seat]
    script: Parcel[Script]

    @classmethod
    def of(cls, script: Script, shift: str, seats: dict[str, Seat]) -> Brief:
        uses_gpu = any(phase.uses_gpu for phase in script.phases)
        return cls(shift, script.options.device, uses_gpu, dict(seats), Parcel(script))

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Script, Seat]]:
        try:
            with during(self.shift):
                seat = self._seat()
                if self.uses_gpu and _address():
                    seat.take()
                script = self.script.open()
                with np.errstate(**script.errors):
                    yield script, seat
        except Exception as error:
            if address := _address():
                error.add_note(f"Raised on the worker {address}.")
            clear_frames(error.__traceback__)  # Dask keeps the error, and its frames hold arrays.
            raise

    def handed_on(self, task: Callable[..., T], *args: Any) -> T | None:
        """`task` of this brief and `args`, from a worker with a GPU. None if there is none."""
        with self._cluster() as cluster:
            if cluster is not None and cluster.crew.workers(True):
                result: T = cluster.on_a_worker(_in_seat, task, self, *args)
                return result
        return None

    def _seat(self) -> Seat:
        if (address := _address()) not in self.seats:
            with self._cluster() if self.uses_gpu else contextlib.nullcontext() as cluster:
                found = cluster and cluster.crew.seats.get(address)
            self.seats[address] = found or Crew.local(self.device).seats[""]
        return self.seats[address]

    @contextlib.contextmanager
    def _cluster(self) -> Iterator[Cluster | None]:
        """The one that this worker is in, unless the call named one particular device."""
        if not _address() or self.device not in Cluster.DEVICES:
            yield None
            return
        with _connecting:  # A second thread would get the client before it is connected.
            sys.modules["distributed"].get_client()
        with sys.modules["distributed"].worker_client() as client:
            yield Cluster(client, self.device)


def _in_seat(seat: Seat, task: Callable[..., T], brief: Brief, *args: Any) -> T:
    return task(replace(brief, seats={_address(): seat}), *args)


def _address() -> str:
    with contextlib.suppress(KeyError, ValueError):
        return str(sys.modules["distributed"].get_worker().address)
    return ""
