"""The executor's loop: run what is known, and plan the rest again.

It serves a wrong guess, a lack of memory and a lost worker, here or on a cluster. A call with graph
breaks goes through it once for each stretch between them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, closing
from typing import Any

from residency.core.progress import Bar
from residency.executor.audits import warn_of_faults
from residency.executor.call import Call
from residency.report.plan import Plan, Title
from residency.report.run import Run, log_run
from residency.report.segments import joined_plans
from residency.runtime.host_budget import HostBudget
from residency.runtime.registry import idle_bytes
from residency.trace.outcome import Outcome
from residency.trace.trace import Trace


class Runner(ABC):
    """One call's run."""

    def __init__(self, call: Call, started: float) -> None:
        self._call, self._started, options = call, started, call.options
        bar = Bar(call.name, options.progress) if options.progress else None
        self._budget = HostBudget(options.host_limit, options.scratch, None, bar, idle_bytes)
        self._plans: list[Plan] = []

    def run(self, trace: Trace, *, is_last: bool = False) -> Outcome:
        call, self._is_last = self._call, is_last
        check = trace.first.check_arguments
        if call.output_targets is not None:
            call.output_targets.begin(trace, self._budget.scratch)
            self._budget.output_targets = call.output_targets if is_last else None
        with self._running(trace):
            while (revised := self._advance(trace)) is not None:
                trace = revised
            if check is not None:
                check()
            self._plans.append(self._plan(Title(call.name, trace.first.parameters)))
            return self._outcome(trace)

    def finish(self, trace: Trace) -> Run:
        """Run the call's last trace, and give an account of them all."""
        with closing(self):
            outcome = self.run(trace, is_last=True)
        if self._call.keep is not None:
            self._call.keep(outcome.buffers)
        run = self._account(outcome.result, joined_plans(self._plans, trace.breaks))
        log_run(self._call.name, run)
        warn_of_faults(self._call.name, run.audit)
        return run

    def close(self) -> None:
        self._budget.close()

    @abstractmethod
    def _running(self, trace: Trace) -> AbstractContextManager[object]:
        """However the block ends, no work is under way afterwards."""

    @abstractmethod
    def _advance(self, trace: Trace) -> Trace | None:
        """Plan what is left, and run as much as holds. Gives the trace to go on with, if any."""

    @abstractmethod
    def _plan(self, title: Title) -> Plan:
        """That of the trace which has just run."""

    @abstractmethod
    def _outcome(self, trace: Trace) -> Outcome: ...

    @abstractmethod
    def _account(self, result: Any, plan: Plan) -> Run: ...
