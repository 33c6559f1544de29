"""Reading TIFF files, through tifffile."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import re
import threading
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.namespaces import MissingLibraryError
from residency.core.spec import HostArray, Spec
from residency.core.units import MIB
from residency.io.boxes import Box, cells, common, slices, whole, within
from residency.io.concatenation import Concatenation
from residency.io.formats.tiff_axes import dimensions_of_series
from residency.io.locations import Location, as_format, check_length, library
from residency.io.opening import OpenFiles, check_dtype, flat_array
from residency.io.regions import Backend, Place, Region

#: What tifffile logs, and reads on, if a file is cut short. Private tags are often damaged.
_DAMAGE = re.compile(r"TiffTag (270|273|279|324|325)\b|^(?!.*TiffTag).*(offset|corrupt|missing)")
#: The place that stands for all pages, whatever the file's description says.
_PAGES = "pages"
_DESCRIBED = ("ome", "imagej", "shaped", "mmstack")
_PREVIEWS = ("thumbnail", "label", "macro", "map")
_LARGEST_PAGE = 64 * MIB
_GDAL_NODATA = 42113


class _Pages(Backend):
    """Pages that fill the leading axes in C order. Each is decoded whole, unless it is large."""

    is_chunked = True

    def __init__(self, name: str, spec: Spec, file: Any, pages: list[Any]) -> None:
        super().__init__(name, spec)
        self._file, self._pages, self._locks = file, pages, dict[int, threading.Lock]()
        size, key = spec.size // len(pages), pages[0].keyframe
        self._leading = next((n for n in range(spec.ndim) if math.prod(spec.shape[n:]) == size), 0)
        own, self._tile = spec.shape[self._leading :], None
        if key.nbytes > _LARGEST_PAGE and own == key.shape and key.axes in ("YX", "YXS"):
            self._tile = (
                own if any(page.keyframe.chunks != key.chunks for page in pages) else key.chunks
            )
        self.storage_chunk = (*[1] * self._leading, *(self._tile or own))
        self.compression = "other" if key.compression > 1 else ""

    def _read(self, box: Box, target: HostArray) -> None:
        inside, shape = box[self._leading :], self.shape[self._leading :]
        for index in np.ndindex(target.shape[: self._leading]):
            image, number = target[index], 0
            for at, side, length in zip(index, box, self.shape, strict=False):
                number = number * length + side[at]
            with self._opened(page := self._pages[number]):
                if self._tile not in (None, shape):
                    self._read_tiles(page, inside, image)
                elif inside == whole(shape) and image.flags.c_contiguous:
                    page.asarray(out=image.view(), maxworkers=1)
                else:
                    np.copyto(image, page.asarray(maxworkers=1).reshape(shape)[slices(inside)])

    def _read_tiles(self, page: Any, box: Box, image: HostArray) -> None:
        key, handle = page.keyframe, page.parent.filehandle
        for tile in cells(box, key.chunks, key.shape):
            at = tile[0].start // key.chunks[0] * key.chunked[1] + tile[1].start // key.chunks[1]
            part, offset, count = common(tile, box), page.dataoffsets[at], page.databytecounts[at]
            if not (offset and count):
                image[within(part, box)] = key.nodata
                continue
            with handle.lock:
                handle.seek(offset)
                data = handle.read(count)
            decoded = key.decode(data, at, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
            pixels = decoded[0] if len(tile) == 3 else decoded[0, ..., 0]
            image[within(part, box)] = pixels[within(part, tile)]

    @contextlib.contextmanager
    def _opened(self, page: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if page.parent is not self._file:  # Another file of a set is open only for each page.
                stack.enter_context(self._locks.setdefault(id(page.parent), threading.Lock()))
                page.parent.filehandle.open()
                stack.callback(page.parent.filehandle.close)
            yield


def open_tiff(location: Location, files: OpenFiles) -> Backend:
    tifffile, path = library("tifffile", location.path), location.path
    with _strictly(path):
        # It would take all pages to be stored alike, after a look at a few.
        file = files.enter_context(tifffile.TiffFile(path, is_uniform=False))
        file.filehandle.set_lock(True)
        # In a stack, a file of a set gives only its own images.
        if location.inner == _PAGES or (files.is_stacked and _is_of_a_set(file)):
            vars(file).update({f"is_{kind}": False for kind in _DESCRIBED})
        _check_counts(path, file)
        first, *others = chosen = _series(location, file.series)
        check_dtype(location, first.dtype)
        if not others and first.dataoffset and not first.is_multifile:
            stored = first.dtype.newbyteorder(file.byteorder)
            backend = flat_array(location, files, first.shape, stored, first.dataoffset)
        else:
            backend = _joined(str(location), file, chosen)
    if not others and backend.shape == first.shape:
        backend.dimensions = functools.partial(dimensions_of_series, file, first)
    members = {page.parent.filehandle.path for page in first} if first.is_multifile else ()
    backend.places = [Place.in_file(path, location.inner or None)]
    backend.places += [Place.in_file(member, "") for member in members]
    return backend


def _is_of_a_set(file: Any) -> bool:
    text = file.ome_metadata or ""
    return bool(
        file.is_mmstack
        or "BinaryOnly" in text
        or len(set(re.findall(r"urn:uuid:[^<\"']+", text))) > 1
    )


def _check_counts(path: Path, file: Any) -> None:
    """tifffile follows the description, and says nothing of the pages that it leaves out."""
    first, pages = file.series[0], file.pages
    is_given_up = file.is_imagej and first.kind in ("generic", "uniform")
    if first.kind in _DESCRIBED:
        levels = (level for each in file.series for level in each.levels)
        counted = sum(level.size // max(level.keyframe.size, 1) for level in levels)
    elif is_given_up:
        counted = file.imagej_metadata.get("images", len(pages))
    else:
        return
    has_more = counted < len(pages) and pages.get(len(pages) - 1).shape == first.keyframe.shape
    is_short = counted > len(pages) > 1 and (is_given_up or first.kind == "imagej")
    if has_more or is_short:
        raise FileError(
            f"{path} has {len(pages)} pages, and its description counts {counted}.\n"
            f"To take all pages in their order, give {path}:{_PAGES}"
        )


def _series(location: Location, series: list[Any]) -> list[Any]:
    """The ones that are meant. A stack has several if it was saved in parts."""
    numbered = {str(at): each for at, each in enumerate(series)}
    if location.inner not in ("", _PAGES):
        return [numbered[location.choose(list(numbered))]]
    full = {at: x for at, x in numbered.items() if not (int(at) and _is_preview(x))}
    shapes = {each.shape for each in full.values()}
    is_plain = all(each.kind in ("shaped", "generic") for each in full.values())
    if len({each.dtype for each in full.values()}) == 1 and (
        len(shapes) == 1 or (is_plain and _frame_of(shapes))
    ):
        return list(full.values())
    whole_file = Location(location.path, "", "TIFF")
    return [full[whole_file.choose(list(full))]]


def _is_preview(series: Any) -> bool:
    is_named = series.kind not in ("shaped", "generic") and series.name.lower() in _PREVIEWS
    return bool(is_named or series.keyframe.is_reduced)


def _frame_of(shapes: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The shape of which all these are a batch, or one."""
    frame = max(shapes, key=len)[1:]
    return frame if len(frame) > 1 and all(frame in (x, x[1:]) for x in shapes) else None


