"""Writing datasets into an HDF5 file."""

from __future__ import annotations

import contextlib
import functools
import shutil
import threading
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import HostArray, Spec
from residency.io.atomic import AtomicOutput, reserved
from residency.io.boxes import Box, block_of, cells, kept_chunks, slices, whole
from residency.io.dimensions import Dimensions, Group, added_to
from residency.io.flat import FlatFile
from residency.io.formats.hdf5 import BARE_SCALE, dimension_of, filters_of, import_h5py
from residency.io.locations import as_format
from residency.io.mappings import file_at
from residency.io.regions import Backend

_NETCDF_NUMBER = "_Netcdf4Dimid"
_BITSHUFFLE = 32008
#: The registered numbers of the filters that lose nothing, from gzip to Blosc 2.
_LOSSLESS = (1, 2, 3, 4, 307, 32000, 32001, 32004, _BITSHUFFLE, 32015, 32026)


class Hdf5Output(AtomicOutput):
    """h5py lays out each dataset. Unless that is in chunks, its bytes are written directly.

    So writing does not wait for the lock that h5py holds while it reads.
    """

    holds_many = needs_names = True

    def begin(self) -> None:
        self._results: dict[str, Dimensions] = {}
        self._h5py, self._lock = import_h5py(self.shown), threading.Lock()
        self._check_is_closed()
        super().begin()
        if self.merges:
            with as_format(self.shown, "HDF5"):
                self._h5py.File(self.target, "r").close()
            self.check_space(self.target.stat().st_size)
            shutil.copyfile(self.target, self.path)

    def _check_is_closed(self) -> None:
        h5f = self._h5py.h5f
        for file in h5f.get_obj_ids(types=h5f.OBJ_FILE) if self.existed else ():
            if file.get_intent() & h5f.ACC_RDWR and file_at(file.name) == file_at(self.target):
                raise FileError(
                    f"{self.shown} is open for writing, and what is written through that handle "
                    "would be lost.\nClose it first, or give one of its datasets as out."
                )

    def check(self, inner: str, spec: Spec) -> None:
        super().check(inner, spec)
        if spec.dtype.kind in "mM":
            raise FileError(f"HDF5 has no {spec.dtype}.\nWrite to a .npy file, or return integers.")
        with self._lock, self._h5py.File(self.path, "a") as file:
            self._parent(file, inner)

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        self._results[inner], label = dimensions, f"{self.shown}:/{inner}"
        with self._lock, self._h5py.File(self.path, "a") as file:
            dataset = self._add(file, inner, spec)
            if dataset.chunks:
                opened = functools.partial(self._h5py.File, self.path, "r+")
                return _Chunked(label, dataset, opened, self._lock)
            if not spec.ndim:  # h5py gives a scalar its place only once it is written.
                dataset[()] = 0
            offset = dataset.id.get_offset() if spec.size else 0
        raw = reserved(self.path, offset + spec.nbytes)
        array = _Contiguous(label, raw, spec.shape, spec.dtype, offset=offset)
        array.lock = self._lock
        return array

    def merge_again(self, ours: Path) -> None:
        shutil.copyfile(self.target, self.path)
        with self._h5py.File(ours, "r") as results, self._h5py.File(self.path, "r+") as file:
            for inner in self._results:
                spec = Spec.of(result := results[inner])
                copy = self._add(file, inner, spec)
                for box in cells(whole(spec.shape), block_of(spec, copy.chunks), spec.shape):
                    copy[slices(box)] = result[slices(box)]

    def _add(self, file: Any, inner: str, spec: Spec) -> Any:
        """A new dataset, in the place of any old one."""
        group, name = self._parent(file, inner), inner.rpartition("/")[2]
        storage = self._storage(inner, spec)
        if isinstance(link := group.get(name, getlink=True), self._h5py.HardLink):
            for axis in group[name].dims:
                for scale in axis.values():
                    axis.detach_scale(scale)
        if link is not None:
            del group[name]
        dataset = group.create_dataset(name, spec.shape, spec.dtype, **storage)
        self._label(dataset, group, inner)
        return dataset

    def _storage(self, inner: str, spec: Spec) -> dict[str, Any]:
        """The chunks, lossless filters and unlimited axes of the dataset that it replaces."""
        h5py, chunks, shape, limits, filters = self._h5py, None, (), list[Any](), []
        with contextlib.suppress(OSError, KeyError, AttributeError), h5py.File(self.target) as file:
            old = file[inner]
            chunks, shape, limits, filters = old.chunks, old.shape, old.maxshape, filters_of(old)
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if not (chunks and spec.size and spec.ndim):
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            return {"dcpl": layout}
        for number, flags, values, _ in filters:
            if number in _LOSSLESS and h5py.h5z.filter_avail(number):
                # Bitshuffle puts three values of its own before those that it is given.
                layout.set_filter(number, flags, values[3 * (number == _BITSHUFFLE) :])
        storage = {"chunks": kept_chunks(chunks, shape, spec) or block_of(spec, None)}
        if len(limits) == spec.ndim:
            storage["maxshape"] = tuple(x and n for x, n in zip(limits, spec.shape, strict=True))
        return storage | {"dcpl": layout}

    def _label(self, dataset: Any, group: Any, inner: str) -> None:
        """Every axis gets a scale, or none does: netCDF's readers take nothing in between."""
        groups: dict[str, Group] = {group.name.strip("/"): dict.fromkeys(group)}

        numbers: list[int] = []

        def note(path: str, scale: Any) -> None:
            numbers.extend(np.ravel(scale.attrs.get(_NETCDF_NUMBER, [])))
            if getattr(scale, "is_scale", False) and scale.ndim == 1:
                parent, _, name = path.rpartition("/")
                own = len(scale), dimension_of(name, scale, len(scale))
                groups.setdefault(parent, {})[name] = own

        dataset.file.visititems(note)
        if not (any(self._results[inner]) or any(x for g in groups.values() for x in g.values())):
            return
        chosen = added_to(self.with_results(groups), inner, self._results[inner], dataset.shape)
        for axis, (own, is_new), length in zip(dataset.dims, chosen, dataset.shape, strict=True):
            if is_new and (values := own.positions(length)) is not None:
                text = values.dtype.kind == "U" and self._h5py.string_dtype()
                scale = group.create_dataset(own.name, data=values.astype(text or values.dtype))
                scale.attrs.update(own.attrs)
                scale.make_scale(own.name)
            elif is_new:
                scale = group.create_dataset(own.name, [length], "f4")
                scale.make_scale(f"{BARE_SCALE}{length:10}")
            if is_new and numbers:  # netCDF would give it the number of one in a later group.
                numbers.append(max(numbers) + 1)
                scale.attrs[_NETCDF_NUMBER] = np.int32(numbers[-1])
            axis.attach_scale(group[own.name])
            axis.label = own.name

    def _parent(self, file: Any, inner: str) -> Any:
        h5py, group = self._h5py, file
        *parents, name = inner.split("/")
        for parent in parents:
            link = group.get(parent, getlink=True)
            is_own = isinstance(link, h5py.HardLink) and isinstance(group[parent], h5py.Group)
            if not (link is None or is_own):
                raise FileError(f"In {self.shown}, {parent} is no plain group.\nGive another path.")
            group = group.require_group(parent)
        if isinstance(old := group.get(name), h5py.Group) or getattr(old, "is_scale", False):
            what = "a group" if isinstance(old, h5py.Group) else "a dimension of other datasets"
            raise FileError(
                f"{self.shown}:/{inner} is {what}, which would be lost.\nGive another path."
            )
        return group


class _Contiguous(FlatFile):
    lock: threading.Lock
    """HDF5 may rewrite the bytes between its own while it adds a dataset."""

    def _write(self, box: Box, source: HostArray) -> None:
        with self.lock:
            super()._write(box, source)


class _Chunked(Backend):
    """Its file is open only for each write, so that HDF5 caches nothing of the other datasets."""

    is_chunked = True

    def __init__(self, name: str, dataset: Any, opened: Any, lock: threading.Lock) -> None:
        super().__init__(name, Spec.of(dataset))
        self.storage_chunk = dataset.chunks
        self._inner, self._opened, self._lock = dataset.name, opened, lock

    def _write(self, box: Box, source: HostArray) -> None:
        with self._lock, self._opened() as file:
            file[self._inner][slices(box)] = source
