"""Planning and running a call, here or on its cluster."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from residency.api.agreement import on_host
from residency.core.errors import InputError, PlanError
from residency.core.namespaces import xp
from residency.core.spec import Spec, is_ragged
from residency.distributed.cluster import cluster_of
from residency.distributed.driver import ClusterRunner
from residency.distributed.forecasts import plan_on_cluster
from residency.executor.call import Call
from residency.executor.local import LocalRunner
from residency.executor.loop import Runner
from residency.executor.planning import prepare
from residency.io.regions import Region
from residency.report.plan import Plan
from residency.report.run import Run
from residency.runtime.output_targets import writable
from residency.runtime.results import MismatchError
from residency.trace.labels import labelled
from residency.trace.mutations import Mutated
from residency.trace.revision import with_kept_as_results
from residency.trace.trace import Trace


def plan_of(call: Call) -> Plan:
    for name, leaf in call.arrays():
        if isinstance(leaf, Spec) and is_ragged(leaf):
            raise InputError(f"{name} is {leaf}, and a plan needs every length.\nGive a number.")
    trace = call.trace(fresh=True, reads_data=False)
    if cluster := cluster_of(call):
        plan: Plan = plan_on_cluster(
            call, with_kept_as_results(trace) if trace.breaks else trace, cluster.pool
        )
    else:
        graph = trace.graph("cpu" if trace.breaks else call.delivery)
        prepared = prepare(call, trace, graph)
        plan = Plan(call.title, graph, prepared.request, prepared.schedule)
    plan._breaks = tuple(trace.breaks)
    return plan


def for_the_caller(
    call: Call,
    trace: Trace | None = None,
    amended: Callable[[Trace], Call] | None = None,
) -> Run:
    """Like `run_call`. It also writes changed arguments back, and gives results their labels."""
    traces: list[tuple[Trace, dict[int, Any]]] = []

    def noting(traced: Trace) -> Call:
        traces.append((traced, _targets(traced.first, traced.result)))
        return amended(traced) if amended else call

    run = run_call(call, trace, noting)
    (traced, targets), result = traces[-1], run.result
    if targets:
        for number, array in result.arrays.items():
            _write(targets[number], array)
        result = result.result
    if labels := traced.labels:
        sunk = call.output_targets.returned() if call.output_targets else ()
        written = {path[bool(targets) :][:at] for path in sunk for at in range(len(path) + 1)}
        result = labelled(result, {p: each for p, each in labels.items() if p not in written})
    return run if result is run.result else replace(run, result=result)


def _targets(trace: Trace, result: Any) -> dict[int, Any]:
    """The arguments that are to be written back, by their numbers."""
    targets = {}
    for number in result.arrays if type(result) is Mutated else ():
        name, key = trace.inputs[number].name, (-1, number)
        if (array := trace.on_host.get(key)) is None:
            targets[number] = trace.on_device[key]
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
    trace: Trace | None = None,
    amended: Callable[[Trace], Call] | None = None,
) -> Run:
    """`trace` is a trace made already. `amended` sees each, and gives the call to run."""
    call.check_runnable()
    started = time.perf_counter()
    trace = trace or traced_to_run(call, started)
    try:
        return execute(amended(trace) if amended else call, trace, started)
    except (MismatchError, PlanError):
        if not trace.samples.used_memory:
            raise
    trace = traced_to_run(call, started, fresh=True)  # A kernel may have changed since its sample.
    return execute(amended(trace) if amended else call, trace, started)


def traced_to_run(call: Call, started: float, *, fresh: bool = False) -> Trace:
    """The call's last trace. The work before its graph breaks has run."""
    return call.trace(fresh=fresh, runner=functools.partial(runner_for, call, started))


def execute(call: Call, trace: Trace, started: float) -> Run:
    runner = trace.runner if isinstance(trace.runner, Runner) else runner_for(call, started)
    return runner.finish(trace)


def runner_for(call: Call, started: float) -> Runner:
    cluster = cluster_of(call)
    return ClusterRunner(call, cluster, started) if cluster else LocalRunner(call, started)
