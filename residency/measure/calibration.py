"""What a machine was measured to do, and the costs that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from residency.core.costs import Costs


@dataclass(frozen=True, slots=True)
class HostFigures:
    """Rates in bytes a second, overheads in seconds."""

    threads: tuple[int, ...]
    copy_rates: tuple[float, ...]
    """One for each number of threads."""
    fresh_rates: tuple[float, ...]
    """With one thread, and with all."""
    efficiency: float
    thread_overhead: float
    chunk_overhead: float


@dataclass(frozen=True, slots=True)
class GpuFigures:
    pinned_rates: tuple[float, ...]
    """Up, down, and each way when both go at once."""
    pageable_rates: tuple[float, ...]
    """The same, when the driver is given ordinary memory."""
    staged_bytes: tuple[int, ...]
    staging_seconds: tuple[float, ...]
    """One for each of those sizes, both rising."""
    copy_latency: float
    launch_overhead: float
    device_rate: float
    stage_overhead: float
    chunk_overhead: float


@dataclass(frozen=True, slots=True)
class Calibration:
    host: HostFigures
    gpu: GpuFigures | None

    def applied_to(self, costs: Costs) -> Costs:
        host, gpu = self.host, self.gpu
        costs = replace(
            costs,
            efficiency=host.efficiency,
            copy_rates=(host.copy_rates[0], host.copy_rates[-1]),
            fresh_rates=(host.fresh_rates[0], host.fresh_rates[-1]),
            thread_overhead=host.thread_overhead,
            cpu_chunk_overhead=host.chunk_overhead,
            calibrated=True,
        )
        if gpu is None:
            return costs
        up, down, both = gpu.pinned_rates
        return replace(
            costs,
            gpu_rate=gpu.device_rate,
            launch_overhead=gpu.launch_overhead,
            up_rate=up,
            down_rate=down,
            link_rate=both,
            staging=tuple(zip(gpu.staged_bytes, gpu.staging_seconds, strict=True)),
            copy_overhead=gpu.copy_latency,
            stage_overhead=gpu.stage_overhead,
            gpu_chunk_overhead=gpu.chunk_overhead,
        )
