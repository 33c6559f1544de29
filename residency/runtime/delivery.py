"""Handing results to the caller, so that none shares storage with an input or with another."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from residency.core.spec import storage_of
from residency.core.trees import keyed_leaves, map_leaves, replaced
from residency.devices.protocol import Device, DeviceArray
from residency.graph.calls import values_in
from residency.graph.nodes import Value, ValueId
from residency.graph.recording import Recording
from residency.io.foreign import backend_of
from residency.io.regions import Hosted, Region
from residency.runtime.outlets import Outlets
from residency.runtime.stage_io import io_pool_for
from residency.runtime.store import Store


def to_the_caller(recording: Recording, store: Store) -> Any:
    """The result on the host. What has an outlet is written there, if no stage has done so."""
    result, outlets = recording.result, store.homes.outlets
    if outlets is not None:
        outlets.settle(recording)
        _write_the_rest(outlets, store)
        result = replaced(
            result, {p: None for p, _ in keyed_leaves(result) if outlets.is_assigned(p)}
        )
    if any(isinstance(array, Region) for array in store.host.values()):
        _load(values_in(result), store)
    result = _on_the_host(result, store.host, recording.on_host.values())
    if outlets is None:
        return result
    with contextlib.closing(io_pool_for(store)) as pool:
        for sink, held in outlets.waiting():
            pool.copy(sink, held)
    return replaced(result, outlets.returned())


def _write_the_rest(outlets: Outlets, store: Store) -> None:
    with contextlib.closing(io_pool_for(store)) as pool:
        for path, leaf in outlets.unwritten():
            sink = outlets.open(path, 0)
            array = store.host[leaf.id] if isinstance(leaf, Value) else np.asarray(leaf)
            pool.copy(sink, backend_of(sink.name, array))


def _load(values: Iterable[Value], store: Store) -> None:
    stored = {v: held for v in values if isinstance(held := store.host[v.id], Region)}
    store.homes.check_results(stored)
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
