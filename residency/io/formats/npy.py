"""NumPy's own formats. Only the header is parsed, so nothing is ever unpickled."""

from __future__ import annotations

import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as header

from residency.core.spec import Spec
from residency.core.units import MIB
from residency.io.atomic import AtomicOutput, reserved
from residency.io.flat import FlatFile
from residency.io.locations import Location, as_format, check_length
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend

_COPIED_AT_ONCE = 4 * MIB


def open_npy(location: Location, opening: OpenFiles) -> Backend:
    file = opening.enter_context(location.path.open("rb", buffering=0))
    with as_format(location.path, "a .npy file"):
        return _array(location, file, file, os.fstat(file.fileno()).st_size)


def open_npz(location: Location, opening: OpenFiles) -> Backend:
    """A member is unpacked to scratch. That checks its sum, and lets it be read in any order."""
    opening.holders.add(location.path)
    with as_format(location.path, "a .npz file"), zipfile.ZipFile(location.path) as archive:
        names = [name[: -len(".npy")] for name in archive.namelist() if name.endswith(".npy")]
        member = archive.getinfo(f"{location.choose(names)}.npy")
        size = member.file_size
        unpacked = opening.scratch.file(str(location), size * opening.reads)
        with archive.open(member) as packed:
            array = _array(location, packed, unpacked, size)
            packed.seek(0)
            if opening.reads:
                with open(unpacked.fileno(), "wb", closefd=False) as buffered:
                    shutil.copyfileobj(packed, buffered, _COPIED_AT_ONCE)
    return array


def _array(location: Location, start: IO[bytes], data: IO[bytes], size: int) -> FlatFile:
    is_first = header.read_magic(start) == (1, 0)
    read: Any = header.read_array_header_1_0 if is_first else header.read_array_header_2_0
    shape, is_fortran, dtype = read(start)
    check_dtype(location, dtype)
    check_length(location, size, start.tell() + Spec(shape, dtype).nbytes)
    order = range(len(shape))[:: -1 if is_fortran else 1]
    return FlatFile(str(location), data, shape, dtype, offset=start.tell(), order=order)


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
    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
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

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        path = self._members[f"{inner}.npy"] = self.path.with_name(f"member-{os.urandom(8).hex()}")
        return _created(f"{self.shown}:{inner}", path, spec)

    def complete(self) -> None:
        with zipfile.ZipFile(self.path, "x") as archive:
            if self.merges:
                _carry_over(self.target, archive, lambda name: name not in self._members)
            for name, path in self._members.items():
                with path.open("rb") as file, archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(file, member, _COPIED_AT_ONCE)
                path.unlink()

    def merge_again(self, ours: Path) -> None:
        with zipfile.ZipFile(self.path, "x") as archive:
            _carry_over(self.target, archive, lambda name: name not in self._members)
            _carry_over(ours, archive, self._members.__contains__)


def _carry_over(path: Path, archive: zipfile.ZipFile, is_wanted: Callable[[str], bool]) -> None:
    with zipfile.ZipFile(path) as old:
        for entry in (each for each in old.infolist() if is_wanted(each.filename)):
            with old.open(entry) as source, archive.open(entry, "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy, _COPIED_AT_ONCE)
