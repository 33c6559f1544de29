"""HDF5 files, through h5py."""

from __future__ import annotations

import contextlib
import importlib
import shutil
import threading
from typing import Any

from residency.core.spec import HostArray, Spec
from residency.formats.drafts import Draft, reserved
from residency.formats.locations import FileError, Location, as_format, library
from residency.formats.opening import Opening, check_dtype
from residency.storage.boxes import Box
from residency.storage.flat import FlatFile
from residency.storage.foreign import backend_of
from residency.storage.regions import Backend


def open_hdf5(location: Location, opening: Opening) -> Backend:
    h5py = library("h5py", location.path)
    with contextlib.suppress(ImportError):  # It adds the filters that detectors use.
        importlib.import_module("hdf5plugin")
    with as_format(location.path, "HDF5"):
        file = opening.enter_context(h5py.File(location.path, "r"))
        if not isinstance(file.get(name := location.inner or "/"), h5py.Dataset):
            links: list[str] = []
            file.visit_links(links.append)
            name = location.choose([n for n in links if isinstance(file.get(n), h5py.Dataset)])
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        # Chunks of whole slices are read in one go, which HDF5's cache would only copy once more.
        if (file[name].chunks or ())[1:] == (file[name].shape or ())[1:]:
            access.set_chunk_cache(1, 0, 1.0)
        dataset = h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access))
        check_dtype(location, dataset.dtype)
        if dataset.shape is None:
            raise FileError(f"{location} is a dataset without a shape.\nName another.")
        return backend_of(str(location), dataset)


class Hdf5Draft(Draft):
    """h5py lays out each dataset, and its bytes are written directly.

    So writing does not wait for the lock that h5py holds while it reads.
    """

    holds_many, lone = True, "result"

    def begin(self) -> None:
        self._h5py, self._lock = library("h5py", self.shown), threading.Lock()
        super().begin()
        if self.merges:
            with as_format(self.shown, "HDF5"):
                self._h5py.File(self.target, "r").close()
            self.check_space(self.target.stat().st_size)
            shutil.copyfile(self.target, self.path)

    def check(self, inner: str, spec: Spec) -> None:
        super().check(inner, spec)
        if spec.dtype.kind in "mM":
            raise FileError(f"HDF5 has no {spec.dtype}.\nWrite to a .npy file, or return integers.")
        with self._lock, self._h5py.File(self.path, "a") as file:
            self._parent(file, inner)

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        h5py, name = self._h5py, inner.rpartition("/")[2]
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with self._lock, h5py.File(self.path, "a") as file:
            group = self._parent(file, inner)
            if group.get(name, getlink=True) is not None:
                del group[name]
            dataset = group.create_dataset(name, spec.shape, spec.dtype, dcpl=layout)
            if not spec.ndim:  # h5py gives a scalar its place only once it is written.
                dataset[()] = 0
            offset = dataset.id.get_offset() if spec.size else 0
        label, raw = f"{self.shown}:/{inner}", reserved(self.path, offset + spec.nbytes)
        array = _Dataset(label, raw, spec.shape, spec.dtype, offset=offset)
        array.lock = self._lock
        return array

    def _parent(self, file: Any, inner: str) -> Any:
        h5py, group = self._h5py, file
        *parents, name = inner.split("/")
        for parent in parents:
            link = group.get(parent, getlink=True)
            is_own = isinstance(link, h5py.HardLink) and isinstance(group[parent], h5py.Group)
            if not (link is None or is_own):
                raise FileError(f"In {self.shown}, {parent} is no plain group.\nGive another path.")
            group = group.require_group(parent)
        if isinstance(group.get(name), h5py.Group):
            raise FileError(
                f"{self.shown}:/{inner} is a group, which would be lost.\nGive another path."
            )
        return group


class _Dataset(FlatFile):
    lock: threading.Lock
    """HDF5 may rewrite the bytes between its own while it adds a dataset."""

    def _write(self, box: Box, source: HostArray) -> None:
        with self.lock:
            super()._write(box, source)
