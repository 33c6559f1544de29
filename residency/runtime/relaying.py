"""The pieces of one stage that a relay carries, in one direction.

A relay orders nothing on the device's streams. So the issuing thread itself waits for its pieces,
before it uses what has gone up, and before it drops what has come down.
"""

from __future__ import annotations

import functools
from collections import deque

from residency.core.copies import is_audited
from residency.core.crossings import Direction
from residency.core.errors import DeviceError
from residency.core.spec import HostArray
from residency.devices.protocol import DeviceArray, Event, Relay, RelayJob, Tally
from residency.planner.schedule import Stage
from residency.runtime.device_context import DeviceContext
from residency.runtime.stopwatch import Stopwatch

#: A run that is stopped still waits for these.
_MOST_PENDING = 32


class Relaying:
    def __init__(
        self, context: DeviceContext, direction: Direction, stage: Stage, watch: Stopwatch
    ) -> None:
        self._context, self._direction, self._watch = context, direction, watch
        self._largest = max((each.largest for each in stage.transfers(direction)), default=0)
        self._pending: deque[tuple[RelayJob, str, int]] = deque()
        self.started = 0
        self.has_failed = False

    @functools.cached_property
    def relay(self) -> Relay | None:
        """An audit would see each burst as a copy, and on a thread that runs no Python."""
        if self._largest < self._context.tuning.smallest_relayed or is_audited():
            return None
        return self._context.relay(self._direction)

    def start(self, device: DeviceArray, host: HostArray, tally: Tally, after: Event) -> None:
        assert self.relay is not None
        self.join(self.started + 1 - _MOST_PENDING)
        job = self.relay.start(device, host, tally, after, timed=self._watch.is_timing)
        self._pending.append((job, tally.value, host.nbytes))
        self.started += 1

    def join(self, count: int) -> None:
        """Wait for the first so many pieces, and raise if one has failed."""
        while len(self._pending) > self.started - count:
            self._pending[0][0].wait()
            self._account()

    def wait(self) -> None:
        """Wait for all that are left, however they end."""
        for job, _, _ in self._pending:
            job.wait()

    def finish(self) -> None:
        """After `wait`: raise if one has failed."""
        while self._pending:
            self._account()

    def _account(self) -> None:
        job, name, nbytes = self._pending.popleft()
        try:
            job.check()
        except DeviceError:
            self.has_failed = True
            raise
        self._watch.relayed(job, self._direction, name, nbytes)
