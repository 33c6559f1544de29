"""Sweeping a call's size, with every free step first on the CPU and then on the GPU."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from residency.api.running import run_call
from residency.core.costs import Side
from residency.core.errors import InputError, OptionError, PlanError, ResidencyError
from residency.core.pieces import chunk_of
from residency.core.spec import Spec, resized
from residency.core.trees import map_leaves
from residency.core.units import KIB, MIB, format_bytes, parse_bytes
from residency.distributed.cluster import cluster_of
from residency.distributed.remote import on_one_worker
from residency.executor.call import Call
from residency.io.regions import Region
from residency.ir.nodes import Value, ValueId
from residency.measure.autotuner import fully_measured, on_one_side, with_costs
from residency.measure.laps import clocked, laps
from residency.report.breakeven import Breakeven, Point
from residency.runtime.registry import open_context
from residency.runtime.sampling import synthetic
from residency.trace.inputs import looks_like_array
from residency.trace.trace import Trace

_SMALLEST = 1 * KIB
_STEP = 4
#: Until the GPU has won twice, the sweep goes on past the given size, this far.
_LARGEST, _LARGEST_SIMULATED = 256 * MIB, 16 * MIB
#: It ends after a size at which a run takes longer.
_SLOWEST = 2.0
_MOST_REPEATS = 15
_SECONDS_OF_REPEATS = 0.1


def breakeven(call: Call, sizes: Any) -> Breakeven:
    if cluster := cluster_of(call):
        return on_one_worker(breakeven, call, cluster, Spec.of, sizes)
    call = call.on_some_device()
    call.options = replace(call.options, strategy="auto", progress=False)
    trace = call.trace(fresh=True, refusal="breakeven times one graph, so it allows none.")
    arguments = [v for v in trace.inputs[: trace.arguments] if v.spec.ndim and v.spec.size]
    if not arguments:
        raise InputError(f"{call.name} has no array to resize.\nPass an array, or a Spec.")
    if all(op.traits.only for op in trace.graph().operations):
        raise PlanError(
            f"{call.name} has no step that can run on both sides, so there is no break-even.\n"
            "Its plan says what holds each step to its side."
        )
    largest = max(arguments, key=lambda value: value.spec.nbytes)
    axes, given = _tied(trace, largest), largest.spec.shape[0]
    row = largest.spec.nbytes // given
    gpu = open_context(call.options.device).device.gpu
    most = max(given, (_LARGEST_SIMULATED if gpu.modelled else _LARGEST) // row)
    points: list[Point] = []
    failures: list[tuple[int, Exception]] = []
    for length in _sweep(given, row, most) if sizes is None else _chosen(sizes, row):
        wins = [p.measured_gpu < p.measured_cpu for p in points[-2:]]
        slow = points and max(points[-1].measured_cpu, points[-1].measured_gpu) > _SLOWEST
        if sizes is None and (slow or (length > given and wins == [True, True])):
            break
        try:
            points.append(_point(_resized(call, axes, length), length * row))
        except (ResidencyError, IndexError, MemoryError, ValueError) as error:
            failures.append((length * row, error.with_traceback(None)))
    if not points:
        raise failures[-1][1]
    names = ", ".join(value.name for value in arguments if value.id in axes)
    remarks = [f"Sizes are those of {largest.name}, along its first axis. Resized: {names}."]
    remarks += [f"{format_bytes(n)} did not run: {str(e).splitlines()[0]}" for n, e in failures]
    if gpu.modelled:
        remarks.append("The GPU's times are modelled, not measured: no GPU ran.")
    return Breakeven(f"{call.title}\non {gpu.name}", points, remarks, gpu.modelled)


def _sweep(given: int, row: int, most: int) -> list[int]:
    lengths = {max(round(given * float(_STEP) ** power), 1) for power in range(-20, 20)}
    return sorted(n for n in lengths if n == given or (n * row >= _SMALLEST and n <= most))


def _chosen(sizes: Any, row: int) -> list[int]:
    if not isinstance(sizes, Sequence | np.ndarray) or isinstance(sizes, str) or not len(sizes):
        raise OptionError(f'sizes={sizes!r} lists no sizes.\nGive some, as in ["1MiB", "1GiB"].')
    return sorted({max(parse_bytes(size, "sizes") // row, 1) for size in sizes})


def _tied(trace: Trace, largest: Value) -> dict[ValueId, int]:
    """The axis of each argument that must stay as long as the first axis of the largest."""
    ties: nx.Graph[tuple[ValueId, int]] = nx.Graph()
    ties.add_node((largest.id, 0))
    for op in trace.operations.values():
        values = (*op.inputs, *op.outputs)
        for rule in op.traits.rules:
            axes = zip(values, (*rule.inputs, *rule.outputs), strict=True)
            nx.add_path(ties, [(value.id, axis) for value, axis in axes if axis is not None])
        if not op.traits.rules:  # Only equal shapes suggest that its arrays go together.
            nx.add_path(ties, [(v.id, 0) for v in values if v.spec.shape == largest.spec.shape])
    tied = sorted(nx.node_connected_component(ties, (largest.id, 0)), reverse=True)
    return {key: axis for key, axis in tied if key[0] < 0 and key[1] < trace.arguments}


def _resized(call: Call, axes: dict[ValueId, int], length: int) -> Call:
    """Real data is cut short or repeated. A `Spec` gets synthetic data."""
    numbers = iter(range(2**62))

    def resize(leaf: Any) -> Any:
        if not looks_like_array(leaf):
            return leaf
        axis = axes.get((-1, next(numbers)))
        if isinstance(leaf, Spec):
            return synthetic(resized(leaf, axis, length))
        if isinstance(leaf, Region):  # Reading is not what is timed.
            leaf = np.asarray(chunk_of(leaf, axis, range(length)))
        if axis is None:
            return leaf
        repeats = [-(-length // n) if at == axis else 1 for at, n in enumerate(leaf.shape)]
        return chunk_of(np.tile(chunk_of(leaf, axis, range(length)), repeats), axis, range(length))

    args, kwargs = map_leaves(resize, (list(call.args), call.kwargs))
    return replace(call, args=args, kwargs=kwargs)


def _point(call: Call, nbytes: int) -> Point:
    trace, context = call.trace(fresh=True), open_context(call.options.device)
    costs = fully_measured(trace, trace.graph(call.delivery), call.request(), context)

    def times(side: Side) -> tuple[float, float]:
        placed = replace(call, advice=lambda g, r: on_one_side(side, g, with_costs(r, costs)))
        run = run_call(placed)
        predicted = run.plan.seconds
        if run.modelled and side == "gpu":
            return predicted, predicted
        del run  # Its memory goes back to the pool, as it would in a loop.
        call_again = functools.partial(run_call, placed)
        taken = laps(lambda: clocked(call_again), _MOST_REPEATS, _SECONDS_OF_REPEATS, least=2)
        return predicted, statistics.median_low(taken)

    cpu, gpu = times("cpu"), times("gpu")
    return Point(
        nbytes=nbytes,
        predicted_cpu=cpu[0],
        measured_cpu=cpu[1],
        predicted_gpu=gpu[0],
        measured_gpu=gpu[1],
    )
