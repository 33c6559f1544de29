"""From the `device` option to a machine to plan for, and to a device context to run on.

Describing a machine never starts CUDA. A device context opens when a run first needs it, and stays
open.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any

from residency.core.costs import UNKNOWN_GPU, Gpu, Machine
from residency.core.errors import DeviceError, InputError
from residency.core.forks import in_forked_children
from residency.core.locks import lasting_lock
from residency.core.namespaces import is_cupy
from residency.devices.cuda import CudaDevice, gpu_of, is_started
from residency.devices.discovery import find_gpu, is_slow_to_ask
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext, Tuning

DeviceOption = str | DeviceContext
""""auto", "simulated" or "cuda:N". Tests and benchmarks may give a device context of their own."""

_SECOND = ", second lane"
_log = logging.getLogger("residency")


class _Registry:
    def __init__(self) -> None:
        self.lock = lasting_lock()
        self.contexts: dict[str, DeviceContext] = {}
        self.failures: dict[str, str] = {}


#: The last one is current. A forked child starts a new one, and must never free its parent's.
_registries = [_Registry()]
in_forked_children(lambda: _registries.append(_Registry()))


def machine_for(option: DeviceOption) -> Machine:
    """What to plan for. A GPU that was asked for by name is planned for even if it is missing."""
    if isinstance(option, DeviceContext) or option == "simulated":
        return open_context(option).machine
    name, registry = _name(option), _registries[-1]
    if context := registry.contexts.get(name):
        return context.machine
    found = registry.failures.get(name.removesuffix(_SECOND)) or find_gpu(_index(name))
    if isinstance(found, Gpu):
        return _unopened(found, "")
    return _unopened(None if _is_auto(option) else UNKNOWN_GPU, found)


def unasked_machine(option: DeviceOption) -> Machine | None:
    """For work that stays on the CPU, while finding the GPU would take longer than it may."""
    is_spared = option == "auto" and is_slow_to_ask() and not is_ready(option)
    return _unopened(UNKNOWN_GPU, "") if is_spared else None


def open_context(option: DeviceOption, tuning: Tuning | None = None) -> DeviceContext:
    """`tuning` has no effect on one that is open already."""
    if isinstance(option, DeviceContext):
        return option
    name, registry = _name(option), _registries[-1]
    with registry.lock:
        if name not in registry.contexts:
            device = SimulatedDevice() if name == "simulated" else CudaDevice(_index(name))
            registry.contexts[name] = DeviceContext(device, tuning)
        return registry.contexts[name]


def try_context(option: DeviceOption) -> DeviceContext | None:
    """None if "auto" found a GPU that will not start. It then plans without it."""
    try:
        return open_context(option)
    except DeviceError as error:
        if not _is_auto(option):
            raise
        _registries[-1].failures[_name("auto")] = str(error)
        _log.warning("Running on the CPU. %s", error)
        return None


def is_ready(option: DeviceOption) -> bool:
    """Whether using the device would not have to start CUDA."""
    if isinstance(option, DeviceContext) or option == "simulated":
        return True
    return _name(option) in _registries[-1].contexts or is_started()


def holder_of(option: DeviceOption, arrays: Sequence[Any]) -> DeviceOption:
    """The device to use beside these device arrays: with "auto", the one that holds them."""
    for array in arrays:
        name = f"cuda:{gpu_of(array)}" if is_cupy(array) else "simulated"
        if _is_auto(option):
            option = name if option == "auto" else second_lane(name)
        fits = isinstance(option, DeviceContext) or option.removesuffix(_SECOND) == name
        if not (fits and open_context(option).device.owns(array)):
            raise InputError(
                f"An array is on the device {name!r}, and the pipeline runs on {option!r}.\n"
                f"Keep all arrays on one device, and use device={name!r}, or pass array.get()."
            )
    return option


def second_lane(option: DeviceOption) -> DeviceOption:
    """The same GPU with other streams and threads, so that two runs on it can overlap."""
    if isinstance(option, DeviceContext) or option == "simulated":
        return option
    return f"{option}{_SECOND}"


def idle_bytes() -> int:
    """The host memory that is kept for later results."""
    return sum(context.results.idle_bytes for context in list(_registries[-1].contexts.values()))


def release_memory() -> None:
    """Give back the pinned memory and FFT plans kept for later runs. Results stay valid."""
    for context in list(_registries[-1].contexts.values()):
        context.release()


@functools.lru_cache(maxsize=16)
def _unopened(gpu: Gpu | None, missing: str) -> Machine:
    return Tuning().machine(gpu, missing)


def _is_auto(option: DeviceOption) -> bool:
    return option in ("auto", f"auto{_SECOND}")


@functools.cache
def _name(option: str) -> str:
    return option.replace("auto", "cuda:0")


@functools.cache
def _index(name: str) -> int:
    return int(name.removeprefix("cuda:").removesuffix(_SECOND))
