"""Many files as one array, with a file for each index of the first axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from residency.core.errors import FileError
from residency.core.spec import HostArray, Spec
from residency.io.atomic import stamp_of
from residency.io.boxes import Box
from residency.io.dimensions import Dimensions, merged
from residency.io.locations import Location, check_exists, kind_of
from residency.io.regions import Backend, Place

_MOST_OPEN = 32
#: In a longer stack, only its ends are opened before they are read.
_MOST_CHECKED = 64


class Stack(Backend):
    activity = None

    def __init__(self, name: str, spec: Spec, part: Callable[[int], Backend]) -> None:
        """`part` opens the file with a number."""
        super().__init__(name, spec)
        self._part = part

    def _read(self, box: Box, target: HostArray) -> None:
        for at, number in enumerate(box[0]):
            self._part(number).read(box[1:], target[at, ...])

    def _write(self, box: Box, source: HostArray) -> None:
        for number, image in zip(box[0], source, strict=True):
            self._part(number).write(box[1:], image)


def stack_of(
    name: str, paths: Sequence[Path], inner: str, spec: Spec, opener: Callable[[Location], Backend]
) -> Stack:
    """`spec` is that of each file. None is opened yet."""

    @functools.lru_cache(_MOST_OPEN)
    def opened(path: Path, stamp: object) -> Backend:
        if (backend := opener(Location(path, inner, kind_of(path)))).spec != spec:
            raise FileError(
                f"{path} is {backend.spec}, and {paths[0]} is {spec}.\n"
                "The files of a stack must all be alike. Choose those that are, with a glob."
            )
        return backend

    def part(number: int) -> Backend:
        return opened(paths[number], stamp_of(paths[number]))

    return Stack(name, Spec((len(paths), *spec.shape), spec.dtype), part)


def open_stack(
    location: Location, paths: Sequence[Path], opener: Callable[[Location], Backend]
) -> Backend:
    for path in location.files:
        check_exists(path)
    first = opener(Location(paths[0], location.inner, kind_of(paths[0])))
    paths = [path.absolute() for path in paths]
    again = functools.partial(stack_of, str(location), paths, location.inner, first.spec, opener)
    stack, count = again(), len(paths)
    checked = range(count) if count <= _MOST_CHECKED else [0, count - 1]
    storage_chunk, is_chunked = first.storage_chunk or first.shape, first.is_chunked
    for part in map(stack._part, checked):
        if part.is_chunked:
            storage_chunk, is_chunked = part.storage_chunk or first.shape, True
    stack.storage_chunk, stack.is_chunked = (1, *storage_chunk), is_chunked
    stack.reopening = (
        str(paths[0]),
        functools.partial(_again, again, stack.storage_chunk, is_chunked),
    )
    stack.dimensions = functools.partial(_dimensions, stack._part, checked, first.shape)
    inner = first.places[0].part and location.inner
    stack.places = [Place.in_file(path, inner) for path in paths]  # type: ignore[arg-type]
    if location.path.is_dir() and not location.files and inner is None:
        stack.places = [
            Place.in_file(location.path),
            *(x._replace(holder=None) for x in stack.places),
        ]
    return stack


def _again(
    again: Callable[[], Stack], storage_chunk: tuple[int, ...], is_chunked: bool, _: object
) -> Stack:
    stack = again()
    stack.storage_chunk, stack.is_chunked = storage_chunk, is_chunked
    return stack


def _dimensions(
    part: Callable[[int], Backend], checked: Sequence[int], shape: tuple[int, ...]
) -> Dimensions:
    """What the files agree on."""
    found = [x.dimensions() if x.dimensions else [None] * len(shape) for x in map(part, checked)]
    return [None, *map(merged, zip(*found, strict=True), shape)]
