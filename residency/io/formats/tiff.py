"""TIFF stacks, through tifffile."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.namespaces import MissingLibraryError
from residency.core.spec import HostArray, Spec
from residency.io.atomic import AtomicOutput, reserved
from residency.io.boxes import Box, slices, whole
from residency.io.flat import FlatFile
from residency.io.locations import FileError, Location, as_format, check_length, library
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend

#: What tifffile logs, and reads on, if a file is cut short. Private tags are often damaged.
_DAMAGE = re.compile(r"TiffTag (270|273|279|324|325)\b|^(?!.*TiffTag).*(offset|corrupt|missing)")


class _Pages(Backend):
    """Pages that are each decoded whole, and that fill the leading axes in C order."""

    is_chunked = True

    def __init__(self, name: str, spec: Spec, file: Any, pages: list[Any]) -> None:
        super().__init__(name, spec)
        self._file, self._pages, self._lock = file, pages, threading.Lock()
        size = spec.size // len(pages)
        self._leading = next((n for n in range(spec.ndim) if math.prod(spec.shape[n:]) == size), 0)
        self.storage_chunk = (*[1] * self._leading, *spec.shape[self._leading :])

    def _read(self, box: Box, target: HostArray) -> None:
        inside, shape = box[self._leading :], self.shape[self._leading :]
        for index in np.ndindex(target.shape[: self._leading]):
            image, number = target[index], 0
            for at, side, length in zip(index, box, self.shape, strict=False):
                number = number * length + side[at]
            if inside == whole(shape) and image.flags.c_contiguous:
                self._decode(self._pages[number], image)
            else:
                self._decode(self._pages[number], loaded := np.empty(shape, image.dtype))
                np.copyto(image, loaded[slices(inside)])

    def _decode(self, page: Any, image: HostArray) -> None:
        with contextlib.ExitStack() as stack:
            if page.parent is not self._file:  # Another file of a set is open only for each page.
                stack.enter_context(self._lock)
                page.parent.filehandle.open()
                stack.callback(page.parent.filehandle.close)
            page.asarray(out=image.view(), maxworkers=1)


def open_tiff(location: Location, opening: OpenFiles, *, alone: bool = False) -> Backend:
    """With `alone`, a file of a set gives only its own images."""
    tifffile, path = library("tifffile", location.path), location.path
    opening.holders.update([path] * bool(location.inner))
    with _strictly(path):
        # It would take all pages to be stored alike, after a look at a few.
        flags = {"is_uniform": False, **({"is_ome": False} if alone else {})}
        file = opening.enter_context(tifffile.TiffFile(path, **flags))
        file.filehandle.set_lock(True)
        first, *others = chosen = _series(location, file.series)
        check_dtype(location, first.dtype)
        if not others and first.dataoffset and not first.is_multifile:
            check_length(path, file.filehandle.size, first.dataoffset + first.nbytes)
            stored = first.dtype.newbyteorder(file.byteorder)
            raw = opening.enter_context(path.open("rb", buffering=0))
            return FlatFile(str(location), raw, first.shape, stored, offset=first.dataoffset)
        pages = [_checked(path, page, tifffile) for series in chosen for page in series]
    shape = (len(chosen), *first.shape) if others else first.shape
    if others and first.kind == "generic":
        pages.sort(key=lambda page: page.index)
        shape = (len(pages), *first.keyframe.shape)
    return _Pages(str(location), Spec(shape, first.dtype), file, pages)


def is_of_a_set(path: Path) -> bool:
    with _strictly(path), library("tifffile", path).TiffFile(path) as file:
        return any(series.is_multifile for series in file.series)


def _series(location: Location, series: list[Any]) -> list[Any]:
    """The one that is meant. A plain stack has several if its pages were saved one by one."""
    kinds = {(s.keyframe.shape if s.kind == "generic" else s.shape, s.dtype) for s in series}
    if not location.inner and len(kinds) == 1:
        return series
    return [series[int(location.choose(list(map(str, range(len(series))))))]]


def _checked(path: Path, page: Any, tifffile: Any) -> Any:
    if page is None:
        raise FileError(f"{path} lacks some of its images.\nCopy all the files of its set.")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    check_length(page.parent.filehandle.path, page.parent.filehandle.size, max(ends))
    try:
        tifffile.TIFF.DECOMPRESSORS[page.keyframe.compression]
        tifffile.TIFF.UNPREDICTORS[page.keyframe.predictor]
    except KeyError as error:
        raise MissingLibraryError(
            f"{path} cannot be decoded: {error.args[0]}\nRun: pip install imagecodecs"
        ) from error
    return page


@contextlib.contextmanager
def _strictly(path: Path) -> Iterator[None]:
    faults: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and _DAMAGE.search(record.getMessage()):
            faults.append(record.getMessage())
            return False
        return True

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        with as_format(path, "TIFF"):
            yield
            if faults:
                raise ValueError(faults[0])
    finally:
        logger.removeFilter(note)


def lay_out(path: Path, spec: Spec) -> int:
    """Make a TIFF with room for an array, and give where its bytes start."""
    is_colour = spec.ndim > 2 and spec.shape[-1] == 3 and spec.dtype in (np.uint8, np.uint16)
    offset, _ = library("tifffile", path).imwrite(
        path,
        shape=spec.shape,
        dtype=np.uint8 if spec.dtype.kind == "b" else spec.dtype,  # Every viewer shows bytes.
        photometric="rgb" if is_colour else "minisblack",
        bigtiff=spec.nbytes + 512 * math.prod(spec.shape[:-2]) > 2**32 - 2**25,  # With its tags.
        returnoffset=True,
    )
    return int(offset)


class TiffOutput(AtomicOutput):
    fewest_axes = 2

    def begin(self) -> None:
        library("tifffile", self.shown)
        super().begin()

    def check(self, inner: str, spec: Spec) -> None:
        if spec.ndim < self.fewest_axes or not spec.size or spec.dtype.char in "gGmM":
            raise FileError(
                f"{self.shown} cannot hold {spec}: it takes images of numbers, in "
                f"{self.fewest_axes} axes or more.\nWrite to a .npy file."
            )
        super().check(inner, spec)

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        offset = lay_out(self.path, spec)
        raw = reserved(self.path, offset + spec.nbytes)
        return FlatFile(str(self.shown), raw, spec.shape, spec.dtype, offset=offset)
