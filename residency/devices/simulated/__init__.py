"""A device that runs the real runtime with no GPU, and is as strict as CUDA."""

from residency.devices.simulated.device import SimulatedDevice
from residency.devices.simulated.races import RaceError

__all__ = ["RaceError", "SimulatedDevice"]
