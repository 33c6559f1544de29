"""A call on Dask arrays as a Dask graph, for any scheduler.

Nobody watches it run, so it cannot be planned again. Lengths that depend on the data become Dask's
unknown lengths, and what reads them runs on whole arrays. Any other guess is checked where it
leaves its task.
"""

from __future__ import annotations

import contextlib
import math
import sys
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from residency.core.costs import UNKNOWN_GPU
from residency.core.errors import OptionError
from residency.core.spec import Spec
from residency.core.trees import map_leaves
from residency.distributed.blocks import Block
from residency.distributed.cluster import Cluster, WorkerPool, cluster_of
from residency.distributed.graphs import TaskGraph
from residency.distributed.halo_exchange import HaloExchange
from residency.distributed.partitioned_call import PartitionedCall
from residency.distributed.phase_tasks import PhaseTasks
from residency.distributed.task_context import TaskContext
from residency.executor.call import Call
from residency.io.sharing import shared
from residency.io.suitability import is_dask
from residency.ir.nodes import Value
from residency.runtime.device_context import Tuning
from residency.trace.inputs import snapshot
from residency.trace.labels import labelled
from residency.trace.mutations import Mutated
from residency.trace.state_check import later_check
from residency.trace.trace import Trace

_NO_BREAKS = "A call on Dask arrays computes nothing yet, so it can have none; run(...) can."


def lazily(call: Call) -> Any:
    import dask.array

    call = replace(call, cluster=(cluster := cluster_of(call) or _default_cluster(call)))
    if cluster is not None and not cluster.addresses():
        # An adaptive cluster starts workers only once it has work. Each task then sees what it has.
        cluster.pool = WorkerPool(Tuning().machine(UNKNOWN_GPU), {})
    call.check_runnable()
    trace = call.trace(fresh=True, refusal=_NO_BREAKS)
    if type(trace.result) is Mutated:
        raise OptionError(
            "A call on Dask arrays computes nothing yet, so it takes no mutates.\n"
            "Return the new value."
        )
    pool = cluster.pool if cluster else WorkerPool.local(call.options.device)
    job = PartitionedCall(call, trace, pool)
    graph, token = trace.graph(), uuid.uuid4().hex
    others = [value for value in graph.on_host if not is_dask(job.inputs[value.id])]
    sources = {v.id: found for v in others if (found := shared(v.name, job.inputs[v.id]))}
    # The caller may change an array before the graph runs.
    inputs = job.inputs | {v.id: snapshot(job.inputs[v.id]) for v in others if v.id not in sources}
    promised, whole = _promises(trace)
    resources = replace(
        job.resources, workers=1, gpu_workers=1, largest_slab=None, filed=sources, whole=whole
    )
    program = replace(job.program(graph, resources), sources=sources)
    tasks = TaskGraph(token)
    exchange = HaloExchange(tasks, inputs, {}, {}, {v.id: spec for v, spec in promised.items()})
    task_context, kernels = (
        TaskContext.of(program, token, pool.assignments),
        (op for op in graph.operations if op.traits.is_kernel),
    )
    task_context.program.check = later_check([(op.name, trace.bodies[op.id]) for op in kernels])
    layout = PhaseTasks(task_context, tasks, exchange, lambda *_: None, None)
    for at in range(len(program.phases)):
        layout.add(at)
    arrays = {}
    for value in (value for value in graph.results if value.id[0] >= 0):
        axis, blocks = exchange.as_it_lies(value)
        chunks = _chunks(promised[value], axis, blocks)
        arrays[value] = tasks.as_array(value.name, value.spec, axis, blocks, tuple(chunks))
    for key, data in tasks.unsent.items():
        tasks.add_data(key, data)
    finished = tasks.finished()

    def lazy(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if (array := arrays.get(leaf)) is not None:
            return dask.array.Array(finished, array.name, array.chunks, array.dtype)
        array = inputs[leaf.id]
        return (
            array.copy() if is_dask(array) else dask.array.from_array(np.array(array), name=False)
        )

    return labelled(map_leaves(lazy, trace.result), trace.labels)


def _chunks(spec: Spec, axis: int | None, blocks: Sequence[Block]) -> list[tuple[float, ...]]:
    chunks: list[tuple[float, ...]] = [(math.nan if n is None else n,) for n in spec.shape]
    if axis is not None:
        chunks[axis] = tuple(math.nan if None in spec.shape else len(b.span) for b in blocks)
    return chunks


def _default_cluster(call: Call) -> Cluster | None:
    """That of the client which Dask itself would compute the result with."""
    with contextlib.suppress(KeyError, ValueError, OptionError):
        client = sys.modules["distributed"].default_client()
        if not client.asynchronous and client.status == "running":
            return Cluster(client, call.options.device)
    return None


def _promises(trace: Trace) -> tuple[dict[Value, Spec], set[int]]:
    """What each value must turn out to be, and the operations that read unknown lengths."""
    promised, unknown, whole = dict[Value, Spec](), set[Value](), set[int]()
    for op in trace.operations.values():
        if not unknown.isdisjoint(op.inputs):
            whole.add(op.id)
        declared = trace.bodies[op.id].declared
        for at, value in enumerate(op.outputs):
            promised[value] = declared[at] if declared else value.spec
            if op.id in whole and trace.guess_behind(value) and not declared:
                promised[value] = Spec([None] * value.spec.ndim, value.spec.dtype)
            if None in promised[value].shape:
                unknown.add(value)
    return promised, whole
