"""`verify` and `breakeven` on a cluster. They are about one GPU, so one worker does them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from residency.core.trees import map_leaves
from residency.distributed.cluster import Cluster
from residency.distributed.gpu_assignment import GpuAssignment
from residency.executor.call import Call
from residency.io.regions import Region

T = TypeVar("T")


def on_one_worker(
    function: Callable[..., T],
    call: Call,
    cluster: Cluster,
    stand_in: Callable[[Region], Any],
    *more: Any,
) -> T:
    """`stand_in` gives what to send in the place of a source."""
    args, kwargs = map_leaves(
        lambda x: stand_in(x) if isinstance(x, Region) else x, (list(call.args), call.kwargs)
    )
    options = replace(call.options, client=None, progress=False, scratch=None)
    bare = Call(call.name, call.fn, call.arg_names, args, kwargs, options)
    result: T = cluster.on_a_worker(_check, function, bare, *more)
    return result


def _check(assignment: GpuAssignment, function: Callable[..., T], call: Call, *more: Any) -> T:
    limit = assignment.limit(call.options.memory_limit)
    return function(
        replace(call, options=replace(call.options, device=assignment.device, memory_limit=limit)),
        *more,
    )
