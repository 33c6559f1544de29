"""Where a run's whole arrays live on the host: in memory while there is room, or else in scratch.

Results that the caller will get as arrays have the first claim on that room. A value that a kernel
needs whole on the CPU stays in memory too. If either cannot, the run is refused before it starts.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from residency.core.errors import PlanError
from residency.core.progress import Bar
from residency.core.units import MIB, format_bytes
from residency.io.regions import Hosted
from residency.io.scratch import ScratchFolder
from residency.ir.nodes import Graph, Value, ValueId
from residency.planner.schedule import Schedule, Stage
from residency.runtime.memory import free_memory, host_memory
from residency.runtime.output_targets import OutputTargets
from residency.trace.trace import Trace

#: Less than this, or than this share of the machine's memory, is not worth asking what is free.
_TRIFLING, _TRIFLING_SHARE = 32 * MIB, 1 / 32
#: The rest is for chunks in flight, and for others.
_SHARE_OF_FREE = 0.8


class HostMemoryError(PlanError, MemoryError):
    """An array that must be whole does not fit the host."""


class HostBudget:
    def __init__(
        self,
        limit: int | None = None,
        scratch: str | None = None,
        output_targets: OutputTargets | None = None,
        bar: Bar | None = None,
        pooled: Callable[[], int] = lambda: 0,
    ) -> None:
        """`pooled` gives the bytes that are idle in the pools of results."""
        self._limit, self._pooled, self.scratch = limit, pooled, ScratchFolder(scratch)
        self.output_targets, self.bar = output_targets, bar
        self.uses_files = False
        """If so, the run's times are not those of its kernels and copies."""
        self._lock = threading.Lock()
        self._returned: list[Value] = []
        self._schedule: Schedule | None = None
        self._claims: dict[ValueId, int] = {}
        """The bytes of the arrays that stages are filling."""

    def close(self) -> None:
        if self.uses_files:
            self.scratch.close()
        if self.bar is not None:
            self.bar.close()

    @functools.cached_property
    def room(self) -> int:
        """The bytes that the run may hold in whole arrays."""
        return self._limit or round(_SHARE_OF_FREE * (free_memory() + self._pooled()))

    def expect(self, trace: Trace, graph: Graph, held: Mapping[ValueId, Hosted]) -> None:
        """Note the results that the caller will get as arrays, and refuse those that cannot fit."""
        self._returned = returned = list(graph.results if graph.delivery == "cpu" else ())
        if output_targets := self.output_targets:
            self._returned = returned = [v for v in returned if not output_targets.takes_all_of(v)]
        if self._limit is not None or graph.result_bytes >= _TRIFLING:
            made = {key for key, x in held.items() if key[0] >= 0 and isinstance(x, np.ndarray)}
            known = (v for v in returned if v.id not in made and not trace.guess_behind(v))
            self.check_results(known, trace)

    def check_results(self, values: Iterable[Value], trace: Trace) -> None:
        if not (bound := self._lacking(nbytes := sum(value.spec.nbytes for value in values))):
            return
        if trace.ends_at_break:
            at = trace.breaks[-1]
            raise HostMemoryError(
                f"The graph break at {at.line}, for {at.cause}, needs {format_bytes(nbytes)} of "
                f"host memory, and {bound}.\n{at.remedy}"
            )
        raise HostMemoryError(
            f"The result needs {format_bytes(nbytes)} of host memory, and {bound}.\n"
            "Write it to a file as it is made: give run(..., out=) a memmap, an HDF5 dataset or a "
            "Zarr array."
        )

    def follow(self, trace: Trace, schedule: Schedule, held: Mapping[ValueId, Hosted]) -> None:
        """Take on a schedule, unless a step needs more at once than the host can hold."""
        self._schedule = schedule
        for value, stage in schedule.whole_on_cpu.values():
            if value.spec.nbytes < _TRIFLING or trace.guess_behind(value):
                continue
            is_stored = not isinstance(held.get(value.id), np.ndarray | None)
            if (is_stored or value.id in schedule.assembled) and (
                bound := self._lacking(value.spec.nbytes)
            ):
                reader = next(op for op in stage.operations if value in op.inputs)
                split = "If its rows are independent, declare split=0"
                raise HostMemoryError(
                    f"{reader.name} ({reader.source}) needs all of {value.name} at once, which is "
                    f"{format_bytes(value.spec.nbytes)}, and {bound}.\n"
                    f"{split if reader.traits.is_kernel else 'Do it one axis at a time'}, and use "
                    'the strategy "auto".'
                )

    def is_read_after(self, value: Value, stage: Stage) -> bool:
        """Whether another stage reads it. Should the device run short, it does so from the host."""
        others = (other for other in self._stages if other is not stage)
        return any(value in op.inputs for other in others for op in other.operations)

    def axes_read(self, value: Value) -> set[int | None]:
        reads = (access for stage in self._stages for access in stage.host_reads)
        return {access.axis for access in reads if access.value.id == value.id}

    def admits(
        self, value: Value, held: Mapping[ValueId, Hosted], nbytes: int | None = None
    ) -> bool:
        """Claim memory for a value, if it has room there. `nbytes` is for one that is growing."""
        wanted = value.spec.nbytes if nbytes is None else nbytes
        if self._limit is None and wanted < _TRIFLING:
            return True
        assert self._schedule is not None
        must = nbytes is None and (
            value in self._returned or value.id in self._schedule.whole_on_cpu
        )
        with self._lock:
            sizes = {each.id: each.spec.nbytes for each in self._returned} | self._claims
            made = ((key, x) for key, x in dict(held).items() if key[0] >= 0)
            sizes |= {key: x.nbytes * isinstance(x, np.ndarray) for key, x in made}
            total = sum((sizes | {value.id: wanted}).values())
            is_trifling = self._limit is None and _is_trifling(total)
            if fits := is_trifling or total <= self.room or must:
                self._claims[value.id] = wanted
        return fits

    def release(self, values: Iterable[Value]) -> None:
        """End the claims of a stage."""
        if self._claims:
            with self._lock:
                for value in values:
                    self._claims.pop(value.id, None)

    def _lacking(self, nbytes: int) -> str:
        if self._limit is not None and nbytes > self._limit:
            return f"host_limit is {format_bytes(self._limit)}"
        if _is_trifling(nbytes):
            return ""
        free = free_memory(with_swap=True) + self._pooled()
        return f"only {format_bytes(free)} is free" if nbytes > free else ""

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return self._schedule.stages if self._schedule else ()


def _is_trifling(nbytes: int) -> bool:
    return nbytes < _TRIFLING or nbytes < _TRIFLING_SHARE * host_memory()
