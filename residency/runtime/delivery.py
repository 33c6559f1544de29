"""Handing results to the caller, so that none shares storage with an input or with another."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from residency.core.spec import storage_of
from residency.core.trees import keyed_leaves, map_leaves, replaced
from residency.devices.protocol import Device, DeviceArray
from residency.io.foreign import backend_of
from residency.io.regions import Hosted, Region
from residency.ir.calls import values_in
from residency.ir.nodes import Value, ValueId
from residency.runtime.output_targets import OutputTargets
from residency.runtime.stage_io import io_pool_for
from residency.runtime.store import Store
from residency.trace.trace import Trace


def to_the_caller(trace: Trace, store: Store) -> Any:
    """The result on the host. What has a target is written there, if no stage has done so."""
    result, output_targets = trace.result, store.budget.output_targets
    if output_targets is not None:
        output_targets.settle(trace)
        _write_the_rest(output_targets, store)
        result = replaced(
            result, {p: None for p, _ in keyed_leaves(result) if output_targets.is_assigned(p)}
        )
    if Region in map(type, store.host.values()):
        _load(values_in(result), trace, store)
    result = _on_the_host(result, store.host, trace.on_host.values())
    if output_targets is None:
        return result
    with contextlib.closing(io_pool_for(store)) as pool:
        for sink, held in output_targets.waiting():
            pool.copy(sink, held)
    return replaced(result, output_targets.returned())


def _write_the_rest(output_targets: OutputTargets, store: Store) -> None:
    with contextlib.closing(io_pool_for(store)) as pool:
        for path, leaf in output_targets.unwritten():
            sink = output_targets.open(path, 0)
            array = store.host[leaf.id] if isinstance(leaf, Value) else np.asarray(leaf)
            pool.copy(sink, backend_of(sink.name, array))


def _load(values: Iterable[Value], trace: Trace, store: Store) -> None:
    stored = {v: held for v in values if isinstance(held := store.host[v.id], Region)}
    store.budget.check_results(stored, trace)
    with contextlib.closing(io_pool_for(store)) as pool:
        store.host.update({value.id: pool.load(held.backend) for value, held in stored.items()})


def _on_the_host(result: Any, stored: Mapping[ValueId, Any], inputs: Iterable[Hosted]) -> Any:
    taken = {id(storage_of(array)) for array in inputs if isinstance(array, np.ndarray)}

    def deliver(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return _plain(leaf)
        array = stored[leaf.id]
        if not array.ndim:
            return array[()]
        if (storage := id(storage_of(array))) in taken or not array.flags.writeable:
            return array.astype(leaf.spec.dtype, order="C")
        taken.add(storage)
        return array

    return map_leaves(deliver, result)


def on_the_device(
    result: Any,
    stored: Mapping[ValueId, DeviceArray],
    inputs: Iterable[DeviceArray],
    device: Device,
    copied: Callable[[DeviceArray], DeviceArray],
) -> Any:
    taken = {device.storage(array) for array in inputs}

    def deliver(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return _plain(leaf)
        array = stored[leaf.id]
        storage = device.storage(array)
        if storage in taken or not getattr(array.flags, "writeable", True):
            return copied(array)
        taken.add(storage)
        return array

    return map_leaves(deliver, result)


def _plain(leaf: Any) -> Any:
    """A masked array or a matrix may be a view too."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
