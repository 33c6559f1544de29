"""Planning and running a call, here or on its cluster."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.errors import InputError, PlanError
from residency.core.namespaces import xp
from residency.core.spec import Spec, is_ragged
from residency.graph.labels import labelled
from residency.graph.mutations import Mutated
from residency.graph.recording import Recording
from residency.io.regions import Region
from residency.pipelines.agreement import on_host
from residency.pipelines.attempts import run_here
from residency.pipelines.audits import warn_of_faults
from residency.pipelines.call import Call
from residency.pipelines.cluster.driver import run_on_cluster
from residency.pipelines.cluster.forecasts import plan_on_cluster
from residency.pipelines.planning import prepare
from residency.report.plan import Plan
from residency.report.run import Run
from residency.runtime.outlets import writable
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


def for_the_caller(
    call: Call,
    recording: Recording | None = None,
    amended: Callable[[Recording], Call] | None = None,
) -> Run:
    """Like `run_call`. It also writes changed arguments back, and gives results their labels."""
    traces: list[tuple[Recording, dict[int, Any]]] = []

    def noting(traced: Recording) -> Call:
        traces.append((traced, _targets(traced)))
        return amended(traced) if amended else call

    run = run_call(call, recording, noting)
    (traced, targets), result = traces[-1], run.result
    if targets:
        for number, array in result.arrays.items():
            _write(targets[number], array)
        result = result.result
    if labels := traced.labels:
        sunk = call.outlets.returned() if call.outlets else ()
        written = {path[bool(targets) :][:at] for path in sunk for at in range(len(path) + 1)}
        result = labelled(result, {p: each for p, each in labels.items() if p not in written})
    return run if result is run.result else replace(run, result=result)


def _targets(recording: Recording) -> dict[int, Any]:
    """The arguments that are to be written back, by their numbers."""
    targets = {}
    for number in recording.result.arrays if type(recording.result) is Mutated else ():
        name, key = recording.inputs[number].name, (-1, number)
        if (array := recording.on_host.get(key)) is None:
            targets[number] = recording.on_device[key]
        else:
            if isinstance(array, Region) and array.backend.origin is None:
                raise InputError(
                    f"{name} comes from rs.open, which only reads.\n"
                    "Return the new value, and give its path as out."
                )
            origin = array.backend.origin if isinstance(array, Region) else array
            targets[number] = Region.of(writable(name, origin))
    return targets


def _write(target: Any, array: Any) -> None:
    if isinstance(target, Region):
        target.write(np.asarray(on_host(array)))
    else:
        target[...] = xp(target).asarray(array)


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
