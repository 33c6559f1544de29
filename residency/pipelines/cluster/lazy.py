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
from residency.graph.inputs import snapshot
from residency.graph.labels import labelled
from residency.graph.mutations import Mutated
from residency.graph.nodes import Value
from residency.graph.recording import Recording
from residency.graph.witness import later_check
from residency.io.sharing import shared
from residency.io.suitability import is_dask
from residency.pipelines.call import Call
from residency.pipelines.cluster.blocks import Block
from residency.pipelines.cluster.briefs import Brief
from residency.pipelines.cluster.crew import Cluster, Crew
from residency.pipelines.cluster.graphs import TaskGraph
from residency.pipelines.cluster.jobs import Job
from residency.pipelines.cluster.layouts import Layout
from residency.pipelines.cluster.supplies import Supplies
from residency.runtime.station import Tuning


def lazily(call: Call) -> Any:
    import dask.array

    call = replace(call, cluster=call.cluster or _default_cluster(call))
    if call.cluster is not None and not call.cluster.addresses():
        # An adaptive cluster starts workers only once it has work. Each task then sees what it has.
        call.cluster.crew = Crew(Tuning().machine(UNKNOWN_GPU), {})
    call.check_runnable()
    recording = call.trace(fresh=True)
    if type(recording.result) is Mutated:
        raise OptionError(
            "A call on Dask arrays computes nothing yet, so it takes no mutates.\n"
            "Return the new value."
        )
    crew = call.cluster.crew if call.cluster else Crew.local(call.options.device)
    job = Job(call, recording, crew)
    graph, token = recording.graph(), uuid.uuid4().hex
    others = [value for value in graph.on_host if not is_dask(job.inputs[value.id])]
    sources = {v.id: found for v in others if (found := shared(v.name, job.inputs[v.id]))}
    # The caller may change an array before the graph runs.
    inputs = job.inputs | {v.id: snapshot(job.inputs[v.id]) for v in others if v.id not in sources}
    promised, whole = _promises(recording)
    fleet = replace(
        job.fleet, workers=1, gpu_workers=1, largest_slab=None, filed=sources, whole=whole
    )
    script = replace(job.script(graph, fleet), sources=sources)
    tasks = TaskGraph(token)
    supplies = Supplies(tasks, inputs, {}, {}, {v.id: spec for v, spec in promised.items()})
    brief, kernels = (
        Brief.of(script, token, crew.seats),
        (op for op in graph.operations if op.traits.is_kernel),
    )
    brief.script.check = later_check([(op.name, recording.bodies[op.id]) for op in kernels])
    layout = Layout(brief, tasks, supplies, lambda *_: None, None)
    for at in range(len(script.phases)):
        layout.add(at)
    arrays = {}
    for value in (value for value in graph.results if value.id[0] >= 0):
        axis, blocks = supplies.as_it_lies(value)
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

    return labelled(map_leaves(lazy, recording.result), recording.labels)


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


def _promises(recording: Recording) -> tuple[dict[Value, Spec], set[int]]:
    """What each value must turn out to be, and the operations that read unknown lengths."""
    promised, unknown, whole = dict[Value, Spec](), set[Value](), set[int]()
    for op in recording.operations.values():
        if not unknown.isdisjoint(op.inputs):
            whole.add(op.id)
        declared = recording.bodies[op.id].declared
        for at, value in enumerate(op.outputs):
            promised[value] = declared[at] if declared else value.spec
            if op.id in whole and recording.guess_behind(value) and not declared:
                promised[value] = Spec([None] * value.spec.ndim, value.spec.dtype)
            if None in promised[value].shape:
                unknown.add(value)
    return promised, whole
