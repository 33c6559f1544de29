"""A device with what runs share on it: a lock, threads, staging memory and the result pool."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from residency.core.costs import Costs, Gpu, Machine
from residency.core.crossings import Direction
from residency.core.errors import DeviceError
from residency.core.locks import lasting_lock
from residency.core.namespaces import device_library, xp
from residency.core.spec import HostArray, Spec
from residency.core.units import KIB, MIB, format_bytes
from residency.devices.protocol import Device, Meter, Relay, Session
from residency.runtime.memory import host_memory
from residency.runtime.pinned import PinnedBlock, ResultPool
from residency.runtime.threads import CORES, CancelScope, interruptible

T = TypeVar("T")

COSTS = Costs(threads=CORES)


@dataclass(frozen=True, slots=True)
class Tuning:
    """The conveyor's dimensions."""

    piece_bytes: int = 32 * MIB
    """The largest single copy, and the size of a staging slot."""
    slots: int = 14
    """Staging slots in each direction."""
    helpers: int = min(CORES, 15)
    """Threads that copy to or from staging, in each direction."""
    depth: int = 8
    """Chunks on the device at once."""
    lead: int = 1
    """Chunks that uploads run ahead of compute, in case a kernel blocks the issuing thread."""
    job_bytes: int = 16 * MIB
    """The most that one helper stages at a time. Several share a piece, to get it ready sooner."""
    smallest_job: int = 2 * MIB
    smallest_relayed: int = 1 * MIB
    """A stage whose chunks are all smaller leaves its copying to the helpers."""
    relay_lead: int = 3
    """Like `lead`, for relayed uploads, which go on while the issuing thread computes."""
    up_relays: int = min(CORES, 14)
    down_relays: int = min(CORES, 12)
    """Threads. Each copies only 2 to 5 GB/s from memory, so the link needs most of the cores."""
    up_burst: int = 1 * MIB
    down_burst: int = 2 * MIB
    """A thread's slots should stay in its cache. A download should fill a whole huge page."""
    direct_bytes: int = 4 * MIB
    """A stage on whole arrays that moves no more each way skips the conveyor."""
    smallest_pooled: int = 256 * KIB
    smallest_encoded: int = 64 * MIB
    encoded_bytes: int = 512 * MIB
    """How much is compressed at once. A batch of chunks of 4 MiB takes 0.1 s, however few."""
    pool_bytes: int = field(default_factory=lambda: host_memory() // 4)

    def machine(self, gpu: Gpu | None, missing: str = "") -> Machine:
        sizes = (self.piece_bytes, self.depth, self.direct_bytes, self.smallest_pooled)
        return Machine(COSTS, gpu, *sizes, self.smallest_encoded, missing)


class DeviceContext:
    def __init__(self, device: Device, tuning: Tuning | None = None) -> None:
        self.device = device
        self.tuning = tuning = tuning or Tuning()
        self.machine = tuning.machine(device.gpu)
        self.lock = lasting_lock()
        threads = functools.partial(ThreadPoolExecutor, initializer=device.bind_thread)
        self._issuer = threads(1, "residency-issue")
        self.fillers = threads(tuning.helpers, "residency-fill")
        self.drainers = threads(tuning.helpers, "residency-drain")
        self.results = ResultPool(device, self.fillers, tuning.pool_bytes, tuning.smallest_pooled)
        self._staging: dict[Direction, PinnedBlock] = {}
        self._relays: dict[Direction, Relay | None] = {}
        self._relay_slots: list[PinnedBlock] = []

    @property
    def staging_bytes(self) -> int:
        return sum(block.nbytes for block in (*self._staging.values(), *self._relay_slots))

    def issue(
        self, scope: CancelScope, session: Session, function: Callable[[], T], work: object = None
    ) -> T:
        """Call `function` on the one thread that issues this device's work.

        That thread outlives runs, so per-thread caches such as cuFFT's plans stay warm, and Ctrl-C
        never lands in the middle of its work.
        """

        def issuing() -> T:
            device_library.set(self._library)
            with session.issuing(work):
                return function()

        return interruptible(self._issuer.submit(scope.admit, issuing))

    def visit(
        self, scope: CancelScope, session: Session, function: Callable[[], T], *, aside: bool
    ) -> T:
        """Like `issue`, for work with no user's code, which leaves that thread's caches alone.

        It runs on this thread, to spare two hand-offs. With `aside`, that is not the main one,
        where any signal's handler could raise while other threads still use the work's memory.
        """

        def visiting() -> T:
            device_library.set(self._library)
            with session.visiting():
                return function()

        if aside and threading.current_thread() is threading.main_thread():
            return interruptible(self._issuer.submit(scope.admit, visiting))
        return scope.call(visiting)

    def _library(self) -> Any:
        return xp(self.device.empty(Spec(0, bool)))

    def staging(self, direction: Direction, nbytes: int) -> HostArray:
        """At least this much pinned memory. Whatever it gave before must be out of use."""
        if direction not in self._staging or self._staging[direction].nbytes < nbytes:
            self._staging.pop(direction, None)
            most = self.tuning.slots * self.tuning.piece_bytes
            rounded = min(1 << (nbytes - 1).bit_length(), most)
            self._staging[direction] = self._pinned(max(nbytes, rounded))
        return self._staging[direction].memory

    def relay(self, direction: Direction) -> Relay | None:
        def slots(nbytes: int) -> HostArray:
            self._relay_slots.append(self._pinned(nbytes))
            return self._relay_slots[-1].memory[:nbytes]

        if direction not in self._relays:
            tuning = self.tuning
            up, down = (tuning.up_relays, tuning.up_burst), (tuning.down_relays, tuning.down_burst)
            threads, burst = up if direction == "up" else down
            with contextlib.suppress(DeviceError):  # The helpers may have their slots already.
                self._relays[direction] = self.device.relay(direction, threads, burst, slots)
        return self._relays.get(direction)

    def _pinned(self, nbytes: int) -> PinnedBlock:
        block = PinnedBlock(nbytes)
        block.pin(self.device, self.fillers)
        if not block.pinned:
            raise DeviceError(
                f"The system refused to pin {format_bytes(block.nbytes)} of host memory for "
                'staging.\nFree some memory, lower chunk_bytes, or use strategy="cpu".'
            )
        return block

    def release(self) -> None:
        """Free the staging memory, the device's caches, and the pooled blocks that are idle."""
        with CancelScope() as scope:
            scope.hold(self.lock)
            self.issue(scope, self.device.session(Meter()), lambda: None)
            for held in (self._relays, self._relay_slots, self._staging):
                held.clear()
            self.results.release()
