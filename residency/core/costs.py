"""What the planner knows of a machine: its GPU, if any, and what work costs on each side."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["cpu", "gpu"]


@dataclass(frozen=True, slots=True)
class Costs:
    """Rates in bytes a second, overheads in seconds.

    The defaults are round estimates for a data-centre GPU on PCIe, not measurements.
    """

    threads: int = 1
    cpu_rate: float = 4e9
    """Bytes that one thread reads and writes in a NumPy operation."""
    cpu_peak_rate: float = 40e9
    """The same for all threads together, which share the host's memory."""
    cpu_overhead: float = 2e-6
    gpu_rate: float = 1.5e12
    launch_overhead: float = 15e-6
    link_rate: float = 25e9
    """Each way, while the other way is busy too."""
    copy_overhead: float = 10e-6
    stage_overhead: float = 300e-6
    """Starting and draining the conveyor."""

    def cpu_seconds(self, nbytes: int, threads: int = 1) -> float:
        rate = min(self.cpu_rate * min(threads, self.threads), self.cpu_peak_rate)
        return self.cpu_overhead + nbytes / rate

    def gpu_seconds(self, nbytes: int, launches: int = 1) -> float:
        return launches * self.launch_overhead + nbytes / self.gpu_rate

    def link_seconds(self, nbytes: int, copies: int = 1) -> float:
        return copies * self.copy_overhead + nbytes / self.link_rate


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    memory: int | None
    """Its capacity in bytes, where known."""
    modelled: bool = False
    """Whether its times come from a model instead of a clock."""
    granule: int = 512
    """Allocations round up to this many bytes."""


@dataclass(frozen=True, slots=True)
class Machine:
    costs: Costs
    gpu: Gpu | None
    piece_bytes: int
    """The largest single copy over the link."""
    depth: int
    """How many chunks of a stage are on the device at once."""
    missing: str = ""
    """Why there is no GPU, and how to get one."""
