"""From the `device` option to a machine to plan for, and to a station to run on.

Describing a machine never starts CUDA. A station opens when a run first needs it, and stays open.
"""

from __future__ import annotations

import functools
import logging
import threading

from residency.core.costs import Gpu, Machine
from residency.core.errors import DeviceError
from residency.devices.cuda import CudaDevice
from residency.devices.discovery import find_gpu
from residency.devices.simulated import SimulatedDevice
from residency.runtime.station import COSTS, Station, Tuning
from residency.runtime.threads import in_forked_children

DeviceOption = str | Station
""""auto", "simulated" or "cuda:N". Tests and benchmarks may give a station of their own."""

_log = logging.getLogger("residency")


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stations: dict[str, Station] = {}
        self.failures: dict[str, str] = {}


#: The last one is current. A forked child starts a new one, and must never free its parent's.
_registries = [_Registry()]
in_forked_children(lambda: _registries.append(_Registry()))


def machine_for(option: DeviceOption) -> Machine:
    """What to plan for. A GPU that was asked for by name is planned for even if it is missing."""
    if isinstance(option, Station) or option == "simulated":
        return open_station(option).machine
    name, registry = _name(option), _registries[-1]
    if station := registry.stations.get(name):
        return station.machine
    found = registry.failures.get(name) or find_gpu(_index(name))
    if isinstance(found, Gpu):
        return _unopened(found, "")
    return _unopened(None if option == "auto" else Gpu("a CUDA GPU", None), found)


def open_station(option: DeviceOption) -> Station:
    if isinstance(option, Station):
        return option
    name, registry = _name(option), _registries[-1]
    with registry.lock:
        if name not in registry.stations:
            device = SimulatedDevice() if name == "simulated" else CudaDevice(_index(name))
            registry.stations[name] = Station(device)
        return registry.stations[name]


def try_station(option: DeviceOption) -> Station | None:
    """The station, or None if "auto" found a GPU that will not start. It then plans without it."""
    try:
        return open_station(option)
    except DeviceError as error:
        if option != "auto":
            raise
        _registries[-1].failures[_name(option)] = str(error)
        _log.warning("Running on the CPU. %s", error)
        return None


def release_memory() -> None:
    """Give back the pinned memory and FFT plans kept for later runs. Results stay valid."""
    for station in list(_registries[-1].stations.values()):
        station.release()


@functools.lru_cache(maxsize=16)
def _unopened(gpu: Gpu | None, missing: str) -> Machine:
    tuning = Tuning()
    return Machine(COSTS, gpu, tuning.piece_bytes, tuning.depth, missing)


def _name(option: str) -> str:
    return "cuda:0" if option == "auto" else option


def _index(name: str) -> int:
    return int(name.removeprefix("cuda:"))
