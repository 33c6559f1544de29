"""How kernels get their inputs and hand over their results, on the host and on a device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from residency.core.costs import Side
from residency.core.spec import HostArray, Spec
from residency.devices.protocol import Device, DeviceArray
from residency.trace.inputs import is_plain_array

_UNNAMED = nullcontext()


class Arrays(Protocol):
    """The arrays of one side."""

    @property
    def side(self) -> Side: ...

    def own(self, result: object) -> Any:
        """`result` as a contiguous array of this side, or None if it is anything else."""

    def guarded(self, array: Any, *, at_risk: bool) -> Any: ...

    def from_scalar(self, scalar: Any, spec: Spec) -> Any: ...

    def named(self, name: str) -> AbstractContextManager[None]:
        """Give profilers a name for what this thread does in the block."""


class HostArrays:
    side: Side = "cpu"

    def own(self, result: object) -> HostArray | None:
        if is_plain_array(result):
            return normalized(result)
        return self.own(np.asarray(result)) if isinstance(result, np.generic) else None

    def guarded(self, array: HostArray, *, at_risk: bool) -> HostArray:
        view = array.copy() if at_risk else array.view()  # Some compiled code ignores the flag.
        view.setflags(write=False)
        return view

    def from_scalar(self, scalar: Any, spec: Spec) -> HostArray:
        return np.array(scalar, spec.dtype)

    def named(self, name: str) -> AbstractContextManager[None]:
        return _UNNAMED


class DeviceArrays:
    side: Side = "gpu"

    def __init__(self, device: Device) -> None:
        self._device = device

    def own(self, result: object) -> DeviceArray:
        return self._device.contiguous(result) if self._device.owns(result) else None

    def guarded(self, array: DeviceArray, *, at_risk: bool) -> DeviceArray:
        return self._device.guarded(array, at_risk=at_risk)

    def from_scalar(self, scalar: Any, spec: Spec) -> DeviceArray:
        array = self._device.empty(spec)
        array.fill(scalar)
        return array

    def named(self, name: str) -> AbstractContextManager[None]:
        return self._device.named(name)


HOST = HostArrays()


def normalized(array: Any) -> HostArray:
    """A host array in C order and native byte order, copied only if it is not."""
    dtype = array.dtype
    if type(array) is np.ndarray and dtype.isnative and array.flags.c_contiguous:
        return array
    return np.asarray(array, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
