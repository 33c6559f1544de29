"""What the planner knows of a machine: its GPU, if any, and what work costs on each side."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from residency.core.records import record

Side = Literal["cpu", "gpu"]


@record()
class Timing:
    """What an operation takes on one side, on one thread."""

    per_call: float
    seconds: float
    """For all of its data, besides that."""


@dataclass(frozen=True, slots=True, eq=False)
class Timings:
    """What has been measured of one graph, by operation and side."""

    figures: Mapping[tuple[int, Side], Timing] = field(default_factory=dict)
    corrections: Mapping[tuple[int, Side], float] = field(default_factory=dict)
    """What the operation's stage really took, over what the figures alone predict."""


NO_TIMINGS = Timings()


class StoredValue(NamedTuple):
    """An input that is read from storage, or a result that is written there."""

    id: tuple[int, int]
    compression: str
    storage_chunk: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Costs:
    """Rates in bytes a second, overheads in seconds.

    The defaults are round estimates for a data-centre GPU on PCIe. Calibration replaces them.
    """

    threads: int = 1
    efficiency: float = 0.7
    """What each further thread adds to arithmetic, as a share of the first."""
    cpu_rate: float = 4e9
    """Bytes that one thread reads and writes in a NumPy operation that has not been timed."""
    cpu_overhead: float = 2e-6
    """For each such operation."""
    copy_rates: tuple[float, float] = (8e9, 40e9)
    """Copying host memory with one thread, and with all."""
    fresh_rates: tuple[float, float] = (2.5e9, 20e9)
    """The same, into memory that has never been touched."""
    thread_overhead: float = 200e-6
    """Sharing a stage out over threads."""
    cpu_chunk_overhead: float = 50e-6
    """For each chunk and operation, while all threads compete for the GIL."""

    gpu_rate: float = 1.5e12
    launch_overhead: float = 15e-6
    up_rate: float = 40e9
    down_rate: float = 40e9
    link_rate: float = 25e9
    """Each way, while the other way is busy too."""
    staging: tuple[tuple[int, float], ...] = ((2**23, 1e-3), (2**26, 4e-3), (2**29, 22e-3))
    """The seconds that helpers take to stage so many bytes, beside a busy link."""
    copy_overhead: float = 10e-6
    stage_overhead: float = 300e-6
    """Running a stage that has no data."""
    gpu_chunk_overhead: float = 200e-6
    """Issuing one chunk's copies and events."""

    file_rate: float = 1.5e9
    """Reading or writing a cached file, on one thread. The codecs' rates are of decoded bytes."""
    decoding_rate: float = 0.7e9
    encoding_rate: float = 0.15e9
    gpu_encoding_rate: float = 6e9

    calibrated: bool = False
    timings: Timings = NO_TIMINGS
    stored: tuple[StoredValue, ...] = ()

    def speed_up(self, threads: int) -> float:
        return 1 + self.efficiency * (min(threads, self.threads) - 1)

    def copy_seconds(self, nbytes: int, threads: int, *, fresh: bool = False) -> float:
        one, together = self.fresh_rates if fresh else self.copy_rates
        return nbytes / min(one * self.speed_up(threads), max(one, together))

    def staging_seconds(self, nbytes: int) -> float:
        """On straight lines through the known points, and on beyond the last."""
        at = bisect.bisect(points := ((0, 0.0), *self.staging), (nbytes,), 1, len(self.staging))
        (low, least), (high, most) = points[at - 1 : at + 1]
        return least + (most - least) * (nbytes - low) / (high - low)

    def gpu_seconds(self, nbytes: int) -> float:
        return self.launch_overhead + nbytes / self.gpu_rate

    def link_seconds(self, nbytes: int) -> float:
        return self.copy_overhead + nbytes / self.link_rate


@dataclass(frozen=True, slots=True)
class LinkRate:
    """The most that the link moves each way, in bytes a second."""

    alone: float
    both: float
    """While the other way is busy too."""
    basis: str


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    memory: int | None
    """Its capacity in bytes, where known."""
    modelled: bool = False
    """Whether its times come from a model instead of a clock."""
    granule: int = 512
    """Allocations round up to this many bytes."""
    encodes: bool = False
    """Whether it can make zstd frames."""


UNKNOWN_GPU = Gpu("a CUDA GPU", None)


@dataclass(frozen=True, slots=True)
class Machine:
    costs: Costs = field(hash=False)
    """Every call hashes its machine, and these would take most of that time."""
    gpu: Gpu | None
    piece_bytes: int
    """The largest single copy over the link."""
    depth: int
    """How many chunks of a stage are on the device at once."""
    direct_bytes: int
    """The most that a stage on whole arrays moves each way without the conveyor."""
    smallest_pooled: int
    """The smallest result that comes down in place."""
    smallest_encoded: int
    """The smallest result that is compressed before it comes down."""
    missing: str = ""
    """Why there is no GPU, and how to get one."""

    @property
    def modelled(self) -> bool:
        return self.gpu is not None and self.gpu.modelled
