"""Writing a TIFF, or a folder of them. tifffile lays each out, and we write its bytes."""

from __future__ import annotations

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import Spec
from residency.io.atomic import AtomicOutput, reserved
from residency.io.boxes import flat_chunk
from residency.io.dimensions import Dimensions
from residency.io.flat import FlatFile
from residency.io.formats.stacks import Stack
from residency.io.formats.tiff_axes import EXTRA_KINDS, options_for
from residency.io.locations import kind_of, library, split_ending
from residency.io.regions import Backend


class TiffOutput(AtomicOutput):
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

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        offset = self._lay_out(self.path, spec, dimensions)
        raw = reserved(self.path, offset + spec.nbytes)
        return FlatFile(str(self.shown), raw, spec.shape, spec.dtype, offset=offset)

    def _lay_out(self, path: Path, spec: Spec, dimensions: Dimensions) -> int:
        """Make a TIFF with room for an array, and give where its bytes start."""
        is_ome = split_ending(self.shown.name)[0].lower().endswith(".ome")
        is_big = spec.nbytes + 512 * math.prod(spec.shape[:-2]) > 2**32 - 2**25  # With its tags.
        if spec.dtype.kind == "b":  # Every viewer shows bytes.
            spec = Spec(spec.shape, np.uint8)
        options: Any = options_for(spec, dimensions, is_ome=is_ome, is_big=is_big)
        if options is None:
            raise FileError(
                f"OME-TIFF cannot hold {spec}, for its dtype or its number of axes.\n"
                "Cast it with astype, or leave .ome out of the name."
            )
        offset, _ = self._tifffile.imwrite(
            path, shape=spec.shape, dtype=spec.dtype, bigtiff=is_big, returnoffset=True, **options
        )
        if options.get("ome") and EXTRA_KINDS.search(text := self._tifffile.tiffcomment(path)):
            self._tifffile.tiffcomment(path, EXTRA_KINDS.sub('Type="other"', text).encode())
        return int(offset)


class FolderOutput(TiffOutput):
    fewest_axes = 3

    def begin(self) -> None:
        if self.existed:
            self.check_holds_only(lambda path: path.is_file() and kind_of(path) == "TIFF", "TIFFs")
        super().begin()
        self.path.mkdir()

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        digits, image = max(len(str(spec.shape[0] - 1)), 4), Spec(spec.shape[1:], spec.dtype)
        offsets, lock, folder = dict[int, int](), threading.Lock(), self.path

        def part(number: int) -> Backend:
            path = folder / f"{number:0{digits}}.tif"
            with lock:
                if number not in offsets:
                    offsets[number] = self._lay_out(path, image, dimensions[1:])
            raw, name = path.open("r+b", buffering=0), str(self.shown / path.name)
            return FlatFile(name, raw, image.shape, image.dtype, offset=offsets[number])

        files = Stack(str(self.shown), spec, part)
        files.storage_chunk = (1, *flat_chunk(image, range(image.ndim)))
        return files
