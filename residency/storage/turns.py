"""Taking turns at other libraries' arrays, which two threads may not be able to use at once."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

#: They may share one build of HDF5, or of netCDF. Even asking for a shape calls into it.
_ON_HDF5 = ("h5py", "h5netcdf", "netCDF4", "tables", "xarray")
_THREAD_SAFE = ("numpy", "residency", "zarr")

_locks: dict[object, threading.RLock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def turn_at(array: object) -> contextlib.AbstractContextManager[Any]:
    """One for all arrays of its class, since they may share a file's position."""
    library = type(array).__module__.partition(".")[0]
    if library in _THREAD_SAFE:
        return contextlib.nullcontext()
    return _locks.setdefault(_ON_HDF5 if library in _ON_HDF5 else type(array), threading.RLock())
