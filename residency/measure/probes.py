"""Measuring a machine. Each figure comes from a few tries, fewer where they are slow."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.core.units import KIB, MIB
from residency.devices.protocol import Meter, Tally
from residency.ir.samples import Samples
from residency.measure.calibration import Calibration, GpuFigures, HostFigures
from residency.measure.laps import clocked, laps
from residency.planner.request import Request
from residency.planner.strategies import plan
from residency.runtime.device_context import DeviceContext
from residency.runtime.execution import Execution
from residency.runtime.host_budget import HostBudget
from residency.runtime.memory import host_memory
from residency.runtime.registry import machine_for
from residency.runtime.sampling import on_device, sampler
from residency.runtime.threads import CORES, chunk_pool
from residency.trace.kernel import kernel
from residency.trace.tracing import trace_function

#: About the most device memory that calibrating takes.
ROOM = 1024 * MIB

_SECONDS_EACH = 0.02
_MOST_TRIES = 20
#: Larger than a CPU's caches, unless that would be a large part of the memory.
_BYTES = max(min(512 * MIB, host_memory() // 64), MIB) // MIB * MIB
_LINK_BYTES = 32 * MIB
_CHUNKS = 32
_FEW = 4
_SHORTEST = 1e-7


def calibrate(context: DeviceContext | None) -> Calibration:
    source = np.empty(_BYTES, np.uint8)
    _shared_out(lambda part: part.fill(1), CORES, source)
    return Calibration(_host(source), _gpu(context, source) if context else None)


def fastest(work: Callable[[], object]) -> float:
    return min(_tries(work))


def _tries(work: Callable[[], object]) -> list[float]:
    """The times of some calls, after one that warms up."""
    work()
    return laps(lambda: max(clocked(work), _SHORTEST), _MOST_TRIES, _SECONDS_EACH)


def _shared_out(work: Callable[..., object], threads: int, *arrays: HostArray) -> None:
    parts = zip(*(np.array_split(array, threads) for array in arrays), strict=True)
    for job in wait([chunk_pool().submit(work, *part) for part in parts]).done:
        job.result()


def _host(source: HostArray) -> HostFigures:
    threads = tuple(sorted({min(4**power, CORES) for power in range(6)}))
    target = np.empty_like(source)

    def copy_rate(count: int, *, fresh: bool) -> float:
        nbytes = min(_BYTES, 16 * MIB * (count + 1) + MIB)

        def copy() -> None:
            into = np.empty(nbytes, np.uint8) if fresh else target[:nbytes]
            _shared_out(np.copyto, count, into, source[:nbytes])

        return nbytes / fastest(copy)

    def arithmetic(x: HostArray) -> None:
        np.sin(x, out=x)

    numbers = np.ones((CORES, 512 * KIB))
    one = fastest(lambda: _shared_out(arithmetic, 1, numbers[:1]))
    speed_up = one * CORES / fastest(lambda: _shared_out(arithmetic, CORES, numbers))
    few = min(max(CORES, 2), 4)
    whole, shared = (_stage_seconds(source[: few * KIB], None, n) for n in (1, few))
    # Threads compete for the GIL only if they let go of it for longer than it takes to wake one.
    part = source[: min(512 * KIB, _BYTES // (2 * _CHUNKS))]
    many = _stage_seconds(source[: 2 * _CHUNKS * len(part)], None, 2 * _CHUNKS, _tripled)
    each = many / (2 * _CHUNKS)
    work = fastest(lambda: _tripled(part).copy()) / speed_up
    return HostFigures(
        threads,
        copy_rates=tuple(copy_rate(count, fresh=False) for count in reversed(threads))[::-1],
        fresh_rates=tuple(copy_rate(count, fresh=True) for count in (1, CORES)),
        efficiency=min(max((speed_up - 1) / max(CORES - 1, 1), 0.05), 1.0),
        thread_overhead=max(shared - whole, _SHORTEST),
        chunk_overhead=max(each - work, each / 4),
    )


def _gpu(context: DeviceContext, source: HostArray) -> GpuFigures:
    link = on_device(context, Meter(), _link, context, source[:_LINK_BYTES])
    up, down, _ = link["pinned_rates"]
    sizes = [_BYTES // 64, _BYTES // 8, _BYTES]
    try:
        seconds = [_stage_seconds(source[:size], context, _FEW) for size in reversed(sizes)][::-1]
        many = _stage_seconds(source[: sizes[1]], context, 4 * _FEW)
        idle = _stage_seconds(source[:KIB], context, 1)
    finally:
        with context.lock:
            context.results.release()
    # More chunks also shorten the ends, at which only one direction is busy.
    ends = [size * (1 / up + 1 / down) / _FEW for size in sizes]
    each = max(many - seconds[1] + 0.75 * ends[1], 3 * _FEW * idle / 4) / (3 * _FEW)
    staging = [0.0]
    for taken, end in zip(seconds, ends, strict=True):
        staging.append(max(taken - idle - (_FEW - 1) * each - end, taken / 4, 2 * staging[-1]))
    return GpuFigures(
        **link,
        staged_bytes=tuple(sizes),
        staging_seconds=tuple(staging[1:]),
        stage_overhead=idle,
        chunk_overhead=each,
    )


def _link(context: DeviceContext, ordinary: HostArray) -> dict[str, Any]:
    device, tally, nbytes = context.device, Tally("", ""), ordinary.nbytes
    there, back = (device.empty(Spec.of(ordinary)) for _ in range(2))
    pinned = context.staging("up", nbytes)[:nbytes], context.staging("down", nbytes)[:nbytes]
    device.compute.synchronize()

    def move(up: HostArray | None, down: HostArray | None) -> None:
        if up is not None:
            device.upload(there[: up.size], up, tally)
        if down is not None:
            device.download(down, back[: down.size], tally)
        device.uploads.synchronize()
        device.downloads.synchronize()

    def rates(up: HostArray, down: HostArray) -> tuple[float, ...]:
        ways = ((up, None), (None, down), (up, down))
        return tuple(nbytes / fastest(lambda way=way: move(*way)) for way in ways)  # type: ignore[misc]

    def copies(length: int, count: int) -> float:
        """Work on the compute stream that needs no compiler."""
        target, origin = there[:length], back[:length]

        def work() -> None:
            for _ in range(count):
                target[...] = origin
            device.compute.synchronize()

        return fastest(work) / count

    figures = {
        "pinned_rates": rates(*pinned),
        "pageable_rates": rates(ordinary, ordinary.copy()),
        "copy_latency": fastest(lambda: move(pinned[0][:4], None)),
        "launch_overhead": copies(4, _CHUNKS),
    }
    # The arrays must be larger than the card's cache.
    size = min(8 * nbytes, device.spare_bytes(32 * nbytes) // 4)
    there, back = (device.empty(Spec(size, np.uint8)) for _ in range(2))
    return {**figures, "device_rate": 2 * size / copies(size, 4)}


def _tripled(x: Any) -> Any:
    return x + x + x


def _stage_seconds(
    x: HostArray,
    context: DeviceContext | None,
    chunks: int,
    body: Callable[[Any], Any] = lambda x: x,
) -> float:
    """The typical time of a real stage, whose kernel does nothing by default."""
    step = kernel(body, split=0, returns=Spec.of(x))
    step._declaration.opaque = None  # On blank data, its check would be part of every time.
    trace = trace_function(step, ["x"], [x], {}, Samples(sampler(lambda: None), fresh=True))
    graph, machine = trace.graph(), context.machine if context else machine_for("auto")
    request = Request(machine, "streamed" if context else "cpu", x.nbytes // chunks, fuse=False)
    schedule = plan(graph, request)

    def run() -> None:
        with Execution(HostBudget()) as execution:
            if context is not None:
                execution.use(context)
            if execution.run(trace, execution.remaining(trace, graph), schedule, None).exhausted:
                raise MemoryError("The GPU has no room to be calibrated.")

    return statistics.median(_tries(run))
