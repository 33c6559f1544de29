"""`rs.open`: arrays that are read as a run needs them."""

from __future__ import annotations

import os
from numbers import Integral
from typing import Any, Self

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import ARRAY_KINDS, HostArray, Spec
from residency.io.atomic import stamp_of
from residency.io.formats.table import open_input
from residency.io.locations import Location
from residency.io.opening import OpenFiles
from residency.io.regions import Region


class Source:
    """An array that has not been read. Indexing it reads that part."""

    def __init__(self, origin: Any) -> None:
        self.origin = origin

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.origin.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return Spec((), self.origin.dtype).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self.origin[index])[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.origin, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<source {self.dtype}[{','.join(map(str, self.shape))}]>"


class FileSource(Source):
    """A source in files. They close with it, or on `close`. One that is replaced is opened anew."""

    def __init__(self, location: Location, raw: bool, scratch: str | None = None) -> None:
        self._given = location.absolute(), raw, scratch
        self._open(location)

    def _open(self, location: Location) -> None:
        self._files = OpenFiles(raw=self._given[1], scratch=self._given[2])
        self._region: Region | None = Region.of(open_input(location, self._files))
        self._marker = (self._files.marker or location.path).absolute()
        self._stamp = stamp_of(self._marker)

    @property
    def origin(self) -> Region:
        if self._region is None or stamp_of(self._marker) not in (self._stamp, None):
            self._open(self._given[0])
        assert self._region is not None
        return self._region

    def __getitem__(self, index: Any) -> Any:
        region, items = self.origin, index if isinstance(index, tuple) else (index,)
        np.broadcast_to(False, region.shape)[index]  # NumPy's errors.
        box, inside = [], list(items)
        for at, (item, length) in enumerate(zip(items, region.shape, strict=False)):
            if isinstance(item, bool) or not isinstance(item, slice | Integral):
                break
            chosen = range(length)[item]
            ends = [chosen] if isinstance(chosen, int) else [*chosen[:1], *chosen[-1:]]
            box.append(slice(min(ends, default=0), max(ends, default=-1) + 1))
            inside[at] = 0 if isinstance(chosen, int) else slice(None, None, chosen.step)
        return np.asarray(region[tuple(box)])[tuple(inside)]

    def close(self) -> None:
        self._files.close()
        self._region = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given


def open_source(place: Any, raw: bool = False) -> Any:
    """An array that is read as a run needs it.

    Args:
        place: A file, a place inside one as in "scan.h5:/frames", a folder, a glob, or a list of
            files to stack. Or an xarray or pandas object, for its bare values.
        raw: True leaves packed values packed, and fill values as they are.
    """
    if isinstance(place, str | os.PathLike):
        return FileSource(Location.of(place), raw)
    if isinstance(place, list | tuple):
        if all(isinstance(each, str | os.PathLike) for each in place):
            return FileSource(Location.of_list(place), raw)
    elif is_a(place, "xarray", "Dataset"):
        arrays = place.data_vars.items()
        return {name: open_source(x) for name, x in arrays if x.dtype.kind in ARRAY_KINDS}
    elif is_a(place, "xarray", "DataArray") or is_a(place, "xarray", "Variable"):
        return place.data if getattr(place, "variable", place)._in_memory else Source(place)
    elif type(place).__module__.startswith("pandas") and hasattr(place, "to_numpy"):
        return place.to_numpy()
    elif hasattr(place, "shape") and hasattr(place, "dtype"):
        return place
    raise InputError(
        f"rs.open got a {type(place).__name__} that names no file.\n"
        "Give a path, a glob, a list of paths, or an xarray or pandas object."
    )