def _joined(name: str, file: Any, chosen: list[Any]) -> Backend:
    first, shapes = chosen[0], {series.shape for series in chosen}
    batches = [[_checked(name, page) for page in series] for series in chosen]
    pages = [page for batch in batches for page in batch]
    if len(chosen) == 1:
        return _Pages(name, Spec.of(first), file, pages)
    if first.kind == "generic" and len({series.keyframe.shape for series in chosen}) == 1:
        pages.sort(key=lambda page: page.index)
        return _Pages(name, Spec((len(pages), *first.keyframe.shape), first.dtype), file, pages)
    if len(shapes) == 1:
        return _Pages(name, Spec((len(chosen), *first.shape), first.dtype), file, pages)
    frame = _frame_of(shapes) or ()
    specs = (Spec((x.size // math.prod(frame), *frame), first.dtype) for x in chosen)
    parts = [Region.of(_Pages(name, spec, file, x)) for spec, x in zip(specs, batches, strict=True)]
    joined = Concatenation(name, 0, parts)
    joined.storage_chunk, joined.is_chunked = (1, *frame), True
    return joined


def _checked(name: str, page: Any) -> Any:
    if page is None:
        raise FileError(
            f"{name} lacks some of the images that its description counts.\n"
            f"Copy all the files of its set. To take the pages that it has, give {name}:{_PAGES}"
        )
    key, codecs = page.keyframe, library("tifffile", name).TIFF
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    check_length(page.parent.filehandle.path, page.parent.filehandle.size, max(ends))
    try:
        codecs.DECOMPRESSORS[key.compression]
        codecs.UNPREDICTORS[key.predictor]
    except KeyError as error:
        raise MissingLibraryError(
            f"{name} cannot be decoded: {error.args[0]}\nRun: pip install imagecodecs"
        ) from error
    if not all(page.databytecounts) and (nodata := key.tags.valueof(_GDAL_NODATA)):
        # Unwritten tiles have this value. tifffile drops one at the very end of the dtype's range.
        value = float(nodata.replace(",", ".")) if key.dtype.kind in "fc" else int(Decimal(nodata))
        key.nodata = np.array(value, key.dtype)[()]
    return page


@contextlib.contextmanager
def _strictly(path: Path) -> Iterator[None]:
    faults: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and _DAMAGE.search(record.getMessage()):
            faults.append(record.getMessage())
            return False
        return "GDAL_NODATA" not in record.getMessage()

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        with as_format(path, "TIFF"):
            yield
            if faults and "series" in faults[0]:
                raise FileError(
                    f"The description of {path} disagrees with its pages: {faults[0]}\nIf it is "
                    f"not cut short, take all pages in their order with {path}:{_PAGES}"
                )
            if faults:
                raise ValueError(faults[0])
    finally:
        logger.removeFilter(note)
