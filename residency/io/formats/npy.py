"""NumPy's own formats. Only the header is parsed, so nothing is ever unpickled."""

from __future__ import annotations

import functools
import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as header

from residency.core.spec import Spec
from residency.io.atomic import AtomicOutput, reserved
from residency.io.dimensions import Dimensions
from residency.io.flat import FlatFile
from residency.io.locations import Location, as_format
from residency.io.opening import COPIED_AT_ONCE, OpenFiles, flat_array
from residency.io.regions import Backend, Place


def open_npy(location: Location, files: OpenFiles) -> Backend:
    with as_format(location.path, "a .npy file"), location.path.open("rb") as file:
        return _array(location, files, file)


def open_npz(location: Location, files: OpenFiles) -> Backend:
    with as_format(location.path, "a .npz file"):
        archive = files.enter_context(zipfile.ZipFile(location.path))
        names = [name[: -len(".npy")] for name in archive.namelist() if name.endswith(".npy")]
        member = functools.partial(archive.open, f"{location.choose(names)}.npy")
        with member() as start:
            array = _array(location, files, start, member)
    array.places = [Place.in_file(location.path, location.inner)]
    return array


def _array(location: Location, files: OpenFiles, start: IO[bytes], packed: Any = None) -> Backend:
    is_first = header.read_magic(start) == (1, 0)
    read: Any = header.read_array_header_1_0 if is_first else header.read_array_header_2_0
    shape, is_fortran, dtype = read(start)
    offset = start.tell()
    return flat_array(location, files, shape, dtype, offset, is_fortran=is_fortran, packed=packed)


def _created(name: str, path: Path, spec: Spec) -> FlatFile:
    with path.open("xb") as file:
        descr = header.dtype_to_descr(spec.dtype)
        fields = {"descr": descr, "fortran_order": False, "shape": spec.shape}
        header.write_array_header_1_0(file, fields)
        offset = file.tell()
    return FlatFile(
        name, reserved(path, offset + spec.nbytes), spec.shape, spec.dtype, offset=offset
    )


class NpyOutput(AtomicOutput):
    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        return _created(str(self.shown), self.path, spec)


class NpzOutput(AtomicOutput):
    """An archive is written from start to end, so each array waits in a file of its own."""

    holds_many = needs_names = True

    def begin(self) -> None:
        super().begin()
        self._members: dict[str, Path] = {}
        if self.merges:
            with as_format(self.shown, "a .npz file"):
                zipfile.ZipFile(self.target).close()

    def check(self, inner: str, spec: Spec) -> None:
        self.check_space(2 * spec.nbytes)

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        path = self._members[f"{inner}.npy"] = self.path.with_name(f"member-{os.urandom(8).hex()}")
        return _created(f"{self.shown}:{inner}", path, spec)

    def complete(self) -> None:
        compressions = {}
        if zipfile.is_zipfile(self.target):
            with zipfile.ZipFile(self.target) as old:
                compressions = {entry.filename: entry.compress_type for entry in old.infolist()}
        with zipfile.ZipFile(self.path, "x") as archive:
            if self.merges:
                _carry_over(self.target, archive, lambda name: name not in self._members)
            for name, path in self._members.items():
                archive.compression = compressions.get(name, zipfile.ZIP_STORED)
                with path.open("rb") as file, archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(file, member, COPIED_AT_ONCE)
                path.unlink()

    def merge_again(self, ours: Path) -> None:
        with zipfile.ZipFile(self.path, "x") as archive:
            _carry_over(self.target, archive, lambda name: name not in self._members)
            _carry_over(ours, archive, self._members.__contains__)


def _carry_over(path: Path, archive: zipfile.ZipFile, is_wanted: Callable[[str], bool]) -> None:
    with zipfile.ZipFile(path) as old:
        for entry in (each for each in old.infolist() if is_wanted(each.filename)):
            with old.open(entry) as source, archive.open(entry, "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy, COPIED_AT_ONCE)
