"""TIFF stacks, and folders of TIFFs, through tifffile."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.spec import HostArray, Spec
from residency.formats.drafts import Draft, reserved
from residency.formats.locations import (
    TIFF_SUFFIXES,
    FileError,
    Location,
    as_format,
    check_length,
    library,
)
from residency.formats.opening import Opening, check_dtype
from residency.storage.boxes import Box, Shape, shape_of, slices, whole
from residency.storage.flat import FlatFile
from residency.storage.regions import Backend, noting


class _Images(Backend):
    """Images of one shape, each stored whole, which fill the leading axes in C order."""

    is_chunked = True

    def __init__(self, name: str, spec: Spec, leading: int, move: Callable[[int, HostArray], Any]):
        """`move` fills, or saves, the image with a number."""
        super().__init__(name, spec)
        self._leading, self._move = leading, move
        self.grain = (*[1] * leading, *spec.shape[leading:])

    def _read(self, box: Box, target: HostArray) -> None:
        inside, shape = box[self._leading :], self.shape[self._leading :]
        for number, image in self._images(box, target):
            is_direct = inside == whole(shape) and image.flags.c_contiguous
            self._move(number, loaded := image if is_direct else np.empty(shape, image.dtype))
            if not is_direct:
                np.copyto(image, loaded[slices(inside)])

    def _write(self, box: Box, source: HostArray) -> None:
        assert shape_of(box)[self._leading :] == self.shape[self._leading :]
        for number, image in self._images(box, source):
            self._move(number, image)

    def _images(self, box: Box, array: HostArray) -> Iterator[tuple[int, HostArray]]:
        for index in np.ndindex(array.shape[: self._leading]):
            number = 0
            for at, side, length in zip(index, box, self.shape, strict=False):
                number = number * length + side[at]
            yield number, array[index]


def open_tiff(location: Location, opening: Opening) -> Backend:
    tifffile, path = library("tifffile", location.path), location.path
    with _strictly(path):
        file = opening.enter_context(tifffile.TiffFile(path))
        file.filehandle.set_lock(True)
        chosen = _series(location, file.series)
        spec = _spec_of(location, chosen)
        if len(chosen) == 1 and (offset := chosen[0].dataoffset) and not chosen[0].is_multifile:
            check_length(path, file.filehandle.size, offset + spec.nbytes)
            stored = spec.dtype.newbyteorder(file.byteorder)
            raw = opening.enter_context(path.open("rb", buffering=0))
            return FlatFile(str(location), raw, spec.shape, stored, offset=offset)
        pages = _pages(path, chosen)
    size = spec.size // len(pages)
    leading = next((n for n in range(spec.ndim) if math.prod(spec.shape[n:]) == size), 0)
    others = threading.RLock()

    def load(number: int, image: HostArray) -> None:
        page = pages[number]
        # The other files of a set are opened and closed for each page.
        with contextlib.nullcontext() if page.parent is file else _reopened(page.parent, others):
            page.asarray(out=image.view(), maxworkers=1)

    return _Images(str(location), spec, leading, load)


def open_folder(location: Location, opening: Opening) -> Backend:
    if not (paths := _tiffs_in(location.path)):
        raise FileError(f"{location.path} is a folder with no TIFF files, and is no Zarr store.")
    tifffile = library("tifffile", location.path)
    paths = [
        location.path / name for name in tifffile.natural_sorted(sorted(p.name for p in paths))
    ]
    first: Spec | None = None
    for path in paths:
        with _strictly(path), tifffile.TiffFile(path, is_ome=False) as file:
            chosen = _series(each := Location(path, "", "TIFF"), file.series)
            _pages(path, chosen)
            first = first or _spec_of(each, chosen)
            if (spec := _spec_of(each, chosen)) != first:
                raise FileError(
                    f"{path} is {spec}, and {paths[0]} is {first}.\n"
                    "The files in a folder must all be alike. Move the others out."
                )
    assert first is not None

    def load(number: int, image: HostArray) -> None:
        with (
            noting(f"reading {paths[number]}"),
            tifffile.TiffFile(paths[number], is_ome=False) as file,
        ):
            parts = image.reshape(len(file.series), -1)
            for series, part in zip(file.series, parts, strict=True):
                series.asarray(out=part.reshape(series.shape), maxworkers=1)

    return _Images(str(location), Spec((len(paths), *first.shape), first.dtype), 1, load)


def _series(location: Location, series: list[Any]) -> list[Any]:
    """The one that is meant. A stack that was saved a page at a time has one for each page."""
    if not location.inner and len({(each.shape, each.dtype) for each in series}) == 1:
        return series
    return [series[int(location.choose(list(map(str, range(len(series))))))]]


def _spec_of(location: Location, chosen: list[Any]) -> Spec:
    check_dtype(location, chosen[0].dtype)
    stacked: Shape = (len(chosen),) * (len(chosen) > 1)
    return Spec((*stacked, *chosen[0].shape), chosen[0].dtype)


def _pages(path: Path, chosen: list[Any]) -> list[Any]:
    pages = [page for series in chosen for page in series]
    for page in pages:
        if page is None:
            raise FileError(f"{path} lacks some of its images.\nCopy all the files of its set.")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        check_length(page.parent.filehandle.path, page.parent.filehandle.size, max(ends))
    return pages


@contextlib.contextmanager
def _reopened(file: Any, lock: threading.RLock) -> Iterator[None]:
    with lock:
        file.filehandle.open()
        try:
            yield
        finally:
            file.filehandle.close()


@contextlib.contextmanager
def _strictly(path: Path) -> Iterator[None]:
    """tifffile only logs that a file is cut short, and gives the pages before the cut."""
    faults: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_fault = any(word in text for word in ("offset", "corrupt", "missing", "invalid page"))
        faults.extend([text] * (is_fault and "TiffTag" not in text))
        return not is_fault

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        with as_format(path, "TIFF"):
            yield
            if faults:
                raise ValueError(faults[0])
    finally:
        logger.removeFilter(note)


def _tiffs_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in visible if path.suffix.lower() in TIFF_SUFFIXES]


def _tags(spec: Spec) -> dict[str, Any]:
    """Truth values are saved as bytes, which every viewer shows."""
    is_colour = spec.ndim > 2 and spec.shape[-1] == 3 and spec.dtype in (np.uint8, np.uint16)
    dtype = np.uint8 if spec.dtype.kind == "b" else spec.dtype
    return {"dtype": dtype, "photometric": "rgb" if is_colour else "minisblack"}


class TiffDraft(Draft):
    fewest_axes = 2

    def begin(self) -> None:
        self._tifffile = library("tifffile", self.shown)
        super().begin()

    def check(self, inner: str, spec: Spec) -> None:
        if spec.ndim < self.fewest_axes or not spec.size or spec.dtype.char in "gGmM":
            raise FileError(
                f"{self.shown} cannot hold {spec}: it takes images of numbers, in "
                f"{self.fewest_axes} axes or more.\nWrite to a .npy file."
            )
        super().check(inner, spec)

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        # Each page also takes room for its tags.
        is_big = spec.nbytes + 512 * math.prod(spec.shape[:-2]) > 2**32 - 2**25
        offset, _ = self._tifffile.imwrite(
            self.path, shape=spec.shape, returnoffset=True, bigtiff=is_big, **_tags(spec)
        )
        raw = reserved(self.path, offset + spec.nbytes)
        return FlatFile(str(self.shown), raw, spec.shape, spec.dtype, offset=offset)


class FolderDraft(TiffDraft):
    """A file for each index of the first axis."""

    fewest_axes = 3

    def begin(self) -> None:
        if self.existed:
            others = set(self.target.iterdir()) - set(_tiffs_in(self.target))
            if others := {path for path in others if not path.name.startswith(("._", ".DS_Store"))}:
                raise FileError(
                    f"{self.shown} holds {min(others).name}, which would be lost.\n"
                    "Give a new folder, or one with nothing but TIFFs."
                )
        super().begin()
        self.path.mkdir()

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        digits = max(len(str(spec.shape[0] - 1)), 4)
        tags = _tags(Spec(spec.shape[1:], spec.dtype))

        def save(number: int, image: HostArray) -> None:
            path = self.path / f"{number:0{digits}}.tif"
            self._tifffile.imwrite(path, image.view(tags["dtype"]), **tags)

        return _Images(str(self.shown), spec, 1, save)
