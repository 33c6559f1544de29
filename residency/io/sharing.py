"""Files that other processes can open for themselves, so that their data need not be sent."""

from __future__ import annotations

import contextlib
import functools
import importlib
import mmap
import os
import pickle
import sys
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import HostArray, Spec
from residency.io.foreign import backend_of
from residency.io.library_locks import lock_for
from residency.io.mappings import file_at, place_in_file
from residency.io.regions import Backend, Hosted, Region

_REMOTE = {"s3", "gs", "gcs", "abfs", "az", "http", "https"}
#: The files that this process has found to be the right ones.
_seen: deque[str] = deque(maxlen=256)

_Opener = Callable[[ExitStack], Any]


@dataclass(frozen=True)
class Shared:
    name: str
    spec: Spec
    opener: _Opener
    writing: bool
    marker: str | None
    """A path that shows whether a process sees the same files. None in a cloud's store."""
    stamp: object = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def marked_by(self, path: str) -> Shared:
        return replace(self, marker=path, stamp=_stamp_of(path))

    def open(self, stack: ExitStack) -> Hosted:
        """It closes with the stack."""
        if self.marker is None or self.token in _seen or _stamp_of(self.marker) == self.stamp:
            # The run itself may go on to write to another part of the file.
            _seen.extend([] if self.token in _seen else [self.token])
            array = self.opener(stack)
            if not isinstance(array, np.ndarray | Backend):
                array = backend_of(self.name, array, writing=self.writing)
            opened = Region.of(array) if isinstance(array, Backend) else array
            if Spec.of(opened) == self.spec:
                return opened
        raise InputError(
            f"{self.name} is read from {self.marker}, which is missing or different here.\n"
            "Keep the file as it is until the work is done, where all workers see that path."
        )


def shared(name: str, array: Hosted, *, writing: bool = False) -> Shared | None:
    """None if only this process can get at it. Of sinks, only Zarr takes several writers."""
    origin = array.backend.origin if isinstance(array, Region) else array
    with lock_for(origin):
        if isinstance(array, Region) and array.backend.reopening:
            found: tuple[str | None, _Opener] | None = array.backend.reopening
        elif is_a(origin, "zarr", "Array"):
            found = _zarr(origin)
        else:
            found = None if writing else _readable(origin)
    if found is None or not (found[0] is None or os.path.exists(found[0])):
        return None
    made = Shared(name, Spec.of(array), found[1], writing, None)
    return made if found[0] is None else made.marked_by(os.path.abspath(found[0]))


def _stamp_of(path: str) -> object:
    """File systems differ in the fractions of a second that they keep."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, int(status.st_mtime)


def _readable(array: Any) -> tuple[str, _Opener] | None:
    if isinstance(array, np.ndarray):
        place = place_in_file(array)
        layout = (array.shape, array.dtype, array.strides)
        return place and (place[0], functools.partial(_mapped_again, *place, *layout))
    if is_a(array, "h5py", "Dataset"):
        file, path = array.file, os.path.abspath(array.file.filename)
        # One that is open for writing may be locked, and out of date.
        is_settled = (file.mode, file.driver, file.swmr_mode) == ("r", "sec2", False)
        # HDF5 reads a part in another file as the fill value, if it does not find that file.
        is_settled &= not (array.is_virtual or array.external)
        if is_settled and array.name and file_at(file.id.get_vfd_handle()) == file_at(path):
            return path, functools.partial(_in_hdf5, path, array.name, "hdf5plugin" in sys.modules)
    if is_a(array, "netCDF4", "Variable"):
        group = array.group()
        with contextlib.suppress(OSError, RuntimeError):
            group.sync()
        path, name = os.path.abspath(group.filepath()), f"{group.path.rstrip('/')}/{array.name}"
        if _is_open(path):
            return path, functools.partial(_in_netcdf, path, name, array.mask, array.scale)
    if is_a(array, "xarray", "DataArray") and not getattr(array.variable, "_in_memory", True):
        source = array.encoding.get("source")
        if isinstance(source, str) and array.chunks is None and _is_open(source):
            return source, functools.partial(_itself, array.variable)
    return None


def _is_open(path: str) -> bool:
    """Whether what this process has open by that name is still there, and not another file."""
    links = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            links.add(os.readlink(descriptor))
    real = os.path.realpath(path)
    return os.path.isdir(real) or (real in links and f"{real} (deleted)" not in links)


def _zarr(array: Any) -> tuple[str | None, _Opener] | None:
    store = array.store
    if is_a(store, "zarr.storage", "LocalStore"):
        copy = pickle.loads(pickle.dumps(array))
        copy.store.root = Path(store.root).absolute()
        described = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        return str(Path(store.root, array.path, described)), functools.partial(_itself, copy)
    protocols = np.atleast_1d(getattr(getattr(store, "fs", None), "protocol", ""))
    return None if _REMOTE.isdisjoint(protocols) else (None, functools.partial(_itself, array))


def _itself(array: Any, stack: ExitStack) -> Any:
    return array


def _mapped_again(
    path: str, offset: int, shape: Any, dtype: np.dtype[Any], strides: Any, stack: ExitStack
) -> HostArray:
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, mapping, offset, strides)


def _in_hdf5(path: str, name: str, needs_filters: bool, stack: ExitStack) -> Any:
    if needs_filters:
        importlib.import_module("hdf5plugin")
    return stack.enter_context(importlib.import_module("h5py").File(path, "r"))[name]


def _in_netcdf(path: str, name: str, mask: bool, scale: bool, stack: ExitStack) -> Any:
    kind = importlib.import_module("netCDF4").Dataset

    def close() -> None:
        with lock_for(kind):
            dataset.close()

    with lock_for(kind):
        dataset = kind(path)
        stack.callback(close)
        variable = dataset[name]
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
    return variable
