"""How a task finds its GPU assignment and its program.

The client places a run's tasks, and tells each worker its GPU assignment. Dask places those of a
lazy array, on workers that may be new, or have no GPU. Such a worker asks the cluster itself.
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

from residency.distributed.cancellation import during
from residency.distributed.cluster import Cluster, WorkerPool
from residency.distributed.gpu_assignment import GpuAssignment
from residency.distributed.serialized import Serialized
from residency.distributed.worker_program import WorkerProgram
from residency.runtime.registry import DeviceOption

T = TypeVar("T")

_connecting = threading.Lock()


@dataclass(frozen=True)
class TaskContext:
    scope_id: str
    device: DeviceOption
    uses_gpu: bool
    assignments: dict[str, GpuAssignment]
    program: Serialized[WorkerProgram]

    @classmethod
    def of(
        cls, program: WorkerProgram, scope_id: str, assignments: dict[str, GpuAssignment]
    ) -> TaskContext:
        uses_gpu = any(phase.uses_gpu for phase in program.phases)
        return cls(
            scope_id, program.options.device, uses_gpu, dict(assignments), Serialized(program)
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[WorkerProgram, GpuAssignment]]:
        try:
            with during(self.scope_id):
                assignment = self._assignment()
                if self.uses_gpu and _address():
                    assignment.take()
                program = self.program.open()
                with np.errstate(**program.errors):
                    yield program, assignment
        except Exception as error:
            if address := _address():
                error.add_note(f"Raised on the worker {address}.")
            clear_frames(error.__traceback__)  # Dask keeps the error, and its frames hold arrays.
            raise

    def handed_on(self, task: Callable[..., T], *args: Any) -> T | None:
        """`task` of this context and `args`, from a worker with a GPU. None if there is none."""
        with self._cluster() as cluster:
            if cluster is not None and cluster.pool.workers(True):
                result: T = cluster.on_a_worker(_in_assignment, task, self, *args)
                return result
        return None

    def _assignment(self) -> GpuAssignment:
        if (address := _address()) not in self.assignments:
            with self._cluster() if self.uses_gpu else contextlib.nullcontext() as cluster:
                found = cluster and cluster.pool.assignments.get(address)
            self.assignments[address] = found or WorkerPool.local(self.device).assignments[""]
        return self.assignments[address]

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


def _in_assignment(
    assignment: GpuAssignment, task: Callable[..., T], task_context: TaskContext, *args: Any
) -> T:
    return task(replace(task_context, assignments={_address(): assignment}), *args)


def _address() -> str:
    with contextlib.suppress(KeyError, ValueError):
        return str(sys.modules["distributed"].get_worker().address)
    return ""
