"""Handing results to the caller, so that none shares storage with an input or with another."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from residency.core.spec import HostArray, storage_of
from residency.core.trees import map_leaves
from residency.devices.protocol import Device, DeviceArray
from residency.graph.nodes import Value, ValueId


def on_the_host(
    result: Any, stored: Mapping[ValueId, HostArray], inputs: Iterable[HostArray]
) -> Any:
    taken = {id(storage_of(array)) for array in inputs}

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
