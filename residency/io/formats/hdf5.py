"""HDF5 files, through h5py."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from residency.core.namespaces import MissingLibraryError
from residency.core.spec import HostArray, Spec
from residency.io.atomic import AtomicOutput, reserved
from residency.io.boxes import Box
from residency.io.flat import FlatFile
from residency.io.foreign import backend_of
from residency.io.locations import FileError, Location, as_format, check_length, library
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend


def open_hdf5(location: Location, opening: OpenFiles) -> Backend:
    h5py = library("h5py", location.path)
    with contextlib.suppress(ImportError):  # It adds the filters that detectors use.
        importlib.import_module("hdf5plugin")
    with as_format(location.path, "HDF5"):
        file = opening.enter_context(h5py.File(location.path, "r"))
        dataset = file[_chosen(location, file, h5py)]
        check_dtype(location, dataset.dtype)
        if dataset.shape is None:
            raise FileError(f"{location} is a dataset without a shape.\nName another.")
        _check_filters(location, dataset, h5py)
        opening.holders.update([location.path, *_files_behind(location, dataset, h5py)])
        return backend_of(str(location), dataset)


def _chosen(location: Location, file: Any, h5py: Any) -> str:
    """The dataset that is named, or the only one under that name."""
    found, top = file, ""
    for part in filter(None, location.inner.split("/")):
        if not isinstance(found, h5py.Group) or found.get(part, getlink=True) is None:
            found, top = file, ""
            break
        found, top = _followed(location, found, part), f"{top}{part}/"
    else:
        if isinstance(found, h5py.Dataset):
            return location.inner
    links: list[str] = []
    found.visit_links(links.append)
    is_meant = top.strip("/") == location.inner
    things = {n: _followed(location, found, n) if is_meant else found.get(n) for n in links}
    return location.choose(
        [top + n for n, each in things.items() if isinstance(each, h5py.Dataset)]
    )


def _followed(location: Location, group: Any, name: str) -> Any:
    try:
        return group[name]
    except (KeyError, OSError) as error:
        link = group.get(name, getlink=True)
        where = f"{getattr(link, 'filename', location.path)}:{getattr(link, 'path', name)}"
        raise FileError(
            f"In {location.path}, {name} is a link to {where}, which is missing or damaged.\n"
            "Copy all the files of the set, or name a dataset that is there."
        ) from error


def _check_filters(location: Location, dataset: Any, h5py: Any) -> None:
    layout = dataset.id.get_create_plist()
    for number, *_ in map(layout.get_filter, range(layout.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise MissingLibraryError(
                f"{location} needs the HDF5 filter {number}, which is not installed.\n"
                "Run: pip install hdf5plugin"
            )


def _files_behind(location: Location, dataset: Any, h5py: Any) -> Iterator[Path]:
    """HDF5 reads a missing part of a virtual or external dataset as the fill value."""
    yield (own := Path(dataset.file.filename))
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        has = os.path.getsize(name) if os.path.exists(name) else 0
        check_length(f"{name}, of {location},", has, offset + min(size, left) if left > 0 else 0)
        left -= size
        yield Path(name)
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name, inner in sorted({(part.file_name, part.dset_name) for part in sources}):
        if "%" not in name + inner:  # A pattern stands for as many as there are.
            places = (
                [own]
                if name == "."
                else [own.parent / name, Path(name), own.parent / Path(name).name]
            )
            path = next(filter(Path.exists, places), places[0])
            with as_format(path, f"a part of {location}"), h5py.File(path, "r") as file:
                yield from _files_behind(location, file[inner], h5py)


class Hdf5Output(AtomicOutput):
    """h5py lays out each dataset, and its bytes are written directly.

    So writing does not wait for the lock that h5py holds while it reads.
    """

    holds_many = needs_names = True

    def begin(self) -> None:
        self._datasets: list[str] = []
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
            group = self._cleared(file, inner)
            dataset = group.create_dataset(name, spec.shape, spec.dtype, dcpl=layout)
            if not spec.ndim:  # h5py gives a scalar its place only once it is written.
                dataset[()] = 0
            offset = dataset.id.get_offset() if spec.size else 0
        label, raw = f"{self.shown}:/{inner}", reserved(self.path, offset + spec.nbytes)
        array = _Dataset(label, raw, spec.shape, spec.dtype, offset=offset)
        array.lock = self._lock
        self._datasets.append(inner)
        return array

    def merge_again(self, ours: Path) -> None:
        shutil.copyfile(self.target, self.path)
        with self._h5py.File(ours, "r") as results, self._h5py.File(self.path, "r+") as file:
            for inner in self._datasets:
                results.copy(inner, self._cleared(file, inner))

    def _cleared(self, file: Any, inner: str) -> Any:
        """The group for a dataset, without the old one."""
        group, name = self._parent(file, inner), inner.rpartition("/")[2]
        if group.get(name, getlink=True) is not None:
            del group[name]
        return group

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
