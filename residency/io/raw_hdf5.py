"""Reading an uncompressed HDF5 dataset's bytes directly, so that all threads can do it at once.

h5py lets one thread in at a time, and that one is slower than the link, and than a fast disk.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from residency.core.units import KIB
from residency.io.flat import FlatFile

#: HDF5 goes through smaller chunks faster than Python does.
_SMALLEST_CHUNK = 256 * KIB


def raw_bytes_of(name: str, dataset: Any) -> FlatFile | None:
    """None unless the file holds all of it just as NumPy would. It shares h5py's descriptor."""
    file, shape, chunks, h5py = dataset.file, dataset.shape, dataset.chunks, sys.modules["h5py"]
    layout, nbytes = (
        dataset.id.get_create_plist(),
        dataset.dtype.itemsize * math.prod(chunks or shape),
    )
    if (
        nbytes < _SMALLEST_CHUNK
        or (file.driver, file.userblock_size, file.swmr_mode) != ("sec2", 0, False)
        or layout.get_nfilters()
        or layout.get_external_count()
        or dataset.is_virtual
        or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True)
        or (chunks and (chunks[1:] != shape[1:] or not hasattr(dataset.id, "chunk_iter")))
    ):
        return None
    if file.mode != "r":
        file.flush()  # The dataset's own flush leaves the file's page buffer as it is.
    if dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:  # It has fill values.
        return None
    starts = [dataset.id.get_offset()]
    if chunks:
        dataset.id.chunk_iter((stored := list[Any]()).append)
        starts = [chunk.byte_offset for chunk in sorted(stored, key=lambda c: c.chunk_offset)]
        if len(starts) != -(-shape[0] // chunks[0]):
            return None
    raw = open(file.id.get_vfd_handle(), "rb", buffering=0, closefd=False)  # noqa: SIM115
    return FlatFile(name, raw, shape, dataset.dtype, column=chunks, starts=starts)
