"""Folders of TIFFs, with a file for each index of the first axis."""

from __future__ import annotations

import functools
import re
import threading
import weakref
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from residency.core.spec import HostArray, Spec
from residency.io.boxes import Box, flat_chunk
from residency.io.flat import FlatFile
from residency.io.formats.tiff import TiffOutput, is_of_a_set, lay_out, open_tiff
from residency.io.locations import TIFF_SUFFIXES, FileError, Location
from residency.io.opening import OpenFiles
from residency.io.regions import Backend

#: A hyphen is a minus sign only where it separates nothing.
_WHOLE = r"((?<![^\s_=])-\d+|\d+)"
_DECIMAL = r"((?<![^\s_=])-\d+(?:\.\d+)?|\d+(?:\.\d+)?)"
_MOST_OPEN = 32


class _Files(Backend):
    activity = None

    def __init__(self, name: str, spec: Spec, part: Callable[[int], Backend]) -> None:
        """`part` opens the file with a number."""
        super().__init__(name, spec)
        self._part = functools.lru_cache(_MOST_OPEN)(part)

    def _read(self, box: Box, target: HostArray) -> None:
        for number, image in zip(box[0], target, strict=True):
            self._part(number).read(box[1:], image)

    def _write(self, box: Box, source: HostArray) -> None:
        for number, image in zip(box[0], source, strict=True):
            self._part(number).write(box[1:], image)


def open_folder(location: Location, opening: OpenFiles) -> Backend:
    if not (paths := _in_natural_order(tiffs_in(location.path))):
        raise FileError(f"{location.path} is a folder with no TIFF files, and is no Zarr store.")
    alone = is_of_a_set(paths[0])

    def part(number: int) -> Backend:
        own = OpenFiles(None, reads=True)
        try:
            backend = open_tiff(Location(paths[number], "", "TIFF"), own, alone=alone)
        except BaseException:
            own.close()
            raise
        weakref.finalize(backend, own.close)
        return backend

    first = coarsest = part(0)
    for number in range(1, len(paths)):
        if (other := part(number)).spec != first.spec:
            raise FileError(
                f"{paths[number]} is {other.spec}, and {paths[0]} is {first.spec}.\n"
                "The files in a folder must all be alike. Move the others out."
            )
        coarsest = other if other.is_chunked else coarsest
    files = _Files(str(location), Spec((len(paths), *first.shape), first.spec.dtype), part)
    files.storage_chunk, files.is_chunked = (
        (1, *(coarsest.storage_chunk or first.shape)),
        coarsest.is_chunked,
    )
    return files


def tiffs_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in visible if path.suffix.lower() in TIFF_SUFFIXES and not path.is_dir()]


def _in_natural_order(paths: list[Path]) -> list[Path]:
    def ordered(number: str, kind: type) -> list[Path]:
        def key(path: Path) -> tuple[list[object], str]:
            parts = enumerate(re.split(number, path.stem.casefold()))
            return [kind(part) if at % 2 else part for at, part in parts], path.name

        return sorted(paths, key=key)

    natural = ordered(_WHOLE, int)
    for one, other in zip(natural, ordered(_DECIMAL, Decimal), strict=True):
        if one != other:
            raise FileError(
                f"Either {one} or {other.name} could come first, since a dot may be a decimal "
                "point.\nRename the files so that their numbers have equal lengths."
            )
    return natural


class FolderOutput(TiffOutput):
    fewest_axes = 3

    def begin(self) -> None:
        if self.existed:
            self.check_holds_only(set(tiffs_in(self.target)).__contains__, "TIFFs")
        super().begin()
        self.path.mkdir()

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        digits, image = max(len(str(spec.shape[0] - 1)), 4), Spec(spec.shape[1:], spec.dtype)
        offsets, lock, folder = dict[int, int](), threading.Lock(), self.path

        def part(number: int) -> Backend:
            path = folder / f"{number:0{digits}}.tif"
            with lock:
                if number not in offsets:
                    offsets[number] = lay_out(path, image)
            raw, name = path.open("r+b", buffering=0), str(self.shown / path.name)
            return FlatFile(name, raw, image.shape, image.dtype, offset=offsets[number])

        files = _Files(str(self.shown), spec, part)
        files.storage_chunk = (1, *flat_chunk(image, range(image.ndim)))
        return files
