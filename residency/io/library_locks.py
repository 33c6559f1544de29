"""Locks for other libraries' arrays, which two threads may not be able to use at once."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from residency.core.collector import collector_paused, watch_collections
from residency.core.forks import in_forked_children
from residency.core.locks import lasting_lock

#: They may share one build of HDF5, or of netCDF. Even asking for a shape calls into it.
_ON_HDF5 = ("h5py", "h5netcdf", "netCDF4", "tables", "xarray")
_THREAD_SAFE = ("numpy", "residency", "zarr")

_locks: dict[object, threading.RLock] = {}
in_forked_children(_locks.clear)


@contextlib.contextmanager
def lock_for(array: object) -> Iterator[None]:
    """There is one lock for a class and all its arrays, which may share a file's position."""
    kind = array if isinstance(array, type) else type(array)
    library = kind.__module__.partition(".")[0]
    with contextlib.ExitStack() as held:
        # The collector closes the netCDF files that were left open, on whichever thread it runs.
        # That takes the lock, so the pause, which waits for the collector, comes first.
        if library in _ON_HDF5 and "netCDF4" in sys.modules:
            watch_collections()
            held.enter_context(collector_paused())
        if library not in _THREAD_SAFE:
            key = _ON_HDF5 if library in _ON_HDF5 else kind
            held.enter_context(_locks.get(key) or _locks.setdefault(key, lasting_lock()))
        yield
