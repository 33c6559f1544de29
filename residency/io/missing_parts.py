"""The parts of a stored array that its library would take for the fill value, if they were lost."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from residency.core.errors import FileError
from residency.core.spec import HostArray
from residency.io.boxes import Box
from residency.io.locations import as_format, check_length
from residency.io.mappings import file_at
from residency.io.regions import Place

#: For the rest of a run: its outputs, its scratch, and the GPU's driver.
_SPARE_DESCRIPTORS = 16


def hdf5_parts(name: str, dataset: Any) -> list[Place]:
    """Where the parts of a virtual or external dataset lie. It raises unless all are there."""
    own, places, left = Path(dataset.file.filename), [], dataset.nbytes
    access = dataset.id.get_access_plist()
    for file, offset, size in dataset.external or ():
        path = Path(os.fsdecode(access.get_efile_prefix()), file)
        has = path.stat().st_size if path.exists() else 0
        if dataset.file.mode == "r":  # Otherwise its end may not have been written yet.
            check_length(f"{path}, of {name},", has, offset + min(size, left) if left > 0 else 0)
        left -= size
        places.append(Place.in_file(path, ""))
    mappings: dict[str, list[Any]] = {}
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%" not in part.file_name + part.dset_name:  # A pattern stands for all that there are.
            mappings.setdefault(part.file_name, []).append(part)
    for file, parts in mappings.items():
        folders = (Path(os.fsdecode(access.get_virtual_prefix()) or own.parent), own.parent, Path())
        paths = [*(folder / file for folder in folders), own.parent / Path(file).name]
        path = own if file == "." else next(filter(Path.exists, paths), paths[0])
        with as_format(path, f"a part of {name}"), _opened(dataset.file, path) as opened:
            for part in parts:
                _check_covers(f"{path}, a part of {name},", source := opened[part.dset_name], part)
                places += [Place.in_file(path, source.name), *hdf5_parts(name, source)]
    return places


@contextlib.contextmanager
def _opened(file: Any, path: Path) -> Iterator[Any]:
    if path == Path(file.filename):
        yield file
    else:
        with sys.modules["h5py"].File(path, "r") as other:
            yield other


def _check_covers(name: str, source: Any, part: Any) -> None:
    h5s, space = sys.modules["h5py"].h5s, part.src_space
    if space.get_select_type() == h5s.SEL_ALL:
        is_short = source.size < part.vspace.get_select_npoints()
    elif space.get_select_type() == h5s.SEL_NONE or (
        space.is_regular_hyperslab() and h5s.UNLIMITED in sum(space.get_regular_hyperslab(), ())
    ):
        is_short = False
    else:
        ends = zip(space.get_select_bounds()[1], source.shape, strict=True)
        is_short = any(last >= length for last, length in ends)
    if is_short:
        raise FileError(
            f"{name} has the shape {source.shape}, which is less than is mapped from it.\n"
            "Complete it, or make the virtual dataset again."
        )


def check_open_files(name: str, parts: Collection[object]) -> None:
    """HDF5 keeps each part open once it is read, and takes one that it cannot open as absent."""
    if not parts or sys.platform == "win32":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):  # Listing them takes one more.
        held = [file_at(int(number)) for number in os.listdir("/dev/fd")]
        if not 0 <= limit < len(held) + len(set(parts) - set(held)) + _SPARE_DESCRIPTORS:
            return
    raise FileError(
        f"{name} is a virtual dataset of {len(parts):,} files, which HDF5 keeps open, and this "
        f"process may open {limit:,} in all.\nRaise that limit, as with ulimit -n "
        f"{limit + len(parts)}, or open the parts themselves with a glob."
    )


def check_zarr_chunks(array: Any, edges: Sequence[HostArray], box: Box) -> None:
    """Zarr takes an empty shard for a missing one, and Blosc reads past a short chunk's end.

    `edges` has where each file's part of each axis ends.
    """
    metadata, folder = array.metadata, os.path.join(array.store.root, array.path)
    last = metadata.codecs[-1] if metadata.zarr_format == 3 else metadata.compressor
    is_blosc = type(last).__name__.startswith("Blosc")
    ends = (x.searchsorted([s[0], s[-1]], "right") for x, s in zip(edges, box, strict=True))
    for index in itertools.product(*(range(first, final + 1) for first, final in ends)):
        path, needed = os.path.join(folder, metadata.encode_chunk_key(index)), 1
        with contextlib.suppress(FileNotFoundError):
            if is_blosc:
                with open(path, "rb", buffering=0) as file:
                    needed = max(int.from_bytes(file.read(16)[12:], "little"), 16)
            if (size := os.stat(path).st_size) < needed:
                check_length(Path(path), size, needed)
