"""Planning and running a call, here or on its cluster."""

from __future__ import annotations

import time
from collections.abc import Callable

from residency.core.errors import InputError, PlanError
from residency.core.spec import Spec, is_ragged
from residency.graph.recording import Recording
from residency.pipelines.attempts import run_here
from residency.pipelines.audits import warn_of_faults
from residency.pipelines.call import Call
from residency.pipelines.cluster.driver import run_on_cluster
from residency.pipelines.cluster.forecasts import plan_on_cluster
from residency.pipelines.planning import prepare
from residency.report.plan import Plan
from residency.report.run import Run
from residency.runtime.results import MismatchError


def plan_of(call: Call) -> Plan:
    for name, leaf in call.arrays():
        if isinstance(leaf, Spec) and is_ragged(leaf):
            raise InputError(f"{name} is {leaf}, and a plan needs every length.\nGive a number.")
    recording = call.trace(fresh=True, reads_data=False)
    if call.cluster is not None:
        return plan_on_cluster(call, recording, call.cluster.crew)
    graph = recording.graph(call.delivery)
    prepared = prepare(call, recording, graph)
    return Plan(call.title, graph, prepared.request, prepared.schedule)


def run_call(
    call: Call,
    recording: Recording | None = None,
    amended: Callable[[Recording], Call] | None = None,
) -> Run:
    """`recording` is a trace made already. `amended` sees each, and gives the call to run."""
    call.check_runnable()
    started = time.perf_counter()
    recording = recording or call.trace(fresh=False)
    try:
        return execute(amended(recording) if amended else call, recording, started)
    except (MismatchError, PlanError):
        if not recording.samples.used_memory:
            raise
    recording = call.trace(fresh=True)  # A kernel may have changed since it was sampled.
    return execute(amended(recording) if amended else call, recording, started)


def execute(call: Call, recording: Recording, started: float) -> Run:
    if call.cluster is None:
        run = run_here(call, recording, started)
    else:
        run = run_on_cluster(call, call.cluster, recording, started)
    warn_of_faults(call.name, run.audit)
    return run
