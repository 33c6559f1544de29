"""What the runtime needs of stored data, and a view of it that reads nothing until asked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from residency.core.spans import Activity, timed
from residency.core.spec import HostArray, Spec
from residency.io.boxes import Box, Shape, shape_of, show, size_of, whole
from residency.io.dimensions import Dimensions
from residency.io.mappings import file_at


class Place(NamedTuple):
    """Where stored data lies."""

    container: object
    """The identity of a file, a folder or an object."""
    part: object = None
    """A path inside it, or a range of its bytes. None for all of it."""
    holder: Path | None = None
    """The nearest file or folder that holds more than this data."""

    @classmethod
    def in_file(cls, path: Any, part: str | None = None) -> Place:
        real = Path(path).resolve()
        return cls(file_at(str(real)), part, real.parent if part is None else real)


Compression = Literal["", "zstd", "other"]
"""It is "zstd" only where any encoder's frames will do."""


class Frames(NamedTuple):
    """The boxes that are each encoded by themselves, in C order and padded to their full shape."""

    shape: Shape
    fill: Any


class _Note(str):
    """The note that says which read or write an error came from."""


def is_from_storage(error: BaseException) -> bool:
    """Whether reading or writing raised it, so that neither a kernel nor the device is at fault."""
    return any(type(note) is _Note for note in getattr(error, "__notes__", ()))


@contextlib.contextmanager
def noting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_from_storage(error):
            error.add_note(_Note(f"Raised while {what}."))
        raise


class Backend:
    """An array that is read and written in boxes, from any thread.

    It keeps no hold on the memory that it is given, once a call has ended in any way.
    """

    storage_chunk: Shape | None = None
    """The smallest box that it moves at its full speed. None if any will do."""
    is_chunked = False
    """Whether writing part of a storage chunk rewrites all of it."""
    read_factor = 1
    """A call that reads is worth its cost only for so many times the usual block."""
    compression: Compression = ""
    frames: Frames | None = None
    """With the compression "zstd": what `write_frames` takes."""
    activity: Activity | None = "file I/O"
    """What its time counts as in a profile. None for one that passes the work on to others."""
    origin: Any = None
    """The user's object."""
    reopening: tuple[str, Callable[[contextlib.ExitStack], Backend]] | None = None
    """Its file, and how another process opens it, where `origin` does not tell."""
    places: Sequence[Place] = ()
    """Where its data lies, where `origin` does not tell."""
    dimensions: Callable[[], Dimensions] | None = None
    """Reads what its axes mean, where `origin` does not tell."""

    def __init__(self, name: str, spec: Spec) -> None:
        self.name, self.spec = name, spec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def chunk_shape(self) -> Shape | None:
        """Its storage chunk, if it is chunked."""
        return self.storage_chunk if self.is_chunked else None

    def is_same(self, other: Backend) -> bool:
        return self is other or (self.origin is not None and self.origin is other.origin)

    def read(self, box: Box, target: HostArray) -> None:
        if size_of(box):
            with self._at_work("reading", box):
                self._read(box, target)

    def write(self, box: Box, source: HostArray) -> None:
        if size_of(box):
            with self._at_work("writing", box):
                self._write(box, source)

    def write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        """Write one storage chunk from the frames that it touches, in C order."""
        with self._at_work("writing", box):
            self._write_frames(box, frames)

    def stored_like(self, other: Backend) -> None:
        """For one that passes its work on to the other."""
        self.storage_chunk, self.is_chunked = other.storage_chunk, other.is_chunked
        self.compression, self.frames = other.compression, other.frames
        self.read_factor = other.read_factor

    def fetch(self, box: Box) -> HostArray:
        target = np.empty(shape_of(box), self.spec.dtype)
        self.read(box, target)
        return target

    def lend(self, box: Box) -> HostArray:
        """Like `fetch`, for reading only: it need not be a copy."""
        return self.fetch(box)

    def view(self, box: Box) -> HostArray | None:
        """The box itself, if it lies in memory. Whoever writes there calls `touch` and `wrote`."""
        return None

    def touch(self) -> None:
        return

    def wrote(self, box: Box) -> None:
        return

    @contextlib.contextmanager
    def _at_work(self, verb: str, box: Box) -> Iterator[None]:
        what, nbytes = f"{verb} {self.name}", size_of(box) * self.spec.dtype.itemsize
        with noting(f"{what}{show(box)}"), timed(self.activity, what, nbytes):
            yield

    def _read(self, box: Box, target: HostArray) -> None:
        raise NotImplementedError

    def _write(self, box: Box, source: HostArray) -> None:
        raise NotImplementedError

    def _write_frames(self, box: Box, frames: Sequence[HostArray]) -> None:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A box of a backend. It is indexed like an array, by integers and by slices without a step."""

    backend: Backend
    box: Box
    axes: tuple[int, ...]
    """The backend's axes that no integer has picked from."""

    @classmethod
    def of(cls, backend: Backend) -> Region:
        return cls(backend, whole(backend.shape), tuple(range(backend.spec.ndim)))

    @property
    def shape(self) -> Shape:
        return tuple(len(self.box[axis]) for axis in self.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.backend.spec.dtype

    @property
    def size(self) -> int:
        return size_of(self.box)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: tuple[Any, ...]) -> Region:
        box, axes = list(self.box), list(self.axes)
        for axis, item in zip(self.axes, (i for i in index if i is not ...), strict=False):
            if isinstance(item, slice):
                box[axis] = box[axis][item]
            else:
                box[axis] = box[axis][item : item + 1]
                axes.remove(axis)
        return Region(self.backend, tuple(box), tuple(axes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        array = self.backend.lend(self.box)
        return np.array(array.squeeze(self._picked) if self._picked else array, dtype, copy=copy)

    def view(self) -> HostArray | None:
        view = self.backend.view(self.box)
        return None if view is None else view.squeeze(self._picked)

    def read(self, target: HostArray) -> None:
        self.backend.read(self.box, np.expand_dims(target, self._picked))

    def write(self, source: HostArray) -> None:
        self.backend.write(self.box, np.expand_dims(source, self._picked))

    @property
    def _picked(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.box)) if axis not in self.axes)


Hosted = HostArray | Region
"""A value on the host's side of the link: in memory, or stored."""
HOSTED = (np.ndarray, Region)


def copy_into(target: Hosted, source: Hosted) -> None:
    if isinstance(target, Region):
        target.write(np.asarray(source))
    elif isinstance(source, Region):
        source.read(target)
    else:
        np.copyto(target, source)
